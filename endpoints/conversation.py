"""Chat messages, and the prompt that a model's template makes of them."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from common.errors import RequestError
from common.limits import MOST_MESSAGES
from common.templates import ChatTemplate, Rendered
from endpoints.bodies import at_most
from endpoints.errors import Json
from endpoints.json_text import parse_embedded
from endpoints.sampling_values import foreign_ids
from endpoints.state import ServedModel


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def joined_text(
    content: object, text_types: Collection[str], between: str, noun: str, form: str
) -> object:
    """Null becomes empty, so that no template prints "None" or trips over a missing key.

    Errors call an item of the list `noun`, and say that it should be `form`.
    """
    if not isinstance(content, list):
        return "" if content is None else content
    texts = []
    for item in content:
        match item:
            case {"type": kind, "text": str(text)} if kind in text_types:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind not in text_types:
                raise ValueError(f"This server reads only text, not a {noun} of type {kind}")
            case _:
                raise ValueError(f"Each {noun} should be {form}")
    return between.join(filter(None, texts))


def _join_parts(content: object) -> object:
    return joined_text(content, ("text",), "", "part", '{"type": "text", "text": "..."}')


_Content = Annotated[
    str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart] | None)
]


class FunctionCall(BaseModel):
    name: str
    arguments: Any = Field({})

    @field_validator("arguments")
    @classmethod
    def _parse(cls, arguments: object) -> object:
        """Templates want a mapping. Broken JSON stays text: it is what the model once wrote."""
        try:
            return parse_embedded(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            return arguments


class ToolCall(BaseModel):
    id: str | None = None
    type: str = "function"
    function: FunctionCall


class Message(BaseModel):
    role: str
    content: _Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], at_most()] | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[Message], at_most(MOST_MESSAGES)]


def require_template(served: ServedModel) -> ChatTemplate:
    if served.template is None:
        raise RequestError(
            f"{served.model.name} has no chat template. Set model.prompt_template to chatml, "
            "llama3, mistral, gemma, alpaca or a file of yours in templates/, or put "
            "chat_template.jinja in the model's folder. /v1/completions works without one.",
            param="messages",
            code="no_chat_template",
        )
    return served.template


def render_conversation(
    served: ServedModel, messages: Sequence[Message], variables: Mapping[str, Any]
) -> Rendered:
    """The messages and the model's special tokens take precedence over `variables`."""
    template = require_template(served)
    turns = [_turn(message, template.source) for message in messages]
    if "tools_json" in template.source:
        variables = {"tools_json": _indented(variables.get("tools") or []), **variables}
    text, stops = template.render(
        {**variables, **served.model.tokenizer.special_tokens, "messages": turns}
    )
    # A template that was written for another model may stop at ids that this one never samples.
    foreign = foreign_ids(stops, served.model.info.vocab_size)
    return Rendered(text, [stop for stop in stops if stop not in foreign])


def _turn(message: Message, template_source: str) -> Json:
    turn = message.model_dump(exclude_none=True)
    if not message.tool_calls:  # templates take the key's mere presence for a call
        turn.pop("tool_calls", None)
    elif "tool_calls_json" in template_source:
        turn["tool_calls_json"] = _indented(turn["tool_calls"])
    # OpenAI's newer name for the system role, which few templates know.
    if message.role == "developer" and "developer" not in template_source:
        turn["role"] = "system"
    return turn


def _indented(value: object) -> str:
    """TabbyAPI's older templates take tools and calls as text."""
    return json.dumps(value, ensure_ascii=False, indent=2)
