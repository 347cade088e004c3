"""Rotary position embeddings: their settings in config.json, and their frequencies."""

import math
from collections.abc import Container
from typing import Any, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from backends.exl2.config.hf_config import HfConfig, without_nulls

_LONGROPE = ("longrope", "su")
# Dynamic scaling changes nothing within the model's own context, nor does M-RoPE for text.
KINDS = ("default", "dynamic", "mrope", "linear", "llama3", "yarn", "proportional", *_LONGROPE)
_FAMILY_KEYS = ("partial_rotary_factor", "llama_4_scaling_beta")  # which only some families read


def automatic_alpha(stretch: float) -> float:
    """The NTK alpha for a context `stretch` times the model's own, by exllamav2's fit."""
    return 1.0 if stretch <= 1 else -0.13436 + 0.80541 * stretch + 0.28833 * stretch**2


class Rope(BaseModel, frozen=True, allow_inf_nan=False):
    """RoPE's settings: config.json's `rope_parameters`, or its older theta and `rope_scaling`."""

    kind: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float = Field(gt=1)
    partial_rotary_factor: float = Field(gt=0, le=1)
    original_max_position_embeddings: int = Field(gt=1)
    factor: PositiveFloat
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True  # whether the ends of YaRN's ramp are whole pairs
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0
    llama_4_scaling_beta: NonNegativeFloat = 0.0  # see `query_gains`
    proportion: float = Field(1.0, gt=0, le=1)  # of the pairs that turn, if proportional
    short_factor: tuple[PositiveFloat, ...] = (1.0,)
    long_factor: tuple[PositiveFloat, ...] = (1.0,)

    # Ours, from the settings of the load.
    linear_scale: PositiveFloat = 1.0
    is_long: bool = False

    @property
    def reach(self) -> int:
        """The context that YaRN gives. Users add it to a config without raising its length."""
        return (
            int(self.original_max_position_embeddings * self.factor) if self.kind == "yarn" else 0
        )

    @property
    def gain(self) -> float:
        """What the turned dimensions of queries and keys are multiplied by."""
        growth = math.log(max(self.factor, 1))
        if self.kind == "yarn":
            both = self.mscale and self.mscale_all_dim
            over, under = (self.mscale, self.mscale_all_dim) if both else (1, 0)
            return self.attention_factor or (1 + 0.1 * over * growth) / (1 + 0.1 * under * growth)
        if self.kind in _LONGROPE:
            share = growth / math.log(self.original_max_position_embeddings)
            return self.attention_factor or math.sqrt(1 + share)
        return 1.0

    @property
    def score_gain(self) -> float:
        """What latent attention multiplies its scores by, beside the `gain`."""
        growth = math.log(max(self.factor, 1)) if self.kind != "default" else 0
        return (1 + 0.1 * self.mscale_all_dim * growth) ** 2

    def query_gains(self, positions: Tensor) -> Tensor:
        """What whole queries are multiplied by at these positions: 1 in the original context."""
        contexts = positions // self.original_max_position_embeddings
        return contexts.log1p().mul_(self.llama_4_scaling_beta).add_(1)

    def check(self, dims: int) -> None:
        """Raises ValueError if Tortie cannot turn that many dimensions with these settings."""
        if self.kind not in KINDS:
            raise ValueError(
                f"it asks for {self.kind} RoPE scaling, which Tortie lacks. Remove the scaling "
                "from config.json to run the model at its shorter context"
            )
        if dims < 4 or dims % 2:
            raise ValueError(f"its head_dim and partial_rotary_factor give RoPE {dims} dimensions")
        if self.kind in _LONGROPE and {len(self.short_factor), len(self.long_factor)} != {
            dims // 2
        }:
            raise ValueError(f"its short_factor and long_factor need {dims // 2} numbers each")

    def stretched(self, scale: float, alpha: float, dims: int, max_seq_len: int) -> Self:
        """A copy with the user's NTK alpha, and their linear scale in place of the model's own.

        LongRoPE's factors follow max_seq_len, not each request, so that cached keys stay valid.
        """
        if self.kind == "yarn":
            return self
        changes = {
            "kind": "default" if self.kind == "linear" and scale != 1 else self.kind,
            "rope_theta": self.rope_theta * alpha ** (dims / (dims - 2)),
            "linear_scale": scale,
            "is_long": max_seq_len > self.original_max_position_embeddings,
        }
        return self.model_copy(update=changes)

    def frequencies(self, dims: int) -> Tensor:
        """How fast each pair of dimensions turns: float32 [dims / 2], in radians per position."""
        return self._own_frequencies(dims) / self.linear_scale

    def _own_frequencies(self, dims: int) -> Tensor:
        plain: Tensor = 1.0 / self.rope_theta ** (torch.arange(0, dims, 2) / dims)
        if self.kind == "linear":
            return plain / self.factor
        if self.kind == "proportional":
            return plain / self.factor * (torch.arange(dims // 2) < self.proportion * dims // 2)
        if self.kind in _LONGROPE:
            return plain / torch.tensor(self.long_factor if self.is_long else self.short_factor)
        # Both of these slow down the pairs that turn seldom within the original context.
        circle = self.original_max_position_embeddings / (2 * math.pi)
        if self.kind == "llama3":
            band = self.high_freq_factor - self.low_freq_factor
            slowed = (self.high_freq_factor - plain * circle) / band
        elif self.kind == "yarn":
            fast, slow = (
                dims / 2 * math.log(circle / turns, self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            first, last = max(fast, 0), min(slow, dims - 1)
            slowed = (torch.arange(dims // 2) - first) / (last - first or 0.001)
        else:
            return plain
        return torch.lerp(plain, plain / self.factor, slowed.clamp(0, 1))


def read_rope(config: HfConfig, windowed: bool, family_keys: Container[str]) -> Rope:
    """The RoPE of the layers with a window, or of the others, in a family that reads those keys."""
    given = without_nulls(_parameters(config, windowed))
    if given.get("rope_type") == "proportional":  # whose pairs and exponents span the whole head
        share = given.get("partial_rotary_factor", config.partial_rotary_factor)
        given = {"factor": 1} | given | {"partial_rotary_factor": 1, "proportion": share}
    given = {key: given[key] for key in given if key in family_keys or key not in _FAMILY_KEYS}
    if "long_factor" in given and given.get("rope_type", given.get("type")) == "yarn":
        given["rope_type"] = "longrope"  # as the first Phi-3 configs call it
    if config.rope_local_base_freq:  # with settings by kind of layer, Transformers reads neither
        given.pop("truncate", None)
    elif config.original_max_position_embeddings:
        given["original_max_position_embeddings"] = config.original_max_position_embeddings
    implied = {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": _turned_share(config),
        "original_max_position_embeddings": config.max_position_embeddings,
        "factor": 1,
    }
    rope = Rope.model_validate(implied | given)
    stretch = config.max_position_embeddings / rope.original_max_position_embeddings
    return rope.model_copy(update={"factor": rope.factor if "factor" in given else stretch})


def _turned_share(config: HfConfig) -> float:
    is_implied = "partial_rotary_factor" not in config.model_fields_set
    if is_implied and config.rotary_dim and config.head_dim:
        return config.rotary_dim / config.head_dim
    return config.partial_rotary_factor


def _parameters(config: HfConfig, windowed: bool) -> dict[str, Any]:
    newer, older = config.rope_parameters, config.rope_scaling
    own = newer.get("sliding_attention" if windowed else "full_attention")
    own = own if isinstance(own, dict) else {}
    if config.rope_local_base_freq:  # Gemma 3 and Olmo 3, whose older keys are for global layers
        return {"rope_theta": config.rope_local_base_freq} | own if windowed else own | older
    theta = older.get("rope_theta", config.rope_theta)
    if older and newer.get("rope_theta", theta) != theta:
        raise ValueError(
            "its rope_scaling replaces rope_parameters, and so loses their rope_theta. Move the "
            "scaling into rope_parameters"
        )
    return older or own or newer
