"""Conversations that agents send, through templates with the habits of real ones."""

import pytest

from endpoints.assistant import Chat, Tool
from endpoints.conversation import FunctionCall, Message, ToolCall
from tests.endpoints.assistant.test_settings import prompt_of

TOOLS = [Tool("f")]
ASK, MORE = (Message(role="user", content=text) for text in ("Ask", "More"))
PLAIN = "{% for m in messages %}({{ m.role }}: {{ m.content }}){% endfor %}"
CALL = '(assistant: <tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>)'
RESULT = "<tool_response>\nresult 0\n</tool_response>"


def exchange(*arguments):
    """A call for each, in one turn, and their results."""
    calls = [
        ToolCall(id=f"abcdefg0{place}", function=FunctionCall(name="f", arguments=text))
        for place, text in enumerate(arguments)
    ]
    results = [
        Message(role="tool", content=f"result {place}", tool_call_id=call.id)
        for place, call in enumerate(calls)
    ]
    return [Message(role="assistant", tool_calls=calls), *results]


HISTORY = [ASK, *exchange('{"a": 1}')]


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("source", [PLAIN, "{# tool_calls, in a syntax of its own #}" + PLAIN])
def test_calls_reach_a_template_without_tools(source, tools):
    assert prompt_of(source, Chat(HISTORY, tools)).endswith(f"Ask){CALL}(user: {RESULT})")


def test_calls_reach_the_plain_one_of_two_templates():
    sources = PLAIN, "{{ tools }} <tool_call> {{ messages[1].tool_calls }}"
    assert CALL in prompt_of(sources, Chat(HISTORY, TOOLS, "none"))


def test_results_as_text_share_a_turn_with_the_users_next_words():
    assert prompt_of(PLAIN, Chat([*HISTORY, MORE], TOOLS)).endswith(f"(user: {RESULT}\nMore)")
