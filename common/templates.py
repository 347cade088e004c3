"""Chat templates: finding a model's own, and rendering it as Transformers would."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Assign, Const, Name, Node, Scope, Template
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from loguru import logger

from common.errors import LoadError, RequestError
from common.model_files import read_json, read_text

# The user's, in the working directory, and then ours.
_TEMPLATE_FOLDERS = (Path("templates"), Path(__file__).parent.parent / "templates")


class Rendered(NamedTuple):
    text: str
    stops: list[str | int]  # the template's own `stop_strings`, which may hold token ids


class ChatTemplate:
    def __init__(self, name: str, source: str, tool_source: str | None = None) -> None:
        """`tool_source` replaces `source` for a conversation that has tools."""
        self.name = name
        self.source = source
        self.tool_source = tool_source or source
        try:
            self._plain = _SANDBOX.from_string(source)
            self._with_tools = _SANDBOX.from_string(tool_source) if tool_source else self._plain
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"Chat template {name}, line {error.lineno}: {error.message}") from None

    @cached_property
    def constants(self) -> dict[str, str]:
        """The texts that it sets at its top level, such as TabbyAPI's `tool_start`."""
        return {
            node.target.name: node.node.value
            for node in self._tool_tree.body
            if isinstance(node, Assign)
            and isinstance(node.target, Name)
            and isinstance(node.node, Const)
            and isinstance(node.node.value, str)
        }

    @cached_property
    def takes_tools(self) -> bool:
        return any(name.name in ("tools", "tools_json") for name in self._tool_tree.find_all(Name))

    @cached_property
    def _tool_tree(self) -> Template:
        return _SANDBOX.parse(self.tool_source)

    def render(self, variables: Mapping[str, Any]) -> Rendered:
        template = self._with_tools if variables.get("tools") else self._plain
        try:
            # A module is the rendered text together with the template's top-level variables.
            module = template.make_module({"tools": None, "documents": None, **variables})
            text = str(module)
            text.encode()  # Jinja's escapes can spell half a surrogate pair
        except Exception as error:  # a template is foreign code, and may raise anything
            message = f"The chat template refused the conversation: {error}"
            raise RequestError(message, param="messages") from error
        stops = getattr(module, "stop_strings", [])
        stops = stops if isinstance(stops, list | tuple) else [stops]
        return Rendered(text, [stop for stop in stops if isinstance(stop, str | int)])


_Candidate = Callable[[], ChatTemplate | None]


def find_template(folder: Path, name: str | None = None) -> ChatTemplate | None:
    """The first template that loads: the one called `name`, else the model's own, else one whose
    name is part of the folder's. A miss or a broken file is logged, and never fails a load."""
    for load in _candidates(folder, name):
        try:
            if template := load():
                return template
        except LoadError as error:
            logger.warning("{} Trying the next chat template.", error)
    return None


def named_template(folder: Path, name: str) -> ChatTemplate:
    """That very template, for the model in `folder`. A miss or a broken file is a LoadError."""
    for load in _named_candidates(folder, name):
        if template := load():
            return template
    raise LoadError(
        f"No chat template is called {name!r} in {_TEMPLATE_FOLDERS[0].absolute()} or the model's "
        f"tokenizer_config.json. The template files are: {', '.join(list_templates())}."
    )


def list_templates() -> list[str]:
    return sorted({path.stem for path in _template_files()})


def _named_candidates(folder: Path, name: str) -> Iterator[_Candidate]:
    # Names are compared and never joined to a path, so none can lead out of the folders.
    # Case is ignored, as it is for a config that was written on Windows.
    file_name = name.casefold().removesuffix(".jinja")
    files = (path for path in _template_files() if path.stem.casefold() == file_name)
    yield from (partial(_from_file, path) for path in files)
    yield partial(_from_json, folder / "tokenizer_config.json", name)


def _candidates(folder: Path, name: str | None) -> Iterator[_Candidate]:
    tokenizer_config = folder / "tokenizer_config.json"
    if name:
        yield from _named_candidates(folder, name)
        logger.warning(
            "No usable chat template is called {!r} in {} or {}.",
            name,
            _TEMPLATE_FOLDERS[0].absolute(),
            tokenizer_config,
        )
    yield partial(_from_file, folder / "tabby_template.jinja")
    tool_file = folder / "additional_chat_templates" / "tool_use.jinja"
    yield partial(_from_file, folder / "chat_template.jinja", tool_file)
    yield partial(_from_json, folder / "chat_template.json")
    yield partial(_from_json, tokenizer_config)
    files = (path for path in _template_files() if path.stem.casefold() in folder.name.casefold())
    yield from (partial(_from_file, path) for path in files)


def _template_files() -> list[Path]:
    return [path for place in _TEMPLATE_FOLDERS for path in _jinja_files(place)]


def _jinja_files(folder: Path) -> list[Path]:
    """Longer names first, since they say more about a model."""
    return sorted(folder.glob("*.jinja"), key=lambda path: (-len(path.stem), path.stem))


def _from_file(path: Path, tool_file: Path | None = None) -> ChatTemplate | None:
    if not path.is_file():
        return None
    tool_source = read_text(tool_file) if tool_file and tool_file.is_file() else None
    return ChatTemplate(path.stem, read_text(path), tool_source)


def _from_json(path: Path, name: str | None = None) -> ChatTemplate | None:
    """`chat_template` is one template, or a list of named ones."""
    listed = read_json(path).get("chat_template")
    if not listed:
        return None
    if isinstance(listed, str):
        return None if name else ChatTemplate(f"from_{path.stem}", listed)
    sources: dict[str, str] = {}
    for entry in listed if isinstance(listed, list) else [listed]:
        match entry:
            case {"name": str(entry_name), "template": str(source)}:
                sources[entry_name] = source
            case _:
                raise LoadError(f"{path}: each chat_template entry needs a name and a template.")
    if name:
        return ChatTemplate(name, sources[name]) if name in sources else None
    name = "default" if "default" in sources else next(iter(sources))
    return ChatTemplate(name, sources[name], sources.get("tool_use"))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it on the instance)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        if attribute.startswith("_"):  # Jinja would print nothing and carry on
            raise SecurityError(f"access to attribute {attribute!r} is unsafe")
        return super().unsafe_undefined(obj, attribute)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = _Sandbox()
