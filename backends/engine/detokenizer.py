"""Turns sampled ids into text, holding back what may begin a stop string or a banned string."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import AnyStr, NamedTuple

from common.protocol.generation import GenerationRequest, Score, Token
from common.tokenization.tokenizer import TextStream, Tokenizer

_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Rewind(NamedTuple):
    """The newest `tokens` spelt a banned string, and have been taken out of the reply."""

    tokens: int


class _Stop(NamedTuple):
    """Where a stop string is, in characters and in bytes."""

    start: int
    end: int
    start_byte: int
    end_byte: int


class _Phrases:
    """Stop strings or banned strings. A search costs hardly more for many than for a few."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = set(filter(None, phrases))
        self._sorted = sorted(self._phrases)
        self._lengths = sorted({len(phrase) for phrase in self._phrases}, reverse=True)
        self._initials = {phrase[0] for phrase in self._phrases}
        self._finals = {phrase[-1] for phrase in self._phrases}
        self.longest = max(self._lengths, default=0)

    def __bool__(self) -> bool:
        return bool(self._phrases)

    def find(self, text: str, new: int) -> Iterator[tuple[int, int]]:
        """The start and end of each match that ends in the last `new` characters of the text.

        They come in the order that they are complete, and the longer first.
        """
        for end in range(len(text) - new + 1, len(text) + 1):
            if text[end - 1] in self._finals:
                starts = (end - length for length in self._lengths if length <= end)
                yield from ((start, end) for start in starts if text[start:end] in self._phrases)

    def clear_until(self, text: str) -> int:
        """The first index from which the text could grow into a phrase, else its length."""
        for at in range(max(len(text) - self.longest, 0), len(text)):
            if text[at] in self._initials and self._begins_one(text[at:]):
                return at
        return len(text)

    def _begins_one(self, text: str) -> bool:
        place = bisect_left(self._sorted, text)
        return place < len(self._sorted) and self._sorted[place].startswith(text)


def _folded(text: str) -> str:
    """The text in lower case, with every character still at its index."""
    # Of these, the first would become two characters, and the second depends on its neighbours.
    return text.replace("\u0130", "i").replace("\u03a3", "\u03c3").lower()


def _places(text: AnyStr, phrase: AnyStr) -> Iterator[int]:
    at = -1
    while (at := text.find(phrase, at + 1)) >= 0:
        yield at


