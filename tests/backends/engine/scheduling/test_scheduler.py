"""The scheduler alone, on integers. test_core.py drives it with the rest of the engine."""

from array import array

import pytest

from backends.engine.scheduling.kv_cache import KVCacheManager
from backends.engine.scheduling.pages import PAGE_SIZE, PagePool
from backends.engine.scheduling.scheduler import Scheduler
from backends.engine.scheduling.sequence import Append, Rewrite, Sequence
from backends.engine.scheduling.step import pending_id


@pytest.fixture
def scheduler():
    return Scheduler(KVCacheManager(PagePool(8)), token_budget=64, max_running=4)


def decoding(scheduler, prompt):
    """A sequence whose prompt is computed, and whose first token is being sampled in row 2."""
    scheduler.add(sequence := Sequence(prompt, limit=100))
    while sequence.computed < sequence.length:
        scheduler.launched(scheduler.schedule())
    scheduler.await_token(sequence, 2)
    return sequence


def test_a_step_is_a_snapshot_that_a_refresh_brings_up_to_date(scheduler):
    sequence = decoding(scheduler, range(20))
    (chunk,) = scheduler.schedule().chunks
    scheduler.update(sequence, Append(77))
    (refreshed,) = scheduler.refresh([chunk]).chunks
    assert refreshed == chunk._replace(ids=array("i", [77]))
    scheduler.remove(sequence)
    assert (chunk.start, [*chunk.ids], len(chunk.pages)) == (20, [pending_id(2)], 2)
    assert scheduler.refresh([chunk]).chunks == ()


def test_only_a_step_whose_logits_nobody_reads_is_for_the_caches_alone(scheduler):
    scheduler.add(Sequence(range(20), limit=20))
    steps = [scheduler.schedule() for _ in range(2)]
    assert [(step.chunks[0].size, step.caches_only) for step in steps] == [(16, True), (4, False)]


def test_rejected_draft_tokens_are_computed_again(scheduler):
    sequence = decoding(scheduler, range(14))
    scheduler.update(sequence, Append(50))
    step = scheduler.schedule()
    assert scheduler.reserve(sequence, 3) == 3
    (chunk,) = scheduler.add_drafts(step, {sequence: [51, 52, 53]}).chunks
    assert ([*chunk.ids], len(chunk.pages)) == ([50, 51, 52, 53], 2)
    scheduler.settle_drafts(sequence, accepted=1)
    for token in 51, 99:
        scheduler.update(sequence, Append(token))
    (chunk,) = scheduler.schedule().chunks
    assert (chunk.start, [*chunk.ids]) == (16, [99])


def test_a_rewritten_sequence_keeps_its_whole_pages_and_loses_its_scheduled_chunk(scheduler):
    sequence = decoding(scheduler, range(40))
    (stale,) = scheduler.schedule().chunks
    scheduler.update(sequence, Rewrite(range(20), limit=100))
    assert scheduler.sequence_of(stale) is None
    (chunk,) = scheduler.schedule().chunks
    assert (chunk.start, chunk.end, chunk.pages[0]) == (PAGE_SIZE, 20, stale.pages[0])


@pytest.mark.parametrize(("length", "sizes"), [(40, [40]), (41, [32, 9]), (100, [64, 36])])
def test_the_last_page_joins_a_chunk_whose_bits_do_not_depend_on_its_start(length, sizes):
    scheduler = Scheduler(KVCacheManager(PagePool(8)), 64, max_running=4, invariant_rows=40)
    scheduler.add(Sequence(range(length), limit=length))
    assert [scheduler.schedule().chunks[0].size for _ in sizes] == sizes


def test_a_last_page_waits_if_others_make_its_step_too_long_for_that():
    scheduler = Scheduler(KVCacheManager(PagePool(8)), 64, max_running=4, invariant_rows=40)
    for first in (0, 100):
        scheduler.add(Sequence(range(first, first + 30), limit=30))
    assert [chunk.size for chunk in scheduler.schedule().chunks] == [30, 16]


def test_replies_come_before_even_the_shortest_prompt_and_last_pages_before_the_rest(scheduler):
    replying = decoding(scheduler, range(3))
    scheduler.update(replying, Append(5))
    scheduler.add(Sequence(range(10, 50), limit=50))
    scheduler.add(Sequence([7], limit=2))
    found = [(chunk.size, chunk.is_prefill) for chunk in scheduler.schedule().chunks]
    assert found == [(1, False), (1, True), (32, True)]


def test_a_deterministic_sequence_never_computes_or_finds_a_reply_as_a_prompt(scheduler):
    def chunks_of(tokens, prompt_length):
        sequence = Sequence(range(tokens), limit=tokens)
        sequence.is_deterministic, sequence.prompt_length = True, prompt_length
        scheduler.add(sequence)
        while (step := scheduler.schedule()).chunks:
            scheduler.launched(step)
            yield from ((chunk.start, chunk.end, chunk.is_prefill) for chunk in step.chunks)
        scheduler.remove(sequence)

    assert [*chunks_of(50, 20)] == [
        (0, 20, True),
        (20, 36, False),
        (36, 48, False),
        (48, 50, False),
    ]
    assert [*chunks_of(50, 20)] == [(48, 50, False)]  # as after a preemption
    assert [*chunks_of(50, 50)] == [(16, 48, True), (48, 50, True)]  # as the chat's next turn
