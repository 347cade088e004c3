"""Proposes draft tokens with a head that reads the model's own hidden states.

Those states last only until the next step, so the head follows every step, whether it is asked for
drafts or not. Its keys and values lie in the model's pages, and so are shared, saved and moved with
them. Each position's depend on the token after it: where a request parts from a cached text just
at a page's end, the head sees one wrong token, which can only cost guesses.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from loguru import logger
from torch import Tensor

from backends.engine.executor import DraftHead
from backends.engine.request import Request, RequestSequence
from backends.engine.sampling.sampler import Sampler
from backends.engine.scheduling.pages import pages_for
from backends.engine.scheduling.sequence import GroupTable, PageTable
from backends.engine.scheduling.step import Chunk, GroupPages, Shift, pending_id
from backends.engine.speculation.draft_sampler import LEAST_COST, DraftSampler
from backends.engine.transfer import select
from common.protocol.loading import ModelInfo
from common.tokenization.tokenizer import Tokenizer


class _Followed(NamedTuple):
    """The head's results for the latest step."""

    hidden: Tensor
    origins: dict[PageTable, int]  # for each sequence, the row that its position 0 would have


class HeadProposer:
    """A `Proposer` that runs a `DraftHead`. It drafts for the requests of the step before."""

    def __init__(self, head: DraftHead, info: ModelInfo, tokenizer: Tokenizer) -> None:
        assert info.draft is not None
        self.cost = max(_bytes_read(info.draft) / _bytes_read(info), LEAST_COST)
        self.reads_every_state = head.has_cache  # also a prompt's, to fill that
        self._head = head
        sampler = Sampler(head.sampling, tokenizer, info.vocab_size)
        self._sampler = DraftSampler(sampler, head.logits, self._advance)
        self._followed: _Followed | None = None

    def follow(
        self,
        owners: Sequence[tuple[Chunk, RequestSequence | None]],
        hidden: Tensor,
        sampled: Tensor | None,
    ) -> None:
        """Launches the head on the model's `hidden` states, once the step's tokens are being
        `sampled`. Each of its chunks comes with its sequence, unless that had ended."""
        self._followed = None
        chunks, origins, first_row = [], {}, 0
        for chunk, sequence in owners:
            chunks.append(chunk._replace(ids=_next_ids(chunk, sequence)))
            if sequence and sequence.pending_row is not None:
                origins[sequence.page_table] = first_row - chunk.start
            first_row += chunk.size
        try:
            self._followed = _Followed(self._head.follow(chunks, sampled, hidden), origins)
        except Exception as error:
            self._warn(error)

    def shift(self, shift: Shift) -> None:
        self._head.shift(shift)

    def serves(self, request: Request) -> bool:
        return True

    def can_propose(self, request: Request) -> bool:
        return self._followed is not None and request.main.page_table in self._followed.origins

    def propose(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        ready = {r: count for r, count in zip(requests, counts, strict=True) if self.can_propose(r)}
        followed, self._followed, drafts = self._followed, None, {}
        if followed and ready:
            rows = [followed.origins[each.main.page_table] + _last_read(each) for each in ready]
            try:
                drafts = self._sampler.decode(ready, select(followed.hidden, rows))
            except Exception as error:
                self._warn(error)
        return [drafts.get(request, []) for request in requests]

    def _advance(self, rows: dict[Request, int], ahead: int, ids: Tensor, hidden: Tensor) -> Tensor:
        distance = 1 + ahead if self._head.has_cache else 0
        chunks = [_guess(each, _last_read(each) + distance, row) for each, row in rows.items()]
        return self._head.advance(chunks, ids, select(hidden, [*rows.values()]))

    def _warn(self, error: Exception) -> None:
        self._head.synchronise()  # a broken device ends the worker here
        logger.warning("The draft head failed, so the next step has no guesses: {}", error)


def _bytes_read(info: ModelInfo) -> float:
    """Of weights, for one token."""
    return info.weight_bytes - info.expert_bytes * (1 - info.expert_share)


def _last_read(request: Request) -> int:
    """The position from which the model drew the request's newest token."""
    return len(request.main.tokens) - 2


def _next_ids(chunk: Chunk, sequence: RequestSequence | None) -> "array[int]":
    """The token after each of the chunk's. The one after a draft token is what is sampled there,
    whether or not the next draft token equals it. One that nobody will learn is 0."""
    ids = sequence.tokens[chunk.start + 1 : chunk.end + 1] if sequence else array("i")
    first = sequence.pending_row if sequence else None
    unknown = range(chunk.size - len(ids))
    ids.extend(0 if first is None else pending_id(first + row) for row in unknown)
    return ids


def _guess(request: Request, position: int, row: int) -> Chunk:
    """The chunk that gives the head the draft token which was sampled in that row."""
    sequence, table, count = request.main, request.main.page_table, pages_for(position + 1)
    windows = (own for own in table.groups if isinstance(own, GroupTable))
    return Chunk(
        sequence.id,
        position,
        position + 1,
        array("i", [pending_id(row)]),
        table.pages[:count],
        last=True,
        groups=tuple(GroupPages(own.first, own.held[: count - own.first]) for own in windows),
        images=sequence.images,
    )
