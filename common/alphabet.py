"""A vocabulary as llguidance reads it."""

from collections.abc import Collection, Sequence
from functools import cache

from llguidance import LLTokenizer, TokenizerWrapper


class Alphabet:
    """The tokens, and after them one for each byte, to spell any text with, and an EOS of its own.

    Nothing samples those: when a reply may end is for the engine to say.
    """

    def __init__(self, pieces: Sequence[bytes], control_ids: Collection[int]) -> None:
        """A control token matches no text in a grammar, and is allowed only by its id."""
        self.control_ids = {pieces[token]: token for token in control_ids}
        self._first_byte = len(pieces)
        tokens = [*pieces, *(bytes([byte]) for byte in range(256)), b"end of reply"]
        self.words = -(-len(tokens) // 32)  # in a mask
        self.tokenizer = LLTokenizer(TokenizerWrapper(_Source(self, tokens, control_ids)))

    def spell(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


@cache
def bytes_alphabet() -> Alphabet:
    """For judging a grammar without a model."""
    return Alphabet([], ())


class _Source:
    """What `TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(self, alphabet: Alphabet, tokens: list[bytes], control: Collection[int]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self.special_token_ids = [*control, self.eos_token_id]
        self._spell = alphabet.spell

    def __call__(self, text: str | bytes) -> list[int]:
        return self._spell(text.encode() if isinstance(text, str) else text)
