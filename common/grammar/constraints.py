"""Constraints on a reply: a grammar for guided decoding, and a reasoning block before it.

The builders compile what they are given, which can take seconds: call them in a thread. Each raises
RequestError, naming `field` and the cause, for what cannot be enforced.
"""

import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from loguru import logger

from common.errors import RequestError
from common.grammar.alphabet import Alphabet, bytes_alphabet
from common.grammar.checks import cached_by_schema, run_check, time_limit
from common.grammar.gbnf import lark_from_gbnf
from common.grammar.lark import TAG_RULES, json_directive
from common.grammar.lark import literal as literal
from common.grammar.schemas import gemma
from common.grammar.schemas.references import Keywords
from common.grammar.schemas.relaxation import Relaxed, relax
from common.grammar.schemas.translation import Translation
from common.limits import LONGEST_GRAMMAR

Schema = Mapping[str, Any] | bool

# What may follow a reasoning block's end, whole or in part, and belongs to neither side.
REASONING_GAP = "\n\n"
# The compiler follows a chain of rules by recursion, with up to 5 kB of stack for each link, and an
# overflow would end the process. No chain has more links than the Lark has lone colons and
# brackets.
_MOST_LINKS, _STACK_BYTES = 20_000, 200 << 20
_STACK_SIZE_LOCK = threading.Lock()
_IS_LARK = re.compile(r"(?m)^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:))")
_LIMITS = LLParserLimits(verbose_errors=False)
# Forcing would have one spelling of each literal, and call the tokenizer at every step.
_OPTIONS = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True, slots=True)
class ReasoningBlock:
    """The reasoning at the start of a reply. Its tags stay in the text, for a dialect to split.

    Unless the prompt has `opened` it, there is a block only if the reply begins with `start`, after
    any white space, which `start` may itself begin with. It lasts until the first `end`. Tags are
    found in the text, so any tokens may spell them. Inside the block no grammar holds, no trigger
    counts, and no stop string but one that holds `end` or is a special token. A grammar begins
    after `end` and as much of REASONING_GAP as follows it. Under one that is not lazy, the reply
    cannot stop inside the block.
    """

    start: str
    end: str
    opened: bool = False  # by the prompt, before `GenerationRequest.reply_prefix`
    budget: int | None = None  # after so many reasoning tokens, `end` is forced; 0 is at once


@dataclass(frozen=True, slots=True)
class Grammar:
    """A checked Lark grammar that constrains a reply. The builders below make it.

    It holds until the reply ends, which it does by itself, with the reason `eos` and no
    `stop_token`, as soon as nothing more can follow.

    A special token is sampled under a grammar only where a tag names it, so never inside a JSON
    string. `Token.text` gives it as its own text, such as `[TOOL_CALLS]`, just as if the model had
    spelt it out: parse the text, not the ids. A tag's text can still stand inside a JSON string.
    """

    lark: str
    field: str  # of the request, for errors
    tags: tuple[tuple[str, str], ...] = ()  # see `lark_grammar` for these five
    until: tuple[tuple[str, str], ...] = ()
    triggers: tuple[str, ...] = ()
    first_triggers: tuple[str, ...] = ()
    subgrammars: tuple[tuple[str, str], ...] = ()

    @property
    def lazy(self) -> bool:
        """Whether the grammar applies only once the reply holds a trigger."""
        return bool(self.triggers or self.first_triggers)

    @property
    def as_subgrammar(self) -> str:
        """A body for another grammar's `subgrammars`, which must have this one's `tags` too."""
        return f"%lark {{\n{self.lark}{TAG_RULES * bool(self.tags)}\n}}"

    def matcher(self, alphabet: Alphabet, prefix: bytes = b"") -> LLMatcher:
        """Compiles the grammar to a matcher that has read `prefix`. Raises RequestError."""
        # A chain that enters a subgrammar cannot leave it for another.
        deepest = max((_links(body) for _, body in self.subgrammars), default=0)
        if _links(self.lark) + deepest > _MOST_LINKS:
            raise _refusal(self.field, f"it has more than {_MOST_LINKS} rules, keys and groups.")
        matcher = _compile(self._source(alphabet.control_ids), alphabet)
        taken = matcher.try_consume_tokens(alphabet.spell(prefix))
        if matcher.is_error():
            raise _refusal(self.field, matcher.get_error())
        if taken < len(prefix):
            misfit = prefix[taken : taken + 20].decode(errors="replace")
            raise RequestError(
                f"The given start of the reply does not fit {self.field}, from {misfit!r} on.",
                self.field,
            )
        return matcher

    def check_prefix(self, prefix: bytes) -> None:
        """Raises RequestError unless a match can begin with `prefix`. It has a time limit."""
        run_check(self.field, _try_prefix, self, prefix)

    def _source(self, control_ids: Mapping[bytes, int]) -> str:
        def or_token(text: str, before: str = "") -> str:
            token = control_ids.get(text.encode())
            return "" if token is None else f" | {before}<[{token}]>"

        anything = "/(?s:.*)/ "
        rules = [f"{name}: {literal(text)}{or_token(text)}" for name, text in self.tags]
        for name, text in self.until:
            rules.append(f"{name}: {name}__spelt{or_token(text, anything)}")
            rules.append(f"{name}__spelt[lazy]: {anything}{literal(text)}")
        tags = "\n".join(["", *rules])
        rules += [f"{name}: {body.replace(TAG_RULES, tags)}" for name, body in self.subgrammars]
        return "\n".join([self.lark, *rules, _OPTIONS])


