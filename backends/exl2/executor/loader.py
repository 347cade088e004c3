"""From a model folder to a runner: moves the weights to where the load plan puts them."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
from loguru import logger

from backends.engine.speculation.draft_states import DRAFT_STATES
from backends.exl2.drafting.taps import tapped
from backends.exl2.executor.context_shift import most_shifts
from backends.exl2.executor.head_loader import load_head
from backends.exl2.executor.model_runner import ModelRunner
from backends.exl2.executor.tensor_parallel import TensorParallelRunner, with_kernels_for_shards
from backends.exl2.executor.tier_setup import open_tiers
from backends.exl2.kernels.cuda.launcher import CannotPin
from backends.exl2.kernels.devices import name_of, on_device
from backends.exl2.memory.footprint import measure, size_of_experts
from backends.exl2.memory.load_plan import LoadPlan, ModelPlacement, plan_load
from backends.exl2.memory.plan import Sizes
from backends.exl2.memory.window_cache import widest
from backends.exl2.model.builder import build_stage
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.shards import Shard
from backends.exl2.vision.loading import load_vision
from backends.exl2.vision.step_images import Vision
from common.errors import LoadError
from common.protocol.loading import LoadOptions, ModelInfo
from common.runtime.heap import collector_paused
from common.runtime.progress import OnProgress
from common.storage.stamps import stamp_of


class Loaded(NamedTuple):
    """A model that is ready to run, with its draft model or head if it has one."""

    runner: ModelRunner
    info: ModelInfo
    draft: ModelRunner | None = None


def load(
    options: LoadOptions,
    on_progress: OnProgress = lambda loaded, modules: None,
    devices: Sequence[torch.device] = (),
) -> Loaded:
    """Loads the model, after its draft model. Progress counts each in turn. Raises LoadError.

    The result keeps no view of the files, so they may change or go while it runs.
    """
    folders = [each.folder for each in (options, options.speculation.draft) if each]
    # The collector would scan the views of a hundred thousand tensors again and again.
    with _unchanged(folders), collector_paused():
        try:
            return _load(options, on_progress, devices)
        except CannotPin as error:
            logger.warning("Host memory cannot be pinned ({}): the GPU takes the embedding.", error)
        gc.collect()
        torch.cuda.empty_cache()  # so that the new plan finds the first attempt's memory free
        return _load(replace(options, pin_embedding=False), on_progress, devices)


@contextmanager
def _unchanged(folders: list[Path]) -> Iterator[None]:
    """Raises LoadError if a weight file is written meanwhile: the model would be part of each."""

    before = stamp_of(*folders)
    yield
    for path, *_ in sorted(before ^ stamp_of(*folders)):
        if path.suffix == ".safetensors":
            raise LoadError(f"{path} changed during the load. Load it again once it is whole.")


def _load(options: LoadOptions, on_progress: OnProgress, devices: Sequence[torch.device]) -> Loaded:
    planned = plan_load(options, devices)
    plan, chunk_size, shape = planned.plan, planned.chunk_size, planned.main.model.shape
    draft, draft_info = _load_draft_model(planned, on_progress)
    if options.speculation.draft and not draft:
        on_progress(1, 1)  # it is left out, or a head that comes last, so its count ends here
    first_device = planned.main.parts[0].kernels.ops.device
    vision = load_vision(planned.tower, first_device) if planned.tower else None
    main = with_kernels_for_shards(planned.main, options)
    runner, info, _ = _build(main, planned, plan.sizes, on_progress, vision)
    if head := planned.draft_head:
        draft = load_head(head, planned, runner, info)
        draft_info, info = draft.info, replace(info, draft_head=head.kind)
    # A double chunk would push every other chat out of a window cache.
    may_double = plan.spare_chunk_tokens >= chunk_size and not info.window_cache_size
    extra_chunk = chunk_size if may_double else 0
    room = [
        share.spare(extra_chunk) + len(share.layers) * options.adapter_reserve // shape.layers
        for share in plan.shares
    ]
    runner.take_adapters(shape, options.adapter_slots, room)
    cached = [*runner.stages, *(draft.stages if draft and head else ())]
    runner.movers = open_tiers(options, planned.main.model, info, cached)
    if options.shares_memory:
        for part, share in zip(planned.main.parts, plan.shares, strict=True):
            for_extra_chunk = extra_chunk * share.device.footprint.working_per_chunk_token
            _set_aside(part.kernels.ops.device, share.working + for_extra_chunk)
    info = replace(
        info,
        rolling_context=options.rolling_context,
        idle_chunk_size=chunk_size + extra_chunk,
        draft=draft_info,
        vision=vision.layout.for_context(info.max_seq_len) if vision else None,
        has_idle_tower=planned.has_idle_tower,
    )
    return Loaded(runner, info, draft)


def _load_draft_model(
    planned: LoadPlan, on_progress: OnProgress
) -> tuple[ModelRunner, ModelInfo] | tuple[None, None]:
    if not planned.draft or planned.draft_head:
        return None, None
    # It lags behind the main model, so it keeps every token, in the main pool's pages.
    states = DRAFT_STATES if planned.draft.model.shape.recurrent_layers else 0
    whole = replace(planned.plan.sizes, window_cache_size=0, states=states)
    return _build(planned.draft, planned, whole, on_progress)[:2]


def _build(
    placement: ModelPlacement,
    planned: LoadPlan,
    sizes: Sizes,
    on_progress: OnProgress,
    vision: Vision | None = None,
) -> Loaded:
    model = placement.model.stretched(sizes.max_seq_len)
    placement, hidden = placement._replace(model=model), model.shape.hidden
    taps = planned.draft_head.taps if planned.draft_head else ()
    stages, gpu_bytes = _build_stages(placement, sizes, taps, on_progress)
    info = _describe(placement, planned, sizes, stages, gpu_bytes)
    if division := placement.division:
        shards = [Shard.of(model, division, rank) for rank in range(len(stages))]
        return Loaded(TensorParallelRunner(shards, stages, info, vision), info)
    return Loaded(ModelRunner(stages, info, (1 + len(taps)) * hidden, vision), info)


def _build_stages(
    placement: ModelPlacement, sizes: Sizes, taps: Sequence[int], on_progress: OnProgress
) -> tuple[list[Stage], int]:
    """Each device's stage, and the bytes that their weights have taken on GPUs."""
    model, division, loaded = placement.model, placement.division, count(1)
    modules = 1 + sum(len(part.layers) for part in placement.parts)
    stages, gpu_bytes = list[Stage](), 0
    for index, (kernels, layers, has_head) in enumerate(placement.parts):
        with on_device(device := kernels.ops.device):
            before = _allocated(device)
            stage = build_stage(
                Shard.of(model, division, index) if division else model,
                kernels,
                layers,
                has_head,
                sizes.cache_size,
                lambda: on_progress(next(loaded), modules),
                sizes.window_cache_size,
                sizes.states,
            )
        stages.append(tapped(stage, layers.start, taps, model.shape.hidden) if taps else stage)
        if device.type == "cuda":
            gpu_bytes += _allocated(device) - before - stage.cache_bytes
        if division:
            model = _with_table_of(stage, model)
    return stages, gpu_bytes


