"""Has a model read passages, with the server's loader, kernels and cache but no scheduler."""

import gc
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from loguru import logger
from torch import Tensor

from backends.engine.executor import LOGIT_ROWS
from backends.engine.scheduling.pages import pages_for
from backends.engine.scheduling.step import Chunk, ChunkStates, SchedulerOutput
from backends.exl2.executor.loader import Loaded, load
from common.protocol.loading import LoadOptions, Speculation
from common.runtime.progress import progress_bar
from common.tokenization.text_files import Passage


@torch.inference_mode()
def predict(
    options: LoadOptions, passages: Sequence[Passage], devices: Sequence[torch.device] = ()
) -> Iterator[tuple[Tensor, Tensor]]:
    """Loads the model, and yields its predictions of each passage's tokens after the first.

    They come a few rows at a time, as float32 logits [rows, vocabulary] on the model's device, and
    the ids [rows] that really follow. The model's memory is free once the last has been taken.
    """
    logger.info("Loading {}", options.name)
    with progress_bar("Loading") as show:
        model = load(_sized_for(options, max(map(len, passages))), show, devices)
    with progress_bar("Reading") as show:
        for done, passage in enumerate(passages):
            show(done, len(passages))
            yield from _read(model, passage)
    del model
    gc.collect()
    torch.cuda.empty_cache()


def _sized_for(options: LoadOptions, tokens: int) -> LoadOptions:
    """The options with one cache of so many tokens for every layer, and no draft model."""
    return replace(
        options,
        max_seq_len=tokens,
        cache_size=tokens,
        window_cache_size=tokens,
        speculation=Speculation(mtp=False),
        shares_memory=False,
    )


def _read(model: Loaded, passage: Passage) -> Iterator[tuple[Tensor, Tensor]]:
    runner, info, known = model.runner, model.info, len(passage) - 1
    # A chunk is a multiple of LOGIT_ROWS, so models of any chunk_size yield the same blocks.
    for start in range(0, known, info.chunk_size):
        end = min(start + info.chunk_size, known)
        ids, pages = array("i", passage[start:end]), array("i", range(pages_for(end)))
        turn = start // info.chunk_size % 2  # any recurrent layers use two states in turn
        states = ChunkStates(1 - turn if start else None, {end: turn})
        chunk = Chunk(0, start, end, ids, pages, last=True, states=states)
        hidden = runner.execute(SchedulerOutput((chunk,)), None)
        following = torch.tensor(passage[start + 1 : end + 1])
        for rows, actual in zip(hidden.split(LOGIT_ROWS), following.split(LOGIT_ROWS), strict=True):
            yield runner.logits(rows)[:, : info.vocab_size].float(), actual
