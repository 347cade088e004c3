"""What config.json says about a model, in the terms of the one decoder."""

import json
import math
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from backends.exl2.config.families import FAMILIES, WRAPPED, WRAPPERS, Family
from backends.exl2.config.hf_config import (
    ACTIVATION_KEYS,
    HfConfig,
    LayerConfig,
    RawConfig,
    family_settings,
    without_nulls,
)
from backends.exl2.config.rope import Rope, read_rope
from common.errors import LoadError
from common.storage.model_files import bad_key, text_config


class Activation(IntEnum):
    """The MLP's activation function. Mirrored in common.cuh."""

    SILU = 0
    GELU_TANH = 1
    GELU = 2
    # gpt-oss's, of both products: (up + 1) * gate * sigmoid(SWIGLU_GAIN * gate), where gate is at
    # most SWIGLU_LIMIT and up is within it either way.
    CLAMPED_SWIGLU = 3


SWIGLU_GAIN, SWIGLU_LIMIT = 1.702, 7.0  # mirrored in common.cuh
_MOST_GROUPS = 32  # of experts: route.cu gives each a lane
_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu": Activation.GELU,
}
# Keys that say whether layers have some tensors, and the tensors by which that shows.
SWITCHES = {
    "attention_bias": ("self_attn.q_proj.bias", "self_attn.o_proj.bias"),
    "attention_out_bias": ("self_attn.o_proj.bias",),
    "mlp_bias": ("mlp.down_proj.bias",),
    "use_bias": ("mlp.down_proj.bias",),
    "use_qk_norm": ("self_attn.q_norm.weight",),
}
# Keys that change the logits, and the only values of each that the decoder computes.
_LIMITED_KEYS: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "swiglu_alpha": (SWIGLU_GAIN,),
    "swiglu_limit": (SWIGLU_LIMIT,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "moe_normalize_expert_weights": (1,),
    "scoring_func": ("sigmoid",),
    "output_gate_type": ("swish", "silu"),
    **dict.fromkeys(ACTIVATION_KEYS, tuple(_ACTIVATIONS)),
}


@dataclass(frozen=True, slots=True)
class Experts:
    """The sizes of a mixture of experts, and how its router chooses."""

    count: int
    per_token: int
    inner: int
    renormalised: bool  # whether the chosen experts' weights are scaled to sum to 1
    # A weight is its logit's sigmoid, and not a softmax. A bias is added to it, only to choose.
    sigmoid: bool = False
    scale: float = 1.0  # of the weights, at the last
    shared_inner: int = 0  # of an MLP that every token passes through as well
    own_scales: bool = False  # each expert has a learned factor on its weight
    # The experts lie in so many groups, and a token chooses only in the best `groups_per_token`:
    # those whose two best scores have the largest sums.
    groups: int = 1
    groups_per_token: int = 1
    # The shared MLP runs as one more expert, which every token takes last. The router has one more
    # logit too, whose sigmoid is that expert's weight.
    joins_shared: bool = False

    @property
    def choices(self) -> int:
        """How many experts each token passes through."""
        return self.per_token + self.joins_shared


class LayerShape(NamedTuple):
    """The fields of `Architecture` that may differ from layer to layer."""

    kv_heads: int
    head_dim: int
    rotary_dim: int
    inner: int
    keys_as_values: bool = False
    cache_source: int | None = None


