"""The operator's settings for a model's reasoning and tool calls."""

from typing import Literal, NamedTuple, get_args

from loguru import logger

ToolFormatName = Literal[
    "hermes", "llama3", "mistral", "mistral_old", "qwen3_coder", "glm", "minimax_m2",
    "gemma4", "harmony", "muse_glimmer", "seed_oss", "olmo3", "glm4_0414", "granite", "phi4_mini",
    "command_r", "command_a", "deepseek_v3", "deepseek_v31", "functionary", "nemotron", "kimi_k2",
]  # fmt: skip

_OTHER_NAMES: dict[ToolFormatName, str] = {
    "hermes": "qwen qwen2_5 qwen3",
    "qwen3_coder": "qwen3_5 step3_5 step3_7",
    "glm": "glm4_5 glm4_6 glm4_7",
    "minimax_m2": "minimax_m2_1 minimax_m2_5",
    "harmony": "gpt_oss",
    "command_a": "command_r7b",
    "deepseek_v3": "deepseek_r1",
}
_FORMAT_CALLED: dict[str, ToolFormatName] = {
    alias: name
    for name in get_args(ToolFormatName)
    for alias in (name, *_OTHER_NAMES.get(name, "").split())
}


class ChatSettings(NamedTuple):
    """How a model's reasoning and tool calls are prompted and parsed. None leaves a setting to the
    chat template that is in use at the time."""

    reasoning: bool | None = None
    reasoning_tags: tuple[str, str] | None = None
    reasoning_header: str = ""  # dropped from the start of the reasoning
    force_thinking: bool = False
    tool_format: ToolFormatName | None = None


def tool_format_called(name: str | None) -> ToolFormatName | None:
    """Returns the tool format of that name or alias. An unknown name is logged, and gives None."""
    known = _FORMAT_CALLED.get((name or "").lower())
    if name and not known:
        logger.warning(
            "model.tool_format: {} is unknown, so the chat template decides. The formats are {}.",
            name,
            ", ".join(get_args(ToolFormatName)),
        )
    return known
