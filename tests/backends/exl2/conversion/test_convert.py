"""What the converters write, as Tortie reads it and as exllamav2 does."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from backends.exl2.conversion.command import convert
from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.conversion.quantise_matrix import quantise_matrix
from backends.exl2.formats import Exl2Matrix
from backends.exl2.spec.model import ModelSpec
from common.protocol.loading import LoadOptions
from tests.backends.exl2.config import test_families as families
from tests.backends.exl2.factories import error, read_architecture
from tests.backends.exl2.model.test_decoder import run
from tests.server import FIXTURES, ROOT

IDS = families.IDS[:28].tolist()  # fewer than any window, which exllamav2 would get wrong
# Away from what exllamav2 lacks: dense layers among experts, layers without RoPE, clipping, and
# norms of heads with under 64 dimensions.
CHANGES = {
    "Qwen3MoeForCausalLM": {"mlp_only_layers": [], "norm_topk_prob": True, "head_dim": 64},
    "CohereForCausalLM": {"num_attention_heads": 2},
    "Cohere2ForCausalLM": {"layer_types": ["sliding_attention"] * 2},
    "DbrxForCausalLM": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 100.0, "rope_theta": 5e5}},
}
CASES = [*families.CASES, *families.RESPELT]
RECURRENT = [case for case in CASES if case.startswith(("Qwen3_5", "Qwen3Next"))]
UNKNOWN_TO_EXLLAMAV2 = (
    "Gemma3ForCausalLM",
    "GPTBigCodeForCausalLM multi-head",
    "Idefics3ForConditionalGeneration",
    "LLaMAForCausalLM",
    "Ministral3ForCausalLM",
    "Mistral3ForConditionalGeneration ministral3",
    "LlavaForConditionalGeneration qwen2",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    *RECURRENT,
    *(case for case in CASES if case.startswith(("Gemma4", "GptOss"))),
    *(case for case in CASES if case.startswith(("Glm4Moe", "DeepseekV3", "Mistral4"))),
    "MiniMaxM2ForCausalLM",
    "SmolLM3ForCausalLM",
    "SeedOssForCausalLM",
    "Olmo3ForCausalLM",
    "MuseGlimmerForConditionalGeneration",
)
KNOWN_CASES = [case for case in CASES if case not in UNKNOWN_TO_EXLLAMAV2]
# exllamav2 wants a vision model's image settings even for text.
IMAGES = {"image_mean": [0.5], "image_std": [0.5], "resample": 3, "rescale_factor": 1.0, "size": {}}
PIXTRAL = {"image_processor_type": "PixtralImageProcessor", "patch_size": 16}
QWEN = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "merge_size": 2}
QWEN |= {"temporal_patch_size": 2, "min_pixels": 1, "max_pixels": 9}
PROCESSORS = {
    "Mistral3ForConditionalGeneration": PIXTRAL,
    "LlavaForConditionalGeneration": PIXTRAL,
    "Qwen2VLForConditionalGeneration": QWEN,
    "Qwen2_5_VLForConditionalGeneration": QWEN,
    "Gemma3ForConditionalGeneration": {"image_processor_type": "Gemma3ImageProcessor"},
}


def save_original(folder, case):
    """Gives Transformers' logits."""
    built, changes, change_tensors = families.RESPELT.get(case, (case, {}, dict))
    # EXL2 needs multiples of 32.
    settings = json.loads(json.dumps(families.CASES[built]).replace(": 200,", ": 192,"))
    with patch.dict(families.CASES, {built: settings | CHANGES.get(case, {})}):
        logits = families.save_random(folder, built, torch.bfloat16)
    if case != built:
        changes = changes | {"architectures": [case]}
        families.rewrite(folder, lambda config: config | changes, change_tensors)
    if case in PROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(IMAGES | PROCESSORS[case]))
    return logits[: len(IDS)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each case: the original's folder, its logits, and its folder at 8 bits."""
    made = {}
    for case in CASES:
        folder = tmp_path_factory.mktemp("family")
        expected = save_original(folder / "original", case)
        quantise_model(folder / "original", folder / "exl2", bits=8, head_bits=8)
        made[case] = folder / "original", expected, folder / "exl2"
    return made


def ask_exllamav2(job, folders, scratch):
    """By folder, its result, or else a text that says what went wrong."""
    script, file = Path(__file__).with_name("exllamav2_peer.py"), scratch / "results.pt"
    command = [sys.executable, "-P", script, job, file, json.dumps(IDS), *folders]
    process = subprocess.run(command, capture_output=True, text=True)
    ending = f"Exit status {process.returncode}\n{process.stdout[-300:]}\n{process.stderr[-2000:]}"
    results = torch.load(file) if file.exists() else {}
    return {folder: results.get(str(folder), ending) for folder in folders}


def typical_error(found, expected):
    """A token whose router is undecided may meet another expert, so the worst are left out."""
    errors = [error(*rows) for rows in zip(found, expected, strict=True)]
    return torch.tensor(errors).quantile(0.8).item()


def magnifies_rounding(case):
    """Gemma's random norms have gains of 2, which sharpen its attention. A recurrent layer
    multiplies four rounded products, and test_recurrent.py shows that it loses nothing else."""
    return "Gemma" in case or case in RECURRENT


def our_logits(folder):
    return run(folder, families.CPU, IDS, [])[0]


@pytest.mark.parametrize("case", CASES)
def test_at_8_bits_a_family_keeps_its_weights_and_logits(case, models):
    original, expected, folder = models[case]
    before, after = (ModelSpec.read(LoadOptions(path)).weights for path in (original, folder))
    for old, new in zip(before.layers, after.layers, strict=True):
        for dense, packed in zip(old.matrices, new.matrices, strict=True):
            assert isinstance(packed, Exl2Matrix) or packed is new.router
            assert error(packed.dequantise(), dense.dequantise()) < 0.01
    assert typical_error(our_logits(folder), expected) < (
        0.08 if magnifies_rounding(case) else 0.04
    )


def calibrate(original, scratch):
    """Converts at 8 bits, on a text too short for every expert to be chosen."""
    copy, text = shutil.copytree(original, scratch / "original"), scratch / "text.txt"
    words = {str(token): token for token in IDS}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=str(IDS[0])))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(copy / "tokenizer.json"))
    text.write_text(" ".join([*words][:3]))
    convert(copy, scratch / "exl2", bits=8, text=text)
    return scratch / "exl2"


