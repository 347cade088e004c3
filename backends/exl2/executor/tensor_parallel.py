"""Runs steps on a tensor split: every device takes the whole step, at the same time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from backends.engine.scheduling.step import SchedulerOutput
from backends.engine.transfer import Download
from backends.exl2.config.architecture import Architecture
from backends.exl2.executor.model_runner import ModelRunner, StepInputs, capture_adapted
from backends.exl2.kernels.choice import choose_kernels
from backends.exl2.kernels.cuda.exchange import CudaExchange
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.devices import flush, on_device
from backends.exl2.kernels.exchange import Exchange
from backends.exl2.lora.sharded_store import ShardedAdapterStore
from backends.exl2.lora.store import AdapterStore
from backends.exl2.memory.load_plan import ModelPlacement
from backends.exl2.model.decoder import Stage
from backends.exl2.model.sharded import ranks_of
from backends.exl2.spec.shards import Shard
from backends.exl2.vision.step_images import Vision
from common.protocol.loading import LoadOptions, ModelInfo


class TensorParallelRunner(ModelRunner):
    """The `Executor` of the stages that were built from a model's shards. The last has the head."""

    def __init__(
        self, shards: Sequence[Shard], stages: list[Stage], info: ModelInfo, vision: Vision | None
    ) -> None:
        self._exchange = _exchange_for(stages, shards[0].whole)
        self.ranks = ranks_of(shards, stages, self._exchange)
        # Logical devices that are one GPU need a stream each, or one would wait behind the other.
        devices = [stage.ops.device for stage in stages]
        self._side_streams = {
            index: torch.cuda.Stream(device)
            for index, device in enumerate(devices)
            if device.type == "cuda" and device in devices[index + 1 :]
        }
        joined = [rank.joined(rank.stage) for rank in self.ranks]
        with self._exchange.rehearsal():
            super().__init__(joined, info, shards[0].shape.hidden, vision)

    def take_adapters(self, shape: Architecture, slots: int, room: Sequence[int]) -> None:
        def capture(store: AdapterStore) -> None:
            with self._exchange.rehearsal():
                capture_adapted(self.stages, self._graphs, store)

        self.adapters = ShardedAdapterStore(self.ranks, shape, slots, room, capture)

    def _run(self, step: SchedulerOutput, ids: Tensor) -> Tensor:
        # No device may stop short of the last exchange.
        inputs = self._inputs(replace(step, caches_only=False))
        sent = Download(ids)
        # Each thread has a mode of its own.
        run_rank = torch.inference_mode(torch.is_inference_mode_enabled())(self._run_rank)
        jobs = [
            partial(run_rank, index, inputs, sent.to(stage.ops.device))
            for index, stage in enumerate(self.stages)
        ]
        try:
            with self._side_by_side():
                # A graph's launch may block until its GPU has got on, which needs the others.
                return self._exchange.lockstep.run(jobs, in_turns=not inputs.graph)[-1]
        except Exception:
            self._exchange.reset()
            raise

    def _run_rank(self, index: int, inputs: StepInputs, ids: Tensor) -> Tensor:
        with torch.cuda.stream(self._side_streams.get(index)):
            result = self._run_stage(index, inputs, ids)
            flush(ids.device)  # the others wait for it, and the host may wait for them
        return result

    @contextmanager
    def _side_by_side(self) -> Iterator[None]:
        """The side streams' work in the block comes after all before it, and before all after."""
        for side in self._side_streams.values():
            side.wait_stream(torch.cuda.current_stream(side.device))
        yield
        for side in self._side_streams.values():
            torch.cuda.current_stream(side.device).wait_stream(side)


def with_kernels_for_shards(placement: ModelPlacement, options: LoadOptions) -> ModelPlacement:
    """Chooses a tensor split's kernels again: attention's are shaped by each device's own heads."""
    if not (division := placement.division):
        return placement
    parts = []
    for rank, part in enumerate(placement.parts):
        with on_device(device := part.kernels.ops.device):
            kernels = choose_kernels(device, Shard.of(placement.model, division, rank), options)
        parts.append(part._replace(kernels=kernels))
    return placement._replace(parts=parts)


def _exchange_for(stages: Sequence[Stage], shape: Architecture) -> Exchange:
    launchers = [stage.ops.launcher for stage in stages if isinstance(stage.ops, CudaOps)]
    if len(launchers) < len(stages):
        return Exchange(len(stages))
    results = [own.heads * own.head_dim for own in shape.variants]
    results += [shape.delta_net.width] if shape.delta_net else []
    return CudaExchange(launchers, max(shape.hidden, *results))
