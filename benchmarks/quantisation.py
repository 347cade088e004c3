"""How far an EXL2 folder's predictions are from those of the model it was made from.

    python benchmarks/quantisation.py ORIGINAL [EXL2 ...] [--quick BITS ...] [--calibrated BITS ...]
        [--exllamav2 BITS ...] [--head-bits BITS]

The flags convert the original first, as `tortie convert` does. --exllamav2 runs that library's
converter on its standard text, which needs a GPU and its extension.

The original answers a few prompts by seeded sampling, until there are 1,024 tokens. Both models
then read those replies in float32 on the CPU, as in `tortie eval`, and the KL divergence is
averaged over the replies' tokens. A toy model is too sure of its replies for that to tell much, so
both also read prose that neither wrote: the project's licence.
"""

import argparse
import os
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from backends.evaluation.measures import Comparison
from backends.evaluation.prediction import predict
from backends.exl2.conversion.command import convert
from common.protocol.loading import LoadOptions
from common.runtime.logs import setup_logging

PROMPTS = (
    "What is the capital of France, and what is it known for?",
    "Write a Python function that merges two sorted lists.",
    "Explain why the sky is blue.",
    "Tell me a story about a cat who lives in a lighthouse.",
    "A train goes 180 km in two hours. How far does it go in five? Show your work.",
    "Write a polite email that asks to move a meeting.",
    "Give me a recipe for pancakes.",
    "Compare the Roman Republic with the Roman Empire.",
)
REPLY_TOKENS, ALL_TOKENS = 128, 1024
PROSE = Path(__file__).resolve().parents[1] / "LICENSE"
METHODS = ("quick", "calibrated", "exllamav2")


def sample_replies(model, tokenizer):
    """(ids, the prompt's length) for each reply."""
    torch.manual_seed(0)
    prompts, tokens = cycle(PROMPTS), 0
    while tokens < ALL_TOKENS:
        chat = [{"role": "user", "content": next(prompts)}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=REPLY_TOKENS)
        start = inputs["input_ids"].shape[1]
        tokens += ids.shape[1] - start
        yield ids[0].tolist(), start


def logits_of(folder, text):
    """The folder's logits [tokens, vocabulary] for each passage's tokens from its start on."""
    options = LoadOptions(folder, kernel="torch")
    blocks = predict(options, [ids for ids, _ in text], [torch.device("cpu")])
    is_wanted = [position >= start for ids, start in text for position in range(1, len(ids))]
    return torch.cat([logits for logits, _ in blocks])[torch.tensor(is_wanted)]


def convert_with_exllamav2(original, folder, bits, head_bits, context):
    (work := folder.with_name("work")).mkdir()
    length = min(context, 2048)
    options = {"i": original, "o": work, "cf": folder, "b": bits, "hb": head_bits}
    options |= {"l": length, "ml": length}
    words = [word for name, value in options.items() for word in (f"-{name}", str(value))]
    command = [sys.executable, "-m", "exllamav2.conversion.convert_exl2", *words]
    # Its attention is not causal otherwise.
    subprocess.run(command, check=True, env=os.environ | {"EXLLAMA_NO_SDPA": "1"})


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("original", type=Path)
    parser.add_argument("quantised", type=Path, nargs="*")
    for method in METHODS:
        parser.add_argument(f"--{method}", type=float, nargs="+", default=[], metavar="BITS")
    parser.add_argument("--head-bits", type=int, metavar="BITS")
    args = parser.parse_args()
    setup_logging()

    model = AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.original)
    prose = tokenizer(PROSE.read_text(encoding="utf-8"))["input_ids"]
    texts = {"replies": list(sample_replies(model, tokenizer)), "prose": [(prose, 1)]}
    expected = {kind: logits_of(args.original, text) for kind, text in texts.items()}
    print(", ".join(f"{len(rows)} tokens of {kind}" for kind, rows in expected.items()))

    def report(folder, name):
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6
        print(f"{name}: {size:.2f} MB")
        for kind, text in texts.items():
            comparison = Comparison()
            comparison.add(expected[kind], logits_of(folder, text))
            print(f"    {kind}: {comparison.result()}", flush=True)

    for folder in args.quantised:
        report(folder, folder.name)
    for method in METHODS:
        for bits in getattr(args, method):
            head_bits = args.head_bits or (8 if bits > 6 else 6)
            with TemporaryDirectory() as scratch:
                folder, started = Path(scratch, "exl2"), time.monotonic()
                if method == "exllamav2":
                    context = model.config.max_position_embeddings
                    convert_with_exllamav2(args.original, folder, bits, head_bits, context)
                else:
                    convert(args.original, folder, bits, head_bits, method)
                report(folder, f"{method} {bits}, made in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
