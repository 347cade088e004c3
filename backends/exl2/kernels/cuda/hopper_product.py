"""Plans and launches multiply_hopper.cu, the product for many tokens on Hopper."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.kernels.cuda.description import RUN, Output, Product
from backends.exl2.kernels.cuda.launcher import Launcher
from backends.exl2.kernels.cuda.packed import SLAB_ROWS, Coding, Packed

_STRIPS = 4  # in a job
_THREADS = 384
_MOST_STAGES = 8
_OTHER_SHARED = 18 << 10  # bytes: a block's results, and room to align its stages
# By the tokens in a group: the microseconds that a block of an H100 takes for a slab, and to end
# a job. They only choose among launches that all give the same bits.
_MICROSECONDS = {32: (0.46, 0.5), 64: (0.54, 1.2), 96: (0.64, 1.7), 128: (0.74, 2.0)}
_SPLIT_MICROSECONDS, _SPLIT_FLOATS_A_MICROSECOND = 1.5, 6e5
_LARGE = 10_000  # slabs in all of a product's strips: about 40 million weights
GROUP_SIZES = tuple(_MICROSECONDS)


class Jobs(ctypes.Structure):
    """How a launch cuts its work, as a C struct."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("groups", "blocks_of_strips", "splits", "shares", "stages")
    )


class JobSize(NamedTuple):
    """The size of a product's jobs."""

    height: int  # the tokens in a group
    splits: int = 1  # how many jobs share a strip's slabs: one, or one for each run


@lru_cache(maxsize=1024)
def fastest_job_size(
    tokens: int, strips: int, slabs: int, runs: int, multiprocessors: int
) -> JobSize:
    """Tall groups decode each weight less often, and small jobs keep more of the card busy."""

    def microseconds(size: JobSize) -> float:
        (per_slab, per_job), splits = _MICROSECONDS[size.height], size.splits
        jobs = -(-tokens // size.height) * -(-strips // _STRIPS) * splits
        joining = _SPLIT_MICROSECONDS + splits * tokens * strips * 32 / _SPLIT_FLOATS_A_MICROSECOND
        waves = -(-jobs // multiprocessors)
        return waves * (slabs / splits * per_slab + per_job) + joining * (splits > 1)

    sizes = (JobSize(height, splits) for height in GROUP_SIZES for splits in (1, runs))
    return min(sizes, key=microseconds)


@dataclass(frozen=True, slots=True)
class HopperProduct:
    """The launches for products of one shape and coding."""

    launcher: Launcher
    layouts: Sequence[Packed]
    shares: int
    defines: Mapping[str, int]

    def gains(self, tokens: int) -> bool:
        """Whether it beats `multiply`, which needs fewer launches, and starts sooner."""
        return tokens > (24 if self._strips * self.layouts[0].slabs > _LARGE else 32)

    def __call__(self, product: Product, x: Tensor) -> Tensor:
        runs = 1 if product.output == Output.GATED else -(-self.shares // RUN)
        slabs, multiprocessors = self.layouts[0].slabs, self.launcher.card.multiprocessors
        size = fastest_job_size(len(x), self._strips, slabs, runs, multiprocessors)
        y = x.new_empty(len(x), product.columns, dtype=product.dtype)
        if size.splits == 1:
            return self._launch(product, x, y, size)
        each_run = self._launch(product, x, y.new_empty(runs, *y.shape, dtype=torch.float32), size)
        quads, bias = product.columns // 4, ctypes.c_void_p(product.bias)
        self.launcher.kernel("add_runs")(
            (len(x), -(-quads // 256), 1),
            256,
            *(each_run, runs, quads, bias, y, product.output == Output.FLOATS),
        )
        return y

    def by_experts(
        self, product: Product, x: Tensor, table: Tensor, tiles: Tensor, height: int
    ) -> Tensor:
        """Multiplies each tile, of up to `height` rows, by the expert that it names in `table`."""
        y = x.new_empty(len(x), product.columns, dtype=product.dtype)
        return self._launch(product, x, y, JobSize(height), table, tiles)

    @property
    def _strips(self) -> int:
        return sum(layout.strips for layout in self.layouts)

    def _launch(
        self,
        product: Product,
        x: Tensor,
        y: Tensor,
        size: JobSize,
        table: Tensor | None = None,
        tiles: Tensor | None = None,
    ) -> Tensor:
        (height, splits), (tokens, rows), card = size, x.shape, self.launcher.card
        groups = -(-tokens // height) if tiles is None else len(tiles)
        inputs = len(self.layouts) if self.defines["PAIR_BITS"] else 1  # see `input_of`
        slabs = self.layouts[0].slabs
        arranged = x.new_empty(inputs, groups, slabs, height, SLAB_ROWS)
        self.launcher.kernel("arrange", **Coding().defines)(
            (groups * height // 32, slabs, inputs), 256, x, arranged, tokens, rows, height, tiles
        )

        stage_bytes = 2 * SLAB_ROWS * height + (18 << 10)  # a `Stage`
        stages = min((card.shared_bytes - _OTHER_SHARED) // stage_bytes, _MOST_STAGES)
        jobs = Jobs(groups, -(-self._strips // _STRIPS), splits, self.shares, stages)
        variant = {"TOKEN_TILES": height // 8, "EXPERTS": int(tiles is not None)}
        self.launcher.kernel("multiply_hopper", **variant, **self.defines)(
            (min(groups * jobs.blocks_of_strips * splits, card.multiprocessors), 1, 1),
            _THREADS,
            *(product, arranged, y, tokens, table, tiles, jobs),
            shared=stages * stage_bytes + 1024,
        )
        return y
