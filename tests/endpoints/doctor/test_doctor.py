import os
import re
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch
from loguru import logger

from backends.exl2.executor.loader import load
from common.config.cli import parse_arguments
from common.config.load import find_config_file, load_config
from common.protocol.loading import LoadOptions
from endpoints.doctor import machine
from endpoints.doctor.report import examine
from endpoints.monitoring.gpus import Gpu
from tests.server import FIXTURES, MAIN

TINY = "--model-dir", str(FIXTURES), "--model-name", "tiny-chat-4.5bpw"


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """In this process, which has imported torch already. Gives the verdict and the report."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        arguments = parse_arguments(["doctor", "--port", "0", *words])
        path = find_config_file(tmp_path)
        return examine(lambda: (load_config(path, {}, arguments), path)), capsys.readouterr().out

    yield run
    logger.remove()


def command(folder, *words, **variables):
    environment = os.environ | variables
    words = [*MAIN, "doctor", "--port", "0", *words]
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode, result.stdout


def test_the_command_reports_a_model_that_fits_and_changes_nothing(tmp_path):
    folder = tmp_path / "模型"
    folder.mkdir()
    status, report = command(folder, *TINY, CUDA_VISIBLE_DEVICES="", PYTHONIOENCODING="cp1252")
    assert (status, list(folder.iterdir())) == (0, [])
    assert f"torch {torch.__version__}" in report
    assert "cpu for matrices, cpu for attention (there is no GPU; this CPU has " in report
    assert report.endswith("  It fits.\n\nThe server would start.\n")


def test_the_command_fails_without_torch_and_still_checks_the_config(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    (tmp_path / "config.yml").write_text("network:\n\tport: 1\n")
    status, report = command(tmp_path, PYTHONPATH=str(tmp_path))
    assert status == 1
    assert "Error: torch cannot be imported: libcudnn.so.9 is missing" in report
    assert "config.yml, line 2: bad YAML" in report


def test_the_plan_is_the_loaders(doctor):
    _, report = doctor(*TINY, "--cache-size", "300", "--cache-mode", "Q4")
    info = load(LoadOptions(FIXTURES / TINY[-1], cache_size=300, cache_mode="Q4")).info
    assert f"max_seq_len is {info.max_seq_len} and cache_size is {info.cache_size}." in report


def test_an_alias_that_means_nothing_is_named_as_at_a_start(doctor):
    starts, report = doctor("--model-aliases", "{coder: typo}")
    assert starts and "The alias coder means typo, which is no model" in report


def test_with_no_model_it_names_the_kernel_and_downloads_nothing(doctor, tmp_path, hub):
    starts, report = doctor()
    assert starts and "No model is chosen" in report
    assert re.search(r"Kernel on \S+ for a quantised model: \w+ \(", report)
    assert list(tmp_path.iterdir()) == []


def test_a_broken_config_leaves_the_rest_of_the_report(doctor, tmp_path):
    (tmp_path / "config.yml").write_text("model:\n  chunk_size: 0\n")
    starts, report = doctor()
    assert not starts and "line 2: model.chunk_size" in report
    assert "Kernel on" in report and report.endswith("The server would not start.\n")


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        ("", ["--cache-size", str(2**40)], "To fit it, lower model.cache_size to"),
        ("", ["--model-name", "tiny"], "tiny-chat-2.7bpw"),
        ("", ["--override-preset", "mine"], "safe_defaults"),
        (f"lora: {{lora_dir: '{FIXTURES}', loras: [name: mine]}}", [], "lora-pirate"),
        (
            f"lora: {{lora_dir: '{FIXTURES}', loras: [name: lora-pirate]}}",
            ["--model-name", "random-llama3"],
            "lora-pirate",
        ),
        (
            f"draft_model: {{draft_model_dir: '{FIXTURES}', draft_model_name: random-mistral}}",
            [],
            "tokenizer",
        ),
    ],
    ids=["memory", "model", "preset", "no adapter", "unfit adapter", "draft"],
)
def test_what_would_stop_the_start_is_an_error(doctor, tmp_path, config, words, cause):
    (tmp_path / "config.yml").write_text(config)
    starts, report = doctor(*TINY, *words)
    assert not starts and cause in report.partition("  Error: ")[2], report


def test_an_empty_key_file_counts_as_missing_and_stays_empty(doctor, tmp_path):
    (keys := tmp_path / "api_tokens.yml").touch()
    starts, report = doctor(*TINY)
    assert starts and "The start makes keys" in report
    assert keys.read_bytes() == b""


def test_a_broken_key_file_and_a_missing_tokenizer_are_both_reported(doctor, tmp_path):
    (tmp_path / "api_tokens.yml").write_text("api_key: secret\n")
    unwanted = shutil.ignore_patterns("tokenizer*")
    shutil.copytree(FIXTURES / TINY[-1], tmp_path / "models" / "only", ignore=unwanted)
    starts, report = doctor()
    keys, model = re.findall("Error: .*", report)
    assert not starts and "admin_key" in keys and "tokenizer" in model
    assert "secret" not in report


def test_a_busy_port_and_a_missing_embedding_model_are_warnings(doctor):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        _, report = doctor("--port", str(port))
    assert f"Warning: Port {port} is in use." in report
    starts, report = doctor("--embedding-model-name", "mine")
    assert starts and "Warning: There will be no embeddings." in report


@pytest.fixture
def card(monkeypatch):
    """A driver for CUDA 12.4 with one card, which torch does not see."""
    answers = {"Init": None, "SystemGetDriverVersion": "550.54", "DeviceGetCount": 1}
    for name, value in (answers | {"SystemGetCudaDriverVersion": 12040}).items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda value=value: value)
    monkeypatch.setattr(machine, "read_gpus", lambda: [Gpu(0, "RTX 3090", 2**30, 24 * 2**30)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("cuda", "why"),
    [(None, "has no CUDA"), ("13.0", "driver is too old"), ("12.6", "CUDA_VISIBLE_DEVICES is ''")],
)
def test_a_gpu_that_torch_cannot_use_is_explained(doctor, card, monkeypatch, cuda, why):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    starts, report = doctor(*TINY)
    assert "NVIDIA driver 550.54, for CUDA up to 12.4" in report
    assert "GPU 0: RTX 3090, 23.00 GiB of 24.00 GiB free" in report
    assert starts and re.search(f"Warning: A model would run on the CPU.*{why}", report)


def test_a_missing_nvrtc_is_explained(card, monkeypatch, warnings):
    properties = SimpleNamespace(name="RTX 3090", major=8, minor=6)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    machine.describe_machine()
    [warning] = warnings
    assert "NVRTC does not work" in warning and "torch's CUDA 12.6" in warning


@pytest.mark.gpu
def test_on_a_gpu(tmp_path, doctor):
    name = torch.cuda.get_device_name(0)
    status, report = command(tmp_path, *TINY)
    print(report)
    assert status == 0 and "Error:" not in report
    assert re.search(r"NVIDIA driver \d+\.[\d.]+, for CUDA up to 1\d\.\d", report)
    assert re.search(r"GPU 0: .+, [\d.]+ GiB of [\d.]+ GiB free", report)
    assert re.search(r"NVRTC 1\d\.\d", report) and f"cuda:0 is {name}" in report
    assert "cuda for matrices, cuda for attention" in report and f"0: {name}  0-3 + head" in report

    assert "Kernel on cuda:0 for a quantised model: cuda (" in doctor()[1]
    starts, report = doctor(*TINY, "--cache-size", str(2**30))
    assert not starts and "lower model.cache_size to" in report
    status, report = command(tmp_path, *TINY, CUDA_VISIBLE_DEVICES="")
    assert status == 0 and "A model would run on the CPU" in report
