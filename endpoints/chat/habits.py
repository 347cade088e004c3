"""Finds out what messages a chat template can take, by trying it on small conversations.

Templates refuse some messages and drop others in silence, in too many ways to read from the source.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from common.errors import RequestError
from common.templating.templates import ChatTemplate
from endpoints.chat.chat import Chat, Tool
from endpoints.http.json_text import Json

_TOOL = Tool("f", "A tool.", {"type": "object", "properties": {}, "required": []}).definition
_ARGUMENT = "an argument"
_FUNCTION = {"name": "f", "arguments": {"key": _ARGUMENT}}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": _FUNCTION}
# For each role, the shortest conversation that has it. Each needs only the roles before it.
_WITH_ROLE = {
    "user": "user",
    "system": "system user",
    "assistant": "user assistant user",
    "tool": "user call tool",
}
_WITH_LATER_SYSTEM = ("user system", "user system user", "user assistant system user")
_NO_CALL = "directly-answer"


class Habits(NamedTuple):
    """What a template shows to the model. By default it takes every message as it comes."""

    roles_in_parts: frozenset[str] = frozenset()  # whose content it reads only as a list of parts
    takes_system: bool = True
    takes_developer: bool = True
    takes_several_systems: bool = True  # at the start
    takes_later_system: bool = True
    takes_repeated_roles: bool = True  # such as two user messages in a row
    takes_assistant_first: bool = True
    writes_calls: bool = True


@lru_cache(maxsize=16)
def switches_by_effort(template: ChatTemplate) -> bool:
    """Whether the template's `reasoning_effort` can be only none or high, as Mistral Small 4's."""
    efforts, in_parts = ("none", "medium", "high"), {*habits_of(template, False).roles_in_parts}
    trials = (_rendered(template, False, ["user"], in_parts, reasoning_effort=it) for it in efforts)
    return "reasoning_effort" in template.source and [*map(bool, trials)] == [True, False, True]


@lru_cache(maxsize=16)
def habits_of(template: ChatTemplate, has_tools: bool) -> Habits:
    """Returns the habits of a template, or of its variant for conversations with tools."""
    in_parts: set[str] = set()

    def shows(roles: str, also_in_parts: Collection[str] = ()) -> bool:
        return _shows(template, has_tools, roles.split(), {*in_parts, *also_in_parts})

    for role, roles in _WITH_ROLE.items():
        if not shows(roles):
            if shows(roles, [role]):
                in_parts.add(role)
            elif role == "user":  # it needs something else, so no trial would tell us anything
                return Habits()
    writes_calls = _ARGUMENT in _rendered(template, has_tools, ["user", "call", "tool"], in_parts)
    if not shows("user assistant user"):
        return Habits(frozenset(in_parts), writes_calls=writes_calls)
    takes_system = shows("system user")
    head = "system " * takes_system
    return Habits(
        frozenset(in_parts),
        takes_system,
        takes_developer=shows("developer user"),
        takes_several_systems=shows("system system user"),
        takes_later_system=all(shows(head + roles) for roles in _WITH_LATER_SYSTEM),
        takes_repeated_roles=shows("user user assistant assistant user"),
        takes_assistant_first=shows(f"{head}assistant user"),
        writes_calls=writes_calls,
    )


def gets_tools(template: ChatTemplate, chat: Chat) -> bool:
    """Whether the template is given the chat's tools.

    Command R's variant for tools demands a call at every turn, if only of `directly-answer`, so the
    model could never answer. It serves only where a call is required.
    """
    demands_call = _NO_CALL in template.tool_source and _NO_CALL not in template.source
    return chat.shows_tools and (chat.tool_choice == "required" or not demands_call)


def as_parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _shows(template: ChatTemplate, has_tools: bool, roles: list[str], in_parts: set[str]) -> bool:
    """Whether the template renders messages of these roles with all their text."""
    prompt = _rendered(template, has_tools, roles, in_parts)
    return all(f"text {place}." in prompt for place, role in enumerate(roles) if role != "call")


def _rendered(
    template: ChatTemplate, has_tools: bool, roles: list[str], in_parts: set[str], **settings: str
) -> str:
    """The prompt for messages of these roles, or nothing if the template refuses them. The role
    `call` is the assistant's call of a tool."""
    turns = []
    for place, role in enumerate(roles):
        turn: Json = {"role": role, "content": f"text {place}."}
        if role == "call":
            turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        elif role == "tool":
            turn["tool_call_id"] = _CALL["id"]
        if turn["role"] in in_parts:
            turn["content"] = as_parts(turn["content"])
        turns.append(turn)
    variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": True, **settings}
    tools = [_TOOL] if has_tools else None
    try:
        return template.render(variables | {"messages": turns, "tools": tools}).text
    except RequestError:
        return ""
