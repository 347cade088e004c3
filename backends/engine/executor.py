"""What the engine needs of a model."""

from typing import Protocol

from torch import Tensor

from backends.engine.sampling.kernels import SamplingKernels
from backends.engine.scheduling.step import SchedulerOutput, Shift

LOGIT_ROWS = 128  # the most rows of logits made at once to score a prompt
SAMPLED_ROWS = 32  # the most that are sampled at once, unless the batch itself is larger


class Executor(Protocol):
    """Runs steps on devices, and owns their memory. Only `synchronise` waits for a device."""

    sampling: SamplingKernels
    # A prompt's last chunk of up to so many rows gives the same bits, wherever it starts.
    invariant_rows: int

    def overlaps(self, step: SchedulerOutput) -> bool:
        """Whether `execute` would return at once, leaving the host free while the device works."""

    def execute(self, step: SchedulerOutput, sampled: Tensor | None) -> Tensor:
        """Fills the chunks' pages, and returns a final hidden state for each token, in order.

        `sampled` has the ids that pending ids stand for. The result is valid until the next call,
        and means nothing if the step is `caches_only`.
        """

    def shift(self, shift: Shift) -> None:
        """Moves the tokens, and computes the seam. Only needed if `ModelInfo.most_shifts`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of those hidden states: contiguous float32 [rows, at least the vocabulary]."""

    def synchronise(self) -> None:
        """Waits for the device, and raises if it can no longer be used."""
