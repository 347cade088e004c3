"""The stages that work on sorted probabilities. Most requests need none, and are never sorted.

A stage takes p [rows, vocabulary], each row descending and summing to 1, and its settings as
columns [rows, 1]. It gives new weights, with zero for a token that is cut and at least one left.
It runs if any row has it on, so its `off` settings must leave a row as it is.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.engine.sampling.draw import running_sum, top_p_floor
from backends.engine.sampling.kernels import SamplingKernels
from backends.engine.sampling.row import Row
from backends.engine.sampling.token_classes import TokenClasses
from backends.engine.transfer import upload
from common.protocol.sampling import GREEDY_BELOW


def _at_least(p: Tensor, floor: Tensor) -> Tensor:
    return p * (p >= torch.minimum(floor, p.amax(1, keepdim=True)))


def _entropy(p: Tensor) -> Tensor:
    nats: Tensor = torch.special.entr(p).sum(1, keepdim=True)
    return nats


def _greedy(p: Tensor, on: Tensor) -> Tensor:
    return torch.cat([p[:, :1], p[:, 1:] * (1 - on)], dim=1)


def _top_p(p: Tensor, mass: Tensor) -> Tensor:
    return p * (p >= top_p_floor(p, mass))


def _top_a(p: Tensor, share: Tensor) -> Tensor:
    return _at_least(p, share * p[:, :1].square())


def _min_p(p: Tensor, share: Tensor) -> Tensor:
    return p * (p >= share * p[:, :1])


def _tail_free(p: Tensor, mass: Tensor) -> Tensor:
    bends = running_sum(pad(p.diff(n=2).abs() * (p[:, 2:] > 0), (1, 1)))
    return p * ((bends <= mass * bends[:, -1:]) | (mass == 1))


def _typical(p: Tensor, mass: Tensor) -> Tensor:
    oddness = (p.log() + _entropy(p)).abs()
    ordered, order = oddness.sort(stable=True)
    kept = running_sum(p.gather(1, order))
    crossing = (kept < mass * kept[:, -1:]).sum(1, keepdim=True)
    return p * ((oddness <= ordered.gather(1, crossing)) | (mass == 1))


def _last_temperature(p: Tensor, low: Tensor, high: Tensor, exponent: Tensor) -> Tensor:
    survivors = p.count_nonzero(1)[:, None].clamp(min=2)
    evenness = (_entropy(p) / survivors.log()).clamp(0, 1)
    temperature = torch.lerp(low, high, evenness**exponent).clamp(min=GREEDY_BELOW)
    return torch.pow(p / p.amax(1, keepdim=True), 1 / temperature)


def _xtc(p: Tensor, threshold: Tensor, exempt: Tensor) -> Tensor:
    likely = (p >= threshold) & (p > 0) & ~exempt
    rank = torch.arange(p.shape[1], device=p.device)
    return p * ~(likely & (rank < (rank * likely).amax(1, keepdim=True)))


def _skew(p: Tensor, skew: Tensor) -> Tensor:
    mass = pad(running_sum(p), (1, 0))
    skewed = torch.pow(mass / mass[:, -1:], skew.exp()).diff().clamp(min=0).float()
    return torch.where(skew == 0, p, skewed * (p > 0))


def _temperatures(row: Row) -> tuple[float, float, float]:
    settings = row.settings
    if settings.max_temp > settings.min_temp:
        return settings.min_temp, settings.max_temp, settings.temp_exponent
    fixed = settings.temperature if settings.temperature_last else 1
    return fixed, fixed, 1


def _xtc_threshold(row: Row) -> float:
    heads = (row.key & 0xFFFFFFFF) < row.settings.xtc_probability * 2**32
    return row.settings.xtc_threshold if heads else math.inf


def _mirostat_floor(row: Row) -> float:
    return 2 ** -max(row.mirostat_mu, 0) if row.settings.mirostat else 0


class SamplerStage(NamedTuple):
    """One stage: its function, how to get a row's settings, and the settings that turn it off."""

    apply: Callable[..., Tensor]
    settings: Callable[[Row], tuple[float, ...]]
    off: tuple[float, ...]


