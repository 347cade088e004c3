"""The server's handle to a loaded embedding model."""

import asyncio
import multiprocessing
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np
from packaging.version import Version

from backends.embeddings import worker
from backends.embeddings.messages import Batch, Embedded, EmbedderInfo, Input
from common.errors import GenerationError, LoadError, RequestError, TortieError

_OLDEST_LIBRARY = "6"  # before it, a local folder's own code is run unasked
_BATCH = 32


def require_library() -> None:
    try:
        if Version(metadata.version("sentence-transformers")) >= Version(_OLDEST_LIBRARY):
            return
    except metadata.PackageNotFoundError:
        pass
    raise LoadError(
        f"Embeddings need sentence-transformers {_OLDEST_LIBRARY} or newer, which is the optional "
        f'extra "embeddings". Install it with `{sys.executable} -m pip install '
        f'"sentence-transformers>={_OLDEST_LIBRARY}"`, and load the embedding model again.'
    )


class EmbeddingModel:
    """Made by `load`."""

    info: EmbedderInfo

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.name, self.device = folder, folder.name, device
        self.created = int(time.time())
        self._unloaded = False
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=worker.run, args=(theirs, folder, device), name="tortie-embeddings", daemon=True
        )
        self._process.start()
        theirs.close()
        # One thread, so that questions take turns and each gets its own answer, whoever leaves.
        self._line = ThreadPoolExecutor(1)

    @classmethod
    async def load(cls, folder: Path, device: str) -> Self:
        require_library()
        model = cls(folder, device)
        try:
            model.info = await model._ask(None)
        except BaseException:
            await model.unload()
            raise
        return model

    async def unload(self) -> None:
        """Fails the running requests, and returns once the memory is free."""
        self._unloaded = True
        self._process.kill()
        await asyncio.wrap_future(self._line.submit(self._process.join))
        self._pipe.close()

    @property
    def failure(self) -> str | None:
        """Why the model can no longer answer."""
        if self._unloaded:
            return "The embedding model was unloaded."
        if self._process.exitcode is None:
            return None
        return (
            f"The embedding process ended with status {self._process.exitcode}, perhaps for lack "
            "of memory. Start it again with /v1/model/embedding/load."
        )

    async def embed(self, inputs: Sequence[Input], dimensions: int | None = None) -> Embedded:
        """Asks for a batch at a time, so that other requests get turns and a cancel takes hold."""
        if dimensions and dimensions > self.info.dimensions:
            message = f"dimensions: The vectors of {self.name} have only {self.info.dimensions}."
            raise RequestError(message, "dimensions")
        vectors = np.empty((len(inputs), dimensions or self.info.dimensions), np.float32)
        tokens = 0
        by_length = sorted(range(len(inputs)), key=lambda row: len(inputs[row]))  # less padding
        for start in range(0, len(inputs), _BATCH):
            rows = by_length[start : start + _BATCH]
            vectors[rows], read = await self._ask(Batch([inputs[row] for row in rows], dimensions))
            tokens += read
        return Embedded(vectors, tokens)

    async def _ask(self, batch: Batch | None) -> Any:
        """None awaits the end of the load."""
        answer = await asyncio.wrap_future(self._line.submit(self._exchange, batch))
        if isinstance(answer, TortieError):
            raise answer
        return answer

    def _exchange(self, batch: Batch | None) -> Any:
        try:
            if batch:
                self._pipe.send(batch)
            return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            return GenerationError(self.failure)