@pytest.mark.parametrize("case", [case for case in families.CASES if " " not in case])
def test_the_calibrated_method_converts_a_family(case, models, tmp_path):
    original, expected, quick = models[case]
    folder = calibrate(original, tmp_path)
    ours, quicks = (load_file(path / "output.safetensors") for path in (folder, quick))
    assert ours.keys() == quicks.keys()
    # Its 8 bits include each row's place, which in so narrow a matrix leaves more rows at 6.
    assert typical_error(our_logits(folder), expected) < (0.1 if magnifies_rounding(case) else 0.04)


@pytest.mark.parametrize("case", families.CASES)
def test_the_keys_added_for_exllamav2_change_nothing_for_others(case, models):
    original, _, folder = models[case]
    assert read_architecture(folder) == read_architecture(original)
    before, after = (
        transformers.AutoConfig.from_pretrained(path).get_text_config()
        for path in (original, folder)
    )
    assert getattr(after, "rope_parameters", None) == getattr(before, "rope_parameters", None)


@pytest.mark.parametrize("case", PROCESSORS)
def test_a_vision_half_is_kept(case, models):
    original, _, folder = models[case]
    before = load_file(original / "model.safetensors")
    after = load_file(folder / "output.safetensors")
    keys = [key for key in before if "vis" in key or "projector" in key]
    assert keys
    assert all(torch.equal(after[key.removeprefix("model.")], before[key]) for key in keys)


