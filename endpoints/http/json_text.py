"""Parses a client's JSON, having first made sure that this will not take long."""

import json
from typing import Any

import numpy as np
from pydantic_core import from_json

from common.errors import RequestError
from common.limits import DEEPEST, MOST_OBJECTS, MOST_VALUES

Json = dict[str, Any]

QUICK_BYTES = 64 * 1024  # less is read sooner than a thread is found for it
_MOST_DIGITS = 400  # beyond any float, and the time to convert grows with the square
_LONG_NUMBER, _AS_ZEROS = b"0" * (_MOST_DIGITS + 1), bytes.maketrans(b"123456789", b"0" * 9)
_TOO_DEEP = f"is nested more than {DEEPEST} levels deep"
_NESTING = (list, dict)
_AT_ONCE = 2**18  # bytes that are parsed while the GIL is held, which takes a few milliseconds
_PIECE = 2**20  # bytes that are looked at while the GIL is held


def parse_body(data: bytes) -> Any:
    """Parses a request's JSON body. Raises RequestError if it is invalid, too large or too deep."""
    try:
        encoding = json.detect_encoding(data)
        text = data.decode(encoding, "surrogatepass")
        data = data if encoding == "utf-8" else text.encode(errors="surrogatepass")
        check_size(data)
        is_harmless = len(data) <= _AT_ONCE and _LONG_NUMBER not in data.translate(_AS_ZEROS)
        body = json.loads(text, parse_int=None if is_harmless else _integer)
    except json.JSONDecodeError as error:
        reason = f"{error.msg} (at character {error.pos})"
        raise RequestError(f"The body is not valid JSON: {reason}.") from None
    except UnicodeError:
        raise RequestError("There was an error parsing the body: it is not UTF-8.") from None
    except RecursionError:
        raise RequestError(f"There was an error parsing the body: it {_TOO_DEEP}.") from None
    except ValueError as error:
        raise RequestError(f"The body cannot be read. {error}.") from None
    may_be_deep = not is_harmless or data.count(b"[") + data.count(b"{") > DEEPEST
    for field, value in body.items() if may_be_deep and isinstance(body, dict) else ():
        if _is_too_deep(value):
            name = field[:100].encode(errors="backslashreplace").decode()
            raise RequestError(f"{name}: Input {_TOO_DEEP}.", name)
    return body


def parse_embedded(text: str, may_be_cut: bool = False) -> Any:
    """Parses JSON that a body holds as a string. Raises ValueError."""
    check_size(text.encode())
    return from_json(text, allow_partial="trailing-strings" if may_be_cut else False)


def check_size(data: bytes) -> None:
    """Raises ValueError if this JSON, in UTF-8, has too many values. It is not parsed."""
    if len(data) <= MOST_OBJECTS:
        return
    commas = brackets = quotes = 0
    escape = b""
    for start in range(0, len(data), _PIECE):
        piece = (escape + data[start : start + _PIECE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        codes = np.frombuffer(piece, np.uint8)
        is_quote = codes == ord('"')
        outside = codes[np.logical_xor.accumulate(is_quote) == bool(quotes % 2)].tobytes()
        quotes += int(np.count_nonzero(is_quote))
        commas += outside.count(b",")
        brackets += outside.count(b"[") + outside.count(b"{")
    if brackets + quotes // 2 > MOST_OBJECTS:
        raise ValueError(f"JSON should have at most {MOST_OBJECTS} strings, lists and objects")
    if commas + brackets > MOST_VALUES:
        raise ValueError(f"JSON should have at most {MOST_VALUES} values")


def _integer(digits: str) -> int:
    """Parses an integer. It is Python, so that other threads can run during a long list of ids."""
    if len(digits.removeprefix("-")) > _MOST_DIGITS:
        raise ValueError(f"A number should have at most {_MOST_DIGITS} digits")
    return int(digits)


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(DEEPEST + 1):
        groups = (group.values() if type(group) is dict else group for group in level)
        level = [item for group in groups for item in group if type(item) in _NESTING]
        if not level:
            return False
    return True
