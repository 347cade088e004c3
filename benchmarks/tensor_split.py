"""Times, on one GPU, a card's share of a tensor split of the 70B shape, and an exchange.

usage: tensor_split.py FOLDER [LAYERS]   (so many of its layers are written there: 4 unless given)

A step runs those layers over and over, 80 in all, and then the head. It has 512 tokens of context
in each stream, and no sampler. None of this is a speed of two cards.
"""

import gc
import sys
from array import array
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from make_model import SHAPES, write_model

from backends.engine.scheduling.pages import pages_for
from backends.engine.scheduling.step import Chunk, SchedulerOutput
from backends.exl2.executor.loader import load
from backends.exl2.executor.model_runner import ModelRunner
from backends.exl2.kernels.cuda.exchange import CudaExchange
from backends.exl2.kernels.cuda.launcher import open_launcher
from common.protocol.loading import LoadOptions

SHAPE, GPU = SHAPES["70b"], torch.device("cuda:0")
STREAMS, CONTEXT, EXCHANGES, REPEATS = (1, 8), 512, 100, 5


def milliseconds(work):
    """The least of three means."""
    times = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # so that the host is ahead
        start.record()
        for _ in range(REPEATS):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / REPEATS)
    return min(times)


def step_of(streams):
    pages = pages_for(CONTEXT)
    tables = [array("i", range(index * pages, (index + 1) * pages)) for index in range(streams)]
    return SchedulerOutput(
        tuple(Chunk(0, CONTEXT - 1, CONTEXT, array("i", [0]), own, True) for own in tables)
    )


def step_times(stage, info):
    """The milliseconds of a step, by its streams."""
    for attention in stage.attention:
        attention.keys.normal_(), attention.values.normal_()
    deep = replace(stage, layers=[*islice(cycle(stage.layers), SHAPE.layers)])
    runner = ModelRunner([deep], info, SHAPE.hidden)

    def run(step):
        runner.logits(runner.execute(step, None))

    return {streams: milliseconds(partial(run, step_of(streams))) for streams in STREAMS}


def whole_times(options):
    runner, info, _ = load(options, devices=[GPU])
    return step_times(runner.stages[0], info)


def share_times(options):
    """Of the card with the head: without exchanges, and with them but never kept waiting."""
    runner, info, _ = load(replace(options, tensor_parallel=True), devices=[GPU] * 2)
    rank = runner.ranks[-1]
    with rank.exchange.rehearsal():
        return step_times(rank.stage, info), step_times(runner.stages[-1], info)


def round_trip(rows):
    """The microseconds of a sum between two streams, through host memory."""
    exchange = CudaExchange([open_launcher(GPU) for _ in range(2)], SHAPE.hidden)
    x = torch.zeros(rows, SHAPE.hidden, dtype=torch.half, device=GPU)
    graphs, side = [torch.cuda.CUDAGraph() for _ in range(2)], torch.cuda.Stream()
    with exchange.rehearsal():
        for rank, graph in enumerate(graphs):
            exchange.all_reduce(rank, x)
            with torch.cuda.graph(graph):
                for _ in range(EXCHANGES):
                    exchange.all_reduce(rank, x)
            graph.replay()

    def both():
        with torch.cuda.stream(side):
            graphs[0].replay()
        graphs[1].replay()

    time = milliseconds(both)
    torch.cuda.synchronize()
    return 1000 * time / EXCHANGES


@torch.inference_mode()
def main(folder, layers=4):
    if not folder.exists():
        write_model(folder, SHAPE._replace(layers=layers))
    options = LoadOptions(folder, max_seq_len=max(STREAMS) * CONTEXT, chunk_size=256)
    whole = whole_times(options)
    gc.collect()
    torch.cuda.empty_cache()
    shares = share_times(options)
    print("| Streams | Whole model | One of two shares | With its exchanges' kernels |")
    print("| ---: | ---: | ---: | ---: |")
    for streams, time in whole.items():
        parts = (f"{own[streams]:.2f} ms ({own[streams] / time:.1%})" for own in shares)
        print(f"| {streams} | {time:.2f} ms | {' | '.join(parts)} |", flush=True)
    print("\n| Tokens | An exchange's round trip |\n| ---: | ---: |")
    for rows in (1, 8, 32, 512):
        print(f"| {rows} | {round_trip(rows):.1f} µs |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:]))
