"""Tensor splits of a model with the shape of Llama 3 70B, on invented cards."""

import random
from pathlib import Path

import pytest

from backends.exl2.memory.autosplit import plan_for
from backends.exl2.memory.plan import GIB, MIB
from backends.exl2.memory.tensor_plan import DivisibleBytes, TensorPlacer
from common.protocol.loading import LoadOptions
from tests.backends.exl2.cards import card, install
from tests.backends.exl2.memory.test_autosplit import P40
from tests.backends.exl2.memory.test_balance import RTX_3060
from tests.backends.exl2.memory.test_plan import CONTEXT, LAYER_WEIGHTS, seventy_b

BUNDLES, BLOCKS = 8, 224
MLP_WEIGHTS = 3 * 8192 * 28672


def plan_on(gpus, bits=4.0, max_seq_len=8192, **settings):
    parts = LAYER_WEIGHTS - MLP_WEIGHTS, MLP_WEIGHTS
    divisible = DivisibleBytes(*(int(80 * weights * bits / 8) for weights in parts))
    return plan_for(
        gpus,
        lambda index: seventy_b(bits),
        LoadOptions(Path(), max_seq_len, **settings),
        CONTEXT,
        tensor_placer_for=lambda some: TensorPlacer(
            BUNDLES, BLOCKS, dict.fromkeys(some, divisible)
        ),
    )


@pytest.mark.parametrize(
    ("cards", "bits", "settings", "shares"),
    [
        ([card()] * 2, 4.0, {}, [(4, 112), (4, 112)]),
        ([card()] * 3, 2.0, {}, [(3, 75), (3, 75), (2, 74)]),
        ([RTX_3060, card()], 2.75, {}, [(2, 62), (6, 162)]),
        ([card(), card(free_gib=11.5)], 2.75, {}, [(4, 149), (4, 75)]),
        ([card()] * 3, 4.0, {"gpu_split": (14, 0, 24)}, [(4, 95), (4, 129)]),
    ],
    ids=["equal", "all, though one would do", "by speed", "by memory", "as the user says"],
)
def test_shares_follow_speed_as_far_as_memory_allows(cards, bits, settings, shares, monkeypatch):
    found = plan_on(install(monkeypatch, *cards), bits, **settings)
    assert [(share.bundles, share.blocks) for share in found.shares] == shares


def test_any_plan_holds_each_part_once_and_leaves_the_reserve(monkeypatch):
    for chance in map(random.Random, range(20)):
        cards = [
            card(free_gib=chance.choice([11.5, 15, 23.5]), gb_per_s=chance.uniform(300, 1000))
            for _ in range(chance.randint(3, 8))
        ]
        reserve = tuple(chance.choice([0, 96, 1500]) for _ in cards)
        found = plan_on(
            install(monkeypatch, *cards), 2.0, cache_size="auto", autosplit_reserve=reserve
        )
        whole, shares = seventy_b(2.0), found.shares
        assert (found.split, len(shares)) == ("tensor", len(cards))
        assert sum(share.bundles for share in shares) == BUNDLES
        assert sum(share.blocks for share in shares) == BLOCKS
        weights = sum(share.weights for share in shares)
        assert weights == pytest.approx(sum(whole.layers) + whole.head)
        cache = sum(share.cache for share in shares)
        assert cache == pytest.approx(sum(whole.caches) * found.sizes.cache_size)
        for share, own, mib in zip(shares, cards, reserve, strict=True):
            assert own.free - share.needed >= mib * MIB


def test_a_card_too_small_for_a_share_leaves_a_layer_split(monkeypatch, warnings):
    found = plan_on(install(monkeypatch, card(), card(), card(free_gib=2)))
    assert found.split == "layer" and found.shares[0].weights > 15 * GIB
    assert "split by layer: the devices have too little memory" in warnings[0]


def test_an_old_card_gets_no_share(monkeypatch, warnings):
    def used(*cards):
        found = plan_on(install(monkeypatch, *cards), tensor_parallel=True)
        return found.split, [share.device.index for share in found.shares]

    assert used(card(), P40, card()) == ("tensor", [0, 2]) and not warnings
    assert used(P40, card()) == ("layer", [1, 0])
    assert "split by layer: only one GPU is as new as Turing" in warnings[0]
