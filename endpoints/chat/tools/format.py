"""The interface of a tool call format: its grammar rules, and its parser."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from common.grammar.constraints import loose_rule
from common.grammar.lark import MOST_UNORDERED, Member, any_order, separated
from endpoints.chat.scanner import Parser, Scanner
from endpoints.chat.tools.wording import Wording
from endpoints.chat.tools.xml_values import XmlParameters, parameters_of
from endpoints.http.json_text import Json

SHORT_ID = "[a-zA-Z0-9]{9}"


@dataclass(frozen=True)
class Function:
    """A tool that may be called."""

    name: str
    schema: Json  # of an object, and fit to compile
    strict: bool

    @cached_property
    def parameters(self) -> XmlParameters:
        """The parameters, for the formats that write them one by one. Raises RequestError."""
        return parameters_of(self.name, self.schema, self.strict)


class Calls(Protocol):
    """Receives the tool calls that a parser finds."""

    def start_call(self, name: str) -> None: ...
    def add_arguments(self, text: str) -> None: ...
    def end_call(self) -> None: ...


@dataclass(slots=True)
class Rules:
    """Collects the Lark rules and JSON schemas of a grammar that is being built."""

    lines: list[str] = field(default_factory=list)
    schemas: dict[str, Json] = field(default_factory=dict)
    loose: dict[str, str] = field(default_factory=dict)  # each subgrammar, and its name

    def json(self, schema: Json, strict: bool = True) -> str:
        """Adds a rule for a JSON value of that schema, and returns its name."""
        if not strict:
            return self.subgrammar(loose_rule(schema, "tools"))
        name = f"json_{len(self.schemas)}"
        self.schemas[name] = schema
        return name

    def subgrammar(self, body: str) -> str:
        """Adds a rule that uses no others, once, and returns its name."""
        return self.loose.setdefault(body, f"loose_{len(self.loose)}")

    def separated(
        self, members: Sequence[Member], others: str | None, separator: str, in_order: bool
    ) -> str:
        """Adds rules for the members with a separator between them, and returns their Lark."""
        name = f"arguments_{len(self.lines)}"
        if in_order or len(members) > MOST_UNORDERED:
            self.lines += separated(name, members, others, separator)
            return name
        expression, lines = any_order(name, members, others, separator)
        self.lines += lines
        return expression

    def any_order(self, members: Sequence[Member], others: str | None) -> str:
        """Adds the rules of `lark.any_order`, and returns the Lark that uses them."""
        expression, lines = any_order(f"arguments_{len(self.lines)}", members, others)
        self.lines += lines
        return expression

    def terminal(self, expression: str) -> str:
        """Adds a terminal for a Lark expression, and returns its name."""
        name = f"TEXT_{len(self.lines)}"
        self.lines.append(f"{name}: {expression}")
        return name


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """A model family's syntax for tool calls.

    A reply's calls are `before`, a call, `between`, another call and so on, and `after`. Those
    three are Lark, in which `gap` is optional white space. The grammar vouches for the syntax, so a
    parser only looks for the marks around what it wants.
    """

    before: str = ""
    between: str | None = ""  # None if a reply has one call at most
    after: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)  # as `lark_grammar` takes these four
    until: Mapping[str, str] = field(default_factory=dict)
    triggers: Sequence[str] = ()  # here and in the next, NAME stands for each tool's
    first_triggers: Sequence[str] = ()
    stops: Sequence[str] = ()  # end the turn after its calls, though a folder may not say so
    # What the template needs of a history:
    short_ids: bool = False  # only ids like SHORT_ID
    names_in_ids: bool = False  # ids like functions.f:0, which are all that it shows of a name
    calls_stand_alone: bool = False  # words beside a call must go with the reasoning
    reasoning_key: str | None = None  # where it reads the reasoning, if not as reasoning_content
    wording: Wording | None = None  # for one that does not write calls

    @abstractmethod
    def call_rule(self, function: Function, rules: Rules) -> str:
        """Lark for one call of the function. Raises RequestError."""

    @abstractmethod
    def parse(
        self, scanner: Scanner, functions: Mapping[str, Function], calls: Calls
    ) -> Parser[None]:
        """Reads the next call. Raises EOFError."""

    def triggers_for(self, names: Sequence[str]) -> Sequence[str]:
        """The texts that end the content and begin the calls, if these tools are offered."""
        return _with_names(self.triggers, names)

    def first_triggers_for(self, names: Sequence[str]) -> Sequence[str]:
        """The same, at the content's start alone. Such a trigger may leave out `before`."""
        return _with_names(self.first_triggers, names)

    def openings(self, names: Sequence[str]) -> Sequence[str]:
        """The texts with which a reply of tool calls can begin, and a JSON answer cannot."""
        return self.triggers_for(names)

    def new_id(self) -> str:
        """Returns a random tool call id, of the form that the template takes."""
        digits = secrets.token_hex(12)
        return digits[:9] if self.short_ids else f"call_{digits}"


def read_name(scanner: Scanner, names: Iterable[str], ends: str) -> Parser[str]:
    """Reads to the end of the next name that a character of `ends` follows. Raises EOFError."""
    marks = [name + end for name in names for end in ends]
    if not (mark := (yield from scanner.copy(marks, len))):
        raise EOFError
    return scanner.take(len(mark) - 1)


def _with_names(texts: Sequence[str], names: Sequence[str]) -> list[str]:
    named = [text.replace("NAME", name) for text in texts if "NAME" in text for name in names]
    return [*(text for text in texts if "NAME" not in text), *named]
