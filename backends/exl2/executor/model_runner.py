"""Runs steps on the decoder: short ones from CUDA graphs, long ones launch by launch."""

from collections.abc import Sequence
from functools import partial

import torch
from loguru import logger
from torch import Tensor

from backends.engine.scheduling.pages import PAGE_SIZE, pages_for
from backends.engine.scheduling.step import SchedulerOutput, Shift
from backends.engine.tiers.mover import PageMover
from backends.engine.transfer import staged
from backends.exl2.config.architecture import Architecture
from backends.exl2.executor.context_shift import shift_caches
from backends.exl2.executor.cuda_graphs import GraphShape, StageGraphs, graph_shapes, shape_for
from backends.exl2.kernels.batch import Batch, BatchLayout, count_prefills, pack
from backends.exl2.kernels.devices import copies_arrive, on_device
from backends.exl2.kernels.tiles import most_tiles, tile
from backends.exl2.lora.store import AdapterStore
from backends.exl2.model.decoder import Stage
from backends.exl2.vision.step_images import StepImages, Vision, images_in
from common.protocol.loading import ModelInfo

_TEXT = StepImages()


class ModelRunner:
    """The `Executor` of a decoder whose stages are all in this process."""

    adapters: AdapterStore | None = None
    movers: Sequence[PageMover] = ()  # one for each pool of pages, if the cache has tiers

    def __init__(
        self, stages: list[Stage], info: ModelInfo, hidden: int, vision: Vision | None = None
    ) -> None:
        assert stages[-1].head is not None
        self.stages = stages
        self.vision = vision
        self._head = stages[-1].head
        self._chunk_size = info.chunk_size
        self._last_device = stages[-1].ops.device
        self.sampling = stages[-1].ops.sampling
        self._spare_page = info.cache_size // PAGE_SIZE  # the caches have one page beyond the pool
        group_spares = (info.window_cache_size // PAGE_SIZE,) if info.window_cache_size else ()
        self._layout = BatchLayout(group_spares, recurrent=bool(info.states))
        self._none_sampled = torch.zeros(1, dtype=torch.int32, device=stages[0].ops.device)
        ring = [stage.ops.device for stage in stages]  # the last hands the first its sampled ids
        self._through_host = not all(map(copies_arrive, ring, ring[1:] + ring[:1]))
        if self._through_host:
            logger.warning("Copies between these GPUs lose data, so they go through host memory.")
        self._shapes = graph_shapes() if all(stage.capturable for stage in stages) else []
        self._graphs = [self._capture(stage, info, hidden) for stage in stages if self._shapes]
        # Recurrent layers may round by where their chunk starts.
        prefill_rows = [own.rows for own in self._shapes if own.prefills and not info.states]
        self.invariant_rows = max(prefill_rows, default=0)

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
            return StageGraphs(stage, incoming, listed_pages, self._spare_page, self._layout, pairs)

    def take_adapters(self, shape: Architecture, slots: int, room: Sequence[int]) -> None:
        """Sets up the adapter slots. Without them, as in a draft model, adapters are ignored."""
        capture = partial(_capture_adapted, self.stages, self._graphs)
        self.adapters = AdapterStore(self.stages, shape, slots, room, capture)

    def overlaps(self, step: SchedulerOutput) -> bool:
        return self._graph_for(step) is not None

    def _graph_for(self, step: SchedulerOutput) -> GraphShape | None:
        if self.vision and any(map(images_in, step.chunks)):
            return None  # a graph takes only tokens
        return shape_for(step.chunks, self._shapes)

    def execute(self, step: SchedulerOutput, sampled: Tensor | None) -> Tensor:
        chunks, graph = step.chunks, self._graph_for(step)
        rows = sum(chunk.size for chunk in chunks)
        padded = graph.rows if graph else rows
        array, spans = pack(chunks, padded, self._spare_page, self._layout)
        packed = staged(array, self._last_device)
        tiles = None
        if self.adapters and any(chunk.adapter_slot is not None for chunk in chunks):
            count = most_tiles(padded, self.adapters.slots) if graph else 0
            tiles = staged(tile(chunks, count), self._last_device)
        images = self.vision.for_step(chunks, padded, self._last_device) if self.vision else _TEXT
        flowing = self._none_sampled if sampled is None else sampled
        for index, stage in enumerate(self.stages):
            device = stage.ops.device
            flowing = flowing.cpu() if self._through_host else flowing
            with on_device(device):
                if graph:
                    graphs = self._graphs[index]
                    flowing = graphs.replay(
                        padded, packed, flowing, tiles, images.rope_positions, graph.prefills
                    )
                else:
                    if self.adapters and tiles is not None:
                        stage = self.adapters.adapted(index, tiles.to(device, non_blocking=True))
                    here = packed.to(device, non_blocking=True)
                    batch = Batch.unpack(here, rows, spans, self._layout, count_prefills(chunks))
                    if self.vision:
                        first_layer = sum(len(earlier.layers) for earlier in self.stages[:index])
                        batch = batch.with_images(images.on(device, first_layer))
                    flowing = stage.forward(flowing.to(device), batch, step.caches_only)
        return flowing[:rows]

    def shift(self, shift: Shift) -> None:
        for stage in self.stages:
            # A chunk's working memory is more than so many tokens' keys need on their way.
            with on_device(stage.ops.device):
                shift_caches(stage.attention, shift, self._chunk_size)
        self.execute(SchedulerOutput((shift.seam,), caches_only=True), None)

    def logits(self, hidden: Tensor) -> Tensor:
        with on_device(hidden.device):
            return self._head.logits(hidden)

    def synchronise(self) -> None:
        for stage in self.stages:
            if stage.ops.device.type == "cuda":
                torch.cuda.synchronize(stage.ops.device)


def _capture_adapted(stages: list[Stage], graphs: list[StageGraphs], store: AdapterStore) -> None:
    for index, own in enumerate(graphs):
        with on_device(stages[index].ops.device):
            own.add_adapted(partial(store.adapted, index), store.slots)
