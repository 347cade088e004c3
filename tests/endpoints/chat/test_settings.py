"""From the config's keys to the prompt and to how a reply is read."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from backends.manager.lease import ServedModel
from common.config import Config
from common.config.setup import setup_at_start
from common.grammar.constraints import ReasoningBlock
from common.templating.templates import ChatTemplate
from common.tokenization.tokenizer import Tokenizer
from endpoints.chat import Chat, Tool, Turn, gather
from endpoints.schemas.messages import Message
from endpoints.schemas.sampling import SamplerFields
from tests.endpoints.chat.support import TEMPLATES, events_of
from tests.endpoints.support import MISTRAL, TINY_CHAT

TOKENIZER = Tokenizer(TINY_CHAT)
HELLO = [Message(role="user", content="Hello")]


def served_with(source, tokenizer=TOKENIZER, max_seq_len=4096, states=0, **keys):
    """No engine is needed until a request is sent. A pair of sources has the one for tools last."""
    template = ChatTemplate("", *([source] if isinstance(source, str) else source))
    config = Config(model={"model_dir": Path(TINY_CHAT).parent, **keys})
    info = SimpleNamespace(vocab_size=1000, max_seq_len=max_seq_len, vision=None, states=states)
    model = SimpleNamespace(tokenizer=tokenizer, info=info, cache_salt=b"")
    return ServedModel(model, template, setup_at_start(config, TINY_CHAT.name))


def turn_of(source, chat=None, tokenizer=TOKENIZER, **keys):
    return Turn(served_with(source, tokenizer, **keys), chat or Chat(HELLO), SamplerFields())


def prompt_of(*arguments, **keys):
    return TOKENIZER.decode(turn_of(*arguments, **keys).request.prompt).removeprefix("<s>")


def answer_of(turn, text):
    reader = turn.reader()
    return gather(piece for event in events_of([text]) for piece in reader.read(event))


@pytest.mark.parametrize(
    ("source", "keys", "block"),
    [
        ("a", {}, None),
        ("a", {"reasoning": True}, ReasoningBlock("<think>", "</think>")),
        ("{# </think> #}a", {}, ReasoningBlock("<think>", "</think>")),
        ("a<think>\n", {}, ReasoningBlock("<think>", "</think>", opened=True)),
        ("a<think>\n", {"reasoning": False}, None),
        ("a<think></think>\n", {}, None),
        ("<seed:think> <think> a", {}, ReasoningBlock("<seed:think>", "</seed:think>")),
        ("a<|channel>thought\n", {}, ReasoningBlock("<|channel>thought", "<channel|>", True)),
        ("a<|channel>thought\n<channel|>", {}, None),
        ("a<|end|>", {}, None),
        ("[THINK] so [/THINK] a", {}, ReasoningBlock("[THINK]", "[/THINK]")),
        (
            "a(",
            {"reasoning_start_token": "(", "reasoning_end_token": ")"},
            ReasoningBlock("(", ")", True),
        ),
        (
            "a",
            {"reasoning": True, "reasoning_end_token": ""},
            ReasoningBlock("<think>", "</think>"),
        ),
    ],
)
def test_the_template_and_the_keys_decide_on_reasoning(source, keys, block):
    assert turn_of(source, **keys).request.reasoning == block


def test_asking_for_thought_needs_a_model_that_has_the_tag():
    chat = Chat(HELLO, thinking=True)
    assert turn_of("a", chat).request.reasoning
    assert not turn_of("a", chat, Tokenizer(MISTRAL)).request.reasoning


def test_the_header_is_dropped():
    turn = turn_of("<think>", reasoning_suppress_header="thought")
    assert answer_of(turn, "thought\na</think>b").reasoning == "a"


def test_the_gap_after_a_block_that_the_template_closed_is_no_content():
    assert answer_of(turn_of("<think></think>"), "\nHi").content.text == "Hi"
    assert answer_of(turn_of("<think></think>", Chat(HELLO, prefix="a")), " b").content.text == " b"


def test_forced_thinking_beats_the_request():
    source, chat = "{# <think> #}{{ enable_thinking }}", Chat(HELLO, thinking=False)
    assert (prompt_of(source), prompt_of(source, chat)) == ("", "False")
    assert prompt_of(source, chat, force_enable_thinking=True) == "True"
    assert turn_of(source, chat, force_enable_thinking=True).request.reasoning.budget is None


@pytest.mark.parametrize(
    ("source", "chat", "prompt"),
    [
        ("{{ thinking }}", Chat(HELLO, thinking=True), "True"),
        ("{{ thinking }}", Chat(HELLO, thinking=True, template_vars={"thinking": 0}), "0"),
        ("{{ thinking_budget }}", Chat(HELLO, thinking_budget=512), "512"),
        ("{{ thinking_budget }}", Chat(HELLO, thinking=False), "0"),
        ("{{ reasoning_strength }}", Chat(HELLO, template_vars={"reasoning_effort": "a"}), "a"),
        (
            "{% for m in messages %}{{ thinking }}{% set thinking = 1 %}{% endfor %}.",
            Chat(HELLO, thinking=True),
            ".",
        ),
    ],
)
def test_a_template_is_told_of_thinking_by_the_name_that_it_reads(source, chat, prompt):
    assert prompt_of(source, chat) == prompt


def test_a_prefix_does_not_open_the_block_twice():
    assert prompt_of("a<think>\n", Chat(HELLO, prefix="<think>So")) == "a<think>So"


@pytest.mark.parametrize("name", ["glm", "glm4_5", "GLM4_7"])
def test_tool_format_overrules_the_template(name, warnings):
    turn = turn_of(TEMPLATES["hermes"], Chat(HELLO, [Tool("f")]), tool_format=name)
    assert answer_of(turn, "<tool_call>f</tool_call>").calls[0][1:] == ("f", "{}")
    assert warnings == []


def test_an_unknown_tool_format_is_logged_and_detected(warnings):
    turn = turn_of(TEMPLATES["mistral"], Chat(HELLO, [Tool("f")]), tool_format="kimi_k3")
    assert answer_of(turn, "[TOOL_CALLS]f[ARGS]{}").calls[0][1:] == ("f", "{}")
    [warning] = warnings
    assert "kimi_k3 is unknown" in warning


def test_tabbyapis_older_templates_get_the_tools_as_text():
    source = '{% set tool_start = "<|calls|>" %}{{ tools_json }}'
    assert prompt_of(source) == "[]"
    assert '"name": "f"' in prompt_of(source, Chat(HELLO, [Tool("f")]))


@pytest.mark.parametrize(
    ("thinking", "effort", "shown"),
    [(True, "medium", "high"), (True, None, "high"), (False, "low", "none"), (None, None, "own")],
)
def test_a_template_with_two_efforts_gets_one_of_them(thinking, effort, shown):
    source = """{% if reasoning_effort | default('none') not in ('none', 'high') %}\
{{ raise_exception('No') }}{% endif %}{{ reasoning_effort | default('own') }}"""
    variables = {"reasoning_effort": effort} if effort else {}
    chat = Chat(HELLO, thinking=thinking, template_vars=variables)
    assert prompt_of(source, chat) == shown
