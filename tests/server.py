"""Runs `main.py` as a user would, in a process of its own. Needs only the standard library."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError

from tests.fork_server import ForkedProcess, can_fork

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
MAIN = sys.executable, str(ROOT / "main.py")

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, seconds=60):
    """The first true value of `condition()`. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return value


@dataclass
class Server:
    process: subprocess.Popen | ForkedProcess
    folder: Path  # its working directory
    key: str = ""
    url: str = ""

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def log(self):
        return (self.folder / "server.log").read_text(encoding="utf-8", errors="replace")

    def request(self, path, body=None):
        """The JSON reply to a GET, or to a POST if there is a body. Raises HTTPError."""
        headers = {"Content-Type": "application/json", "x-api-key": self.key}
        data = None if body is None else json.dumps(body).encode()
        with _DIRECT.open(urllib.request.Request(self.url + path, data, headers)) as response:
            return json.load(response)

    def health(self):
        """The status and the reply."""
        try:
            return 200, self.request("/health")
        except HTTPError as error:
            with error:
                return error.code, json.load(error)

    def workers(self):
        """Oldest first. Unlike the rest of this file, it needs psutil."""
        import psutil

        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):  # it has ended
                command = " ".join(child.cmdline())
                is_forked = "forkserver" in command and child.ppid() != self.process.pid
                if is_forked or "spawn_main" in command:
                    found.append(child)
        return sorted(found, key=psutil.Process.create_time)

    def engine(self):
        return self.request("/v1/model")["engine"]

    def is_idle(self):
        """No request is left in the engine, and every page is back."""
        engine = self.engine()
        return engine["running"] == engine["waiting"] == engine["pages"] - engine["free_pages"] == 0


@contextmanager
def running_server(folder, model=None, *, key="", program=None, **settings):
    """Serves the model folder `model` from the working directory `folder`, on a free port.

    `settings` become flags. Auth is off unless `key` is given, which must then be one of those
    in the folder's api_tokens.yml.

    Without a `program`, a test's server may be a fork of `MAIN`, which starts far sooner. A test of
    what the server imports, or of how its processes begin and end, must pass `MAIN` itself.
    """
    defaults = {"port": 0, "disable_auth": not key}
    if model:
        defaults |= {"model_dir": model.parent, "model_name": model.name}
    command = list(program or MAIN)
    for name, value in (defaults | settings).items():
        command += [f"--{name.replace('_', '-')}", str(value)]
    environment = {name: value for name, value in os.environ.items() if "TABBY_" not in name}
    environment["PYTHONIOENCODING"] = "utf-8"
    # Tiny models gain nothing from threads, and on a busy machine torch's wait for each other.
    environment.setdefault("OMP_NUM_THREADS", "1")
    start = ForkedProcess if program is None and can_fork() else subprocess.Popen
    with (folder / "server.log").open("wb") as log:
        process = start(command, cwd=folder, env=environment, stdout=log, stderr=log)
    server = Server(process, folder, key)

    def address():
        assert process.poll() is None, f"the server has exited:\n{server.log()}"
        return re.search(r"Serving on (\S+) ", server.log())

    try:
        server.url = wait_until(address, seconds=280)[1]
        server.request("/health")
        yield server
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()
