"""Keeps compiled kernels on disk."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_SIZE = 16


def cached_code(name: str, inputs: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for inputs with this `repr`. A damaged or read-only cache costs time."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "tortie" / "kernels" / f"{name}-{_digest(repr(inputs).encode()).hex()}"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_SIZE] == _digest(stored[_DIGEST_SIZE:]):
            return stored[_DIGEST_SIZE:]

    code = make()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_digest(code) + code)
    return code


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_SIZE).digest()
