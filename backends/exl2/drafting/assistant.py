"""Gemma 4's assistant: a few narrow layers that attend to the model's own cache.

It has no keys of its own, so all its guesses are made from the model's last position.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from backends.exl2.config.architecture import Architecture, LayerShape, parse_architecture
from backends.exl2.config.hf_config import RawConfig
from backends.exl2.drafting.head import DraftHeadSpec, Host, Wiring, linear
from backends.exl2.drafting.joined import JoinedWiring
from backends.exl2.formats import Matrix
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.matrices import Projection
from backends.exl2.layers.decoder_layer import DecoderLayer, build_layer
from backends.exl2.layers.head import Head
from backends.exl2.spec.model import ModelSpec
from backends.exl2.spec.parameters import Attention, Norm
from backends.exl2.spec.weights import WeightReader, find_weights
from common.errors import LoadError
from common.protocol.loading import DraftHeadKind, DraftOptions
from common.storage.model_files import text_config

# By its architecture: that of a model with the same layers.
_ARCHITECTURES = {
    "Gemma4AssistantForCausalLM": "Gemma4ForCausalLM",
    "Gemma4UnifiedAssistantForCausalLM": "Gemma4UnifiedForCausalLM",
}


class Clusters(NamedTuple):
    """A division of the vocabulary. Only tokens of the likeliest clusters are guessed."""

    centroids: Matrix
    ordering: Tensor  # the tokens, cluster by cluster
    kept: int

    def limit(self, output: Projection, kernels: Kernels) -> Projection:
        """The output layer, with the other clusters' tokens ruled out."""
        logits_of, scores_of = output.in_plain_order(), linear(self.centroids, kernels)
        size = len(self.ordering) // self.centroids.columns
        cluster_of = (self.ordering.argsort() // size).to(kernels.ops.device)

        def apply(x: Tensor) -> Tensor:
            best = (scores := scores_of(x)).topk(self.kept).indices
            masks = torch.full_like(scores, -torch.inf).scatter_(1, best, 0)
            return logits_of(x)[:, : len(cluster_of)] + masks.index_select(1, cluster_of)

        return Projection(apply)


@dataclass(frozen=True, slots=True)
class AssistantSpec(DraftHeadSpec):
    """An assistant. Each of its layers has one of the model's as its `cache_source`."""

    kind: ClassVar[DraftHeadKind] = "assistant"
    pre_projection: Matrix
    post_projection: Matrix
    clusters: Clusters | None

    @property
    def matrices(self) -> list[Matrix]:
        centroids = [self.clusters.centroids] if self.clusters else []
        return [self.pre_projection, self.post_projection, *centroids]

    def _wiring(self, host: Host, kernels: Kernels) -> Wiring:
        ones = torch.ones(host.spec.shape.hidden, device=kernels.ops.device)
        no_norm = Norm(ones, 0.0, is_identity=True)
        projections = linear(self.pre_projection, kernels), linear(self.post_projection, kernels)
        return JoinedWiring(host.stages[-1], no_norm, no_norm, *projections)

    def _layer(self, index: int, host: Host, kernels: Kernels) -> DecoderLayer:
        source = self.model.shape.layer_shapes[index].cache_source
        assert source is not None
        attention = host.stages[-1].layers[source - host.spec.shape.layers].mixer.parameters
        assert isinstance(attention, Attention)
        keys = attention.keys
        cache = keys.view(torch.uint8).as_strided((2 * keys.nbytes,), (1,))  # the values follow
        spec = self.model.layer(index, host.has_window_cache)
        return build_layer(spec, self.model.weights.layers[index], kernels, cache)

    def _output_layer(self, host: Host, kernels: Kernels) -> Head:
        head = DraftHeadSpec._output_layer(self, host, kernels)
        if self.clusters is None:
            return head
        return replace(head, projection=self.clusters.limit(head.projection, kernels))


def is_assistant(config: RawConfig) -> bool:
    return any(config.get("architectures") == [name] for name in _ARCHITECTURES)


def read_assistant(options: DraftOptions, config: RawConfig, main: ModelSpec) -> AssistantSpec:
    """Reads the folder's config and the headers of its weights. Raises LoadError."""
    settings = {"tie_word_embeddings": True} | text_config(config) | {"num_kv_shared_layers": 0}
    settings["architectures"] = [_ARCHITECTURES[config["architectures"][0]]]
    shape = _beside(main.shape, parse_architecture(settings, options.folder), options.name)
    if config.get("backbone_hidden_size", main.shape.hidden) != main.shape.hidden:
        raise _mismatch(options.name, f"a hidden size of {config['backbone_hidden_size']}")
    if shape.vocab_size != main.shape.vocab_size:
        raise _mismatch(options.name, f"{shape.vocab_size} tokens")
    checkpoint = Checkpoint(options.folder, config, shape.family.renames)
    weights = replace(find_weights(checkpoint, shape), embedding=main.weights.embedding)
    reader = WeightReader(checkpoint, shape)
    return AssistantSpec(
        replace(main, shape=shape, weights=weights),
        reader.matrix("pre_projection", 2 * main.shape.hidden, shape.hidden),
        reader.matrix("post_projection", shape.hidden, main.shape.hidden),
        _clusters(reader, config, shape) if config.get("use_ordered_embeddings") else None,
    )


def _beside(main: Architecture, own: Architecture, name: str) -> Architecture:
    """Its architecture, with each layer set to read the model's last cache of its kind."""
    caching = [index for index in range(main.layers) if main.in_layer(index).cache_source is None]
    last_of_kind = {bool(main.windows[index]): index for index in caching}
    sources, shapes = [], []
    for index, window in enumerate(own.windows):
        layer, source = own.in_layer(index), last_of_kind.get(bool(window))
        fits = source is not None and main.family.normed_values
        if source is None or not fits or main.in_layer(source).head_dim != layer.head_dim:
            raise _mismatch(name, f"Gemma 4's cache, in heads of {layer.head_dim} dimensions")
        kv_heads = main.in_layer(source).kv_heads
        if own.heads % kv_heads:
            raise _mismatch(name, f"{layer.kv_heads} key-value heads")
        sizes = kv_heads, layer.head_dim, layer.rotary_dim, layer.inner
        sources.append(source)
        shapes.append(LayerShape(*sizes, cache_source=source))
    return replace(
        own,
        context=main.context,  # so that its RoPE is stretched as that of the keys is
        ropes=tuple(main.ropes[source] for source in sources),
        windows=tuple(main.windows[source] for source in sources),
        layer_shapes=tuple(shapes),
    )


def _clusters(reader: WeightReader, config: RawConfig, shape: Architecture) -> Clusters:
    count, kept = config.get("num_centroids", 2048), config.get("centroid_intermediate_top_k", 32)
    return Clusters(
        reader.matrix("masked_embedding.centroids", shape.hidden, count),
        reader.tensor("masked_embedding.token_ordering", shape.vocab_size),
        min(kept, count),
    )


def _mismatch(name: str, wanted: str) -> LoadError:
    return LoadError(
        f"{name} cannot draft for this model: it was made for one with {wanted}. Each Gemma 4 "
        "model has an assistant of its own."
    )
