"""A checkpoint's tensors, named by their part in the decoder and checked against its shape."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from backends.exl2.config.architecture import (
    SWITCHES,
    Architecture,
    DeltaShape,
    Experts,
    LatentShape,
)
from backends.exl2.config.quantisation_config import CURE
from backends.exl2.formats import (
    DenseMatrix,
    Exl2Matrix,
    Matrix,
    check_format,
    has_matrix,
    read_matrix,
    read_sized,
    split_matrix,
    unpadded,
)
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.formats.expert_stacks import (
    ExpertStack,
    has_biased_stack,
    has_scaled_stack,
    scaled_stack,
)
from backends.exl2.formats.on_load import quantised
from backends.exl2.spec.parameters import Norm
from common.errors import LoadError
from common.protocol.loading import Quantisation

CHOICE_BIAS = "e_score_correction_bias"
# A layer's tensors that belong to no module with a `weight`.
SINKS, LAYER_SCALAR = "self_attn.sinks", "layer_scalar"
ROUTER_SCALE, EXPERT_SCALES = "router.scale", "router.per_expert_scale"
SIDE_NORMS = {
    "experts": "pre_feedforward_layernorm_2",
    "after_dense": "post_feedforward_layernorm_1",
    "after_experts": "post_feedforward_layernorm_2",
}
# The modules of a `LayerInputWeights`, and of a layer's `InputGateWeights`.
LAYER_INPUTS = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
INPUT_GATE = "per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"
_LATENT_EPS = 1e-6  # of latent attention's norms, whatever rms_norm_eps is


class MlpWeights(NamedTuple):
    """The matrices of one MLP, or of one expert."""

    gate: Matrix | None
    up: Matrix
    down: Matrix

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in self if matrix is not None]


class DeltaWeights(NamedTuple):
    """What a Gated DeltaNet block has, besides the matrices into and out of its heads."""

    gates: tuple[Matrix, ...]  # give b and a, with a column of each for each value head
    convolution: Tensor  # [channels, 1, taps]
    log_decay_rates: Tensor
    decay_bias: Tensor
    norm: Norm


class LatentWeights(NamedTuple):
    """What latent attention has, besides the matrices that read and write the residual stream."""

    queries: tuple[Norm, Matrix] | None  # make them from their own latent, if they have one
    norm: Norm
    expansion: Matrix  # of the latent, to each head's key and value. Devices hold it unquantised


class SideNorms(NamedTuple):
    """The further norms of a layer whose experts run beside its dense MLP."""

    router: Norm
    experts: Norm
    after_dense: Norm
    after_experts: Norm


class LayerInputWeights(NamedTuple):
    """The per-layer embeddings. The table and the projection have each layer's columns in turn."""

    table: Tensor
    projection: Matrix
    norm: Norm


class InputGateWeights(NamedTuple):
    """The block that adds a layer's own embedding to the residual stream."""

    gate: Matrix
    output: Matrix
    post_norm: Norm

    @property
    def matrices(self) -> list[Matrix]:
        return [self.gate, self.output]


def delta_inputs(shape: Architecture) -> tuple[dict[str, int], dict[str, int]]:
    """The names and columns of a Gated DeltaNet block's `qkv` matrices, and of its `gates`."""
    assert shape.delta_net is not None
    channels, width = shape.delta_net.channels, shape.delta_net.width
    heads = shape.delta_net.value_heads
    if shape.family.delta_net == "by_key_head":
        return {"in_proj_qkvz": channels + width}, {"in_proj_ba": 2 * heads}
    return {"in_proj_qkv": channels, "in_proj_z": width}, {"in_proj_b": heads, "in_proj_a": heads}


