"""The tier on disk: a file for each segment, in a folder that models and servers may share.

A file is a header, then a key and a checksum for each page, then the pages. It is written once and
never synced, since whatever a crash tears fails its checksum. The time of its last change says when
it was last used.
"""

import os
import secrets
import shutil
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from errno import ENOSPC
from pathlib import Path

import xxhash
from loguru import logger

from backends.engine.tiers.tier import Keys, PageBytes, Scratch, Segment, Tier

_MAGIC, _VERSION = b"TortieKV", 1
_HEADER = struct.Struct("<8sIIQ")  # the magic, the version, the number of pages, a page's bytes
_ENTRY = struct.Struct("<17sQ")  # a key and a checksum
_NO_KEY = bytes(17)
_SUFFIX = ".pages"
_SWEEPS = 16  # the folder is listed once for each such part of its capacity that is written
_LEFT_FREE = 1 << 30  # bytes of the disk


@dataclass(eq=False)
class DiskSegment(Segment):
    path: Path
    checksums: list[int]
    page_bytes: int

    def offset(self, row: int) -> int:
        return _HEADER.size + len(self.keys) * _ENTRY.size + row * self.page_bytes


class DiskTier(Tier[DiskSegment]):
    """Holds one model's pages. All the models in `folder` share its `capacity`, and `size` counts
    them all. Only one thread at a time may `put`."""

    name = "disk"

    def __init__(self, folder: Path, capacity: int, fingerprint: str) -> None:
        """`fingerprint` differs whenever the same tokens would give other pages. Raises OSError."""
        super().__init__(capacity)
        self._folder = folder
        self._fingerprint = fingerprint
        self._segments: dict[Path, DiskSegment] = {}
        self._allowance = 0  # bytes that may be written before the next sweep
        self._is_failing = False
        self._sweep(0)
        for path in folder.glob(f"{fingerprint}-*{_SUFFIX}"):
            with suppress(OSError, ValueError, struct.error):  # it will be swept in its turn
                self._add(_read_segment(path))

    def put(self, keys: Keys, data: PageBytes) -> None:
        path = self._folder / f"{self._fingerprint}-{secrets.token_hex(8)}{_SUFFIX}"
        checksums = [self._checksum(key, page) for key, page in zip(keys, data, strict=True)]
        segment = DiskSegment(keys, path, checksums, data.shape[1])
        size = segment.offset(len(keys))
        try:
            if size > self._allowance:
                self._sweep(size)
            if size > self._allowance:
                raise OSError(ENOSPC, "There is no room")
            _write_segment(segment, data)
        except OSError as error:
            self._delete(path)
            if not self._is_failing:
                logger.warning("The disk cache in {} takes no pages now: {}", self._folder, error)
            self._is_failing, self._allowance = True, 0
            return
        self._is_failing = False
        self._allowance -= size
        self.size += size
        self._add(segment)

    def get(self, segment: DiskSegment, rows: range, scratch: Scratch | None = None) -> PageBytes:
        data = scratch(len(rows)) if scratch else self.blank(len(rows), segment.page_bytes)
        with segment.path.open("rb") as file:
            file.seek(segment.offset(rows.start))
            for row, page in zip(rows, data, strict=True):  # checked while the CPU's cache has it
                is_whole = file.readinto(page.data) == page.nbytes
                if (
                    not is_whole
                    or self._checksum(segment.keys[row], page) != segment.checksums[row]
                ):
                    raise OSError(f"{segment.path} is damaged")
        return data

    def drop(self, segment: DiskSegment) -> None:
        self._delete(segment.path)

    def touch(self, keys: Iterable[bytes]) -> None:
        for segment in self._segments_of(keys):
            try:
                os.utime(segment.path)
            except OSError:  # another server has swept it
                self._delete(segment.path)

    def _checksum(self, key: bytes | None, page: PageBytes) -> int:
        """It covers whose page this is, so that no renamed file passes for another's."""
        checksum = xxhash.xxh3_64(self._fingerprint.encode() + (key or _NO_KEY))
        checksum.update(page.data)
        return checksum.intdigest()

    def _sweep(self, needed: int) -> None:
        """Deletes the least recently used files of any model, until there is room to write."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)  # which also refuses a folder that another user owns
        files = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):  # it has just gone
                files.append((path.stat(), path))
        for path in self._segments.copy().keys() - {path for _, path in files}:
            self._delete(path)  # another server has swept it
        files.sort(key=lambda file: file[0].st_mtime_ns, reverse=True)
        size = sum(status.st_size for status, _ in files)
        most = min(self.capacity, size + shutil.disk_usage(self._folder).free - _LEFT_FREE)
        room = max(most // _SWEEPS, needed)
        while files and size + room > most:
            status, path = files.pop()
            self._delete(path)
            size -= status.st_size
        self.size, self._allowance = size, min(room, most - size)

    def _add(self, segment: DiskSegment) -> None:
        with self._lock:
            self._segments[segment.path] = segment
            self._remember(segment)

    def _delete(self, path: Path) -> None:
        with self._lock:
            if segment := self._segments.pop(path, None):
                self._forget(segment)
        with suppress(OSError):
            path.unlink()


def _write_segment(segment: DiskSegment, data: PageBytes) -> None:
    entries = zip(segment.keys, segment.checksums, strict=True)
    with open(segment.path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(_HEADER.pack(_MAGIC, _VERSION, *data.shape))
        file.write(b"".join(_ENTRY.pack(key or _NO_KEY, checksum) for key, checksum in entries))
        file.write(data.data)


def _read_segment(path: Path) -> DiskSegment:
    """Reads all but the pages. Raises ValueError for another version's file, or a torn one."""
    with path.open("rb") as file:
        magic, version, pages, page_bytes = _HEADER.unpack(file.read(_HEADER.size))
        size = _HEADER.size + pages * (_ENTRY.size + page_bytes)
        if (magic, version, size) != (_MAGIC, _VERSION, os.fstat(file.fileno()).st_size):
            raise ValueError(path)
        entries = list(_ENTRY.iter_unpack(file.read(pages * _ENTRY.size)))
    keys = [None if key == _NO_KEY else key for key, _ in entries]
    return DiskSegment(keys, path, [checksum for _, checksum in entries], page_bytes)
