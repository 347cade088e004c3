"""The recurrent states that a step reads and writes, as the kernels see them: by row."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.step import Chunk

NO_STATE = -1  # as a source, a state of zeros
_LONGEST_RUN = 64  # the work on a run grows with the square of its length


class Run(NamedTuple):
    """Rows of one chunk, of which only the last can have a target."""

    rows: slice
    source: int | None  # None if it goes on from the run before
    target: int


@dataclass(frozen=True)
class StateRows:
    """Int32 tensors on the device. A row of padding is a chunk that reads and writes nothing."""

    sources: Tensor  # the state before the row's chunk
    depths: Tensor  # how many rows of its chunk come before it
    targets: Tensor  # where the state after it is written
    by_pages: Tensor  # whether its chunk is a prompt's, with no target in the midst of a page
    ends: Tensor  # not by row: where each chunk ends, and then the number of rows

    @staticmethod
    def pack(chunks: Sequence[Chunk], rows: int) -> "array[int]":
        sources, targets = array("i", [NO_STATE]) * rows, array("i", [NO_STATE]) * rows
        depths, by_pages = array("i", [0]) * rows, array("i", [0]) * rows
        ends, first = array("i"), 0
        for chunk in chunks:
            assert chunk.states is not None, "a recurrent model's chunks need states"
            source, written = chunk.states
            own = slice(first, first := first + chunk.size)
            depths[own] = array("i", range(chunk.size))
            ends.append(own.stop)
            if chunk.is_prefill and all(end % PAGE_SIZE == 0 for end in {*written} - {chunk.end}):
                by_pages[own] = array("i", [1]) * chunk.size
            if source is not None:
                sources[own] = array("i", [source]) * chunk.size
            for end, state in written.items():
                targets[own.start + end - chunk.start - 1] = state
        ends.extend(range(first + 1, rows + 1))
        return (
            sources + depths + targets + by_pages + ends + array("i", [rows]) * (rows - len(ends))
        )

    @classmethod
    def split_off(cls, packed: Tensor, rows: int) -> tuple[Self, Tensor]:
        """Views what `pack` made, and gives the rest."""
        return cls(*packed[: 5 * rows].view(5, rows)), packed[5 * rows :]

    @property
    def columns(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.sources, self.depths, self.targets

    @cached_property
    def runs(self) -> list[Run]:
        """All the rows in order. The host waits for the device."""
        sources, depths, targets = (column.tolist() for column in self.columns)
        runs, first = [], 0
        for end, (target, next_depth) in enumerate(zip(targets, [*depths[1:], 0], strict=True), 1):
            if target != NO_STATE or next_depth % _LONGEST_RUN == 0:
                runs.append(
                    Run(slice(first, end), None if depths[first] else sources[first], target)
                )
                first = end
        return runs