def _describe(
    placement: ModelPlacement, planned: LoadPlan, sizes: Sizes, stages: list[Stage], gpu_bytes: int
) -> ModelInfo:
    model, shape = placement.model, placement.model.shape
    cpu_bytes = expert_bytes = 0
    # Every part of a tensor split lists all the layers, so one stands for all.
    for kernels, layers, has_head in placement.parts[-1 if placement.division else 0 :]:
        expert_bytes += size_of_experts(model, kernels, layers)
        if kernels.ops.device.type != "cuda":
            needs = measure(model, kernels, planned.chunk_size, planned.batch_size)
            cpu_bytes += sum(needs.layers[layers.start : layers.stop]) + has_head * needs.head
    state_bytes = sum(own.nbytes for stage in stages for own in stage.states)
    return ModelInfo(
        architecture=shape.name,
        max_seq_len=sizes.max_seq_len,
        cache_size=sizes.cache_size,
        chunk_size=planned.chunk_size,
        max_batch_size=planned.batch_size,
        vocab_size=shape.vocab_size,
        device=" + ".join(name_of(stage.ops.device) for stage in stages),
        kernel=placement.parts[0].kernels.for_matrices(*model.weights.layers[0].qkv).name,
        weight_bytes=gpu_bytes + cpu_bytes,
        rope_scale=model.rope_scale,
        rope_alpha=model.rope_alpha or 1,
        cache_mode=model.cache_mode,
        cache_bytes=sum(stage.cache_bytes for stage in stages) - state_bytes,
        expert_bytes=expert_bytes,
        expert_share=shape.expert_share,
        window_cache_size=sizes.window_cache_size,
        sliding_window=widest(shape.windows),
        states=sizes.states,
        state_bytes=state_bytes,
        most_shifts=0 if sizes.window_cache_size or sizes.states else most_shifts(model),
        split="tensor" if placement.division else "layer" if stages[1:] else "none",
        deterministic=placement.parts[0].kernels.is_deterministic,
        offloaded_bytes=placement.offloaded_bytes,
    )


def _with_table_of(stage: Stage, model: ModelSpec) -> ModelSpec:
    """The model with the stage's embedding table, if that is pinned: all GPUs can read it."""
    if not (stage.embedding and stage.embedding.table.is_pinned()):
        return model
    return replace(model, weights=replace(model.weights, embedding=stage.embedding.table))


def _set_aside(device: torch.device, size: int) -> None:
    """Has torch's allocator take so many bytes now, which it keeps for this process's later use.
    The plan of a model that loads later would count them as free."""
    if device.type == "cuda":
        with suppress(torch.OutOfMemoryError):  # then there is no room for another model either
            torch.empty(size, dtype=torch.uint8, device=device)


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
