"""A step as plain data: all that passes from the scheduler to the devices."""

from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from backends.engine.scheduling.pages import PAGE_SIZE, pages_for
from backends.engine.scheduling.sequence import GroupTable, Sequence, StateTable
from common.protocol.images import PlacedImage


def pending_id(row: int) -> int:
    """The id that stands for a token which only the device has yet: that row of its samples."""
    return -1 - row


class GroupPages(NamedTuple):
    """The pages that a chunk needs in one `CacheGroup`: those from its sequence's `first` on."""

    first: int
    pages: "array[int]"


class ChunkStates(NamedTuple):
    """The recurrent states that a chunk reads and writes. It writes none that the step reads."""

    source: int | None  # None at the start of a sequence
    targets: dict[int, int]  # by the number of tokens that each is to stand for


class Chunk(NamedTuple):
    """Positions `start` to `end` of one sequence."""

    sequence_id: int
    start: int
    end: int
    ids: "array[int]"  # one for each position; a negative one is a `pending_id`
    pages: "array[int]"  # the sequence's page table, as far as `end`
    last: bool  # it reaches the sequence's end, so its logits give the next token
    adapter_slot: int | None = None
    groups: tuple[GroupPages, ...] = ()
    images: tuple[PlacedImage, ...] = ()  # all its sequence's
    states: ChunkStates | None = None
    in_prompt: bool = False  # it starts before its sequence's reply

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_prefill(self) -> bool:
        """Whether it takes the kernels for prompts, rather than those for replies. They round
        differently, so a token's own position decides, unless a reply must be computed again."""
        return self.in_prompt or self.size > PAGE_SIZE


class Shift(NamedTuple):
    """Fills a sequence's pages with tokens that are in the cache `distance` positions further on.

    The move must run from the first token to the last, since a page may be among both lists.
    """

    seam: Chunk  # the few tokens around the cut, which are computed; the targets come next
    sources: "array[int]"  # the first token is `distance % PAGE_SIZE` into the first page
    targets: "array[int]"
    distance: int

    @property
    def end(self) -> int:
        return self.seam.end + len(self.targets) * PAGE_SIZE


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """The work of one step. It is a snapshot that shares nothing, and can be pickled."""

    chunks: tuple[Chunk, ...]  # in `_kernel_order`
    caches_only: bool = False  # nobody will read the step's hidden states


def snapshot(scheduled: Collection[tuple[Sequence, int]]) -> SchedulerOutput:
    """The step that takes each sequence from the given start to its `computed`."""
    chunks = tuple(sorted([_chunk(*entry) for entry in scheduled], key=_kernel_order))
    is_read = any(c.last for c in chunks) or any(sequence.unscored for sequence, _ in scheduled)
    return SchedulerOutput(chunks, caches_only=not is_read)


def count_sampled(chunks: Iterable[Chunk]) -> int:
    """How many chunks there are up to the last one that gives a next token."""
    return max((count for count, chunk in enumerate(chunks, 1) if chunk.last), default=0)


def _kernel_order(chunk: Chunk) -> tuple[bool, bool]:
    """Replies come first, then the chunks that may hold a prompt's last page, and then the rest."""
    return chunk.is_prefill, not chunk.last and chunk.size > PAGE_SIZE


def _chunk(sequence: Sequence, start: int) -> Chunk:
    end, table = sequence.computed, sequence.page_table
    ids, last = sequence.tokens[start:end], end >= sequence.length
    if last and sequence.pending_row is not None:
        ids.append(pending_id(sequence.pending_row))
    ids.extend(sequence.draft_tokens)
    count, slot = pages_for(end), sequence.adapter.slot if sequence.adapter else None
    pages, in_prompt = table.pages[:count], start < sequence.prompt_length
    chunk = Chunk(
        sequence.id, start, end, ids, pages, last, slot, (), sequence.images, None, in_prompt
    )
    for own in table.groups:
        chunk = _with_group(chunk, own)
    return chunk


def _with_group(chunk: Chunk, table: GroupTable | StateTable) -> Chunk:
    if isinstance(table, GroupTable):
        pages = GroupPages(table.first, table.held[: len(chunk.pages) - table.first])
        return chunk._replace(groups=(*chunk.groups, pages))
    source = table.states[chunk.start] if chunk.start else None
    targets = {end: state for end, state in table.states.items() if chunk.start < end <= chunk.end}
    return chunk._replace(states=ChunkStates(source, targets))
