"""A vocabulary as llguidance reads it."""

from collections.abc import Collection, Sequence
from functools import cache, cached_property

from llguidance import LLTokenizer, TokenizerWrapper

# Sets of tokens that a mask can allow without looking at each: white space, and plain text up to
# some length. llguidance's own have only 10 and 30, which leaves bounded strings slow.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (7, 10, 13, 16, 20, 30, "")),
]


class Alphabet:
    """llguidance's vocabulary: the model's tokens, one more for each byte, and an EOS of its own.

    The byte tokens can spell any text. Neither they nor that EOS are ever sampled: the engine
    decides when a reply may end.
    """

    def __init__(self, pieces: Sequence[bytes], control_ids: Collection[int]) -> None:
        """A control token matches no text in a grammar, and is allowed only by its id."""
        self.control_ids = {pieces[token]: token for token in control_ids}
        self._first_byte = len(pieces)
        self._tokens = [*pieces, *(bytes([byte]) for byte in range(256)), b"end of reply"]
        self.words = -(-len(self._tokens) // 32)  # in a mask
        self._control_ids = control_ids

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """For 128,000 tokens it takes 80 MB, and holds the GIL for 0.3 s while it is built."""
        source = _Source(self, self._tokens, self._control_ids)
        return LLTokenizer(TokenizerWrapper(source), slices=_SLICES)

    def spell(self, text: bytes) -> list[int]:
        """Returns the byte tokens that spell `text`."""
        return [self._first_byte + byte for byte in text]


@cache
def bytes_alphabet() -> Alphabet:
    """Returns an alphabet of byte tokens alone, for checking a grammar without a model."""
    return Alphabet([], ())


class _Source:
    """An alphabet with the tokenizer interface that `TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(self, alphabet: Alphabet, tokens: list[bytes], control: Collection[int]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self.special_token_ids = [*control, self.eos_token_id]
        self._spell = alphabet.spell

    def __call__(self, text: str | bytes) -> list[int]:
        return self._spell(text.encode() if isinstance(text, str) else text)