@dataclass(frozen=True, slots=True)
class DeltaShape:
    """The sizes of a Gated DeltaNet block. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # how many of the newest tokens its convolution sees

    @property
    def width(self) -> int:
        """Of a token's values, and of the block's result."""
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: a token's queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def state_parts(self) -> tuple[int, int]:
        """How many floats of a state are the heads' matrices, and the convolution's last inputs."""
        return self.width * self.key_dim, (self.taps - 1) * self.channels


class LatentShape(NamedTuple):
    """The sizes of latent attention; see layers/latent_attention.py."""

    rank: int  # of the latent
    query_rank: int | None  # of the queries' own latent, if they have one
    key_dim: int  # of a head's query and key, beside the dimensions that RoPE turns
    value_dim: int


@dataclass(frozen=True, slots=True)
class Architecture:
    """A model's sizes and constants, whatever names its family gives them."""

    name: str
    family: Family
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context: int
    norm_eps: float
    activation: Activation
    experts: Experts | None
    tied: bool
    normalised_head: bool  # each token's output weights have unit length

    rotary_dim: int  # how many of a head's dimensions RoPE turns
    ropes: tuple[Rope | None, ...]  # per layer
    windows: tuple[int | None, ...]  # per layer: how many of the newest tokens attention sees

    embedding_scale: float
    residual_scale: float  # of each block's result
    attention_scale: float
    attention_cap: float | None  # a soft cap: x becomes cap * tanh(x / cap)
    qkv_limit: float | None
    logit_scale: float
    logit_cap: float | None

    switched_off: tuple[str, ...] = ()  # the keys of SWITCHES that are false
    post_norm_eps: float | None = None  # if it is not `norm_eps`
    delta_net: DeltaShape | None = None
    recurrent_layers: frozenset[int] = frozenset()  # those that have it in place of attention
    keys_as_values: bool = False  # there is no v_proj: values are keys before their norm and RoPE
    cache_source: int | None = None  # an earlier layer, whose keys and values it reads as its own
    layer_shapes: tuple[LayerShape, ...] = ()  # per layer, if they are not all as above
    layer_input: int = 0  # the width of each layer's own embedding; see layers/layer_inputs.py
    latent: LatentShape | None = None  # then `kv_heads` and `head_dim` describe what is cached

    @property
    def expert_share(self) -> float:
        """The part of a mixture's experts that a token is routed to, or 1 without experts."""
        return self.experts.per_token / self.experts.count if self.experts else 1.0

    @property
    def value_dim(self) -> int:
        """Of a cached value."""
        return self.latent.rank if self.latent else self.head_dim

    @property
    def layers(self) -> int:
        return len(self.windows)

    def in_layer(self, index: int) -> Self:
        """The architecture as that layer has it."""
        return replace(self, **self.layer_shapes[index]._asdict()) if self.layer_shapes else self

    @property
    def variants(self) -> list[Self]:
        """`in_layer`, for one layer of each shape."""
        layers = {own: index for index, own in enumerate(self.layer_shapes)}
        return [self.in_layer(index) for index in layers.values()] or [self]

    @property
    def is_indivisible(self) -> bool:
        """Whether layers read more than the residual stream, and so must be in one stage."""
        shares_caches = any(own.cache_source is not None for own in self.layer_shapes)
        return shares_caches or bool(self.layer_input)


def parse_architecture(raw: RawConfig, folder: Path) -> Architecture:
    """The architecture that a folder's config describes. Raises LoadError if we cannot run it."""
    path, names = folder / "config.json", raw.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else "unnamed"
    if name not in FAMILIES:
        raise LoadError(
            f"The architecture in {path} is {name}. Tortie runs Llama, Mistral, Qwen, Gemma and "
            "the other families of docs/models/formats.md."
        )
    try:
        family = _text_family(name, raw)
        settings = family_settings(raw, family.defaults)
        # A wrapper may decide these for its text model.
        if raw.get("tie_word_embeddings", FAMILIES[name].defaults.get("tie_word_embeddings")):
            settings["tie_word_embeddings"] = True
        settings |= without_nulls({"is_causal": raw.get("is_causal")})
        _refuse_the_unknown(settings)
        config = HfConfig.model_validate(without_nulls(settings))
        if config.kv_lora_rank:
            return _describe_latent(name, family, config, config.kv_lora_rank)
        return _describe(name, family, config)
    except ValidationError as error:
        raise bad_key(path, error) from None
    except ValueError as error:
        raise LoadError(f"Cannot run the model in {folder}: {error}.") from None


def _text_family(name: str, raw: RawConfig) -> Family:
    kind = text_config(raw).get("model_type")
    if name not in WRAPPERS or kind is None:
        return FAMILIES[name]
    if str(kind) not in WRAPPED:
        raise ValueError(
            f"the model_type of its text_config is {kind}, and in a {name} Tortie runs only "
            f"{', '.join(WRAPPED)}"
        )
    return WRAPPED[kind]


