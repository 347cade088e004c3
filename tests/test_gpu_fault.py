"""A real CUDA fault in the worker of a real server."""

import json
import os
from urllib.error import HTTPError

import pytest

from tests.server import FIXTURES, running_server, wait_until

pytestmark = pytest.mark.gpu

# Python runs it in every process. In the one that has the GPU, an index far out of range trips an
# assertion in a kernel, after which every CUDA call of that process fails.
SITECUSTOMIZE = """
import contextlib, os, sys, threading, time

def spoil():
    while not ("torch" in sys.modules and os.path.exists("spoil")):
        time.sleep(0.05)
    torch = sys.modules["torch"]
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda")[torch.tensor([10**6], device="cuda")].cpu()
    os.rename("spoil", "spoilt")

threading.Thread(target=spoil, daemon=True).start()
"""


def test_a_cuda_fault_fails_its_request_and_the_model_comes_back(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    inherited = os.environ.get("PYTHONPATH")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), inherited])))
    body = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 8}
    with running_server(tmp_path, FIXTURES / "tiny-chat-4.5bpw", cache_size=512) as server:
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
