"""The worker process: loads one model, then runs the engine until the server closes the pipe."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import psutil
from loguru import logger

from backends.ipc.child import follow_the_server
from backends.ipc.messages import (
    AskStats,
    Cancel,
    Checked,
    Command,
    Empty,
    Failed,
    Fill,
    Flush,
    NeedsMemory,
    Ping,
    Proceed,
    Progress,
    Report,
    Submit,
)
from backends.ipc.read_ahead import ReadAhead
from common.errors import LoadError, NoRoomError
from common.protocol.loading import LoadOptions
from common.runtime.heap import lasting
from common.runtime.logs import setup_logging
from common.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from backends.engine.core import EngineCore
    from backends.exl2.lora.adapter_loader import AdapterLoader

    Pipe = Connection[Report, Command]

_READING_POLL = 0.005  # seconds between an idle worker's looks at an adapter that is being read


def run(pipe: "Pipe", options: LoadOptions, asks_first: bool = False) -> None:
    """The worker's entry point. A failure is its last report.

    With `asks_first`, as while another model has the memory, it sends Checked and awaits Proceed.
    """
    follow_the_server()
    setup_logging()
    with suppress(EOFError, ConnectionError):  # the server has gone
        try:
            _load_and_serve(pipe, options, asks_first)
        except (EOFError, ConnectionError):
            raise
        except LoadError as error:
            pipe.send(Failed(str(error)))
        except Exception as error:
            logger.exception("The worker failed")
            pipe.send(Failed(f"The worker failed: {type(error).__name__}: {error}"))


def _load_and_serve(pipe: "Pipe", options: LoadOptions, asks_first: bool) -> None:
    # Imported here because the server imports this file, and must stay free of torch.
    with lasting():
        import torch

        from backends.engine.core import EngineCore
        from backends.engine.threads import ThreadGovernor
        from backends.exl2.executor.loader import load
        from backends.exl2.lora.adapter_loader import AdapterLoader

    # Torch's threads spin while they wait for each other, so one that must share its core with
    # the server slows them all many times over.
    cores = torch.get_num_threads()
    if chooses_threads := "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(cores - 1, 1))
    with torch.inference_mode():
        if asks_first:
            _check_files(options)
            _ask(pipe, Checked())
        while options.shares_memory and not _has_room(options):
            if not _ask(pipe, NeedsMemory()).has_evicted:
                break  # the load makes do with what there is, or says what is missing
        runner, info, draft = load(options, lambda *counts: pipe.send(Progress(*counts)))
        if info.is_cpu_bound:  # then one more core outweighs those waits
            torch.set_num_threads(cores)
        tokenizer, encoder = _tokenizer(options), runner.vision.encoder if runner.vision else None
        engine = EngineCore(
            runner, info, tokenizer, pipe.send, options.speculation, draft, runner.movers, encoder
        )
        assert runner.adapters  # only a draft model has none
        adapters = AdapterLoader(runner.adapters, pipe.send)
        # A full collection over everything that was just loaded would stall the streams.
        gc.collect()
        gc.freeze()
        pipe.send(info)
        # A chat sends all its images with each turn, which can be tens of megabytes.
        inbox = ReadAhead(pipe.recv) if encoder else pipe
        governor = ThreadGovernor(cores) if chooses_threads and info.is_cpu_bound else None
        while True:
            was_busy = engine.busy
            if inbox.poll(0 if was_busy else _READING_POLL if adapters.busy else None):
                _obey(inbox.recv(), engine, adapters, pipe)
            else:
                adapters.step()
                if engine.busy:
                    if governor:
                        governor.adjust()
                    engine.step()
            if info.is_cpu_bound and was_busy and not engine.busy:
                psutil.heap_trim()  # or malloc keeps a prompt's working memory


def _ask(pipe: "Pipe", question: Checked | NeedsMemory) -> Proceed:
    pipe.send(question)
    while not isinstance(command := pipe.recv(), Proceed):
        if isinstance(command, Ping):
            pipe.send(command)
    return command


@contextmanager
def _unlogged() -> Iterator[None]:
    """Silences a rehearsal of the load, which will itself log the same."""
    logger.disable("backends")
    try:
        yield
    finally:
        logger.enable("backends")


def _check_files(options: LoadOptions) -> None:
    """Raises the LoadErrors that the files alone decide. It reads no weight, and opens no GPU."""
    from backends.exl2.drafting import read_draft
    from backends.exl2.spec.model import ModelSpec

    with _unlogged():
        model = ModelSpec.read(options)
        model.check_context(options.max_seq_len or 0)
        read_draft(options, model)
        _tokenizer(options)


def _has_room(options: LoadOptions) -> bool:
    """Whether the model fits the memory that is free now, with a context that is of use."""
    from backends.exl2.memory.load_plan import plan_load

    with _unlogged(), suppress(NoRoomError):
        # Another model leaves before this one is slowed by offloading.
        return not plan_load(replace(options, offload=False)).plan.is_cramped
    return False


def _tokenizer(options: LoadOptions) -> Tokenizer:
    """The model's tokenizer. Raises LoadError, also if the draft model's is another."""
    from backends.engine.speculation.draft_proposer import check_tokenizers
    from backends.exl2.drafting import is_draft_head

    tokenizer = Tokenizer(options.folder)
    if (draft := options.speculation.draft) and not is_draft_head(draft):
        check_tokenizers(tokenizer, Tokenizer(draft.folder), draft.name)
    return tokenizer


def _obey(command: Command, engine: "EngineCore", adapters: "AdapterLoader", pipe: "Pipe") -> None:
    match command:
        case Submit(group, requests):
            engine.submit(group, requests)
        case Cancel(group):
            engine.cancel(group)
        case AskStats():
            pipe.send(engine.stats())
        case Ping():
            pipe.send(command)
        case Flush():
            engine.flush()
            pipe.send(command)
        case Fill(slot, stack):
            adapters.fill(slot, stack)
        case Empty(slot):
            adapters.empty(slot)
