"""A real CUDA fault in the worker of a real server."""

import json
import os
from urllib.error import HTTPError

import pytest

from tests.server import FIXTURES, running_server, wait_until

pytestmark = pytest.mark.gpu

# Python runs it in every process, and only the one that has the GPU gets as far as the fault.
SITECUSTOMIZE = """
import contextlib, gc, os, sys, threading, time

def spoil():
    while not ("torch" in sys.modules and os.path.exists("spoil")):
        time.sleep(0.05)
    torch = sys.modules["torch"]
    {}
    os.rename("spoil", "spoilt")

threading.Thread(target=spoil, daemon=True).start()
"""
# This trips an assertion in a kernel, after which every CUDA call of that process fails.
FAR_INDEX = """
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda")[torch.tensor([10**6], device="cuda")].cpu()
"""
# The first GPU of a tensor split does nothing from now on, and the other waits for it in vain.
STALL = """
    gc.unfreeze()
    [runner] = [it for it in gc.get_objects() if type(it).__name__ == "TensorParallelRunner"]
    with torch.inference_mode():
        runner._exchange._restart(patience=300)
    runner._graphs[0].replay = lambda rows, packed, *_: packed
"""


@pytest.mark.parametrize(
    ("fault", "settings"),
    [(FAR_INDEX, {}), (STALL, {"devices": "[cuda:0, cuda:0]", "tensor_parallel": True})],
    ids=["a bad index", "a stalled GPU"],
)
def test_a_cuda_fault_fails_its_request_and_the_model_comes_back(
    fault, settings, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE.format(fault))
    inherited = os.environ.get("PYTHONPATH")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), inherited])))
    body = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 8}
    model = FIXTURES / "tiny-chat-4.5bpw"
    with running_server(tmp_path, model, cache_size=512, **settings) as server:
        expected = server.request("/v1/completions", body)["choices"]
        [worker] = server.workers()
        (tmp_path / "spoil").touch()
        wait_until((tmp_path / "spoilt").exists)
        with pytest.raises(HTTPError) as raised:
            server.request("/v1/completions", body)
        assert raised.value.code == 503
        assert "The worker " in json.load(raised.value)["detail"]
        assert server.health()[0] == 503
        assert "device-side assert" in server.log()

        wait_until(lambda: server.health()[0] == 200, seconds=200)
        assert not worker.is_running()
        assert server.request("/v1/completions", body)["choices"] == expected
