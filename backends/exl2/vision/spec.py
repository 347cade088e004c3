"""All that is known of a vision tower before any weight is read, or Transformers imported."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from loguru import logger
from pydantic import ValidationError
from torch import Tensor

from backends.exl2.config.architecture import Architecture
from backends.exl2.config.hf_config import RawConfig
from backends.exl2.formats import has_matrix, read_matrix, read_sized
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.kernels.devices import arch_of
from backends.exl2.vision.families import VisionConfig, VisionFamily, vision_family
from common.errors import LoadError
from common.protocol.image_layouts import ImageLayout
from common.protocol.loading import LoadOptions
from common.storage.model_files import bad_key, read_config, read_json

# What only some releases of Transformers put into a tower's names.
_OPTIONAL_PARTS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")
_FLOATS = (torch.half, torch.bfloat16, torch.float32)
_AMPERE = 80
_LIBRARIES = 128 << 20  # its kernels, its thread's cuBLAS, and the allocator's rounding
_PIXEL_BYTES = 3 * (1 + 4 * 4)  # as it arrives, and in float32 on its way to being patches


def tower_dtype(device: torch.device) -> torch.dtype:
    """FP16 where a tower that overflows it can turn to BF16, and otherwise float32."""
    lacks_bf16 = device.type == "cpu" or (arch_of(device) or _AMPERE) < _AMPERE
    return torch.float32 if lacks_bf16 else torch.half


@dataclass(frozen=True, slots=True)
class TowerSpec:
    """A tower's settings, and views of its weights. It includes the projection to the decoder."""

    shape: Architecture  # the decoder's
    raw: RawConfig
    family: VisionFamily
    config: VisionConfig
    checkpoint: Checkpoint
    keys: dict[str, str]  # the checkpoint's for its tensors and modules, by their plainest names
    parameters: int

    @classmethod
    def read(cls, folder: Path, shape: Architecture, reader: type[Checkpoint]) -> Self | None:
        """The folder's tower, if Tortie runs its kind. Raises LoadError if it is incomplete."""
        if (family := vision_family(shape.name, raw := read_config(folder))) is None:
            return None
        checkpoint = reader(folder, raw)  # the decoder's renames would fit some of its names too
        keys = {
            name: key
            for tensor in checkpoint
            for key in (tensor, tensor.rpartition(".")[0])
            if (name := _OPTIONAL_PARTS.sub("", key)).partition(".")[0] in family.modules
        }
        if not keys:
            raise LoadError(f"{folder} has no weights for its vision tower.")
        try:
            config = family.config(raw, _processor(folder))
        except ValidationError as error:
            raise bad_key(folder, error) from None
        if config.mrope_section and 2 * sum(config.mrope_section) != shape.rotary_dim:
            raise LoadError(f"{folder} has an mrope_section that does not suit its heads.")
        return cls(shape, raw, family, config, checkpoint, keys, _count(checkpoint, keys.values()))

    @property
    def layout(self) -> ImageLayout:
        return self.family.layout(self.config)

    def size(self, device: torch.device) -> int:
        """The bytes of its weights on the device, where none is quantised."""
        return self.parameters * tower_dtype(device).itemsize

    def peak(self, device: torch.device, chunk_size: int) -> int:
        """The most bytes that it borrows: for the largest view, and a step's features."""
        config, itemsize = self.config, tower_dtype(device).itemsize
        inner = config.intermediate_size or 4 * config.width
        # A block's input, norm and attention, RoPE's float32 copies, and the MLP's three results.
        patch = itemsize * (10 * config.width + 3 * inner) + 4 * 6 * config.width
        pixels = self.layout.largest_view
        levels = 1 + len(config.deepstack_visual_indexes)
        features = pixels // config.cell**2
        # An idle engine's step has two chunks.
        results = self.shape.hidden * (features + 2 * chunk_size) * (2 * itemsize * levels + 4)
        view = pixels * _PIXEL_BYTES + pixels // config.patch_size**2 * patch
        return _LIBRARIES + view + results

    def tensor(self, name: str, shape: torch.Size) -> Tensor:
        """The weights that Transformers has under this name, unquantised. Raises LoadError."""
        module, _, kind = (name := _OPTIONAL_PARTS.sub("", name)).rpartition(".")
        key = self.keys.get(module, module)
        is_quantised = _is_quantised(self.checkpoint, key)
        if module.endswith(".qkv") and not (is_quantised or name in self.keys):  # EXL3 parts it
            third = torch.Size([shape[0] // 3, *shape[1:]])
            parts = (f"{module.removesuffix('qkv')}{part}_proj.{kind}" for part in "qkv")
            return torch.cat([self.tensor(part, third) for part in parts])
        if not is_quantised:
            tensor = self.checkpoint[self.keys.get(name, name)]
        elif kind == "weight":
            tensor = read_sized(self.checkpoint, key, shape[1], shape[0]).dequantise().T
        else:
            tensor = self.checkpoint[f"{key}.{kind}"][: shape[0]]  # EXL3 pads it
        if tensor.shape != shape:
            raise LoadError(
                f"{name} in {self.checkpoint.folder} is {list(tensor.shape)}, and config.json "
                f"makes it {list(shape)}."
            )
        return tensor


def find_tower(
    options: LoadOptions, shape: Architecture, reader: type[Checkpoint] = Checkpoint
) -> TowerSpec | None:
    """The model's tower, if it has a usable one. Without, it loads all the same, for text: the
    setting outlasts a switch of models."""
    try:
        tower = TowerSpec.read(options.folder, shape, reader)
    except LoadError as error:
        logger.log("WARNING" if options.vision else "INFO", "Images cannot be read: {}", error)
        return None
    if options.vision and not tower:
        logger.warning("model.vision is on, but Tortie has no vision tower for {}.", shape.name)
    return tower


def _is_quantised(checkpoint: Checkpoint, module: str) -> bool:
    if (weight := f"{module}.weight") in checkpoint:
        return checkpoint[weight].dtype not in _FLOATS
    return has_matrix(checkpoint, module)


def _count(checkpoint: Checkpoint, keys: Collection[str]) -> int:
    """How many weights those tensors and modules have."""
    quantised = {
        key: read_matrix(checkpoint, key) for key in keys if _is_quantised(checkpoint, key)
    }
    plain = (key for key in keys if key in checkpoint and key.rpartition(".")[0] not in quantised)
    decoded = sum((matrix.rows + 1) * matrix.columns for matrix in quantised.values())
    return decoded + sum(checkpoint[key].numel() for key in plain)


def _processor(folder: Path) -> dict[str, Any]:
    """The image processor's settings, from where newer or older Transformers save them."""
    settings = read_json(folder / "processor_config.json").get("image_processor")
    if not isinstance(settings, dict):
        settings = read_json(folder / "preprocessor_config.json")
    if not settings:
        raise LoadError(
            f"{folder} has no preprocessor_config.json. Copy it from the original model's "
            "repository."
        )
    return settings
