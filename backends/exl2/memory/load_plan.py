"""All that a load decides before it reads a weight: the shapes, the kernels and the memory plan."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from loguru import logger

from backends.engine.scheduling.recurrent_states import batch_size_for
from backends.engine.speculation.depth import could_pay
from backends.exl2.drafting import DraftHeadSpec, read_draft
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.kernels.choice import Kernels, choose_kernels, dtype_on
from backends.exl2.kernels.devices import on_device, uses_host_memory, visible_devices
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.memory.autosplit import plan_for
from backends.exl2.memory.footprint import (
    measure,
    measure_head,
    with_adapters,
    with_draft,
    with_embedding,
    with_taps,
    with_tower,
)
from backends.exl2.memory.plan import MemoryFootprint, Plan, round_up
from backends.exl2.memory.tensor_plan import TensorPlacer, division_in
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.shards import Division
from backends.exl2.vision.spec import TowerSpec, find_tower
from common.errors import LoadError, NoRoomError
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
    offloaded_bytes: int = 0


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
    draft_head: DraftHeadSpec | None = None  # if `draft` is the layers of one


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
    if options.deterministic and options.offload:
        raise LoadError(
            "model.deterministic and model.offload cannot both be on: a step's length "
            "decides whether offloaded weights meet the CPU or the GPU, which round differently."
        )
    main = ModelSpec.read(options, reader)
    if options.deterministic and main.shape.latent:
        raise LoadError(
            "model.deterministic cannot be kept with latent attention, two of whose products "
            "round by the step's length. Turn it off to load this model."
        )
    draft = _read_useful_draft(options, main, devices[0])
    plan_with = partial(_plan, options, devices, free_bytes, reader, main)
    if not draft or options.speculation.draft or options.speculation.mtp:
        return plan_with(draft)
    with suppress(NoRoomError):
        planned = plan_with(draft)
        # In host memory, each guess that is checked would read experts of its own.
        if not (planned.plan.is_cramped or planned.plan.offload):
            return planned
    logger.info("There is too little memory for the MTP head, so the load is planned without it.")
    return plan_with(None)


def _plan(
    options: LoadOptions,
    devices: Sequence[torch.device],
    free_bytes: Sequence[int],
    reader: type[Checkpoint],
    main: ModelSpec,
    draft: ModelSpec | DraftHeadSpec | None,
) -> LoadPlan:
    head = draft if isinstance(draft, DraftHeadSpec) else None
    models = [main, _layers_of(draft)] if draft else [main]
    context = main.shape.context
    batch_size = options.max_batch_size or DEFAULT_BATCH_SIZE
    # Every running request must get its token in each step.
    chunk_size = round_up(max(min(options.chunk_size, options.max_seq_len or context), batch_size))

    @cache
    def kernels_on(index: int) -> list[Kernels]:
        with on_device(devices[index]):
            return [choose_kernels(devices[index], model, options) for model in models]

    @cache
    def footprint_on(index: int) -> MemoryFootprint:
        kernels, sizes = kernels_on(index), (chunk_size, batch_size)
        holds_tables = uses_host_memory(devices[index]) or not options.pin_embedding
        needs = with_adapters(measure(main, kernels[0], *sizes), options.adapter_reserve)
        needs = with_embedding(needs, holds_tables * main.weights.table_bytes)
        needs = replace(needs, can_offload=not uses_host_memory(devices[index]))
        if head:
            needs = with_taps(needs, len(head.taps) * main.shape.hidden, chunk_size)
            own = measure_head(head, main, kernels[1], *sizes)
            holds_tables &= len(devices) > 1 or not head.shares_embedding(main)
        elif draft:
            own = measure(models[1], kernels[1], *sizes)
        else:
            return needs
        return with_draft(needs, with_embedding(own, holds_tables * models[1].weights.table_bytes))

    def seeing_on(index: int) -> MemoryFootprint:
        assert tower
        device = devices[index]
        return with_tower(footprint_on(index), tower.size(device), tower.peak(device, chunk_size))

    def tensor_placer_for(indices: list[int]) -> TensorPlacer | None:
        if not options.tensor_parallel:
            return None
        return TensorPlacer.of(main, {index: kernels_on(index)[0] for index in indices})

    tower = find_tower(options, main.shape, reader)
    needed_on = seeing_on if tower and options.vision else footprint_on
    wished_on = seeing_on if tower and options.vision is None else None
    offloader = None
    if options.offload and not any(map(uses_host_memory, devices)):
        from backends.exl2.memory.offload import Offloader  # it imports LLVM

        offloader = Offloader(main, lambda index: kernels_on(index)[0], options)
    relieve = offloader.relieved if offloader else None
    plan = plan_for(
        devices, needed_on, options, context, free_bytes, wished_on, tensor_placer_for, relieve
    )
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
    drafter = None
    if models[1:]:
        kernels = kernels_on(plan.shares[-1].device.index)[1]
        drafter = ModelPlacement(
            models[1], [StagePlacement(kernels, range(models[1].shape.layers), True)]
        )
    if head:
        _check_caches_are_near(head, plan)
    placed = ModelPlacement(main, parts, division_in(plan))
    if offloader and plan.offload:
        offloader.check(plan)
        parts = [
            StagePlacement(offloader.kernels_for(s), s.layers, s.has_head) for s in plan.shares
        ]
        placed = ModelPlacement(main, parts, offloaded_bytes=plan.offload.nbytes)
    is_idle = tower is not None and not sees
    tower = tower if sees else None
    return LoadPlan(placed, drafter, plan, chunk_size, batch_size, tower, is_idle, head)


def _read_useful_draft(
    options: LoadOptions, main: ModelSpec, device: torch.device
) -> ModelSpec | DraftHeadSpec | None:
    """The draft model or head, if there is one that could save time, or `mtp` insists on it."""
    draft = read_draft(options, main)
    if draft is None or options.speculation.mtp:
        return draft
    if not options.speculation.draft and device.type == "cpu" and main.shape.experts:
        logger.info("The MTP head is left out: on a CPU, each guess would cost experts of its own.")
        return None
    share = _weight_bytes(_layers_of(draft), device) / _weight_bytes(main, device)
    if could_pay(share):
        return draft
    if options.speculation.draft:
        logger.warning(
            "The draft model is {:.0%} of the main one's size, too large to save time, so it is "
            "not loaded. Choose a smaller one.",
            share,
        )
    else:
        logger.info("The MTP head is left out: a guess would read {:.0%} of the weights.", share)
    return None


def _layers_of(draft: ModelSpec | DraftHeadSpec) -> ModelSpec:
    return draft.model if isinstance(draft, DraftHeadSpec) else draft


def _check_caches_are_near(head: DraftHeadSpec, plan: Plan) -> None:
    """Raises LoadError unless the last device has, whole, those of the model's that it reads."""
    near = () if plan.split == "tensor" else plan.shares[-1].layers
    if far := head.borrowed_layers.difference(near):
        raise LoadError(
            f"The assistant reads the cache of the model's layer {min(far)}, which must be whole "
            "on the last GPU. Turn model.tensor_parallel off, or give that GPU more layers in "
            "model.gpu_split."
        )


def _weight_bytes(model: ModelSpec, device: torch.device) -> int:
    """About how large the model's matrices are on the device, with its fastest kernel."""
    kernel = TorchKernel(device, dtype_on(device))
    layers = (matrix for layer in model.weights.layers for matrix in layer.matrices)
    matrices = model.weights.head, *layers
    return sum(it.nbytes if it.is_quantised else kernel.size(it) for it in matrices)
