"""The formats that write a call's arguments as a JSON object."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from common.grammar.lark import literal
from endpoints.chat.scanner import Parser, Scanner
from endpoints.chat.tools.format import SHORT_ID, Calls, Function, Rules, ToolFormat, read_name
from endpoints.chat.tools.wording import Wording


@dataclass(frozen=True, kw_only=True)
class JsonFormat(ToolFormat):
    """A format in which the function's name is followed by a JSON object of arguments."""

    call: str  # Lark, around ARGUMENTS, and NAME or QUOTED_NAME
    before_name: Sequence[str] = ('"name"', '"')  # marks, one after the other
    after_name: str = '"'  # any of these characters
    bare_opening: str | None = None  # how a reply begins, around NAME, that leaves out `before`

    def first_triggers_for(self, names: Sequence[str]) -> Sequence[str]:
        bare = self.bare_opening
        tagless = [bare.replace("NAME", name) for name in names if bare]
        return [*super().first_triggers_for(names), *tagless]

    def call_rule(self, function: Function, rules: Rules) -> str:
        call = self.call.replace("ARGUMENTS", rules.json(function.schema, function.strict))
        before, quoted, after = re.split("(QUOTED_)?NAME", call)
        return before + literal(f'"{function.name}"' if quoted else function.name) + after

    def parse(
        self, scanner: Scanner, functions: Mapping[str, Function], calls: Calls
    ) -> Parser[None]:
        for mark in self.before_name:
            yield from scanner.past(mark)
        calls.start_call((yield from read_name(scanner, functions, self.after_name)))
        yield from scanner.before("{")
        yield from scanner.copy_json(calls.add_arguments)
        calls.end_call()


@dataclass(frozen=True, kw_only=True)
class _BareFormat(JsonFormat):
    """A format whose calls need no tag, so only the tool's name tells one from a JSON answer."""

    def openings(self, names: Sequence[str]) -> Sequence[str]:
        calls = [f'{head}"{name}"{_BARE_MIDDLE}' for head in _BARE_HEADS for name in names]
        return [*self.tags.values(), *calls]


@dataclass(frozen=True, kw_only=True)
class _NameFirstFormat(JsonFormat):
    """A format whose calls may begin with the tool's name, as no JSON answer does."""

    def openings(self, names: Sequence[str]) -> Sequence[str]:
        return [*self.triggers_for(names), *self.first_triggers_for(names)]


def _key(name: str) -> str:
    return rf'"\"{name}\"" ":" gap'


def _exactly(text: str) -> str:
    """Lark for exactly this JSON text, split into the lexemes of a JSON grammar. A longer lexeme
    would shut out a JSON answer beside it."""
    return " ".join(map(literal, re.findall(r'"\w+"|.', text)))


def _listed(before: str, members: str, after: str = "", **fields: Any) -> JsonFormat:
    """A format whose calls are a JSON list of objects with these members."""
    return JsonFormat(
        before=f'{before} gap "[" gap',
        call=f'"{{" gap {members} gap "}}"',
        between=_NEXT,
        after=f'gap "]" {after}',
        **fields,
    )


_NEXT = '"," gap'
_FUNCTION = f"{_key('name')} QUOTED_NAME {_NEXT} {_key('arguments')} ARGUMENTS"
_ACTION = f"{_key('tool_name')} QUOTED_NAME {_NEXT} {_key('parameters')} ARGUMENTS"
_WRITTEN_FUNCTION = '{"name": $quoted_name, "arguments": $arguments}'
_BARE_HEADS = ('{"name": ', '{"type": "function", "name": ')
_BARE_MIDDLE = ', "parameters": '

# <tool_call>{"name": "f", "arguments": {}}</tool_call>
HERMES = JsonFormat(
    before="open gap",
    call=f'"{{" gap {_FUNCTION} gap "}}"',
    between="gap (close gap)? open gap",
    after="gap (close gap)?",
    tags={"open": "<tool_call>", "close": "</tool_call>"},
    triggers=["<tool_call>"],
    bare_opening='{"name": "NAME", "arguments":',
    wording=Wording(
        f"<tool_call>\n{_WRITTEN_FUNCTION}\n</tool_call>",
        between="\n",
        result="<tool_response>\n$result\n</tool_response>",
        result_role="user",
    ),
)

