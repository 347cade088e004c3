"""gpt-oss in MXFP4, against the weights that Transformers decodes from the same tensors."""

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.formats.outline import OutlineCheckpoint
from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError
from common.protocol.loading import LoadOptions
from tests.backends.exl2.config.test_families import CPU, CUTS, IDS, rewrite, save_random
from tests.backends.exl2.factories import error
from tests.backends.exl2.formats.packers import fp4
from tests.backends.exl2.model.test_decoder import run

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
DOWN = "model.layers.0.mlp.experts.down_proj"


def save_mxfp4(folder):
    """Writes a small gpt-oss as the published ones are stored, and gives Transformers' logits."""
    save_random(folder, "GptOssForCausalLM")
    model = transformers.GptOssForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )

    def packed(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            stack = tensors.pop(key).float().mT
            parts, _ = fp4(stack.flatten(0, 1), 32)
            blocks = tensors[f"{key}_blocks"] = parts["weight_packed"].view(
                *stack.shape[:2], -1, 16
            )
            scales = tensors[f"{key}_scales"] = parts["weight_scale"].view(*stack.shape[:2], -1)
            decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.get_parameter(key).data = decoded
        return tensors

    rewrite(folder, lambda config: config | {"quantization_config": MXFP4}, packed)
    with torch.no_grad():
        return model(input_ids=IDS[None]).logits[0]


def test_logits_match_transformers(tmp_path):
    expected = save_mxfp4(tmp_path)
    assert error(run(tmp_path, CPU, IDS.tolist(), CUTS)[0], expected) < CPU[2]


def test_it_converts_as_it_is_published(tmp_path):
    save_mxfp4(source := tmp_path / "mxfp4")
    quantise_model(source, tmp_path / "exl2", bits=8)
    before, after = (ModelSpec.read(LoadOptions(it)).weights for it in (source, tmp_path / "exl2"))
    for old, new in zip(before.layers[1].matrices, after.layers[1].matrices, strict=True):
        assert error(new.dequantise(), old.dequantise()) < 0.01
        assert torch.allclose(new.bias.float(), old.bias.float())


def test_an_outline_gives_the_sizes_of_the_weights(tmp_path):
    save_mxfp4(tmp_path)
    options = LoadOptions(tmp_path)
    whole, outline = ModelSpec.read(options), ModelSpec.read(options, OutlineCheckpoint)
    for model in whole, outline:
        gate = model.weights.layers[1].mlps[3].gate
        assert (gate.pairs.nbytes, gate.scales.nbytes) == (128 * 160 // 2, 128 * 160 // 32)


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("_scales", lambda tensor: tensor[:, :, 1:], "down_proj in .* its scales has the shape"),
        ("_blocks", torch.Tensor.half, "down_proj in .* stored as torch.float16"),
    ],
)
def test_a_stack_that_would_be_misread_is_refused(suffix, change, cause, tmp_path):
    save_mxfp4(tmp_path)
    rewrite(tmp_path, dict, lambda old: old | {DOWN + suffix: change(old[DOWN + suffix])})
    with pytest.raises(LoadError, match=cause):
        ModelSpec.read(LoadOptions(tmp_path))
