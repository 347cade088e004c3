"""Reads the small text files of a model's folder, and explains what a folder lacks."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from common.errors import LoadError

_CURE = "Repair the file, or download the model again."
_SHARD = re.compile(r"([^.].*-)(\d+)-of-(\d{1,6})\.safetensors")


def read_text(path: Path) -> str:
    """The file as UTF-8, without a byte-order mark and with LF line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object that the file holds, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise LoadError(
            f"Cannot read {path}, line {error.lineno}: broken JSON ({error.msg}). {_CURE}"
        ) from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object. {_CURE}")
    return content


def read_config(folder: Path, required: bool = True) -> dict[str, Any]:
    """The folder's config.json, which is empty if it is absent and not `required`."""
    path = folder / "config.json"
    if required and not path.exists():
        raise LoadError(why_no_config(folder))
    return read_json(path)


def bad_key(place: Path, error: ValidationError) -> LoadError:
    """The error that names the first key at fault in a config that was read from `place`."""
    fault = error.errors()[0]
    return LoadError(f"{place} has a bad {fault['loc'][0]}: {fault['msg']}.")


def stated_context(folder: Path) -> int | None:
    """The context that config.json says the model was trained for, if it says so."""
    tokens = text_config(read_config(folder, required=False)).get("max_position_embeddings")
    return tokens if isinstance(tokens, int) else None


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the text model: all of it, unless it wraps one."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def missing_shards(folder: Path) -> list[str]:
    """Returns the names of the missing safetensors shards. They are inferred from the names of the
    others, since an index may be stale or absent."""
    names = {path.name for path in folder.iterdir()}
    sets = {(s[1], len(s[2]), s[3]) for s in map(_SHARD.fullmatch, names) if s}
    wanted = {
        f"{stem}{number:0{digits}}-of-{count}.safetensors"
        for stem, digits, count in sets
        for number in range(1, int(count) + 1)
    }
    return sorted(wanted - names)


def why_no_config(folder: Path) -> str:
    """Returns the error message for a folder that has no config.json."""
    if any(folder.glob("*.gguf")):  # it holds its own settings
        return why_no_weights(folder)
    return f"{folder} has no config.json, so it is not a model folder."


def why_no_weights(folder: Path) -> str:
    """Returns the error message for a folder that has no safetensors."""
    suffixes = {path.suffix for path in folder.iterdir()}
    if ".gguf" in suffixes:
        return f"{folder} holds GGUF, which is llama.cpp's format: download the model as EXL2."
    if suffixes & {".bin", ".pt", ".pth"}:
        return (
            f"{folder} holds pickled weights, which can run code as they load, so Tortie does not "
            "read them: download the model as safetensors."
        )
    return (
        f"{folder} has no .safetensors file. EXL2 repositories usually keep each bit rate on a "
        "branch of its own, with nothing on main: download one of those."
    )
