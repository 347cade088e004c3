"""Checks that constrained replies are valid, and times them beside free ones, over HTTP.

    constraints.py validity MODEL   a chat model, such as SmolLM2-135M-Instruct
    constraints.py speed MODEL      make_model.py's, on a GPU

That model's tokens are all four-letter words, which would make every mask easy. So `speed` serves
its weights with a vocabulary of the same size, trained on the Python files of the standard
library, torch, NumPy and Transformers. It is written beside the model at the first run, or by
`prepare`.
"""

import argparse
import asyncio
import json
import sys
import sysconfig
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from load import run
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.schemas import SCHEMAS, is_valid, record, text
from tests.server import running_server

REPLIES_EACH, MOST_TOKENS = 20, 400
STREAMS, SAMPLED = 32, {"temperature": 0.8, "top_p": 0.9}
WORDS = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PERSON = record(
    name=text(40),
    age={"type": "integer", "minimum": 0, "maximum": 120},
    role={"enum": ["admin", "editor", "reader"]},
    active={"type": "boolean"},
    tags={"type": "array", "items": text(12), "maxItems": 3},
)
# Neither can end within the run, so that every stream does the same number of steps.
TIMED = {
    "Records": {"type": "array", "items": PERSON, "minItems": 100},
    "Long strings": {"type": "array", "items": {"type": "string"}, "minItems": 300},
}


def validity(model):
    def ask(name):
        question = f"Give an example of {name} as JSON."
        body = {"messages": [{"role": "user", "content": question}], "json_schema": SCHEMAS[name]}
        body |= {"temperature": 1.5, "max_tokens": MOST_TOKENS, "n": REPLIES_EACH, "seed": 1}
        return server.request("/v1/chat/completions", body)["choices"]

    def verdict(choice, schema):
        if choice["finish_reason"] != "stop":
            return "cut off"
        if is_valid(reply := choice["message"]["content"], schema):
            return "valid"
        print(f"Invalid: {reply!r}")
        return "invalid"

    total = Counter(valid=0, invalid=0)
    with (
        TemporaryDirectory() as folder,
        running_server(Path(folder), model, max_seq_len=1024, cache_size=16384) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        for name, choices in zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True):
            counts = Counter(verdict(choice, SCHEMAS[name]) for choice in choices)
            print(f"{name}: {dict(counts)}", flush=True)
            total.update(counts)
    print(f"In all: {dict(total)}")
    sys.exit(bool(total["invalid"]))


def prepare(model):
    """The model's twin with a vocabulary like a real one."""
    twin = model.with_name(model.name + "-words")
    twin.mkdir(exist_ok=True)
    for path in model.iterdir():
        if path.name != "tokenizer.json" and not (twin / path.name).exists():
            (twin / path.name).hardlink_to(path)
    if not (twin / "tokenizer.json").exists():
        train_tokenizer(model).save(str(twin / "tokenizer.json"))
    return twin


def train_tokenizer(model):
    special = [
        t["content"] for t in json.loads((model / "tokenizer.json").read_bytes())["added_tokens"]
    ]
    size = json.loads((model / "config.json").read_bytes())["vocab_size"]
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    packages = (Path(find_spec(name).origin).parent for name in ("torch", "numpy", "transformers"))
    roots = Path(sysconfig.get_path("stdlib")), *packages
    files = (path for root in roots for path in sorted(root.rglob("*.py")) if is_own(path, root))
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(special), initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator((path.read_text("utf-8", "replace") for path in files), trainer)
    tokenizer.add_special_tokens(special)
    assert tokenizer.get_vocab_size() == size, f"the text has only {tokenizer.get_vocab_size()}"
    return tokenizer


def is_own(path, root):
    return "site-packages" not in path.relative_to(root).parts


def speed(model):
    def rate(tokens=256, **fields):
        return asyncio.run(run(server.port, STREAMS, 256, tokens, **SAMPLED, **fields))[1]

    with (
        TemporaryDirectory() as folder,
        running_server(Path(folder), prepare(model), max_seq_len=8192, cache_size=65536) as server,
    ):
        rate(32, json_schema=TIMED["Records"])
        for _ in range(2):
            print(f"Free: {(free := rate()):,.0f} tokens/s", flush=True)
            for name, schema in TIMED.items():
                held = rate(json_schema=schema)
                print(f"{name}: {held:,.0f} tokens/s, {held / free:.0%}", flush=True)


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (validity, prepare, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    modes[arguments.mode](arguments.model.absolute())
