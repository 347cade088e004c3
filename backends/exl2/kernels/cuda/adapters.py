"""LoRA on our kernels: two launches for a site, however many adapters the batch has."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from backends.exl2.kernels.cuda.launcher import Launcher
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.lora_site import MOST_RANK, LoraSite

_SPLITS = 8  # of a short step's sums, which would otherwise keep few multiprocessors busy
_EXPANDED_COLUMNS = 512  # by a block


class Target(ctypes.Structure):
    """A product that the `expand` kernel adds to, as a C struct."""

    _fields_ = (("y", ctypes.c_void_p), ("columns", ctypes.c_int), ("stride", ctypes.c_int))


class Targets(ctypes.Structure):
    """A site's products, up to three, as one kernel argument."""

    _fields_ = (("parts", Target * 3),)


def adapt(
    launcher: Launcher, x: Tensor, products: Sequence[Tensor], site: LoraSite, tiles: Tensor
) -> None:
    """Adds each row's LoRA update to `products`, in place."""
    (rows, width), parts = x.shape, len(products)
    # Ordered sums need one count for all steps, and long ones have no room for more.
    is_short = rows <= launcher.card.most_packed_tokens
    splits = _SPLITS if is_short and launcher.sums is not Sums.ORDERED else 1
    shrunk = torch.empty(rows, parts, splits, MOST_RANK, dtype=torch.float32, device=x.device)
    launcher.kernel("shrink", SPLITS=splits)(
        (splits, 2 * parts, len(tiles)), 256, x, width // 8, tiles, site.table, shrunk
    )
    targets = Targets(tuple(Target(y.data_ptr(), y.shape[1], y.stride(0)) for y in products))
    blocks = -(-max(y.shape[1] for y in products) // _EXPANDED_COLUMNS)
    launcher.kernel("expand", SPLITS=splits)(
        (blocks, parts, len(tiles)), 256, shrunk, tiles, site.table, targets
    )