class Detokenizer:
    """Decodes one request's tokens as they are sampled, and finds its stop and banned strings.

    Tokens are held and released whole, so that each stays with its logprobs.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: GenerationRequest,
        healed: int = 0,
        may_stop: Callable[[int], bool] | None = None,
    ) -> None:
        """The first `healed` bytes repeat the end of the prompt, and are left out.

        A stop string is ordinary text unless `may_stop` agrees to the number of bytes it would cut.
        """
        self._may_stop = may_stop
        self.stop_string: str | None = None  # the one that ended the reply
        self.uncut: tuple[Token, ...] = ()  # the last tokens, as they were before it was cut out
        self._tokenizer = tokenizer
        self._first_stream = partial(TextStream, tokenizer, request.starts_text, skip=healed)
        self._stream = self._first_stream()
        self._stops = _Phrases(request.stop_strings)
        self._bans = _Phrases(map(_folded, request.banned_strings))
        self._keeps_stop = request.keep_stop_string
        self._reach = max(self._stops.longest, self._bans.longest)
        self._held: list[Token] = []
        self._breaks: list[bool] = []  # per held token: whether it ends between characters
        self._begun = False  # whether any token has been released
        # The newest released text. Only after a rewind can a phrase begin there.
        self._sent = ""

    def push(self, token_id: int, score: Score | None) -> list[Token] | Rewind:
        """Adds a sampled token, and returns those that are now certain to be part of the reply, or
        a Rewind if it completed a banned string."""
        token = Token(token_id, *self._stream.push(token_id), score)
        if not (self._reach or self._held or self._stream.pending):  # nothing to seek or wait for
            self._begun = True
            return [token]
        self._held.append(token)
        self._breaks.append(not self._stream.pending)
        text, new = self._text(len(self._held)), len(token.text)
        stop = self._first_stop(text, new) if self._stops else None
        ban = next(self._bans.find(_folded(text), new), None) if self._bans else None
        if ban and not (stop and stop.end <= ban[1]):
            return self._rewind(self._whole_tokens(ban[0]))
        if stop:
            self.stop_string, self.uncut = text[stop.start : stop.end], tuple(self._held)
            if self._keeps_stop:
                return self._cut(stop.end, stop.end_byte)
            return self._cut(stop.start, stop.start_byte)
        count = self._certain_tokens(len(self._held))
        if self._bans and count < len(self._held):
            # A held token may yet be taken back, so it cannot vouch for the text before it. To
            # doubt that text in turn would hold a reply of near misses back to its start.
            count = self._certain_tokens(count)
        # Tokens that never end between characters are not held for ever.
        return self._take(max(count, len(self._held) - _LONGEST_CHARACTER * (2 * self._reach + 8)))

    def flush(self) -> list[Token]:
        """Releases all held tokens, for a reply that has ended without a stop string."""
        if self._held:
            last = self._held[-1]
            self._held[-1] = last._replace(text=last.text + self._stream.flush())
        return self._take(len(self._held))

    def _text(self, count: int) -> str:
        """The text in which phrases are sought, up to the first `count` held tokens."""
        return self._sent + "".join([token.text for token in self._held[:count]])

    def _first_stop(self, text: str, new: int) -> _Stop | None:
        for start, end in self._stops.find(text, new):
            held = b"".join(token.data for token in self._held)
            data, phrase = self._sent.encode() + held, text[start:end]
            # The text may have U+FFFD for any number of bytes, so the phrase is sought again.
            starts = dict(zip(_places(text, phrase), _places(data, phrase.encode()), strict=False))
            start_byte = starts.get(start, len(data))
            if self._may_stop is None or self._may_stop(min(len(data) - start_byte, len(held))):
                return _Stop(start, end, start_byte, start_byte + len(phrase.encode()))
        return None

    def _certain_tokens(self, count: int) -> int:
        """How many of the first `count` held tokens come before any possible stop or ban."""
        text = self._text(count)
        clear = self._stops.clear_until(text)
        if self._bans:
            clear = min(clear, self._bans.clear_until(_folded(text)))
        return min(self._whole_tokens(clear), count)

    def _whole_tokens(self, characters: int) -> int:
        """How many held tokens fit in the text's first `characters`, without ending inside one."""
        room = characters - len(self._sent)
        ends = accumulate(len(token.text) for token in self._held)
        fitting = (i + 1 for i, end in enumerate(ends) if end <= room and self._breaks[i])
        return max(fitting, default=0)

    def _rewind(self, kept: int) -> Rewind:
        rewind = Rewind(len(self._held) - kept)
        del self._held[kept:], self._breaks[kept:]
        midway = self._begun or kept
        self._stream = TextStream(self._tokenizer, False) if midway else self._first_stream()
        return rewind

    def _cut(self, characters: int, size: int) -> list[Token]:
        """Releases the held tokens, as far as the text's first `characters` or `size` bytes go."""
        characters = max(characters - len(self._sent), 0)
        size = max(size - len(self._sent.encode()), 0)
        kept = []
        for token in self._take(len(self._held)):
            text, data = token.text[:characters], token.data[:size]
            characters, size = characters - len(text), size - len(data)
            if text or data or characters:
                kept.append(token._replace(text=text, data=data))
        return kept

    def _take(self, count: int) -> list[Token]:
        if self._bans:
            self._sent = self._text(count)[-self._reach :]
        taken = self._held[:count]
        del self._held[:count], self._breaks[:count]
        self._begun |= count > 0
        return taken
