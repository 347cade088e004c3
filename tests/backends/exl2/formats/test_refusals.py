"""What cannot run gets one sentence, which says what it is and what to do."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError
from common.protocol.loading import LoadOptions
from tests.backends.exl2.formats.packers import COMPRESSED, edit_config, int8, save
from tests.server import FIXTURES

TINY = FIXTURES / "tiny-chat-fp16"
UP = "model.layers.0.mlp.up_proj"
ROTATION = {"config_groups": {"u": {"apply": [{"location": "output"}]}}}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def refusal(folder):
    with pytest.raises(LoadError, match=r": download (it|the model)") as raised:
        ModelSpec.read(LoadOptions(folder))
    assert ". " not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "exl3", "codebook": "mul2"}, "EXL3's mul2 codebook"),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, "AutoRound's"),
        ({"quant_method": "hqq"}, "quantised with hqq"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV layout"),
        ({"quant_method": "awq", "version": "gemv_fast"}, "GEMV layout"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin_24"}, "sparse (2:4)"),
        ({"quant_method": "gptq", "checkpoint_format": "bitblas"}, "stored as bitblas"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotated"),
        (COMPRESSED | {"format": "marlin-24"}, "sparse (2:4)"),
        (COMPRESSED | {"format": "mxfp8-quantized"}, "stored as mxfp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "stored as nvfp4_awq"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored as sparse-24"),
        (COMPRESSED | {"transform_config": ROTATION}, "rotated"),
    ],
)
def test_by_its_settings(folder, settings, words):
    edit_config(folder, quantization_config=settings)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (f"{UP}.pre_quant_scale", "scales its activations"),
        (f"{UP}.B_24", "sparse (2:4)"),
        ("model.layers.0.mlp.act.scales", "AWQ's scaled activations"),
    ],
)
def test_by_its_tensors(folder, key, words):
    save_file({key: torch.zeros(768)}, folder / "more.safetensors")
    assert words in refusal(folder)


def test_a_quantised_embedding(folder):
    tensors = load_file(TINY / "model.safetensors")
    packed, _ = int8(tensors["model.embed_tokens.weight"].float())
    save(tensors | {f"model.embed_tokens.{name}": t for name, t in packed.items()}, folder)
    assert "a quantised model.embed_tokens" in refusal(folder)


def test_an_embedding_in_exl3(folder):
    tensors = load_file(TINY / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    packed = {f"model.embed_tokens.{name}": torch.ones(8).short() for name in ("trellis", "signs")}
    save(tensors | packed, folder)
    assert "made with --embed_bits" in refusal(folder)


def test_a_missing_shard_is_named(folder):
    (folder / "model.safetensors").unlink()
    tensors = list(load_file(TINY / "model.safetensors").items())
    for number in 1, 3:
        name = f"model-0000{number}-of-00003.safetensors"
        save_file(dict(tensors[number - 1 :: 3]), folder / name)
    assert "lacks the shard model-00002-of-00003.safetensors:" in refusal(folder)


def test_a_truncated_file(folder):
    (folder / "model.safetensors").write_bytes((TINY / "model.safetensors").read_bytes()[:-1])
    assert "model.safetensors is incomplete or damaged" in refusal(folder)


def test_gguf_as_it_is_published_without_a_config(tmp_path):
    (tmp_path / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    assert "holds GGUF" in refusal(tmp_path)
