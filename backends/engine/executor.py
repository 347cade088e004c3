"""What the engine needs of a model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from backends.engine.sampling.kernels import SamplingKernels
from backends.engine.scheduling.step import Chunk, SchedulerOutput, Shift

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


@runtime_checkable
class DraftHead(Protocol):
    """Runs a few layers that guess from a model's hidden states. Any cache of its own lies in the
    model's pages. Its other members are as an `Executor`'s."""

    sampling: SamplingKernels
    has_cache: bool

    def follow(self, chunks: Sequence[Chunk], sampled: Tensor | None, hidden: Tensor) -> Tensor:
        """Reads the model's `hidden` states for a step, whose chunks have each id replaced by the
        one after it. Returns its own, in the same rows, as far as the last chunk that is `last`."""

    def advance(self, chunks: Sequence[Chunk], sampled: Tensor, hidden: Tensor) -> Tensor:
        """Reads its own draft tokens, with the `hidden` states that they were drawn from."""

    def shift(self, shift: Shift) -> None: ...

    def logits(self, hidden: Tensor) -> Tensor: ...

    def synchronise(self) -> None: ...
