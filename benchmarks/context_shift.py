"""How far context shifts move a model's predictions from those of a fresh read.

    python benchmarks/context_shift.py MODEL [--modes FP16 Q8 Q6 Q4]

The text is from Python's language reference. Its start stays, like a system prompt, and each shift
cuts a few tokens after that and adds as many at the end. Every run ends on the same prompt, and its
predictions for the tokens that follow are compared with a fresh read's in an unquantised cache.
Tortie's scheduler and decoder do the work, on a GPU if there is one.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from loguru import logger

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from backends.engine.scheduling.kv_cache import KVCacheManager
from backends.engine.scheduling.pages import PAGE_SIZE, PagePool
from backends.engine.scheduling.scheduler import Scheduler
from backends.engine.scheduling.sequence import Sequence
from backends.evaluation.measures import Comparison
from backends.exl2.executor.loader import load
from common.protocol.loading import LoadOptions
from common.tokenization.tokenizer import Tokenizer

HEAD, HISTORY, CUT, PROBE = 128, 1152, 20, 256  # tokens
MOST = 50  # shifts. The oldest tokens of the last prompt have been through them all
CONTEXT = HEAD + HISTORY + PROBE
TEXT = " ".join((topics["objects"] + topics["execmodel"] + topics["exceptions"]).split())


def read(scheduler, runner, ids):
    """Returns how many tokens came from the cache, and the hidden states of the others."""
    sequence, hidden = Sequence(ids, len(ids)), []
    sequence.may_shift = True
    scheduler.add(sequence)
    while sequence.computed < len(ids):
        step = scheduler.schedule()
        for _, shift in scheduler.take_shifts():
            runner.shift(shift)
        hidden.append(runner.execute(replace(step, caches_only=False), None).clone())
        scheduler.launched(step)
    scheduler.remove(sequence)
    return sequence.cached, torch.cat(hidden)


def logprobs(runner, ids, shifts):
    """Of the probe, after so many shifts. No bound on their number applies."""
    cache = KVCacheManager(PagePool(CONTEXT // PAGE_SIZE), most_shifts=MOST)
    scheduler = Scheduler(cache, token_budget=512, max_running=1)
    for turn in range(MOST - shifts, MOST + 1):
        start = HEAD + turn * CUT
        cached, _ = read(scheduler, runner, ids[:HEAD] + ids[start : start + HISTORY])
        assert cached > HISTORY or turn == MOST - shifts, "it was not shifted"
    _, hidden = read(scheduler, runner, ids[:HEAD] + ids[start : start + HISTORY + PROBE])
    return runner.logits(hidden[-PROBE:]).log_softmax(-1)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--modes", nargs="*", default=["FP16", "Q8", "Q6", "Q4"])
    arguments = parser.parse_args()
    logger.remove()
    logger.add(sys.stderr, level="WARNING")

    ids = Tokenizer(arguments.model).encode(TEXT)
    following = torch.tensor(ids[HEAD + MOST * CUT + HISTORY + 1 :][:PROBE])
    expected = logprobs(load(LoadOptions(arguments.model, CONTEXT, kernel="torch")).runner, ids, 0)
    for mode in arguments.modes:
        runner, info, _ = load(
            LoadOptions(arguments.model, CONTEXT, kernel="torch", cache_mode=mode)
        )
        for shifts in sorted({0, 1, min(info.most_shifts, MOST), MOST}):
            found = expected if (mode, shifts) == ("FP16", 0) else logprobs(runner, ids, shifts)
            perplexity = (-found[range(PROBE), following].mean()).exp()
            comparison = Comparison()
            comparison.add(expected, found)
            difference = comparison.result()
            print(f"{mode}, {shifts} shifts: {difference}, perplexity {perplexity:.2f}", flush=True)


if __name__ == "__main__":
    main()
