"""Rewrites a chat's messages so that its template shows the tools, earlier calls and results."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, pairwise

from common.templating.templates import ChatTemplate
from endpoints.chat.chat import Chat
from endpoints.chat.fitting import fit_messages
from endpoints.chat.habits import gets_tools, habits_of
from endpoints.chat.tools.format import SHORT_ID, ToolFormat
from endpoints.chat.tools.json_calls import JsonFormat
from endpoints.chat.tools.plain_turns import as_plain_turns, with_keys, with_tools
from endpoints.http.json_text import parse_embedded
from endpoints.schemas.messages import FunctionCall, Message

# How Mistral's older templates show the system message only if the user's turn is the last.
_SYSTEM_BESIDE_LAST = "loop.last and system_message"


def prepare_messages(chat: Chat, template: ChatTemplate, syntax: ToolFormat) -> list[Message]:
    """Returns the chat's messages, adapted to the template. What it would refuse is rearranged, and
    what it would leave out is written into the messages, in the format's wording."""
    has_tools = gets_tools(template, chat)
    habits = habits_of(template, has_tools)
    # First, since it may turn a system message into a user's, which the steps below must see.
    messages = fit_messages(chat.messages, habits)
    if _SYSTEM_BESIDE_LAST in template.tool_source:
        messages = _with_system_kept(messages)
    if syntax.short_ids:
        messages = [_with_short_ids(message) for message in _with_results_answered(messages)]
    if syntax.names_in_ids:
        messages = list(_with_names_in_ids(messages))
    if syntax.between is None:
        messages = list(_with_single_calls(messages))
    if not isinstance(syntax, JsonFormat):
        messages = [_with_whole_arguments(message) for message in messages]
    if syntax.calls_stand_alone:
        messages = [_with_words_as_reasoning(message) for message in messages]
    if key := syntax.reasoning_key:
        messages = [_with_reasoning_under(key, message) for message in messages]
    if wording := syntax.wording:
        has_calls = chat.tools or any(message.tool_calls for message in messages)
        # DeepSeek's lack the tools, and garble the calls that they do write.
        is_meant = template.takes_tools or "<tool_call>" in template.source
        if has_calls and not (habits.writes_calls and is_meant):
            messages = as_plain_turns(messages, wording)
        if chat.shows_tools and not (has_tools and template.takes_tools):
            messages = with_tools(messages, chat.tools, wording, template.source)
    return messages


def _with_system_kept(messages: list[Message]) -> list[Message]:
    """Moves the system message into the last user message, where Mistral's older templates put it
    only while that message ends the chat."""
    asked = [place for place, message in enumerate(messages) if message.role == "user"]
    if not asked or messages[0].role not in ("system", "developer"):
        return messages
    system, place = messages[0], asked[-1]
    joined = Message(role="user", content=f"{system.content}\n\n{messages[place].content}")
    return [*messages[1:place], joined, *messages[place + 1 :]]


def _with_results_answered(messages: Sequence[Message]) -> Iterator[Message]:
    """Puts an assistant turn between a result and a user turn, as Mistral's templates demand."""
    for earlier, message in pairwise([Message(role=""), *messages]):
        if earlier.role == "tool" and message.role == "user":
            yield Message(role="assistant", content="OK.")
        yield message


def _with_single_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Splits parallel tool calls, perhaps another model's, into a turn each before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            yield from waiting
            waiting = []
        if len(calls := message.tool_calls or ()) > 1:
            waiting = [Message(role=message.role, tool_calls=[call]) for call in calls]
            waiting[0] = message.model_copy(update={"tool_calls": calls[:1]})
            continue
        if waiting:
            ids = [call.id for turn in waiting for call in turn.tool_calls or ()]
            yield waiting.pop(ids.index(message.tool_call_id) if message.tool_call_id in ids else 0)
        yield message
    yield from waiting


def _with_whole_arguments(message: Message) -> Message:
    """Makes every call's arguments a mapping. Templates that write them one by one fail on the text
    of a call that was cut off."""
    calls = [
        call.model_copy(update={"function": _salvaged(call.function)})
        for call in message.tool_calls or ()
    ]
    return message.model_copy(update={"tool_calls": calls})


def _salvaged(function: FunctionCall) -> FunctionCall:
    arguments = function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parse_embedded(arguments, may_be_cut=True)
    whole = arguments if isinstance(arguments, dict) else {}
    return FunctionCall(name=function.name, arguments=whole)


def _with_short_ids(message: Message) -> Message:
    """Rewrites tool call ids to fit SHORT_ID. A conversation may have begun with another model, or
    the client may make its own ids."""
    calls = [call.model_copy(update={"id": _short(call.id)}) for call in message.tool_calls or ()]
    return message.model_copy(
        update={"tool_calls": calls, "tool_call_id": _short(message.tool_call_id)}
    )


def _short(call_id: str | None) -> str | None:
    if call_id is None or re.fullmatch(SHORT_ID, call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _with_names_in_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call the id that Kimi K2 writes for it: its name, and its number in the chat."""
    numbers, renamed = count(), dict[str | None, str]()
    for message in messages:
        calls = []
        for call in message.tool_calls or ():
            renamed[call.id] = f"functions.{call.function.name}:{next(numbers)}"
            calls.append(call.model_copy(update={"id": renamed[call.id]}))
        answered = renamed.get(message.tool_call_id) if message.role == "tool" else None
        yield message.model_copy(update={"tool_calls": calls, "tool_call_id": answered})


def _with_words_as_reasoning(message: Message) -> Message:
    if not (message.tool_calls and message.content):
        return message
    reasoning = "\n\n".join(filter(None, [message.reasoning_content, message.content]))
    return message.model_copy(update={"content": "", "reasoning_content": reasoning})


def _with_reasoning_under(key: str, message: Message) -> Message:
    reasoning = message.reasoning_content
    return with_keys(message, {key: reasoning}) if reasoning else message
