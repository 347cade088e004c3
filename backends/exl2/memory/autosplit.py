"""Splits a model over as few of the visible devices as will hold it."""

import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from loguru import logger

from backends.engine.scheduling.recurrent_states import batch_size_for
from backends.exl2.kernels.devices import (
    bandwidth_of,
    free_share,
    is_old,
    name_of,
    open_card,
    torch_has_dropped,
)
from backends.exl2.memory.balance import balanced
from backends.exl2.memory.plan import (
    GIB,
    Device,
    MemoryFootprint,
    Placer,
    Plan,
    describe,
    limited,
    make_plan,
    place,
    usable,
)
from backends.exl2.memory.tensor_plan import warn_of_layer_split
from common.errors import LoadError, NoRoomError
from common.protocol.loading import LoadOptions


def plan_for(
    devices: Sequence[torch.device],
    footprint_on: Callable[[int], MemoryFootprint],
    options: LoadOptions,
    native_context: int,
    free_bytes: Sequence[int] = (),
    fuller_footprint_on: Callable[[int], MemoryFootprint] | None = None,
    tensor_placer_for: Callable[[list[int]], Placer | None] | None = None,
    relieve: Callable[[list[Device]], list[Device]] | None = None,
) -> Plan:
    """Plans the model's memory on these devices, and logs the plan. Raises LoadError.

    It opens one more GPU only while the model wants more, since opening one costs memory on it.
    A GPU that would slow the others is opened only if the model cannot load without it.
    `free_bytes` stands for what each has free. The fuller footprint is taken if no size shrinks.
    If `tensor_placer_for` gives a placer for all the devices, that is tried first.
    As a last resort, `relieve` offloads what all the devices cannot hold.
    """
    count, indices = len(devices), usable(len(devices), options)
    if count == 1 and devices[0].type == "cuda":
        logger.info("There is one GPU, so the model is not split and no memory is reserved.")
    elif count > 1 and any(options.gpu_split[:count]):
        logger.info("model.gpu_split is set, so autosplit_reserve is not used.")

    old = [] if any(options.gpu_split[:count]) else _slower_than_the_rest(devices, indices)
    order = [index for index in indices if index not in old]
    order += [index for index in old if not torch_has_dropped(devices[index])]

    @cache
    def open_device(index: int) -> Device:
        open_card(devices[index])
        footprint = footprint_on(index)
        free = free_bytes[index] if free_bytes else free_share(devices, index)
        speed = bandwidth_of(devices[index]) if count > 1 else 1
        device = Device(index, free, footprint, headroom=headroom(), bandwidth=speed)
        return limited(replace(device, is_shared=options.shares_memory), count, options)

    def plan_on(some: list[int], placer: Placer) -> Plan:
        opened = [*map(open_device, some)]
        if relieve and some == order and placer is place:
            opened = relieve(opened)
        plan = make_plan(opened, options, native_context, placer)
        if fuller_footprint_on:
            fuller = [replace(each, footprint=fuller_footprint_on(each.index)) for each in opened]
            with suppress(LoadError):
                if (
                    other := make_plan(fuller, options, native_context, placer)
                ).sizes == plan.sizes:
                    return other
        return plan

    def by_layer() -> Plan:
        for used, following in enumerate(order[1:], start=1):
            with suppress(NoRoomError):
                plan = plan_on(order[:used], place)
                if following in old or not (plan.shrunk or options.cache_size == "auto"):
                    return plan
        return plan_on(order, place)

    def by_tensor() -> Plan | None:
        peers = [index for index in order if index not in old]
        if options.tensor_parallel and order[1:] and not peers[1:]:
            warn_of_layer_split("only one GPU is as new as Turing")
        if not (tensor_placer_for and peers[1:] and (placer := tensor_placer_for(peers))):
            return None
        with suppress(NoRoomError):
            plan = plan_on(peers, placer)
            if not (relieve and plan.is_cramped):  # only a layer split can offload
                return plan
        warn_of_layer_split("the devices have too little memory for their shares")
        return None

    plan = by_tensor() or by_layer()
    # The user's own split stands, and an old card gets no more than it must.
    is_fixed = any(options.gpu_split[:count]) or any(it.device.index in old for it in plan.shares)
    if plan.split == "layer" and not is_fixed:
        plan = balanced(plan)
    if plan.shrunk:
        logger.warning("The model's own context of {} tokens does not fit.", native_context)
    in_use = [share.device.index for share in plan.shares]
    logger.info(
        "max_seq_len is {} and cache_size is {}.\n{}",
        plan.sizes.max_seq_len,
        plan.sizes.cache_size,
        describe(plan, {index: f"{index}: {name_of(devices[index])}" for index in in_use}),
    )
    if size := plan.sizes.window_cache_size:
        logger.info("The sliding-window layers hold {} tokens (model.window_cache_size).", size)
    if states := plan.sizes.states:
        logger.info(
            "The cache includes {} recurrent states, enough for {} replies at once "
            "(model.max_batch_size).",
            states,
            options.max_batch_size or batch_size_for(states),
        )
    return plan


def headroom() -> int:
    """The bytes that a size of our own choosing leaves free, for a desktop to grow into.

    On Windows, and so in WSL, the driver answers a full card by moving memory to RAM in silence.
    """
    on_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    return GIB if on_windows else GIB // 2


def _slower_than_the_rest(devices: Sequence[torch.device], indices: list[int]) -> list[int]:
    """The old cards, if there are others. One would turn CUDA graphs off for all."""
    old = [index for index in indices if is_old(devices[index])]
    if len(old) == len(indices):
        return []
    for index in old:
        logger.info(
            "GPU {}, the {}, is older than Turing. {}",
            index,
            name_of(devices[index]),
            "This build of torch has no code for it, so it is left out."
            if torch_has_dropped(devices[index])
            else "It is used only if the model needs it to load, or model.gpu_split asks for it.",
        )
    return old
