"""Each family against Transformers, on a small random model that Transformers builds and saves."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from backends.exl2.config.families import FAMILIES
from backends.exl2.executor.loader import load
from common.errors import LoadError
from common.protocol.loading import LoadOptions
from tests.backends.exl2.factories import error
from tests.backends.exl2.model.test_decoder import SETUPS, run

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 512, "vocab_size": 300}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SECOND_IS_GLOBAL = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}


def rope(kind, theta=1e4, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def text(**settings):
    return SIZES | settings


SHORTER = {"original_max_position_embeddings": 128}
FACTORS = {"short_factor": [1.0] * 24, "long_factor": [1 + i / 4 for i in range(24)]}
GEMMA_3 = text(head_dim=64, query_pre_attn_scalar=20, **SECOND_IS_GLOBAL) | {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
}
PIXTRAL = {
    "text_config": text(model_type="mistral", sliding_window=None),
    "vision_config": VISION | {"model_type": "pixtral"},
}
MINISTRAL_3 = text(
    head_dim=64,
    **rope(
        "yarn",
        factor=16.0,
        original_max_position_embeddings=32,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.1,
    ),
)
GRANITE = text(embedding_multiplier=3.0, residual_multiplier=0.3, logits_scaling=4.0)
QWEN_VL = text(**rope("default", mrope_section=[4, 6, 6]))
QWEN_3_VL = text(head_dim=32, **rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True))
QWEN_3_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_3_VISION |= {"out_hidden_size": 128, "deepstack_visual_indexes": [], "patch_size": 2}
FEW_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 160}
QWEN_3_5 = text(
    head_dim=64,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
QWEN_3_5_MOE = QWEN_3_5 | FEW_EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 192}
GEMMA_4 = text(head_dim=64, global_head_dim=128, final_logit_softcapping=3.0, **SECOND_IS_GLOBAL)
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_DENSE = GEMMA_4 | {"hidden_size_per_layer_input": 0}
GEMMA_4_MOE = GEMMA_4_DENSE | KEYS_AS_VALUES | {"enable_moe_block": True, "num_experts": 4}
GEMMA_4_MOE |= {"top_k_experts": 2, "moe_intermediate_size": 128}
LATENT = text(num_key_value_heads=4, kv_lora_rank=64, q_lora_rank=128, **FEW_EXPERTS)
LATENT |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 96, "n_routed_experts": 8}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
YARN_BY_MSCALE = {"factor": 16.0, "mscale": 0.7, "mscale_all_dim": 1.3}
YARN_BY_MSCALE |= {"original_max_position_embeddings": 32}
MISTRAL_4 = LATENT | GROUPED | rope("yarn", **YARN_BY_MSCALE, llama_4_scaling_beta=0.1)
CASES = {
    "LlamaForCausalLM": text(attention_bias=True, mlp_bias=True),
    "LlamaForCausalLM llama3 tied": text(
        tie_word_embeddings=True,
        **rope("llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORTER),
    ),
    "LlamaForCausalLM linear": text(**rope("linear", factor=4.0)),
    "GraniteForCausalLM": GRANITE | {"attention_multiplier": 0.1},
    "GraniteForCausalLM usual attention": GRANITE | {"attention_multiplier": 32**-0.5},
    "MistralForCausalLM": text(sliding_window=50, head_dim=96),
    "Ministral3ForCausalLM": MINISTRAL_3,
    "Mistral3ForConditionalGeneration ministral3": PIXTRAL
    | {"text_config": MINISTRAL_3 | {"model_type": "ministral3"}},
    "LlavaForConditionalGeneration qwen2": PIXTRAL | {"text_config": text(model_type="qwen2")},
    "Mistral4ForCausalLM": MISTRAL_4 | {"norm_topk_prob": False},
    "MixtralForCausalLM": text(num_local_experts=4, sliding_window=70),
    "Mistral3ForConditionalGeneration": PIXTRAL,
    "LlavaForConditionalGeneration": PIXTRAL,
    "Idefics3ForConditionalGeneration": {
        "text_config": text(model_type="llama"),
        "vision_config": VISION | {"image_size": 32, "patch_size": 16},
    },
    "Qwen2ForCausalLM": text(use_sliding_window=True, sliding_window=30, max_window_layers=1),
    "Qwen2ForCausalLM yarn": text(**rope("yarn", factor=4.0, **SHORTER)),
    "Qwen2VLForConditionalGeneration": {
        "text_config": QWEN_VL,
        "vision_config": {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 128},
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": QWEN_VL,
        "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    },
    "Qwen3ForCausalLM": text(head_dim=64),
    "Qwen3MoeForCausalLM": text(
        num_experts=6, num_experts_per_tok=3, moe_intermediate_size=64, mlp_only_layers=[0]
    ),
    "Qwen3VLForConditionalGeneration": {"text_config": QWEN_3_VL, "vision_config": QWEN_3_VISION},
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": QWEN_3_VL | FEW_EXPERTS | {"num_experts": 4},
        "vision_config": QWEN_3_VISION,
    },
    "Qwen3NextForCausalLM": QWEN_3_5_MOE | {"mlp_only_layers": [1], "attention_bias": True},
    "Qwen3_5ForCausalLM text": QWEN_3_5
    | {"layer_types": ["full_attention", "linear_attention"], "linear_conv_kernel_dim": 3}
    | {"linear_value_head_dim": 64},
    "Qwen3_5ForConditionalGeneration": {"text_config": QWEN_3_5, "vision_config": QWEN_3_VISION},
    "Qwen3_5MoeForCausalLM text": QWEN_3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": {
        "text_config": QWEN_3_5_MOE,
        "vision_config": QWEN_3_VISION,
    },
    "GemmaForCausalLM": text(head_dim=256),
    "Gemma2ForCausalLM": text(
        head_dim=64, sliding_window=40, attn_logit_softcapping=1.0, final_logit_softcapping=3.0
    ),
    "Gemma3ForCausalLM": GEMMA_3,
    "Gemma3ForConditionalGeneration": {
        "text_config": GEMMA_3,
        "vision_config": VISION | {"image_size": 32, "patch_size": 16},
        "mm_tokens_per_image": 4,
    },
    "Gemma4ForCausalLM wide heads": GEMMA_4_DENSE | {"global_head_dim": 512},
    "Gemma4ForConditionalGeneration": {"text_config": GEMMA_4_MOE},
    "Gemma4UnifiedForCausalLM text": GEMMA_4,
    "Gemma4UnifiedForConditionalGeneration text": {"text_config": GEMMA_4 | KEYS_AS_VALUES},
    "GptOssForCausalLM": text(
        intermediate_size=160, num_local_experts=4, num_experts_per_tok=2, sliding_window=40
    ),
    "CohereForCausalLM": text(use_qk_norm=True),
    "Cohere2ForCausalLM": text(**SECOND_IS_GLOBAL),
    "Phi3ForCausalLM": text(sliding_window=90),
    "Phi3ForCausalLM longrope partial": text(
        num_attention_heads=2, **SHORTER, **rope("longrope", partial_rotary_factor=0.75, **FACTORS)
    ),
    "Glm4ForCausalLM": text(head_dim=64),
    "Glm4MoeForCausalLM": text(
        head_dim=64,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=2.5,
        **FEW_EXPERTS | GROUPED,
    ),
    "Glm4MoeLiteForCausalLM": LATENT | {"kv_lora_rank": 512, "attention_bias": True},
    "DeepseekV3ForCausalLM": (LATENT | GROUPED | rope("yarn", **YARN_BY_MSCALE))
    | {"first_k_dense_replace": 1, "q_lora_rank": None},
    "MiniMaxM2ForCausalLM": text(
        head_dim=64, rotary_dim=32, num_local_experts=4, num_experts_per_tok=2
    ),
    "SmolLM3ForCausalLM": text(no_rope_layer_interval=2),
    "SeedOssForCausalLM": text(head_dim=64, attention_out_bias=True),
    "Olmo3ForCausalLM": text(**SECOND_IS_GLOBAL)
    | {
        "rope_parameters": {
            "full_attention": rope("yarn", 5e5, factor=4.0, **SHORTER)["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
        }
    },
    "MuseGlimmerForConditionalGeneration": {
        "text_config": text(head_dim=64, sliding_window=40, post_norm_eps=0.5, qk_scale_factor=1.5)
        | {"final_logit_softcapping": 1.0},
        "vision_config": VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    },
    "Starcoder2ForCausalLM": text(sliding_window=60),
    "GPT2LMHeadModel": GPT,
    "GPTBigCodeForCausalLM": GPT | {"activation_function": "gelu"},
    "GPTBigCodeForCausalLM multi-head": GPT | {"multi_query": False},
    "DbrxForCausalLM": {
        "d_model": 128,
        "n_heads": 4,
        "n_layers": 2,
        "vocab_size": 300,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
}
IDS = torch.randint(3, 300, (330,), generator=torch.Generator().manual_seed(0))
CUTS = [300, 301, 320]
CPU = ("cpu", "torch", 1e-4)


def save_random(folder, case, dtype=torch.half):
    """Gives the logits that Transformers computes, in float32, from what it saved."""
    torch.manual_seed(0)
    kind = getattr(transformers, case.split()[0])
    model = kind(kind.config_class(**json.loads(json.dumps(CASES[case]))))
    for name, weight in model.named_parameters():
        weight.data.normal_(bool(re.search(r"(norm|ln)(_\w)?\.weight", name)), 0.1)
        if "linear_attention" in str(CASES[case]) and "norm.weight" in name:
            weight.data.normal_("linear_attn" in name, 0.3)  # the others have an offset of 1
        if name.endswith(("q_b_proj.weight", "kv_b_proj.weight")):  # or attention is too sharp
            weight.data.mul_(0.5)
        if "conv1d" in name:
            weight.data.normal_(0, 0.5)
        if name.endswith(("A_log", "dt_bias")):  # heads that remember a few tokens, and hundreds
            weight.data.uniform_(-4, 1)
        if name.endswith(("sinks", "gate_up_proj_bias")):  # the second, so that some are clamped
            weight.data.normal_(0, 4)
        if name.endswith("scale") and ".router." in name:
            weight.data.uniform_(0.3, 3)
        if "k_norm" in name and "Gemma4" in case:  # nothing else scales its scores down
            weight.data.mul_(0.15)
    for name, buffer in model.named_buffers():
        if "e_score" in name:
            buffer.normal_(0, 0.2)
        if "layer_scalar" in name:
            buffer.uniform_(0.2, 0.6)
    model.to(dtype).save_pretrained(folder)
    reference = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return reference(input_ids=IDS[None]).logits[0]


def rewrite(folder, change_config, change_tensors=dict):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(change_config(config)))
    tensors = change_tensors(load_file(folder / "model.safetensors"))
    save_file(
        {key: t.clone().contiguous() for key, t in tensors.items()}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(CPU, id="cpu"),
        pytest.param(("cuda:0", "auto", 5e-3), id="gpu", marks=SETUPS[1].marks),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, setup, tmp_path, log):
    expected = save_random(tmp_path, case, torch.bfloat16 if len(case) % 2 else torch.half)
    found, _ = run(tmp_path, setup, IDS.tolist(), CUTS)
    if setup != CPU and case != "Qwen3_5ForCausalLM text":  # whose values are wider than its keys
        assert any("cuda for attention" in line for line in log)
    if "experts" in str(CASES[case]) and setup != CPU:
        # In FP16 a token whose router is undecided may meet another expert.
        errors = torch.tensor([error(*rows) for rows in zip(found, expected, strict=True)])
        assert errors.quantile(0.9) < setup[2]
    else:
        assert error(found, expected) < setup[2]


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


OLD_CONFIGS = {
    "Gemma2ForCausalLM": {},
    "Gemma3ForCausalLM": {
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    },
    "Cohere2ForCausalLM": {"sliding_window_pattern": 2},
    "DeepseekV3ForCausalLM": {"rope_theta": 1e4, "rope_scaling": {"type": "yarn"} | YARN_BY_MSCALE},
    "Gemma4ForCausalLM wide heads": {"per_layer_config": None},
    "GptOssForCausalLM": {
        "rope_theta": 150000,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
        | {"original_max_position_embeddings": 4096},
    },
    "Qwen2ForCausalLM": {},
    "Qwen3NextForCausalLM": {"full_attention_interval": 2},
    "Qwen2ForCausalLM yarn": {
        "max_position_embeddings": 128,
        "rope_scaling": {"type": "yarn", "factor": 4.0, **SHORTER},
    },
    "MiniMaxM2ForCausalLM": {"partial_rotary_factor": None},
    "Olmo3ForCausalLM": {
        "layer_types": SECOND_IS_GLOBAL["layer_types"],
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, **SHORTER},
    },
    "Phi3ForCausalLM longrope partial": {
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "su", **FACTORS},
    },
}


@pytest.mark.parametrize("case", OLD_CONFIGS)
def test_configs_as_older_transformers_wrote_them(case, tmp_path):
    expected = save_random(tmp_path, case)
    rewrite(
        tmp_path, lambda new: without(new, "rope_parameters", "layer_types") | OLD_CONFIGS[case]
    )
    assert error(run(tmp_path, CPU, IDS.tolist(), CUTS)[0], expected) < CPU[2]


def renamed(tensors, names):
    pattern = "|".join(map(re.escape, names))
    return {re.sub(pattern, lambda found: names[found[0]], key): t for key, t in tensors.items()}


def as_internlm2(tensors):
    for layer in range(2):
        key = f"model.layers.{layer}.self_attn"
        parts = [tensors.pop(f"{key}.{name}_proj.weight").view(2, -1, 128) for name in "qkv"]
        tensors[f"model.layers.{layer}.attention.wqkv.weight"] = torch.cat(parts, 1).flatten(0, 1)
    names = {
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
    }
    return renamed(tensors, names)


# Transformers lacks these families, but each is one that it has under other names.
RESPELT = {
    "LLaMAForCausalLM": ("LlamaForCausalLM linear", {}, dict),
    "YiForCausalLM": (
        "LlamaForCausalLM linear",
        {},
        lambda tensors: renamed(
            tensors, {"input_layernorm": "ln1", "post_attention_layernorm": "ln2"}
        ),
    ),
    "InternLM2ForCausalLM": ("LlamaForCausalLM linear", {}, as_internlm2),
    "MiniCPMForCausalLM": (
        "GraniteForCausalLM usual attention",
        {"scale_emb": 3, "scale_depth": 0.3 * 2**0.5, "dim_model_base": 32},
        dict,
    ),
}


@pytest.mark.parametrize("name", RESPELT)
def test_a_family_that_respells_another_gives_its_logits(name, tmp_path):
    source, changes, change_tensors = RESPELT[name]
    expected = save_random(tmp_path, source)
    rewrite(tmp_path, lambda config: config | changes | {"architectures": [name]}, change_tensors)
    assert error(run(tmp_path, CPU, IDS.tolist(), CUTS)[0], expected) < CPU[2]


def test_stacked_experts_load_whichever_way_they_are_turned(tmp_path):
    expected = save_random(tmp_path, "Qwen3VLMoeForConditionalGeneration")
    rewrite(tmp_path, dict, lambda old: {k: t.mT if "experts" in k else t for k, t in old.items()})
    assert error(run(tmp_path, CPU, IDS.tolist(), CUTS)[0], expected) < CPU[2]


def test_a_fine_tune_loads_with_the_prefix_that_transformers_tripled(tmp_path):
    expected = save_random(tmp_path, "Qwen3_5ForConditionalGeneration")
    names = {"language_model.": 3 * "language_model.", "visual.": "language_model.visual."}
    rewrite(tmp_path, dict, lambda tensors: renamed(tensors, names))
    assert error(run(tmp_path, CPU, IDS.tolist(), CUTS)[0], expected) < CPU[2]


def test_index_normalises_its_head(tmp_path):
    plain = save_random(tmp_path, "LlamaForCausalLM")
    lengths = load_file(tmp_path / "model.safetensors")["lm_head.weight"].float().norm(dim=1)
    rewrite(
        tmp_path, lambda config: config | {"architectures": ["IndexForCausalLM"], "norm_head": 1}
    )
    assert error(run(tmp_path, CPU, IDS.tolist(), CUTS)[0], plain / lengths) < CPU[2]


def test_only_the_families_that_the_docs_name_are_untested():
    tested = {case.split()[0] for case in CASES} | {*RESPELT, "IndexForCausalLM"}
    assert FAMILIES.keys() - tested == {"OrionForCausalLM", "GemmoeForCausalLM"}


def test_learned_positions_limit_the_context(tmp_path):
    save_random(tmp_path, "GPT2LMHeadModel")
    with pytest.raises(LoadError, match="learned only 512 positions"):
        load(LoadOptions(tmp_path, max_seq_len=513), devices=[torch.device("cpu")])
