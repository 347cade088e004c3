"""The state of one sequence of tokens, and the changes that can be asked of it."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeVar

from backends.engine.scheduling.pages import PAGE_SIZE, page_digest, pages_for
from common.protocol.adapters import AdapterSlot
from common.protocol.generation import TierName
from common.protocol.images import PlacedImage

_IDS = itertools.count()


@dataclass(eq=False)
class GroupTable:
    """The pages that a sequence holds in one `CacheGroup`: those from its page `first` on.

    Only that group writes it.
    """

    first: int
    held: "array[int]"
    wanted_again: tuple[range, ...] = ()  # its pages that later requests are likely to need

    @property
    def end(self) -> int:
        return self.first + len(self.held)


@dataclass(eq=False)
class StateTable:
    """The recurrent states that a sequence holds. Only their `CacheGroup` writes it."""

    states: dict[int, int]  # by the number of tokens that each stands for, once it is computed
    wanted_again: frozenset[int]  # the numbers at which later requests are likely to begin


@dataclass(eq=False)
class PageTable:
    """The pages that hold a sequence's keys and values. A release replaces it with a new one."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    published: int = 0  # leading pages already offered to the prefix cache
    digests: list[bytes] = field(default_factory=list)  # the memo of `Sequence.digests`
    groups: tuple[GroupTable | StateTable, ...] = ()  # by `CacheGroup`; none while restoring
    reused: int = 0  # leading tokens that came from the cache with the pages
    is_shifted: bool = False  # some of them are the result of a context shift


class Sequence:
    """The tokens that the model attends to, and how many of them it has computed.

    Anyone may read it. Only `KVCacheManager` writes its page table, and only `Scheduler` the rest.
    """

    owner: str = ""  # whose turns it takes in the queue
    priority: int = 0  # among its owner's sequences; the lowest goes first
    salt: bytes = b""  # it shares pages only with sequences that have the same
    may_shift: bool = False  # whether it takes the inexact pages of a context shift
    question_end: int = 0  # where its chat's next turn may part from it, however far back
    partner: Self | None = None  # under CFG, the sequence without which it cannot go on
    images: tuple[PlacedImage, ...] = ()
    # Prompts and replies round differently. With this, a token is always computed as what it is.
    is_deterministic: bool = False

    def __init__(
        self, tokens: Iterable[int], limit: int, adapter: AdapterSlot | None = None
    ) -> None:
        self.id = next(_IDS)
        self.adapter = adapter
        self.tokens = array("i", tokens)
        self.prompt_length = len(self.tokens)  # the tokens after these are its reply
        self.limit = limit  # no token beyond this many needs computing
        self.computed = 0  # tokens that are in the pages, or on their way in a scheduled step
        self.cached: int | None = None  # tokens found in the prefix cache when first admitted
        self.restored = Counter[TierName]()  # those of them that came back from a tier
        # The next token's row among the ids being sampled, until the host has seen it.
        self.pending_row: int | None = None
        self.draft_tokens: list[int] = []  # what the scheduled step computes beyond `tokens`
        self.page_table = PageTable()

    @property
    def length(self) -> int:
        """The number of tokens, with the pending one."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def has_pages(self) -> bool:
        return bool(self.page_table.pages)

    @property
    def pages_needed(self) -> int:
        """How many pages it takes to compute the tokens that it has."""
        return pages_for(min(self.length, self.limit))

    @property
    def unscored(self) -> range:
        """The positions, besides the last, whose logits are still wanted."""
        return range(0)

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the prefix cache, which holds no logits."""
        return unscored.start if (unscored := self.unscored) else len(self.tokens) - 1

    @property
    def full_pages(self) -> int:
        """How many leading pages are filled with computed tokens that the host knows."""
        return min(self.computed, len(self.tokens)) // PAGE_SIZE

    @property
    def root(self) -> bytes:
        """Starts its chain of digests: all that a shared page must match, besides the tokens."""
        root = self.salt + (self.adapter.digest if self.adapter else b"")
        return root + b"deterministic" if self.is_deterministic else root

    def digests(self, start: int, end: int) -> list[bytes]:
        """The prefix cache's keys for pages `start` to `end`."""
        digests = self.page_table.digests
        for page in range(len(digests), end):
            tokens = self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
            previous = digests[-1] if page else self.root
            # All images have the same tokens, so each one's digest joins the chain where it starts.
            for image, span, *_ in self.images:
                if span.start // PAGE_SIZE == page:
                    previous += image.digest + bytes([span.start % PAGE_SIZE])
            if self.is_deterministic and self.prompt_length // PAGE_SIZE == page:
                previous += b"reply" + bytes([self.prompt_length % PAGE_SIZE])
            digests.append(page_digest(previous, tokens))
        return digests[start:end]


SequenceT = TypeVar("SequenceT", bound=Sequence)


class Append(NamedTuple):
    """Adds a sampled token to a sequence."""

    token: int


class Rewrite(NamedTuple):
    """Replaces a sequence's tokens, after a banned string or when its context rolls."""

    tokens: Iterable[int]
    limit: int
    images: tuple[PlacedImage, ...] = ()


Change = Append | Rewrite
