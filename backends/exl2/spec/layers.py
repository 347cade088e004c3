"""What each layer computes and what it caches. The memory plan and the builder both read these."""

from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.config.architecture import Activation, DeltaShape, Experts
from backends.exl2.config.rope import Rope
from backends.exl2.spec.cache import CacheFormat

WINDOW_GROUP = 0  # the cache group of the layers that hold only their window


class AttentionSpec(NamedTuple):
    """Causal self-attention."""

    heads: int
    scale: float
    rope: Rope | None
    rotary_dim: int  # how many of a head's dimensions RoPE turns
    interleaved: bool  # RoPE pairs neighbours, and not the two halves
    window: int | None  # how many of the newest tokens a query sees, its own included
    cap: float | None  # a score becomes cap * tanh(score / cap)
    limit: float | None  # clamps queries, keys and values, before all else
    norms_across_heads: bool = False  # their norm takes all the queries at once, and all the keys
    gate_in_queries: bool = False  # each head's query is followed by a gate for its result
    keys_as_values: bool = False  # values are the keys, before their norm and RoPE
    normed_values: bool = False  # as keys are, but without weights


class DeltaNetSpec(NamedTuple):
    """Gated DeltaNet, which is recurrent."""

    shape: DeltaShape
    activation: Activation  # after its convolution
    by_key_head: bool  # its matrices hold each key head's share of their parts in turn


class MlpSpec(NamedTuple):
    """One MLP for all tokens."""

    activation: Activation


class MoeSpec(NamedTuple):
    """A mixture of experts: a router chooses some of its MLPs for each token."""

    activation: Activation
    experts: Experts


class CacheSpec(NamedTuple):
    """A paged cache with a key and a value for every token, or for those in its window."""

    kv_heads: int
    format: CacheFormat
    group: int | None = None  # the cache group whose pages it has, if not the main pool's
    source: int | None = None  # the earlier layer whose cache it is, if this one only reads it
    latent_rank: int | None = None  # if set, it has only keys: a value is so much of their end

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        """A token's size in the cache, where activations have this type."""
        length, stored = self.format.vector(dtype)
        vectors = self._tensors * self.kv_heads
        return vectors * length * stored.itemsize if self.source is None else 0

    def keys_and_values(self, memory: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Views the layer's bytes as two tensors of [slots, kv_heads, a stored vector].

        In a latent cache the two are the same.
        """
        length, stored = self.format.vector(dtype)
        tensors = memory.view(stored).view(self._tensors, -1, self.kv_heads, length)
        return tensors[0], tensors[-1]

    @property
    def _tensors(self) -> int:
        return 1 if self.latent_rank else 2


class StateSpec(NamedTuple):
    """A pool of recurrent states, each of which stands for all of a sequence's tokens."""

    floats: int

    @property
    def nbytes(self) -> int:
        """Of one state. It is float32 on every device, since its errors would add up."""
        return 4 * self.floats

    def states(self, memory: Tensor) -> Tensor:
        """Views the layer's bytes as [states, floats]."""
        return memory.view(torch.float32).view(-1, self.floats)


class LayerSpec(NamedTuple):
    """A decoder layer: a block that mixes tokens, one that works on each alone, and its cache."""

    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | MoeSpec
    cache: CacheSpec | StateSpec

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.cache.bytes_per_token(dtype) if isinstance(self.cache, CacheSpec) else 0

    @property
    def bytes_per_state(self) -> int:
        return self.cache.nbytes if isinstance(self.cache, StateSpec) else 0
