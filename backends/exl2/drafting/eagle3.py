"""EAGLE-3: a Llama layer that is trained apart from its model, and reads three of its layers.

Its attention takes the embedding and the state side by side, and its output layer has only the
commonest tokens. Folders come as its authors write them, or as the `speculators` library does.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt, ValidationError
from torch import Tensor
from torch.nn.functional import rms_norm

from backends.exl2.config.architecture import parse_architecture
from backends.exl2.config.hf_config import RawConfig, without_nulls
from backends.exl2.drafting.head import DraftHeadSpec, Function, Host, Wiring, linear
from backends.exl2.formats import Matrix, has_matrix
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import Projection, saturate
from backends.exl2.kernels.torch_ops import TorchOps, place
from backends.exl2.layers.embedding import Embedding
from backends.exl2.layers.head import Head
from backends.exl2.model.decoder import Stage
from backends.exl2.spec.model import ModelSpec, cache_mode_for
from backends.exl2.spec.parameters import Norm, Update
from backends.exl2.spec.weights import WeightReader, Weights
from common.errors import LoadError
from common.protocol.loading import DraftHeadKind, DraftOptions
from common.storage.model_files import bad_key

_RENAMES = (r"^model\.", ""), (r"^midlayer\.", "layers.0.")
_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(BaseModel):
    """The keys of config.json that a Llama lacks."""

    draft_vocab_size: PositiveInt | None = None
    taps: tuple[int, ...] = Field(
        (), validation_alias=AliasChoices(_TAPS, AliasPath("eagle_config", _TAPS))
    )
    norm_before_residual: bool = False  # the residual stream starts as the state's norm
    norm_output: bool = False  # the next state is taken after the last norm


@dataclass(frozen=True, slots=True)
class Eagle3Wiring(Wiring):
    """A state is the head's residual stream, which starts as a product of the model's streams."""

    ops: TorchOps
    config: Eagle3Config
    tap_norms: list[Norm]  # none, one for all the streams, or one for each
    projection: Function
    state_norm: Norm

    def states_of(self, hidden: Tensor) -> Tensor:
        first = hidden.shape[1] // (1 + len(self.config.taps))  # see taps.py
        streams = saturate(hidden[:, first:].clone())
        if norms := self.tap_norms:
            parts = zip(streams.float().chunk(len(norms), dim=1), norms, strict=True)
            normed = [rms_norm(x, x.shape[1:], norm.weight, norm.eps) for x, norm in parts]
            streams = torch.cat(normed, dim=1).to(streams.dtype)
        return saturate(self.projection(streams))

    def forward(
        self, body: Stage, embedded: Tensor, states: Tensor, batch: Batch, caches_only: bool
    ) -> tuple[Tensor, Tensor]:
        ops, (layer,), head = self.ops, body.layers, body.head
        assert head is not None and layer.mlp_norm is not None
        normed = ops.add_norm(states, None, self.state_norm, None)
        x = torch.cat([ops.add_norm(embedded, None, layer.mixer_norm, None), normed], dim=1)
        x = place(x, layer.mixer.places)
        if caches_only:
            layer.mixer.fill_cache(ops, x, batch)
            return normed, normed
        start = normed if self.config.norm_before_residual else states
        residual = start.to(torch.float32, copy=True)
        mixed = Update(layer.mixer.forward(ops, x, batch))
        y = layer.mlp.apply(ops.add_norm(residual, mixed, layer.mlp_norm, layer.mlp.places))
        hidden = ops.add_norm(residual, Update(y), head.norm, None)
        return hidden, hidden if self.config.norm_output else saturate(residual.to(ops.dtype))


@dataclass(frozen=True, slots=True)
class Eagle3Spec(DraftHeadSpec):
    """An EAGLE-3 head."""

    kind: ClassVar[DraftHeadKind] = "eagle3"
    config: Eagle3Config
    tap_norms: list[Norm]
    projection: Matrix
    state_norm: Norm
    tokens: Tensor | None  # the model's id for each of the output layer's, unless it has them all

    @property
    def matrices(self) -> list[Matrix]:
        return [self.projection]

    @property
    def taps(self) -> tuple[int, ...]:
        return self.config.taps

    def state_width(self, main: ModelSpec) -> int:
        return self.model.shape.hidden

    def _wiring(self, host: Host, kernels: Kernels) -> Wiring:
        ops, projection = kernels.ops, linear(self.projection, kernels)
        tap_norms = [norm.to(ops.device) for norm in self.tap_norms]
        return Eagle3Wiring(ops, self.config, tap_norms, projection, self.state_norm.to(ops.device))

    def _embedding(self, host: Host, kernels: Kernels) -> Embedding:
        return Embedding(DraftHeadSpec._embedding(self, host, kernels).table, 1, None)

    def _output_layer(self, host: Host, kernels: Kernels) -> Head:
        head = DraftHeadSpec._output_layer(self, host, kernels)
        logits_of, vocabulary = head.projection.in_plain_order(), host.spec.shape.vocab_size
        if self.tokens is None:
            return replace(head, projection=Projection(logits_of))
        tokens = self.tokens.to(kernels.ops.device)

        def apply(x: Tensor) -> Tensor:
            logits = logits_of(x)[:, : len(tokens)]
            return logits.new_full((len(x), vocabulary), -torch.inf).index_copy_(1, tokens, logits)

        return replace(head, projection=Projection(apply))


class _Eagle3Reader(WeightReader):
    def tap_norms(self, taps: int, width: int) -> list[Norm]:
        """Those that the folder has, for so many streams of that width."""
        widths = {"input_norm": taps * width} | {f"fc_norm.{tap}": width for tap in range(taps)}
        return [
            Norm(self.tensor(key, size).float(), self._shape.norm_eps)
            for name, size in widths.items()
            if (key := f"{name}.weight") in self._checkpoint
        ]

    def _qkv(self, key: str) -> tuple[Matrix, ...]:
        shape = self._shape
        heads = {"q_proj": shape.heads, "k_proj": shape.kv_heads, "v_proj": shape.kv_heads}
        return tuple(
            self.matrix(f"{key}.{name}", 2 * shape.hidden, count * shape.head_dim)
            for name, count in heads.items()
        )


def is_eagle3(config: RawConfig) -> bool:
    if kind := config.get("speculators_model_type"):
        return bool(kind == "eagle3")
    # Its authors' folders call themselves Llamas.
    return "eagle3" in str(config.get("architectures")).lower() or "draft_vocab_size" in config


def read_eagle3(options: DraftOptions, raw: RawConfig, main: ModelSpec) -> Eagle3Spec:
    """Reads the folder's config and the headers of its weights. Raises LoadError."""
    config, llama = _read_config(options, raw, main.shape.layers)
    shape = parse_architecture(llama | {"architectures": ["LlamaForCausalLM"]}, options.folder)
    if shape.layers != 1:
        raise LoadError(
            f"{options.name} has {shape.layers} layers, and Tortie runs EAGLE-3 with one."
        )
    if (made_for := raw.get("target_hidden_size") or shape.hidden) != main.shape.hidden:
        raise _mismatch(options, f"a hidden size of {made_for}")
    checkpoint, vocabulary = Checkpoint(options.folder, raw, _RENAMES), main.shape.vocab_size
    reader = _Eagle3Reader(checkpoint, shape)
    embedding, head = main.weights.embedding, main.weights.head
    if has_matrix(checkpoint, "embed_tokens") or shape.hidden != main.shape.hidden:
        embedding = reader.table("embed_tokens", vocabulary)
    outputs, tokens = config.draft_vocab_size or shape.vocab_size, None
    if outputs != vocabulary or has_matrix(checkpoint, "lm_head"):
        head = reader.matrix("lm_head", shape.hidden, outputs)
    if outputs != vocabulary:
        tokens = torch.arange(outputs) + reader.tensor("d2t", outputs)
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            raise _mismatch(options, "another vocabulary")
    weights = Weights(embedding, None, [reader.layer(0, "layers.0")], reader.norm("norm"), head)
    # Many claim the short context that they were trained with, and a stretch would only hurt.
    rope = options.rope_scale, options.rope_alpha or 1
    return Eagle3Spec(
        ModelSpec(shape, weights, cache_mode_for(shape, options.cache_mode), *rope),
        config,
        reader.tap_norms(len(config.taps), main.shape.hidden),
        reader.matrix("fc", len(config.taps) * main.shape.hidden, shape.hidden),
        reader.norm("layers.0.hidden_norm"),
        tokens,
    )


