"""The tensors of a model folder, mapped from its safetensors files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from loguru import logger
from torch import Tensor

from backends.exl2.config.families import Renames
from backends.exl2.config.hf_config import RawConfig
from backends.exl2.config.quantisation_config import QuantisationConfig, parse_quantisation
from backends.exl2.formats.mapped_file import MappedFile
from common.errors import LoadError
from common.storage.model_files import missing_shards, why_no_weights

# A vision model's text half, as older and newer Transformers name it. Some of its releases save a
# fine-tuned Qwen3.5 with that part of each name three times.
_TEXT_HALF = ((r"^language_model\.", ""), (r"^model\.(language_model\.)+", "model."))
_MTP_FILE = re.compile(r"(model[-_.])?mtp\b.*")  # where quantisers put a head that they pass over
_SHARD = re.compile(r"(?P<name>.+)-\d+-of-(?P<count>\d+)\.safetensors")


def our_name(stored: str, renames: Renames) -> str:
    """The name by which spec/weights.py looks for a stored tensor."""
    for pattern, replacement in (*_TEXT_HALF, *renames):
        stored = re.sub(pattern, replacement, stored)
    return stored


def _left_over(paths: list[Path]) -> list[Path]:
    """The shards of other copies, which stay behind when one with more or fewer is downloaded over
    them. Read together, they would make a model of parts of each."""
    copies = defaultdict[str, dict[int, list[Path]]](dict)  # by name, then number of shards
    for path in paths:
        if shard := _SHARD.fullmatch(path.name):
            copies[shard["name"]].setdefault(int(shard["count"]), []).append(path)
    left_over = []
    for name, by_count in copies.items():
        if len(by_count) > 1:
            kept = by_count.pop(_current(name, by_count))
            others = [path for shards in by_count.values() for path in shards]
            logger.warning(
                "{} holds shards of several copies. Reading {} and its set, and not {}.",
                *(kept[0].parent, kept[0].name, ", ".join(path.name for path in others)),
            )
            left_over += others
    return left_over


def _current(name: str, by_count: dict[int, list[Path]]) -> int:
    """The shard count of the set to read: a whole one that the index names, or the newest."""

    def merit(count: int) -> tuple[bool, bool, float]:
        shards = by_count[count]
        index = shards[0].with_name(f"{name}.safetensors.index.json")
        indexed = index.is_file() and os.fsencode(shards[0].name) in index.read_bytes()
        return len(shards) == count, indexed, shards[0].lstat().st_mtime

    return max(by_count, key=merit)


def weight_files(folder: Path) -> list[Path]:
    """The folder's safetensors files, but for the hidden `._name` twins that macOS leaves."""
    return sorted(folder.glob("[!.]*.safetensors"))


class Checkpoint:
    """A folder's tensors by our names for them. Making one reads only the files' headers."""

    def __init__(self, folder: Path, config: RawConfig, renames: Renames = ()) -> None:
        self.folder = folder
        self._config = config
        # By our name: the file, and its name there.
        self._files: dict[str, tuple[Mapping[str, Tensor], str]] = {}
        # No index is relied on: the converter writes none, and a copied one is stale.
        paths = weight_files(folder)
        if not paths:
            raise LoadError(why_no_weights(folder))
        self.left_over = _left_over(paths)
        self.paths: list[Path] = []
        for path in (path for path in paths if path not in self.left_over):
            try:
                file = self._open(path)
            except LoadError as error:
                if not _MTP_FILE.fullmatch(path.name):
                    raise
                logger.warning("The model's MTP head is left out: {}", error)
                continue
            self.paths.append(path)
            self._files |= {our_name(stored, renames): (file, stored) for stored in file}

    def _open(self, path: Path) -> Mapping[str, Tensor]:
        return MappedFile(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise self.missing(key)
        file, stored = self._files[key]
        return file[stored]

    @cached_property
    def quantisation(self) -> QuantisationConfig:
        return parse_quantisation(self._config, self.folder)

    def has_any(self, name: str) -> bool:
        """Whether any matrix has a tensor of this name."""
        return any(key.endswith(f".{name}") for key in self._files)

    def missing(self, key: str) -> LoadError:
        """The error for an absent tensor, which names the absent shard if there is one."""
        if absent := missing_shards(self.folder):
            files = absent[0] + (f" and {len(absent) - 1} more" if absent[1:] else "")
            return LoadError(f"{self.folder} lacks the shard {files}: download the model again.")
        return LoadError(
            f"{self.folder} has no weights for {key}: check that every .safetensors file of the "
            "model was downloaded."
        )
