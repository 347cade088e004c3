"""The benchmark's arithmetic and the shape of its output. No speed is expected of it."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from backends.bench import report as report_module
from backends.bench import splits
from backends.bench.report import Decoding, Report
from backends.bench.splits import SplitComparison, compare_splits
from backends.bench.timing import Arrival, decoding_rate
from backends.bench.work import Work
from common.config.cli import parse_arguments
from common.errors import ConfigError
from common.protocol.loading import LoadOptions, ModelInfo
from tests.server import FIXTURES, ROOT

CACHE_PER_TOKEN = 131072
INFO = ModelInfo(
    *("Llama", 8192, 65536, 2048, 32, 128256, "H100", "cuda"),
    weight_bytes=4_000_000_000,
    cache_bytes=65536 * CACHE_PER_TOKEN,
)


def test_the_work_shrinks_for_a_short_context_and_for_a_cpu():
    assert Work.suited_to(INFO) == (256, 256, 4096)
    assert Work.suited_to(replace(INFO, max_seq_len=301)) == (150, 150, 300)
    assert Work.suited_to(replace(INFO, device="CPU")) == (32, 32, 512)
    with pytest.raises(ConfigError, match="max_seq_len of 64"):
        Work.suited_to(replace(INFO, max_seq_len=63))


def test_streams_are_cut_to_the_batch_and_to_the_caches_whole_pages():
    work = Work(150, 150, 300)  # 19 pages, or 304 tokens, a stream
    assert work.stream_counts([32, 1, 8], INFO) == [1, 8, 32]
    assert work.stream_counts([1, 8, 32], replace(INFO, max_batch_size=4)) == [1, 4]
    assert work.stream_counts([1, 8, 32], replace(INFO, cache_size=3008)) == [1, 8, 9]
    assert work.stream_counts([1, 8, 32], replace(INFO, window_cache_size=3008)) == [1, 8, 9]


def test_the_limit_reads_the_weights_once_and_each_streams_mean_context():
    step_bytes = 4e9 + 8 * 384 * CACHE_PER_TOKEN
    assert Work(256, 256, 4096).memory_limit(8, INFO, 3e12) == pytest.approx(8 * 3e12 / step_bytes)


def test_the_limit_counts_only_the_experts_that_a_step_reaches():
    mixture = replace(INFO, weight_bytes=900, expert_bytes=800, expert_share=0.25, cache_bytes=0)
    assert Work(256, 256, 4096).memory_limit(1, mixture, 3000) == 3000 / (100 + 200)
    assert Work(256, 256, 4096).memory_limit(2, mixture, 3000) == 2 * 3000 / (100 + 350)


def test_the_rate_counts_from_when_every_stream_has_begun():
    arrivals = [(1, 0, 1), (2, 0, 1), (3, 0, 1), (3, 1, 1), (4, 0, 2), (4, 1, 2), (5, 1, 1)]
    assert decoding_rate([Arrival(*arrival) for arrival in arrivals]) == 5 / 2


REPORT = Report(
    name="cat",
    info=INFO,
    bandwidth_bytes_per_s=3e12,
    decoding=[
        Decoding(streams=1, tokens_per_s=100, limit_tokens_per_s=400),
        Decoding(streams=8, tokens_per_s=1500, limit_tokens_per_s=3000),
    ],
    prefill_tokens_per_s=20000,
    **Work(256, 128, 4096)._asdict(),
)


def test_the_table():
    assert REPORT.table().splitlines() == [
        "cat on H100, with the cuda kernel",
        "4,000 MB of weights, FP16 cache, memory at 3,000 GB/s",
        "Each stream samples 128 tokens after 256 of prompt",
        "",
        "                          Tokens/s  Memory limit   Share",
        "1 stream                     100.0         400.0     25%",
        "8 streams                  1,500.0       3,000.0     50%",
        "Prefill, 4,096 tokens     20,000.0",
    ]


def test_the_table_of_both_splits_compares_only_like_work():
    changes = {"info": replace(INFO, device="A + B", split="tensor"), "prefill_tokens": 2047}
    changes["decoding"] = [Decoding(streams=1, tokens_per_s=140, limit_tokens_per_s=800)]
    comparison = SplitComparison(layer=REPORT, tensor=REPORT.model_copy(update=changes))
    assert comparison.table().splitlines() == [
        "cat on A + B",
        "",
        "Tokens/s               One device  By tensor  Ratio",
        "1 stream                    100.0      140.0   1.40",
        "8 streams                 1,500.0",
        "Prefill, 4,096 tokens    20,000.0",
        "Prefill, 2,047 tokens               20,000.0",
    ]


def test_both_splits_are_run_and_one_device_has_none_to_compare(monkeypatch):
    monkeypatch.setattr(report_module, "measure_bandwidths", lambda options: {"CPU": 1e9})
    options = LoadOptions(FIXTURES / "random-qwen2", max_seq_len=64, kernel="torch")
    halves = replace(options, devices=("cpu", "cpu"), gpu_split=(0.0045, 0.0045))
    found = compare_splits(halves, [1])
    assert (found.layer.info.split, found.layer.bandwidth_bytes_per_s) == ("layer", 1e9)
    assert (found.tensor.info.split, found.tensor.bandwidth_bytes_per_s) == ("tensor", 2e9)

    monkeypatch.setattr(splits, "run_benchmark", lambda options, streams: REPORT)
    with pytest.raises(ConfigError, match="cat gets no tensor split on H100"):
        compare_splits(options, [1])


def test_settings_stand_on_either_side_of_the_command(capsys):
    arguments = parse_arguments(["--config", "a.yml", "--port", "1", "bench", "--kernel", "torch"])
    assert (arguments.config.name, arguments.port, arguments.kernel) == ("a.yml", ["1"], ["torch"])
    assert arguments.streams == [1, 8, 32]
    with pytest.raises(SystemExit):
        parse_arguments(["bench", "--streams", "0"])
    assert "'0' is not a whole number above 0" in capsys.readouterr().err


def bench(folder, *words):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import main; main.main(); "
    code += "assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "bench", "--model-dir", FIXTURES, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_run_without_speculation_and_without_torch_in_its_own_process(tmp_path):
    name = "tiny-chat-4.5bpw"
    words = ["--model-name", name, "--max-batch-size", "3", "--cache-mode", "Q8", "--json"]
    result = bench(tmp_path, *words, "--draft-model-dir", FIXTURES, "--draft-model-name", name)
    assert result.returncode == 0, result.stderr
    assert "There is room for 3 streams" in result.stderr
    report = json.loads(result.stdout)
    info = ModelInfo(**report["info"])
    assert (report["name"], info.cache_mode, info.draft) == (name, "Q8", None)
    work = Work(*(report[field] for field in Work._fields))
    assert work == Work.suited_to(info)
    assert [(run["streams"], run["limit_tokens_per_s"]) for run in report["decoding"]] == [
        (streams, work.memory_limit(streams, info, report["bandwidth_bytes_per_s"]))
        for streams in (1, 3)
    ]
    assert min(report["prefill_tokens_per_s"], *(r["tokens_per_s"] for r in report["decoding"])) > 0


def test_among_several_models_one_must_be_named(tmp_path):
    result = bench(tmp_path)
    assert (result.returncode, "with --model-name" in result.stderr) == (1, True)