def latent_inputs(shape: Architecture) -> dict[str, int]:
    """The names and columns of a latent attention block's `qkv` matrices."""
    assert shape.latent is not None
    rank, width = shape.latent.query_rank, shape.heads * (shape.latent.key_dim + shape.rotary_dim)
    queries = {"q_a_proj": rank} if rank else {"q_proj": width}
    return queries | {"kv_a_proj_with_mqa": shape.head_dim}


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """The norms and matrices of one decoder layer."""

    attention_norm: Norm
    qkv: tuple[Matrix, ...]  # and any gates of the heads' results that are stored beside them
    qk_norm: Norm | None  # with a row for each query head and then each key head
    output: Matrix
    attention_post_norm: Norm | None
    mlp_norm: Norm | None  # None where the MLP runs beside attention, on its norm
    router: Matrix | None
    mlps: list[MlpWeights]  # one, unless there is a router
    mlp_post_norm: Norm | None
    attention_gate: Matrix | None = None
    choice_bias: Tensor | None = None  # float32, of a sigmoid router
    shared_mlp: MlpWeights | None = None  # beside the experts
    shared_gate: Matrix | None = None  # of one column, whose sigmoid scales that MLP's result
    delta: DeltaWeights | None = None  # in a recurrent layer
    sinks: Tensor | None = None  # float32, of attention's heads
    stream_scale: float = 1.0  # of the whole residual stream, at the layer's end
    side_norms: SideNorms | None = None  # with these, `shared_mlp` is the layer's dense MLP
    expert_scales: Tensor | None = None  # float32, of the router's weights
    input_gate: InputGateWeights | None = None
    latent: LatentWeights | None = None  # then `qkv` gives the latents, and not heads

    @property
    def narrow(self) -> list[Matrix]:
        """Those too small for Tortie to quantise. They are not among `matrices`."""
        gates = *filter(None, [self.shared_gate]), *(self.delta.gates if self.delta else ())
        return [*gates, *(self.input_gate.matrices if self.input_gate else ())]

    @property
    def groups(self) -> list[list[Matrix]]:
        """The matrices but the router, in the groups that each run on one kernel."""
        mlps = [*self.mlps, *filter(None, [self.shared_mlp])]
        queries = self.latent.queries[1] if self.latent and self.latent.queries else None
        alone = filter(None, [queries, self.output, self.attention_gate])
        return [[*self.qkv], *([matrix] for matrix in alone), *(mlp.matrices for mlp in mlps)]

    @property
    def matrices(self) -> list[Matrix]:
        grouped = [matrix for group in self.groups for matrix in group]
        return [*grouped, *([self.router] if self.router else [])]

    def quantised(self, kind: Quantisation) -> Self:
        """The layer with its matrices quantised as `kind`.

        The router is left: it is small, and its errors would change the experts chosen.
        """

        def rounded(matrix: Matrix) -> Matrix:
            return matrix if matrix.is_quantised else quantised(matrix, kind)

        def rounded_mlp(mlp: MlpWeights) -> MlpWeights:
            return MlpWeights(mlp.gate and rounded(mlp.gate), rounded(mlp.up), rounded(mlp.down))

        if (latent := self.latent) and (queries := latent.queries):
            latent = latent._replace(queries=(queries[0], rounded(queries[1])))
        return replace(
            self,
            latent=latent,
            qkv=tuple(map(rounded, self.qkv)),
            output=rounded(self.output),
            attention_gate=self.attention_gate and rounded(self.attention_gate),
            mlps=list(map(rounded_mlp, self.mlps)),
            shared_mlp=self.shared_mlp and rounded_mlp(self.shared_mlp),
        )


@dataclass(frozen=True, slots=True)
class Weights:
    """A model's weights, as views of the mapped files. Only norms and small tables are read."""

    embedding: Tensor
    positions: Tensor | None  # learned ones, which are added to the embedding
    layers: list[LayerWeights]
    norm: Norm
    head: Matrix
    layer_inputs: LayerInputWeights | None = None

    @property
    def is_quantised(self) -> bool:
        return any(matrix.is_quantised for layer in self.layers for matrix in layer.matrices)

    @property
    def table_bytes(self) -> int:
        """Of the tables that are read by token."""
        return self.embedding.nbytes + (self.layer_inputs.table.nbytes if self.layer_inputs else 0)


