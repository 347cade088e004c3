"""How far each quantised cache moves a model's predictions, and what memory it takes.

    python benchmarks/cache_quality.py MODEL

Tortie's decoder reads the start of Python's language reference on the CPU, once for each mode. The
KL divergence from the unquantised cache is averaged over the second half, where the context is
long.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch
from loguru import logger

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from backends.evaluation.measures import Comparison
from backends.evaluation.prediction import predict
from backends.exl2.spec.cache import CacheFormat
from backends.exl2.spec.model import ModelSpec
from common.protocol.loading import LoadOptions
from common.tokenization.tokenizer import Tokenizer

TOKENS = 2048
TEXT = " ".join((topics["objects"] + topics["execmodel"]).split())


def second_half(options, ids):
    """The logits after each of the second half's tokens. One more token makes them all predict."""
    blocks = predict(options, [[*ids, ids[-1]]], [torch.device("cpu")])
    return torch.cat([logits for logits, _ in blocks])[len(ids) // 2 :]


def memory_share(options):
    """Of a cache in FP16, as a GPU has it. On a CPU the unquantised one is float32."""
    cache = ModelSpec.read(options).cache
    length, dtype = cache.vector(torch.half)
    return length * dtype.itemsize / (cache.head_dim * torch.half.itemsize)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    folder = parser.parse_args().model
    logger.remove()
    logger.add(sys.stderr, level="WARNING")

    ids = Tokenizer(folder).encode(TEXT)[:TOKENS]
    expected = second_half(LoadOptions(folder, kernel="torch"), ids)
    print(f"The last {len(expected)} of {len(ids)} tokens")

    def report(label, mode):
        options = LoadOptions(folder, kernel="torch", cache_mode=mode)
        comparison = Comparison()
        comparison.add(expected, second_half(options, ids))
        difference = comparison.result()
        print(f"{label}: {memory_share(options):.1%} of the memory, {difference}", flush=True)

    for mode in ("Q8", "Q6", "Q4"):
        report(mode, mode)
    with patch.object(CacheFormat, "rotate", lambda self, vectors: vectors):
        report("Q4 without the rotation", "Q4")


if __name__ == "__main__":
    main()
