"""Runs steps on the decoder: short ones from CUDA graphs, long ones launch by launch."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE, pages_for
from backends.engine.scheduling.step import SchedulerOutput, Shift
from backends.engine.tiers.mover import PageMover
from backends.engine.transfer import Download, staged
from backends.exl2.config.architecture import Architecture
from backends.exl2.executor.context_shift import shift_caches
from backends.exl2.executor.cuda_graphs import GraphShape, StageGraphs, graph_shapes, shape_for
from backends.exl2.executor.micro_batches import invariant_parts, micro_batches
from backends.exl2.kernels.batch import Batch, BatchLayout, Span, count_prefills, pack
from backends.exl2.kernels.devices import on_device, synchronise
from backends.exl2.kernels.piecewise_graph import MOST_HOST_ROWS
from backends.exl2.kernels.tiles import most_tiles, tile
from backends.exl2.lora.store import AdapterStore
from backends.exl2.model.decoder import Stage
from backends.exl2.vision.step_images import StepImages, Vision, images_in
from common.protocol.loading import ModelInfo

_TEXT = StepImages()


class StepInputs(NamedTuple):
    """A step in host memory, as every stage takes it."""

    step: SchedulerOutput
    rows: int  # without a graph's padding
    graph: GraphShape | None
    packed: Tensor
    spans: tuple[Span, ...]
    tiles: Tensor | None  # if it has adapters
    images: StepImages


class ModelRunner:
    """The `Executor` of a decoder on one device, or split by layer into a stage for each."""

    adapters: AdapterStore | None = None
    movers: Sequence[PageMover] = ()  # one for each pool of pages, if the cache has tiers

    def __init__(
        self, stages: list[Stage], info: ModelInfo, hidden: int, vision: Vision | None = None
    ) -> None:
        assert stages[-1].head is not None
        self.stages = stages
        self.vision = vision
        self._head = stages[-1].head
        # A chunk's working memory is more than so many elements of keys need on their way. The
        # norm has the model's own width, where `hidden` also counts what a draft head reads.
        self._shifted_at_once = info.chunk_size * len(self._head.norm.weight)
        self._last_device = stages[-1].ops.device
        self.sampling = stages[-1].ops.sampling
        self._spare_page = info.cache_size // PAGE_SIZE  # the caches have one page beyond the pool
        group_spares = (info.window_cache_size // PAGE_SIZE,) if info.window_cache_size else ()
        self._layout = BatchLayout(group_spares, recurrent=bool(info.states))
        self._none_sampled = torch.zeros(1, dtype=torch.int32, device=stages[0].ops.device)
        self._offloads = bool(info.offloaded_bytes)
        capturable = all(stage.capturable for stage in stages)
        rows = MOST_HOST_ROWS if self._offloads else min(stage.ops.graph_rows for stage in stages)
        self._shapes = graph_shapes(rows) if capturable else []
        self._graphs = [self._capture(stage, info, hidden) for stage in stages if self._shapes]
        graph_rows = max((own.rows for own in self._shapes), default=0)
        self._ordered_rows = sys.maxsize if info.deterministic else graph_rows
        is_invariant = all(layer.is_invariant for stage in stages for layer in stage.layers)
        self.invariant_rows = self._ordered_rows if is_invariant else 0

    def _capture(self, stage: Stage, info: ModelInfo, hidden: int) -> StageGraphs:
        device, rows = stage.ops.device, max(self._shapes).rows
        if stage.embedding is None:
            incoming = torch.zeros(rows, hidden, device=device)
        else:
            incoming = torch.zeros(max(info.max_batch_size, rows), dtype=torch.int32, device=device)
        chunks = min(max(info.max_batch_size, 2), rows)  # CFG always gets two
        listed_pages = chunks * pages_for(info.max_seq_len)
        pairs = len(self.vision.rope_axes) if self.vision else 0
        with on_device(device):
            return StageGraphs(
                stage, incoming, listed_pages, self._spare_page, self._layout, pairs, self._shapes
            )

    def take_adapters(self, shape: Architecture, slots: int, room: Sequence[int]) -> None:
        """Sets up the adapter slots. Without them, as in a draft model, adapters are ignored."""
        capture = partial(capture_adapted, self.stages, self._graphs)
        self.adapters = AdapterStore(self.stages, shape, slots, room, capture)

    def overlaps(self, step: SchedulerOutput) -> bool:
        return self._graph_for(step) is not None

    def _graph_for(self, step: SchedulerOutput) -> GraphShape | None:
        if self.vision and any(map(images_in, step.chunks)):
            return None  # a graph takes only tokens
        return shape_for(step.chunks, self._shapes)

    def execute(self, step: SchedulerOutput, sampled: Tensor | None) -> Tensor:
        ids = self._none_sampled if sampled is None else sampled
        parts = invariant_parts(step, self._ordered_rows)
        return _joined(partial(self._run, ids=ids), parts)

    def _run(self, step: SchedulerOutput, ids: Tensor) -> Tensor:
        if len(self.stages) == 1:
            return self._run_stage(0, self._inputs(step), ids)
        # The host waits for no GPU, so each goes on to the next piece once it has passed one on.
        # But it does for offloaded matrices, which each piece would stream again.
        sent, pieces = Download(ids), micro_batches(step, 1 if self._offloads else len(self.stages))
        return _joined(lambda piece: self._run_in_turn(self._inputs(piece), sent), pieces)

    def _inputs(self, step: SchedulerOutput) -> StepInputs:
        chunks, graph = step.chunks, self._graph_for(step)
        rows = sum(chunk.size for chunk in chunks)
        padded = graph.rows if graph else rows
        array, spans = pack(chunks, padded, self._spare_page, self._layout)
        tiles = None
        if self.adapters and any(chunk.adapter_slot is not None for chunk in chunks):
            count = most_tiles(padded, self.adapters.slots) if graph else 0
            tiles = staged(tile(chunks, count), self._last_device)
        images = self.vision.for_step(chunks, padded, self._last_device) if self.vision else _TEXT
        return StepInputs(step, rows, graph, staged(array, self._last_device), spans, tiles, images)

    def _run_in_turn(self, inputs: StepInputs, incoming: Download) -> Tensor:
        """Passes the rows through the stages of a layer split."""
        first_layer = 0
        for index, stage in enumerate(self.stages):
            result = self._run_stage(index, inputs, incoming.to(stage.ops.device), first_layer)
            if stage.head is None:
                incoming, first_layer = Download(result), first_layer + len(stage.layers)
        return result

    def _run_stage(
        self, index: int, inputs: StepInputs, incoming: Tensor, first_layer: int = 0
    ) -> Tensor:
        step, rows, graph, packed, spans, tiles, images = inputs
        stage = self.stages[index]
        with on_device(device := stage.ops.device):
            if graph:
                return self._graphs[index].replay(
                    graph.rows, packed, incoming, tiles, images.rope_positions, graph.prefills
                )[:rows]
            if self.adapters and tiles is not None:
                stage = self.adapters.adapted(index, tiles.to(device, non_blocking=True))
            here = packed.to(device, non_blocking=True)
            batch = Batch.unpack(here, rows, spans, self._layout, count_prefills(step.chunks))
            if self.vision:
                batch = batch.with_images(images.on(device, first_layer))
            return stage.forward(incoming, batch, step.caches_only)

    def shift(self, shift: Shift) -> None:
        for stage in self.stages:
            with on_device(stage.ops.device):
                shift_caches(stage.attention, shift, self._shifted_at_once)
        self.execute(SchedulerOutput((shift.seam,), caches_only=True), None)

    def logits(self, hidden: Tensor) -> Tensor:
        with on_device(hidden.device):
            return self._head.logits(hidden)

    def synchronise(self) -> None:
        synchronise(stage.ops.device for stage in self.stages)


def _joined(run: Callable[[SchedulerOutput], Tensor], steps: list[SchedulerOutput]) -> Tensor:
    """Runs the steps in turn. Their results are copied, since a graph's lasts only to the next."""
    return torch.cat([run(step).clone() for step in steps]) if steps[1:] else run(steps[0])


def capture_adapted(stages: list[Stage], graphs: list[StageGraphs], store: AdapterStore) -> None:
    """Gives each stage's graphs their twins that apply the store's adapters."""
    for index, own in enumerate(graphs):
        with on_device(stages[index].ops.device):
            own.add_adapted(partial(store.adapted, index), store.slots)
