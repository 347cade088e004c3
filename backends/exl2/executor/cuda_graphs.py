"""A stage's short steps as CUDA graphs: for each padded number of rows, with prompts or not."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backends.engine.scheduling.step import Chunk
from backends.exl2.kernels.batch import PLAIN, Batch, BatchLayout, count_prefills, pack
from backends.exl2.kernels.batch_images import BatchImages
from backends.exl2.kernels.cuda.sums import MOST_PACKED_TOKENS
from backends.exl2.kernels.piecewise_graph import PiecewiseGraph
from backends.exl2.kernels.tiles import TILE_ROWS, most_tiles
from backends.exl2.model.decoder import Stage
from common.runtime.heap import collector_paused

# Matrix kernels work on 8 tokens at a time, so finer steps would gain nothing.
GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
PREFILL_ROWS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # of steps with prompts
_MOST_PREFILLS = 16  # in a graph, whose attention launches idle blocks for those that are missing


class GraphShape(NamedTuple):
    """The steps that one graph can run: those with at most so many rows, and chunks of prompts."""

    rows: int
    prefills: int


_Graphs = dict[GraphShape, tuple[PiecewiseGraph, Tensor]]  # with where the result lands


def graph_shapes(most_rows: int = MOST_PACKED_TOKENS) -> list[GraphShape]:
    """The graphs that each stage has, in the order in which a step prefers them."""
    for_replies = [GraphShape(rows, 0) for rows in GRAPH_ROWS]
    shapes = for_replies + [GraphShape(rows, _MOST_PREFILLS) for rows in PREFILL_ROWS]
    return [shape for shape in shapes if shape.rows <= most_rows]


def shape_for(chunks: Sequence[Chunk], shapes: Sequence[GraphShape]) -> GraphShape | None:
    """The first of the graphs that can run these chunks, if any can."""
    rows, prefills = sum(chunk.size for chunk in chunks), count_prefills(chunks)
    return next((own for own in shapes if rows <= own.rows and prefills <= own.prefills), None)


class StageGraphs:
    """Captures a stage's graphs, and replays them on inputs that it copies to fixed buffers."""

    def __init__(
        self,
        stage: Stage,
        incoming: Tensor,
        listed_pages: int,
        spare_page: int,
        layout: BatchLayout = PLAIN,
        mrope_pairs: int = 0,
        shapes: Sequence[GraphShape] = (),
    ) -> None:
        """`incoming` becomes the buffer for the stage's input, with room for the most rows. A step
        lists at most `listed_pages` of each pool, and the spare pages are those of `pack`. With
        `mrope_pairs`, each step also brings that many RoPE positions for each row."""
        self._incoming = incoming
        self._spare_page = spare_page
        self._layout = layout
        self._shapes = shapes or graph_shapes()
        most_rows = max(self._shapes).rows
        padding, _ = pack([], most_rows, spare_page, layout)
        room = len(padding) + listed_pages * (1 + len(layout.group_spares))
        self._packed = incoming.new_zeros(room, dtype=torch.int32)
        self._tiles = self._packed.new_full((most_rows, 1 + TILE_ROWS), -1)
        self._rope_positions = self._packed.new_zeros(most_rows, mrope_pairs)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(incoming.device)
        self._plain = self._capture(lambda rows: stage)
        self._adapted: _Graphs = {}

    def add_adapted(self, adapted: Callable[[Tensor], Stage], slots: int) -> None:
        """Captures more graphs for steps with adapters, so that the others pay nothing."""
        self._adapted = self._capture(lambda rows: adapted(self._tiles[: most_tiles(rows, slots)]))

    def replay(
        self,
        rows: int,
        packed: Tensor,
        incoming: Tensor,
        tiles: Tensor | None = None,
        rope_positions: Tensor | None = None,
        prefills: int = 0,
    ) -> Tensor:
        """Runs the graph of that `GraphShape`. Its result is valid until the next."""
        self._packed[: len(packed)].copy_(packed, non_blocking=True)
        self._incoming[: len(incoming)].copy_(incoming, non_blocking=True)
        if tiles is not None:
            self._tiles[: len(tiles)].copy_(tiles, non_blocking=True)
        if rope_positions is not None:
            self._rope_positions[:rows].copy_(rope_positions, non_blocking=True)
        graph, result = (self._plain if tiles is None else self._adapted)[
            GraphShape(rows, prefills)
        ]
        graph.replay()
        return result

    def _capture(self, stage_for: Callable[[int], Stage]) -> _Graphs:
        graphs = {}
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for shape in sorted(self._shapes, reverse=True):
            rows, prefills = shape
            stage, incoming = stage_for(rows), self._incoming[:rows]
            padding, _ = pack([], rows, self._spare_page, self._layout)
            self._packed[: len(padding)].copy_(torch.from_numpy(padding))
            batch = Batch.unpack(self._packed, rows, (), self._layout, prefills)
            if self._rope_positions.numel():
                batch = batch.with_images(BatchImages(rope_positions=self._rope_positions[:rows]))
            stage.forward(incoming, batch)  # loads the kernels, which a capture may not
            graph = PiecewiseGraph(self._pool, self._stream)
            with collector_paused(), graph.recording():  # freeing CUDA memory would spoil it
                graphs[shape] = graph, stage.forward(incoming, batch)
        return graphs
