"""Names a model's tensors for both methods: the matrices to quantise, and what stays as it is."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.exl2.conversion.source import ConversionError, Source
from backends.exl2.formats import DenseMatrix, Matrix, read_matrix
from backends.exl2.formats.checkpoint import Checkpoint, our_name
from backends.exl2.formats.mapped_file import MappedFile
from backends.exl2.spec.weights import (
    CHOICE_BIAS,
    EXPERT_SCALES,
    INPUT_GATE,
    LAYER_INPUTS,
    LAYER_SCALAR,
    ROUTER_SCALE,
    SIDE_NORMS,
    SINKS,
    LayerWeights,
    MlpWeights,
    delta_inputs,
    latent_inputs,
)

# What a layer may have that stays in FP16: its norms, its convolution, its narrow matrices, and the
# expansion of its latent, which a device would decode anyway.
_KEPT = (
    *("input_layernorm", "post_self_attn_layernorm", "self_attn.q_norm", "self_attn.k_norm"),
    *("post_attention_layernorm", "post_mlp_layernorm", "mlp.gate", "mlp.shared_expert_gate"),
    *(f"linear_attn.{name}" for name in ("conv1d", "norm", "in_proj_a", "in_proj_b", "in_proj_ba")),
    *(f"self_attn.{name}" for name in ("q_a_layernorm", "kv_a_layernorm", "kv_b_proj")),
    *SIDE_NORMS.values(),
    *INPUT_GATE,
)
_KEPT_AS_STORED = (SINKS, LAYER_SCALAR, ROUTER_SCALE, EXPERT_SCALES)
_VISION_HALF = (
    "vision_tower.",
    "multi_modal_projector.",
    "visual.",
    "vision_model.",
    "connector.",
    "vision_adapter.",
    "vision_projection.",
    "vision_embedder.",
    "embed_vision.",
)

Named = Iterator[tuple[str, Tensor]]


class InputGroup(NamedTuple):
    """Matrices that read one input. They share a row order, so a kernel permutes it once."""

    matrices: dict[str, Matrix]
    norm: str | None  # the one that writes the input
    reordered: bool = True  # whether the rows may be permuted

    @property
    def rows(self) -> int:
        return next(iter(self.matrices.values())).rows


def layer_groups(model: Source, index: int) -> list[InputGroup]:
    """All of a layer's matrices that are quantised."""
    return _groups_in(model, f"model.layers.{index}", model.weights.layers[index])


def mtp_groups(model: Source) -> list[InputGroup]:
    """The same of its MTP head, if it has one."""
    if not (mtp := model.mtp):
        return []
    projection = InputGroup({mtp.names.projection: mtp.projection}, None)
    return [projection, *_groups_in(model, mtp.names.layer, mtp.layer)]


def _groups_in(model: Source, key: str, layer: LayerWeights) -> list[InputGroup]:
    groups = []

    def add(named: dict[str, Matrix | None], norm: str | None, reordered: bool = True) -> None:
        present = {name: m for name, m in named.items() if m is not None}
        groups.append(
            InputGroup(present, norm if model.shape.family.pre_norms else None, reordered)
        )

    def add_mlps(mlps: dict[str, MlpWeights], norm: str) -> None:
        gates = {f"{name}.gate_proj": mlp.gate for name, mlp in mlps.items()}
        ups = {f"{name}.up_proj": mlp.up for name, mlp in mlps.items()}
        add(gates | ups, f"{key}.{norm}")
        for name, mlp in mlps.items():
            # exllamav2 puts the columns of up in the order of down's rows, but not their biases.
            add({f"{name}.down_proj": mlp.down}, None, reordered=mlp.up.bias is None)

    if layer.delta:
        mixer, names, output = f"{key}.linear_attn", [*delta_inputs(model.shape)[0]], "out_proj"
    elif layer.latent:
        mixer, names, output = f"{key}.self_attn", [*latent_inputs(model.shape)], "o_proj"
    else:
        mixer, output = f"{key}.self_attn", "o_proj"
        names = ["q_proj", "k_proj", "v_proj"][: len(layer.qkv)]
    inputs = {f"{mixer}.{name}": m for name, m in zip(names, layer.qkv, strict=True)}
    add(inputs | {f"{mixer}.gate_proj": layer.attention_gate}, f"{key}.input_layernorm")
    if layer.latent and layer.latent.queries:
        add({f"{mixer}.q_b_proj": layer.latent.queries[1]}, f"{mixer}.q_a_layernorm")
    add({f"{mixer}.{output}": layer.output}, None)

    mlps = {
        f"{key}.mlp.experts.{expert}" if layer.router else f"{key}.mlp": mlp
        for expert, mlp in enumerate(layer.mlps)
    }
    norm = "post_attention_layernorm" if layer.mlp_norm else "input_layernorm"
    if layer.shared_mlp and layer.side_norms:
        add_mlps({f"{key}.mlp": layer.shared_mlp}, norm)
        norm = SIDE_NORMS["experts"]
    elif layer.shared_mlp:
        mlps[f"{key}.mlp.shared_experts"] = layer.shared_mlp
    add_mlps(mlps, norm)
    return groups


