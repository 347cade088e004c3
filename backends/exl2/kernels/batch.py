"""A step's tokens as the kernels see them: one row per token."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, dropwhile
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.step import Chunk
from backends.exl2.kernels.batch_images import BatchImages
from backends.exl2.kernels.state_rows import StateRows


class Span(NamedTuple):
    """The rows of one chunk. They are the last of `length` tokens, whose pages are listed."""

    rows: slice
    length: int
    page_start: int


class Prefills(NamedTuple):
    """Where a step's chunks of prompts lie. They follow its replies, and any padding is one more.

    A kernel reads this on the device, so one CUDA graph serves every such step of its size.
    """

    bounds: Tensor  # the first row of each, and then the step's number of rows
    most: int  # how many there can be


class BatchLayout(NamedTuple):
    """What a model's steps hold besides their tokens and their pages of the main pool."""

    group_spares: tuple[int, ...] = ()  # for each `CacheGroup` of pages, the one for the padding
    recurrent: bool = False  # whether they have `StateRows`


PLAIN = BatchLayout()


@dataclass(frozen=True)
class Batch:
    """A step as int32 tensors on the device. Row r's pages start at `pages[page_starts[r]]`."""

    ids: Tensor  # a negative one is a `pending_id`
    positions: Tensor
    page_starts: Tensor
    pages: Tensor
    spans: tuple[Span, ...]  # empty in a CUDA graph, where only the tensors' contents can change
    groups: tuple["Batch", ...] = ()  # the same rows, with their pages in each `CacheGroup`
    images: BatchImages = BatchImages()  # noqa: RUF009 (it is immutable)
    states: StateRows | None = None  # if the model has recurrent layers
    prefills: Prefills | None = None  # without them, all rows are treated as replies

    @classmethod
    def unpack(
        cls,
        packed: Tensor,
        rows: int,
        spans: tuple[Span, ...] = (),
        layout: BatchLayout = PLAIN,
        most_prefills: int | None = None,
    ) -> "Batch":
        """Views what `pack` made. `most_prefills` is at least its chunks' `count_prefills`, and
        by default allows for every span."""
        states, packed = StateRows.split_off(packed, rows) if layout.recurrent else (None, packed)
        bounds, packed = packed[: rows + 1], packed[rows + 1 :]
        columns = 3 + len(layout.group_spares)
        ids, positions, *page_starts = packed[: columns * rows].view(columns, rows)
        pages, chunks = packed[columns * rows :], len(spans) // len(page_starts)
        most = chunks if most_prefills is None else most_prefills
        prefills = Prefills(bounds, most + 1) if most else None
        by_pool = (spans[pool * chunks : (pool + 1) * chunks] for pool in range(len(page_starts)))
        main, *others = (
            cls(ids, positions, starts, pages, own, prefills=prefills)
            for starts, own in zip(page_starts, by_pool, strict=True)
        )
        return replace(main, groups=tuple(others), states=states)

    def in_group(self, group: int | None) -> "Batch":
        return self if group is None else self.groups[group]

    def with_images(self, images: BatchImages) -> "Batch":
        groups = tuple(group.with_images(images) for group in self.groups)
        return replace(self, groups=groups, images=images)

    @cached_property
    def slots(self) -> Tensor:
        """Where in the cache each row's key and value belong."""
        pages = self.pages[self.page_starts + self.positions // PAGE_SIZE]
        return pages * PAGE_SIZE + self.positions % PAGE_SIZE

    @cached_property
    def listed_slots(self) -> Tensor:
        """Every slot of every listed page."""
        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device=self.pages.device)
        return (self.pages[:, None] * PAGE_SIZE + offsets).flatten()


def count_prefills(chunks: Sequence[Chunk]) -> int:
    """How many of the chunks take the kernels for prompts: all from the first that needs them."""
    return len([*dropwhile(lambda chunk: not chunk.is_prefill, chunks)])


def pack(
    chunks: Sequence[Chunk],
    rows: int,
    spare_page: int,
    layout: BatchLayout = PLAIN,
) -> tuple[NDArray[np.int32], tuple[Span, ...]]:
    """Packs the chunks into the one array that `Batch.unpack` reads, so a step costs one copy.

    They are padded to `rows` rows, and the padding writes to `spare_page`. The spans are the main
    pool's, and then each group's.
    """
    ids, positions, page_starts, pages = array("i"), array("i"), array("i"), array("i")
    for chunk in chunks:
        ids += chunk.ids
        positions.extend(range(chunk.start, chunk.end))
    padding, spans = array("i", [0]) * (rows - len(ids)), []
    for pool, spare in enumerate([spare_page, *layout.group_spares]):
        row = 0
        for chunk in chunks:
            # A group lists no pages before its `first`, so there the start points into the lists
            # before its own. The main pool's are long enough for that, and no kernel reads there.
            first, own = chunk.groups[pool - 1] if pool else (0, chunk.pages)
            size, start = chunk.size, len(pages) - first
            spans.append(Span(slice(row, row := row + size), chunk.end, start))
            page_starts += array("i", [start]) * size
            pages += own
        page_starts.extend([len(pages)] * len(padding))
        pages.append(spare)
    packed = _bounds(chunks, rows) + ids + padding + positions + padding + page_starts + pages
    if layout.recurrent:
        packed = StateRows.pack(chunks, rows) + packed
    return np.frombuffer(packed, np.int32), tuple(spans)


def _bounds(chunks: Sequence[Chunk], rows: int) -> "array[int]":
    """`Prefills.bounds`, with the last repeated to make one more than there are rows."""
    bounds = array("i")
    if count := count_prefills(chunks):
        bounds.extend([*accumulate((chunk.size for chunk in chunks), initial=0)][-1 - count :])
    return bounds + array("i", [rows]) * (rows + 1 - len(bounds))
