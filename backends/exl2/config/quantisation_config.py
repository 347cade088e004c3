"""What a folder's settings say about its quantisation, where its tensors cannot speak for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.exl2.config.hf_config import RawConfig
from common.storage.model_files import read_json

CURE = "download the model as EXL2, EXL3 or GPTQ, or unquantised"
SPARSE_MARLIN = f"is in Marlin's sparse (2:4) format, which Tortie lacks: {CURE}"

_METHODS = {
    "exl2",
    "exl3",
    "gptq",
    "awq",
    "auto-round",
    "marlin",
    "compressed-tensors",
    "fp8",
    "fbgemm_fp8",
    "bitsandbytes",
    "modelopt",
    "mxfp4",
}
_LAYOUTS = {
    *("gptq", "gptq_v2", "marlin", "fp8", "bitsandbytes", "e4m3", "float8_e4m3fn"),
    *("gemm", "exllama", "ipex"),  # AWQ: the last two name kernels that read the first
    *("pack-quantized", "float-quantized", "int-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    *("nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4"),  # Model Optimizer's, as the next two are
    *("fp8_per_channel_per_token", "mixed_precision"),
    *("dense", "mixed-precision"),
}
# Any other would pass for 3inst, which no tensor marks. Older folders name none.
_EXL3_CODEBOOKS = (None, "3inst", "mcg", "mul1")
_LAYOUT_KEYS = ("checkpoint_format", "format", "quant_algo")
_SIZE_KEYS = ("group_size", "q_group_size", "weight_block_size", "block_structure")


@dataclass(frozen=True, slots=True)
class QuantisationConfig:
    """The settings that the readers of formats need."""

    gptq_v2: bool
    group_sizes: tuple[int, ...]  # all that are stated, for any matrix and either dimension
    refusal: str | None  # a sentence without its subject, if Tortie cannot run what they describe


def parse_quantisation(config: RawConfig, folder: Path) -> QuantisationConfig:
    """The quantisation that a folder's config describes.

    AutoGPTQ and early AutoAWQ keep files of their own. Where config.json differs, it wins.
    """
    settings = read_json(folder / "quant_config.json") | read_json(folder / "quantize_config.json")
    for level in config.get("text_config"), config:
        for name in "compression_config", "quantization_config":
            if isinstance(level, dict) and isinstance(level.get(name), dict):
                settings |= level[name]
    layouts = {str(name).lower() for name in _stated(settings, *_LAYOUT_KEYS)}
    if settings.get("quant_method", "awq") == "awq" and settings.get("version"):
        layouts.add(str(settings["version"]).lower())
    sizes = [size for size in _stated(settings, *_SIZE_KEYS) if isinstance(size, int) and size > 0]
    return QuantisationConfig("gptq_v2" in layouts, tuple(sizes), _refusal(settings, layouts))


def _stated(settings: Any, *keys: str, wanted: bool = False) -> Iterator[Any]:
    """The values under these keys at any depth, but for notes on how the model was made."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            if key != "meta":
                yield from _stated(value, *keys, wanted=key in keys)
    elif isinstance(settings, list):
        for value in settings:
            yield from _stated(value, *keys, wanted=wanted)
    elif wanted and settings is not None:
        yield settings


def _refusal(settings: dict[str, Any], layouts: set[str]) -> str | None:
    method = str(settings.get("quant_method") or "gptq").lower()
    if layouts & {"marlin_24", "marlin-24"}:
        return SPARSE_MARLIN
    if method not in _METHODS:
        return f"is quantised with {method}, which Tortie lacks: {CURE}"
    if method == "exl3" and (codebook := settings.get("codebook")) not in _EXL3_CODEBOOKS:
        return f"has EXL3's {codebook} codebook, which Tortie lacks: {CURE}"
    # Some of its other packings have GPTQ's tensors too, but zeros that would be misread.
    if method == "auto-round" and settings.get("packing_format") != "auto_round:auto_gptq":
        return f"has a packing of AutoRound's other than GPTQ, which Tortie lacks: {CURE}"
    if layouts & {"gemv", "gemv_fast", "llm-awq"}:
        return "is in AWQ's GEMV layout, which Tortie lacks: download the model's GEMM version"
    if unknown := layouts - _LAYOUTS:
        return f"is stored as {min(unknown)}, which Tortie lacks: {CURE}"
    places = {str(place) for place in _stated(settings.get("transform_config"), "location")}
    if settings.get("rotation") or places - {"weight_input", "weight_output"}:
        return f"needs its activations rotated as it runs, which Tortie lacks: {CURE}"
    return None
