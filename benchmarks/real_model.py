"""Whether a real model gives the same logprobs and answers on the `cuda` kernel as on a CPU.

    python benchmarks/real_model.py MODEL_DIR [--text FILE] [--record FILE] [--fp16-sums]

A server on each device scores a text and its end, and answers eight questions at once, greedily.
The exit status is 0 only if all eight answers agree and both mean gaps are under 0.01.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from pydantic import BaseModel, ValidationError

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.server import ROOT, Server, running_server

QUESTIONS = (
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explain gravity in two sentences.",
    "Translate 'good morning' into Spanish.",
    "Give me three tips for sleeping well.",
    "Who wrote Hamlet?",
    "Write a short poem about rain.",
    "What is 12 times 12?",
)
ANSWER_TOKENS = 48
# The `cuda` kernel multiplies in one way for up to 256 or 512 tokens, and in another for more. So
# the text is also scored three times over, which must be well above that.
PROSE = ROOT / "LICENSE"
SHORT_CHARACTERS = 350
MEAN_GAP_LIMIT = 0.01  # nats


class Record(BaseModel):
    """What one server made of the text and the questions."""

    device: str
    text: str
    logprobs: dict[str, list[float]]  # of the text's end, all of it, and it three times
    answers: list[str]


def score(server: Server, text: str) -> list[float]:
    """The logprob of each token but the first, which has none."""
    body = {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}
    return server.request("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:]


def answer(server: Server, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    body = {"messages": messages, "temperature": 0, "max_tokens": ANSWER_TOKENS}
    return server.request("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def measure(model: Path, text: str, **settings: object) -> Record:
    with (
        TemporaryDirectory() as folder,
        running_server(Path(folder), model.absolute(), **settings) as server,
        ThreadPoolExecutor(len(QUESTIONS)) as pool,
    ):
        texts = {"short": text[-SHORT_CHARACTERS:], "long": text, "tripled": text * 3}
        return Record(
            device=server.request("/v1/model")["parameters"]["device"],
            text=text,
            logprobs={name: score(server, part) for name, part in texts.items()},
            answers=list(pool.map(partial(answer, server), QUESTIONS)),
        )


def measure_on_cpu(model: Path, text: str) -> Record:
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="-1"):
        return measure(model, text, kernel="torch")


def read_record(path: Path, text: str) -> Record:
    try:
        record = Record.model_validate_json(path.read_bytes())
    except ValidationError:
        sys.exit(f"{path} is no record of this script's. Name another file with --record.")
    if record.text != text:
        sys.exit(f"{path} was made from another text. Name that one with --text.")
    return record


def compare(cpu: Record, gpu: Record) -> bool:
    """Prints how far apart the two are, and returns whether that is near enough."""
    print(f"{gpu.device} against {cpu.device}")
    mean_gaps = []
    for name, expected in cpu.logprobs.items():
        gaps = [abs(a - b) for a, b in zip(expected, gpu.logprobs[name], strict=True)]
        mean_gaps.append(fmean(gaps))
        print(f"{name}, {len(gaps)} tokens: mean gap {fmean(gaps):.4f}, worst {max(gaps):.3f}")
    different = [(a, b) for a, b in zip(cpu.answers, gpu.answers, strict=True) if a != b]
    print(f"{len(QUESTIONS) - len(different)} of {len(QUESTIONS)} answers are the same")
    for on_cpu, on_gpu in different:
        print(f"\nCPU: {on_cpu!r}\nGPU: {on_gpu!r}")
    return not different and all(gap < MEAN_GAP_LIMIT for gap in mean_gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, metavar="MODEL_DIR")
    parser.add_argument(
        "--text", type=Path, default=PROSE, metavar="FILE", help="Score this in place of LICENSE."
    )
    parser.add_argument(
        "--record",
        type=Path,
        metavar="FILE",
        help="Read the CPU's results from this file if it exists, and otherwise save them to it.",
    )
    parser.add_argument("--fp16-sums", action="store_true", help="Turn on model.fp16_sums.")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8")

    if args.record and args.record.exists():
        cpu = read_record(args.record, text)
    else:
        cpu = measure_on_cpu(args.model, text)
        if args.record:
            args.record.write_text(cpu.model_dump_json(), encoding="utf-8")
            print(f"Saved the CPU's record as {args.record}.", flush=True)

    if not torch.cuda.is_available():
        sys.exit(
            "torch sees no GPU, so nothing was compared. "
            "Use --record to take the CPU's results to a machine that has one."
        )
    if not compare(cpu, measure(args.model, text, kernel="cuda", fp16_sums=args.fp16_sums)):
        sys.exit(f"Failed: every answer must agree, and each mean gap be under {MEAN_GAP_LIMIT}.")


if __name__ == "__main__":
    main()
