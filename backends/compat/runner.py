"""The released ways to load and run the decoder, which took chunks of live contexts."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.compat.scheduling import Chunks, as_step
from backends.exl2.config.architecture import Architecture
from backends.exl2.executor import loader
from backends.exl2.executor.model_runner import ModelRunner
from backends.exl2.kernels import batch, tiles
from backends.exl2.model.decoder import Stage
from common.protocol.loading import LoadOptions, ModelInfo
from common.runtime.progress import OnProgress


class DecoderRunner:
    def __init__(self, stages: list[Stage], info: ModelInfo, hidden: int) -> None:
        self._runner = ModelRunner(stages, info, hidden)

    @classmethod
    def around(cls, runner: ModelRunner) -> Self:
        adapter = cls.__new__(cls)
        adapter._runner = runner
        return adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def take_adapters(self, shape: Architecture, slots: int, room: Sequence[int]) -> None:
        self._runner.take_adapters(shape, slots, room)

    def overlaps(self, chunks: Chunks) -> bool:
        return self._runner.overlaps(as_step(chunks))

    def forward(self, chunks: Chunks, sampled: Tensor | None, caches_only: bool = False) -> Tensor:
        return self._runner.execute(as_step(chunks, caches_only), sampled)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._runner.logits(hidden)

    def synchronise(self) -> None:
        self._runner.synchronise()


class Loaded(NamedTuple):
    runner: DecoderRunner
    info: ModelInfo
    draft: DecoderRunner | None = None


def load(
    options: LoadOptions,
    on_progress: OnProgress = lambda loaded, modules: None,
    devices: Sequence[torch.device] = (),
) -> Loaded:
    # The released chunks have one table of pages, for all layers.
    options = replace(options, window_cache_size=sys.maxsize)
    options = replace(options, speculation=replace(options.speculation, mtp=False))
    runner, info, draft = loader.load(options, on_progress, devices)
    drafter = DecoderRunner.around(draft) if draft else None
    return Loaded(DecoderRunner.around(runner), info, drafter)


def pack(
    chunks: Chunks, rows: int, spare_page: int
) -> tuple[NDArray[np.int32], tuple[batch.Span, ...]]:
    return batch.pack(as_step(chunks).chunks, rows, spare_page)


def tile(chunks: Chunks, count: int = 0) -> NDArray[np.int32]:
    return tiles.tile(as_step(chunks).chunks, count)
