"""Conversations that agents send, through templates with the habits of real ones."""

import pytest

from endpoints.chat import Chat, Tool
from endpoints.schemas.messages import FunctionCall, Message, ToolCall
from tests.endpoints.chat.support import TEMPLATES, deepseeks
from tests.endpoints.chat.test_settings import prompt_of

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


SYSTEM_IF_LAST = """{% set system_message = messages[0].content if messages[0].role == "system" %}
{% for m in messages if m.role != "system" %}
({{ system_message ~ "\\n\\n" if loop.last and system_message and m.role == "user" }}\
{{ m.content }}){% endfor %}{# [TOOL_CALLS] #}"""


@pytest.mark.parametrize(
    ("later", "continued"),
    [([], False), (HISTORY[1:], False), ([Message(role="assistant", content="So")], True)],
)
def test_the_system_message_stays_though_the_users_turn_is_not_last(later, continued):
    start = [Message(role="system", content="Rules"), MORE, Message(role="assistant"), ASK]
    chat = Chat([*start, *later], TOOLS, continue_final_message=continued)
    assert prompt_of(SYSTEM_IF_LAST, chat).startswith("(More)()(Rules\n\nAsk)")


@pytest.mark.parametrize("syntax", ["mistral", "mistral_old"])
def test_mistrals_user_does_not_follow_a_result(syntax):
    prompt = prompt_of(PLAIN, Chat([*HISTORY, MORE], TOOLS), tool_format=syntax)
    assert prompt.endswith("(tool: result 0)(assistant: OK.)(user: More)")


def test_kimis_ids_name_the_function_and_count_the_chats_calls():
    source = "{% for m in messages %}({{ m.tool_call_id or '' }}"
    source += "{{ (m.tool_calls or []) | map(attribute='id') | join(' ') }}){% endfor %}"
    calls, first, second = exchange("{}", "{}")
    chat = Chat([*HISTORY, calls, second, first], TOOLS)
    prompt = prompt_of(source, chat, tool_format="kimi_k2").replace("functions.", "")
    assert prompt == "()(f:0)(f:0)(f:1 f:2)(f:2)(f:1)"


def test_llamas_calls_each_get_a_turn():
    source = "{% for m in messages %}({{ m.content }}{% for call in m.tool_calls %}"
    source += "{{ call.function.arguments.a }}{% endfor %}){% endfor %}"
    calls, first, _, third = exchange('{"a": 0}', '{"a": 1}', '{"a": 2}')
    prompt = prompt_of(source, Chat([ASK, calls, third, first, MORE], TOOLS), tool_format="llama3")
    assert prompt == "(Ask)(2)(result 2)(0)(result 0)(1)(More)"


@pytest.mark.parametrize("syntax", ["qwen3_coder", "glm", "minimax_m2", "gemma4", "olmo3"])
def test_a_conversation_goes_on_after_a_call_that_was_cut_off(syntax):
    history = [ASK, *exchange('{"city": "Osl', "nonsense", "null", "[1]")]
    assert "Osl" in prompt_of(TEMPLATES[syntax], Chat(history, TOOLS))


ANY_KEY = "{% for m in messages %}({{ m.role }}{{ m.KEY }}: {{ m.content }}){% endfor %}"
FUNCTION = '{"name": "f", "arguments": {"a": 1}}'
DEEPSEEK_CALL = "<|tool_calls_begin|><|tool_call_begin|>%s<|tool_call_end|><|tool_calls_end|>"


@pytest.mark.parametrize(
    ("syntax", "call", "result"),
    [
        ("granite", f": <|tool_call|>[{FUNCTION}]", "tool: result 0"),
        ("phi4_mini", f": <|tool_call|>[{FUNCTION}]<|/tool_call|>", "tool_response: result 0"),
        ("glm4_0414", 'f: {"a": 1}', "observation: result 0"),
        ("olmo3", ": <function_calls>f(a=1)</function_calls>", "environment: result 0"),
        ("deepseek_v31", ": " + DEEPSEEK_CALL % 'f<|tool_sep|>{"a": 1}', "tool: result 0"),
        (
            "deepseek_v3",
            ": " + DEEPSEEK_CALL % 'function<|tool_sep|>f\n```json\n{"a": 1}\n```',
            "tool: result 0",
        ),
    ],
)
def test_calls_that_a_template_drops_are_written_as_their_maker_does(syntax, call, result):
    source = "{{ tools | length }}" + ANY_KEY.replace("KEY", "metadata")
    call = deepseeks(call) if "deepseek" in syntax else call
    prompt = prompt_of(source, Chat(HISTORY, TOOLS), tool_format=syntax)
    assert prompt == f"1(user: Ask)(assistant{call})({result})"


@pytest.mark.parametrize(
    ("syntax", "key", "shown"),
    [
        ("phi4_mini", "tools", '[{"name": "f"}]'),
        ("olmo3", "functions", '[{"type": "function", "function": {"name": "f"}}]'),
    ],
)
def test_tools_go_where_a_template_takes_them_in_the_system_message(syntax, key, shown):
    chat = Chat([Message(role="system", content="Rules"), ASK], TOOLS)
    prompt = prompt_of(ANY_KEY.replace("KEY", key), chat, tool_format=syntax)
    assert prompt == f"(system{shown}: Rules)(user: Ask)"


@pytest.mark.parametrize("name", ["available_tools", "xml_tools"])
def test_a_template_may_have_its_own_name_for_the_tools(name):
    source = f"{{{{ {name}[0].function.name }}}}{PLAIN}"
    assert prompt_of(source, Chat([ASK], TOOLS)) == "f(user: Ask)"


def test_command_rs_template_for_tools_serves_only_where_a_call_is_required():
    sources = PLAIN, "{{ tools | length }} Action: tool_name directly-answer<|CHATBOT_TOKEN|>"
    assert prompt_of(sources, Chat([ASK], TOOLS, "required")).startswith("1 Action:")
    prompt = prompt_of(sources, Chat(HISTORY, TOOLS))
    assert prompt.startswith("(user: You can call these tools:")
    assert '(assistant: Action:\n```json\n[{"tool_name": "f", "parameters": {"a": 1}}]' in prompt


def test_harmonys_words_beside_a_call_go_with_its_reasoning():
    call, result = exchange("{}")
    call = call.model_copy(update={"reasoning_content": "Hm", "content": "Wait"})
    chat = Chat([ASK, call, result], TOOLS)
    prompt = prompt_of(ANY_KEY.replace("KEY", "thinking"), chat, tool_format="harmony")
    assert prompt == "(user: Ask)(assistantHm\n\nWait: )(tool: result 0)"


SIGNATURES = """{# <tool_call> tool_calls #}{% for tool in tools %}{% set f = tool.function %}
{{ f.name + ":" + f.description }}{% for name, part in f.parameters.properties.items() %}
{{ raise_exception("no such type") if "null" in part.type }} {{ name }}={{ part | tojson }}
{%- endfor %}{% endfor %}"""


@pytest.mark.parametrize(
    ("part", "shown"),
    [
        ({"type": ["string", "null"]}, '{"anyOf": [{"type": "string"}, {"type": "null"}]}'),
        ({"type": "null"}, '{"enum": [null]}'),
        ({"default": {"type": "null"}}, '{"default": {"type": "null"}}'),
    ],
)
def test_a_template_that_refuses_a_definition_gets_it_spelt_out(part, shown):
    tools = [Tool("f"), Tool("g", "Does", {"properties": {"type": part}})]
    assert prompt_of(SIGNATURES, Chat([ASK], tools)) == f"f:g:Does type={shown}"
