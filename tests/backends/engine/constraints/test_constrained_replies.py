"""Grammars and reasoning in the engine, on a model of noise that wants nothing valid."""

import json
import math
import random
import re
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from backends.client.validation import check_prefix
from backends.engine.sampling.masking import mask
from backends.engine.speculation.draft_proposer import DraftProposer
from common.errors import RequestError
from common.grammar import alphabet, constraints
from common.grammar.constraints import (
    Grammar,
    ReasoningBlock,
    json_grammar,
    lark_grammar,
    regex_grammar,
)
from common.protocol.generation import GenerationRequest
from common.protocol.sampling import SamplerSettings
from common.tokenization.tokenizer import Tokenizer
from tests.backends.engine.harness import (
    Bench,
    ScriptedRunner,
    fingerprint_of,
    scripted_logits,
    tiny_tokenizer,
)
from tests.schemas import SCHEMAS, is_valid, record, text
from tests.server import FIXTURES

THINK = ReasoningBlock("<think>", "</think>")
TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
ARGUMENTS = record(a=text(6))
CALL = lark_grammar(
    "start: open arguments close",
    "tools",
    schemas={"arguments": ARGUMENTS},
    tags={"open": TAGS[0], "close": TAGS[1]},
    triggers=[TAGS[0]],
)
PATTERNS = (r"(yes|no|Paris)", r"[a-e ]{3,12}\.?", r" ?<[0-9]+>", r"é+🙂{2}")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """By how they have the tags. The last has word-start marks and byte fallback too."""
    folder = tmp_path_factory.mktemp("special")
    source = json.loads((FIXTURES / "tiny-chat-4.5bpw" / "tokenizer.json").read_bytes())
    for token in source["added_tokens"]:
        token["special"] = True
    (folder / "tokenizer.json").write_text(json.dumps(source))
    (folder / "config.json").write_text('{"eos_token_id": [1, 3]}')
    kinds = {"added": tiny_tokenizer(), "special": Tokenizer(folder)}
    return kinds | {"spelt": Tokenizer(FIXTURES / "random-mistral")}


@pytest.fixture(params=["added", "special", "spelt"])
def tokenizer(request, tokenizers):
    return tokenizers[request.param]


def ask(grammar=None, max_tokens=200, sampler=None, **fields):
    settings = SamplerSettings(**{"seed": 0} | (sampler or {}))
    return GenerationRequest([5, 300, 301], settings, max_tokens, grammar=grammar, **fields)


