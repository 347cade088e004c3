"""How each family of models departs from Llama.

What a checkpoint shows for itself needs no entry: biases, norms of queries and keys, learned
positions, and which layers have experts. Nor does what config.json states, such as scales and caps.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from backends.exl2.config import defaults
from backends.exl2.config.hf_config import HfConfig

Renames = tuple[tuple[str, str], ...]  # patterns, and what replaces each


def _never(config: HfConfig, layer: int) -> bool:
    return False


def _always(config: HfConfig, layer: int) -> bool:
    return True


def _upper_layers(config: HfConfig, layer: int) -> bool:
    return layer >= config.max_window_layers


def _every_other(config: HfConfig, layer: int) -> bool:
    return layer % 2 == 0


def _by_pattern(config: HfConfig, layer: int) -> bool:
    return (layer + 1) % config.sliding_window_pattern != 0


def _three_in_four(config: HfConfig, layer: int) -> bool:
    return (layer + 1) % 4 != 0


def _five_in_six(config: HfConfig, layer: int) -> bool:
    return (layer + 1) % 6 != 0


def _three_in_four_from_the_end(config: HfConfig, layer: int) -> bool:
    return (config.num_hidden_layers - 1 - layer) % 4 != 0


def _by_rope_interval(config: HfConfig, layer: int) -> bool:
    return (layer + 1) % config.no_rope_layer_interval != 0


def _without_rope(config: HfConfig, layer: int) -> bool:
    listed = config.rope_layers
    return not (listed[layer] if listed else _by_rope_interval(config, layer))


@dataclass(frozen=True, slots=True)
class Family:
    """A family's departures from Llama.

    `renames` turn its tensor names, original or converted, into those of spec/weights.py.
    """

    renames: Renames = ()
    defaults: dict[str, Any] = field(default_factory=dict)  # see defaults.py
    windowed: Callable[[HfConfig, int], bool] = _never  # unless config.json has layer_types
    rope: Literal["halves", "interleaved"] | None = "halves"
    rope_in_global_layers: bool = True
    centred_norms: bool = False  # LayerNorm, in place of RMS
    norm_offset: int = 0  # added to every norm's weights
    scaled_embeddings: bool = False  # by the root of the hidden size
    activation: str | None = None  # what config.json means by `gelu`
    gated: bool = True
    parallel: bool = False  # attention and the MLP read one norm
    post_norms: bool = False  # each block's result is normed before it is added
    qkv_by_kv_head: bool = False  # a fused matrix holds each key-value head's q, k and v in turn
    transposed: bool = False  # if unquantised: every quantiser undoes it
    has_rope: Callable[[HfConfig, int], bool] = _always  # unless config.json lists the layers
    pre_norms: bool = True  # each block reads a norm of the residual stream
    # Of queries and keys: the checkpoint's for each head, if any; its for all heads at once; or
    # one without weights for each head.
    qk_norm: Literal["by_head", "across_heads", "weightless"] = "by_head"
    normed_embeddings: bool = False  # by an RMS norm without weights
    offset_in_last_norm: bool = True  # whether `norm_offset` applies after the last layer too
    gated_attention: bool = False  # its result is multiplied by sigmoid(self_attn.gate_proj)
    sigmoid_router: bool = False  # see `Experts`
    gate_in_queries: bool = False  # as `gated_attention`, by a second half of each head in q_proj
    gated_shared_expert: bool = False  # its result is multiplied by sigmoid(shared_expert_gate)
    # How its recurrent layers store their inputs, if it has any: in four matrices, or in two that
    # hold each key head's share of them in turn.
    delta_net: Literal["apart", "by_key_head"] | None = None
    global_last_layer: bool = False  # it has no window, whatever layer_types says
    scaled_scores: bool = True  # attention divides them by the root of a head's size
    normed_values: bool = False  # by an RMS norm without weights, for each head
    layer_scalars: bool = False  # each layer ends by scaling the whole residual stream
    experts_beside_mlp: bool = False  # see layers/side_experts.py
    sinks: bool = False  # each head has one more score in its softmax, which has no value
    clamped_activation: bool = False  # see `Activation`


def _norms(attention: str, mlp: str) -> Renames:
    return (rf"\.{attention}\.", ".input_layernorm."), (rf"\.{mlp}\.", ".post_attention_layernorm.")


def _mlp(gate: str, up: str, down: str) -> Renames:
    names = {gate: "gate_proj", up: "up_proj", down: "down_proj"}
    return tuple((rf"\.{old}\b", f".{new}") for old, new in names.items())


_EXPERTS = (r"\.block_sparse_moe\.", ".mlp.")
_POST_NORMS = (
    (r"\.post_attention_layernorm\.", ".post_self_attn_layernorm."),
    (r"\.pre_feedforward_layernorm\.", ".post_attention_layernorm."),
    (r"\.post_feedforward_layernorm\.", ".post_mlp_layernorm."),
)
_GPT_MLP = ((r"\.mlp\.c_fc\.", ".mlp.up_proj."), (r"\.mlp\.c_proj\.", ".mlp.down_proj."))

_LLAMA = Family(defaults=defaults.LLAMA)
_MISTRAL = Family(defaults=defaults.MISTRAL, windowed=_always)
_MINISTRAL_3 = Family(defaults=defaults.MINISTRAL_3, windowed=_always)
_MISTRAL_4 = Family(defaults=defaults.MISTRAL_4)
_MIXTRAL = Family((_EXPERTS, *_mlp("w1", "w3", "w2")), defaults.MIXTRAL, windowed=_always)
_QWEN_2 = Family(defaults=defaults.QWEN_2, windowed=_upper_layers)
_QWEN_3 = replace(_QWEN_2, defaults=defaults.QWEN_3)
_QWEN_VL = replace(_QWEN_2, defaults=defaults.QWEN_VL)
_QWEN_3_5 = Family(
    defaults=defaults.QWEN_3_5, norm_offset=1, gate_in_queries=True, delta_net="apart"
)
_QWEN_3_5_MOE = replace(
    _QWEN_3_5,
    renames=((r"\.shared_expert\.", ".shared_experts."),),
    defaults=defaults.QWEN_3_5_MOE,
    gated_shared_expert=True,
)
_GEMMA = Family(
    defaults=defaults.GEMMA, norm_offset=1, scaled_embeddings=True, activation="gelu_new"
)
_GEMMA_2 = replace(
    _GEMMA,
    renames=_POST_NORMS,
    defaults=defaults.GEMMA_2,
    windowed=_every_other,
    activation=None,
    post_norms=True,
)
_GEMMA_3 = replace(_GEMMA_2, defaults=defaults.GEMMA_3, windowed=_by_pattern)
_GEMMA_4 = Family(
    renames=(
        *_POST_NORMS,
        (r"\.router\.proj\.", ".mlp.gate."),
        (r"(?<=\d)(\.moe)?\.experts\.", ".mlp.experts."),
    ),
    defaults=defaults.GEMMA_4,
    windowed=_five_in_six,
    global_last_layer=True,
    scaled_embeddings=True,
    post_norms=True,
    scaled_scores=False,
    normed_values=True,
    layer_scalars=True,
    experts_beside_mlp=True,
)
_GEMMA_4_UNIFIED = replace(_GEMMA_4, defaults=defaults.GEMMA_4_UNIFIED)
_COHERE = Family(defaults=defaults.COHERE, rope="interleaved", centred_norms=True, parallel=True)
_GPT = Family(
    renames=(
        (r"^(transformer\.|model\.)?ln_f\.", "model.norm."),
        (r"^(transformer\.)?wte\.", "model.embed_tokens."),
        (r"^(transformer\.)?wpe\.", "model.wpe."),
        (r"^(transformer\.)?h\.", "model.layers."),
        (r"\.attn\.c_attn\.", ".self_attn.qkv_proj."),
        (r"\.attn\.c_proj\.", ".self_attn.o_proj."),
        *_norms("ln_1", "ln_2"),
        *_GPT_MLP,
    ),
    rope=None,
    centred_norms=True,
    gated=False,
)

# These wrap any text model. The `model_type` of their text_config chooses its family, and their
# rows in FAMILIES are for one that has none.
WRAPPERS = ("Mistral3ForConditionalGeneration", "LlavaForConditionalGeneration")
WRAPPED = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": _MINISTRAL_3,
    "mistral4": _MISTRAL_4,
    "qwen2": _QWEN_2,
    "qwen3": _QWEN_3,
}

FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "LLaMAForCausalLM": _LLAMA,
    "IndexForCausalLM": Family(defaults=defaults.INDEX),
    "GraniteForCausalLM": Family(defaults=defaults.GRANITE),
    "MiniCPMForCausalLM": Family(defaults=defaults.MINICPM),
    "YiForCausalLM": Family(_norms("ln1", "ln2"), defaults.LLAMA_LIKE),
    "OrionForCausalLM": Family(defaults=defaults.LLAMA_LIKE, centred_norms=True),
    "InternLM2ForCausalLM": Family(
        defaults=defaults.LLAMA_LIKE,
        renames=(
            (r"^output\.", "lm_head."),
            (r"\.tok_embeddings\.", ".embed_tokens."),
            (r"\.attention\.wqkv\.", ".self_attn.qkv_proj."),
            (r"\.attention\.wo\.", ".self_attn.o_proj."),
            (r"\.feed_forward\.", ".mlp."),
            *_mlp("w1", "w3", "w2"),
            *_norms("attention_norm", "ffn_norm"),
        ),
        qkv_by_kv_head=True,
    ),
    "MistralForCausalLM": _MISTRAL,
    "Ministral3ForCausalLM": _MINISTRAL_3,
    "Mistral4ForCausalLM": _MISTRAL_4,
    "MixtralForCausalLM": _MIXTRAL,
    "Mistral3ForConditionalGeneration": replace(
        _MISTRAL, defaults=defaults.MISTRAL | defaults.TIED
    ),
    "LlavaForConditionalGeneration": _LLAMA,
    "Idefics3ForConditionalGeneration": replace(
        _LLAMA, renames=((r"^model\.text_model\.", "model."),)
    ),
    "Qwen2ForCausalLM": _QWEN_2,
    "Qwen2VLForConditionalGeneration": _QWEN_VL,
    "Qwen2_5_VLForConditionalGeneration": _QWEN_VL,
    "Qwen3ForCausalLM": _QWEN_3,
    "Qwen3MoeForCausalLM": Family(defaults=defaults.QWEN_3_MOE, windowed=_always),
    "Qwen3VLForConditionalGeneration": Family(defaults=defaults.QWEN_3_VL),
    "Qwen3VLMoeForConditionalGeneration": Family(defaults=defaults.QWEN_3_VL_MOE),
    "Qwen3NextForCausalLM": replace(
        _QWEN_3_5_MOE, defaults=defaults.QWEN_3_NEXT, delta_net="by_key_head"
    ),
    "Qwen3_5ForCausalLM": _QWEN_3_5,
    "Qwen3_5ForConditionalGeneration": _QWEN_3_5,
    "Qwen3_5MoeForCausalLM": _QWEN_3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": _QWEN_3_5_MOE,
    "GemmaForCausalLM": _GEMMA,
    "GemmoeForCausalLM": replace(_GEMMA, renames=_MIXTRAL.renames, defaults=defaults.GEMMOE),
    "Gemma2ForCausalLM": _GEMMA_2,
    "Gemma3ForCausalLM": _GEMMA_3,
    "Gemma3ForConditionalGeneration": replace(_GEMMA_3, defaults=defaults.GEMMA_3_VISION),
    "Gemma4ForCausalLM": _GEMMA_4,
    "Gemma4ForConditionalGeneration": _GEMMA_4,
    "Gemma4UnifiedForCausalLM": _GEMMA_4_UNIFIED,
    "Gemma4UnifiedForConditionalGeneration": _GEMMA_4_UNIFIED,
    "GptOssForCausalLM": Family(
        ((r"\.mlp\.router\.", ".mlp.gate."),),
        defaults.GPT_OSS,
        windowed=_every_other,
        sinks=True,
        clamped_activation=True,
    ),
    "CohereForCausalLM": _COHERE,
    "Cohere2ForCausalLM": replace(
        _COHERE, defaults=defaults.COHERE_2, windowed=_by_pattern, rope_in_global_layers=False
    ),
    "Phi3ForCausalLM": Family(defaults=defaults.PHI_3, windowed=_always),
    "Glm4ForCausalLM": Family(defaults=defaults.GLM_4, rope="interleaved", post_norms=True),
    "Glm4MoeForCausalLM": Family(defaults=defaults.GLM_4_MOE, sigmoid_router=True),
    "Glm4MoeLiteForCausalLM": Family(defaults=defaults.GLM_4_MOE_LITE, sigmoid_router=True),
    "DeepseekV3ForCausalLM": Family(defaults=defaults.DEEPSEEK_V3, sigmoid_router=True),
    "MiniMaxM2ForCausalLM": Family(
        (*_MIXTRAL.renames, (r"\.mlp\.e_score", ".mlp.gate.e_score")),
        defaults.MINIMAX_M2,
        qk_norm="across_heads",
        sigmoid_router=True,
    ),
    "SmolLM3ForCausalLM": Family(
        defaults=defaults.SMOLLM_3, windowed=_without_rope, has_rope=_by_rope_interval
    ),
    "SeedOssForCausalLM": Family(defaults=defaults.SEED_OSS),
    "Olmo3ForCausalLM": Family(
        _POST_NORMS,
        defaults.OLMO_3,
        windowed=_three_in_four,
        pre_norms=False,
        post_norms=True,
        qk_norm="across_heads",
    ),
    "MuseGlimmerForConditionalGeneration": Family(
        _POST_NORMS,
        defaults.MUSE_GLIMMER,
        windowed=_three_in_four_from_the_end,
        has_rope=_three_in_four_from_the_end,
        norm_offset=1,
        offset_in_last_norm=False,
        post_norms=True,
        qk_norm="weightless",
        normed_embeddings=True,
        gated_attention=True,
    ),
    "Starcoder2ForCausalLM": Family(
        _GPT_MLP, defaults.STARCODER_2, windowed=_always, centred_norms=True, gated=False
    ),
    "GPT2LMHeadModel": replace(_GPT, defaults=defaults.GPT_2, transposed=True),
    "GPTBigCodeForCausalLM": replace(_GPT, defaults=defaults.BIGCODE, qkv_by_kv_head=True),
    "DbrxForCausalLM": Family(
        renames=(
            (r"^transformer\.norm_f\.", "model.norm."),
            (r"^transformer\.wte\.", "model.embed_tokens."),
            (r"^transformer\.blocks\.", "model.layers."),
            (r"\.norm_attn_norm\.attn\.Wqkv\.", ".self_attn.qkv_proj."),
            (r"\.norm_attn_norm\.attn\.out_proj\.", ".self_attn.o_proj."),
            (r"\.ffn\.router\.layer\.", ".mlp.gate."),
            (r"\.ffn\.experts\.mlp\.", ".mlp.experts."),
            _EXPERTS,
            *_mlp("w1", "v1", "w2"),
            *_norms(r"norm_attn_norm\.norm_1", r"norm_attn_norm\.norm_2"),
        ),
        defaults=defaults.DBRX,
        centred_norms=True,
    ),
}
