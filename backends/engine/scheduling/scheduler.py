"""Decides which tokens each step computes. It works on integers, and never sees a tensor."""

from array import array
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Generic

from backends.engine.scheduling.images import next_page, readable_end, unsplit_end
from backends.engine.scheduling.kv_cache import KVCacheManager
from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.sequence import Append, Change, Rewrite, Sequence, SequenceT
from backends.engine.scheduling.step import Chunk, SchedulerOutput, Shift, snapshot
from backends.engine.scheduling.waiting import WaitingQueue


class Scheduler(Generic[SequenceT]):
    """Batches sequences within a budget of tokens for each step.

    It is the only writer of its sequences. A step calls `schedule`, perhaps `add_drafts`, then
    `launched` and `await_token`; and once the samples arrive, `settle_drafts` and `update`.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        token_budget: int,
        max_running: int,
        idle_budget: int = 0,
        invariant_rows: int = 0,
    ) -> None:
        """`idle_budget` applies instead if it is larger and no sequence is decoding. A step of
        up to `invariant_rows` gives each token the same bits, wherever its chunks are cut."""
        self.kv_cache = kv_cache
        # Those that have pages, oldest first, but with the queue's passers last.
        self.running: list[SequenceT] = []
        self.waiting = WaitingQueue[SequenceT]()
        self.preemptions = 0
        self._by_id: dict[int, SequenceT] = {}
        self._token_budget = token_budget
        self._idle_budget = max(idle_budget, token_budget)
        self._max_running = max_running
        self._invariant_rows = invariant_rows

    def add(self, sequence: SequenceT, partner: SequenceT | None = None) -> None:
        """Queues a sequence, and any partner that it needs beside it. The pool must be large
        enough for their limits."""
        self._by_id[sequence.id] = sequence
        if partner:  # it joins the queue, at the front, once the other has started
            self._by_id[partner.id] = partner
            sequence.partner, partner.partner = partner, sequence
        self.waiting.add(sequence)

    def remove(self, sequence: SequenceT) -> None:
        """Forgets a sequence, and frees its pages."""
        del self._by_id[sequence.id]
        self.waiting.discard(sequence)
        self._stop(sequence)

    def schedule(self, encoded: Container[bytes] = ()) -> SchedulerOutput:
        """Plans the next step. From now on its tokens count as computed.

        A sequence waits before an image whose digest is not among those `encoded`.
        """
        self.kv_cache.trim(self.running)
        self._resume_restored()
        starts: dict[SequenceT, int] = {}
        coming: set[bytes] = set()  # digests of the pages that this step will fill
        budget = self._idle_budget if all(map(_is_reading, self.running)) else self._token_budget
        rows = 0
        for sequence in self._candidates(coming):
            start = sequence.computed
            if not start < sequence.length <= sequence.limit or sequence in self.kv_cache.restoring:
                continue
            wanted = self._chunk_end(sequence, rows, budget)
            if sequence.images:
                coming.update(next_page(sequence))  # its other choices wait too, and share it
                if (wanted := readable_end(sequence, wanted, encoded)) == start:
                    continue
            if end := self._make_room(sequence, wanted):
                starts[sequence], sequence.computed = start, end
                coming.update(self.kv_cache.unpublished(sequence))
                if (rows := rows + end - start) >= budget:
                    break
        # A later sequence may have preempted one that had its chunk already.
        return snapshot([entry for entry in starts.items() if entry[0].has_pages])

    def sequence_of(self, chunk: Chunk) -> SequenceT | None:
        """The chunk's sequence, or None if that has since been removed or rewritten."""
        sequence = self._by_id.get(chunk.sequence_id)
        return sequence if sequence and sequence.computed == chunk.end else None

    def refresh(self, chunks: Iterable[Chunk]) -> SchedulerOutput:
        """A step of those chunks that are still wanted, with the tokens that are known by now."""
        wanted = ((self.sequence_of(chunk), chunk.start) for chunk in chunks)
        return snapshot([(sequence, start) for sequence, start in wanted if sequence])

    def reserve(self, sequence: SequenceT, count: int) -> int:
        """Makes room for up to `count` draft tokens without preempting, and says for how many."""
        wanted = min(sequence.length + count, sequence.limit)
        return self.kv_cache.grow(sequence, wanted) - sequence.length

    def add_drafts(
        self, step: SchedulerOutput, drafts: Mapping[SequenceT, list[int]]
    ) -> SchedulerOutput:
        """The step with draft tokens after these sequences' chunks. None may be pending a token."""
        scheduled = [(self._by_id[chunk.sequence_id], chunk.start) for chunk in step.chunks]
        for sequence, tokens in drafts.items():
            sequence.draft_tokens = tokens
            sequence.computed += len(tokens)
        return snapshot(scheduled)

    def take_shifts(self) -> Iterator[tuple[SequenceT, Shift]]:
        """The context shifts that must be launched before the next step, each as it is yielded."""
        shifter = self.kv_cache.shifter
        while shifter.pending:
            sequence_id, shift = next(iter(shifter.pending.items()))
            yield self._by_id[sequence_id], shift
            shifter.settle(sequence_id)

    def launched(self, step: SchedulerOutput) -> None:
        """Offers the pages that the step fills to other sequences, whose steps run after it."""
        for chunk in step.chunks:
            self.kv_cache.publish(self._by_id[chunk.sequence_id])

    def await_token(self, sequence: SequenceT, row: int) -> None:
        """Notes the row in which the next token is being sampled, so a step can read it there."""
        sequence.pending_row = row

    def settle_drafts(self, sequence: SequenceT, accepted: int) -> None:
        """Keeps the keys and values of the accepted draft tokens, which `update` then appends."""
        sequence.computed -= len(sequence.draft_tokens) - accepted
        sequence.draft_tokens = []

    def update(self, sequence: SequenceT, change: Change) -> None:
        """Applies what a sampled token has done to the sequence."""
        sequence.pending_row = None
        match change:
            case Append(token):
                sequence.tokens.append(token)
            case Rewrite(tokens, limit, images):
                sequence.tokens, sequence.limit, sequence.images = array("i", tokens), limit, images
                sequence.prompt_length = min(sequence.prompt_length, len(sequence.tokens))
                self._restart(sequence)

    def preempt_newest(self) -> None:
        """Sends the newest running sequence's request to the back of the queue.

        This ends the deadlock in which every running sequence waits for a partner without room.
        """
        self.preemptions += 1
        self._stop(victim := self.running[-1])
        following = victim.partner or victim
        self.waiting.discard(following)
        self.waiting.add(following)

    @property
    def _in_turn(self) -> int:
        """How many of the running sequences come before the passers."""
        return len(self.running) - self.waiting.passers

    def _candidates(self, coming: set[bytes]) -> Iterator[SequenceT]:
        """The running replies, then the running prompts, then each sequence that can start."""
        preemptions = self.preemptions
        yield from sorted(self.running, key=_is_reading)
        # After a preemption the pool is full, and admitting more would only thrash it.
        while self.preemptions == preemptions and (sequence := self._admit(coming)):
            yield sequence

    def _admit(self, coming: set[bytes]) -> SequenceT | None:
        """Starts the sequence whose turn it is, or lets a smaller one pass it."""
        if (first := self.waiting.first()) is None or not self._has_place(first):
            return None
        if self._start(first, coming):
            return first
        if self._fits_but_for_passers(first):
            while self.waiting.passers and not self.kv_cache.has_room_for(first):
                self._preempt()
            return first if self._start(first, coming) else None
        smaller = self.waiting.first_within(self.kv_cache.room)
        can_pass = smaller and self._has_place(smaller) and self._start(smaller, coming)
        return smaller if can_pass else None

    def _fits_but_for_passers(self, first: SequenceT) -> bool:
        others = self.running[: self._in_turn]
        # A pair always fits by itself, though perhaps only by sharing pages.
        return others == [first.partner] or self.kv_cache.could_hold([first, *others])

    def _has_place(self, sequence: SequenceT) -> bool:
        # Even a batch of one takes both halves of a pair, which would else swap at every token.
        return len(self.running) < self._max_running or self.running == [sequence.partner]

    def _start(self, sequence: SequenceT, coming: set[bytes]) -> bool:
        prefix = self.kv_cache.cached_prefix(sequence)
        # One step later it can share more pages, as the choices of one prompt do.
        following = sequence.digests(len(prefix), sequence.reusable // PAGE_SIZE)
        if not coming.isdisjoint(following) or not self._allocate(sequence, prefix):
            return False
        is_passing = sequence is not self.waiting.first()
        self.running.insert(len(self.running) if is_passing else self._in_turn, sequence)
        self.waiting.admit(sequence)
        if (partner := sequence.partner) and not partner.has_pages:
            self.waiting.put_back(partner)
        return True

    def _resume_restored(self) -> None:
        for restored, tokens in self.kv_cache.take_restored():
            sequence = self._by_id[restored.id]
            if sequence.cached is None:
                sequence.restored += tokens
            self._restart(sequence)

    def _restart(self, sequence: SequenceT) -> None:
        """Gives a sequence new pages, after a rewrite or a restore. It finds in the prefix cache
        whatever it can keep."""
        place = self.running.index(sequence) if sequence.has_pages else None
        self._stop(sequence)
        if place is not None and self._allocate(sequence, self.kv_cache.cached_prefix(sequence)):
            self.running.insert(place, sequence)
        else:
            self.waiting.put_back(sequence)

    def _allocate(self, sequence: SequenceT, prefix: list[int]) -> bool:
        if not self.kv_cache.allocate(sequence, prefix):
            return False
        sequence.computed = sequence.page_table.reused
        if sequence.cached is None and sequence not in self.kv_cache.restoring:
            sequence.cached = sequence.computed
            if sequence.restored.total() > sequence.cached:  # they left again before it could start
                sequence.restored = Counter()
        return True

    def _chunk_end(self, sequence: SequenceT, rows: int, budget: int) -> int:
        """Where its chunk ends, in a step that has `rows` so far.

        After its cache hit, a repeat of the request computes only the prompt's last page. That
        is a chunk of its own here too, unless a longer one would give the same logits.
        """
        start, length = sequence.computed, sequence.length
        last_page = (length - 1) // PAGE_SIZE * PAGE_SIZE
        is_invariant = rows + length - start <= min(budget, self._invariant_rows)
        end = length if start >= last_page or is_invariant else last_page
        if sequence.is_deterministic:  # so that it is no `Chunk.is_prefill` once in its reply
            is_in_prompt = start < sequence.prompt_length
            end = min(end, sequence.prompt_length if is_in_prompt else start + PAGE_SIZE)
        return min(end, start + budget - rows)

    def _make_room(self, sequence: SequenceT, wanted: int) -> int | None:
        """Where its chunk can end, at most at `wanted`. The last sequences are preempted until it
        can compute something, and the result is None if it has gone itself."""
        while sequence.has_pages:
            end = self.kv_cache.grow(sequence, wanted)
            if (end := unsplit_end(sequence, end) if sequence.images else end) > sequence.computed:
                return end
            self._preempt()
        return None

    def _preempt(self) -> None:
        self.preemptions += 1
        self._stop(victim := self.running[-1])
        self.waiting.put_back(victim)

    def _stop(self, sequence: SequenceT) -> None:
        """Takes a sequence out of the batch, if it is there, and frees its pages."""
        if sequence.has_pages:
            self.running.remove(sequence)
        self.kv_cache.release(sequence)
        sequence.computed = 0


def _is_reading(sequence: Sequence) -> bool:
    return sequence.length - sequence.computed > PAGE_SIZE
