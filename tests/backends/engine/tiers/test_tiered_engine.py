"""The engine with tiers, on a scripted model, where the test decides when each transfer runs."""

import math
import random
from concurrent.futures import Executor, Future
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from backends.engine.scheduling import tiered_cache
from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.sliding_window import held_pages
from backends.engine.tiers import mover
from backends.engine.tiers.disk import DiskTier
from backends.engine.tiers.host import HostTier
from backends.engine.tiers.mover import Outgoing, PageMover, Tiers
from backends.exl2.executor.page_copier import TensorCopier
from common.protocol.loading import Speculation
from tests.backends.engine.harness import Bench, ScriptedRunner
from tests.backends.engine.scheduling.test_sliding_window import WindowedRunner
from tests.backends.engine.test_core import continuation, random_request, request

PAGE_BYTES = 8 * PAGE_SIZE  # a scripted page has an int64 for each token


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(tiered_cache, "_LONGEST_WAIT", 0)
    monkeypatch.setattr(mover, "_PATIENCE_SECONDS", math.inf)


class Slots:
    """Stands in for ScriptedRunner's dict of ids, with a tensor that the real copier can copy."""

    def __init__(self):
        self.tensor = torch.full((4096,), -1)
        self._array = self.tensor.numpy()

    def update(self, pairs):
        for slot, token in pairs:
            self._array[slot] = token

    def __getitem__(self, slot):
        return int(self._array[slot])


class Jobs(Executor):
    """Holds its jobs until it is told to run one."""

    def __init__(self):
        self.pending = []

    def submit(self, function, *arguments):
        self.pending.append((future := Future(), function, arguments))
        return future

    def run(self, index=0):
        future, function, arguments = self.pending.pop(index)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except (OSError, MemoryError) as error:
                future.set_exception(error)


class Copier(TensorCopier):
    """Lets the test do something in the middle of a transfer."""

    def __init__(self, caches, meanwhile):
        super().__init__(caches)
        self._meanwhile = meanwhile

    def read(self, pages, data):
        self._meanwhile()
        super().read(pages, data)

    def write(self, pages, data):
        self._meanwhile()
        super().write(pages, data)


class Tiered:
    """A bench with tiers of so many pages."""

    def __init__(self, host=0, folder=None, disk=1000, window=0, overlapping=True, **settings):
        self.jobs, self.meanwhile = Jobs(), lambda: None
        self.host = HostTier(host * PAGE_BYTES) if host else None
        self.disk = DiskTier(folder, disk * PAGE_BYTES, "scripted") if folder else None
        runner = WindowedRunner(overlapping, window) if window else ScriptedRunner(overlapping)
        runner._cache = Slots()
        caches = [[runner._cache.tensor]]
        if window:
            caches = [[runner._cache.tensor, runner._contexts[0]], [runner._contexts[1]]]
            pages = 2 * held_pages(window)
            settings |= {"sliding_window": window, "window_cache_size": pages * PAGE_SIZE}
        self.tiers = tiers = Tiers(self.host, self.disk, *[self.jobs] * 4)
        movers = [
            PageMover(tiers, Copier(own, lambda: self.meanwhile()), group)
            for group, own in enumerate(caches)
        ]
        settings = {"max_seq_len": 128, "cache_size": 128} | settings
        self.bench = Bench.scripted(runner=runner, movers=movers, **settings)
        self.engine = self.bench.engine

    def finish(self):
        for _ in range(5000):
            while self.jobs.pending:
                self.jobs.run()
            if not self.engine.busy:
                break
            self.engine.step()
        assert not self.engine.busy and self.bench.failures == {}
        cache = self.engine._scheduler.kv_cache
        assert all(it.pool.free == it.pool.size for it in (cache, *cache.groups))

    def ask(self, prompt):
        """How many tokens were cached, and those of them that came from a tier."""
        group = self.bench.submit(request(prompt, 2))
        self.finish()
        result = self.bench.results[group, 0]
        assert result.ids == continuation(prompt, 2)
        return result.finish.cached_tokens, result.finish.restored_tokens


def chat(seed, length=100):
    return random.Random(seed).choices(range(4, 990), k=length)


