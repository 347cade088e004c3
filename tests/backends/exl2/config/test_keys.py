"""Varies each key of each family's config. Tortie must follow Transformers, or name the key."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import getitem

import pytest
import torch
import transformers
from pydantic import AliasChoices
from transformers.initialization import no_init_weights

from backends.exl2.config.architecture import parse_architecture
from backends.exl2.config.hf_config import HfConfig
from backends.exl2.executor.loader import load
from common.errors import LoadError
from common.protocol.loading import LoadOptions
from tests.backends.exl2.config.test_families import CASES, CPU, IDS, save_random
from tests.backends.exl2.factories import chunk_of, error, step_of

ABSENT = ...
PROMPT = IDS[:48]
NESTED = ("text_config", "attn_config", "ffn_config", "rope_parameters", "full_attention")
# What chooses the family, and what only training and images use.
LEFT_ALONE = re.compile(
    r"architectures|model_type|^text_config|drop|initial|summary|_id$|vision|image|version"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
# What Transformers reads though no config class declares it, and values that no rule would guess.
UNDECLARED = [
    ("is_causal", False),
    ("use_bidirectional_attention", True),
    ("sliding_window", 7),
    ("sliding_window_pattern", 1),
    ("rope_theta", 300.0),
    ("rope_scaling", YARN),
    ("rope_scaling", YARN | {"rope_theta": 1e4}),
    ("original_max_position_embeddings", 24),
    ("partial_rotary_factor", 0.5),
]
UNDECLARED_IN_ROPE = {
    "truncate": False,
    "attention_factor": 1.5,
    "mscale": 2.0,
    "beta_fast": 4.0,
    "beta_slow": 2.0,
    "llama_4_scaling_beta": 0.5,
}
SIZES = {
    "vocab_size": "vocab_size",
    "hidden": "hidden_size",
    "inner": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "context": "max_position_embeddings",
}
# All the numbers that any family reads. One that is another family's must change nothing.
NUMBERS = {
    key
    for name, field in HfConfig.model_fields.items()
    for key in (field.validation_alias or AliasChoices(name)).choices
    if "float" in str(field.annotation)
}


def others(value):
    """Values to try in place of this one."""
    match value:
        case bool():
            return [not value]
        case int():
            return [value // 2, None]
        case float():
            return [0.01 if 0 < value < 1e-3 else value / 2, None]
        case str() if value in transformers.activations.ACT2FN:
            return ["gelu", "relu", "silu"]
        case [str() | float(), *_]:
            return [value[::-1]]
        case {"name": str(name)}:
            return [{"name": other} for other in others(name)]
    return []


def changes(config, path=()):
    """Each is the path of a section, and what to change in it."""
    for key, value in config.items():
        if key in NESTED:
            yield from changes(value, (*path, key))
        if not LEFT_ALONE.search(key):
            yield from ((path, {key: other}) for other in [ABSENT, *others(value)])
    if "rope_type" in config:
        yield path, UNDECLARED_IN_ROPE
        if config["rope_type"] == "yarn":  # where one could hide another
            yield from ((path, {key: value}) for key, value in UNDECLARED_IN_ROPE.items())
        yield path, {"partial_rotary_factor": 0.5}
    elif "vocab_size" in config:
        yield from ((path, dict([change])) for change in UNDECLARED)
        yield path, dict.fromkeys(NUMBERS - config.keys() - set(dict(UNDECLARED)), 0.5)
        yield path, {"use_sliding_window": True, "sliding_window": 7, "layer_types": ABSENT}


def changed(config, path, change):
    config = json.loads(json.dumps(config))
    section = reduce(getitem, path, config)
    section |= change
    for key in [key for key in section if section[key] is ABSENT]:
        del section[key]
    return config


def our_logits(folder):
    options = LoadOptions(folder, max_seq_len=len(PROMPT), rope_alpha=1)
    runner, info, _ = load(options, devices=[torch.device("cpu")])
    step = step_of(chunk_of(PROMPT.tolist(), 0, len(PROMPT), range(3)))
    return runner.logits(runner.execute(step, None))[:, : info.vocab_size]


def transformers_logits(kind, config, weights):
    """None if Transformers cannot run that config, or needs weights that the folder lacks."""
    with suppress(Exception), torch.no_grad():  # it raises every kind
        config = kind.config_class.from_dict(config, attn_implementation="eager")
        text = config.get_text_config()
        if text.hidden_size * text.num_hidden_layers > 256:
            return None
        with no_init_weights():
            model = kind(config).eval()
        model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
        return model(input_ids=PROMPT[None], use_cache=False).logits[0]
    return None


@pytest.mark.parametrize("case", CASES)
def test_each_key_is_honoured_or_refused_by_name(case, tmp_path):
    save_random(tmp_path, case)
    kind = getattr(transformers, case.split()[0])
    weights = kind.from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    saved = json.loads((tmp_path / "config.json").read_text())
    expected = transformers_logits(kind, changed(saved, (), {}), weights)
    assert error(our_logits(tmp_path), expected) < CPU[2]

    faults = []
    for path, change in changes(saved):
        if " " in case and "rope_parameters" not in path:  # the family's first case has the rest
            continue
        config = changed(saved, path, change)
        (tmp_path / "config.json").write_text(json.dumps(config))
        if (expected := transformers_logits(kind, config, weights)) is None:
            continue
        try:
            if not error(our_logits(tmp_path), expected) < CPU[2]:
                faults.append((path, change, "other logits"))
        except LoadError as refusal:
            if not any(key in str(refusal) for key in change):
                faults.append((path, change, str(refusal)))
    assert not faults, "\n".join(map(str, faults))


@pytest.mark.parametrize("name", [case for case in CASES if " " not in case])
def test_an_empty_config_has_the_sizes_of_transformers(name, tmp_path):
    kind = getattr(transformers, name).config_class
    given = {"text_config": {}} if "text_config" in CASES[name] else {}
    if name == "Glm4MoeForCausalLM":  # its default sizes leave RoPE an odd number of dimensions
        given = {"head_dim": 128}
    ours = parse_architecture({"architectures": [name], **given}, tmp_path)
    theirs = kind(**given).get_text_config()
    if ours.layer_shapes:
        assert ours.in_layer(-1).head_dim == theirs.per_layer_config[ours.layers - 1].head_dim
        theirs = theirs.per_layer_config[0]
    if ours.latent:
        ranks = theirs.kv_lora_rank, theirs.q_lora_rank
        assert ours.latent == (*ranks, theirs.qk_nope_head_dim, theirs.v_head_dim)
        assert (ours.kv_heads, ours.head_dim) == (1, theirs.kv_lora_rank + theirs.qk_rope_head_dim)
        ours = replace(ours, kv_heads=theirs.num_key_value_heads, head_dim=theirs.head_dim)
    for field, key in SIZES.items():
        assert getattr(ours, field) == (getattr(theirs, key, None) or getattr(ours, field)), key
    assert set(ours.windows) - {None} == {getattr(theirs, "sliding_window", None)} - {None}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"rope_theta": float("inf")}, "bad rope_theta"),
        ({"rope_scaling": YARN | {"factor": float("nan")}}, "bad factor"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [2]}}, "long_factor need 64 numbers"),
        ({"layer_types": ["linear_attention"] * 32}, "bad layer_types"),
        ({"per_layer_config": {"0": {"head_dim": 64}}}, "sets per_layer_config"),
        ({"model_type": "mamba2"}, "text_config is mamba2"),
    ],
)
def test_a_wrapped_model_is_refused_for_its_text_config(config, cause, tmp_path):
    wrapper = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": config}
    with pytest.raises(LoadError, match=cause):
        parse_architecture(wrapper, tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_kv_shared_layers": 25}, "num_kv_shared_layers leave layer 5 no cache"),
        ({"use_bidirectional_attention": "all"}, "sets use_bidirectional_attention"),
        ({"per_layer_config": {"05": {"intermediate_size": 64}}}, "bad per_layer_config"),
    ],
)
def test_gemma_4_is_refused_for_what_the_decoder_lacks(config, cause, tmp_path):
    with pytest.raises(LoadError, match=cause):
        parse_architecture({"architectures": ["Gemma4ForCausalLM"], **config}, tmp_path)


def test_gemma_4_31b_has_its_heads_by_the_keys_that_it_is_published_with(tmp_path):
    config = {"num_hidden_layers": 60, "num_attention_heads": 32, "num_key_value_heads": 16}
    config |= {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
    config |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    config |= {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}
    wrapper = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": config}
    shapes = parse_architecture(wrapper, tmp_path).layer_shapes
    heads = [(own.kv_heads, own.head_dim, own.keys_as_values) for own in shapes]
    assert heads == [*[(16, 256, False)] * 5, (4, 512, True)] * 10
