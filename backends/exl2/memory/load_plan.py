"""All that a load decides before it reads a weight: the shapes, the kernels and the memory plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from loguru import logger

from backends.engine.scheduling.recurrent_states import batch_size_for
from backends.engine.speculation.depth import could_pay
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.kernels.choice import Kernels, choose_kernels, dtype_on
from backends.exl2.kernels.devices import on_device, uses_host_memory, visible_devices
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.memory.autosplit import plan_for
from backends.exl2.memory.footprint import (
    measure,
    with_adapters,
    with_draft,
    with_embedding,
    with_tower,
)
from backends.exl2.memory.plan import MemoryFootprint, Plan, round_up
from backends.exl2.memory.tensor_plan import TensorPlacer, division_in
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.shards import Division
from backends.exl2.vision.spec import TowerSpec, find_tower
from common.protocol.loading import DEFAULT_BATCH_SIZE, LoadOptions


class StagePlacement(NamedTuple):
    """What one device holds of a model."""

    kernels: Kernels
    layers: range
    has_head: bool


class ModelPlacement(NamedTuple):
    """A model, and its stage on each device."""

    model: ModelSpec
    parts: list[StagePlacement]
    division: Division | None = None  # in a tensor split, whose stages all have every layer


@dataclass(frozen=True, slots=True)
class LoadPlan:
    """Where the model and its draft model go, and the sizes that they run with."""

    main: ModelPlacement
    draft: ModelPlacement | None
    plan: Plan
    chunk_size: int
    batch_size: int
    tower: TowerSpec | None = None  # to load, on the first layer's device
    has_idle_tower: bool = False  # the folder has one that is left out


def plan_load(
    options: LoadOptions,
    devices: Sequence[torch.device] = (),
    free_bytes: Sequence[int] = (),
    reader: type[Checkpoint] = Checkpoint,
) -> LoadPlan:
    """Plans a load without reading a weight. Raises LoadError, as when the model does not fit.

    `free_bytes` stands for what each device has free, and `reader` reads the main model's folder.
    """
    devices = devices or visible_devices(options.devices)
    models = _read_models(options, devices[0], reader)
    context = models[0].shape.context
    batch_size = options.max_batch_size or DEFAULT_BATCH_SIZE
    # Every running request must get its token in each step.
    chunk_size = round_up(max(min(options.chunk_size, options.max_seq_len or context), batch_size))

    @cache
    def kernels_on(index: int) -> list[Kernels]:
        with on_device(devices[index]):
            return [choose_kernels(devices[index], model, options) for model in models]

    def footprint_on(index: int) -> MemoryFootprint:
        footprints = []
        for model, kernels in zip(models, kernels_on(index), strict=True):
            footprint = measure(model, kernels, chunk_size, batch_size)
            if uses_host_memory(devices[index]) or not options.pin_embedding:
                footprint = with_embedding(footprint, model.weights.table_bytes)
            footprints.append(footprint)
        main, *draft = footprints
        main = with_adapters(main, options.adapter_reserve)
        return with_draft(main, *draft) if draft else main

    def seeing_on(index: int) -> MemoryFootprint:
        assert tower
        device = devices[index]
        return with_tower(footprint_on(index), tower.size(device), tower.peak(device, chunk_size))

    def tensor_placer_for(indices: list[int]) -> TensorPlacer | None:
        if not options.tensor_parallel:
            return None
        return TensorPlacer.of(models[0], {index: kernels_on(index)[0] for index in indices})

    tower = find_tower(options, models[0].shape, reader)
    needed_on = seeing_on if tower and options.vision else footprint_on
    wished_on = seeing_on if tower and options.vision is None else None
    plan = plan_for(devices, needed_on, options, context, free_bytes, wished_on, tensor_placer_for)
    sees = plan.shares[0].device.footprint.encoding > 0
    if wished_on and not sees:
        logger.info("The vision tower is left out, or the cache would shrink (see model.vision).")
    if plan.sizes.states:
        batch_size = min(batch_size, batch_size_for(plan.sizes.states))
    for model in models:
        model.check_context(plan.sizes.max_seq_len)
    parts = [
        StagePlacement(kernels_on(s.device.index)[0], s.layers, s.has_head) for s in plan.shares
    ]
    draft = None
    if models[1:]:
        kernels = kernels_on(plan.shares[-1].device.index)[1]
        draft = ModelPlacement(
            models[1], [StagePlacement(kernels, range(models[1].shape.layers), True)]
        )
    main = ModelPlacement(models[0], parts, division_in(plan))
    is_idle = tower is not None and not sees
    return LoadPlan(main, draft, plan, chunk_size, batch_size, tower if sees else None, is_idle)


def _read_models(
    options: LoadOptions, device: torch.device, reader: type[Checkpoint]
) -> list[ModelSpec]:
    """The model, and then its draft model if it has one that could save time."""
    main = ModelSpec.read(options, reader)
    if not options.speculation.draft:
        return [main]
    draft = ModelSpec.read(options.speculation.draft)
    share = _weight_bytes(draft, device) / _weight_bytes(main, device)
    if could_pay(share):
        return [main, draft]
    logger.warning(
        "The draft model is {:.0%} of the main one's size, too large to save time, so it is not "
        "loaded. Choose a smaller one.",
        share,
    )
    return [main]


def _weight_bytes(model: ModelSpec, device: torch.device) -> int:
    """About how large the model's matrices are on the device, whichever kernel takes them."""
    kernel = TorchKernel(device, dtype_on(device))
    layers = (matrix for layer in model.weights.layers for matrix in layer.matrices)
    return sum(map(kernel.size, (model.weights.head, *layers)))
