"""Runs a draft head, with graphs of its own, beside its model's last stage."""

from collections.abc import Sequence

from torch import Tensor

from backends.engine.scheduling.step import Chunk, SchedulerOutput, Shift, count_sampled
from backends.exl2.drafting.head import DraftStage
from backends.exl2.executor.model_runner import ModelRunner
from backends.exl2.kernels.devices import on_device
from backends.exl2.vision.step_images import Vision, images_in
from common.protocol.loading import ModelInfo


class HeadRunner(ModelRunner):
    """The `DraftHead` of a `DraftStage`. With `vision`, it sees images as its model does."""

    def __init__(
        self, stage: DraftStage, info: ModelInfo, hidden: int, vision: Vision | None
    ) -> None:
        super().__init__([stage], info, hidden, vision)
        self.info = info
        self.has_cache = bool(stage.attention)
        self._stage = stage
        self._hidden = hidden

    def follow(self, chunks: Sequence[Chunk], sampled: Tensor | None, hidden: Tensor) -> Tensor:
        chunks = [_with_next_features(chunk) if images_in(chunk) else chunk for chunk in chunks]
        count = count_sampled(chunks)
        rows = sum(chunk.size for chunk in chunks[:count])
        states_of = self._stage.wiring.states_of
        with on_device(hidden.device):
            # No guess comes from the chunks after those, so they need only fill the cache.
            if chunks[count:] and self.has_cache:
                self._read(chunks[count:], sampled, states_of(hidden[rows:]), caches_only=True)
            return self._read(chunks[:count], sampled, states_of(hidden[:rows])) if rows else hidden

    def advance(self, chunks: Sequence[Chunk], sampled: Tensor, hidden: Tensor) -> Tensor:
        return self._read(chunks, sampled, hidden[:, self._hidden :])

    def shift(self, shift: Shift) -> None:
        if self.has_cache:
            # The model's states for the short seam are not kept.
            self._stage.state_input.write_zeros(shift.seam.size)
            super().shift(shift)

    def _read(
        self,
        chunks: Sequence[Chunk],
        sampled: Tensor | None,
        states: Tensor,
        caches_only: bool = False,
    ) -> Tensor:
        self._stage.state_input.write(states)
        # Not through `execute`, which may cut a step: each part would read the first one's states.
        ids = self._none_sampled if sampled is None else sampled
        return self._run(SchedulerOutput(tuple(chunks), caches_only), ids)


def _with_next_features(chunk: Chunk) -> Chunk:
    """The chunk with its images' features moved one row back, as its ids are. Each image's first
    is left out: the step that has its row may run before the image is encoded."""
    images = (it._replace(offsets=tuple(at - 1 for at in it.offsets)) for it in chunk.images)
    return chunk._replace(images=tuple(images))
