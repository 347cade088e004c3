"""The calibrated method's parts, and its result beside that of exllamav2's converter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.evaluation.measures import Comparison
from backends.evaluation.prediction import predict
from backends.evaluation.report import BUILT_IN_TEXT
from backends.exl2.conversion.calibration import text
from backends.exl2.conversion.calibration.allocation import share_bits
from backends.exl2.conversion.calibration.gptq import round_matrices
from backends.exl2.conversion.calibration.hessian import Hessian
from backends.exl2.conversion.calibration.sensitivity import Sensitivity
from backends.exl2.conversion.command import convert
from backends.exl2.conversion.quantise_matrix import quantise_matrix
from backends.exl2.conversion.source import read_source
from backends.exl2.formats.exl2 import WIDTHS, Exl2Matrix
from common.protocol.loading import LoadOptions
from common.tokenization.text_files import read_passages
from common.tokenization.tokenizer import Tokenizer
from tests.server import FIXTURES

ORIGINAL, CPU = FIXTURES / "tiny-chat-fp16", torch.device("cpu")
ROWS, COLUMNS = 128, 72


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, seed):
    return random(tokens, ROWS, seed=seed) @ (
        random(ROWS, ROWS) / torch.arange(1, ROWS + 1)[:, None]
    )


def factors_of(inputs):
    (hessian := Hessian(ROWS, CPU)).add(inputs)
    return hessian.factorise()


def decoded(tensors):
    return Exl2Matrix.from_tensors(tensors).dequantise()[:, :COLUMNS]


def losses(width, seen):
    """The squared errors of calibrated and of quick rounding, on inputs that neither has seen."""
    weight, held_out = random(ROWS, COLUMNS, seed=1), correlated(1000, seed=2)
    [ours] = round_matrices(weight[None], [factors_of(seen)], [width] * 4)
    quick = quantise_matrix(weight, width, torch.ones(ROWS), torch.arange(ROWS))
    return [(held_out @ (decoded(tensors) - weight)).square().sum() for tensors in (ours, quick)]


@pytest.mark.parametrize("width", WIDTHS)
def test_later_rows_make_up_for_the_errors_of_earlier_ones(width):
    ours, quick = losses(width, correlated(2000, seed=3))
    assert ours < quick / 3


@pytest.mark.parametrize("tokens", [0, 1, 5, 40])
def test_an_expert_that_few_tokens_chose_is_no_worse_than_rounded(tokens):
    ours, quick = losses(4, correlated(tokens, seed=3))
    assert ours < 1.05 * quick


@pytest.mark.parametrize("shared", [False, True])
def test_matrices_come_out_side_by_side_as_they_do_alone(shared):
    weights, widths = random(3, ROWS, COLUMNS), [8, 5, 3, 2]
    weights[2] = 0
    factors = [factors_of(correlated(300, seed=0 if shared else seed)) for seed in range(3)]
    together = round_matrices(weights, factors[:1] if shared else factors, widths)
    for weight, own, found in zip(weights, factors, together, strict=True):
        [alone] = round_matrices(weight[None], [own], widths)
        assert (decoded(found) == decoded(alone)).float().mean() > 0.99  # a near tie may flip


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(0, 1e6), min_size=1, max_size=9), min_size=1), st.floats(1, 9))
def test_the_widths_spend_the_bits_and_fall_along_each_matrix(matrices, bits):
    roles = {str(n): Sensitivity(torch.tensor(own), 1024) for n, own in enumerate(matrices)}
    widths = share_bits(roles, bits)
    for own, groups in zip(widths.values(), matrices, strict=True):
        assert (own, len(own)) == (sorted(own, reverse=True), len(groups))
    chosen = [width for own in widths.values() for width in own]
    assert set(chosen) <= set(WIDTHS)
    assert -1e-6 <= min(max(bits, 2), 8) * len(chosen) - sum(chosen) <= 2


def test_a_matrix_four_times_as_sensitive_gets_one_more_bit():
    roles = {str(loss): Sensitivity(torch.full([4], loss), 1024) for loss in (1.0, 4.0, 16.0)}
    assert share_bits(roles, 4) == {"1.0": [3] * 4, "4.0": [4] * 4, "16.0": [5] * 4}


def test_a_sensitive_group_at_a_matrixs_end_counts_for_all_before_it():
    losses = {"rising": [1.0, 1.0, 1.0, 61.0], "level": [1.0] * 4}
    roles = {role: Sensitivity(torch.tensor(own), 1024) for role, own in losses.items()}
    assert share_bits(roles, 4) == {"rising": [5] * 4, "level": [3] * 4}


def test_the_built_in_text_has_chats_in_the_models_template_and_never_repeats():
    passages = text.calibration_passages(read_source(ORIGINAL))
    assert len({tuple(passage) for passage in passages}) == len(passages)
    assert max(map(len, passages)) <= 1024
    assert "<|im_start|>assistant\n" in "".join(map(Tokenizer(ORIGINAL).decode, passages))


def test_it_loses_less_than_exllamav2s_converter_at_the_same_size(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_FEWEST_TOKENS", 1024)  # a sixteenth of the time
    monkeypatch.setattr(text, "_TOKENS_A_ROW", 1)
    ours, theirs = tmp_path / "exl2", FIXTURES / "tiny-chat-4.5bpw"
    with torch.no_grad():  # as a caller may have it
        convert(ORIGINAL, ours, 4.5, method="calibrated")
    held_out = read_passages(BUILT_IN_TEXT, Tokenizer(ORIGINAL), 256, 512)

    def logits(folder):
        options = LoadOptions(folder, kernel="torch")
        return torch.cat([rows for rows, _ in predict(options, held_out, [CPU])])

    def divergence(folder):
        (comparison := Comparison()).add(expected, logits(folder))
        return comparison.result().kl_divergence

    expected = logits(ORIGINAL)
    size, their_size = ((path / "output.safetensors").stat().st_size for path in (ours, theirs))
    assert 0.98 * their_size < size <= their_size
    assert divergence(ours) < divergence(theirs) / 2
