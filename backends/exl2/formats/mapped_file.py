"""A safetensors file, mapped read-only.

The library maps files copy-on-write, and the system must then promise memory for every byte.
Windows refuses once all shards exceed the RAM and page file, and Linux once any one of them does.
"""

import math
import mmap
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from torch import Tensor

from common.errors import LoadError

_LENGTH_BYTES = 8  # the file begins with its header's length
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}

# Torch has no read-only tensors, and says so.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


@dataclass(frozen=True, slots=True)
class _Entry:
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]  # from the header's end


_OBJECT = TypeAdapter(dict[str, object])
_ENTRIES = TypeAdapter(dict[str, _Entry])


class MappedFile(Mapping[str, Tensor]):
    """The file's tensors by name. They are views of it: writing to one ends the process."""

    def __init__(self, path: Path) -> None:
        """Reads only the header. Raises LoadError."""
        self._path = path
        try:
            self._bytes = _map(path)
            length = int.from_bytes(self._bytes[:_LENGTH_BYTES], "little")
            self._start = _LENGTH_BYTES + length
            if length > _MOST_HEADER_BYTES or self._start > len(self._bytes):
                raise ValueError("it has no header")
            header = self._bytes[_LENGTH_BYTES : self._start]
            self._entries = _read_header(header, len(self._bytes) - self._start)
        except ValueError as error:
            raise LoadError(
                f"{path} is incomplete or damaged ({error}): download it again."
            ) from None
        except OSError as error:
            raise LoadError(f"Cannot read {path}: {error.strerror}.") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        dtype = torch_type(entry.dtype, name, self._path)
        if not (count := math.prod(entry.shape)):
            return torch.empty(entry.shape, dtype=dtype)
        offset = self._start + entry.data_offsets[0]
        values = torch.frombuffer(self._bytes, dtype=dtype, count=count, offset=offset)
        return values if len(entry.shape) == 1 else values.view(entry.shape)


def torch_type(stored: str, name: str, path: Path) -> torch.dtype:
    """The type that a file's header gives the tensor `name`. Raises LoadError."""
    if stored not in _DTYPES:
        raise LoadError(f"{path} stores {name} as {stored}, which Tortie lacks.")
    return _DTYPES[stored]


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if sys.platform == "win32":
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # Not ACCESS_READ, which is a shared mapping here: some FUSE file systems refuse those.
        return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)


def _read_header(header: bytes, data_bytes: int) -> dict[str, _Entry]:
    """Raises ValueError unless the tensors that it lists fill the `data_bytes` after it."""
    try:
        listed = _OBJECT.validate_json(header)
        listed.pop("__metadata__", None)
        entries = _ENTRIES.validate_python(listed)
    except ValidationError:
        raise ValueError("its header is not a list of tensors") from None
    reached = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        (start, end), dtype = entry.data_offsets, _DTYPES.get(entry.dtype)
        size = math.prod(entry.shape) * dtype.itemsize if dtype else max(end - start, 0)
        if (start, end) != (reached, reached + size):
            raise ValueError(f"its header misplaces {name}")
        reached = end
    if reached != data_bytes:
        raise ValueError(f"it has {data_bytes} bytes of tensors, and its header lists {reached}")
    return entries
