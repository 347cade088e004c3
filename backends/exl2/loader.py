"""From a model folder to a runner: read the shape, choose kernels, plan memory, move weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import NamedTuple

import torch

from backends.exl2.assembly import build_stage
from backends.exl2.blueprint import Blueprint
from backends.exl2.devices import name_of, on_device, plan_for, visible_devices
from backends.exl2.footprint import measure, size_of_experts, with_adapters, with_draft
from backends.exl2.kernels.choice import Kernels, choose_kernels
from backends.exl2.plan import Footprint, Sizes, round_up
from backends.exl2.runner import DecoderRunner
from common.loading import LoadOptions, ModelInfo
from common.progress import OnProgress

DEFAULT_BATCH_SIZE = 32


class Loaded(NamedTuple):
    runner: DecoderRunner
    info: ModelInfo
    draft: DecoderRunner | None = None


class _Part(NamedTuple):
    kernels: Kernels
    layers: range
    has_head: bool


@dataclass(frozen=True, slots=True)
class _Limits:
    sizes: Sizes
    chunk_size: int
    batch_size: int


def load(
    options: LoadOptions,
    on_progress: OnProgress = lambda loaded, modules: None,
    devices: Sequence[torch.device] = (),
) -> Loaded:
    """Progress counts each model's modules in turn, and a draft model's first."""
    devices = devices or visible_devices()
    draft_options = options.speculation.draft
    models = [Blueprint.read(each) for each in (options, draft_options) if each]
    context, layers = models[0].shape.context, models[0].shape.layers
    batch_size = options.max_batch_size or DEFAULT_BATCH_SIZE
    # Every running request must get its token in each step.
    chunk_size = round_up(max(min(options.chunk_size, options.max_seq_len or context), batch_size))

    @cache
    def kernels_on(index: int) -> list[Kernels]:
        with on_device(devices[index]):
            return [choose_kernels(devices[index], model, options) for model in models]

    def footprint_on(index: int) -> Footprint:
        pairs = zip(models, kernels_on(index), strict=True)
        main, *draft = (measure(*pair, chunk_size, batch_size) for pair in pairs)
        main = with_adapters(main, options.adapter_reserve)
        return with_draft(main, *draft) if draft else main

    plan = plan_for(devices, footprint_on, options, context)
    for model in models:
        model.check_context(plan.sizes.max_seq_len)
    limits = _Limits(plan.sizes, chunk_size, batch_size)
    draft = None
    if draft_options:
        kernels = kernels_on(plan.shares[-1].device.index)[1]
        whole = _Part(kernels, range(models[1].shape.layers), True)
        draft = _build(models[1], [whole], limits, on_progress)
    parts = [_Part(kernels_on(s.device.index)[0], s.layers, s.has_head) for s in plan.shares]
    runner, info, _ = _build(models[0], parts, limits, on_progress)
    extra_chunk = chunk_size if plan.spare_chunk_tokens >= chunk_size else 0
    room = [
        share.spare(extra_chunk) + len(share.layers) * options.adapter_reserve // layers
        for share in plan.shares
    ]
    runner.take_adapters(models[0].shape, options.adapter_slots, room)
    info = replace(
        info,
        rolling_context=options.rolling_context,
        idle_chunk_size=chunk_size + extra_chunk,
        draft=draft.info if draft else None,
    )
    return Loaded(runner, info, draft.runner if draft else None)


def _build(
    model: Blueprint, parts: list[_Part], limits: _Limits, on_progress: OnProgress
) -> Loaded:
    sizes, shape = limits.sizes, model.shape
    model, loaded = model.stretched(sizes.max_seq_len), count(1)
    stages, weight_bytes, cache_bytes, expert_bytes = [], 0, 0, 0
    for kernels, layers, has_head in parts:
        device = kernels.ops.device
        with on_device(device):
            before = _allocated(device)
            stage = build_stage(
                model,
                kernels,
                layers,
                has_head,
                sizes.cache_size,
                lambda: on_progress(next(loaded), shape.layers + 1),
            )
        stages.append(stage)
        expert_bytes += size_of_experts(model, kernels, layers)
        cache_bytes += (own := sum(2 * layer.attention.keys.nbytes for layer in stage.layers))
        if device.type == "cuda":
            weight_bytes += _allocated(device) - before - own
        else:
            needs = measure(model, kernels, limits.chunk_size, limits.batch_size)
            weight_bytes += sum(needs.layers[layers.start : layers.stop]) + has_head * needs.head
    info = ModelInfo(
        architecture=shape.name,
        max_seq_len=sizes.max_seq_len,
        cache_size=sizes.cache_size,
        chunk_size=limits.chunk_size,
        max_batch_size=limits.batch_size,
        vocab_size=shape.vocab_size,
        device=" + ".join(name_of(stage.ops.device) for stage in stages),
        kernel=parts[0].kernels.for_matrices(*model.weights.layers[0].qkv).name,
        weight_bytes=weight_bytes,
        rope_scale=model.rope_scale,
        rope_alpha=model.rope_alpha or 1,
        cache_mode=model.cache_mode,
        cache_bytes=cache_bytes,
        expert_bytes=expert_bytes,
        expert_share=shape.experts.per_token / shape.experts.count if shape.experts else 1.0,
    )
    return Loaded(DecoderRunner(stages, info, shape.hidden), info)


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
