"""All that is known of a model before any weight is read."""

from dataclasses import dataclass, field, replace
from typing import Self

from loguru import logger

from backends.exl2.config.architecture import Architecture, parse_architecture
from backends.exl2.config.rope import automatic_alpha
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.spec.cache import BITS, GROUP, CacheFormat
from backends.exl2.spec.layers import (
    WINDOW_GROUP,
    AttentionSpec,
    CacheSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    StateSpec,
)
from backends.exl2.spec.weights import LayerWeights, Weights, find_weights
from common.errors import LoadError
from common.protocol.loading import CacheMode, DraftOptions, LoadOptions, Quantisation
from common.storage.model_files import read_config


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """A model's architecture, views of its weights, and the settings that shape its layers."""

    shape: Architecture
    weights: Weights
    cache_mode: CacheMode
    rope_scale: float
    rope_alpha: float | None
    # That `weights` are from, which may hold more.
    checkpoint: Checkpoint | None = field(default=None, kw_only=True)

    @classmethod
    def read(
        cls, options: LoadOptions | DraftOptions, reader: type[Checkpoint] = Checkpoint
    ) -> Self:
        """Reads the folder's config and the headers of its weights. Raises LoadError."""
        config = read_config(options.folder)
        shape = parse_architecture(config, options.folder)
        mode = cache_mode_for(shape, options.cache_mode)
        checkpoint = reader(options.folder, config, shape.family.renames)
        weights = find_weights(checkpoint, shape)
        if isinstance(options, LoadOptions) and options.quantize:
            weights = _quantised(weights, options.quantize)
        rope = options.rope_scale, options.rope_alpha
        return cls(shape, weights, mode, *rope, checkpoint=checkpoint)

    def check_context(self, max_seq_len: int) -> None:
        """Raises LoadError if the context is longer than the model's learned positions."""
        if self.weights.positions is not None and max_seq_len > self.shape.context:
            raise LoadError(
                f"{self.shape.name} has learned only {self.shape.context} positions. Set "
                "model.max_seq_len to that or less."
            )

    @property
    def cache(self) -> CacheFormat:
        return CacheFormat(self.shape.head_dim, BITS[self.cache_mode])

    def layer(self, index: int, window_cache: bool = False) -> LayerSpec:
        """With a `window_cache`, a sliding-window layer has its pages there."""
        shape = self.shape.in_layer(index)
        # A model with experts may have dense layers too, which only its checkpoint shows.
        experts = shape.experts if self.weights.layers[index].router else None
        mlp = MoeSpec(shape.activation, experts) if experts else MlpSpec(shape.activation)
        if (delta := shape.delta_net) and index in shape.recurrent_layers:
            mixer = DeltaNetSpec(delta, shape.activation, shape.family.delta_net == "by_key_head")
            return LayerSpec(mixer, mlp, StateSpec(sum(delta.state_parts)))
        attention = AttentionSpec(
            heads=shape.heads,
            scale=shape.attention_scale,
            rope=shape.ropes[index],
            rotary_dim=shape.rotary_dim,
            interleaved=shape.family.rope == "interleaved",
            window=shape.windows[index],
            cap=shape.attention_cap,
            limit=shape.qkv_limit,
            norms_across_heads=shape.family.qk_norm == "across_heads",
            gate_in_queries=shape.family.gate_in_queries,
            keys_as_values=shape.keys_as_values,
            normed_values=shape.family.normed_values,
        )
        group = WINDOW_GROUP if window_cache and attention.window else None
        vectors = replace(self.cache, head_dim=shape.head_dim)
        rank = shape.latent.rank if shape.latent else None
        return LayerSpec(
            attention, mlp, CacheSpec(shape.kv_heads, vectors, group, shape.cache_source, rank)
        )

    def layer_weights(self, index: int) -> LayerWeights:
        """What a device gets of that layer: all of it, unless this is a `Shard`."""
        return self.weights.layers[index]

    def stretched(self, max_seq_len: int) -> Self:
        """A copy with the user's RoPE settings applied. An unset alpha suits `max_seq_len`."""
        shape = self.shape
        alpha = self.rope_alpha or automatic_alpha(max_seq_len / shape.context)
        ropes = tuple(
            rope
            and rope.stretched(self.rope_scale, alpha, shape.in_layer(i).rotary_dim, max_seq_len)
            for i, rope in enumerate(shape.ropes)
        )
        return replace(self, shape=replace(shape, ropes=ropes), rope_alpha=alpha)


def cache_mode_for(shape: Architecture, wanted: CacheMode) -> CacheMode:
    """The mode that is wanted, or FP16 with a warning if the model's heads do not suit it."""
    # The kernel that quantises a group must hold it in one half of RoPE's dimensions.
    odd = [own for own in shape.variants if (own.head_dim | own.rotary_dim) % (2 * GROUP)]
    if wanted == "FP16" or not odd:
        return wanted
    logger.warning(
        "Heads of {} dimensions, {} with RoPE, cannot be quantised: the cache is FP16.",
        odd[0].head_dim,
        odd[0].rotary_dim,
    )
    return "FP16"


def _quantised(weights: Weights, kind: Quantisation) -> Weights:
    # Not an error: the setting outlasts a switch of models.
    if weights.is_quantised:
        logger.warning(
            "model.quantize is {}, but the model is quantised already: it is loaded as it is.", kind
        )
        return weights
    logger.info("Quantising the layers to {} as they load.", kind)
    return replace(weights, layers=[layer.quantised(kind) for layer in weights.layers])
