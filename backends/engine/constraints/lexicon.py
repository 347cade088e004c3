"""Looks up a model's tokens by their bytes, as grammars need."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile

from common.grammar.alphabet import Alphabet
from common.tokenization.tokenizer import Tokenizer


class Lexicon:
    """A vocabulary indexed by bytes, with its llguidance alphabets."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """Only ids below `size` are sampled."""
        self.pieces = [tokenizer.token_bytes(token) for token in range(size)]
        self.eos_ids = frozenset(token for token in tokenizer.eos_ids if token < size)
        self.control_ids = self.eos_ids | {i for i in tokenizer.special_ids if i < size}
        self.alphabet = Alphabet(self.pieces, self.control_ids)
        # How they read at the start of a text, if its first space is dropped.
        self.first_alphabet = (
            Alphabet([piece.removeprefix(b" ") for piece in self.pieces], self.control_ids)
            if tokenizer.drops_first_space
            else None
        )
        self._ordered = sorted(range(size), key=self.pieces.__getitem__)
        self.spelling = lru_cache(256)(self._spelling)

    def prepare(self) -> None:
        """Builds the alphabets' tokenizers now, so that the first grammar stalls no stream."""
        for alphabet in filter(None, (self.alphabet, self.first_alphabet)):
            _ = alphabet.tokenizer

    def exactly(self, text: bytes) -> list[int]:
        """The tokens whose bytes are exactly the text."""
        return list(takewhile(lambda token: self.pieces[token] == text, self._from(text)))

    def starting(self, text: bytes) -> list[int]:
        """The tokens that are a prefix of the text. The last is the longest."""
        return [token for end in range(len(text)) for token in self.exactly(text[: end + 1])]

    def _spelling(self, text: bytes) -> list[int]:
        """The tokens to begin a tag with: its own, if it has one, and those that run beyond it."""
        whole = list(takewhile(lambda token: self.pieces[token].startswith(text), self._from(text)))
        return whole if self.exactly(text) else whole + self.starting(text)

    def _from(self, text: bytes) -> Iterator[int]:
        first = bisect_left(self._ordered, text, key=self.pieces.__getitem__)
        return map(self._ordered.__getitem__, range(first, len(self._ordered)))
