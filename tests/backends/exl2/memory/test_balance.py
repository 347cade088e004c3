"""Layer splits of a model with the shape of Llama 3 70B, on invented cards."""

import pytest

from tests.backends.exl2.cards import card, install
from tests.backends.exl2.memory.test_autosplit import plan_on
from tests.backends.exl2.memory.test_plan import layer_counts, plan

RTX_3060 = card("RTX 3060", free_gib=11.5, gb_per_s=360)


@pytest.mark.parametrize(
    ("cards", "bits", "settings", "counts"),
    [
        ([card()] * 2, 4.0, {}, [40, 40]),
        ([card()] * 3, 4.0, {}, [40, 40]),
        ([card()] * 3, 6.0, {}, [27, 27, 26]),
        ([card(), card(free_gib=11.5)], 2.75, {}, [50, 30]),
        ([RTX_3060, card()], 2.75, {}, [22, 58]),
        ([card()] * 2, 4.0, {"gpu_split": (20, 24)}, [50, 30]),
    ],
    ids=["equal", "one to spare", "three", "by memory", "by speed", "as the user says"],
)
def test_the_cards_that_are_needed_take_equal_times(cards, bits, settings, counts, monkeypatch):
    found = plan_on(install(monkeypatch, *cards), bits, max_seq_len=8192, **settings)
    assert [*layer_counts(found).values()] == counts
    assert all(share.fits for share in found.shares)


def test_replies_lose_at_most_a_tenth_to_a_slower_card(monkeypatch):
    def reply_time(found):
        return found.shares[0].weights / 936 + found.shares[1].weights / 360

    filled = plan([23.5, 11.5], 2.75, max_seq_len=8192)
    found = plan_on(install(monkeypatch, card(), RTX_3060), 2.75, max_seq_len=8192)
    assert 1.05 < reply_time(found) / reply_time(filled) <= 1.1


def test_the_context_gives_nothing_up_for_it(monkeypatch):
    found = plan_on(install(monkeypatch, card(), card(free_gib=20)))
    assert found.sizes == plan([23.5, 20], headroom=found.shares[0].device.headroom).sizes
    assert all(share.beyond_headroom >= 0 for share in found.shares)