# {"name": "f", "parameters": {}}
LLAMA3 = _BareFormat(
    before="python_tag?",
    call=f"({' | '.join(map(_exactly, _BARE_HEADS))}) QUOTED_NAME {_exactly(_BARE_MIDDLE)} "
    'ARGUMENTS "}"',
    between=None,
    tags={"python_tag": "<|python_tag|>"},
    first_triggers=["<|python_tag|>", *(f'{head}"' for head in _BARE_HEADS)],
)

# [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}, where only some models write the id
MISTRAL = JsonFormat(
    call=f"open NAME (call_id /{SHORT_ID}/)? args ARGUMENTS",
    before_name=["[TOOL_CALLS]"],
    after_name="[",
    tags={"open": "[TOOL_CALLS]", "call_id": "[CALL_ID]", "args": "[ARGS]"},
    triggers=["[TOOL_CALLS]"],
    short_ids=True,
)

# [TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a1b2c3d4e"}]
MISTRAL_OLD = _listed(
    "open",
    f'{_FUNCTION} ({_NEXT} {_key("id")} /"{SHORT_ID}"/)?',
    tags={"open": "[TOOL_CALLS]"},
    triggers=["[TOOL_CALLS]"],
    short_ids=True,
)

# <|tool_call|>[{"name": "f", "arguments": {}}]
GRANITE = _listed(
    "open",
    _FUNCTION,
    tags={"open": "<|tool_call|>"},
    triggers=["<|tool_call|>"],
    wording=Wording(_WRITTEN_FUNCTION, before="<|tool_call|>[", between=", ", after="]"),
)

# <|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>
PHI4_MINI = _listed(
    "open",
    _FUNCTION,
    "(gap close)?",
    tags={"open": "<|tool_call|>", "close": "<|/tool_call|>"},
    triggers=["<|tool_call|>"],
    wording=Wording(
        _WRITTEN_FUNCTION,
        before="<|tool_call|>[",
        between=", ",
        after="]<|/tool_call|>",
        result_role="tool_response",
        tools_key="tools",
        has_bare_tools=True,
    ),
)

# <TOOLCALL>[{"name": "f", "arguments": {}}]</TOOLCALL>
NEMOTRON = _listed(
    "open",
    _FUNCTION,
    "(gap close)?",
    tags={"open": "<TOOLCALL>", "close": "</TOOLCALL>"},
    triggers=["<TOOLCALL>"],
)

# Action: ```json [{"tool_name": "f", "parameters": {}}] ```
COMMAND_R = _listed(
    '"Action:" gap "```json"',
    _ACTION,
    '(gap "```" gap)?',
    before_name=['"tool_name"', '"'],
    triggers=["Action:\n```json", "Action: ```json"],
    wording=Wording(
        '{"tool_name": $quoted_name, "parameters": $arguments}',
        before="Action:\n```json\n[",
        between=", ",
        after="]\n```",
        result="<results>\n$result\n</results>",
        result_role="user",
    ),
)

# <|START_ACTION|>[{"tool_call_id": "0", "tool_name": "f", "parameters": {}}]<|END_ACTION|>
COMMAND_A = _listed(
    "open",
    f'({_key("tool_call_id")} /"[0-9]{{1,6}}"/ {_NEXT})? {_ACTION}',
    "(gap close)?",
    before_name=['"tool_name"', '"'],
    tags={"open": "<|START_ACTION|>", "close": "<|END_ACTION|>"},
    triggers=["<|START_ACTION|>"],
    reasoning_key="tool_plan",
)

# <function=f>{}</function>
FUNCTIONARY = JsonFormat(
    call='"<function=" NAME ">" ARGUMENTS "</function>"',
    before_name=["<function="],
    after_name=">",
    triggers=["<function=NAME>"],
)

# f, and {} on the next line. After words, a call begins a turn of its own.
GLM4_0414 = _NameFirstFormat(
    before="turn?",
    call=r'NAME " "? "\n" ARGUMENTS',
    between=None,
    before_name=[],
    after_name=" \n",
    tags={"turn": "<|assistant|>"},
    triggers=["<|assistant|>NAME\n", "<|assistant|>NAME \n"],
    first_triggers=["NAME\n{", "NAME \n{"],
    stops=["<|observation|>"],
    wording=Wording("$arguments", name_key="metadata", result_role="observation"),
)


