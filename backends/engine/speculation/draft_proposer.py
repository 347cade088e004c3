"""Proposes draft tokens with a smaller model, whose cache has the same pages as the main one's."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, takewhile
from weakref import WeakKeyDictionary

from loguru import logger
from torch import Tensor

from backends.engine.executor import Executor
from backends.engine.request import Request
from backends.engine.sampling.sampler import Sampler
from backends.engine.scheduling.pages import PAGE_SIZE, pages_for
from backends.engine.scheduling.sequence import PageTable
from backends.engine.scheduling.step import Chunk, ChunkStates, SchedulerOutput, pending_id
from backends.engine.speculation.draft_sampler import LEAST_COST, DraftSampler
from backends.engine.speculation.draft_states import DraftStates
from backends.engine.transfer import select
from common.errors import LoadError
from common.protocol.loading import ModelInfo
from common.tokenization.tokenizer import Tokenizer


def check_tokenizers(main: Tokenizer, draft: Tokenizer, name: str) -> None:
    """Raises LoadError unless the two have the same ordinary tokens.

    Special tokens may differ, as they often do between a model and its fine-tune.
    """
    special = main.special_ids | draft.special_ids
    for token in range(min(main.vocab_size, draft.vocab_size)):
        if token not in special and main.token_bytes(token) != draft.token_bytes(token):
            raise LoadError(
                f"{name} cannot draft for this model: their tokenizers differ, first at id "
                f"{token}. Choose a smaller model of the same family."
            )


class DraftProposer:
    """A `Proposer` that runs a draft model. It reads a sequence only once asked to draft for it."""

    def __init__(self, executor: Executor, info: ModelInfo, tokenizer: Tokenizer) -> None:
        assert info.draft is not None
        self.cost = max(info.draft.weight_bytes / info.weight_bytes, LEAST_COST)
        self._executor = executor
        self._chunk_size = info.chunk_size
        # A token that the main model lacks would be read beyond its embedding.
        self._vocabulary = min(info.vocab_size, info.draft.vocab_size)
        sampler = Sampler(executor.sampling, tokenizer, self._vocabulary)
        self._sampler = DraftSampler(sampler, executor.logits, self._advance)
        self._digests: dict[int, bytes] = {}  # of each page that is full in the draft's cache
        # The tokens that the draft has computed. The count goes when the pages are released.
        self._computed = WeakKeyDictionary[PageTable, int]()
        self._states = DraftStates() if info.draft.states else None

    def serves(self, request: Request) -> bool:
        return True

    def can_propose(self, request: Request) -> bool:
        return self._states is None or self._states.admit(request.main.page_table)

    def propose(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        try:
            drafts = self._propose(dict(zip(requests, counts, strict=True)))
        except Exception as error:
            self._executor.synchronise()  # a broken device ends the worker here
            logger.warning("The draft model failed, so this step has no guesses: {}", error)
            self._digests.clear()
            for request in requests:
                self._computed.pop(request.main.page_table, None)
                request.acceptance.note_no_draft()
            drafts = {}
        return [drafts.get(request, []) for request in requests]

    def _propose(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        """Drafts for the requests that one step can bring the draft model up to date with."""
        scheduled: list[tuple[Request, Chunk]] = []
        budget = self._chunk_size
        for request, count in counts.items():
            if budget and self.can_propose(request):
                scheduled.append((request, chunk := self._catch_up(request, count, budget)))
                budget -= chunk.size
        scheduled.sort(key=lambda entry: entry[1].size > PAGE_SIZE)
        step = SchedulerOutput(tuple(chunk for _, chunk in scheduled))
        hidden = self._executor.execute(step, None)
        ends = zip(scheduled, accumulate(chunk.size for chunk in step.chunks), strict=True)
        rows = {request: end - 1 for (request, chunk), end in ends if chunk.last}
        ready = {request: counts[request] for request in rows}
        return self._sampler.decode(ready, select(hidden, [*rows.values()])) if rows else {}

    def _catch_up(self, request: Request, count: int, budget: int) -> Chunk:
        """The next chunk of the tokens that the draft model has not computed."""
        sequence, table = request.main, request.main.page_table
        length = len(sequence.tokens)
        if self._states:
            if self._computed.get(table, length) >= length:  # a state cannot be cut back
                self._computed[table] = 0
        elif table not in self._computed:
            pages = zip(table.pages, sequence.digests(0, (length - 1) // PAGE_SIZE), strict=False)
            held = takewhile(lambda page: self._digests.get(page[0]) == page[1], pages)
            self._computed[table] = PAGE_SIZE * sum(1 for _ in held)
        start = min(self._computed[table], length - 1)
        self._computed[table] = end = min(length, start + budget)

        first, full = start // PAGE_SIZE, end // PAGE_SIZE
        for page in table.pages[full : pages_for(end + count)]:
            self._digests.pop(page, None)
        filled = zip(table.pages[first:full], sequence.digests(first, full), strict=True)
        self._digests.update(filled)
        ids = [min(token, self._vocabulary - 1) for token in sequence.tokens[start:end]]
        states = self._states.for_known(table, start, end) if self._states else None
        return _chunk(request, start, ids, end == length, states)

    def _advance(self, rows: dict[Request, int], ahead: int, ids: Tensor, hidden: Tensor) -> Tensor:
        chunks = tuple(self._guess(request, ahead, row) for request, row in rows.items())
        return self._executor.execute(SchedulerOutput(chunks), ids)

    def _guess(self, request: Request, ahead: int, row: int) -> Chunk:
        """The chunk of the draft token that was sampled in that row, after `ahead` others."""
        table, start = request.main.page_table, request.main.length + ahead
        states = self._states.for_guess(table, ahead, start + 1) if self._states else None
        return _chunk(request, start, [pending_id(row)], True, states)


def _chunk(
    request: Request, start: int, ids: list[int], last: bool, states: ChunkStates | None
) -> Chunk:
    """A chunk for the draft model: in the request's pages, but without its adapter."""
    sequence, end = request.main, start + len(ids)
    pages = sequence.page_table.pages[: pages_for(end)]
    return Chunk(sequence.id, start, end, array("i", ids), pages, last, states=states)
