"""The keys that each family reads from config.json, and their values where it omits them.

They are those of the family's config class in Transformers. A key of another family has no effect,
as fine-tunes that were converted to a Llama often keep their first model's keys.
"""

from typing import Any

Defaults = dict[str, Any]


def _decoder(
    vocabulary: int,
    hidden: int,
    inner: int,
    layers: int,
    heads: int,
    kv_heads: int | None,
    context: int,
    **others: Any,
) -> Defaults:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "hidden_act": "silu",
        **others,
    }


TIED: Defaults = {"tie_word_embeddings": True}
_UNBIASED: Defaults = {"attention_bias": False}
_WINDOWS: Defaults = {"sliding_window": 4096, "layer_types": None}
_EXPERTS: Defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}

LLAMA_LIKE = _decoder(32000, 4096, 11008, 32, 32, None, 2048, rms_norm_eps=1e-6)
LLAMA = LLAMA_LIKE | _UNBIASED | {"mlp_bias": False}
INDEX = LLAMA_LIKE | {"norm_head": False}
MINICPM = LLAMA_LIKE | TIED | dict.fromkeys(["scale_emb", "scale_depth", "dim_model_base"])
GRANITE = LLAMA | dict.fromkeys(
    ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"], 1.0
)

MISTRAL = _decoder(32000, 4096, 14336, 32, 32, 8, 131072, rms_norm_eps=1e-6, **_WINDOWS)
MIXTRAL = _decoder(32000, 4096, 14336, 32, 32, 8, 131072, rms_norm_eps=1e-5, **_EXPERTS) | {
    "rope_theta": 1e6,
    "sliding_window": None,
}
_MINISTRAL_ROPE: Defaults = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL_3 = _decoder(131072, 4096, 14336, 34, 32, 8, 262144, rms_norm_eps=1e-5, head_dim=128) | {
    "sliding_window": None,
    "llama_4_scaling_beta": None,
    "rope_parameters": _MINISTRAL_ROPE,
}