def _refuse_the_unknown(settings: dict[str, Any]) -> None:
    limited = dict(_LIMITED_KEYS)
    if "global_head_dim" not in settings:  # its family has the same heads in every layer
        limited["per_layer_config"] = ({},)
    for key, known in limited.items():
        if key in settings and settings[key] not in known:
            raise ValueError(f"it sets {key} to {json.dumps(settings[key])}, which Tortie lacks")


def _describe(name: str, family: Family, config: HfConfig) -> Architecture:
    hidden, layers = config.hidden_size, config.num_hidden_layers
    activation = (config.hidden_act == "gelu" and family.activation) or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise ValueError(f"its ffn_act_fn is {activation}, which Tortie lacks")
    heads = config.num_attention_heads
    kv_heads = 1 if config.multi_query else config.num_key_value_heads or heads
    if len(config.layer_types or range(layers)) < layers:
        raise ValueError("its layer_types are fewer than its layers")
    if len(config.rope_layers or range(layers)) < layers:
        raise ValueError("its no_rope_layers or layer_rope_theta are fewer than its layers")

    head_dim, inner = config.head_dim or hidden // heads, config.intermediate_size or 4 * hidden
    windowed = [
        config.layer_types[layer] == "sliding_attention"
        if config.layer_types
        else family.windowed(config, layer)
        for layer in range(layers)
    ]
    windowed[-1] &= not family.global_last_layer
    ropes = tuple(_rope(family, config, *layer) for layer in enumerate(windowed))
    turned = next((rope.partial_rotary_factor for rope in ropes if rope), 0)
    usual = LayerShape(kv_heads, head_dim, int(head_dim * turned), inner)
    layer_shapes = _layer_shapes(config, usual, turned, windowed)
    for rope, own in zip(ropes, layer_shapes, strict=True):
        if heads % own.kv_heads:
            raise ValueError(
                f"its {heads} heads do not divide among {own.kv_heads} key-value heads"
            )
        if rope:
            rope.check(own.rotary_dim)
    window = (config.use_sliding_window and config.sliding_window) or None
    is_scaled = config.scale_attn_weights and family.scaled_scores
    score_divisor = (config.query_pre_attn_scalar or head_dim) if is_scaled else 1
    depth_scale = config.scale_depth / math.sqrt(layers) if config.scale_depth else 1
    width_scale = (config.dim_model_base or hidden) / hidden
    return Architecture(
        name=name,
        family=family,
        hidden=hidden,
        inner=inner,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        context=max([config.max_position_embeddings, *(rope.reach for rope in ropes if rope)]),
        norm_eps=config.norm_eps,
        activation=Activation.CLAMPED_SWIGLU
        if family.clamped_activation
        else _ACTIVATIONS[activation],
        experts=_experts(family, config, config.moe_intermediate_size or inner),
        tied=config.tie_word_embeddings,
        normalised_head=config.norm_head,
        rotary_dim=usual.rotary_dim,
        ropes=ropes,
        windows=tuple(window if local else None for local in windowed),
        embedding_scale=math.sqrt(hidden)
        if family.scaled_embeddings
        else config.embedding_multiplier,
        residual_scale=config.residual_multiplier * depth_scale,
        attention_scale=config.attention_multiplier
        or config.qk_scale_factor / math.sqrt(score_divisor),
        attention_cap=config.attn_logit_softcapping,
        qkv_limit=config.clip_qkv,
        logit_scale=config.logit_scale / config.logits_scaling * width_scale,
        logit_cap=config.final_logit_softcapping,
        switched_off=tuple(key for key in SWITCHES if not getattr(config, key)),
        post_norm_eps=config.post_norm_eps,
        delta_net=_delta_net(config) if family.delta_net else None,
        recurrent_layers=_recurrent_layers(family, config),
        layer_shapes=layer_shapes if set(layer_shapes) != {usual} else (),
        layer_input=config.hidden_size_per_layer_input,
    )


def _describe_latent(name: str, family: Family, config: HfConfig, rank: int) -> Architecture:
    turned, key_dim = config.qk_rope_head_dim, config.qk_nope_head_dim
    if config.rope_interleave:
        family = replace(family, rope="interleaved")
    rope_key = config.model_copy(update={"num_key_value_heads": 1, "head_dim": turned})
    shape = _describe(name, family, rope_key)
    gain = rope.score_gain if (rope := shape.ropes[0]) else 1
    return replace(
        shape,
        head_dim=turned + rank,
        attention_scale=gain / math.sqrt(key_dim + turned),
        latent=LatentShape(rank, config.q_lora_rank, key_dim, config.v_head_dim),
    )