def _deepseek(words: str) -> str:
    """One of DeepSeek's tags, which have a full-width bar and SentencePiece's sign for a space."""
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


_DEEPSEEK_TAGS = {
    "open": _deepseek("tool calls begin"),
    "call_open": _deepseek("tool call begin"),
    "separator": _deepseek("tool sep"),
    "call_close": _deepseek("tool call end"),
    "close": _deepseek("tool calls end"),
}
# The distillations' vocabularies lack these tokens, and they misspell the first.
_DEEPSEEK_OPENINGS = [_DEEPSEEK_TAGS["open"].replace("▁", space) for space in "▁_ "]

# <|tool calls begin|><|tool call begin|>f<|tool sep|>{}<|tool call end|><|tool calls end|>
DEEPSEEK_V31 = JsonFormat(
    before=f"(open | {' | '.join(map(literal, _DEEPSEEK_OPENINGS[1:]))}) gap",
    call="call_open NAME separator ARGUMENTS call_close",
    between="gap",
    after="gap close?",
    before_name=[_DEEPSEEK_TAGS["call_open"]],
    after_name="<",
    tags=_DEEPSEEK_TAGS,
    triggers=_DEEPSEEK_OPENINGS,
    wording=Wording(
        "{call_open}$name{separator}$arguments{call_close}".format_map(_DEEPSEEK_TAGS),
        before=_DEEPSEEK_TAGS["open"],
        after=_DEEPSEEK_TAGS["close"],
    ),
)

# The same around function<|tool sep|>f, and ```json {} ``` on the next lines
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    call=r'call_open "function" separator NAME "\n```json\n" ARGUMENTS gap "```" call_close',
    before_name=[_DEEPSEEK_TAGS["separator"]],
    after_name="\n",
    wording=Wording(
        "{call_open}function{separator}$name\n```json\n$arguments\n```{call_close}".format_map(
            _DEEPSEEK_TAGS
        ),
        before=_DEEPSEEK_TAGS["open"],
        between="\n",
        after=_DEEPSEEK_TAGS["close"],
    ),
)

# <|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}...
KIMI_K2 = JsonFormat(
    before="open gap",
    call='call_open gap "functions." NAME /:[0-9]{1,6}/ gap separator gap ARGUMENTS gap call_close',
    between="gap",
    after="gap close?",
    before_name=["<|tool_call_begin|>", "functions."],
    after_name=":",
    tags={
        "open": "<|tool_calls_section_begin|>",
        "call_open": "<|tool_call_begin|>",
        "separator": "<|tool_call_argument_begin|>",
        "call_close": "<|tool_call_end|>",
        "close": "<|tool_calls_section_end|>",
    },
    triggers=["<|tool_calls_section_begin|>"],
    names_in_ids=True,
)

_CHANNEL = '(channel ("commentary" | "analysis"))?'
_CONTENT_TYPE = '((" " | " "? constrain " "?) "json")?'
# <|channel|>commentary to=functions.f <|constrain|>json<|message|>{}, or the channel after the name
HARMONY = JsonFormat(
    before='(speaker "assistant")?',
    call=f'{_CHANNEL} " "? "to=functions." NAME {_CHANNEL} {_CONTENT_TYPE} message ARGUMENTS',
    between=None,
    before_name=["to=functions."],
    after_name=" <",
    tags={
        "speaker": "<|start|>",
        "channel": "<|channel|>",
        "constrain": "<|constrain|>",
        "message": "<|message|>",
    },
    # Any recipient counts, since the model also calls built-in tools that nobody has offered.
    triggers=["<|channel|>commentary to=", "<|channel|>analysis to=", "<|start|>assistant to="],
    first_triggers=["to="],
    calls_stand_alone=True,
    reasoning_key="thinking",
)


def tool_start_format(tag: str) -> JsonFormat:
    """Returns TabbyAPI's format: the template's own tag, then a list of calls in OpenAI's form."""
    call_id = _key("id") + ' /"[a-zA-Z0-9_-]{5,40}"/'  # too long to be the mark "name"
    kind = _key("type") + r' "\"function\""'
    function = f'{_key("function")} "{{" gap {_FUNCTION} gap "}}"'
    members = f"({call_id} {_NEXT})? ({kind} {_NEXT})? {function} ({_NEXT} {kind})?"
    return _listed("open", members, tags={"open": tag}, triggers=[tag])
