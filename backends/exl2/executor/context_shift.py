"""Moves cached keys and values to earlier positions, in torch operations that suit any device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.step import Shift
from backends.engine.transfer import upload
from backends.exl2.kernels.torch_ops import turn
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.parameters import Attention
from common.protocol.loading import CacheMode

# Each move rounds a key again, and the errors add up. docs/api/long-chats.md has their effect.
_MOST_SHIFTS: dict[CacheMode, int] = {"FP16": 10_000, "Q8": 256, "Q6": 50, "Q4": 8}


def most_shifts(model: ModelSpec) -> int:
    """How often a key may be moved: never, if positions are added to the embedding."""
    return _MOST_SHIFTS[model.cache_mode] if model.weights.positions is None else 0


def shift_caches(layers: Sequence[Attention], shift: Shift, at_once: int) -> None:
    """Does the shift in layers that share a device, `at_once` elements of keys at a time."""
    tokens = max(at_once // max(layer.kv_heads * layer.head_dim for layer in layers), 1)
    targets = _slots(shift.targets)
    sources = _slots(shift.sources)[shift.distance % PAGE_SIZE :][: len(targets)]
    blocks = upload(np.stack([sources, targets]), layers[0].keys.device).split(tokens, dim=1)
    for layer in layers:
        turn_back = _turning(layer, -shift.distance)
        for read, written in blocks:  # in order, since a target may be an earlier block's source
            keys = layer.format.decode(layer.keys.index_select(0, read), torch.float32)
            turned = layer.format.encode(keys.float() @ turn_back)
            _words(layer.keys).index_copy_(0, written, _words(turned.to(layer.keys.dtype)))
            if not layer.latent_rank:  # whose values have moved with their keys
                values = _words(layer.values)
                values.index_copy_(0, written, values.index_select(0, read))


def _words(vectors: Tensor) -> Tensor:
    """A view with few, wide elements, since indexing takes about as long for one of any width."""
    tokens = vectors.flatten(1)
    return tokens if tokens[0].nbytes % 8 else tokens.view(torch.int64)


def _slots(pages: Sequence[int]) -> NDArray[np.int64]:
    return (np.array(pages, np.int64)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()


def _turning(layer: Attention, positions: int) -> Tensor:
    """The matrix that moves a cached key by so many positions: float32 [head_dim, head_dim].

    It undoes a quantised cache's rotation, applies RoPE without its gain, and rotates again.
    """
    device, rotate = layer.keys.device, layer.format.rotate
    basis = rotate(torch.eye(layer.head_dim, device=device))
    by = torch.full((1,), positions, device=device)
    return rotate(turn(basis[None], layer.rotation._replace(gain=1.0), by)[0])