def lark_grammar(
    lark: str,
    field: str,
    *,
    schemas: Mapping[str, Schema] | None = None,
    tags: Mapping[str, str] | None = None,
    until: Mapping[str, str] | None = None,
    triggers: Sequence[str] = (),
    first_triggers: Sequence[str] = (),
    lenient: bool = False,
    subgrammars: Mapping[str, str] | None = None,
) -> Grammar:
    """Builds a grammar from llguidance's Lark, which must have the rule `start`.

    Four mappings define more rules, by their lower-case names:

    - `schemas`: a JSON value. Each schema is the root of its own `$ref`s. White space is bounded
      inside the value; put what may stand around it in `lark`. With `lenient`, keywords that
      cannot be enforced are ignored rather than refused.
    - `tags`: this text, spelt in any way or as the special token that has it. Use one for each
      marker that some tokenizer may have as a special token: a plain literal allows only ordinary
      and added tokens.
    - `until`: any text up to and including the first such tag.
    - `subgrammars`: a body that uses no other rule, such as a `loose_rule`. If it has the line
      TAG_RULES, it may use those of `tags` and `until`.

    Triggers make it lazy. The reply is then free, and may end, until its text outside reasoning
    holds one of `triggers`, or begins (after any white space) with one of `first_triggers`. From
    the trigger's first byte the grammar holds, so `start` must begin with the trigger.
    """
    rules = [
        f"{name}: {_json_rule(schema, field, lenient)}" for name, schema in (schemas or {}).items()
    ]
    grammar = Grammar(
        "\n".join([lark, *rules]),
        field,
        tuple((tags or {}).items()),
        tuple((until or {}).items()),
        tuple(triggers),
        tuple(first_triggers),
        tuple((subgrammars or {}).items()),
    )
    if len(grammar.lark) + sum(len(body) for _, body in grammar.subgrammars) > LONGEST_GRAMMAR:
        raise _refusal(field, f"it has more than {LONGEST_GRAMMAR} characters.")
    run_check(field, _try_out, grammar)
    return grammar


def json_grammar(schema: Schema | None, field: str, strict: bool = True) -> Grammar:
    """Builds a grammar for one JSON value that fits the schema. None allows any object.

    Unless it is `strict`, it is the `loose_rule` of the schema's `enforceable_part`.
    """
    schema = {"type": "object"} if schema is None else schema
    if strict or schema is False:
        return lark_grammar("start: value", field, schemas={"value": schema})
    with time_limit(field):
        rule = loose_rule(enforceable_part(_as_keywords(schema), field), field)
        return lark_grammar(f"start: {rule}", field)


@cached_by_schema
def enforceable_part(schema: Keywords, field: str) -> Keywords:
    """Returns the schema without the keywords that cannot be enforced, and names them in the log.
    It may still fail as a whole, if it is too large or contradicts itself."""
    kept, passed_over = run_check(field, _relax, schema)
    if passed_over:
        names = ", ".join(sorted(passed_over))
        logger.warning("A schema in {} is not strict, so these are passed over: {}.", field, names)
    return kept


@cached_by_schema
def loose_rule(schema: Keywords, field: str) -> str:
    """Returns the body of a Lark rule for a JSON value that fits the schema, in which optional keys
    may come in any order, and strings may use every escape."""
    return run_check(field, _translate, Translation, schema) or _json_rule(schema, field, True)


