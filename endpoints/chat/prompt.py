"""Builds a chat's prompt, and works out whether the reply may begin with reasoning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from uuid import uuid4

from backends.manager.lease import ServedModel
from common.errors import RequestError
from common.grammar.constraints import ReasoningBlock
from endpoints.chat.chat import Chat
from endpoints.chat.framing import Envelope, envelope_of, reasoning_tags
from endpoints.chat.habits import gets_tools, switches_by_effort
from endpoints.chat.rendering import render_conversation, require_template
from endpoints.http.json_text import Json
from endpoints.schemas.messages import Message


class Prompt(NamedTuple):
    """A rendered prompt, and what it implies for the start of the reply."""

    text: str
    prefix: str  # the end of `text` that is already part of the reply
    stops: list[str | int]
    reasoning: ReasoningBlock | None  # the block that the reply may begin with
    follows_block: bool = False  # the template has just closed one, and left the gap to the model
    tags: tuple[str, str] | None = None  # of reasoning, if that is split from the answer
    envelope: Envelope | None = None


def write_prompt(served: ServedModel, chat: Chat) -> Prompt:
    """Renders a chat with the model's template, and appends any prefill. Raises RequestError."""
    settings, template = served.setup.chat, require_template(served)
    source = template.source + template.tool_source
    (start, end), is_shown = reasoning_tags(source, settings.reasoning_tags)
    budget = 0 if chat.thinking is False and not settings.force_thinking else chat.thinking_budget

    variables = _variables(served, chat, budget)
    if chat.continue_final_message:
        text, stops, prefix = _continued(served, chat.messages, variables, start)
    else:
        (text, stops), prefix = render_conversation(served, chat.messages, variables), ""
    prefix += chat.prefix
    opened, closed = text.rstrip().endswith(start), text.rstrip().endswith(end)
    if opened and prefix.lstrip().startswith(start):  # a client cannot know that the template does
        text, opened = text.rstrip().removesuffix(start), False

    is_on = settings.reasoning
    if is_on is None:
        # Under a grammar, a model that cannot think might stumble into a block and never leave.
        is_asked = chat.thinking is not None or chat.thinking_budget is not None
        is_on = is_shown or (is_asked and len(served.model.tokenizer.encode(start, False)) == 1)
    envelope = None if settings.reasoning is False else envelope_of(source, text)
    if envelope and envelope.is_skipped_by(prefix) and not opened:
        text, envelope = text + envelope.header, replace(envelope, opened=True)
    is_past = closed or (envelope is not None and envelope.opened)
    has_block = is_on and (not is_past or prefix.lstrip().startswith(start))
    block = ReasoningBlock(start, end, opened, budget) if has_block else None
    follows_block = is_on and not prefix and text.endswith(end)
    tags = (start.lstrip(), end) if is_on else None
    return Prompt(text + prefix, prefix, stops, block, follows_block, tags, envelope)


def _variables(served: ServedModel, chat: Chat, budget: int | None) -> Json:
    variables = {**chat.template_vars, "add_generation_prompt": chat.add_generation_prompt}
    if budget is not None:  # Seed-OSS paces itself by it
        variables.setdefault("thinking_budget", budget)
    if served.setup.chat.force_thinking:
        variables["enable_thinking"] = True
    elif chat.thinking is not None:
        variables["enable_thinking"] = chat.thinking
    if "enable_thinking" in variables and switches_by_effort(require_template(served)):
        variables["reasoning_effort"] = "high" if variables["enable_thinking"] else "none"
    if gets_tools(require_template(served), chat):
        variables["tools"] = [tool.definition for tool in chat.tools]
    return variables


def _continued(
    served: ServedModel, messages: Sequence[Message], variables: Json, start_tag: str
) -> tuple[str, list[str | int], str]:
    """Renders a chat whose last message is to be continued. Returns the text up to that message's
    words, the template's stops, and those words."""
    *earlier, last = messages
    if last.role != "assistant" or last.tool_calls:
        raise RequestError(
            "Only a last message of the assistant's, without tool calls, can be continued.",
            "messages",
        )
    words = last.content
    if last.reasoning_content and not words:
        words = f"{start_tag}\n{last.reasoning_content}"
    if not words or words.lstrip().startswith(start_tag.lstrip()):
        # In a finished turn, templates drop the reasoning or put an empty block before it.
        variables = variables | {"add_generation_prompt": True}
        return *render_conversation(served, earlier, variables), words
    # Templates trim the words and close the turn, so a mark stands in to show where they begin.
    mark = uuid4().hex
    marked = [*earlier, last.model_copy(update={"content": mark})]
    text, stops = render_conversation(served, marked, variables | {"add_generation_prompt": False})
    if mark not in text:
        message = "The chat template leaves out the last message, so it cannot be continued."
        raise RequestError(message, "messages")
    return text.partition(mark)[0], stops, words
