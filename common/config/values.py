"""Pydantic types that parse settings as people write them. Every source hands over text."""

import re
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, PositiveInt, Tag

T = TypeVar("T")


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


def _minus_one_as_unset(value: object) -> object:
    return None if value in (-1, "-1") else value


def _off_as_unset(value: object) -> object:
    return None if str(value).lower() in ("false", "no", "none", "off") else value


def pair_as_mode(value: object) -> object:
    """Converts TabbyAPI's `4,4` (bits for keys and for values) to the smallest cache mode that has
    as many bits for both."""
    if isinstance(value, str) and (pair := re.fullmatch(r"([2-8]) *, *([2-8])", value)):
        return next(f"Q{bits}" for bits in "468" if bits >= max(pair.groups()))
    return value


def _as_path(value: object) -> object:
    if not isinstance(value, str):
        return value
    # YAML reads "D:\new" as D:, a line break and ew.
    if any(character < " " or character in "\x85\u2028\u2029" for character in value):
        raise ValueError("Use single quotes: between double ones, a backslash starts an escape")
    return value.replace("\\", "/")


def _as_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda:(0|[1-9][0-9]*)", name):
        raise ValueError("It must be cpu, or a GPU such as cuda:0")
    return name


def _expand_home(path: Path) -> Path:
    return path.expanduser() if path.parts[:1] == ("~",) else path


Many = Annotated[list[T], BeforeValidator(_as_list)]
Lower = Annotated[T, BeforeValidator(_lower)]
Upper = Annotated[T, BeforeValidator(_upper)]
Name = Annotated[str, BeforeValidator(_as_path)]
Folder = Annotated[Path, BeforeValidator(_as_path), AfterValidator(_expand_home)]
OrOff = Annotated[T | None, BeforeValidator(_off_as_unset)]
FolderOrOff = Annotated[Folder | None, BeforeValidator(_off_as_unset)]
Folders = Annotated[  # told apart first, so that an error speaks only of the form that was meant
    Annotated[Folder, Tag("one")] | Annotated[list[Folder], Field(min_length=1), Tag("many")],
    Discriminator(lambda value: "many" if isinstance(value, list | tuple) else "one"),
]
DeviceName = Annotated[Lower[str], AfterValidator(_as_device)]
Size = Annotated[float, Field(ge=0)]
Length = Annotated[PositiveInt | None, BeforeValidator(_minus_one_as_unset)]