@cached_by_schema
def gemma_rule(schema: Keywords, field: str) -> str:
    """As `loose_rule`, in Gemma 4's notation. The grammar must have the tags that it names."""
    rule = run_check(field, _translate, gemma.GemmaTranslation, schema)
    return rule or _json_rule(schema, field, lenient=True)


def regex_grammar(pattern: str, field: str) -> Grammar:
    """Builds a grammar under which the whole reply matches the pattern."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # the library would drop it
        raise _refusal(field, "it ends in a lone backslash.")
    return lark_grammar(f"start: /{regex_to_lark(pattern, use_ascii='d')}/", field)


def text_grammar(text: str, field: str) -> Grammar:
    """Builds a grammar from a user's GBNF or Lark."""
    text = text.removeprefix("\ufeff")
    with time_limit(field):
        try:
            lark = text if _IS_LARK.search(text) else run_check(field, lark_from_gbnf, text)
        except ValueError as error:
            raise _refusal(field, str(error)) from None
        return lark_grammar(lark, field)


def cause_of(error: str) -> str:
    """llguidance's message in one line, without its view of the Lark, which may be our own."""
    if "unknown special token" in error or "Token range" in error:
        return "tokens cannot be named in a grammar. Write their text as a string."
    cause, *_ = re.split(r"(?m)^ *\d+ \| |<non-verbose/>|<backtrace>", error)
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    cause = " ".join(re.sub(r"(?m)^ *\^+$", "", cause).split())
    return cause if len(cause) < 400 else f"{cause[:200]} ... {cause[-200:]}"


def _links(lark: str) -> int:
    return sum(map(lark.replace("::", "").count, ":(["))


def _compile(source: str, alphabet: Alphabet) -> LLMatcher:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:  # the setting is the process's, and is read as a thread starts
            usual = threading.stack_size(_STACK_BYTES)
            try:  # the lock also keeps two threads from both building the alphabet's tokenizer
                compiling = thread.submit(
                    LLMatcher, alphabet.tokenizer, source, log_level=0, limits=_LIMITS
                )
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _try_out(grammar: Grammar) -> None:
    """Compiles a grammar and tries its first byte, since some compile but match nothing or cannot
    be rolled back."""
    alphabet = bytes_alphabet()
    matcher = grammar.matcher(alphabet)
    matcher.compute_bitmask()  # meets a grammar that is too complex, without holding the GIL
    every_byte = alphabet.spell(bytes(range(256)))
    if any(matcher.try_consume_tokens([token]) for token in every_byte):
        matcher.rollback(1)
    if matcher.is_error():
        error = matcher.get_error()
        raise _refusal(grammar.field, "no text matches it." if "NoExtension" in error else error)


def _compiles(rule: str) -> bool:
    """Whether a rule's body compiles. It has no time limit, so it belongs in a check."""
    try:
        tags, until = tuple(gemma.TAGS.items()), tuple(gemma.UNTIL.items())
        grammar = Grammar("start: body", "", tags, until, subgrammars=(("body", rule),))
        grammar.matcher(bytes_alphabet())
    except RequestError:
        return False
    return True


def _relax(schema: Keywords) -> Relaxed:
    def is_enforceable(part: Keywords) -> bool:
        try:
            return _compiles(json_directive(part))
        except ValueError:
            return False

    return relax(schema, is_enforceable)


def _translate(notation: type[Translation], schema: Keywords) -> str | None:
    """The schema's own rules, unless they fail. llguidance's compiler then has the last word."""
    with suppress(ValueError):
        if _compiles(json_directive(schema, lenient=True)):  # the translation relies on that
            rule = f"%lark {{\n{notation(schema).lark()}\n}}"
            return rule if len(rule) < LONGEST_GRAMMAR and _compiles(rule) else None
    return None


def _try_prefix(grammar: Grammar, prefix: bytes) -> None:
    grammar.matcher(bytes_alphabet(), prefix)


def _refusal(field: str, error: str) -> RequestError:
    return RequestError(f"{field} cannot be enforced: {cause_of(error)}", field)


def _json_rule(schema: Schema, field: str, lenient: bool) -> str:
    try:
        return json_directive(_as_keywords(schema), lenient)
    except ValueError as error:
        raise _refusal(field, str(error)) from None


def _as_keywords(schema: Schema) -> Keywords:
    return {"allOf": [schema]} if isinstance(schema, bool) else dict(schema)
