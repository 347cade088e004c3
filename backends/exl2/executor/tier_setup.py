"""Gives a loaded model the cache tiers that its settings ask for."""

import hashlib
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from loguru import logger
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.tiers.disk import DiskTier
from backends.engine.tiers.host import HostTier
from backends.engine.tiers.mover import PageMover, Tiers
from backends.exl2.executor.page_copier import TensorCopier
from backends.exl2.kernels.devices import uses_host_memory
from backends.exl2.memory.plan import gib
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.model import ModelSpec
from common.protocol.loading import LoadOptions, ModelInfo
from common.runtime.host_memory import host_memory
from common.runtime.version import version
from common.storage.stamps import stamp_of

_FOLLOW_SECONDS = 1  # between two looks at the free memory


def open_tiers(
    options: LoadOptions, model: ModelSpec, info: ModelInfo, stages: Sequence[Stage]
) -> list[PageMover]:
    """A mover for each of the cache's pools, or none if there are no tiers."""
    host_bytes, folder = options.tiers.host_bytes, options.tiers.disk_folder
    if host_bytes is None:
        # Where the cache is in host memory itself, a larger one does the same with no copying.
        is_apart = not any(uses_host_memory(stage.ops.device) for stage in stages)
        host_bytes = host_memory().available // 2 if is_apart else 0
    host = _open_host(host_bytes) if host_bytes else None
    disk = None
    if folder:
        fingerprint = _fingerprint(options, model.stretched(info.max_seq_len), info, stages)
        disk = _open_disk(folder, options.tiers.disk_bytes, fingerprint)
    if not (host or disk):
        return []
    tiers, caches = Tiers(host, disk), _caches(stages)
    # If every layer slides, the main pool's pages hold nothing, yet their digests must come back.
    caches[0] = caches[0] or [torch.zeros(info.cache_size, dtype=torch.uint8)]
    return [PageMover(tiers, TensorCopier(own), group) for group, own in caches.items()]


def _fingerprint(
    options: LoadOptions, model: ModelSpec, info: ModelInfo, stages: Sequence[Stage]
) -> str:
    """A name for all that decides a page's bytes, besides what its digest covers: the tokens, the
    adapters and the key. Reading the weights would take as long as the load, so their files'
    places, sizes and times stand for them."""
    head = options.speculation.draft if info.draft_head else None  # its keys lie in the pages
    files = sorted(stamp_of(*(each.folder.resolve() for each in (options, head) if each)))
    facts = (
        version(),
        # A copy may keep the size and the mtime of what it replaces, but not the ctime.
        [(str(path), size, mtime, path.stat().st_ctime_ns) for path, size, mtime in files],
        options.quantize,
        [model.layer(index).mixer for index in range(model.shape.layers)],  # with RoPE as it runs
        info.cache_mode,
        head and (head.cache_mode, head.rope_scale, head.rope_alpha),
        info.kernel,
        options.fp16_sums,
        sorted({(stage.ops.name, str(stage.ops.dtype)) for stage in stages}),
        # A tensor split has a cache for each device's heads.
        [[it.shape[1:] for it in own] for own in _caches(stages).values()],
    )
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).hexdigest()


def _caches(stages: Sequence[Stage]) -> dict[int, list[Tensor]]:
    """The layers' keys, values and states, by the pool that they are from, the main one first."""
    caches: dict[int, list[Tensor]] = {0: []}
    for attention in (own for stage in stages for own in stage.attention):
        pool = 0 if attention.group is None else 1 + attention.group
        caches.setdefault(pool, []).extend(attention.caches)
    # The copier takes PAGE_SIZE rows for a page, and here that is one state.
    if states := [own.view(len(own) * PAGE_SIZE, -1) for stage in stages for own in stage.states]:
        caches[len(caches)] = states
    return caches


def _open_host(most: int) -> HostTier:
    tier = HostTier(most)
    tier.follow(host_memory())
    threading.Thread(target=_keep_following, args=[weakref.ref(tier)], daemon=True).start()
    logger.info("Host cache: up to {}, while that much memory is free.", gib(most))
    return tier


def _keep_following(reference: weakref.ref[HostTier]) -> None:
    """Fits the tier to the free memory for as long as something else keeps the tier."""
    while tier := reference():
        tier.follow(host_memory())
        del tier
        time.sleep(_FOLLOW_SECONDS)


def _open_disk(folder: Path, capacity: int, fingerprint: str) -> DiskTier | None:
    try:
        # In a folder of its own, since it changes that folder's permissions and deletes files.
        tier = DiskTier(folder / "pages", capacity, fingerprint)
    except OSError as error:
        logger.warning("memory.disk_cache_dir cannot be used, so there is no disk cache: {}", error)
        return None
    logger.info("Disk cache: {} of {} in use, in {}.", gib(tier.size), gib(capacity), folder)
    return tier
