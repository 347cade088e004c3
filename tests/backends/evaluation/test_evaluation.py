"""`tortie eval`, against Transformers' arithmetic."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import main
from backends.evaluation.measures import Comparison
from backends.evaluation.recording import Recording
from backends.evaluation.report import BUILT_IN_TEXT, evaluate
from common.config.cli import parse_arguments
from common.errors import ConfigError, LoadError
from common.protocol.loading import LoadOptions
from common.tokenization.text_files import read_passages
from common.tokenization.tokenizer import Tokenizer
from tests.server import FIXTURES

ORIGINAL, FINE, COARSE = (FIXTURES / f"tiny-chat-{it}" for it in ("fp16", "6.5bpw", "2.7bpw"))
# A GPU computes in FP16, so its figures are only close to those of Transformers on the CPU.
CLOSE = 0.02 if torch.cuda.is_available() else 1e-4


def evaluated(model, reference=None, text=None, context=128, tokens=200, **settings):
    reference = reference and LoadOptions(reference, **settings)
    return evaluate(LoadOptions(model, **settings), reference, text, context, tokens)


def test_perplexity_is_that_of_transformers_across_chunks_and_passages():
    report = evaluated(ORIGINAL, context=300, tokens=400, chunk_size=256)
    model = AutoModelForCausalLM.from_pretrained(ORIGINAL, dtype=torch.float32)
    passages = read_passages(BUILT_IN_TEXT, Tokenizer(ORIGINAL), 300, 400)
    with torch.no_grad():
        losses = [model(ids, labels=ids).loss for ids in (torch.tensor([it]) for it in passages)]
    counts = [len(passage) - 1 for passage in passages]
    mean = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert (len(passages), report.tokens, report.context) == (2, sum(counts), 300)
    assert report.model.perplexity == pytest.approx(mean.exp().item(), rel=CLOSE)


def test_recorded_logits_give_the_divergence_of_the_true_ones(tmp_path):
    generator = torch.Generator().manual_seed(0)
    reference = 4 * torch.randn(200, 500, generator=generator) + 100
    logits = reference + torch.randn(200, 500, generator=generator)
    comparison = Comparison()
    with (tmp_path / "logits").open("w+b") as file:
        recording = Recording(file)
        for block in reference.split(128):
            recording.write(block)
        padded = torch.cat([logits, torch.zeros(200, 12)], dim=1)
        for expected, actual in zip(recording.replay(), padded.split(128), strict=True):
            comparison.add(expected, actual)
    p, q = (torch.distributions.Categorical(logits=it) for it in (reference, logits))
    divergences, result = torch.distributions.kl_divergence(p, q), comparison.result()
    assert result.kl_divergence == pytest.approx(divergences.mean().item(), rel=1e-3)
    assert result.kl_divergence_p99 == pytest.approx(divergences.quantile(0.99).item(), rel=1e-3)
    assert (
        result.top_token_agreement == (reference.argmax(1) == logits.argmax(1)).sum().item() / 200
    )


def test_fewer_bits_are_further_from_the_original():
    same, fine, coarse = (evaluated(it, ORIGINAL).difference for it in (ORIGINAL, FINE, COARSE))
    assert same.kl_divergence < 1e-6 < fine.kl_divergence < coarse.kl_divergence / 10
    assert same.top_token_agreement == 1 > coarse.top_token_agreement


@pytest.mark.parametrize("settings", [{"cache_mode": "Q4"}, {"quantize": "nf4"}])
def test_the_reference_is_spared_the_setting_that_is_judged(settings):
    report = evaluated(ORIGINAL, ORIGINAL, **settings)
    assert (report.reference.cache_mode, report.reference.quantize) == ("FP16", None)
    assert report.difference.kl_divergence > 1e-4
    assert all(value in report.table() for value in settings.values())


def test_a_model_with_sliding_windows_is_read_whole():
    gemma = FIXTURES / "random-gemma2"
    in_chunks, whole = (
        evaluated(gemma, context=600, tokens=599, chunk_size=size, window_cache_size=256).model
        for size in (256, 1024)
    )
    assert in_chunks.perplexity == pytest.approx(whole.perplexity, rel=CLOSE)


@pytest.mark.gpu
def test_a_models_memory_is_free_before_the_next_one_loads():
    def allocated():
        torch._C._cuda_clearCublasWorkspaces()  # torch keeps one for each stream of its pool
        return torch.cuda.memory_allocated()

    evaluated(FINE, ORIGINAL)  # what the kernels keep for good is taken by now
    before = allocated()
    assert evaluated(FINE, ORIGINAL, cache_mode="Q8").difference.kl_divergence < 0.05
    assert allocated() <= before


def test_a_text_is_read_as_editors_save_it(tmp_path):
    def passages(data):
        (tmp_path / "text").write_bytes(data)
        return read_passages(tmp_path / "text", Tokenizer(ORIGINAL), 8, 100)

    text = "Dear café,\nthree teas, please.\n"
    assert passages(text.encode()) == passages(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(LoadError, match="Save it as UTF-8"):
        passages(text.encode("cp1252"))
    with pytest.raises(ConfigError, match="too little text"):
        passages(b"")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": FIXTURES / "random-mistral"}, "into different tokens"),
        ({"text": FIXTURES / "absent.txt"}, "absent.txt cannot be read"),
        ({"context": 1}, "--context must be at least 2"),
    ],
)
def test_bad_input_is_refused_before_any_load(arguments, message, log):
    with pytest.raises((ConfigError, LoadError), match=message):
        evaluated(FINE, **arguments)
    assert log == []


def test_the_command_takes_paths_names_and_settings(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["eval", str(FINE), "--against", ORIGINAL.name, "--model-dir", str(FIXTURES)]
    main._eval(parse_arguments([*words, "--cache-mode", "q8", "--tokens", "50", "--json"]))
    report = json.loads(capsys.readouterr().out)
    scores = [(report[it]["name"], report[it]["cache_mode"]) for it in ("model", "reference")]
    assert scores == [(FINE.name, "Q8"), (ORIGINAL.name, "FP16")] and report["tokens"] in (49, 50)
    assert 0 < report["difference"]["kl_divergence"] < 0.1
