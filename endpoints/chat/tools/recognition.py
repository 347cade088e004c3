"""Detects a model's tool call format from its chat template."""

from common.templating.chat_settings import ToolFormatName
from common.templating.templates import ChatTemplate
from endpoints.chat.tools import json_calls, keyword_calls, xml_calls
from endpoints.chat.tools.format import ToolFormat

FORMATS: dict[ToolFormatName, ToolFormat] = {
    "hermes": json_calls.HERMES,
    "llama3": json_calls.LLAMA3,
    "mistral": json_calls.MISTRAL,
    "mistral_old": json_calls.MISTRAL_OLD,
    "qwen3_coder": xml_calls.QWEN3_CODER,
    "glm": xml_calls.GLM,
    "minimax_m2": xml_calls.MINIMAX_M2,
    "gemma4": keyword_calls.GEMMA4,
    "harmony": json_calls.HARMONY,
    "muse_glimmer": xml_calls.MUSE_GLIMMER,
    "seed_oss": xml_calls.SEED_OSS,
    "olmo3": keyword_calls.OLMO3,
    "glm4_0414": json_calls.GLM4_0414,
    "granite": json_calls.GRANITE,
    "phi4_mini": json_calls.PHI4_MINI,
    "command_r": json_calls.COMMAND_R,
    "command_a": json_calls.COMMAND_A,
    "deepseek_v3": json_calls.DEEPSEEK_V3,
    "deepseek_v31": json_calls.DEEPSEEK_V31,
    "functionary": json_calls.FUNCTIONARY,
    "nemotron": json_calls.NEMOTRON,
    "kimi_k2": json_calls.KIMI_K2,
}

_DEEPSEEK_CALLS = json_calls.DEEPSEEK_V3.tags["open"]
# The first format whose marks are all in the template. Several share the tag <tool_call>.
_MARKS: dict[ToolFormatName, tuple[str, ...]] = {
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "glm": ("<tool_call>", "<arg_key>"),
    "minimax_m2": ("<minimax:tool_call>",),
    "mistral": ("[TOOL_CALLS]", "[ARGS]"),
    "mistral_old": ("[TOOL_CALLS]",),
    "hermes": ("<tool_call>",),
    "gemma4": ("<|tool_call>",),
    "harmony": ("<|channel|>", "functions."),
    "muse_glimmer": ("<atem:function_calls>",),
    "seed_oss": ("<seed:tool_call>",),
    "olmo3": ("<function_calls>", "<functions>"),
    "glm4_0414": ("<|observation|>", "metadata"),
    "phi4_mini": ("<|tool|>", "<|/tool|>"),
    "granite": ("<|tool_call|>", "<|start_of_role|>"),
    "command_a": ("<|START_ACTION|>",),
    "command_r": ("Action:", "tool_name", "<|CHATBOT_TOKEN|>"),
    "deepseek_v3": (_DEEPSEEK_CALLS, "```json"),
    "deepseek_v31": (_DEEPSEEK_CALLS,),
    "functionary": ("<function=", "ipython"),
    "nemotron": ("<TOOLCALL>",),
    "kimi_k2": ("<|tool_calls_section_begin|>",),
    "llama3": ("ipython", "tool_calls", "parameters"),
}


def format_of(template: ChatTemplate, chosen: ToolFormatName | None = None) -> ToolFormat:
    """Returns the `chosen` format, else the one that the template shows, else Hermes, which most
    models can imitate."""
    if chosen:
        return FORMATS[chosen]
    syntax = FORMATS[marked_format(template) or "hermes"]
    if (tag := template.constants.get("tool_start")) and isinstance(syntax, json_calls.JsonFormat):
        return json_calls.tool_start_format(tag)
    return syntax


def marked_format(template: ChatTemplate) -> ToolFormatName | None:
    """Returns the name of the format whose marks the template holds, if any."""
    source = template.tool_source
    shown = (name for name, marks in _MARKS.items() if all(mark in source for mark in marks))
    return next(shown, None)


def name_of(syntax: ToolFormat) -> str:
    return next((name for name in FORMATS if FORMATS[name] is syntax), "tool_start")
