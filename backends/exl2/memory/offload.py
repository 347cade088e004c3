"""Chooses the matrices that a model too large for its GPUs keeps in host memory."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from loguru import logger

from backends.exl2.formats import Matrix
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.cpu.compiler import host_compiler
from backends.exl2.kernels.cpu.packers import can_pack, packer_of
from backends.exl2.kernels.devices import HOST, bandwidth_of, free_memory, measured_host_bandwidth
from backends.exl2.kernels.matrices import KernelUnavailable
from backends.exl2.memory.plan import Device, Offload, Plan, Share, gib, make_plan
from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError, NoRoomError
from common.protocol.loading import LoadOptions

_USEFUL_CONTEXT = 8192  # tokens: room is made for so many, unless a size is set
_EFFICIENCY = 0.6  # of both memories' speeds, what a reply gets


class _Move(NamedTuple):
    """The matrices that leave a GPU together: a layer's experts, or all its others."""

    layer: int
    are_experts: bool
    matrices: list[Matrix]
    nbytes: int  # in host memory
    scratch: int  # on the GPU, to stream the largest


class Offloader:
    """Offloads as little as will do: experts first, then whole layers, each from the last on."""

    def __init__(
        self, model: ModelSpec, kernels_on: Callable[[int], Kernels], options: LoadOptions
    ) -> None:
        self._model = model
        self._kernels_on = kernels_on
        self._options = options
        self._chooses_context = not (options.max_seq_len or isinstance(options.cache_size, int))

    @cached_property
    def _moves(self) -> list[_Move]:
        of_experts, others = [], []
        for index, layer in reversed([*enumerate(self._model.weights.layers)]):
            experts = [mlp.matrices for mlp in layer.mlps if layer.router]
            firsts = {id(group[0]) for group in experts}
            rest = [group for group in layer.groups if id(group[0]) not in firsts]
            of_experts.append(_move(index, True, experts))
            others.append(_move(index, False, rest))
        return [move for move in (*of_experts, *others) if move.matrices]

    def relieved(self, devices: Sequence[Device]) -> list[Device]:
        """The devices, with the footprints that offloading leaves. Raises LoadError."""
        if self._fits(_with_headroom(devices) if self._chooses_context else devices):
            return [*devices]
        try:
            host_compiler()
        except KernelUnavailable as reason:
            raise LoadError(f"The model needs model.offload, but {reason}.") from None
        sizes = [self._sizes_on(device) for device in devices]

        def after(count: int) -> list[Device]:
            return [self._after(count, *each) for each in zip(devices, sizes, strict=True)]

        def is_enough(count: int) -> bool:
            return self._fits(_with_headroom(after(count)))

        return after(bisect_left(range(len(self._moves)), True, key=is_enough))

    def kernels_for(self, share: Share) -> Kernels:
        """The kernels that build a share of a plan."""
        kernels, offload = self._kernels_on(share.device.index), share.device.footprint.offload
        moves = self._moves[: offload.moves] if offload else []
        matrices = [it for move in moves if move.layer in share.layers for it in move.matrices]
        return kernels.offloading(matrices) if matrices else kernels

    def check(self, plan: Plan) -> None:
        """Logs the speed to expect of a plan that offloads. Raises NoRoomError if RAM is short."""
        offload = plan.offload
        assert offload
        kernels = [self._kernels_on(share.device.index) for share in plan.shares]
        if kernels[0].ops.device.type == "meta":
            return  # it is for another machine
        needed, free = offload.nbytes + self._model.weights.table_bytes, free_memory(HOST)
        if needed > free:
            raise NoRoomError(
                f"With model.offload, the model needs {gib(needed)} of RAM beside its GPU memory, "
                f"and {gib(free)} is free. To fit it, close other programs, shorten the context, "
                "or use a lower bit rate or a smaller model."
            )
        seconds = offload.bytes_per_token / measured_host_bandwidth()
        for share, own in zip(plan.shares, kernels, strict=True):
            sizes = zip(self._moves, self._sizes_on(share.device), strict=True)
            kept = [*sizes][offload.moves :]
            experts = sum(size for it, size in kept if it.are_experts and it.layer in share.layers)
            read = share.weights - experts * (1 - self._model.shape.expert_share)
            seconds += read / bandwidth_of(own.ops.device)
        logger.info(
            "A token reads {} from RAM, which gives {:.0f} GB/s here, so expect about {:g} "
            "tokens a second for one reply.",
            gib(offload.bytes_per_token),
            measured_host_bandwidth() / 1e9,
            float(f"{_EFFICIENCY / seconds:.2g}"),
        )

    def _fits(self, devices: Sequence[Device]) -> bool:
        options, context = self._options, self._model.shape.context
        if self._chooses_context:
            options = replace(options, max_seq_len=min(context, _USEFUL_CONTEXT))
        with suppress(NoRoomError):
            return bool(make_plan(devices, options, context))
        return False

    def _sizes_on(self, device: Device) -> list[int]:
        """What each move frees there."""
        kernels = self._kernels_on(device.index)
        return [
            sum(kernels.for_matrices(it).size(it) for it in own.matrices) for own in self._moves
        ]

    def _after(self, count: int, device: Device, sizes: list[int]) -> Device:
        if not (moves := self._moves[:count]):
            return device
        needs, kernel = device.footprint, self._kernels_on(device.index).preferred
        layers, weights = [*needs.layers], self._model.weights.layers
        for move, size in zip(moves, sizes, strict=False):
            layers[move.layer] -= size
        largest = max(moves, key=lambda move: move.scratch)
        scratch = max(largest.scratch - kernel.scratch(weights[largest.layer]), 0)
        expert_share = self._model.shape.expert_share
        read = (it.nbytes * (expert_share if it.are_experts else 1) for it in moves)
        offload = Offload(
            count,
            experts=_span([move.layer for move in moves if move.are_experts]),
            layers=_span([move.layer for move in moves if not move.are_experts]),
            nbytes=sum(move.nbytes for move in moves),
            bytes_per_token=int(sum(read)),
        )
        footprint = replace(
            needs,
            layers=tuple(layers),
            working=needs.working + scratch,
            working_with_head=needs.working_with_head + scratch,
            offload=offload,
        )
        return replace(device, footprint=footprint)


def _move(layer: int, are_experts: bool, groups: list[list[Matrix]]) -> _Move:
    """A group that the CPU's kernel cannot take stays, and so do all experts beside it."""
    movable = [group for group in groups if all(map(can_pack, group))]
    if are_experts and len(movable) < len(groups):
        movable = []
    matrices = [matrix for group in movable for matrix in group]
    sizes = [packer_of(matrix).layout.nbytes for matrix in matrices]
    streamed = (size + 2 * it.rows * it.columns for it, size in zip(matrices, sizes, strict=True))
    return _Move(layer, are_experts, matrices, sum(sizes), max(streamed, default=0))


def _with_headroom(devices: Sequence[Device]) -> list[Device]:
    return [replace(it, reserve=max(it.reserve, it.headroom)) for it in devices]


def _span(layers: list[int]) -> range:
    return range(min(layers), max(layers) + 1) if layers else range(0)
