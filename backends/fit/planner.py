"""Puts the loader's plan to each branch in each cache mode. It imports torch."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from backends.bench.bandwidth import measure_devices
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.formats.outline import OutlineCheckpoint
from backends.exl2.kernels.devices import (
    arch_of,
    free_share,
    imagined_card,
    measured_host_bandwidth,
    name_of,
    uses_host_memory,
    visible_devices,
)
from backends.exl2.memory.footprint import measure, size_of_experts
from backends.exl2.memory.load_plan import LoadPlan, plan_load
from backends.exl2.memory.plan import GIB
from backends.exl2.spec.model import ModelSpec
from backends.fit.question import Machine, PlanRequest
from backends.fit.report import CACHE_MODES, BranchFit, DeviceMemory, FitReport
from common.errors import LoadError, NoRoomError
from common.protocol.loading import LoadOptions

_DRIVER_BYTES = 3 * GIB // 4  # allowed for the driver and CUDA's context, on an imagined card


def plan_all(model: str, candidates: Sequence[PlanRequest], machine: Machine) -> FitReport:
    """Reports how each candidate fits. What is wrong with one is its `problem`."""
    planner = _Planner(machine, candidates[0].options)
    return FitReport(
        model=model,
        devices=planner.memory,
        bandwidth_bytes_per_s=planner.bandwidth,
        branches=[planner.fit(candidate) for candidate in candidates],
    )


class _Planner:
    def __init__(self, machine: Machine, options: LoadOptions) -> None:
        self._devices, self._free = visible_devices(options.devices), list[int]()
        if cards := _cards_to_imagine(machine, self._devices):
            self._devices = [imagined_card(index) for index in range(len(cards))]
            self._free = [max(size - _DRIVER_BYTES, 0) for _, size in cards]
        self.bandwidth = machine.bandwidth
        if machine.measures_bandwidth and not (cards or machine.bandwidth):
            # The GPUs of a split take turns, so together they cannot beat the fastest.
            self.bandwidth = max(measure_devices(options).values())
            torch.cuda.empty_cache()
        names = [name for name, _ in cards] or map(name_of, self._devices)
        free = self._free or [free_share(self._devices, i) for i in range(len(self._devices))]
        self.memory = [
            DeviceMemory(name=name, free_bytes=size) for name, size in zip(names, free, strict=True)
        ]

    def fit(self, candidate: PlanRequest) -> BranchFit:
        fit, options = candidate.fit.model_copy(deep=True), candidate.options
        reader = OutlineCheckpoint if candidate.is_outline else Checkpoint
        try:
            fit.own_context = ModelSpec.read(options, reader).shape.context
            for mode in CACHE_MODES:
                longest = replace(options, cache_mode=mode, max_seq_len=None, cache_size=None)
                try:
                    planned = plan_load(longest, self._devices, self._free, reader)
                except NoRoomError:
                    fit.contexts[mode] = 0
                    continue
                fit.contexts[mode] = planned.plan.sizes.max_seq_len
                if self.bandwidth and not fit.tokens_per_s:
                    fit.tokens_per_s = 1 / _seconds_for_a_token(planned, self.bandwidth)
            planned = plan_load(options, self._devices, self._free, reader)
            fit.context = planned.plan.sizes.max_seq_len
        except LoadError as error:
            fit.problem = str(error)
        except Exception as error:  # a header that no real model has must not sink the others
            fit.problem = f"It cannot be planned ({type(error).__name__}: {error})."
        return fit


def _cards_to_imagine(machine: Machine, real: list[torch.device]) -> list[tuple[str, int]]:
    """The name and the memory of each, or none if the real devices are meant as they are."""
    if machine.vram:
        return [(f"{size:g} GB card", int(size * GIB)) for size in machine.vram]
    if machine.as_if_empty and all(arch_of(it) and not uses_host_memory(it) for it in real):
        # Asking this opens no context, which would take memory from the model that is running.
        return [(name_of(it), torch.cuda.get_device_properties(it).total_memory) for it in real]
    return []


def _seconds_for_a_token(planned: LoadPlan, bandwidth: float) -> float:
    """How long a step reads weights for one reply: of a mixture's experts, only a share."""
    model, total = planned.main.model, 0.0
    unread = 1 - model.shape.expert_share
    # Each of a tensor split's n devices reads an nth of every layer, and all read at once.
    sharers = len(planned.main.parts) if planned.main.division else 1
    for kernels, layers, has_head in planned.main.parts:
        needs = measure(model, kernels, planned.chunk_size, planned.batch_size)
        read = sum(needs.layers[layers.start : layers.stop])
        read -= int(unread * size_of_experts(model, kernels, layers))
        total += read / sharers**2 + has_head * needs.head
    offload = planned.plan.offload
    return total / bandwidth + (
        offload.bytes_per_token / measured_host_bandwidth() if offload else 0
    )