@pytest.mark.parametrize("seed", range(12))
def test_eviction_return_preemption_and_cancelling_in_any_order_lose_no_page_and_change_no_reply(
    seed, tmp_path, monkeypatch
):
    chance, window = random.Random(seed), 24 * (seed % 8 == 7)
    monkeypatch.setattr(mover, "_PATIENCE_SECONDS", -1 if seed % 2 else math.inf)
    length = 170 if window else 64
    sizes = {"max_seq_len": length + 48, "chunk_size": chance.choice([24, 64])}
    sizes["cache_size"] = (length // PAGE_SIZE + chance.choice([4, 7])) * PAGE_SIZE
    tiered = Tiered(
        host=chance.choice([3, 12, 200] if seed % 3 < 2 else [0]),
        folder=tmp_path if seed % 3 else None,
        disk=chance.choice([20, 1000]),
        window=window,
        overlapping=chance.random() < 0.7,
        draft=ScriptedRunner(True, noise=0.1) if seed % 4 == 1 else None,
        speculation=Speculation(ngram=seed % 4 == 2, ngram_match_min=1),
        max_batch_size=chance.choice([1, 3, 8]),
        **sizes,
    )
    bench, engine, jobs = tiered.bench, tiered.engine, tiered.jobs
    chats, wanted, doomed = [chat(100 * seed + index, length) for index in range(3)], {}, []

    def new_request():
        drawn = random_request(chance, [])
        start = chance.choice(chats)[: chance.choice([length // 2, length, length])]
        return replace(drawn, prompt=start + drawn.prompt, max_tokens=chance.choice([1, 5, 18]))

    def meddle():
        dice = chance.random()
        if dice < 0.1 and doomed:
            engine.cancel(doomed.pop(chance.randrange(len(doomed))))
        elif dice < 0.13 and (files := sorted(tmp_path.iterdir())):
            path = chance.choice(files)
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        elif engine.busy:
            engine.step()

    def during_a_transfer():
        for _ in range(chance.choice([0, 0, 1, 8])):
            meddle()
        if chance.random() < 0.03:
            raise MemoryError

    tiered.meanwhile = during_a_transfer
    for _ in range(8):
        each = new_request()
        wanted[bench.submit(each, each)] = each
        doomed.append(bench.submit(new_request()))
        for _ in range(chance.randrange(40)):
            if jobs.pending and chance.random() < 0.6:
                jobs.run(chance.randrange(len(jobs.pending)))
            else:
                meddle()
    tiered.finish()
    for each in chats:  # whatever the tiers were left with must be right too
        tiered.ask([*each, 5])

    plain = Bench.scripted(**sizes).run(*wanted.values())
    for group, expected in zip(wanted, plain, strict=True):
        for found in bench.results[group, 0], bench.results[group, 1]:
            assert found.tokens == expected.tokens
            assert sum(found.finish.restored_tokens.values()) <= found.finish.cached_tokens
    assert not tiered.host or tiered.host.size <= tiered.host.capacity


def test_chats_that_take_turns_are_never_read_again():
    tiered = Tiered(host=100)
    assert [tiered.ask(chat(seed)) for seed in range(4)] == [(0, {})] * 4
    for seed in [0, 1, 2, 3, 0]:
        cached, restored = tiered.ask([*chat(seed), 5])
        assert cached == 96 and restored["host"] >= 80


def test_a_cache_with_blank_pages_to_spare_takes_no_host_memory():
    tiered = Tiered(host=100, cache_size=1024)
    for seed in range(4):
        tiered.ask(chat(seed))
    assert tiered.host.size == 0


def test_a_host_tier_smaller_than_a_chat_still_keeps_its_start():
    tiered = Tiered(host=4, cache_size=112, max_seq_len=112)
    found = [tiered.ask(chat(turn % 2))[0] for turn in range(8)]
    assert found[2] >= 32 and min(map(sum, pairwise(found[2:]))) >= 64


def test_a_running_reply_goes_on_while_pages_are_saved_and_come_back():
    tiered = Tiered(host=100, cache_size=192)
    for seed in 0, 1, 2:
        tiered.ask(chat(seed))
    running = tiered.bench.submit(request([7], 70))
    returning = tiered.bench.submit(*[request(chat(0), 1)] * 2)
    for _ in range(80):  # and no transfer ends
        tiered.engine.step()
    results = tiered.bench.results
    assert results[running, 0].ids == continuation([7], 70) and not results[returning, 0].tokens
    tiered.finish()
    finishes = [results[returning, choice].finish for choice in (0, 1)]
    assert [(it.cached_tokens, it.restored_tokens) for it in finishes] == [
        (96, {"host": 96}),
        (96, {}),
    ]


@pytest.mark.parametrize("patience", [math.inf, -1])
def test_a_prompt_waits_for_the_pages_it_would_overwrite_but_not_for_ever(patience, monkeypatch):
    monkeypatch.setattr(mover, "_PATIENCE_SECONDS", patience)
    tiered = Tiered(host=100)
    groups = [tiered.bench.submit(request(chat(seed), 1)) for seed in (0, 1)]
    for _ in range(20):  # and no transfer ends
        tiered.engine.step()
    assert bool(tiered.bench.results[groups[1], 0].finish) == (patience < 0)
    tiered.finish()
    assert tiered.ask(chat(0))[0] == (16 if patience < 0 else 96)


def test_a_small_save_is_given_the_time_of_those_queued_before_it(monkeypatch):
    monkeypatch.setattr(mover, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(mover, "_SLOWEST_RATE", PAGE_BYTES)
    monkeypatch.setattr(mover, "time", SimpleNamespace(monotonic=lambda: 0))
    jobs = Jobs()
    own = PageMover(Tiers(HostTier(1 << 20), savers=jobs), TensorCopier([Slots().tensor]))

    def deadline_of(*pages):
        saves = own.save([Outgoing(page, bytes([page]), 0) for page in pages], [0] * 100)
        return saves[pages[-1]].deadline

    assert deadline_of(*range(50)) == 51
    assert deadline_of(50) == 52
    while jobs.pending:
        jobs.run()
    assert deadline_of(51) == 2


def test_saves_are_urgent_only_while_a_prompt_waits():
    tiered = Tiered(host=100)
    tiered.bench.run(request(chat(0), 1))
    assert tiered.jobs.pending and not tiered.tiers.throttle.is_urgent
    tiered.bench.submit(request(chat(1), 1))
    tiered.engine.step()
    assert tiered.tiers.throttle.is_urgent
    tiered.finish()
    assert not tiered.tiers.throttle.is_urgent


def test_a_page_that_is_reused_while_it_is_being_saved_is_not_kept(monkeypatch):
    monkeypatch.setattr(mover, "_PATIENCE_SECONDS", -1)
    tiered = Tiered(host=100)

    def overwrite():
        tiered.meanwhile = lambda: None
        tiered.bench.run(request(chat(1), 1))

    tiered.meanwhile = overwrite
    tiered.ask(chat(0))
    assert tiered.ask(chat(0)) == (16, {})


def test_a_cancelled_restore_holds_its_pages_until_its_thread_has_written_them():
    tiered = Tiered(host=100)
    bench, engine = tiered.bench, tiered.engine
    for seed in 0, 1:
        tiered.ask(chat(seed))
    returning = bench.submit(request(chat(0)))
    engine.step()

    def cancel_for_another():
        tiered.meanwhile = lambda: None
        engine.cancel(returning)
        bench.submit(request(chat(2), 20))
        for _ in range(6):
            engine.step()

    tiered.meanwhile = cancel_for_another
    tiered.finish()
    assert bench.results[returning + 1, 0].ids == continuation(chat(2), 20)


def test_a_preempted_request_gets_its_pages_back():
    def tokens_computed(bench, finish):
        groups = [bench.submit(request(chat(seed, 60), 60)) for seed in (0, 1)]
        finish()
        assert bench.engine.stats().preemptions
        assert bench.results[groups[1], 0].ids == continuation(chat(1, 60), 60)
        return sum(map(sum, bench.runner.steps))

    tiered, plain = Tiered(host=100), Bench.scripted(max_seq_len=128, cache_size=128)
    # It loses only the page that was taken from it at once.
    assert tokens_computed(tiered.bench, tiered.finish) <= 2 * 120 + PAGE_SIZE
    assert tokens_computed(plain, plain.finish) >= 2 * 120 + 3 * PAGE_SIZE


def test_pages_that_never_left_the_device_reach_the_disk(tmp_path):
    Tiered(folder=tmp_path).ask(chat(0))
    assert Tiered(folder=tmp_path).ask(chat(0)) == (96, {"disk": 96})


def test_damaged_files_are_a_miss_and_one_warning_and_are_written_again(tmp_path, warnings):
    Tiered(folder=tmp_path, disk=32).ask(chat(0))
    files = [*tmp_path.iterdir()]
    assert len(files) > 1
    for path in files:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert Tiered(folder=tmp_path).ask(chat(0)) == (0, {})
    (warning,) = warnings
    assert "is damaged" in warning
    assert Tiered(folder=tmp_path).ask(chat(0)) == (96, {"disk": 96})


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_sliding_window_layers_get_back_only_their_window(tier, tmp_path):
    settings = {"host": 1000} if tier == "host" else {"folder": tmp_path}
    tiered = Tiered(**settings, window=24, max_seq_len=320, cache_size=320)
    for seed in 0, 1:
        tiered.ask(chat(seed, 300))
    cached, restored = tiered.ask(chat(0, 300))
    assert cached == 288 and restored[tier] >= 272