def _read_config(
    options: DraftOptions, raw: RawConfig, layers: int
) -> tuple[Eagle3Config, RawConfig]:
    """Its own keys, with the taps in a model of so many layers, and those of its Llama layer."""
    llama = raw.get("transformer_layer_config")
    defaults = {"norm_before_residual": isinstance(llama, dict)}
    try:
        config = Eagle3Config.model_validate(defaults | without_nulls(raw))
    except ValidationError as error:
        raise bad_key(options.folder / "config.json", error) from None
    taps = tuple(sorted(config.taps or (2, layers // 2, layers - 3)))
    # Trainers number a stream by the layer that it enters, or by the one that it leaves. The first
    # is nearly always the same one, which is 2 or 1 accordingly.
    if config.taps and taps[0] == 1:
        taps = tuple(tap + 1 for tap in taps)
    if taps[0] < 0 or taps[-1] > layers or len(set(taps)) < len(taps):
        raise _mismatch(options, "more layers")
    return config.model_copy(update={"taps": taps}), llama if isinstance(llama, dict) else raw


def _mismatch(options: DraftOptions, wanted: str) -> LoadError:
    return LoadError(
        f"{options.name} cannot draft for this model: it was made for one with {wanted}. An "
        "EAGLE-3 head suits only the model that it was trained for."
    )
