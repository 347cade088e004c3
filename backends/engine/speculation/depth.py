"""Chooses how many tokens to draft. Costs are in units of a plain step for one short request."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from backends.engine.acceptance import PRIOR_RATE
from backends.engine.executor import SAMPLED_ROWS
from common.protocol.loading import ModelInfo

_FREE_ROWS = 8  # tensor cores take this many tokens for the price of one
_ROW_COST = 0.035  # of each token beyond those
_CPU_ROW_COST = 0.15  # a core multiplies about seven times as fast as it fetches weights
_CPU_EXPERTS_ROW_COST = 0.6  # a token mostly brings experts of its own
_WAIT_COST = 0.2  # the device idles while the host learns what was accepted
_REREAD_SHARE = 0.5  # a draft token reads its context again, though mostly from the L2 cache


class Candidate(NamedTuple):
    """A request that could be given draft tokens."""

    rate: float  # of acceptance
    context: int  # tokens


class Costs(NamedTuple):
    """The cost model of a step."""

    guess: float  # of proposing one draft token for every request
    context_token: float  # of reading one from the cache
    cpu_row: float = 0  # of each token beyond the first, where the CPU multiplies

    @classmethod
    def of(cls, info: ModelInfo, guess: float) -> Self:
        cpu_row = _CPU_EXPERTS_ROW_COST if info.expert_share < 1 else _CPU_ROW_COST
        context_token = info.cache_bytes / info.cache_size / info.weight_bytes
        return cls(guess, context_token, cpu_row * info.is_cpu_bound)

    def step(self, rows: int, tokens_read: float) -> float:
        more_rows = max(_ROW_COST * (rows - _FREE_ROWS), self.cpu_row * (rows - 1), 0)
        return 1 + more_rows + self.context_token * tokens_read


def choose_depth(
    candidates: Sequence[Candidate], rows: int, tokens_read: int, costs: Costs, most: int
) -> int:
    """How many draft tokens for each candidate yield the most for their cost; 0 if none pay.

    `rows` and `tokens_read` describe the step without draft tokens.
    """
    best, best_yield, tokens = 0, rows / costs.step(rows, tokens_read), float(rows)
    reread = _REREAD_SHARE * sum(candidate.context for candidate in candidates)
    for depth in range(1, min(most, (SAMPLED_ROWS - rows) // len(candidates)) + 1):
        tokens += sum(candidate.rate**depth for candidate in candidates)
        cost = costs.step(rows + depth * len(candidates), tokens_read + depth * reread)
        if (found := tokens / (cost + _WAIT_COST + depth * costs.guess)) > best_yield:
            best, best_yield = depth, found
    return best


def could_pay(guess_cost: float) -> bool:
    """Whether a request would ever try draft tokens that cost this much."""
    return choose_depth([Candidate(PRIOR_RATE, 0)], 1, 0, Costs(guess_cost, 0), most=1) > 0