def _experts(family: Family, config: HfConfig, inner: int) -> Experts | None:
    if not (config.experts and config.enable_moe_block):
        return None
    per_token = min(config.experts_per_token, config.experts)
    groups, kept = (config.n_group, config.topk_group)
    if kept >= groups:
        groups = kept = 1
    size, left_over = divmod(config.experts, groups)
    if groups > 1 and (left_over or size < 2 or kept * size < per_token or groups > _MOST_GROUPS):
        raise ValueError(
            f"its n_group and topk_group cannot choose {per_token} of {config.experts} experts "
            f"within {kept} of {groups} equal groups, as its n_routed_experts and "
            "num_experts_per_tok ask"
        )
    return Experts(
        config.experts,
        per_token,
        inner,
        config.norm_topk_prob,
        family.sigmoid_router,
        config.routed_scaling_factor,
        config.shared_expert_intermediate_size or config.n_shared_experts * inner,
        own_scales=family.experts_beside_mlp,
        groups=groups,
        groups_per_token=kept,
    )


def _layer_shapes(
    config: HfConfig, usual: LayerShape, turned: float, windowed: list[bool]
) -> tuple[LayerShape, ...]:
    shapes = [_with_own_heads(config, usual, turned, *layer) for layer in enumerate(windowed)]
    caching = max(len(shapes) - config.num_kv_shared_layers, 0)
    last_of_kind = {(windowed[layer], shapes[layer]): layer for layer in range(caching)}
    inner = usual.inner * (1 + config.use_double_wide_mlp)
    for layer in range(caching, len(shapes)):
        if (source := last_of_kind.get((windowed[layer], shapes[layer]))) is None:
            raise ValueError(f"its num_kv_shared_layers leave layer {layer} no cache of its kind")
        shapes[layer] = shapes[layer]._replace(inner=inner, cache_source=source)
    return tuple(shapes)


def _with_own_heads(
    config: HfConfig, usual: LayerShape, turned: float, layer: int, windowed: bool
) -> LayerShape:
    own, keys_as_values = LayerConfig(), config.attention_k_eq_v and not windowed
    if config.per_layer_config is not None:
        own = config.per_layer_config.get(layer, own)
    elif not windowed:
        kv_heads = config.num_global_key_value_heads if keys_as_values else None
        own = LayerConfig(head_dim=config.global_head_dim, num_key_value_heads=kv_heads)
    kv_heads, head_dim = own.num_key_value_heads or usual.kv_heads, own.head_dim or usual.head_dim
    return LayerShape(kv_heads, head_dim, int(head_dim * turned), usual.inner, keys_as_values)


def _delta_net(config: HfConfig) -> DeltaShape:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("its linear_num_value_heads do not divide among its linear_num_key_heads")
    if (config.linear_key_head_dim | config.linear_value_head_dim) % 16:
        raise ValueError("its linear_key_head_dim or linear_value_head_dim is no multiple of 16")
    return DeltaShape(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )


def _recurrent_layers(family: Family, config: HfConfig) -> frozenset[int]:
    kinds, interval = config.layer_types, config.full_attention_interval
    layers = frozenset(
        layer
        for layer in range(config.num_hidden_layers)
        if (kinds[layer] == "linear_attention" if kinds else (layer + 1) % interval)
    )
    if layers and not family.delta_net:
        raise ValueError("it has bad layer_types, since its family has no linear_attention")
    if len(layers) == config.num_hidden_layers:
        raise ValueError("its layer_types or full_attention_interval leave it no attention")
    return layers


def _rope(family: Family, config: HfConfig, layer: int, windowed: bool) -> Rope | None:
    has_rope = config.rope_layers[layer] if config.rope_layers else family.has_rope(config, layer)
    if not (family.rope and has_rope and (windowed or family.rope_in_global_layers)):
        return None
    return read_rope(config, windowed, family.defaults.keys())
