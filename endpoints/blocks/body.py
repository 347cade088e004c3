"""The parts of a request that both dialects have."""

from functools import lru_cache
from typing import Annotated

from loguru import logger
from pydantic import AliasChoices, BeforeValidator, Field

from endpoints.errors import Json
from endpoints.sampling import SamplerFields

BREAK = "\n\n"  # between blocks of text that become one

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def _join_blocks(content: object) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = []
    for block in content:
        match block:
            case {"type": kind, "text": str(text)} if kind in _TEXT_TYPES:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind not in _TEXT_TYPES:
                raise ValueError(f"This server reads only text, not a block of type {kind}")
            case _:
                raise ValueError("Each block should be an object with a type and a text")
    return BREAK.join(filter(None, texts))


Prose = Annotated[str, BeforeValidator(_join_blocks, json_schema_input_type=str | list[Json])]


class BlockBody(SamplerFields):
    model: str | None = None
    """The loaded model answers, unless this names an adapter, or a model to load inline."""
    stream: bool = False
    template_vars: Json = Field(
        {}, validation_alias=AliasChoices("template_vars", "chat_template_kwargs")
    )
    """More variables for the chat template."""


@lru_cache(32)
def warn_of_left_out(tool_type: str) -> None:
    """Agents offer their maker's built-in tools to every server, and get by without them."""
    logger.warning("Tools of type {!r} are not shown to the model: only functions are.", tool_type)
