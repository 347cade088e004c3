"""One HTTP request's work in the engine, whatever its dialect: its events, usage and log line."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import fields
from itertools import accumulate, islice
from typing import NamedTuple

from loguru import logger

from backends.model import Model
from common.config.schema import LoggingConfig
from common.errors import GenerationError, RequestError
from common.generation import Event, Finish, GenerationRequest, Token
from endpoints.errors import Json, describe


class Usage(NamedTuple):
    prompt_tokens: int  # as sent, with those that were cached or dropped
    cached_tokens: int
    dropped_tokens: int
    completion_tokens: int
    prompt_seconds: float
    completion_seconds: float
    prompt_rate: float  # tokens a second, of those that were computed
    completion_rate: float  # tokens a second after each choice's first, over all choices
    accepted_guesses: int  # by speculation
    rejected_guesses: int
    reasoning_tokens: int = 0  # of the completion tokens


class Job:
    def __init__(
        self,
        job_id: str,
        model: Model,
        samples: Sequence[Sequence[GenerationRequest]],
        prompt_field: str = "prompt",
    ) -> None:
        """`samples` holds the requests for each prompt; choices are numbered straight through.

        Raises RequestError if the model cannot take one of them.
        """
        self.id = job_id
        self.model = model
        self.requests = [request for group in samples for request in group]
        self._samples = samples
        self._finishes: dict[int, Finish] = {}
        try:
            for first, *_ in samples:  # the others differ in their seeds alone
                model.check(first)
        except RequestError as error:
            error.param = prompt_field if error.param == "prompt" else error.param
            raise

    def log_start(self, settings: LoggingConfig) -> None:
        for first, *_ in self._samples if settings.log_prompt else ():
            logger.info("{} prompt: {}", self.id, self.model.tokenizer.decode(first.prompt))
        if settings.log_generation_params:
            request = self.requests[0]
            names = (field.name for field in fields(request) if field.name != "prompt")
            logger.info(
                "{} settings: {}", self.id, {name: getattr(request, name) for name in names}
            )

    async def events(self) -> AsyncGenerator[list[Event], None]:
        """All the events that are ready, at each turn. Closing it cancels what is unfinished."""
        try:
            async with aclosing(self.model.generate(self.requests)) as batches:
                async for batch in batches:
                    for event in batch:
                        if event.finish:
                            self._finishes[event.choice] = event.finish
                    yield batch
        except GenerationError as error:
            logger.error("{} failed: {}", self.id, error)
            raise
        except RequestError as error:
            logger.info("{} refused: {}", self.id, error)
            raise
        except (asyncio.CancelledError, GeneratorExit):
            logger.info("{} cancelled", self.id)
            raise
        usage = self.usage()
        if usage.dropped_tokens:
            logger.warning("{} dropped its first {} prompt tokens", self.id, usage.dropped_tokens)
        guesses = usage.accepted_guesses + usage.rejected_guesses
        logger.info(
            "{} finished: {} prompt tokens ({} cached) in {:.2f} s, {} new at {:.1f} a second{}",
            self.id,
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.prompt_seconds,
            usage.completion_tokens,
            usage.completion_rate,
            f", {usage.accepted_guesses} of {guesses} guesses accepted" if guesses else "",
        )

    async def results(self) -> list[Event]:
        """Each choice's whole reply, as a single event."""
        results = [Event(choice, []) for choice in range(len(self.requests))]
        async with aclosing(self.events()) as batches:
            async for batch in batches:
                for choice, tokens, finish, prompt_scores in batch:
                    so_far = results[choice]
                    so_far.tokens.extend(tokens)
                    scores = so_far.prompt_scores or prompt_scores
                    results[choice] = Event(choice, so_far.tokens, finish, scores)
        return results

    def report(self, error: Exception, send_tracebacks: bool) -> Json:
        """For a failure after a stream's status has gone, when the stream must carry the news."""
        if not isinstance(error, GenerationError | RequestError):
            logger.opt(exception=error).error("{} failed", self.id)
        return describe(error, send_tracebacks).body()

    def usage(self) -> Usage:
        """Once every choice has finished. A prompt counts once, however many samples it has."""
        finishes = [self._finishes[choice] for choice in range(len(self.requests))]
        prompt = sum(len(group[0].prompt) for group in self._samples)
        # Later samples find their sibling's work in the cache, which saved this job nothing.
        hits = (finish.cached_tokens for finish in finishes)
        cached = sum(min(islice(hits, len(group))) for group in self._samples)
        firsts = accumulate(map(len, self._samples[:-1]), initial=0)
        dropped = sum(finishes[choice].dropped_tokens for choice in firsts)
        completion = sum(finish.completion_tokens for finish in finishes)
        prompt_seconds = max(finish.prompt_seconds for finish in finishes)
        completion_seconds = max(finish.completion_seconds for finish in finishes)
        return Usage(
            prompt,
            cached,
            dropped,
            completion,
            prompt_seconds,
            completion_seconds,
            prompt_rate=_rate(prompt - cached - dropped, prompt_seconds),
            completion_rate=_rate(completion - len(finishes), completion_seconds),
            accepted_guesses=sum(finish.accepted_guesses for finish in finishes),
            rejected_guesses=sum(finish.rejected_guesses for finish in finishes),
            reasoning_tokens=sum(finish.reasoning_tokens for finish in finishes),
        )


def text_of(tokens: list[Token]) -> str:
    return "".join([token.text for token in tokens])


def finish_reason(finish: Finish) -> str:
    return "length" if finish.reason == "length" else "stop"


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if tokens > 0 and seconds > 0 else 0.0
