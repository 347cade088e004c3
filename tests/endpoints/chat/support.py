"""Replies as engine events, and small templates that write calls as each model family does."""

import re

from common.protocol.generation import Event, Finish, Token
from endpoints.chat import Chat, Reader, gather
from endpoints.chat.reader import Layout
from endpoints.chat.tools import make_offer
from endpoints.chat.tools.json_calls import tool_start_format
from endpoints.chat.tools.recognition import FORMATS

SYNTAXES = {**FORMATS, "tool_start": tool_start_format("<|calls|>")}
# The others write their arguments just as one of these does, so the costlier tests spare them.
MAIN_SYNTAXES = [
    *("hermes", "llama3", "mistral", "mistral_old", "tool_start"),
    *("qwen3_coder", "glm", "minimax_m2", "gemma4", "olmo3"),
]

_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_ACTION = '"tool_name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
_PAIRS = "{% for k, v in f.arguments.items() %}"
_BARE = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}\
{{ "{" }}{% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ "," if not loop.last }}\
{% endfor %}}{% elif v is sequence %}[{% for item in v %}{{ value(item) }}\
{{ "," if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def _between(before, call, between, after):
    return (
        f"{{{{ {before!r} if loop.first }}}}{call}{{{{ {after!r} if loop.last else {between!r} }}}}"
    )


def deepseeks(text):
    """DeepSeek's tags have a full-width bar, and another sign for the underscore."""
    return re.sub(r"<\|(\w+)\|>", lambda tag: f"<\uff5c{tag[1].replace('_', '▁')}\uff5c>", text)


# Around one call, `f` with its `id`; and around them all.
_CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'
    "</tool_call>{{ '' if loop.last else '\\n' }}",
    "llama3": '{# results have the role ipython #}{"name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}',
    "mistral": "{{ raise_exception('id') if id | length != 9 }}"
    "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ id }}[ARGS]{{ f.arguments | tojson }}",
    "mistral_old": "{{ raise_exception('id') if id | length != 9 }}"
    "{{ '[TOOL_CALLS] [' if loop.first }}{{ dict(f, id=id) | tojson }}"
    "{{ ']' if loop.last else ', ' }}",
    "qwen3_coder": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{{ '' if loop.last else '\\n' }}",
    "glm": "<tool_call>{{ f.name }}\n{% for k, v in f.arguments.items() %}<arg_key>{{ k }}"
    "</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n{% endfor %}"
    "</tool_call>",
    "minimax_m2": "{{ '<minimax:tool_call>\\n' if loop.first }}<invoke name=\"{{ f.name }}\">\n"
    '{% for k, v in f.arguments.items() %}<parameter name="{{ k }}">'
    "{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}</invoke>\n"
    "{{ '</minimax:tool_call>' if loop.last }}",
    "gemma4": "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
    "harmony": "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
    "{{ f.arguments | tojson }}",
    "muse_glimmer": "{% if not loop.first %}<|eom|><|start|>assistant to={{ f.name }}<|message|>"
    '{% endif %}<atem:function_calls>\n<atem:invoke name="{{ f.name }}">\n'
    + _PAIRS
    + f'<atem:parameter name="{{{{ k }}}}">{_BARE}</atem:parameter>\n'
    + "{% endfor %}</atem:invoke>\n</atem:function_calls>",
    "seed_oss": "<seed:tool_call>\n<function={{ f.name }}>\n"
    + f"{_PAIRS}<parameter={{{{ k }}}}>{_BARE}</parameter>\n"
    + "{% endfor %}</function>\n</seed:tool_call>{{ '' if loop.last else '\\n' }}",
    "olmo3": _between(
        "<function_calls>",
        "{# <functions> #}{{ f.name }}("
        + _PAIRS
        + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})",
        "\n",
        "</function_calls>",
    ),
    "glm4_0414": "{# <|observation|> metadata #}{{ f.name }}\n{{ f.arguments | tojson }}",
    "granite": "{# <|start_of_role|> #}" + _between("<|tool_call|>[", _OBJECT, ", ", "]"),
    "phi4_mini": "{# <|tool|><|/tool|> #}"
    + _between("<|tool_call|>[", _OBJECT, ", ", "]<|/tool_call|>"),
    "command_r": "{# <|CHATBOT_TOKEN|> #}"
    + _between("Action:\n```json\n[\n    ", "{\n        " + _ACTION, ",\n    ", "\n]```\n"),
    "command_a": _between(
        "<|START_ACTION|>[\n    ",
        '{"tool_call_id": "{{ loop.index0 }}", ' + _ACTION,
        ",\n    ",
        "\n]<|END_ACTION|>",
    ),
    "deepseek_v3": deepseeks(
        _between(
            "<|tool_calls_begin|>",
            "<|tool_call_begin|>function<|tool_sep|>{{ f.name }}\n"
            "```json\n{{ f.arguments | tojson }}\n```<|tool_call_end|>",
            "\n",
            "<|tool_calls_end|>",
        )
    ),
    "deepseek_v31": deepseeks(
        _between(
            "<|tool_calls_begin|>",
            "<|tool_call_begin|>{{ f.name }}<|tool_sep|>"
            "{{ f.arguments | tojson }}<|tool_call_end|>",
            "",
            "<|tool_calls_end|>",
        )
    ),
    "functionary": "{# ipython #}<function={{ f.name }}>{{ f.arguments | tojson }}</function>",
    "nemotron": _between("<TOOLCALL>[", _OBJECT, ", ", "]</TOOLCALL>"),
    "kimi_k2": _between(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "tool_start": "{{ tool_start ~ m.tool_calls_json if loop.first }}",
}
_TURNS = """{{ bos_token }}{% if tools %}<|im_start|>system

<tools>
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}</tools><|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}{% set f, id = call.function, call.id %}CALL\
{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TEMPLATES = {name: _TURNS.replace("CALL", call) for name, call in _CALLS.items()}
TEMPLATES["gemma4"] = _GEMMA_VALUE + TEMPLATES["gemma4"]
TEMPLATES["tool_start"] = '{% set tool_start = "<|calls|>" %}' + TEMPLATES["tool_start"]

_BLOCK = "{% if add_generation_prompt %}<think>\n{{ '\\n</think>\\n\\n' if off }}{% endif %}"
TEMPLATES["may_think"] = "{# <think> #}" + TEMPLATES["hermes"]
TEMPLATES["thinks"] = TEMPLATES["hermes"] + _BLOCK.replace("off", "enable_thinking is false")
TEMPLATES["channels"] = (
    "{# <|channel|>analysis<|message|> <|channel|>final #}" + TEMPLATES["harmony"]
)
TEMPLATES["unknown_syntax"] = TEMPLATES["hermes"].replace("tool_call>", "invocation>")


def offer_of(syntax, tools, answer=None, **fields):
    return make_offer(Chat([], tools, **fields), SYNTAXES[syntax], answer)


def events_of(texts, reason="eos"):
    """An event for each text, which is one token, and one for the ending."""
    tokens = [Token(place, text, text.encode()) for place, text in enumerate(texts)]
    return [*(Event(0, [token]) for token in tokens), Event(0, [], Finish(reason, 0, 0, 0, 0))]


def pieces_of(texts, reason="eos", **layout):
    reader = Reader(Layout(**layout))
    return [piece for event in events_of(texts, reason) for piece in reader.read(event)]


def read(texts, reason="eos", **layout):
    """The reasoning, content, calls and ending."""
    reasoning, content, calls, ending = gather(pieces_of(texts, reason, **layout))
    assert b"".join(token.data for token in content.tokens).decode() == content.text
    assert len({token.id for token in content.tokens}) == len(content.tokens)
    return reasoning, content.text, [(call.name, call.arguments) for call in calls], ending.reason


def cut(text, random):
    places = sorted(random.sample(range(len(text) + 1), random.randint(0, len(text) // 2)))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


def read_anyhow(text, random, reason="eos", **layout):
    """As `read`, which must not depend on where the text is cut."""
    whole = read([text], reason, **layout)
    for texts in (list(text), *(cut(text, random) for _ in range(3))):
        assert read(texts, reason, **layout) == whole, texts
    return whole
