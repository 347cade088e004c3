"""How the attention kernels divide their work, for one size of heads on one card."""

from typing import NamedTuple, Self

from backends.exl2.config.architecture import Architecture
from backends.exl2.kernels.cuda.launcher import Card

MAX_SPLITS = 32  # of attend_rows
CHUNK_SPLITS = 8  # of the prompts in a short step: see spans.cuh
_MOST_SUMS = 256  # a row's dimensions whose sums fit in registers, as in both kernels


class ChunkTiles(NamedTuple):
    """A block of attend_chunk."""

    row_tiles: int
    keys: int
    shared_bytes: int


class AttentionTiles(NamedTuple):
    """The blocks of attend_rows, and of attend_chunk unless the card is too small for any."""

    parts: int  # how many warps, or blocks of attend_chunk, share the dimensions of a result
    head_blocks: int
    row_warps: int
    most_teams: int  # of attend_rows. It bounds the memory for the results of splits
    chunk: ChunkTiles | None

    @classmethod
    def of(cls, shape: Architecture, card: Card) -> Self:
        group, head_dim = shape.heads // shape.kv_heads, shape.head_dim
        value_dim, runs = shape.value_dim, 1 if shape.latent else 2  # of keys, and of values
        parts = -(-value_dim // _MOST_SUMS)
        # The warps' results must fit the 48 KB of static shared memory.
        warps = next(warps for warps in (8, 4, 2) if warps * min(group, 8) * value_dim <= 8192)
        pitch = -(-head_dim // 16) * 16 + 8
        # The tiles whose sums fit in registers and whose operands fit in shared memory.
        fitting = [
            ChunkTiles(row_tiles, keys, shared)
            for row_tiles, keys in ((2, 64), (1, 64), (1, 32), (1, 16))
            if row_tiles * value_dim <= parts * _MOST_SUMS
            and (shared := (64 * row_tiles + runs * keys) * pitch * 2) <= card.shared_bytes
        ]
        # The largest that fits twice, so that one block computes while the other waits for keys.
        # Heads in several parts would be left with too few keys at a time.
        twice = [tiles for tiles in fitting if parts == 1 and card.holds_two(tiles.shared_bytes)]
        head_blocks = shape.kv_heads * -(-group // 8)
        most_teams = -(-4 * card.multiprocessors // (head_blocks * parts))
        return cls(parts, head_blocks, warps, most_teams, next(iter(twice or fitting), None))
