"""One step's masks: computed side by side, straight into the memory that the device fetches."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray
from torch import Tensor

from backends.engine.constraints.guide import Choices, Guide


class Guided(NamedTuple):
    guide: Guide
    row: int  # of the logits for its next token. A row for each guess follows
    guesses: Sequence[int]


def mask_table(replies: Sequence[Guided], words: int, device: torch.device) -> Tensor | None:
    """For `SamplingKernels.mask`, or None if every token may come in every row."""
    table, used = None, 0
    for ahead in range(1 + max((len(reply.guesses) for reply in replies), default=-1)):
        rows: dict[int, Choices] = {}
        for guide, row, guesses in replies:
            if 0 < ahead <= len(guesses):
                guide.push(guesses[ahead - 1])
            if ahead <= len(guesses) and (choices := guide.choices()):
                rows[row + ahead] = choices
        if rows:
            if table is None:
                shape = sum(1 + len(reply.guesses) for reply in replies), words
                table = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
            _fill(table.numpy()[used : used + len(rows)], rows)
            used += len(rows)
    for guide, _, guesses in replies:
        if guesses:
            guide.rewind(len(guesses))
    if table is None:
        return None
    return (table if used == len(table) else table[:used]).to(device, non_blocking=True)


def _fill(table: NDArray[np.int32], rows: dict[int, Choices]) -> None:
    if matchers := [(own.matcher, at) for at, own in enumerate(rows.values()) if own.matcher]:
        fill_next_token_bitmask_par(_executor(), matchers, table)
    for at, (matcher, also, all_but) in enumerate(rows.values()):
        if all_but is not None:
            table[at] = -1
            np.bitwise_xor.at(table[at], *_bits(all_but))
        elif matcher is None:
            table[at] = 0
        if also:
            np.bitwise_or.at(table[at], *_bits(also))
    table[:, -1] = list(rows)  # that word's tokens are the alphabet's own, and never sampled


def _bits(tokens: Collection[int]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each token's word, and its bit there."""
    ids = np.fromiter(tokens, np.int32, len(tokens))
    return ids >> 5, np.int32(1) << (ids & 31)


@cache
def _executor() -> LLExecutor:
    return LLExecutor()
