"""The logits processors, which work in place. Logits are contiguous float32 [rows, width]."""

import math
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from backends.engine.sampling.dry import dry_penalties
from backends.engine.sampling.row import LogitBias, Row
from backends.engine.sampling.token_classes import TokenClasses
from backends.engine.transfer import upload


def guide(logits: Tensor, negative: Tensor, rows: Sequence[Row]) -> None:
    """Applies classifier-free guidance. `negative` has a row for each row that uses it."""
    guided = (index for index, row in enumerate(rows) if row.cfg_scale != 1)
    for index, against in zip(guided, negative, strict=True):
        towards = logits[index].log_softmax(0)
        logits[index] = torch.lerp(against.log_softmax(0), towards, rows[index].cfg_scale)


def penalise(logits: Tensor, rows: Sequence[Row]) -> None:
    """Applies the repetition, frequency and presence penalties. The host counts, in linear time."""
    width = logits.shape[1]
    places, changes = [], []
    for index, row in enumerate(rows):
        settings = row.settings
        if (
            settings.repetition_penalty != 1
            or settings.frequency_penalty
            or settings.presence_penalty
        ):
            tokens, newest, count = _seen_tokens(row, width)
            factor = 1 + newest * (settings.repetition_penalty - 1)
            amount = -settings.frequency_penalty * count - settings.presence_penalty * newest
            places.append(tokens + index * width)
            changes.append(np.stack([1 / factor, factor, amount]))
    if any(map(len, places)):
        where, values = _upload_changes(np.concatenate(places), np.hstack(changes), logits.device)
        (if_positive, if_negative, amounts), flat = values, logits.view(-1)
        old = flat[where]
        flat[where] = torch.addcmul(amounts, old, torch.where(old > 0, if_positive, if_negative))


def _seen_tokens(row: Row, vocabulary: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Each token in the penalty's range, the weight of its newest occurrence, and that of all."""
    settings = row.settings
    reach, decay = settings.penalty_range, settings.penalty_decay
    if reach is None:
        by_reply = settings.frequency_penalty or settings.presence_penalty
        reach, decay = row.generated if by_reply else len(row.tokens), 0
    tokens = np.asarray(row.tokens[max(len(row.tokens) - reach - decay, 0) :], np.int64)
    order, last_seen = np.arange(len(tokens), dtype=np.int64), np.empty(vocabulary, np.int64)
    weights = np.minimum((reach + decay - order[::-1]) / max(decay, 1), 1)
    last_seen[tokens] = order  # of equal indices, the last is assigned
    newest = last_seen[tokens]
    own = newest == order
    return tokens[own], weights[own], np.bincount(newest, weights, len(tokens))[own]


def _upload_changes(
    places: ArrayLike, values: ArrayLike, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Uploads int32 indices [n] and float32 values [k, n], in one copy."""
    table = upload(
        np.vstack([np.asarray(places, np.int32), np.asarray(values, np.float32).view(np.int32)]),
        device,
    )
    return table[0], table[1:].view(torch.float32)


def bias(logits: Tensor, rows: Sequence[Row], classes: TokenClasses) -> None:
    """Applies the logit bias, the DRY penalty and the token bans."""
    biases, repeats, banned = {}, {}, array("i")
    for index, row in enumerate(rows):
        settings = row.settings
        if settings.logit_bias:
            biases[index] = row.bias or LogitBias.of(settings.logit_bias)
        if settings.dry_multiplier:
            breakers = classes.dry_breakers(settings.dry_sequence_breakers)
            if penalties := dry_penalties(row, breakers):
                repeats[index] = LogitBias.of({token: -p for token, p in penalties.items()})
        banned.extend(row.banned)  # one array for all rows, since most ban only the end
    # One after another: a GPU adds two amounts for the same logit in no fixed order.
    for changes in filter(None, (biases, repeats)):
        counts = {index: len(own.tokens) for index, own in changes.items()}
        _add(logits, counts, LogitBias(*map(np.concatenate, zip(*changes.values(), strict=True))))
    if banned:
        counts = {index: len(row.banned) for index, row in enumerate(rows)}
        _add(logits, counts, LogitBias(_ids(banned), np.full(len(banned), -math.inf, np.float32)))


def _add(logits: Tensor, counts: Mapping[int, int], joined: LogitBias) -> None:
    """Adds some rows' biases, which have those lengths and follow each other in `joined`. It
    passes over ids that a draft model's logits lack."""
    width, (tokens, amounts) = logits.shape[1], joined
    rows = np.repeat(list(counts), list(counts.values()))
    known = tokens < width
    where, values = _upload_changes((rows * width + tokens)[known], amounts[known], logits.device)
    logits.view(-1).index_add_(0, where, values[0])


def _ids(tokens: Collection[int]) -> NDArray[np.int32]:
    return np.asarray(array("i", tokens), np.int32)  # of an array, this is one copy of memory


def restrict(logits: Tensor, rows: Sequence[Row]) -> None:
    """Leaves only the allowed tokens, in the rows that list some."""
    if which := [index for index, row in enumerate(rows) if row.allowed]:
        width, flat = logits.shape[1], logits.view(-1)
        listed = ((index, _ids(rows[index].allowed)) for index in which)
        lists = [ids[ids < width].astype(np.int64) + index * width for index, ids in listed]
        allowed = upload(np.concatenate(lists), logits.device)
        kept = flat[allowed]
        if len(which) == len(rows):
            logits.fill_(-math.inf)
        else:
            logits.index_fill_(0, upload(np.array(which), logits.device), -math.inf)
        flat[allowed] = kept


def keep_top_sigma(logits: Tensor, rows: Sequence[Row]) -> None:
    """Masks the logits that lie more than `nsigma` standard deviations below their row's highest.
    Those that are masked already take no part."""
    widths = [[0 if row.settings.greedy else row.settings.nsigma] for row in rows]
    if any(width for [width] in widths):
        nsigma = upload(np.array(widths, np.float32), logits.device)
        left = logits.masked_fill(logits == -math.inf, math.nan)
        variance = (left - left.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True)
        floor = logits.amax(1, keepdim=True) - nsigma * variance.sqrt()
        logits.masked_fill_((logits < floor) & (nsigma > 0), -math.inf)


def keep_top_k(logits: Tensor, rows: Sequence[Row]) -> None:
    """Masks all but each row's top k logits. Tokens that tie with the last one stay."""
    counts = [0 if row.settings.greedy else row.settings.top_k for row in rows]
    counts = [count if count < logits.shape[1] else 0 for count in counts]
    if any(counts):
        # A count of 0 picks the padding, which cuts nothing.
        floors = torch.nn.functional.pad(logits.topk(max(counts)).values, (1, 0), value=-math.inf)
        floor = floors.gather(1, upload(np.array(counts)[:, None], logits.device))
        logits.masked_fill_(logits < floor, -math.inf)
