"""How the products of long steps are summed. Short ones always take our own kernels."""

from enum import Enum, auto
from threading import Lock

import torch
from torch import Tensor
from torch.nn.functional import linear

# Above this, decoding each weight once for cuBLAS beats decoding it for every block of tokens.
MOST_PACKED_TOKENS = 256
# Their tensor cores run at half their rate when they sum in FP32. Other cards' lose nothing.
_FASTER_IN_FP16 = "GeForce RTX"
# Torch's switch for FP16 sums is the whole process's. It is on only while this is held, so a
# thread whose sums must stay in FP32 holds it too.
SUMS_LOCK = Lock()


class Sums(Enum):
    """What multiplies a step of more than `Card.most_packed_tokens`."""

    ORDERED = auto()  # our own kernels, so a token gets the same bits in a step of any length
    FP32 = auto()  # cuBLAS
    FP16 = auto()  # cuBLAS, with FP16 sums where they are short

    @classmethod
    def chosen(cls, card_name: str, deterministic: bool, fp16_sums: bool | None) -> "Sums":
        """By the settings, or else by the card's model. A timing could differ between starts."""
        if deterministic:
            return cls.ORDERED
        is_faster = _FASTER_IN_FP16 in card_name
        return cls.FP16 if (is_faster if fp16_sums is None else fp16_sums) else cls.FP32

    def linear(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """The product with FP16 weights, [columns, rows], on cuBLAS."""
        columns, rows = weights.shape
        # This spares an MLP's last matrix, which has the longest sums and the largest results.
        if self is not Sums.FP16 or rows > columns:
            return linear(x, weights, bias)
        with SUMS_LOCK:
            torch.backends.cuda.matmul.allow_fp16_accumulation = True
            try:
                return linear(x, weights, bias)
            finally:
                torch.backends.cuda.matmul.allow_fp16_accumulation = False
