"""The decoder's other operations on our kernels. `TorchOps` says what each one does."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from backends.exl2.config.architecture import Architecture
from backends.exl2.kernels.batch import Batch, Prefills
from backends.exl2.kernels.cuda import delta_rule
from backends.exl2.kernels.cuda.adapters import adapt
from backends.exl2.kernels.cuda.attention_tiles import CHUNK_SPLITS, MAX_SPLITS, AttentionTiles
from backends.exl2.kernels.cuda.launcher import WARP, Launcher
from backends.exl2.kernels.cuda.sampling import sampling_kernels
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.lora_site import LoraSite
from backends.exl2.kernels.matrices import KernelUnavailable
from backends.exl2.kernels.tiles import most_tiles
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.spec.parameters import Attention, Norm, Recurrence, Update

_NO_WINDOW = 1 << 30
_HOPPER_SHARED = (128 + 1) << 10  # two runs each of keys and values, and room to align them


def _suits(shape: Architecture, normed_heads: bool) -> bool:
    """Whether the kernels take layers of these sizes."""
    head_dim, value_dim = shape.head_dim, shape.value_dim
    # Only `store` has norms, and the threads of a vector share one by shuffles.
    odd_norm = normed_heads and (
        _needs_pairs(head_dim, shape.rotary_dim) or head_dim.bit_count() > 1
    )
    widths = shape.hidden | shape.inner | shape.layer_input | shape.kv_heads * head_dim
    odd_latent = shape.latent and (head_dim | value_dim) % 64
    too_wide = value_dim > 256 and value_dim != 512
    return not (odd_norm or head_dim % 4 or widths % 8 or odd_latent or too_wide)


def _needs_pairs(head_dim: int, rotary_dim: int) -> bool:
    """Whether `store_pairs` must stand in for `store`, whose threads take 16 dimensions each."""
    return (head_dim | rotary_dim) % 16 > 0


class CudaOps(TorchOps):
    """Embedding, norms, RoPE, paged attention and LoRA, as kernels that CUDA graphs capture."""

    name = "cuda"
    capturable = True

    def __init__(
        self,
        launcher: Launcher,
        shape: Architecture,
        normed_heads: bool = False,
        pin_embedding: bool = True,
    ) -> None:
        for own in shape.variants:
            if not _suits(own, normed_heads):
                raise KernelUnavailable(f"it has no kernel for heads of {own.head_dim} dimensions")
        if shape.delta_net and not delta_rule.suits(shape.delta_net):
            raise KernelUnavailable("it has no kernel for recurrent heads of these sizes")
        super().__init__(launcher.device, torch.half)
        self.sampling = sampling_kernels(launcher)
        self.graph_rows = launcher.card.most_packed_tokens
        self.launcher = launcher
        self._pin_embedding = pin_embedding
        self._tiles = {
            (own.kv_heads, own.head_dim): AttentionTiles.of(own, launcher.card)
            for own in shape.variants
        }
        blocks = max(tiles.most_teams * tiles.head_blocks for tiles in self._tiles.values())
        self._splits_done = torch.zeros(blocks, dtype=torch.int32, device=self.device)

    def scratch(self, shape: Architecture) -> int:
        # The results of splits: once in the memory of the graphs, and once outside it.
        return 2 * shape.heads * max(map(self._split_bytes, shape.variants))

    def scratch_per_token(self, shape: Architecture) -> int:
        return 0

    def embedding_table(self, table: Tensor) -> Tensor:
        if table.is_pinned():  # by another GPU of a tensor split
            return table
        if self._pin_embedding:
            return self.launcher.host_tensor(table.shape, torch.half).copy_(table)
        return torch.empty(table.shape, dtype=torch.half, device=self.device).copy_(table)

    def embed(self, table: Tensor, ids: Tensor, sampled: Tensor) -> Tensor:
        rows, width = len(ids), table.shape[1]
        residual = torch.empty(rows, width, dtype=torch.float32, device=self.device)
        self.launcher.kernel("embed")((rows, 1, 1), 256, table, ids, sampled, residual, width)
        return residual

    def add_norm(
        self, residual: Tensor, update: Update | None, norm: Norm, places: Tensor | None
    ) -> Tensor:
        rows, width = residual.shape
        threads = min(-(-width // (8 * WARP)) * WARP, 512)
        out = torch.empty_like(residual, dtype=torch.half)
        values, own_norm, scale, stream_scale = update or (None, None, 0, 1)
        variant = {"CENTRED": int(norm.centred), "UPDATE_NORM": int(own_norm is not None)}
        variant |= {"IDENTITY": int(norm.is_identity), "SCALED": int(stream_scale != 1)}
        self.launcher.kernel("add_norm", WIDTH=width, THREADS=threads, **variant)(
            (rows, 1, 1),
            threads,
            residual,
            values,
            own_norm.weight if own_norm else None,
            own_norm.eps if own_norm else 0.0,
            float(scale),
            float(stream_scale),
            norm.weight,
            norm.bias,
            norm.eps,
            places,
            out,
        )
        return out

    def normalise(self, x: Tensor, norm: Norm, places: Tensor | None) -> Tensor:
        zeros = x.new_zeros(x.shape, dtype=torch.float32)
        return self.add_norm(zeros, Update(x.contiguous()), norm, places)

    def store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        rows, width = qkv.shape
        rotation, norm = attention.rotation, attention.norm
        defines = self._defines(attention)
        defines |= {"ROTARY": rotation.dims, "INTERLEAVED": int(rotation.interleaved)}
        vectors = qkv, attention.keys, attention.values, float(attention.limit or math.inf)
        rope = rotation.frequencies, float(rotation.gain)
        tokens = batch.positions, batch.images.rope_positions, batch.page_starts, batch.pages
        if _needs_pairs(attention.head_dim, rotation.dims):
            kernel = self.launcher.kernel("store_pairs", **defines)
            kernel((rows, -(-width // 512), 1), 256, *vectors, *rope, *tokens)
        else:
            kernel = self.launcher.kernel(
                "store",
                **defines,
                NORM=1 + norm.centred if norm else 0,
                ACROSS_HEADS=int(attention.norms_across_heads),
                KEYS_AS_VALUES=int(attention.keys_as_values),
                VALUE_NORM=int(attention.normed_values),
                QUERIES_ONLY=int(attention.borrows_cache),
            )
            threads = min(-(-width // (16 * WARP)) * WARP, 512)
            normed = (norm.weight, norm.eps) if norm else (None, 0.0)
            kernel((rows, 1, 1), threads, *vectors, *normed, *rope, *tokens)
        return qkv.view(rows, -1, attention.head_dim)[:, : attention.heads]

    def attend(
        self, queries: Tensor, attention: Attention, batch: Batch, places: Tensor | None
    ) -> Tensor:
        rows, width = len(queries), attention.heads * attention.value_dim
        out = torch.empty(rows, width, dtype=torch.half, device=self.device)
        prefills = batch.prefills if self._tiles_of(attention).chunk else None
        bounds = prefills.bounds if prefills else None
        self._attend_rows(queries, attention, batch, slice(0, rows), places, out, replies=bounds)
        if prefills:
            if rows > self._most_split_rows:
                self._attend_chunks(queries, attention, batch, prefills, out[:, None])
            else:
                self._attend_in_splits(queries, attention, batch, prefills, out)
            if (rotated := attention.format.quantised) or places is not None:
                kernel = self.launcher.kernel("place")
                kernel((rows, 1, 1), 256, out, bounds, places, width, rotated, shared=2 * width)
        # An image's few rows are done again, so that the kernels for prompts stay causal.
        for _, own, length, _ in batch.images.two_way_under(attention.window):
            self._attend_rows(queries, attention, batch, own, places, out, sees_to=length - 1)
        return out

    def gather(self, x: Tensor, columns: Tensor) -> Tensor:
        self._gather(x, columns, out := x.new_empty(len(x), len(columns)), gates=False)
        return out

    def gate(self, attended: Tensor, x: Tensor, columns: Tensor) -> None:
        self._gather(x, columns, attended, gates=True)

    def recur(
        self, inputs: Tensor, gates: Tensor, layer: Recurrence, batch: Batch, places: Tensor | None
    ) -> Tensor:
        return delta_rule.recur(self.launcher, inputs, gates, layer, batch, places)

    def adapt(self, x: Tensor, products: Sequence[Tensor], site: LoraSite, tiles: Tensor) -> None:
        adapt(self.launcher, x, products, site, tiles)

    def _gather(self, x: Tensor, columns: Tensor, out: Tensor, gates: bool) -> None:
        kernel, pieces = self.launcher.kernel("gather", GATES=int(gates)), len(columns) // 8
        kernel((len(x), -(-pieces // 128), 1), 128, x, x.stride(0), columns, pieces, out)

    @property
    def _most_split_rows(self) -> int:
        """Of a step whose prompts are split over their keys. A longer one fills the card as it is,
        and if steps of all lengths must sum in one order, none can be split."""
        return 0 if self.launcher.sums is Sums.ORDERED else self.graph_rows

    def _split_bytes(self, shape: Architecture) -> int:
        """The results of one head's splits, for a step's replies and for its prompts."""
        teams = AttentionTiles.of(shape, self.launcher.card).most_teams
        for_replies = teams * MAX_SPLITS * 4 * (shape.value_dim + 4)
        return for_replies + self._most_split_rows * CHUNK_SPLITS * (2 * shape.value_dim + 4)

    def _tiles_of(self, attention: Attention) -> AttentionTiles:
        return self._tiles[attention.kv_heads, attention.head_dim]

    def _defines(self, attention: Attention) -> dict[str, int]:
        return {
            "HEADS": attention.heads,
            "KV_HEADS": attention.kv_heads,
            "HEAD_DIM": attention.head_dim,
            "VALUE_DIM": attention.value_dim,
            "CACHE_BITS": attention.format.bits,
            "CAPPED": int(attention.cap is not None),
            "SINKS": int(attention.sinks is not None),
        }

    def _attend_rows(
        self,
        queries: Tensor,
        attention: Attention,
        batch: Batch,
        rows: slice,
        places: Tensor | None,
        out: Tensor,
        sees_to: int = 0,
        replies: Tensor | None = None,
    ) -> None:
        count, tiles = rows.stop - rows.start, self._tiles_of(attention)
        # Teams that fill the card. If only the device knows the count, it sizes them itself.
        sharing = 2 * self.launcher.card.multiprocessors // (count * tiles.head_blocks)
        blocks = count * min(max(sharing, 1), MAX_SPLITS) if replies is None else tiles.most_teams
        blocks = min(blocks, tiles.most_teams)
        partials = min(count, blocks), attention.heads, MAX_SPLITS, attention.value_dim + 4
        self.launcher.kernel(
            "attend_rows", **self._defines(attention), WARPS=tiles.row_warps, MAX_SPLITS=MAX_SPLITS
        )(
            (tiles.head_blocks, blocks, 1),
            tiles.parts * tiles.row_warps * WARP,
            queries[rows],
            queries.stride(0),
            count,
            replies,
            attention.keys,
            attention.values,
            batch.positions[rows],
            sees_to,
            batch.page_starts[rows],
            batch.pages,
            attention.window or _NO_WINDOW,
            float(attention.scale),
            float(attention.cap or 0),
            attention.sinks,
            places,
            out[rows],
            torch.empty(partials, dtype=torch.float32, device=self.device),
            self._splits_done,
        )

    def _attend_in_splits(
        self, queries: Tensor, attention: Attention, batch: Batch, prefills: Prefills, out: Tensor
    ) -> None:
        tokens, width = out.shape
        results = out.new_empty(tokens, CHUNK_SPLITS, width)
        log_weights = out.new_empty(tokens, CHUNK_SPLITS, attention.heads, dtype=torch.float32)
        self._attend_chunks(queries, attention, batch, prefills, results, log_weights)
        self.launcher.kernel("join_splits", **self._defines(attention), SPLITS=CHUNK_SPLITS)(
            (tokens, -(-width // 1024), 1),
            256,
            *(results, log_weights, prefills.bounds, batch.positions),
            *(attention.window or _NO_WINDOW, attention.sinks, out),
        )

    def _attend_chunks(
        self,
        queries: Tensor,
        attention: Attention,
        batch: Batch,
        prefills: Prefills,
        results: Tensor,
        log_weights: Tensor | None = None,
    ) -> None:
        tokens, splits, _ = results.shape
        defines = self._defines(attention) | {"SPLITS": splits}
        tiles, group = self._tiles_of(attention), attention.heads // attention.kv_heads
        assert tiles.chunk is not None
        hopper = self.launcher.card.arch == 90 and not attention.format.quantised
        if hopper and attention.head_dim == attention.value_dim == 128:
            kernel = self.launcher.kernel("attend_hopper", **defines)
            rows, warps, shared = 128, 8, _HOPPER_SHARED
        else:
            defines |= {"ROW_TILES": tiles.chunk.row_tiles, "KEYS": tiles.chunk.keys}
            kernel = self.launcher.kernel("attend_chunk", **defines)
            rows, warps, shared = 64 * tiles.chunk.row_tiles, 4, tiles.chunk.shared_bytes
        teams = most_tiles(tokens * group, prefills.most, rows)
        kernel(
            (attention.kv_heads, max(teams, splits), tiles.parts),
            warps * WARP,
            queries,
            queries.stride(0),
            tokens,
            attention.keys,
            attention.values,
            prefills.bounds,
            batch.positions,
            batch.page_starts,
            batch.pages,
            attention.window or _NO_WINDOW,
            float(attention.scale),
            float(attention.cap or 0),
            attention.sinks,
            results,
            log_weights,
            shared=shared,
        )