def id_of(piece, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer()
    return max(i for i in range(1000) if tokenizer.token_bytes(i) == piece.encode())


def ids_of(pieces, tokenizer):
    """Each piece as one token, if there is one, and else letter by letter."""
    known = {tokenizer.token_bytes(i): i for i in range(1000)}
    split = (
        [p.encode()] if p.encode() in known else [bytes([b]) for b in p.encode()] for p in pieces
    )
    return [known[part] for parts in split for part in parts]


class Reciter(ScriptedRunner):
    """Wants to say `ids` and then EOS, whatever was made of the tokens before."""

    def __init__(self, ids, tokenizer):
        super().__init__(True)
        self._wanted = [*ids, min(tokenizer.eos_ids)]

    def execute(self, step, sampled):
        return torch.tensor([[at] for c in step.chunks for at in range(c.start, c.end)])

    def logits(self, hidden):
        places = hidden.flatten().tolist()
        logits = torch.stack([scripted_logits(at) for at in places])
        wanted = [self._wanted[min(at - 2, len(self._wanted) - 1)] for at in places]
        logits[range(len(places)), wanted] = 99
        return logits


def recite(pieces, request, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer()
    runner = Reciter(ids_of(pieces, tokenizer), tokenizer)
    bench = Bench.scripted(runner=runner, tokenizer=tokenizer)
    (result,) = bench.run(request)
    assert not bench.failures
    return result


def random_case(chance, tokenizer):
    """A request, and the judge of its answer."""
    schema, pattern = chance.choice(list(SCHEMAS.values())), chance.choice(PATTERNS)

    def is_call(answer):
        _, called, rest = answer.partition(TAGS[0])
        return not called or (rest.endswith(TAGS[1]) and is_valid(rest[:-12], ARGUMENTS))

    grammar, judge = chance.choice(
        [
            (json_grammar(schema, "json_schema"), lambda answer: is_valid(answer, schema)),
            (regex_grammar(pattern, "regex_pattern"), lambda answer: re.fullmatch(pattern, answer)),
            (CALL, is_call),
        ]
    )
    liked = [ids_of([piece], tokenizer)[0] for piece in (*TAGS, '"', "\n")]
    sampler = {
        "temperature": chance.choice([0, 1, 3]),
        "seed": chance.randrange(999),
        "top_k": chance.choice([0, 3]),
        "typical": chance.choice([1, 1, 0.5]),
        "logit_bias": dict.fromkeys([*liked, *tokenizer.eos_ids], 6),
        "ban_eos_token": chance.random() < 0.2,
    }
    block = replace(THINK, opened=chance.random() < 0.5, budget=chance.choice([0, 3, 9]))
    request = ask(
        grammar,
        120,
        sampler,
        reasoning=chance.choice([None, block]),
        starts_text=chance.random() < 0.5,
        stop_strings=chance.choice([(), ('"', "e ", "\n")]),
        stop_ids=frozenset(chance.choice([(), ids_of(["}", "a"], tokenizer)])),
        banned_strings=chance.choice([(), ("q", "  ")]),
        min_tokens=chance.choice([0, 0, 30]) * (grammar is not CALL),
        token_healing=chance.random() < 0.3,
        cfg_scale=chance.choice([1, 1, 1, 1.5]),
        negative_prompt=(7, 8),
    )
    return request, judge


def answer_of(reply, reasoning):
    if not reasoning or not (reasoning.opened or reply.lstrip().startswith(reasoning.start)):
        return reply
    return re.sub(r"^\n{0,2}", "", reply.partition(reasoning.end)[2])


def test_every_reply_that_stops_is_valid_and_speculation_changes_none(tokenizer, monkeypatch):
    chance = random.Random(0)
    cases = [random_case(chance, tokenizer) for _ in range(40)]
    requests = [request for request, _ in cases]
    # So small that contexts roll and are preempted.
    sizes = {"tokenizer": tokenizer, "max_seq_len": 48, "cache_size": 192, "max_batch_size": 6}
    plain = Bench.scripted(**sizes)
    drafted = Bench.scripted(draft=ScriptedRunner(True), **sizes)
    results = plain.run(*requests)

    def guess_from_results(_, requests, counts):
        """Mostly right, and otherwise any token, whether or not the grammar takes it."""
        known = (results[each.group - 1].ids[each.row().generated :] for each in requests)
        return [
            [i if chance.random() < 0.9 else chance.randrange(1000) for i in ids[:count]]
            for ids, count in zip(known, counts, strict=True)
        ]

    monkeypatch.setattr(DraftProposer, "propose", guess_from_results)
    guessed = drafted.run(*requests)
    assert not plain.failures and plain.engine.stats().preemptions
    assert [(r.text, r.finish.reasoning_tokens) for r in guessed] == [
        (r.text, r.finish.reasoning_tokens) for r in results
    ]
    assert sum(result.finish.accepted_guesses for result in guessed) > 200
    assert sum(result.finish.rejected_guesses for result in guessed) > 50
    stopped = [
        pair for pair in zip(cases, results, strict=True) if pair[1].finish.reason != "length"
    ]
    assert len(stopped) > 30
    for (request, judge), result in stopped:
        assert judge(answer_of(result.text, request.reasoning)), (request, result.text)


@pytest.mark.parametrize("starts_text", [False, True])
def test_exactly_the_tokens_that_fit_are_drawn_from_and_raw_logprobs_stay(tokenizer, starts_text):
    words = ("the capital", " then", "in")
    request = ask(regex_grammar("|".join(words), "f"), 1, logprobs=50, starts_text=starts_text)
    bench = Bench.scripted(tokenizer=tokenizer)
    raw, drawn = bench.run(request, replace(request, logprobs_mode="processed"))
    drop = b" " * (starts_text and tokenizer.drops_first_space)
    pieces = (tokenizer.token_bytes(i).removeprefix(drop) for i in range(1000))
    fitting = [i for i, p in enumerate(pieces) if any(w.encode().startswith(p) for w in words)]
    logits = scripted_logits(fingerprint_of(request.prompt))
    expected = dict(zip(fitting, logits[fitting].log_softmax(0).tolist(), strict=True))
    assert dict(drawn.tokens[0].score.top) == pytest.approx(expected, abs=1e-4)
    assert raw.tokens[0].score.logprob == pytest.approx(logits.log_softmax(0)[raw.ids[0]].item())


def test_a_model_that_knows_its_format_is_left_alone(tokenizer):
    thought = ["<think>", "\n", "<tool_call>", "?", "</think>"]
    pieces = [*thought, "\n", "\n", "Hm", TAGS[0], '{"a": "b"}', TAGS[1]]
    result = recite(pieces, ask(CALL, reasoning=THINK), tokenizer)
    assert (result.text, result.ids) == ("".join(pieces), ids_of(pieces, tokenizer))
    assert result.finish.reasoning_tokens == len(ids_of(thought, tokenizer))
    assert (result.finish.reason, result.finish.completion_tokens) == ("eos", len(result.ids))


def test_a_block_may_come_before_a_strict_grammar_but_the_reply_cannot_end_in_it(tokenizer):
    request = ask(regex_grammar("[0-9]", "f"), reasoning=replace(THINK, budget=30))
    assert recite(["7"], request, tokenizer).text == "7"
    pieces = ["<think>", "a", "</think>", "\n", "\n", "7"]
    assert recite(pieces, request, tokenizer).text == "".join(pieces)
    unending = recite(["<think>", "a"], request, tokenizer)
    assert re.fullmatch(r"(?s)<think>a.+</think>\n{0,2}\d", unending.text)


@pytest.mark.parametrize("budget", [0, 4])
def test_the_end_of_reasoning_is_forced_after_its_budget(tokenizer, budget):
    block = replace(THINK, opened=True, budget=budget)
    result = recite(["a"] * 30, ask(reasoning=block), tokenizer)
    assert re.fullmatch("a" * budget + "</think>a+", result.text)
    reasoned = result.tokens[: result.finish.reasoning_tokens]
    assert "".join(token.text for token in reasoned) == "a" * budget + "</think>"


def test_a_block_that_the_budget_closed_is_not_opened_again():
    pieces = ["a", "a", "\n", "\n", "\n", "<think>"]
    result = recite(pieces, ask(max_tokens=6, reasoning=replace(THINK, opened=True, budget=1)))
    assert result.text.startswith("a</think>\n\n\n") and "<think>" not in result.text


def test_a_budget_does_not_split_a_character():
    result = recite(["🙂"] * 3, ask(max_tokens=5, reasoning=replace(THINK, opened=True, budget=1)))
    assert result.text == "🙂</think>"


def test_control_tokens_stay_out_of_strings(tokenizers):
    tokenizer = tokenizers["special"]
    grammar = lark_grammar(
        "start: open value", "f", schemas={"value": {"type": "string"}}, tags={"open": TAGS[0]}
    )
    result = recite(
        [TAGS[0], '"', TAGS[0], "<|im_start|>", "<|im_end|>"], ask(grammar, 6), tokenizer
    )
    assert tokenizer.special_ids.intersection(result.ids[1:]) == set() and len(result.ids) == 6


def test_raw_text_lasts_until_its_tag(tokenizer):
    grammar = lark_grammar('start: value "!"', "f", until={"value": TAGS[1]})
    result = recite(["a", "<", "/", "\n", TAGS[1], "b"], ask(grammar), tokenizer)
    assert result.text == "a</\n</tool_call>!"


@pytest.mark.parametrize(("rest", "kept"), [("he", True), ("o", False)])
def test_a_token_that_straddles_a_trigger_must_fit_the_grammar(rest, kept):
    grammar = lark_grammar(f'start: "a t{rest}!"', "f", triggers=["a t"])
    result = recite(["x", "a", " the", "!"], ask(grammar))
    assert (id_of(" the") in result.ids, result.text == "xa the!") == (kept, kept)


def test_a_first_trigger_counts_only_at_the_start():
    grammar = lark_grammar('start: "{a}"', "f", first_triggers=["{"])
    assert recite(["\n", "{", "b", "b"], ask(grammar)).text == "\n{a}"
    assert recite(["x", "{", "b", "b"], ask(grammar)).text == "x{bb"


def test_a_prefix_is_read_first(tokenizer):
    prefix = '<think>a</think>\n\nHm<tool_call>{"a": "12345'
    request = ask(CALL, reasoning=THINK, reply_prefix=prefix)
    check_prefix(request)
    result = recite(["6", "7"], request, tokenizer)
    assert re.fullmatch(r'6"\s*}</tool_call>', result.text) and not result.finish.reasoning_tokens
    done = recite(["x"], ask(regex_grammar("ab", "f"), reply_prefix="ab"), tokenizer)
    assert (done.text, done.finish.reason) == ("", "eos")
    with pytest.raises(RequestError, match="does not fit tools, from '7' on"):
        check_prefix(replace(request, reply_prefix=prefix + "67"))


def test_a_stop_counts_only_where_the_reply_is_complete():
    grammar, pieces = regex_grammar("x the( the)*", "f"), ["x", " the", " the", " the"]
    by_text = recite(pieces, ask(grammar, stop_strings=(" t", "h")))
    assert (by_text.text, by_text.finish.stop_string) == ("x the", " t")
    by_id = recite(pieces, ask(grammar, stop_ids=frozenset([id_of(" the")])))
    assert (by_id.text, by_id.finish.reason) == ("x the", "stop_token")
    inside = recite(pieces, ask(regex_grammar("x the( the?)*", "f"), stop_strings=("e",)))
    assert inside.text == "x the th"
    for ending in ("</s>", "<|im_end|>", "<|im_start|>"):
        request = ask(grammar, stop_strings=("<|im_start|>",))
        assert recite(["x", " the", ending], request).finish.stop_token.text == ending


@pytest.mark.parametrize("grammar", [None, CALL])
@pytest.mark.parametrize(
    ("stop", "rest"), [("\n", "\n\nb a"), ("a", "\n\nb "), ("<", "\n\nb a\n"), ("b", "\n\n")]
)
def test_a_stop_string_applies_to_the_answer(tokenizer, grammar, stop, rest):
    pieces = ["\n", "<think>", "a", "\n", "b", "</think>", "\n", "\n", "b", " a", "\n", "<", "c"]
    result = recite(pieces, ask(grammar, reasoning=THINK, stop_strings=(stop,)), tokenizer)
    assert (result.text, result.finish.stop_string) == (f"\n<think>a\nb</think>{rest}", stop)
    plain = recite(["c", stop, "c"], ask(grammar, reasoning=THINK, stop_strings=(stop,)), tokenizer)
    assert plain.text == "c"


@pytest.mark.parametrize("stop", ["</think>", "<|im_start|>"])
def test_a_stop_string_that_ends_the_block_or_the_turn_counts_inside_it(stop):
    result = recite(["<think>", "a", stop, "b"], ask(reasoning=THINK, stop_strings=(stop,)))
    assert (result.text, result.finish.stop_string) == ("<think>a", stop)


def test_a_grammar_that_fails_takes_only_its_own_request(monkeypatch):
    ambiguous = lark_grammar('start: some "b"\nsome: some some | "a"', "mine")
    monkeypatch.setattr(constraints, "_LIMITS", constraints.LLParserLimits(max_items_in_row=20))
    bench, only_a = Bench.scripted(), {"logit_bias": {id_of("a"): 99}}
    *_, other = bench.run(
        ask(ambiguous, sampler=only_a),
        ask(Grammar("start: missing", "unchecked")),
        ask(regex_grammar("b", "letter"), sampler=only_a | {"allowed_tokens": {id_of("a")}}),
        ask(regex_grammar("a{30}", "f")),
    )
    assert other.text == "a" * 30
    assert bench.failures[1].startswith("mine could not be followed to the end")
    assert bench.failures[2].startswith("unchecked cannot be enforced")
    assert "all that letter allows next are banned" in bench.failures[3]


def test_a_slow_compile_keeps_no_other_request_waiting_and_can_be_cancelled():
    release, quick = threading.Event(), regex_grammar("a{20}", "f")

    class Slow(Grammar):
        def matcher(self, *arguments):
            assert release.wait(60)
            return quick.matcher(*arguments)

    bench, slow = Bench.scripted(), ask(Slow("", "f"))
    kept, cancelled, other = bench.submit(slow), bench.submit(slow), bench.submit(ask(quick))
    while not bench.results[other, 0].finish:
        bench.engine.step()
    assert bench.engine.stats().waiting == 2
    bench.engine.cancel(cancelled)
    release.set()
    bench.finish()
    assert (bench.results[kept, 0].text, bench.results[cancelled, 0].text) == ("a" * 20, "")


def test_the_choices_of_a_group_compile_their_grammar_once(monkeypatch):
    grammar, matcher, compiled = regex_grammar("[a-e]{9}", "regex"), Grammar.matcher, []
    monkeypatch.setattr(Grammar, "matcher", lambda *job: compiled.append(1) or matcher(*job))
    bench = Bench.scripted()
    requests = [GenerationRequest([5], SamplerSettings(seed=n), grammar=grammar) for n in range(4)]
    group = bench.submit(*requests)
    bench.finish()
    texts = {bench.results[group, choice].text for choice in range(4)}
    assert len(compiled) == 1
    assert len(texts) == 4 and all(re.fullmatch("[a-e]{9}", text) for text in texts)


def test_a_mask_touches_only_its_row_and_the_real_vocabulary():
    logits = torch.zeros(3, 40)
    mask(logits[:, :34], torch.tensor([[-(2**31) + 1, 2, 2], [-1, 1, 0]], dtype=torch.int32))
    gone = [(row == -math.inf).nonzero().flatten().tolist() for row in logits]
    assert gone == [[33], [], [*range(1, 31), 32]]


@pytest.mark.parametrize(("offloaded_bytes", "at_load"), [(0, 1), (1 << 30, 0)])
def test_a_model_on_the_cpu_indexes_its_vocabulary_for_its_first_grammar(
    monkeypatch, offloaded_bytes, at_load
):
    grammar = regex_grammar("yes|no", "regex")
    monkeypatch.setattr(alphabet, "LLTokenizer", build := Mock(wraps=alphabet.LLTokenizer))
    bench = Bench.scripted(offloaded_bytes=offloaded_bytes)
    bench.run(ask(max_tokens=2))
    assert build.call_count == at_load
    assert {reply.text for reply in bench.run(ask(grammar), ask(grammar))} <= {"yes", "no"}
    assert build.call_count == 1
