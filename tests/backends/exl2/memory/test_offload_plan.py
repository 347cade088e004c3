"""What `offload` leaves in host memory, for a mixture of two layers on invented cards."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from backends.exl2.kernels.cpu.compiler import host_targets
from backends.exl2.memory import autosplit, offload
from backends.exl2.memory.load_plan import plan_load
from backends.exl2.memory.plan import GIB
from common.errors import LoadError, NoRoomError
from common.protocol.loading import LoadOptions
from tests.backends.exl2.cards import card, install
from tests.backends.exl2.factories import FIXTURES

pytestmark = pytest.mark.skipif(not host_targets(), reason="needs a CPU with AVX2 or NEON")
MIXTURE = LoadOptions(FIXTURES / "random-mixtral", 256, kernel="torch", offload=True)


@pytest.fixture
def plan_short_of(monkeypatch):
    """Plans on a card that lacks so many bytes for the whole model."""
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(autosplit, "headroom", lambda: 0)
    monkeypatch.setattr(offload, "measured_host_bandwidth", lambda: 1e6)

    def plan(missing, options=MIXTURE):
        (whole,) = plan_load(options, gpus := install(monkeypatch, card())).plan.shares
        return plan_load(options, gpus, [whole.needed - missing])

    return plan


def offloaded(planned):
    """By layer: the groups of matrices that are."""
    ((kernels, _, _),) = planned.main.parts
    return [
        [group for group in layer.groups if kernels.for_matrices(*group) is kernels.offload]
        for layer in planned.main.model.weights.layers
    ]


def test_as_little_leaves_as_will_do_and_experts_first(plan_short_of):
    planned = plan_short_of(0)
    assert planned.plan.offload is None and offloaded(planned) == [[], []]
    experts, missing, seen = planned.main.model.shape.experts.count, 0, []
    for _ in range(4):
        missing += planned.plan.shares[0].spare() + 1
        planned = plan_short_of(missing)
        seen.append([len(groups) for groups in offloaded(planned)])
        assert 0 < planned.main.offloaded_bytes < 1.5 * (missing + planned.plan.shares[0].spare())
    whole = experts + 2
    assert seen == [[0, experts], [experts, experts], [experts, whole], [whole, whole]]
    with pytest.raises(NoRoomError, match=r"lower bit rate or a smaller model.$"):
        plan_short_of(missing + planned.plan.shares[0].spare() + 1)


def test_the_log_says_what_went_where_and_the_speed_to_expect(plan_short_of, log):
    moved = plan_short_of(1).plan.offload
    experts = plan_short_of(0).main.model.shape.experts
    assert moved.bytes_per_token == moved.nbytes * experts.per_token // experts.count
    assert any("\nCPU " in line and "experts of 1-1" in line for line in log)
    (speed,) = (float(line.split("about ")[1].split()[0]) for line in log if "expect" in line)
    assert 0.4 < speed / (1e6 / moved.bytes_per_token) < 1


def test_the_refusal_names_the_setting_only_where_it_would_help(plan_short_of):
    options = replace(MIXTURE, offload=False)
    with pytest.raises(NoRoomError, match=r"set model.offload to auto"):
        plan_short_of(1, options)
    for options in options, MIXTURE:  # noqa: B020
        with pytest.raises(NoRoomError, match=r"smaller model.$"):
            plan_load(options, [torch.device("cpu")], [1])


def test_deterministic_is_refused_beside_it():
    with pytest.raises(LoadError, match=r"model\.deterministic and model\.offload cannot both"):
        plan_load(replace(MIXTURE, deterministic=True), [torch.device("cpu")], [1 << 30])


def test_too_little_ram_is_refused_with_numbers(plan_short_of, monkeypatch):
    monkeypatch.setattr(offload, "free_memory", lambda device: 1000)
    with pytest.raises(NoRoomError, match=r"of RAM beside its GPU memory, and 0.00 GiB is free"):
        plan_short_of(1)


def test_an_unset_context_keeps_a_useful_length_and_the_desktop_its_room(
    plan_short_of, monkeypatch
):
    monkeypatch.setattr(offload, "_USEFUL_CONTEXT", 512)
    unset = replace(MIXTURE, max_seq_len=None, chunk_size=256)
    (useful,) = plan_short_of(0, replace(unset, max_seq_len=512)).plan.shares
    gpus = install(monkeypatch, card())
    assert plan_load(unset, gpus, [useful.needed]).plan.offload is None
    plan = plan_load(unset, gpus, [useful.needed - 1]).plan
    assert plan.sizes.max_seq_len >= 512 and plan.offload.moves == 1
    monkeypatch.setattr(autosplit, "headroom", lambda: plan.shares[0].weights // 4)
    assert plan_load(unset, gpus, [useful.needed - 1]).plan.shares[0].beyond_headroom >= 0


def test_a_second_card_is_used_before_the_host(plan_short_of, monkeypatch):
    (whole,) = plan_short_of(0).plan.shares
    gpus, options = install(monkeypatch, card(), card()), replace(MIXTURE, autosplit_reserve=())
    plan = plan_load(options, gpus, [whole.needed - 1, GIB]).plan
    assert (plan.split, plan.offload) == ("layer", None)


def test_a_tensor_split_with_next_to_no_context_gives_way_to_it(plan_short_of, monkeypatch):
    gpus = install(monkeypatch, card(), card())
    options = replace(MIXTURE, chunk_size=256, tensor_parallel=True, autosplit_reserve=())
    free = [share.needed for share in plan_load(options, gpus).plan.shares]
    unset = replace(options, max_seq_len=None)
    plan = plan_load(replace(unset, offload=False), gpus, free).plan
    assert (plan.split, plan.sizes.max_seq_len) == ("tensor", 256)
    plan = plan_load(unset, gpus, free).plan
    assert plan.split != "tensor" and plan.offload
