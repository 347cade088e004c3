"""A prompt's attention where a short step splits its keys, which lie in spans of 1,024."""

import pytest
import torch

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.spec.cache import CacheFormat
from backends.exl2.spec.parameters import Attention, Rotation
from tests.backends.exl2.factories import chunk_of, shape_of
from tests.backends.exl2.kernels.test_cuda_ops import by_position, compare_attention
from tests.backends.exl2.kernels.test_cuda_wide_heads_and_sinks import with_sinks


def attention_on_history(launcher, length, window=None):
    """A function that gives a step's results by position, for its chunks of one random prompt."""
    ops, pages = CudaOps(launcher, shape_of(heads=2, kv_heads=1, head_dim=128)), length // PAGE_SIZE
    caches = torch.randn(2, length, 1, 128).to(ops.device, ops.dtype)
    attention = Attention(*caches, CacheFormat(128), 2, Rotation(torch.empty(0)), 0.2, window)
    queries = torch.randn(length, 2, 128).to(ops.device, ops.dtype)

    def attend(*ranges, most_prefills=None):
        chunks = [chunk_of([0] * length, *own, range(pages)) for own in ranges]
        chunks = [chunk._replace(in_prompt=True) for chunk in chunks]
        return by_position(ops, attention, queries, chunks, most_prefills=most_prefills)

    return attend


def test_a_split_takes_several_spans_of_a_long_history(launcher):
    compare_attention(launcher, (2, 1, 128), [(8290, 8310)], None, True, with_sinks)


@pytest.mark.parametrize("heads", [(2, 1, 128), (4, 2, 100)], ids=str)
def test_a_chunk_and_its_windows_may_each_cross_into_another_span(launcher, heads):
    compare_attention(launcher, heads, [(7, 8), (2040, 2090), (1015, 1035)], 45)


@pytest.mark.parametrize("window", [None, 20])
def test_a_token_gets_the_same_bits_in_any_short_step(launcher, window):
    attend = attention_on_history(launcher, 1056, window)
    apart = attend((1016, 1024), most_prefills=16) | attend((1044, 1050), most_prefills=16)
    # With so many chunks no block is spare, so each takes its splits one after the other.
    crowded = attend((1016, 1050), *[(0, 1)] * 4)
    assert apart.items() <= crowded.items()


def test_deterministic_steps_are_not_split_whatever_their_length(launcher, monkeypatch):
    attend = attention_on_history(launcher, 1056)
    long = attend((1040, 1050), *[(0, 64)] * 8)
    assert not attend((1040, 1050)).items() <= long.items()
    monkeypatch.setattr(launcher, "sums", Sums.ORDERED)
    assert attend((1040, 1050)).items() <= long.items()


@pytest.mark.parametrize("heads", [(8, 2, 128), (7, 1, 64)], ids=str)
def test_a_step_that_is_not_split_matches(launcher, heads, monkeypatch):
    monkeypatch.setattr(launcher, "sums", Sums.ORDERED)
    compare_attention(launcher, heads, [(3, 4), (0, 17), (1020, 1030)], None, True, with_sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(32, 8, 128), (16, 2, 256), (32, 4, 512)], ids=str)
@pytest.mark.parametrize("window", [None, 1024, 9000])
def test_splits_match_at_full_size(gpu_launcher, heads, window):
    compare_attention(gpu_launcher, heads, [(30000, 30050)], window)
    compare_attention(gpu_launcher, heads, [(50, 51), (17300, 17500), (4080, 4096)], window)


def test_memory_is_planned_for_the_splits_only_where_there_are_any(emulated_turing, monkeypatch):
    ops = CudaOps(emulated_turing, shape := shape_of(heads=32, kv_heads=8, head_dim=128))
    with_splits = ops.scratch(shape)
    monkeypatch.setattr(emulated_turing, "sums", Sums.ORDERED)
    results_and_logarithms = 256 * 8 * 32 * (128 * 2 + 4)  # for the longest such step
    assert with_splits - ops.scratch(shape) == 2 * results_and_logarithms
