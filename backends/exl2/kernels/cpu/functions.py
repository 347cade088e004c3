"""The exponential and the activations, written out for vectors: LLVM would call C for each lane."""

import math
from collections.abc import Sequence

from backends.exl2.config.architecture import SWIGLU_GAIN, SWIGLU_LIMIT, Activation
from backends.exl2.kernels.cpu.ir import I32, Expr

# Abramowitz and Stegun's 7.1.26, which gives erfc within 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_SERIES = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0


def exp(x: Expr) -> Expr:
    """e ** x for x <= 0, to float32's precision. Results that would be slow denormals are 0."""
    powers = x * math.log2(math.e)
    whole = powers.math("rint")
    series = [math.log(2) ** degree / math.factorial(degree) for degree in reversed(range(7))]
    power = ((whole.to(I32) + 127) << 23).cast(x.raw.type)
    return x.like(0).where(x < -60, _polynomial(powers - whole, series) * power)


def gated(gate: Expr, up: Expr, activation: Activation) -> Expr:
    """The twin of matrices.py's."""
    if activation == Activation.CLAMPED_SWIGLU:
        limit = gate.like(SWIGLU_LIMIT)
        gate, up = (limit.where(each > limit, each) for each in (gate, up))  # NaN stays NaN
        up = (limit * -1).where(up < -SWIGLU_LIMIT, up)
        return gate * _sigmoid(gate * SWIGLU_GAIN) * (up + 1)
    if activation == Activation.GELU:
        return gate * _normal_cdf(gate) * up
    cubic = (gate * gate).fma(0.044715, 1) * gate * math.sqrt(8 / math.pi)
    return gate * _sigmoid(gate if activation == Activation.SILU else cubic) * up


def _sigmoid(x: Expr) -> Expr:
    small = exp(x.math("fabs") * -1)
    return small.where(x < 0, 1) / (small + 1)


def _normal_cdf(x: Expr) -> Expr:
    t = x.like(1) / x.math("fabs").fma(_ERFC_RATE * 0.5**0.5, 1)
    tail = _polynomial(t, _ERFC_SERIES) * exp(x * x * -0.5) * 0.5
    return tail.where(x < 0, tail.fma(-1, 1))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients go from the highest power down."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total