def head_group(model: Source) -> InputGroup:
    """The output layer, which is quantised even if it is tied to the embedding."""
    head, tokens = model.weights.head, model.shape.vocab_size
    bias = None if head.bias is None else pad(head.bias[:tokens], (0, -tokens % 32))
    return InputGroup({"lm_head": DenseMatrix(head.dequantise(0, tokens).T, bias)}, "model.norm")


def roles_of(groups: Iterable[InputGroup]) -> dict[str, dict[str, Matrix]]:
    """The matrices by role. Each has its own, but a layer's experts share theirs."""
    roles: dict[str, dict[str, Matrix]] = {}
    for group in groups:
        for name, matrix in group.matrices.items():
            roles.setdefault(re.sub(r"\.experts\.\d+", ".experts", name), {})[name] = matrix
    return roles


def as_fp16(tensor: Tensor, name: str) -> Tensor:
    """Converts to FP16, which is all that EXL2 stores, and refuses values that are not finite."""
    tensor = tensor.half().contiguous()
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise ConversionError(f"{name} has values that are not finite in FP16, as EXL2 needs.")
    return tensor


def matrix_tensors(name: str, matrix: Matrix, parts: dict[str, Tensor]) -> Named:
    """Yields what is stored for a matrix: its quantised `parts`, and its bias."""
    for part, tensor in parts.items():
        yield f"{name}.{part}", tensor.cpu()
    if matrix.bias is not None:
        # A copy, since safetensors refuses views of one fused tensor.
        yield f"{name}.bias", as_fp16(matrix.bias, f"{name}.bias").clone()


def kept_tensors(model: Source) -> Named:
    """Yields the text model's tensors that are not quantised."""
    layers = {f"model.layers.{index}": layer for index, layer in enumerate(model.weights.layers)}
    modules = [f"model.{name}" for name in ("embed_tokens", "wpe", "norm", *LAYER_INPUTS)]
    if mtp := model.mtp:
        layers[mtp.names.layer] = mtp.layer
        modules += [mtp.names.embedding_norm, mtp.names.state_norm, mtp.names.norm]
    for module in modules + [f"{root}.{name}" for root in layers for name in _KEPT]:
        for key in f"{module}.weight", f"{module}.bias":
            if key in model.checkpoint:
                yield key, as_fp16(_decoded(model.checkpoint, key), key)
    for root, layer in layers.items():
        for name in _KEPT_AS_STORED:
            if (key := f"{root}.{name}") in model.checkpoint:
                yield key, model.checkpoint[key]
        if layer.choice_bias is not None:  # FP16 would blur the small differences that choose
            yield f"{root}.mlp.gate.{CHOICE_BIAS}", layer.choice_bias
        if layer.delta:
            yield f"{root}.linear_attn.A_log", layer.delta.log_decay_rates
            yield f"{root}.linear_attn.dt_bias", layer.delta.decay_bias


def _decoded(checkpoint: Checkpoint, key: str) -> Tensor:
    """The tensor, times its scales if it is a matrix in FP8."""
    if (tensor := checkpoint[key]).dtype != torch.float8_e4m3fn:
        return tensor
    return read_matrix(checkpoint, key.removesuffix(".weight")).dequantise().T


def vision_half(model: Source) -> Named:
    """Yields the vision encoder's tensors unchanged, for the programs that can use them."""
    for path in model.checkpoint.paths:
        for stored in (file := MappedFile(path)):
            if (key := our_name(stored, ()).removeprefix("model.")).startswith(_VISION_HALF):
                yield key, file[stored]
