"""The model to convert, checked before any work begins."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger

from backends.exl2.config.architecture import Architecture, parse_architecture
from backends.exl2.drafting.mtp import MtpSpec, find_mtp
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.formats.exl2 import UNIT_ROWS, WIDTHS
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.weights import Weights, find_weights
from common.errors import LoadError, TortieError
from common.storage.model_files import read_config, why_no_config
from common.storage.model_folders import has_model

# Some makers publish a model only in one of these, so there is nothing finer to start from.
_ORIGINAL_METHODS = ("fp8", "mxfp4")


class ConversionError(TortieError):
    """A folder cannot be quantised."""


@dataclass(frozen=True, slots=True)
class Source:
    """A model that can be converted: unquantised, or in one of the formats that makers use."""

    folder: Path
    config: dict[str, Any]
    shape: Architecture
    checkpoint: Checkpoint
    weights: Weights
    mtp: MtpSpec | None = None

    @property
    def spec(self) -> ModelSpec:
        """The model as the decoder's builder takes it, at its own context."""
        model = ModelSpec(self.shape, self.weights, "FP16", rope_scale=1, rope_alpha=1)
        return model.stretched(self.shape.context)


def check_request(destination: Path, bits: float, head_bits: int) -> None:
    """Raises ConversionError if EXL2 has no such bit rates, or `destination` exists."""
    if not 2 <= bits <= 8:
        raise ConversionError(f"EXL2 has 2 to 8 bits a weight, not {bits:g}.")
    if head_bits not in WIDTHS:
        raise ConversionError(f"The head's width must be one of {WIDTHS}, not {head_bits}.")
    if os.path.lexists(destination):
        raise ConversionError(f"{destination} already exists. Remove it, or choose another name.")


def read_source(folder: Path) -> Source:
    """Opens the model in `folder`. Raises ConversionError if it cannot be converted."""
    if not has_model(folder):
        raise ConversionError(_why_no_model(folder))
    quantised = ConversionError(
        f"{folder} is already quantised. Start from FP16, BF16 or its maker's FP8 weights."
    )
    try:
        config = read_config(folder)
        settings = config.get("quantization_config")
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if settings is not None and method not in _ORIGINAL_METHODS:
            raise quantised
        shape = parse_architecture(config, folder)
        checkpoint = Checkpoint(folder, config, shape.family.renames)
        weights = find_weights(checkpoint, shape)
    except LoadError as error:
        raise ConversionError(str(error)) from None

    matrices = [m for layer in weights.layers for m in layer.matrices if m is not layer.router]
    # Older folders do not say in their config that they are quantised.
    if not method and any(matrix.is_quantised for matrix in (*matrices, weights.head)):
        raise quantised
    for matrix in matrices:
        if matrix.rows % UNIT_ROWS or matrix.columns % UNIT_ROWS:
            raise ConversionError(
                f"{folder} has a matrix of {matrix.rows} by {matrix.columns}, and EXL2 needs "
                f"multiples of {UNIT_ROWS}. Serve it as it is."
            )
    source = Source(folder, config, shape, checkpoint, weights)
    try:
        return replace(source, mtp=find_mtp(replace(source.spec, checkpoint=checkpoint)))
    except LoadError as error:
        logger.warning("The model's MTP head is left out, since it cannot be read: {}", error)
        return source


def _why_no_model(folder: Path) -> str:
    if not os.path.exists(folder):  # noqa: PTH110 (pathlib raises on a long name)
        return (
            f"There is no folder {folder.absolute()}. Give the path of a model's folder; the "
            "command `download` fetches one from the Hub."
        )
    if not folder.is_dir():
        return f"{folder} is a file. Give the folder that has config.json and the safetensors."
    return why_no_config(folder)
