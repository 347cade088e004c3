"""The worker's loop, run in this process, with a scripted server at the other end of its pipe."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from backends import worker
from backends.ipc.messages import Cancel, Submit
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions, ModelInfo
from common.protocol.sampling import SamplerSettings
from tests.backends.exl2.factories import FIXTURES

SUBMIT = Submit(0, [GenerationRequest([5, 300, 301], SamplerSettings(temperature=0), 3)])


class ScriptedPipe:
    """Has its commands all ready, and closes when the worker would wait for another."""

    def __init__(self, commands):
        self.commands, self.send = [*commands], Mock()

    def poll(self, timeout):
        if not self.commands and timeout is None:
            raise EOFError
        return bool(self.commands)

    def recv(self):
        return self.commands.pop(0)


@pytest.mark.parametrize("commands", [[SUBMIT], [SUBMIT, Cancel(0)]], ids=["ended", "cancelled"])
def test_a_cpus_worker_gives_memory_back_once_it_is_idle(monkeypatch, commands):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # these three leave the process as it is
    monkeypatch.setattr(worker, "lasting", nullcontext)
    monkeypatch.setattr(worker, "gc", Mock())
    monkeypatch.setattr(worker.psutil, "heap_trim", trim := Mock())
    monkeypatch.setattr(ModelInfo, "is_cpu_bound", True)
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw", max_seq_len=64, devices=("cpu",))
    with pytest.raises(EOFError):
        worker._load_and_serve(ScriptedPipe(commands), options, asks_first=False)
    assert trim.call_count == 1
