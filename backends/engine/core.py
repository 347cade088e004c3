"""The engine's step: schedule, launch the model, collect the step before, launch the sampler.

In that order the device is never idle, yet the sampler sees every earlier token: the host reads,
decodes and sends one step's tokens while the model is already computing the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from backends.engine.constraints.compiler import GrammarCompiler
from backends.engine.constraints.guide import Guide
from backends.engine.constraints.lexicon import Lexicon
from backends.engine.constraints.masks import Guided, begin_masks, masking
from backends.engine.executor import LOGIT_ROWS, DraftHead, Executor
from backends.engine.image_encoder import ImageEncoder
from backends.engine.request import Request, RequestSequence
from backends.engine.sampling.draw import NO_TOKEN
from backends.engine.sampling.row import Sample
from backends.engine.sampling.sampler import Sampler, Samples
from backends.engine.scheduling.groups import cache_groups
from backends.engine.scheduling.images import unread_images
from backends.engine.scheduling.kv_cache import KVCacheManager
from backends.engine.scheduling.pages import PAGE_SIZE, PagePool
from backends.engine.scheduling.scheduler import Scheduler
from backends.engine.scheduling.sequence import Rewrite
from backends.engine.scheduling.step import Chunk, SchedulerOutput
from backends.engine.scheduling.tiered_cache import TieredCacheManager
from backends.engine.speculation.draft_proposer import DraftProposer
from backends.engine.speculation.head_proposer import HeadProposer
from backends.engine.speculation.ngram_proposer import NgramProposer
from backends.engine.speculation.planner import DraftPlanner
from backends.engine.speculation.proposer import Proposer
from backends.engine.tiers.mover import PageMover
from backends.engine.transfer import select, upload
from backends.ipc.messages import Failed, Output
from common.errors import GenerationError, RequestError
from common.protocol.generation import Event, GenerationRequest
from common.protocol.images import Image
from common.protocol.loading import EngineStats, ModelInfo, Speculation
from common.tokenization.tokenizer import Tokenizer


class _InFlight(NamedTuple):
    """Samples that the device is drawing, and the host has not collected."""

    samples: Samples
    rows: dict[Request, slice]  # each request's among them


class EngineCore:
    """Runs requests to their end, a step at a time, in the worker process.

    Requests come in groups. Each ends in a final event, or its group fails or is cancelled.
    """

    def __init__(
        self,
        executor: Executor,
        info: ModelInfo,
        tokenizer: Tokenizer,
        emit: Callable[[list[Output]], None],
        speculation: Speculation | None = None,
        draft: Executor | DraftHead | None = None,
        movers: Sequence[PageMover] = (),
        encoder: ImageEncoder | None = None,
    ) -> None:
        self._executor = executor
        self._encoder = encoder
        self._info = info
        self._tokenizer = tokenizer
        self._emit = emit
        self._sampler = Sampler(executor.sampling, tokenizer, info.vocab_size)
        self._lexicon = Lexicon(tokenizer, self._sampler.classes.size)
        if not info.is_cpu_bound:  # there RAM is scarce, and any prompt's chunk is a longer stall
            self._lexicon.prepare()
        self._compiler = GrammarCompiler(self._lexicon)
        self._tiered = TieredCacheManager(info, [*movers]) if movers else None
        self._scheduler = Scheduler[RequestSequence](
            self._tiered or _plain_cache(info),
            info.chunk_size,
            info.max_batch_size,
            info.idle_chunk_size,
            executor.invariant_rows,
        )
        speculation = speculation or Speculation()
        proposer = _proposer(draft, info, tokenizer, speculation)
        self._head = proposer if isinstance(proposer, HeadProposer) else None
        self._planner = DraftPlanner(proposer, self._scheduler, info, speculation.most_tokens)
        self._in_flight: _InFlight | None = None
        # Under CFG, a sequence's newest final hidden state waits here for its partner's.
        self._cfg_states: dict[RequestSequence, Tensor] = {}
        self._unsent: list[Output] = []

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do."""
        return self._has_requests or bool(self._compiler.pending) or self._awaits_pages

    @property
    def _awaits_pages(self) -> bool:
        return self._tiered is not None and self._tiered.is_moving

    @property
    def _has_requests(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._in_flight)

    @property
    def _sampled(self) -> Tensor | None:
        """The ids that pending ids stand for."""
        return self._in_flight.samples.ids if self._in_flight else None

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        compiling = sum(len(each.requests) for each in self._compiler.pending.values())
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + compiling,
            pages=scheduler.kv_cache.pool.size,
            free_pages=scheduler.kv_cache.pool.free,
            preemptions=scheduler.preemptions,
            host_bytes=self._tiered.size_of("host") if self._tiered else 0,
            disk_bytes=self._tiered.size_of("disk") if self._tiered else 0,
        )

    def submit(self, group: int, requests: Sequence[GenerationRequest]) -> None:
        """Queues a group of requests, which have passed `EngineClient.check`."""
        if any(request.grammar for request in requests):
            self._compiler.start(group, requests)
        else:
            self._add(group, requests, self._compiler.guides(requests))

    def cancel(self, group: int) -> None:
        """Ends a group's requests without a final event."""
        self._compiler.cancel(group)
        for sequence in [*self._scheduler.running, *self._scheduler.waiting]:
            if sequence.request.group == group and not sequence.request.ended:
                self._end(sequence.request)
        if self._tiered:
            self._tiered.save()

    def flush(self) -> None:
        """Returns once the disk cache, if there is one, has been given every full page."""
        if self._tiered:
            self._tiered.flush()

    def step(self) -> None:
        """Launches one step, and emits the events of the step before."""
        if self._compiler.pending:
            self._add_compiled()
        step = self._schedule()
        if not step.chunks or not self._executor.overlaps(step):
            self._drain()
            step = self._scheduler.refresh(step.chunks)
        if self._scheduler.kv_cache.shifter.pending:
            self._launch_shifts()
            step = self._scheduler.refresh(step.chunks)
        if error := self._try(step):
            logger.warning("A step failed, so its requests are tried one by one: {}", error)
            self._retry_one_by_one(step)
        if self._tiered:
            self._tiered.save()

    def _add_compiled(self) -> None:
        finished = self._compiler.take_finished(idle=not self._has_requests)
        for group, (requests, guides) in finished.items():
            if error := guides.exception():
                self._send((group, _failed(error)))
            else:
                self._add(group, requests, guides.result())

    def _add(
        self, group: int, requests: Sequence[GenerationRequest], guides: Sequence[Guide | None]
    ) -> None:
        classes = self._sampler.classes
        for choice, (params, guide) in enumerate(zip(requests, guides, strict=True)):
            request = Request(group, choice, params, self._tokenizer, classes, self._info, guide)
            self._scheduler.add(*request.sequences)

    def _schedule(self) -> SchedulerOutput:
        # The host runs ahead neither to propose draft tokens, nor before it knows their fate.
        if self._in_flight and any(request.main.draft_tokens for request in self._in_flight.rows):
            self._drain()
        if plan := self._planner.plan():
            self._drain()
        step = self._schedule_images(self._encoder) if self._encoder else self._scheduler.schedule()
        if not step.chunks and not self._in_flight:
            if self._tiered and self._tiered.is_moving:
                self._tiered.wait()
            elif self._encoder and self._encoder.is_busy:
                self._encoder.wait()
            elif self._scheduler.running:
                self._scheduler.preempt_newest()  # every sequence waits for its CFG partner
        return self._planner.extend(step, plan) if plan else step

    def _schedule_images(self, encoder: ImageEncoder) -> SchedulerOutput:
        """Schedules a step with the images that are encoded, and has the next one begun."""
        if failed := encoder.collect(self._unread_images()):
            for sequence in [*self._scheduler.running]:
                if failed.image in unread_images([sequence]) and not sequence.request.ended:
                    self._fail(sequence.request, failed.error)
        step = self._scheduler.schedule(encoder)
        encoder.start(self._unread_images())
        return step

    def _unread_images(self) -> list[Image]:
        restoring = self._scheduler.kv_cache.restoring  # their images may be in the pages to come
        return unread_images(each for each in self._scheduler.running if each not in restoring)

    def _launch_shifts(self) -> None:
        """One that fails ends its request: it may have overwritten what it would need again."""
        for sequence, shift in self._scheduler.take_shifts():
            try:
                self._executor.shift(shift)
                if self._head:
                    self._head.shift(shift)
            except Exception as error:
                self._executor.synchronise()  # a broken device ends the worker here
                self._fail(sequence.request, error)

    def _try(self, step: SchedulerOutput) -> Exception | None:
        """Launches the step, and returns what it raised."""
        try:
            if step.chunks:
                self._launch(step)
        except Exception as error:
            self._send()
            self._executor.synchronise()  # a broken device ends the worker here
            return error
        return None

    def _retry_one_by_one(self, step: SchedulerOutput) -> None:
        """Fails only the requests at fault. Running a chunk again just rewrites the same pages."""
        chunks_of: dict[Request, list[Chunk]] = {}
        for chunk in step.chunks:
            if sequence := self._scheduler.sequence_of(chunk):
                chunks_of.setdefault(sequence.request, []).append(chunk)
        for request, chunks in chunks_of.items():
            self._drain()
            if error := self._try(self._scheduler.refresh(chunks)):
                self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        logger.opt(exception=error).error("A request failed")
        self.cancel(request.group)
        self._send((request.group, Failed(f"Generation failed: {error}")))

    def _launch(self, step: SchedulerOutput) -> None:
        if step.caches_only and self._head and self._head.reads_every_state:
            step = replace(step, caches_only=False)
        hidden = self._executor.execute(step, self._sampled)
        self._scheduler.launched(step)
        self._collect()  # its events are sent while the masks are made

        ready: dict[RequestSequence, range] = {}  # the rows of `hidden` that give next tokens
        owners = [(chunk, self._scheduler.sequence_of(chunk)) for chunk in step.chunks]
        ends = accumulate(chunk.size for chunk in step.chunks)
        for (chunk, sequence), end in zip(owners, ends, strict=True):
            if sequence is None:
                continue
            request = sequence.request
            if sequence.unscored:
                self._score_prompt(request, chunk, hidden[end - chunk.size : end])
            if chunk.last and request.max_tokens:
                ready[sequence] = range(end - 1 - len(sequence.draft_tokens), end)
            elif chunk.last:
                self._report(request, request.finish("length", []))
                self._send()

        requests, states = self._gather(ready, hidden)
        if requests:
            self._sample(requests, states[0] if len(states) == 1 else torch.cat(states))
        self._send()
        if self._head:
            self._head.follow(owners, hidden, self._sampled)

    def _score_prompt(self, request: Request, chunk: Chunk, hidden: Tensor) -> None:
        end = min(chunk.end, request.unscored.stop)
        for first in range(request.unscored.start, end, LOGIT_ROWS):
            last = min(first + LOGIT_ROWS, end)
            logits = self._executor.logits(hidden[first - chunk.start : last - chunk.start])
            following = np.array(request.params.prompt[first + 1 : last + 1], np.int32)
            counts = [request.params.logprobs or 0] * (last - first)
            scores = self._sampler.score(logits, upload(following, logits.device), counts)
            request.prompt_scores += scores.wait()

    def _gather(
        self, ready: dict[RequestSequence, range], hidden: Tensor
    ) -> tuple[list[Request], list[Tensor]]:
        """The requests to sample, and their hidden states in the order that the sampler takes.

        That is those without CFG, those with it, and then the latter's negative prompts.
        """
        plain = [sequence for sequence in ready if len(sequence.request.sequences) == 1]
        states = [select(hidden, [row for each in plain for row in ready[each]])] if plain else []
        paired: dict[Request, None] = {}
        for sequence, rows in ready.items():
            if len(pair := sequence.request.sequences) > 1:
                self._cfg_states[sequence] = hidden[rows.start : rows.stop].clone()
                if all(each in self._cfg_states for each in pair):
                    paired[sequence.request] = None
        for side in zip(*(request.sequences for request in paired), strict=True):
            states += [self._cfg_states[sequence] for sequence in side]
        return [*(sequence.request for sequence in plain), *paired], states

    def _sample(self, requests: list[Request], states: Tensor) -> None:
        bounds = pairwise(accumulate((1 + len(r.main.draft_tokens) for r in requests), initial=0))
        rows = {request: slice(*own) for request, own in zip(requests, bounds, strict=True)}
        guided = [Guided(r.guide, rows[r].start, r.main.draft_tokens) for r in requests if r.guide]
        with masking(guided, self._lexicon.alphabet.words, states.device) as masks:
            self._send()
            settings = [row for request in requests for row in request.rows()]
            samples = self._sampler.sample(self._executor.logits(states), settings, masks)
            self._in_flight = _InFlight(samples, rows)
        for request, own in rows.items():
            for sequence in request.sequences:
                self._scheduler.await_token(sequence, own.start)
                self._cfg_states.pop(sequence, None)

    def _drain(self) -> None:
        """Collects the samples in flight and sends their events, so that every token is known."""
        self._collect()
        self._send()

    def _collect(self) -> None:
        """Waits for the samples in flight, and gives each request its own."""
        if self._in_flight is None:
            return
        (samples, rows), self._in_flight = self._in_flight, None
        drawn = samples.wait()
        guided = [
            (request.guide, token)
            for request, own in rows.items()
            if request.guide and not (request.ended or request.main.draft_tokens)
            if (token := drawn[own.start].token) != NO_TOKEN
        ]
        begin_masks(guided, self._lexicon.alphabet.words)
        for request, own in rows.items():
            if request.ended:
                continue
            try:
                self._advance(request, drawn[own])
            except (GenerationError, RequestError) as error:
                self._unsent.append((request.group, _failed(error)))
                self.cancel(request.group)

    def _advance(self, request: Request, samples: list[Sample]) -> None:
        """Gives a request its samples, as far as the draft tokens before them were right."""
        drafts = request.main.draft_tokens
        pairs = zip(samples, drafts, strict=False)
        accepted = sum(1 for _ in takewhile(lambda pair: pair[0].token == pair[1], pairs))
        request.acceptance.note(len(drafts), accepted)
        self._scheduler.settle_drafts(request.main, accepted)
        for sample in samples[: accepted + 1]:
            event, changes = request.accept(sample)
            if event:
                self._report(request, event)
            for sequence, change in zip(request.sequences, changes, strict=False):
                self._scheduler.update(sequence, change)
            if request.ended or isinstance(changes[0], Rewrite):
                break  # the later samples follow tokens that are gone

    def _report(self, request: Request, event: Event) -> None:
        self._unsent.append((request.group, event))
        if event.finish:
            self._end(request)

    def _end(self, request: Request) -> None:
        request.ended = True
        for sequence in request.sequences:
            self._scheduler.remove(sequence)
            self._cfg_states.pop(sequence, None)

    def _send(self, *outputs: Output) -> None:
        if unsent := [*self._unsent, *outputs]:
            self._unsent = []
            self._emit(unsent)


def _proposer(
    draft: Executor | DraftHead | None, info: ModelInfo, tokenizer: Tokenizer, settings: Speculation
) -> Proposer:
    if isinstance(draft, DraftHead):
        return HeadProposer(draft, info, tokenizer)
    return DraftProposer(draft, info, tokenizer) if draft else NgramProposer(settings)


def _plain_cache(info: ModelInfo) -> KVCacheManager:
    pool = PagePool(info.cache_size // PAGE_SIZE)
    return KVCacheManager(pool, cache_groups(info), info.most_shifts)


def _failed(error: BaseException) -> Failed:
    return Failed(str(error), error.param if isinstance(error, RequestError) else None)
