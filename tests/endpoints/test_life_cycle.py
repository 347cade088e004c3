"""Starting, stopping and dying. Each test has a server of its own."""

import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import openai
import psutil
import pytest

from common.config import Config
from common.errors import ConfigError
from endpoints.server import serve
from tests.endpoints.support import MISTRAL, TINY_CHAT, chat, complete, http_client
from tests.server import FIXTURES, MAIN, running_server, wait_until

real_start = partial(running_server, program=MAIN)
needs_signals = pytest.mark.skipif(os.name == "nt", reason="only a console can send them")


def two_busy_ports(stack):
    while True:
        first = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port = first.getsockname()[1]
        try:
            return port, stack.enter_context(socket.create_server(("127.0.0.1", port + 1)))
        except (OSError, OverflowError):
            continue


def test_two_busy_ports_stop_the_start_before_any_load():
    with ExitStack() as stack:
        port, _ = two_busy_ports(stack)
        with pytest.raises(ConfigError, match=f"Port {port} and the next are in use"):
            serve(Config(network={"port": port}), "no-such-model")


def test_a_server_with_no_model_on_a_busy_port(tmp_path, connect):
    with ExitStack() as stack:
        port, second = two_busy_ports(stack)
        second.close()
        server = stack.enter_context(real_start(tmp_path, model_dir=FIXTURES, port=port))
        client = connect(server)
        assert server.port == port + 1
        assert server.request("/health") == {"status": "healthy", "issues": []}
        assert TINY_CHAT.name in [card.id for card in client.models.list()]
        for send in (chat, complete):
            with pytest.raises(openai.InternalServerError, match="No model is loaded") as raised:
                send(client, "Hello", stream=True)
            assert raised.value.status_code == 503


def test_with_no_template_only_chat_is_off_and_a_stop_leaves_no_worker(tmp_path, connect):
    # The folder's own name would find the Mistral template.
    model = tmp_path / "models" / "plain"
    shutil.copytree(MISTRAL, model, copy_function=shutil.copyfile)
    with real_start(tmp_path, model, disable_request_streaming=True) as server:
        with pytest.raises(openai.BadRequestError, match=r"Set model\.prompt_template"):
            chat(connect(server), "Hello")
        body = {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True, "stream": True}
        assert server.request("/v1/completions", body)["usage"]["completion_tokens"] == 2
        workers = psutil.Process(server.process.pid).children(recursive=True)
        if os.name != "nt":  # there, only a console can send Ctrl-C
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 0
    assert workers
    wait_until(lambda: not any(map(is_alive, workers)))
    assert "Traceback" not in server.log()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_stream(stack, server, **fields):
    """Its lines, once the engine has the request."""
    http = stack.enter_context(http_client(server))
    body = {"prompt": "1, 2, 3,", "ignore_eos": True, "stream": True} | fields
    lines = stack.enter_context(http.stream("POST", "/v1/completions", json=body)).iter_lines()
    next(lines)
    return lines


def last_event(lines):
    return [line for line in lines if line.startswith("data: ")][-1].removeprefix("data: ")


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


@needs_signals
def test_a_drain_lets_replies_finish_and_a_second_signal_ends_the_others(tmp_path):
    settings = {"drain_seconds": 1000, "cache_size": 4096}
    with real_start(tmp_path, TINY_CHAT, **settings) as server, ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        endless = {"prompt": "1,", "max_tokens": 10**6, "ignore_eos": True}
        plain = pool.submit(server.request, "/v1/completions", endless)
        long = start_stream(stack, server, **endless)
        wait_until(lambda: server.engine()["running"] == 2)
        short = start_stream(stack, server, max_tokens=200)
        [worker] = server.workers()
        worker.suspend()
        for process in (server.process, worker):  # as systemd does
            process.terminate()
        wait_until(lambda: refuses_connections(server))
        assert "Stopping: 3 requests" in server.log()
        worker.resume()
        assert last_event(short) == "[DONE]"

        server.process.terminate()
        assert json.loads(last_event(long))["detail"] == "The server is shutting down."
        assert plain.exception().code == 503
        assert server.process.wait(60) == 128 + signal.SIGTERM
    assert not is_alive(worker)
    assert "Traceback" not in server.log()


@needs_signals
def test_a_drain_ends_in_time_whatever_its_requests_wait_for(tmp_path):
    settings = {"drain_seconds": 0.5, "model_dir": FIXTURES, "inline_model_loading": True}
    with real_start(tmp_path, log_requests=True, **settings) as server, ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        body = {"model": TINY_CHAT.name, "prompt": "Hello"}
        loading = pool.submit(server.request, "/v1/completions", body)
        [worker] = wait_until(server.workers)
        worker.suspend()
        behind = pool.submit(server.request, "/v1/completions", body | {"prompt": "Behind"})
        wait_until(lambda: "Behind" in server.log())
        silent = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        silent.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        http = stack.enter_context(http_client(server))
        with http.stream("POST", "/v1/model/load", json={"model_name": MISTRAL.name}) as progress:
            server.process.send_signal(signal.SIGINT)
            assert "shutting down" in last_event(progress.iter_lines())
        for request in (loading, behind):
            assert "shutting down" in json.load(request.exception())["detail"]
        assert server.process.wait(60) == 0
    assert not is_alive(worker)
    assert "Traceback" not in server.log()


def test_a_worker_that_is_stuck_in_its_load_ends_with_a_killed_server(tmp_path):
    with real_start(tmp_path, model_dir=FIXTURES) as server, http_client(server) as http:
        with http.stream("POST", "/v1/model/load", json={"model_name": TINY_CHAT.name}):
            [worker] = wait_until(server.workers)
        server.health()  # by its answer, the server has done all that goes with starting a worker
        worker.suspend()
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, children)))
