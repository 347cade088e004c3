"""One request inside the engine: its sequences, its reply so far, and when it ends."""

import secrets
import time
from array import array
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from backends.engine.acceptance import AcceptanceStats
from backends.engine.constraints.guide import Guide
from backends.engine.detokenizer import Detokenizer, Rewind
from backends.engine.lines import LineWatcher
from backends.engine.rolling import RollingContext, rolled
from backends.engine.sampling.draw import NO_TOKEN, random_bits
from backends.engine.sampling.loops import is_loop
from backends.engine.sampling.row import LogitBias, Row, Sample
from backends.engine.sampling.token_classes import TokenClasses
from backends.engine.scheduling.cfg_pair import CfgPair
from backends.engine.scheduling.sequence import Append, Change, Rewrite, Sequence
from common.errors import GenerationError, RequestError
from common.limits import MOST_REWOUND, REWOUND_A_TOKEN
from common.protocol.generation import Event, Finish, FinishReason, GenerationRequest, Score, Token
from common.protocol.images import PlacedImage
from common.protocol.loading import ModelInfo
from common.tokenization.tokenizer import Tokenizer


class RequestSequence(Sequence):
    """A request's prompt and reply; or under CFG, its negative prompt and the same reply."""

    def __init__(
        self,
        request: "Request",
        tokens: Iterable[int],
        limit: int,
        images: tuple[PlacedImage, ...] = (),
    ) -> None:
        super().__init__(tokens, limit, request.params.adapter)
        self.images = images
        self.request = request
        self.is_deterministic = request.is_deterministic
        self.may_shift = request.params.context_shift
        self.question_end = request.params.question_end
        self.owner, self.salt = request.params.owner
        self.priority = request.params.priority

    @property
    def unscored(self) -> range:
        return self.request.unscored if self is self.request.main else super().unscored


class Outcome(NamedTuple):
    """What one sampled token did to a request."""

    event: Event | None  # None while the token's text is held back
    changes: list[Change]  # one for each of its sequences, or none if the event finishes it