_QWEN_WINDOWS = _WINDOWS | {"use_sliding_window": False, "max_window_layers": 28}
QWEN_2 = _decoder(151936, 4096, 22016, 32, 32, 32, 32768, rms_norm_eps=1e-6, **_QWEN_WINDOWS)
QWEN_VL = _decoder(152064, 8192, 29568, 80, 64, 8, 32768, rms_norm_eps=1e-5, **_QWEN_WINDOWS) | {
    "rope_theta": 1e6,
    "max_window_layers": 80,
}
QWEN_3 = QWEN_2 | _UNBIASED | {"head_dim": 128}
QWEN_3_MOE = _decoder(151936, 2048, 6144, 24, 32, 4, 32768, rms_norm_eps=1e-6, **_UNBIASED) | {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_local_experts": None,  # its newer name
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
}
_QWEN_3_VLS = _UNBIASED | {"rms_norm_eps": 1e-6, "rope_theta": 5e5}
QWEN_3_VL = _decoder(151936, 4096, 22016, 32, 32, 32, 128000, head_dim=128, **_QWEN_3_VLS)
QWEN_3_VL_MOE = _decoder(151936, 2048, 5632, 24, 16, 16, 128000, **_QWEN_3_VLS) | {
    "num_experts": 60,
    "num_local_experts": None,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
_QWEN_HYBRIDS = _UNBIASED | {
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": "swish",  # Transformers takes it to be so, whatever it is
}
QWEN_3_5 = _decoder(248320, 4096, 12288, 32, 16, 4, 32768, **_QWEN_HYBRIDS)
QWEN_3_5_MOE = _decoder(248320, 2048, 512, 40, 16, 2, 32768, **_QWEN_HYBRIDS) | {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN_3_NEXT = (
    QWEN_3_5_MOE
    | _decoder(151936, 2048, 5632, 48, 16, 2, 32768)
    | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }
)

_GEMMAS = (
    TIED | _UNBIASED | {"head_dim": 256, "rms_norm_eps": 1e-6, "use_bidirectional_attention": False}
)
GEMMA = _decoder(256000, 3072, 24576, 28, 16, 16, 8192, hidden_act="gelu_new", **_GEMMAS)
GEMMOE = GEMMA | _EXPERTS
_LATER_GEMMAS = _decoder(256000, 2304, 9216, 26, 8, 4, 8192, **_GEMMAS, **_WINDOWS) | {
    "hidden_activation": "gelu_new",
    "query_pre_attn_scalar": 256,
}
GEMMA_2 = _LATER_GEMMAS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
GEMMA_3_VISION = _LATER_GEMMAS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
GEMMA_3 = GEMMA_3_VISION | {"final_logit_softcapping": None}
_GEMMA_4S = _decoder(262144, 2304, 9216, 30, 8, 4, 131072, **_GEMMAS, **_WINDOWS) | {
    "hidden_activation": "gelu_new",
    "sliding_window": 512,
    "final_logit_softcapping": None,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}
GEMMA_4_UNIFIED = _GEMMA_4S | {"max_position_embeddings": 262144, "sliding_window": 1024}
GEMMA_4 = _GEMMA_4S | {
    **dict.fromkeys(["num_experts", "top_k_experts", "moe_intermediate_size"]),
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 256,
}

GPT_OSS = _decoder(201088, 2880, 2880, 36, 64, 8, 131072, rms_norm_eps=1e-5, head_dim=64) | {
    "attention_bias": True,
    "sliding_window": 128,
    "layer_types": None,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 1.5e5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}

_COHERES = _decoder(256000, 8192, 22528, 40, 64, None, 8192, layer_norm_eps=1e-5) | TIED | _UNBIASED
COHERE = _COHERES | {"logit_scale": 0.0625, "rope_theta": 5e5, "use_qk_norm": False}
COHERE_2 = _COHERES | _WINDOWS | {"logit_scale": 0.0625, "sliding_window_pattern": 4}

PHI_3 = _decoder(32064, 3072, 8192, 32, 32, None, 4096, rms_norm_eps=1e-5) | {
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
}
GLM_4 = _decoder(151552, 4096, 13696, 40, 32, 2, 131072, rms_norm_eps=1.5625e-7) | {
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
}
GLM_4_MOE = _decoder(151552, 4096, 10944, 46, 96, 8, 131072, rms_norm_eps=1e-5, **_UNBIASED) | {
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
}
_LATENTS = _UNBIASED | {
    "rms_norm_eps": 1e-6,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
DEEPSEEK_V3 = _decoder(129280, 7168, 18432, 61, 128, 128, 4096, **_LATENTS) | {
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",  # Transformers takes it to be so, whatever it is
}
GLM_4_MOE_LITE = _decoder(154880, 2048, 10240, 47, 20, 20, 202752, **_LATENTS) | {
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
}
MISTRAL_4 = _decoder(131072, 4096, 12288, 36, 32, 32, 1048576, **_LATENTS) | {
    "kv_lora_rank": 256,
    "q_lora_rank": 1024,
    "qk_nope_head_dim": 64,
    "n_routed_experts": 128,
    "routed_scaling_factor": 1.0,
    "llama_4_scaling_beta": None,
    "rope_parameters": _MINISTRAL_ROPE
    | {"rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192},
}
MINIMAX_M2 = _decoder(200064, 3072, 1536, 62, 48, 8, 196608, rms_norm_eps=1e-6, head_dim=128) | {
    "rope_theta": 5e6,
    "partial_rotary_factor": None,
    "rotary_dim": None,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
SMOLLM_3 = _decoder(128256, 2048, 11008, 36, 16, 4, 32768, rms_norm_eps=1e-6, **TIED) | {
    "rope_theta": 2e6,
    "no_rope_layers": None,
    "no_rope_layer_interval": 4,
    "use_sliding_window": False,
    "sliding_window": None,
    "layer_types": None,
    "attention_bias": False,
    "mlp_bias": False,
}
SEED_OSS = _decoder(155136, 4096, 27648, 64, 80, 8, 524288, rms_norm_eps=1e-6, head_dim=128) | {
    "attention_bias": True,
    "attention_out_bias": False,
    "mlp_bias": False,
}
OLMO_3 = _decoder(50304, 4096, 11008, 32, 32, None, 2048, **_UNBIASED, **_WINDOWS) | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_local_base_freq": 5e5,  # as in Gemma 3, the older keys are for the global layers
}
MUSE_GLIMMER = _decoder(202048, 6656, 19968, 52, 32, 2, 131072, **_UNBIASED, **_WINDOWS) | {
    "head_dim": 128,
    "hidden_activation": "silu",
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "sliding_window": 2048,
    "layer_rope_theta": None,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
    "final_logit_softcapping": 20.0,
}
STARCODER_2 = _decoder(49152, 3072, 12288, 30, 24, 2, 4096, norm_epsilon=1e-5, **TIED) | {
    "hidden_act": "gelu_new",
    "use_bias": True,
    "sliding_window": None,
}

_GPTS = TIED | {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_inner": None,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
}
GPT_2 = _GPTS | {"scale_attn_by_inverse_layer_idx": False}
BIGCODE = _GPTS | {"multi_query": True}

DBRX: Defaults = {
    "vocab_size": 32000,
    "d_model": 2048,
    "ffn_hidden_size": 3584,
    "n_layers": 24,
    "n_heads": 16,
    "kv_n_heads": 1,
    "max_seq_len": 2048,
    "ffn_act_fn": None,
    "clip_qkv": None,
    "moe_num_experts": 4,
    "moe_top_k": 1,
    "moe_normalize_expert_weights": 1,
}
