"""What the decoder hands its kernels, besides activations and matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.config.architecture import Activation, DeltaShape
from backends.exl2.spec.cache import CacheFormat


class Norm(NamedTuple):
    """The weights of an RMS norm or a LayerNorm."""

    weight: Tensor  # float32
    eps: float
    bias: Tensor | None = None
    centred: bool = False  # LayerNorm, in place of RMS
    is_identity: bool = False  # where a family has no norm: values pass as they are

    def to(self, device: torch.device) -> "Norm":
        bias = None if self.bias is None else self.bias.to(device, copy=True)
        return self._replace(weight=self.weight.to(device), bias=bias)


class Update(NamedTuple):
    """A block's result, on its way into the residual stream: scale * norm(values)."""

    values: Tensor
    norm: Norm | None = None  # RMS, without a bias
    scale: float = 1.0
    stream_scale: float = 1.0  # of the whole residual stream, once this is added


class Rotation(NamedTuple):
    """RoPE, on the first 2 * len(frequencies) dimensions of each query and key."""

    frequencies: Tensor  # float32, in radians per position
    interleaved: bool = False  # it pairs neighbours, and not the two halves
    gain: float = 1.0

    @property
    def dims(self) -> int:
        return 2 * len(self.frequencies)


class GateColumns(NamedTuple):
    """The columns of attention's first product, if each head's query is followed by its gate."""

    qkv: Tensor
    gates: Tensor  # in the order in which the output matrix takes its input


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's cache, and how it is written and read."""

    keys: Tensor  # [slots, kv_heads, a vector as `format` keeps it], with their positions applied
    values: Tensor
    format: CacheFormat
    heads: int
    rotation: Rotation
    scale: float
    window: int | None = None  # how many of the newest tokens a query sees, its own included
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    limit: float | None = None  # clamps queries, keys and values, before all else
    norm: Norm | None = None  # before RoPE; a row for each query head and then each key head
    query_gains: Callable[[Tensor], Tensor] | None = None  # by position, after RoPE
    group: int | None = None  # the cache group whose pages it has, if not the main pool's
    norms_across_heads: bool = False  # `norm` takes all the queries as one vector, and all the keys
    gate: Callable[[Tensor], Tensor] | None = None  # of the input; its sigmoid scales the result
    gate_columns: GateColumns | None = None  # of such a gate that comes with the queries
    keys_as_values: bool = False  # the first product has no values: they are its keys, as they come
    normed_values: bool = False  # `norm` takes them too, but has no weights for them
    sinks: Tensor | None = None  # float32: for each head, one more score, which has no value
    borrows_cache: bool = False  # an earlier layer writes it: the first product is only queries
    latent_rank: int | None = None  # if set, `values` are `keys`: a value is so much of their end

    @property
    def caches(self) -> tuple[Tensor, ...]:
        """The keys, and the values if they are apart."""
        return (self.keys,) if self.latent_rank else (self.keys, self.values)

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def head_dim(self) -> int:
        return self.format.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent_rank or self.head_dim


class Latent(NamedTuple):
    """One latent attention layer's norm of the latent, and each head's matrices from it."""

    norm: Norm  # RMS
    to_keys: Tensor  # [heads, the latent, a key's dimensions without RoPE]
    to_values: Tensor  # [heads, a value, the latent]


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One Gated DeltaNet layer's states, and its weights but for the matrices. All are float32."""

    shape: DeltaShape
    states: Tensor  # [states, floats], each in the `state_parts` of the shape
    convolution: Tensor  # [taps, channels], the oldest token's first
    activation: Activation  # after the convolution
    decay_rates: Tensor  # by value head: its decay is exp(-rate * softplus(a + bias))
    decay_bias: Tensor
    norm: Norm  # RMS, of each value head's result
