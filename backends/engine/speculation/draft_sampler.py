"""Draws draft tokens with the random numbers that the main model will use, so that the two agree
far more often than two independent draws would."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from backends.engine.request import Request
from backends.engine.sampling.row import Row
from backends.engine.sampling.sampler import Sampler
from common.protocol.sampling import SamplerSettings

LEAST_COST = 0.22  # however small the draft, the host takes this long to launch its step

# Runs the draft on its newest tokens, and gives its hidden states. It takes the requests that go
# on, each with its row; how many draft tokens come before these; their ids; and the hidden states
# that they were drawn from.
Advance = Callable[[dict[Request, int], int, Tensor, Tensor], Tensor]


class DraftSampler:
    """Samples each request's run of draft tokens. Each feeds the next on the device, so the host
    waits only once."""

    def __init__(
        self, sampler: Sampler, logits: Callable[[Tensor], Tensor], advance: Advance
    ) -> None:
        self._sampler = sampler
        self._logits = logits
        self._advance = advance

    def decode(self, counts: Mapping[Request, int], hidden: Tensor) -> dict[Request, list[int]]:
        """So many tokens for each request. `hidden` has a row for each, which gives its first."""
        requests = [*counts]
        owners: list[Request] = []
        steps: list[Tensor] = []
        while requests:
            ahead = len(steps)
            rows = [_row(request, ahead) for request in requests]
            steps.append(self._sampler.pick(self._logits(hidden), rows)[0])
            owners += requests
            going_on = {each: row for row, each in enumerate(requests) if counts[each] > ahead + 1}
            if requests := [*going_on]:
                hidden = self._advance(going_on, ahead, steps[-1], hidden)
        drafts: dict[Request, list[int]] = {}
        for request, token in zip(owners, torch.cat(steps).tolist(), strict=True):
            drafts.setdefault(request, []).append(max(token, 0))
        return drafts


def _row(request: Request, ahead: int) -> Row:
    """The request's sampler row, with only the settings that are cheap and need no history."""
    row = request.row(ahead)
    own = row.settings
    settings = SamplerSettings(
        temperature=own.temperature,
        temperature_last=own.temperature_last,
        top_p=own.top_p,
        min_p=own.min_p,
        logit_bias=own.logit_bias,
    )
    return row._replace(settings=settings, logprobs=None, cfg_scale=1)
