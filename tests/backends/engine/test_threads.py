"""The number of threads follows the machine's load, of which the system's reports are scripted."""

from types import SimpleNamespace

import pytest

from backends.engine import threads
from backends.engine.threads import ThreadGovernor


@pytest.fixture
def machine(monkeypatch):
    own = SimpleNamespace(now=0.0, busy=[], ours=0, threads=4)
    process = SimpleNamespace(cpu_percent=lambda: own.ours)
    psutil = SimpleNamespace(cpu_percent=lambda percpu: own.busy, Process=lambda: process)
    torch = SimpleNamespace(
        get_num_threads=lambda: own.threads,
        set_num_threads=lambda count: setattr(own, "threads", count),
    )
    monkeypatch.setattr(threads, "psutil", psutil)
    monkeypatch.setattr(threads, "torch", torch)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: own.now))
    return own


@pytest.mark.parametrize(
    ("busy", "ours", "expected"),
    [
        pytest.param([100] * 4, 385, 4, id="the server takes a little"),
        pytest.param([100] * 4, 350, 3, id="one thread shares its core"),
        pytest.param([100, 100, 5, 5], 0, 2, id="two cores were busy between requests"),
        pytest.param([100] * 4, 40, 1, id="no core is free"),
        pytest.param([100] * 5 + [0] * 3, 400, 4, id="another program has a hyperthread"),
        pytest.param([0] * 4, 0, 4, id="a sandbox reports nothing"),
    ],
)
def test_there_is_a_thread_for_each_free_core(machine, busy, ours, expected):
    governor = ThreadGovernor(4)
    machine.now, machine.busy, machine.ours = 1, busy, ours
    governor.adjust()
    assert machine.threads == expected


def test_threads_return_after_a_whole_interval_with_their_cores_free(machine):
    governor, found = ThreadGovernor(4), []
    for now, busy in (1, 100), (1.1, 0), (2, 0):
        machine.now, machine.busy, machine.ours = now, [100, busy, busy, busy], 100
        governor.adjust()
        found.append(machine.threads)
    assert found == [1, 1, 4]
