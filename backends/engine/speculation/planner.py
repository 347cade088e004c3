"""Decides, step by step, which requests get draft tokens and how many."""

from backends.engine.request import Request, RequestSequence
from backends.engine.scheduling.scheduler import Scheduler
from backends.engine.scheduling.step import SchedulerOutput
from backends.engine.speculation.depth import Candidate, Costs, choose_depth
from backends.engine.speculation.proposer import Proposer
from common.protocol.loading import MOST_DRAFT_TOKENS, ModelInfo

_LEAST_RATE = 0.25  # below this, a request's drafts are not worth their rows even beside others'


class DraftPlanner:
    """Asks a proposer for draft tokens whenever the cost model says that they would pay."""

    def __init__(
        self,
        proposer: Proposer,
        scheduler: Scheduler[RequestSequence],
        info: ModelInfo,
        most_tokens: int,
    ) -> None:
        self._proposer = proposer
        self._scheduler = scheduler
        self._most = min(most_tokens, MOST_DRAFT_TOKENS)
        self._costs = Costs.of(info, proposer.cost)

    def plan(self) -> dict[Request, int]:
        """How many tokens to draft for each request, judged before its newest token is known."""
        requests = [
            request
            for sequence in self._scheduler.running
            if self._proposer.serves(request := sequence.request)
            and request.can_speculate
            and request.acceptance.rate >= _LEAST_RATE
        ]
        # Asking the proposer costs time, so first see whether drafts for all could pay.
        if not self._depth(requests):
            return {}
        requests = [request for request in requests if self._proposer.can_propose(request)]
        return dict.fromkeys(requests, depth) if (depth := self._depth(requests)) else {}

    def extend(self, step: SchedulerOutput, plan: dict[Request, int]) -> SchedulerOutput:
        """The step with the planned draft tokens added. Every token so far must be known."""
        scheduler, proposer = self._scheduler, self._proposer
        replies = (c for c in step.chunks if c.last and c.size == 1 and not c.is_prefill)
        decoding = map(scheduler.sequence_of, replies)
        rooms = {
            sequence.request: room
            for sequence in decoding
            if sequence and sequence.request in plan
            if (room := scheduler.reserve(sequence, plan[sequence.request]))
        }
        proposed = proposer.propose([*rooms], [*rooms.values()]) if rooms else []
        drafts = {}
        for request, tokens in zip(rooms, proposed, strict=True):
            drafts[request.main] = tokens
            if not tokens and not proposer.can_propose(request):
                request.acceptance.note_no_draft()
        return scheduler.add_drafts(step, drafts)

    def _depth(self, requests: list[Request]) -> int:
        if not requests:
            return 0
        running = self._scheduler.running
        candidates = [Candidate(each.acceptance.rate, each.main.length) for each in requests]
        tokens_read = sum(sequence.length for sequence in running)
        return choose_depth(candidates, len(running), tokens_read, self._costs, self._most)