def test_exllamav2_can_keep_the_biases_of_an_mlp_in_their_places(models):
    tensors = load_file(models["Starcoder2ForCausalLM"][2] / "output.safetensors")
    assert tensors["model.layers.1.mlp.c_proj.q_invperm"].tolist() == list(range(192))


@pytest.fixture(scope="module")
def descriptions(models, tmp_path_factory):
    folders = [models[case][2] for case in KNOWN_CASES]
    return ask_exllamav2("describe", folders, tmp_path_factory.mktemp("peer"))


@pytest.mark.skipif(sys.platform == "darwin", reason="exllamav2 is not installed there")
@pytest.mark.parametrize("case", KNOWN_CASES)
def test_exllamav2_finds_every_tensor_and_the_right_rope(case, models, descriptions):
    folder = models[case][2]
    found, shape = descriptions[folder], read_architecture(folder)
    assert isinstance(found, dict), found
    assert (found["architecture"], found["faults"]) == (shape.name, [])
    if rope := shape.ropes[-1]:
        assert found["rope"] == (rope.rope_theta, rope.partial_rotary_factor)
        scalings = {"default": 1, "linear": rope.factor, "longrope": "su"}
        assert found["scaling"] == scalings.get(rope.kind, rope.kind)


# Its YaRN has another ramp than Transformers'.
RUN_CASES = [case for case in KNOWN_CASES if "yarn" not in case]


@pytest.fixture(scope="module")
def their_logits(models, tmp_path_factory):
    folders = [models[case][2] for case in RUN_CASES]
    return ask_exllamav2("logits", folders, tmp_path_factory.mktemp("peer"))


@pytest.mark.gpu
@pytest.mark.parametrize("case", RUN_CASES)
def test_exllamav2_runs_what_the_quick_method_writes(case, models, their_logits):
    folder = models[case][2]
    found = their_logits[folder]
    assert not isinstance(found, str), found
    difference = typical_error(found, our_logits(folder))
    print(f"{case}: {difference:.4f}")
    assert difference < (0.04 if "Gemma" in case else 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [2.5, 4.5, 7])
def test_a_gpu_quantises_as_well_as_a_cpu(bits):
    weight = torch.randn(512, 200, generator=torch.Generator().manual_seed(0)).half()
    errors = []
    for device in "cpu", "cuda":
        inputs = torch.ones(512, device=device), torch.arange(512, device=device)
        tensors = quantise_matrix(weight.to(device), bits, *inputs)
        matrix = Exl2Matrix.from_tensors({name: t.cpu() for name, t in tensors.items()})
        errors.append(error(matrix.dequantise()[:, :200], weight))
    assert errors[1] == pytest.approx(errors[0], rel=0.01)


@pytest.mark.gpu
def test_on_a_gpu_the_command_calibrates_and_resumes_after_a_stop(tmp_path):
    original, folder = FIXTURES / "tiny-chat-fp16", tmp_path / "exl2"
    command = [sys.executable, ROOT / "main.py", "convert", original, folder, "--bits", "4.5"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        for line in process.stderr:
            if "Quantising: " in line and "Quantising: " not in log:
                process.terminate()
            log += line
    assert "Using the calibrated method" in log, log
    assert "The same command resumes; to give up" in log, log
    assert not folder.exists()

    result = subprocess.run(command, capture_output=True, text=True)
    print(log, result.stderr)
    assert (result.returncode, "Resuming" in result.stderr) == (0, True)
    assert "Measuring" not in result.stderr
    assert list(tmp_path.iterdir()) == [folder]
    ids = load_file(FIXTURES / "reference/tiny-chat-4.5bpw.safetensors")["input_ids"].tolist()
    found, expected = (run(path, families.CPU, ids, [])[0] for path in (folder, original))
    assert error(found, expected) < 0.1
    theirs = ask_exllamav2("logits", [folder], tmp_path)[folder]
    assert not isinstance(theirs, str), theirs
    assert typical_error(theirs[:, :1000], our_logits(folder)[:, :1000]) < 0.02