_STAGES = (
    SamplerStage(_greedy, lambda row: (row.settings.greedy,), (False,)),
    SamplerStage(_top_p, lambda row: (row.settings.top_p,), (1,)),
    SamplerStage(_top_a, lambda row: (row.settings.top_a,), (0,)),
    SamplerStage(_min_p, lambda row: (row.settings.min_p,), (0,)),
    SamplerStage(_tail_free, lambda row: (row.settings.tfs,), (1,)),
    SamplerStage(_typical, lambda row: (row.settings.typical,), (1,)),
    SamplerStage(_at_least, lambda row: (_mirostat_floor(row),), (0,)),
    SamplerStage(_last_temperature, _temperatures, (1, 1, 1)),
    SamplerStage(_xtc, lambda row: (_xtc_threshold(row),), (math.inf,)),
    SamplerStage(_skew, lambda row: (row.settings.skew,), (0,)),
)
# The draw does these itself, without sorting, as it does a last temperature that is fixed.
_DONE_BY_DRAW = (_greedy, _top_p, _min_p, _last_temperature)
_NEED_SORTING = tuple(stage for stage in _STAGES if stage.apply not in _DONE_BY_DRAW)
# A device's own kernel does these. shape.cu takes their settings in this order.
_FUSED = (_greedy, _top_p, _top_a, _min_p, _at_least, _last_temperature, _xtc)


def needs_shaping(row: Row) -> bool:
    """Whether a row needs sorting: for a stage that `draw` lacks, or for processed logprobs."""
    settings = row.settings
    if row.processed and row.logprobs is not None:
        return True
    return not settings.greedy and (
        settings.smoothing_factor > 0
        or settings.max_temp > settings.min_temp
        or settings.mirostat
        or settings.adaptive
        or any(settings_of(row) != off for _, settings_of, off in _NEED_SORTING)
    )


class Shaper:
    """Sorts rows and runs the stages on them, in one fused kernel where it can."""

    def __init__(self, kernels: SamplingKernels, classes: TokenClasses) -> None:
        self._fused = kernels.shape
        self._xtc_exempt = cache(lambda device: upload(classes.xtc_exempt, device))

    def logprobs(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """Returns the logprobs to sample from, [rows, vocabulary] in the order of ids."""
        stages = [s for s in _STAGES if any(s.settings(row) != s.off for row in rows)]
        fused = self._fused if all(stage.apply in _FUSED for stage in stages) else None
        if fused:
            stages = [stage for stage in _STAGES if stage.apply in _FUSED]
        settings = [
            [
                row.settings.first_temperature,
                row.settings.smoothing_factor,
                *(value for stage in stages for value in stage.settings(row)),
            ]
            for row in rows
        ]
        table = upload(np.array(settings, np.float32), logits.device)
        ordered, ids = logits.sort(descending=True, stable=True)
        if fused:
            return fused(ordered, ids, table, self._xtc_exempt(logits.device))

        columns = iter(table.split(1, dim=1))
        temperature, smoothing = next(columns), next(columns)
        gaps = ordered - ordered[:, :1]
        if any(row.settings.smoothing_factor for row in rows):
            gaps = torch.where(smoothing > 0, -smoothing * gaps.square(), gaps)
        p = _normalised((gaps / temperature).exp())
        for stage in stages:
            arguments = [next(columns) for _ in stage.off]
            if stage.apply is _xtc:
                arguments.append(self._xtc_exempt(logits.device)[ids])
            p = _normalised(stage.apply(p, *arguments))
        return torch.empty_like(p).scatter_(1, ids, p.log())


def _normalised(weights: Tensor) -> Tensor:
    return weights.div_(weights.sum(1, keepdim=True))
