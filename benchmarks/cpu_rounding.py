"""How far the `cpu` kernel's predictions are from those of `torch`, which is exact in float32.

usage: cpu_rounding.py MODEL_DIR [TOKENS]   (of `tortie eval`'s text: 2,048 unless given)
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from backends.evaluation.measures import Comparison
from backends.evaluation.prediction import predict
from backends.evaluation.report import BUILT_IN_TEXT
from common.protocol.loading import LoadOptions
from common.tokenization.text_files import read_passages
from common.tokenization.tokenizer import Tokenizer

CONTEXT = 1024


def main(folder, tokens=2048):
    passages = read_passages(BUILT_IN_TEXT, Tokenizer(folder), CONTEXT, tokens)
    exact, rounded = (
        predict(LoadOptions(folder, kernel=kernel), passages, [torch.device("cpu")])
        for kernel in ("torch", "cpu")
    )
    comparison, worst = Comparison(), 0
    for (expected, ids), (found, _) in zip(exact, rounded, strict=True):
        comparison.add(expected, found)
        gaps = (expected.log_softmax(1) - found.log_softmax(1)).gather(1, ids[:, None])
        worst = max(worst, gaps.abs().max().item())
    print(f"{comparison.result()}, worst gap in the text's logprobs {worst:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
