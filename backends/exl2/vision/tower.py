"""Runs Transformers' vision towers. Importing it takes seconds, so only a load that needs one does.

The names of the towers' classes move between releases, so it goes by a family's base model.
"""

import copy
from collections import deque
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from loguru import logger
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers.initialization import no_init_weights

from backends.exl2.kernels.cuda.sums import SUMS_LOCK
from backends.exl2.kernels.devices import on_device
from backends.exl2.vision.spec import TowerSpec, tower_dtype
from common.errors import LoadError
from common.protocol.images import Image, View

# By this name, a tower says where its windows are, and makes no mask.
_ATTENTION = "tortie_flash_attention"
_UNUSED_PARTS = ("quantization_config", "audio_config")


class Tower:
    """A vision tower on a device."""

    def __init__(self, spec: TowerSpec, device: torch.device) -> None:
        """Raises LoadError."""
        self._family, self._config, self._hidden = spec.family, spec.config, spec.shape.hidden
        self._device, self._dtype = device, tower_dtype(device)
        self._model = _without_weights(spec, self._dtype)
        self._weights: list[Tensor] = []
        for part in spec.family.modules:
            stored = self._model.get_submodule(part).state_dict(prefix=f"{part}.", keep_vars=True)
            for name, weight in stored.items():
                weight.data = spec.tensor(name, weight.shape).to(device, self._dtype, copy=True)
                self._weights.append(weight)
        self._model.to(device).eval()
        if device.type == "cuda":
            # cuDNN would build kernels for every new size, and take memory that no plan has.
            torch.backends.cudnn.enabled = False
            torch.backends.cuda.enable_cudnn_sdp(False)
            _pace(self._model, device)
            # Or the first image would wait a second for torch to load its kernels.
            self.encode(spec.layout.prepare(PIL.Image.new("RGB", (448, 448), "grey")))

    def encode(self, image: Image) -> Tensor:
        """The image's features in host memory: [1 + DeepStack's layers, features, hidden]."""
        with torch.inference_mode(), on_device(self._device), SUMS_LOCK:
            features = torch.cat([self._encode(view) for view in image.views], dim=1)
        return features.view(len(features), image.features, self._hidden)

    def _encode(self, view: View) -> Tensor:
        result = self._model.get_image_features(**self._inputs(self._pixels(view)))
        levels = [result.pooler_output, *getattr(result, "deepstack_features", ())]
        features = torch.stack([level[0] for level in levels])
        if self._dtype == torch.half and not features.isfinite().all():
            self._turn_to_bf16()
            return self._encode(view)
        return features.cpu()

    def _turn_to_bf16(self) -> None:
        """It has float32's range in the same memory, and eight times FP16's error."""
        logger.info("The vision tower overflows FP16, so it now runs in BF16.")
        self._dtype = torch.bfloat16
        for weight in self._weights:
            weight.data = weight.data.bfloat16()

    def _pixels(self, view: View) -> Tensor:
        """[3, height, width], as the model's image processor would give them."""
        config, rgb = self._config, torch.from_numpy(np.frombuffer(view.rgb, np.uint8).copy())
        pixels = rgb.to(self._device).view(view.height, view.width, 3).float()
        if config.do_rescale:
            pixels *= config.rescale_factor
        if config.do_normalize:
            pixels -= pixels.new_tensor(config.image_mean)
            pixels /= pixels.new_tensor(config.image_std)
        return pixels.permute(2, 0, 1).to(self._dtype)

    def _inputs(self, pixels: Tensor) -> dict[str, Any]:
        config, (_, height, width) = self._config, pixels.shape
        match self._family.inputs:
            case "plain":
                return {"pixel_values": pixels[None]}
            case "tiles":
                return {"pixel_values": pixels[None, None]}
            case "sized":
                return {"pixel_values": pixels[None], "image_sizes": [(height, width)]}
            case "positioned":  # patch by patch, each with its column and row
                side = config.patch_size
                patches = pixels.reshape(3, height // side, side, -1, side).permute(1, 3, 2, 4, 0)
                rows, columns = (torch.arange(n, device=self._device) for n in patches.shape[:2])
                return {
                    "pixel_values": patches.reshape(1, -1, 3 * side * side),
                    "image_position_ids": torch.cartesian_prod(rows, columns).flip(1)[None],
                }
            case "patches":  # cell by cell, each a video of equal frames
                cell, side = (config.merge, config.patch_size), config.patch_size
                patches = pixels.reshape(3, height // config.cell, *cell, -1, *cell)
                patches = patches.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, side * side)
                frames = patches.expand(-1, -1, config.temporal_patch_size, -1).flatten(1)
                grid = torch.tensor([[1, height // side, width // side]], device=self._device)
                return {"pixel_values": frames, "image_grid_thw": grid}


def _without_weights(spec: TowerSpec, dtype: torch.dtype) -> Any:
    """The family's base model, with a text half of no size, and its weights not yet touched."""
    raw = {key: value for key, value in spec.raw.items() if key not in _UNUSED_PARTS}
    try:
        config = getattr(transformers, spec.shape.name).config_class(**copy.deepcopy(raw))
        text = config.get_text_config()
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        with no_init_weights():
            model = transformers.AutoModel.from_config(config, dtype=dtype)
    except Exception as error:  # the library raises nothing narrower
        folder = spec.checkpoint.folder
        raise LoadError(f"Transformers cannot build the tower of {folder}: {error}") from None
    transformers.AttentionInterface.register(_ATTENTION, _attend)
    model.config.vision_config._attn_implementation = _ATTENTION
    for module in model.modules():
        if isinstance(module, nn.Conv3d):
            module.forward = partial(_embed_patches, module)  # type: ignore[method-assign]
    return model


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Qwen's convolution, whose kernel is a whole patch, as one product and not one for each."""
    return linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _attend(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    """Attention over one view's [1, heads, patches, head_dim], that never forms the scores.

    `cu_seq_lens_q` has the bounds of its windows. Those of one size are a batch: Transformers' own
    code would launch kernels for each of hundreds.
    """
    if cu_seq_lens_q is None or len(cu_seq_lens_q) <= 2:
        attended = scaled_dot_product_attention(queries, keys, values, scale=scaling)
        return attended.transpose(1, 2), None
    by_patch = [each[0].transpose(0, 1) for each in (queries, keys, values)]
    result = by_patch[0].new_empty(by_patch[0].shape)
    for patches in _windows(cu_seq_lens_q, result.device):
        q, k, v = (each[patches].transpose(1, 2) for each in by_patch)
        result[patches] = scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2)
    return result[None], None


@lru_cache(maxsize=1)  # a view's blocks pass the same tensor, and to read it waits for the device
def _windows(bounds: Tensor, device: torch.device) -> list[Tensor]:
    """For each size of window: the patches of all that have it, as [windows, size]."""
    starts: dict[int, list[int]] = {}
    for start, stop in pairwise(bounds.tolist()):
        starts.setdefault(stop - start, []).append(start)
    return [
        (torch.tensor(own)[:, None] + torch.arange(size)).to(device) for size, own in starts.items()
    ]


def _pace(model: nn.Module, device: torch.device) -> None:
    """Keeps the host at most one of the tower's blocks ahead of the device. The tower shares a
    stream with the engine's steps, so a step then finds little queued before it."""
    ends: deque[torch.cuda.Event] = deque(maxlen=2)

    def wait(*unused: object) -> None:
        ends.append(torch.cuda.current_stream(device).record_event())
        SUMS_LOCK.release()  # a long step may need it meanwhile
        try:
            ends[0].synchronize()
        finally:
            SUMS_LOCK.acquire()

    for blocks in model.modules():
        for block in blocks if isinstance(blocks, nn.ModuleList) else ():
            block.register_forward_hook(wait)