def find_weights(checkpoint: Checkpoint, shape: Architecture) -> Weights:
    """Finds every tensor that the architecture needs. Raises LoadError if one does not fit."""
    check_format(checkpoint)
    _check_switches(checkpoint, shape)
    reader = WeightReader(checkpoint, shape)
    # The embedding and the head may both be padded beyond the vocabulary.
    embedding = reader.table("model.embed_tokens", shape.vocab_size)
    tied = shape.tied and not has_matrix(checkpoint, "lm_head")
    head = DenseMatrix(embedding) if tied else read_matrix(checkpoint, "lm_head")
    head = unpadded(checkpoint, head, shape.hidden, head.columns)
    found = head.rows, min(head.columns, shape.vocab_size)
    reader.check("lm_head", found, shape.hidden, shape.vocab_size)
    if shape.normalised_head and head.layout != Exl2Matrix.layout:  # its converter has done it
        head = DenseMatrix(torch.nn.functional.normalize(head.dequantise().T.float()), head.bias)
    return Weights(
        embedding,
        None if shape.family.rope else reader.table("model.wpe", shape.context),
        [
            WeightReader(checkpoint, shape.in_layer(index)).layer(index)
            for index in range(shape.layers)
        ],
        reader.norm("model.norm", shape.family.offset_in_last_norm),
        head,
        reader.layer_inputs() if shape.layer_input else None,
    )


def _check_switches(checkpoint: Checkpoint, shape: Architecture) -> None:
    """Raises LoadError if the config and the checkpoint disagree on which tensors there are."""
    if not shape.tied and not has_matrix(checkpoint, "lm_head"):
        raise LoadError(
            f"{checkpoint.folder} has no weights for lm_head, and tie_word_embeddings is off in "
            "config.json: check that every .safetensors file of the model was downloaded."
        )
    first = min(set(range(shape.layers)) - shape.recurrent_layers)
    for key in shape.switched_off:
        for name in (f"model.layers.{first}.{tensor}" for tensor in SWITCHES[key]):
            # Some quantisers give every matrix a bias of zeros.
            if name in checkpoint and checkpoint[name].any():
                raise LoadError(
                    f"{checkpoint.folder} has {name}, but {key} is off in config.json. Set it to "
                    "true."
                )


