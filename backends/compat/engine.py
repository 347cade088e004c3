"""The engine's released classes, whose jobs wrote their own contexts."""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, Protocol

from torch import Tensor

from backends.compat.scheduling import Chunk, Chunks, Context, as_released, as_step
from backends.engine.acceptance import AcceptanceStats
from backends.engine.constraints.guide import Guide
from backends.engine.core import EngineCore
from backends.engine.request import Request, RequestSequence
from backends.engine.sampling.draw import NO_TOKEN
from backends.engine.sampling.kernels import SamplingKernels
from backends.engine.sampling.row import Sample
from backends.engine.sampling.token_classes import TokenClasses
from backends.engine.scheduling.sequence import Rewrite
from backends.engine.scheduling.step import SchedulerOutput, Shift
from backends.engine.speculation.draft_proposer import DraftProposer
from backends.engine.speculation.ngram_proposer import NgramProposer
from backends.engine.speculation.planner import DraftPlanner
from backends.ipc.messages import Output
from common.protocol.generation import Event, GenerationRequest
from common.protocol.loading import ModelInfo, Speculation
from common.tokenization.tokenizer import Tokenizer


class Runner(Protocol):
    sampling: SamplingKernels

    def overlaps(self, chunks: Chunks) -> bool: ...

    def forward(
        self, chunks: Chunks, sampled: Tensor | None, caches_only: bool = False
    ) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...

    def synchronise(self) -> None: ...


class RunnerExecutor:
    """A `Runner` as an `Executor`. `find` gives the sequence that has an id."""

    invariant_rows = 0

    def __init__(self, runner: Runner, find: Callable[[int], RequestSequence]) -> None:
        self.sampling = runner.sampling
        self._runner = runner
        self._find = find

    def overlaps(self, step: SchedulerOutput) -> bool:
        return self._runner.overlaps(self._chunks(step))

    def execute(self, step: SchedulerOutput, sampled: Tensor | None) -> Tensor:
        return self._runner.forward(self._chunks(step), sampled, step.caches_only)

    def shift(self, shift: Shift) -> None:
        raise NotImplementedError("A released runner cannot shift the context.")

    def logits(self, hidden: Tensor) -> Tensor:
        return self._runner.logits(hidden)

    def synchronise(self) -> None:
        self._runner.synchronise()

    def _chunks(self, step: SchedulerOutput) -> Chunks:
        return [as_released(chunk, self._find(chunk.sequence_id)) for chunk in step.chunks]


class Engine(EngineCore):
    def __init__(
        self,
        runner: Runner,
        info: ModelInfo,
        tokenizer: Tokenizer,
        emit: Callable[[list[Output]], None],
        speculation: Speculation | None = None,
        draft: Runner | None = None,
    ) -> None:
        def find(sequence_id: int) -> RequestSequence:
            return self._scheduler._by_id[sequence_id]

        drafter = RunnerExecutor(draft, find) if draft else None
        super().__init__(RunnerExecutor(runner, find), info, tokenizer, emit, speculation, drafter)


class Record(AcceptanceStats):
    def note(self, guessed: int, accepted: int) -> None:
        super().note(guessed, accepted)

    def note_no_guess(self) -> None:
        self.note_no_draft()


class Branch(Context, RequestSequence):
    def __init__(self, job: "Job", tokens: Iterable[int]) -> None:
        super().__init__(tokens, job.request.adapter)
        self.request = self.job = job
        self.hidden: Tensor | None = None


class Job(Request):
    main: Branch

    def __init__(
        self,
        group: int,
        choice: int,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        classes: TokenClasses,
        info: ModelInfo,
        guide: Guide | None = None,
    ) -> None:
        super().__init__(group, choice, request, tokenizer, classes, info, guide)
        self.request = request
        self.acceptance = self.record = Record()
        self.branches = [Branch(self, sequence.tokens) for sequence in self.sequences]
        for branch, sequence in zip(self.branches, self.sequences, strict=True):
            branch.limit = sequence.limit
        self.sequences, self.main = [*self.branches], self.branches[0]

    def confirm(self, samples: Sequence[Sample]) -> list[Event]:
        guesses, self.main.guesses = self.main.guesses, []
        pairs = zip(samples, guesses, strict=False)
        right = sum(1 for _ in takewhile(lambda pair: pair[0].token == pair[1], pairs))
        self.record.note(len(guesses), right)
        self.main.computed -= len(guesses) - right
        events = []
        for sample in samples[: right + 1]:
            event, changes = self.accept(sample)
            events += [event] if event else []
            for index, branch in enumerate(self.branches):
                if changes and isinstance(change := changes[index], Rewrite):
                    branch.rewrite(change.tokens)
                    branch.limit = change.limit
                elif sample.token != NO_TOKEN:
                    branch.tokens.append(sample.token)
            if self.main.stale or not changes:
                break
        return events


class Guesser(Protocol):
    cost: float

    def serves(self, job: Job) -> bool: ...

    def has_guess(self, job: Job) -> bool: ...

    def guess(self, jobs: Sequence[Job], counts: Sequence[int]) -> list[list[int]]: ...


class ProposerGuesser:
    """A `Proposer` as a `Guesser`."""

    def __init__(self, proposer: DraftProposer | NgramProposer) -> None:
        self.cost = proposer.cost
        self._proposer = proposer

    def serves(self, job: Job) -> bool:
        return self._proposer.serves(job)

    def has_guess(self, job: Job) -> bool:
        return self._proposer.can_propose(job)

    def guess(self, jobs: Sequence[Job], counts: Sequence[int]) -> list[list[int]]:
        return self._proposer.propose(jobs, counts)


class LookupGuesser(ProposerGuesser):
    cost = NgramProposer.cost

    def __init__(self, settings: Speculation) -> None:
        super().__init__(NgramProposer(settings))


class DraftGuesser(ProposerGuesser):
    def __init__(self, runner: Runner, info: ModelInfo, tokenizer: Tokenizer) -> None:
        self._asked: dict[int, RequestSequence] = {}
        executor = RunnerExecutor(runner, lambda sequence_id: self._asked[sequence_id])
        super().__init__(DraftProposer(executor, info, tokenizer))

    def guess(self, jobs: Sequence[Job], counts: Sequence[int]) -> list[list[int]]:
        self._asked = {job.main.id: job.main for job in jobs}
        return super().guess(jobs, counts)


class Speculator:
    def __init__(self, guesser: Guesser, scheduler: Any, info: ModelInfo, most_tokens: int) -> None:
        proposer = SimpleNamespace(
            cost=guesser.cost,
            serves=guesser.serves,
            can_propose=guesser.has_guess,
            propose=guesser.guess,
        )
        self._planner = DraftPlanner(proposer, scheduler, info, most_tokens)

    def plan(self) -> dict[Request, int]:
        return self._planner.plan()

    def extend(self, chunks: list[Chunk[Branch]], plan: dict[Request, int]) -> list[Chunk[Branch]]:
        self._planner.extend(as_step(chunks), plan)
        return [chunk._replace(end=chunk.context.computed) for chunk in chunks]