class Request:
    """Turns sampled tokens into events. It reads its sequences, and returns their changes."""

    def __init__(
        self,
        group: int,
        choice: int,
        params: GenerationRequest,
        tokenizer: Tokenizer,
        classes: TokenClasses,
        info: ModelInfo,
        guide: Guide | None = None,
    ) -> None:
        self.group = group
        self.choice = choice
        self.params = params = _with_salted_images(params) if params.images else params
        self.guide = guide
        self.ended = False
        self.acceptance = AcceptanceStats()
        self.prompt_scores: list[Score] = []
        self._tokenizer = tokenizer
        self._max_seq_len = info.max_seq_len
        self._arrived = time.perf_counter()
        self._first_token_at: float | None = None
        self._owes_scores = params.score_prompt

        has_cfg = params.cfg_scale != 1 and params.max_tokens != 0
        prompts = [params.prompt, *([list(params.negative_prompt)] if has_cfg else [])]
        self._context = RollingContext(params, info.max_seq_len, tokenizer.bos_id)
        for side, prompt in enumerate(prompts):
            if params.max_tokens != 0 and len(prompt) >= info.max_seq_len:
                prompts[side] = self._roll(prompt, is_main=side == 0)
        self._dropped = params.prompt_tokens - len(prompts[0])
        room = info.max_seq_len - max(map(len, prompts))
        wanted = room if params.max_tokens is None else params.max_tokens
        self.max_tokens = wanted if info.rolling_context else min(wanted, room)
        if has_cfg:
            self.max_tokens = CfgPair(prompts, info).longest_reply(self.max_tokens)

        # Healing takes back the prompt's last token, and samples one that starts with it.
        healed = self._token_to_heal(prompts[0], classes)
        self._original = frozenset([] if healed is None else [healed])
        self._healings = frozenset() if healed is None else classes.extending(healed)
        self._generated = -len(self._original)  # that token is not counted
        prompts[0] = prompts[0][: len(prompts[0]) + self._generated]
        healed_bytes = 0 if healed is None else len(tokenizer.token_bytes(healed))
        if guide and healed is not None:
            guide.heal(healed_bytes)
        may_stop = guide.complete_before if guide else None
        self._detokenizer = Detokenizer(tokenizer, params, healed_bytes, may_stop)
        self._lines = LineWatcher(params.line_limits) if params.line_limits else None
        ids, *negatives = prompts
        self.is_deterministic = info.deterministic
        self.main = RequestSequence(self, ids, self._limit(len(ids)), self._context.images)
        self.sequences = [self.main]
        self.sequences += [RequestSequence(self, ids, self._limit(len(ids))) for ids in negatives]

        settings = params.sampler
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed
        self._draws = 0
        self._stop_ids = guide.stop_ids if guide else tokenizer.eos_ids | params.stop_ids
        self._bias = LogitBias.of(settings.logit_bias)
        banned_ends = tokenizer.eos_ids if settings.ban_eos_token else ()
        self._banned = array("i", settings.banned_tokens.union(banned_ends))
        self._allowed = array("i", settings.allowed_tokens)
        # By place in the reply: what began a banned string, or crossed into the grammar unfit.
        self._tried: dict[int, set[int]] = {}
        self._mirostat_mu = 2 * settings.mirostat_tau
        self._adaptive_mean = settings.adaptive_target

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt."""
        end = len(self.params.prompt) - 1 if self.params.score_prompt else 0
        return range(len(self.prompt_scores), end)

    @property
    def can_speculate(self) -> bool:
        """Whether it may have draft tokens: once its reply has begun, without CFG, and without a
        sampler that learns from each draw."""
        learns = self.params.sampler.mirostat or self.params.sampler.adaptive
        return self._generated > 0 and len(self.sequences) == 1 and not learns

    def row(self, ahead: int = 0) -> Row:
        """The sampler's row for the next token, or for the one after `ahead` draft tokens."""
        params, generated = self.params, self._generated + ahead
        banned, allowed = self._banned, self._allowed
        if generated < params.min_tokens:
            banned = banned + array("i", self._stop_ids)
        if generated < 0:
            # The token that was taken back can always return, as it adds nothing to the prompt.
            healings = self._healings.intersection(allowed) if allowed else self._healings
            banned = array("i", set(banned) - self._original)
            allowed = array("i", healings | self._original)
        if tried := self._tried.get(generated):
            banned = banned + array("i", tried)
        tokens = self.main.tokens
        return Row(
            params.sampler,
            tokens + array("i", self.main.draft_tokens[:ahead]) if ahead else tokens,
            max(generated, 0),
            random_bits(self._seed, self._draws + ahead),
            params.logprobs,
            params.logprobs_mode == "processed",
            banned,
            allowed,
            self._mirostat_mu,
            params.cfg_scale,
            self._adaptive_mean,
            self._bias,
        )

    def rows(self) -> list[Row]:
        """The sampler's rows for this step: one, and one more for each draft token."""
        return [self.row(ahead) for ahead in range(1 + len(self.main.draft_tokens))]

    def accept(self, sample: Sample) -> Outcome:
        """Adds a token to the reply. The outcome's changes must be applied before the next.

        Raises RequestError or GenerationError if the reply cannot go on.
        """
        token_id, settings, guide = sample.token, self.params.sampler, self.guide
        if token_id == NO_TOKEN:
            return Outcome(self._finish_without_token(), [])
        self._first_token_at = self._first_token_at or time.perf_counter()
        self._draws += 1
        self._generated += 1
        self._mirostat_mu += settings.mirostat_eta * (settings.mirostat_tau - sample.surprise)
        lag = self._adaptive_mean - sample.probability
        self._adaptive_mean = sample.probability + settings.adaptive_decay * lag
        if token_id in self._stop_ids and self._generated and (guide is None or guide.complete):
            return Outcome(self._finish_at_stop_token(sample), [])

        if guide and not guide.push(token_id):
            guide.check()
            return Outcome(None, self._rewind(token_id, 1))
        tokens = self._detokenizer.push(token_id, sample.score)
        if isinstance(tokens, Rewind):
            self._check_progress()
            return Outcome(None, self._rewind(token_id, tokens.tokens))
        if not self._generated:
            tokens = [token for token in tokens if token.data]  # healing may have added nothing
        if self._lines and (last := self._lines.last_tokens(tokens)) is not None:
            return Outcome(self.finish("length", [])._replace(tokens=last), [])
        if reason := self._finish_reason(token_id):
            return Outcome(self.finish(reason, tokens), [])
        changes = [self._extend(sequence, token_id) for sequence in self.sequences]
        return Outcome(self._event(tokens) if tokens else None, changes)

    def finish(
        self, reason: FinishReason, tokens: list[Token], ending: Token | None = None
    ) -> Event:
        """The request's last event, with `tokens` and all that was held back."""
        now = time.perf_counter()
        first_token_at = self._first_token_at or now
        finish = Finish(
            reason,
            completion_tokens=self._generated,
            cached_tokens=self.main.cached or 0,
            restored_tokens=dict(self.main.restored),
            prompt_seconds=first_token_at - self._arrived,
            completion_seconds=now - first_token_at,
            stop_string=self._detokenizer.stop_string,
            uncut_tokens=self._detokenizer.uncut,
            stop_token=ending,
            dropped_tokens=self._dropped,
            accepted_guesses=self.acceptance.accepted,
            rejected_guesses=self.acceptance.rejected,
            reasoning_tokens=self.guide.reasoning_tokens if self.guide else 0,
        )
        return self._event(tokens + self._detokenizer.flush(), finish)

    def _event(self, tokens: list[Token], finish: Finish | None = None) -> Event:
        scores = self.prompt_scores if self._owes_scores else None
        self._owes_scores = False
        if self.params.skip_special_tokens:
            tokens = [t._replace(text="", data=b"") if self._is_skipped(t) else t for t in tokens]
        return Event(self.choice, tokens, finish, scores)

    def _is_skipped(self, token: Token) -> bool:
        is_special = token.id in self._tokenizer.special_ids
        return is_special and not any(token.text in marker for marker in self.params.markers)

    def _finish_reason(self, newest: int) -> FinishReason | None:
        if self._detokenizer.stop_string is not None:
            return "stop_string"
        if self.guide and self.guide.exhausted:
            return "eos"
        if 0 < (window := self.params.loop_window) <= self._generated:
            latest = (self.main.tokens[-window:] + array("i", [newest]))[-window:]
            if is_loop(latest):
                return "loop"
        return "length" if self._generated == self.max_tokens else None

    def _check_progress(self) -> None:
        """Raises RequestError for a reply that keeps running into its banned strings."""
        if self._draws - self._generated > MOST_REWOUND + REWOUND_A_TOKEN * self._generated:
            raise RequestError(
                f"The reply gets no further: banned_strings have taken back nearly all of its "
                f"{self._draws} tokens. Ban less.",
                "banned_strings",
            )

    def _finish_at_stop_token(self, sample: Sample) -> Event:
        data = self._tokenizer.token_bytes(sample.token)
        ending = Token(sample.token, data.decode(errors="replace"), data, sample.score)
        reason: FinishReason = "stop_token" if sample.token in self.params.stop_ids else "eos"
        return self.finish(reason, [], ending)

    def _finish_without_token(self) -> Event:
        """Ends a reply whose grammar is complete, whatever bans its ending. Otherwise it raises."""
        guide, grammar = self.guide, self.params.grammar
        if guide:
            guide.check()
            if guide.held and guide.complete:
                return self.finish("eos", [])
        if self._generated in self._tried and self.params.banned_strings:
            raise RequestError(
                "Every token that is allowed begins a banned string.", "banned_strings"
            )
        if guide and grammar and not guide.complete:
            raise RequestError(
                f"No token is left to choose: all that {grammar.field} allows next are banned, or "
                "the model has none for it.",
                grammar.field,
            )
        raise GenerationError(
            "No token is left to choose: all are banned, or the model has overflowed."
        )

    def _token_to_heal(self, prompt: list[int], classes: TokenClasses) -> int | None:
        params, last = self.params, prompt[-1]
        wanted = params.token_healing and self.max_tokens and not params.score_prompt
        if self.guide and self.guide.choices():  # its tokens are judged whole
            return None
        ordinary = last < classes.size and last not in self._tokenizer.special_ids
        return last if wanted and ordinary and len(prompt) > 1 else None

    def _extend(self, sequence: Sequence, token: int) -> Change:
        """Appends the token, and rolls the context if that fills it."""
        if len(sequence.tokens) + 1 < self._max_seq_len:
            return Append(token)
        return self._rewrite(sequence, self._roll([*sequence.tokens, token], sequence is self.main))

    def _rewind(self, newest: int, count: int) -> list[Change]:
        """Takes back `count` tokens, which end with `newest`, and bans the first at its place."""
        self._generated -= count
        if self.guide:
            self.guide.rewind(count)
        texts = [sequence.tokens + array("i", [newest]) for sequence in self.sequences]
        self._tried = {at: ids for at, ids in self._tried.items() if at <= self._generated}
        self._tried.setdefault(self._generated, set()).add(texts[0][-count:][0])
        kept = (text[: max(len(text) - count, 1)] for text in texts)
        return list(map(self._rewrite, self.sequences, kept))

    def _rewrite(self, sequence: Sequence, tokens: Collection[int]) -> Change:
        images = self._context.images if sequence is self.main else ()
        return Rewrite(tokens, self._limit(len(tokens)), images)

    def _roll(self, tokens: list[int], is_main: bool) -> list[int]:
        if is_main:
            return self._context.roll(tokens)
        window, bos_id = self.params.generate_window, self._tokenizer.bos_id
        return rolled(tokens, self._max_seq_len, window, bos_id)

    def _limit(self, length: int) -> int:
        """The most tokens to compute of a sequence that now has `length`."""
        # The token that ends the reply or fills the context is sampled, but not computed there.
        to_come = self.max_tokens - self._generated
        return max(min(length + to_come, self._max_seq_len) - 1, length)


def _with_salted_images(params: GenerationRequest) -> GenerationRequest:
    """The request with digests by which it finds only its own key's features, as with pages."""
    salt = params.owner.cache_salt
    images = (
        placed._replace(image=replace(placed.image, digest=salt + placed.image.digest))
        for placed in params.images
    )
    return replace(params, images=tuple(images))