class WeightReader:
    """Finds modules by their names. Each method raises LoadError if one does not fit."""

    def __init__(self, checkpoint: Checkpoint, shape: Architecture) -> None:
        self._checkpoint = checkpoint
        self._shape = shape
        self._family = shape.family

    def check(self, key: str, found: tuple[int, ...], *wanted: int) -> None:
        if tuple(found) != wanted:
            raise LoadError(
                f"{key} in {self._checkpoint.folder} has the shape {tuple(found)}, where "
                f"config.json implies {wanted}. They belong to different models."
            )

    def table(self, key: str, rows: int, width: int | None = None) -> Tensor:
        stored = read_matrix(self._checkpoint, key)
        if stored.is_quantised:
            raise self._lacking(f"a quantised {key}")
        table = stored.dequantise(0, rows).T
        self.check(key, table.shape, rows, width or self._shape.hidden)
        return table

    def layer_inputs(self) -> LayerInputWeights:
        shape, (table, projection, norm) = self._shape, (f"model.{name}" for name in LAYER_INPUTS)
        return LayerInputWeights(
            self.table(table, shape.vocab_size, width := shape.layers * shape.layer_input),
            self.matrix(projection, shape.hidden, width),
            self._as_norm(self.tensor(f"{norm}.weight", shape.layer_input)),
        )

    def norm(self, key: str, has_offset: bool = True) -> Norm:
        weight, bias = self._checkpoint[f"{key}.weight"], None
        self.check(key, weight.shape, self._shape.hidden)
        if f"{key}.bias" in self._checkpoint:
            bias = self._checkpoint[f"{key}.bias"].float()
            self.check(f"{key}.bias", bias.shape, self._shape.hidden)
        return self._as_norm(weight, bias, has_offset)

    def layer(self, index: int, key: str | None = None) -> LayerWeights:
        key = key or f"model.layers.{index}"
        shape, family, width = self._shape, self._family, self._shape.heads * self._shape.head_dim
        has_router = family.experts_beside_mlp or has_matrix(self._checkpoint, f"{key}.mlp.gate")
        experts = shape.experts if has_router else None
        attention, mlp = f"{key}.self_attn", f"{key}.mlp"
        delta = latent = None
        if (sizes := shape.delta_net) and index in shape.recurrent_layers:
            qkv, output, delta = self._delta_net(f"{key}.linear_attn", sizes)
        elif shape.latent:
            qkv, output, latent = self._latent_attention(attention, shape.latent)
        else:
            qkv = self._qkv(attention)
            output = self.matrix(f"{attention}.o_proj", width, shape.hidden)
        layer = LayerWeights(
            self._pre_norm(f"{key}.input_layernorm"),
            qkv,
            None if delta else self._qk_norm(attention),
            output,
            self._post_norm(f"{key}.post_self_attn_layernorm"),
            None if family.parallel else self._pre_norm(f"{key}.post_attention_layernorm"),
            self.matrix(f"{mlp}.gate", shape.hidden, experts.count) if experts else None,
            self._experts(f"{mlp}.experts", experts) if experts else [self._mlp(mlp, shape.inner)],
            self._post_norm(f"{key}.post_mlp_layernorm"),
            delta=delta,
            latent=latent,
        )
        if family.gated_attention:
            gate = self.matrix(f"{attention}.gate_proj", shape.hidden, width)
            layer = replace(layer, attention_gate=gate)
        if experts and experts.sigmoid:
            bias = self.tensor(f"{mlp}.gate.{CHOICE_BIAS}", experts.count)
            layer = replace(layer, choice_bias=bias.float())
        if experts and experts.shared_inner:
            shared = self._mlp(f"{mlp}.shared_experts", experts.shared_inner)
            layer = replace(layer, shared_mlp=shared)
        if experts and family.gated_shared_expert:
            gate = self.matrix(f"{mlp}.shared_expert_gate", shape.hidden, 1)
            layer = replace(layer, shared_gate=gate)
        if experts and family.experts_beside_mlp:
            layer = self._with_side_mlp(layer, key, experts)
        if shape.layer_input:
            layer = replace(layer, input_gate=self._input_gate(key))
        if family.sinks:
            layer = replace(layer, sinks=self.tensor(f"{key}.{SINKS}", shape.heads).float())
        if family.layer_scalars:
            layer = replace(layer, stream_scale=float(self.tensor(f"{key}.{LAYER_SCALAR}", 1)))
        return layer

    def _input_gate(self, key: str) -> InputGateWeights:
        hidden, width = self._shape.hidden, self._shape.layer_input
        gate, output, norm = (f"{key}.{name}" for name in INPUT_GATE)
        return InputGateWeights(
            self.matrix(gate, hidden, width), self.matrix(output, width, hidden), self.norm(norm)
        )

    def _with_side_mlp(self, layer: LayerWeights, key: str, experts: Experts) -> LayerWeights:
        hidden = self._shape.hidden
        router = self._as_norm(self.tensor(f"{key}.{ROUTER_SCALE}", hidden).float() / hidden**0.5)
        norms = {field: self.norm(f"{key}.{name}") for field, name in SIDE_NORMS.items()}
        return replace(
            layer,
            shared_mlp=self._mlp(f"{key}.mlp", self._shape.inner),
            side_norms=SideNorms(router, **norms),
            expert_scales=self.tensor(f"{key}.{EXPERT_SCALES}", experts.count).float(),
        )

    def tensor(self, key: str, *wanted: int) -> Tensor:
        self.check(key, (tensor := self._checkpoint[key]).shape, *wanted)
        return tensor

    def _lacking(self, feature: str) -> LoadError:
        return LoadError(f"{self._checkpoint.folder} has {feature}, which Tortie lacks: {CURE}.")

    def _as_norm(self, weight: Tensor, bias: Tensor | None = None, has_offset: bool = True) -> Norm:
        weight = weight.float() + self._family.norm_offset * has_offset
        return Norm(weight, self._shape.norm_eps, bias, self._family.centred_norms)

    def _pre_norm(self, key: str) -> Norm:
        if self._family.pre_norms:
            return self.norm(key)
        return Norm(torch.ones(self._shape.hidden), self._shape.norm_eps, is_identity=True)

    def _post_norm(self, key: str) -> Norm | None:
        eps = self._shape.post_norm_eps or self._shape.norm_eps
        return self.norm(key)._replace(eps=eps) if self._family.post_norms else None

    def matrix(self, key: str, rows: int, columns: int) -> Matrix:
        found = read_sized(self._checkpoint, key, rows, columns)
        if self._family.transposed and not found.is_quantised:
            found = DenseMatrix(found.dequantise(), found.bias)
        self.check(key, (found.rows, found.columns), rows, columns)
        if found.bias is not None:
            self.check(f"{key}.bias", found.bias.shape, columns)
        return found

    def _inputs(
        self, key: str, fused: str, widths: dict[str, int], groups: int = 1
    ) -> tuple[Matrix, ...]:
        """Matrices that read the residual stream, which most formats may store as one."""
        hidden = self._shape.hidden
        if not has_matrix(self._checkpoint, f"{key}.{fused}"):
            return tuple(
                self.matrix(f"{key}.{name}", hidden, width) for name, width in widths.items()
            )
        whole = self.matrix(f"{key}.{fused}", hidden, sum(widths.values()))
        try:
            return split_matrix(whole, [*widths.values()], groups)
        except NotImplementedError:
            raise self._lacking(f"{fused} as one {whole.layout.upper()} matrix") from None

    def _qkv(self, key: str) -> tuple[Matrix, ...]:
        shape = self._shape
        queries = shape.heads * shape.head_dim * (1 + self._family.gate_in_queries)
        if shape.cache_source is not None:
            return (self.matrix(f"{key}.q_proj", shape.hidden, queries),)
        keys = shape.kv_heads * shape.head_dim
        widths = {"q_proj": queries, "k_proj": keys}
        widths |= {} if shape.keys_as_values else {"v_proj": keys}
        return self._inputs(
            key, "qkv_proj", widths, shape.kv_heads if self._family.qkv_by_kv_head else 1
        )

    def _delta_net(
        self, key: str, sizes: DeltaShape
    ) -> tuple[tuple[Matrix, ...], Matrix, DeltaWeights]:
        shape = self._shape
        qkv, gates = (
            tuple(self.matrix(f"{key}.{name}", shape.hidden, width) for name, width in own.items())
            for own in delta_inputs(shape)
        )
        delta = DeltaWeights(
            gates,
            self.tensor(f"{key}.conv1d.weight", sizes.channels, 1, sizes.taps),
            self.tensor(f"{key}.A_log", sizes.value_heads),
            self.tensor(f"{key}.dt_bias", sizes.value_heads),
            self._as_norm(self.tensor(f"{key}.norm.weight", sizes.value_dim), has_offset=False),
        )
        return qkv, self.matrix(f"{key}.out_proj", sizes.width, shape.hidden), delta

    def _latent_attention(
        self, key: str, sizes: LatentShape
    ) -> tuple[tuple[Matrix, ...], Matrix, LatentWeights]:
        def norm(name: str, width: int) -> Norm:
            return Norm(self.tensor(f"{key}.{name}.weight", width).float(), _LATENT_EPS)

        shape, queries = self._shape, None
        inputs = latent_inputs(shape).items()
        qkv = tuple(self.matrix(f"{key}.{name}", shape.hidden, width) for name, width in inputs)
        if rank := sizes.query_rank:
            width = shape.heads * (sizes.key_dim + shape.rotary_dim)
            queries = norm("q_a_layernorm", rank), self.matrix(f"{key}.q_b_proj", rank, width)
        width = shape.heads * (sizes.key_dim + sizes.value_dim)
        expansion = self.matrix(f"{key}.kv_b_proj", sizes.rank, width)
        output = self.matrix(f"{key}.o_proj", shape.heads * sizes.value_dim, shape.hidden)
        return qkv, output, LatentWeights(queries, norm("kv_a_layernorm", sizes.rank), expansion)

    def _qk_norm(self, key: str) -> Norm | None:
        shape, kind = self._shape, self._family.qk_norm
        if kind == "weightless":
            return Norm(torch.ones(shape.heads + shape.kv_heads, shape.head_dim), shape.norm_eps)
        if kind == "by_head" and f"{key}.q_norm.weight" not in self._checkpoint:
            return None
        rows, normed = [], {"q_norm": shape.heads}
        normed |= {"k_norm": shape.kv_heads} if shape.cache_source is None else {}
        for name, heads in normed.items():
            weight = self._checkpoint[f"{key}.{name}.weight"].float()
            if kind == "across_heads":
                self.check(f"{key}.{name}", weight.shape, heads * shape.head_dim)
                weight = weight.view(heads, -1)
            rows.append(weight.expand(heads, -1) if weight.dim() == 1 else weight)
            self.check(f"{key}.{name}", rows[-1].shape, heads, shape.head_dim)
        return self._as_norm(torch.cat(rows))

    def _mlp(self, key: str, inner: int) -> MlpWeights:
        divisors = f"{key}.act.scales"
        if divisors in self._checkpoint and (self._checkpoint[divisors] != 1).any():
            raise self._lacking("AWQ's scaled activations")
        down = self.matrix(f"{key}.down_proj", inner, self._shape.hidden)
        if not self._family.gated:
            return MlpWeights(None, self.matrix(f"{key}.up_proj", self._shape.hidden, inner), down)
        gate, up = self._inputs(key, "gate_up_proj", {"gate_proj": inner, "up_proj": inner})
        return MlpWeights(gate, up, down)

    def _experts(self, key: str, experts: Experts) -> list[MlpWeights]:
        if has_biased_stack(self._checkpoint, f"{key}.gate_up_proj"):
            return self._biased_experts(key, experts)
        if f"{key}.gate_up_proj" in self._checkpoint:
            return self._fused_experts(key, experts)
        if f"{key}.gate_proj" not in self._checkpoint:
            return [self._mlp(f"{key}.{index}", experts.inner) for index in range(experts.count)]
        # Unquantised DBRX stacks its experts, and stores down as it does the other two.
        stacks = [self._checkpoint[f"{key}.{name}_proj"] for name in MlpWeights._fields]
        for stack in stacks:
            self.check(key, stack.shape, experts.count * experts.inner, self._shape.hidden)
        return [
            MlpWeights(DenseMatrix(gate), DenseMatrix(up), DenseMatrix(down.T))
            for gate, up, down in zip(
                *(stack.split(experts.inner) for stack in stacks), strict=True
            )
        ]

    def _biased_experts(self, key: str, experts: Experts) -> list[MlpWeights]:
        """gpt-oss's, whose gate and up alternate by column."""
        count, inner, hidden = experts.count, experts.inner, self._shape.hidden
        fused = ExpertStack(self._checkpoint, f"{key}.gate_up_proj", count, hidden, 2 * inner)
        downs = ExpertStack(self._checkpoint, f"{key}.down_proj", count, inner, hidden)
        gates, ups = (fused.matrices(slice(first, None, 2)) for first in range(2))
        return [*map(MlpWeights, gates, ups, downs.matrices())]

    def _fused_experts(self, key: str, experts: Experts) -> list[MlpWeights]:
        """Those in two tensors. Qwen3-VL's, as released, are [experts, inputs, outputs]."""
        fused, downs = (self._checkpoint[f"{key}.{name}_proj"] for name in ("gate_up", "down"))
        count, inner, hidden = experts.count, experts.inner, self._shape.hidden
        transposed = (fused.shape[1:], downs.shape[1:]) == ((hidden, 2 * inner), (inner, hidden))
        if has_scaled_stack(self._checkpoint, f"{key}.gate_up_proj"):
            read = partial(scaled_stack, self._checkpoint, transposed=transposed)
            inputs = read(f"{key}.gate_up_proj", (count, hidden, inner), parts=2)
            outputs = read(f"{key}.down_proj", (count, inner, hidden))
            return [*map(MlpWeights, *inputs, *outputs)]
        if fused.element_size() == 1:
            raise self._lacking("quantised experts in one tensor")
        if transposed:
            fused, downs = fused.mT, downs.mT
        self.check(f"{key}.gate_up_proj", fused.shape, count, 2 * inner, hidden)
        self.check(f"{key}.down_proj", downs.shape, count, hidden, inner)
        stacks = *fused.chunk(2, dim=1), downs
        return [MlpWeights(*map(DenseMatrix, mlp)) for mlp in zip(*stacks, strict=True)]
