"""Finds the decoder's keys in config.json, under every name that families give them."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from common.storage.model_files import text_config

RawConfig = dict[str, Any]  # config.json as it is written
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]

_SECTIONS = ("attn_config", "ffn_config")  # DBRX keeps some keys one level down
# What every family reads, beside the keys of its defaults.
_SHARED_KEYS = {
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("max_position_embeddings", "max_sequence_length", "model_max_length"),
    *("rope_theta", "rope_parameters", "rope_scaling", "original_max_position_embeddings"),
    *("tie_word_embeddings", "quantization_config", "is_causal", "per_layer_config"),
}
# A null switches these off. For any other key it asks for the default.
_NULLABLE_KEYS = {
    *("num_key_value_heads", "head_dim", "sliding_window", "moe_normalize_expert_weights"),
    *("attn_logit_softcapping", "final_logit_softcapping", "hidden_size_per_layer_input"),
    *("q_lora_rank", "rope_interleave"),
}
# Models that were stretched by linear RoPE scaling give their real context under the first two.
_CONTEXT_NAMES = (
    "max_sequence_length",
    "model_max_length",
    "max_position_embeddings",
    "max_seq_len",
    "n_positions",
)
ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function")


def _also(*names: str | AliasPath) -> Any:
    return Field(validation_alias=AliasChoices(*names))


class LayerConfig(BaseModel, extra="forbid"):
    """What one layer may have in place of the model's own."""

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class HfConfig(BaseModel, allow_inf_nan=False):
    """The keys that the decoder needs, validated, from the result of `family_settings`."""

    hidden_size: Annotated[PositiveInt, _also("d_model", "hidden_size", "n_embd")]
    intermediate_size: Annotated[
        PositiveInt | None, _also("intermediate_size", "ffn_hidden_size", "n_inner")
    ] = None
    num_hidden_layers: Annotated[PositiveInt, _also("num_hidden_layers", "n_layers", "n_layer")]
    num_attention_heads: Annotated[PositiveInt, _also("num_attention_heads", "n_heads", "n_head")]
    num_key_value_heads: Annotated[
        PositiveInt | None, _also("num_key_value_heads", "kv_n_heads")
    ] = None
    multi_query: bool = False
    head_dim: PositiveInt | None = None
    # Of the layers without a window, unless `per_layer_config` has replaced the first two.
    global_head_dim: PositiveInt | None = None
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    per_layer_config: dict[int, LayerConfig] | None = None
    num_kv_shared_layers: NonNegativeInt = 0  # the last ones, which read earlier layers' caches
    use_double_wide_mlp: bool = False  # in those
    hidden_size_per_layer_input: NonNegativeInt = 0
    vocab_size: PositiveInt
    max_position_embeddings: Annotated[PositiveInt, _also(*_CONTEXT_NAMES)] = 2048
    norm_eps: Annotated[
        PositiveFloat, _also("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "rms_norm_eps")
    ] = 1e-5
    post_norm_eps: PositiveFloat | None = None
    hidden_act: Annotated[str, _also(*ACTIVATION_KEYS, AliasPath("ffn_act_fn", "name"))] = "silu"
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] = {}

    rope_theta: PositiveFloat = 10000.0
    rope_local_base_freq: PositiveFloat | None = None  # of the layers with a window
    rope_parameters: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}  # their older name
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    rotary_dim: PositiveInt | None = None  # in place of that factor
    original_max_position_embeddings: PositiveInt | None = None
    # For each layer, 0 if it has no RoPE.
    rope_layers: Annotated[list[float] | None, _also("no_rope_layers", "layer_rope_theta")] = None
    no_rope_layer_interval: PositiveInt = 4

    sliding_window: NonNegativeInt = 0
    layer_types: list[LayerType] | None = None
    sliding_window_pattern: PositiveInt = 1
    use_sliding_window: bool = True
    max_window_layers: NonNegativeInt = 28

    full_attention_interval: PositiveInt = 1  # the other layers are recurrent
    linear_num_key_heads: PositiveInt = 1
    linear_num_value_heads: PositiveInt = 1
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    kv_lora_rank: PositiveInt | None = None  # with it, attention is latent
    q_lora_rank: PositiveInt | None = None
    qk_rope_head_dim: PositiveInt = 64
    qk_nope_head_dim: PositiveInt = 128
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = False

    experts: Annotated[
        NonNegativeInt,
        _also("num_local_experts", "num_experts", "moe_num_experts", "n_routed_experts"),
    ] = 0
    enable_moe_block: bool = True
    experts_per_token: Annotated[
        PositiveInt, _also("num_experts_per_tok", "moe_top_k", "top_k_experts")
    ] = 2
    moe_intermediate_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    n_shared_experts: NonNegativeInt = 0
    shared_expert_intermediate_size: PositiveInt | None = None  # in place of that count

    attention_multiplier: PositiveFloat | None = None
    qk_scale_factor: PositiveFloat = 1.0
    scale_attn_weights: bool = True
    query_pre_attn_scalar: PositiveFloat | None = None
    attn_logit_softcapping: PositiveFloat | None = None
    clip_qkv: PositiveFloat | None = None
    embedding_multiplier: Annotated[PositiveFloat, _also("embedding_multiplier", "scale_emb")] = 1.0
    residual_multiplier: PositiveFloat = 1.0
    scale_depth: PositiveFloat | None = None
    logit_scale: Annotated[PositiveFloat, _also("logit_scale", "output_multiplier")] = 1.0
    logits_scaling: PositiveFloat = 1.0
    dim_model_base: PositiveInt | None = None
    final_logit_softcapping: PositiveFloat | None = None
    norm_head: bool = False

    attention_bias: bool = True
    attention_out_bias: bool = True
    mlp_bias: bool = True
    use_bias: bool = True
    use_qk_norm: bool = True


def flatten(raw: RawConfig, defaults: dict[str, Any]) -> dict[str, Any]:
    """All the text model's keys that have a value, over the defaults, in one level."""
    return without_nulls(defaults | _text_keys(raw))


def family_settings(raw: RawConfig, defaults: dict[str, Any]) -> dict[str, Any]:
    """The keys that a family with these defaults reads, as the config sets them or by default."""
    given = {
        key: value
        for key, value in _text_keys(raw).items()
        if key in _SHARED_KEYS or key in defaults
        if value is not None or key in _NULLABLE_KEYS
    }
    return defaults | given


def without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _text_keys(raw: RawConfig) -> dict[str, Any]:
    text = text_config(raw)
    sections = [text[name] for name in _SECTIONS if isinstance(text.get(name), dict)]
    keys = {key: value for level in (text, *sections) for key, value in level.items()}
    return keys | without_nulls({"rope_theta": text.get("rope_theta")})  # as in Transformers
