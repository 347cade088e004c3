"""The exchanges of a tensor split against their twins. On a GPU, each rank has a stream."""

import random
from functools import partial

import pytest
import torch

from backends.exl2.kernels.cuda import exchange as cuda_exchange
from backends.exl2.kernels.cuda.exchange import CudaExchange
from backends.exl2.kernels.devices import synchronise
from backends.exl2.kernels.exchange import Exchange
from tests.backends.exl2.kernels.conftest import LAUNCHERS

WIDTHS = [64, 8, 136]  # of each rank's rows in `all_to_all`


def dawdle(device):
    """Holds up the current stream, now and then, for up to about a millisecond."""
    if device.type == "cuda" and random.random() < 0.3:
        torch.cuda._sleep(random.randrange(2_000_000))


def random_places():
    """For each rank: where it wants some of the columns that all have."""
    owned = [(rank, column) for rank, width in enumerate(WIDTHS) for column in range(width)]
    random.shuffle(owned)
    places = torch.full((len(WIDTHS), len(WIDTHS), max(WIDTHS)), -1, dtype=torch.int32)
    for own, width in zip(places, WIDTHS, strict=True):
        for target in range(width):
            own[owned.pop()] = target
    return places


def exchanged(exchange, device, steps, places):
    """Each rank's results. Those of a step are its sum, and its traded columns."""

    def job(rank, inputs, places):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            results = []
            for summed, traded in inputs:
                dawdle(device)
                results.append(exchange.all_reduce(rank, summed))
                dawdle(device)
                results.append(exchange.all_to_all(rank, traded, places))
            return results

    jobs = [
        partial(job, rank, [[x.to(device) for x in step[rank]] for step in steps], own.to(device))
        for rank, own in enumerate(places)
    ]
    results = exchange.lockstep.run(jobs)
    synchronise([device])
    return [result.cpu() for own in results for result in own]


@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
def test_every_rank_gets_the_bits_that_torch_gives(launcher, monkeypatch):
    random.seed(0)
    monkeypatch.setattr(cuda_exchange, "_BOARD_ROWS", 18)
    exchange, places = CudaExchange([launcher] * 3, 256), random_places()
    exchange._board.fill_(torch.nan)
    sizes = [1, 19, 2] if launcher.device.type == "cpu" else random.choices(range(1, 50), k=300)
    steps = [
        [(torch.randn(rows, 256).half(), torch.randn(rows, width).half()) for width in WIDTHS]
        for rows in sizes
    ]
    steps[0][0][0][0, :2] = steps[0][1][0][0, 1] = torch.inf  # which must saturate
    found = exchanged(exchange, launcher.device, steps, places)
    expected = exchanged(Exchange(3), torch.device("cpu"), steps, places)
    assert all(map(torch.equal, found, expected)) and found[0].isfinite().all()


def test_a_rank_gives_up_on_one_that_never_posts(emulated_hopper):
    exchange, x = CudaExchange([emulated_hopper] * 3, 8), torch.ones(1, 8).half()
    with exchange.rehearsal():
        assert exchange.all_reduce(0, x).shape == x.shape
    with pytest.raises(AssertionError):  # which is how the emulator reports a kernel's fault
        exchange.all_reduce(0, x)
