"""Runs the engine in this process, on a real runner or on a scripted one."""

import pickle
import zlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from backends.engine.core import EngineCore
from backends.engine.sampling.kernels import SamplingKernels
from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.kernels.batch import Batch, pack
from backends.ipc.messages import Failed
from common.protocol.loading import ModelInfo
from common.tokenization.tokenizer import Tokenizer
from tests.server import FIXTURES

VOCABULARY = 1000


@cache
def tiny_tokenizer():
    return Tokenizer(FIXTURES / "tiny-chat-4.5bpw")


def scripted_logits(fingerprint):
    return 3 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(fingerprint))


def fingerprint_of(tokens):
    return zlib.crc32(repr(list(tokens)).encode())


class ScriptedRunner:
    """A model whose logits are a hash of the context, as read back from a paged cache of ids.

    A page that is wrong in any way therefore changes the reply.
    """

    sampling = SamplingKernels()
    invariant_rows = 0

    def __init__(self, overlapping, poison=None, noise=0):
        """With `noise`, it is a draft that is only like the model."""
        self._noise = noise
        self.steps = []  # each one's chunk sizes
        self._overlapping, self._poison, self._cache = overlapping, poison, {}

    def overlaps(self, step):
        return self._overlapping

    def execute(self, step, sampled):
        step = pickle.loads(pickle.dumps(step))  # it must be all that a device needs
        chunks = step.chunks
        self.steps.append([chunk.size for chunk in chunks])
        packed, spans = pack(chunks, rows := sum(self.steps[-1]), spare_page=-1)
        batch = Batch.unpack(torch.from_numpy(packed), rows, spans)
        ids = [i if i >= 0 else int(sampled[-1 - i]) for i in batch.ids.tolist()]
        if self._poison in ids:
            raise MemoryError("poisoned")
        self._cache.update(zip(batch.slots.tolist(), ids, strict=True))
        hidden = []
        for own_rows, length, page_start in spans:
            slots = batch.listed_slots[page_start * PAGE_SIZE :][:length].tolist()
            tokens = [self._cache[slot] for slot in slots]
            hidden += [fingerprint_of(tokens[: at + 1]) for at in batch.positions[own_rows]]
        return torch.tensor(hidden)[:, None] * (not step.caches_only)

    def logits(self, hidden):
        rows = hidden.flatten().tolist()
        return torch.stack(
            [scripted_logits(r) + self._noise * scripted_logits(r + 1) for r in rows]
        )

    def synchronise(self):
        pass


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    prompt_scores: list | None = None
    finish: object = None

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def text(self):
        return "".join(token.text for token in self.tokens)


class Bench:
    """An engine, and what it has said. Each request is a group of its own unless stated."""

    def __init__(self, runner, info, draft=None, speculation=None, tokenizer=None, movers=()):
        self.runner, self.draft = runner, draft
        tokenizer = tokenizer or tiny_tokenizer()
        encoder = vision.encoder if (vision := getattr(runner, "vision", None)) else None
        self.engine = EngineCore(
            runner, info, tokenizer, self._receive, speculation, draft, movers, encoder
        )
        self.results = defaultdict(Result)
        self.failures = {}
        self._groups = 0

    @classmethod
    def scripted(
        cls,
        overlapping=True,
        poison=None,
        draft=None,
        speculation=None,
        runner=None,
        tokenizer=None,
        movers=(),
        **sizes,
    ):
        sizes = {"max_seq_len": 256, "cache_size": 4096, "chunk_size": 256} | sizes
        fixed = {"vocab_size": VOCABULARY, "device": "", "kernel": "", "weight_bytes": 100}
        info = ModelInfo("scripted", **{"max_batch_size": 32} | sizes, **fixed)
        info = replace(info, draft=replace(info, weight_bytes=1))
        runner = runner or ScriptedRunner(overlapping, poison)
        return cls(runner, info, draft, speculation, tokenizer, movers)

    def submit(self, *requests):
        """Gives the group's number."""
        self._groups += 1
        self.engine.submit(self._groups, requests)
        return self._groups

    def finish(self):
        for _ in range(20_000):
            if not self.engine.busy:
                break
            self.engine.step()
        stats = self.engine.stats()
        assert not self.engine.busy and stats.free_pages == stats.pages

    def run(self, *requests):
        groups = [self.submit(request) for request in requests]
        self.finish()
        return [self.results[group, 0] for group in groups]

    def _receive(self, outputs):
        for group, item in outputs:
            assert group not in self.failures, "output after a failure"
            if isinstance(item, Failed):
                self.failures[group] = item.message
                continue
            result = self.results[group, item.choice]
            assert result.finish is None, "output after the final event"
            result.tokens += item.tokens
            result.prompt_scores = result.prompt_scores or item.prompt_scores
            result.finish = item.finish
