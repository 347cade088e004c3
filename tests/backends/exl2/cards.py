"""Invented GPUs, for code that only asks torch about them."""

from types import SimpleNamespace

import torch

from backends.exl2.memory.plan import GIB


def card(name="GeForce RTX 3090", arch=86, free_gib=23.5, is_integrated=False, gb_per_s=936):
    major, minor = divmod(arch, 10)
    return SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        free=int(free_gib * GIB),
        is_integrated=is_integrated,
        memory_clock_rate=gb_per_s * 1e6 / 96,
        memory_bus_width=384,
    )


def install(monkeypatch, *cards, built_for=("sm_60", "sm_70", "sm_75", "sm_90a")):
    """Makes torch see these cards, and returns them as devices."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda it: cards[it.index])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda it: (cards[it.index].free, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: [*built_for, "compute_90"])
    return [torch.device("cuda", index) for index in range(len(cards))]
