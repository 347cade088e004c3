"""The decoder's small operations on a CPU, each in one call where torch would make dozens."""

from dataclasses import MISSING, fields

import torch
from torch import Tensor

from backends.exl2.kernels.batch import Batch
from backends.exl2.kernels.cpu import attention as sources
from backends.exl2.kernels.cpu.compiler import Compiler
from backends.exl2.kernels.cpu.ir import LANES
from backends.exl2.kernels.torch_ops import TorchOps, place
from backends.exl2.spec.parameters import Attention, Norm, Update

# The options of `Attention` that the kernels honour, or that are not theirs. Any other needs torch.
_KNOWN = {"window", "norm", "query_gains", "group", "gate", "gate_columns", "sinks"}
_OTHERS = [it for it in fields(Attention) if it.default is not MISSING and it.name not in _KNOWN]
_MOST_ROWS = 16  # of one sequence: a prompt's last page, or a reply with its draft tokens
_NO_WINDOW = 1 << 40


class CpuOps(TorchOps):
    """Compiled kernels for RMS norms, and for attention over a cache that is not quantised."""

    name = "cpu"

    def __init__(self, compiler: Compiler) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._kernel = compiler.kernel

    def add_norm(
        self, residual: Tensor, update: Update | None, norm: Norm, places: Tensor | None
    ) -> Tensor:
        tokens, width = residual.shape
        is_plain = update is None or (update.norm is None and update.stream_scale == 1)
        if not (is_plain and _is_rms(norm) and residual.is_contiguous()) or width % LANES:
            return super().add_norm(residual, update, norm, places)
        added = (update.values.contiguous(), float(update.scale)) if update else (None, 0)
        y = torch.empty_like(residual)
        self._kernel(sources.add_norm)(
            tokens, residual, *added, norm.weight, float(norm.eps), width, y
        )
        return place(y, places)

    def store(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        rotation, norm, tokens = attention.rotation, attention.norm, qkv.shape[0]
        if not _suits(attention) or batch.images.rope_positions is not None:
            return super().store(qkv, attention, batch).contiguous()
        shape = sources.Heads(attention.head_dim, rotation.dims, rotation.interleaved, bool(norm))
        queries = qkv.new_empty(tokens, attention.heads, shape.size)
        self._kernel(sources.store, shape)(
            tokens,
            *(qkv.contiguous(), queries, *_cache_of(attention, batch)),
            *(rotation.frequencies, float(rotation.gain)),
            *((norm.weight, float(norm.eps)) if norm else (None, 0)),
        )
        return queries

    def attend(
        self, queries: Tensor, attention: Attention, batch: Batch, places: Tensor | None
    ) -> Tensor:
        # Torch shares each key among a chunk's queries, which makes it three times as fast there.
        has_chunk = any(span.rows.stop - span.rows.start > _MOST_ROWS for span in batch.spans)
        if has_chunk or not _suits(attention) or batch.images.two_way_under(attention.window):
            return super().attend(queries, attention, batch, places)
        (tokens, heads, size), kv_heads = queries.shape, attention.kv_heads
        # Heads that share keys go together, unless that would leave threads idle.
        group = heads // kv_heads if tokens * kv_heads >= torch.get_num_threads() else 1
        y = queries.new_empty(tokens, heads * size)
        self._kernel(sources.attend, size, group)(
            tokens * heads // group,
            *(queries.contiguous(), *_cache_of(attention, batch)),
            *(tokens, float(attention.scale), attention.window or _NO_WINDOW, attention.sinks, y),
        )
        return place(y, places)


def _is_rms(norm: Norm) -> bool:
    return not (norm.centred or norm.is_identity) and norm.bias is None


def _suits(attention: Attention) -> bool:
    return (
        not (attention.format.quantised or attention.head_dim % LANES)
        and (attention.norm is None or _is_rms(attention.norm))
        and all(getattr(attention, option.name) == option.default for option in _OTHERS)
    )


def _cache_of(attention: Attention, batch: Batch) -> tuple[Tensor | int, ...]:
    shape = attention.heads, attention.kv_heads
    return attention.keys, attention.values, *shape, batch.positions, batch.page_starts, batch.pages
