"""Places a model and its cache on devices, by arithmetic alone. Memory is in bytes."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

from backends.engine.scheduling.recurrent_states import states_for
from backends.exl2.memory.states import state_count
from backends.exl2.memory.window_cache import window_cache_size
from common.errors import NoRoomError
from common.protocol.loading import LoadOptions, Split
from common.runtime.tables import format_table

SIZE_STEP = 256  # tokens: caches and chunks are multiples of this
MIB, GIB = 2**20, 2**30
_USEFUL_CACHE = 4096  # tokens: up to this size, a cache may take the headroom


@dataclass(frozen=True, slots=True)
class Offload:
    """The matrices that stay in host memory."""

    moves: int  # how many of those that offload.py lists
    experts: range  # the layers whose experts do
    layers: range  # and those whose other matrices do
    nbytes: int
    bytes_per_token: int  # that one reply reads


@dataclass(frozen=True, slots=True)
class MemoryFootprint:
    """The memory that a model takes with one device's kernels."""

    layers: tuple[int, ...]
    head: int
    caches: tuple[int, ...]  # each layer's, for one token
    working: int  # what a step borrows
    working_with_head: int  # the same, on the device that also samples
    working_per_token: int  # and on top of either, for each token of the longest context
    working_per_chunk_token: int = 1  # what each token beyond chunk_size would add
    draft_cache_per_token: int = 0  # a draft model lives with the head, and counts in its size
    windows: tuple[int | None, ...] = ()  # each layer's sliding window, if it has one
    encoding: int = 0  # what a vision tower borrows meanwhile, on the first layer's device
    states: tuple[int, ...] = ()  # each layer's, for one recurrent state
    is_indivisible: bool = False  # all of the model must be on one device
    tower: int = 0  # of the first layer's size: a vision tower's weights
    offload: Offload | None = None  # what `layers` leaves out
    can_offload: bool = False  # whether the device has memory of its own

    @property
    def cache_per_token(self) -> int:
        """The most that one token takes in any layer's cache."""
        return max(self.caches)


@dataclass(frozen=True, slots=True)
class Device:
    """A device's free memory and limits, and what the model would take there."""

    index: int
    free: int
    footprint: MemoryFootprint
    reserve: int = 0  # left free
    weight_limit: int | None = None  # from gpu_split, which does not count the cache
    headroom: int = 0  # left free by the sizes that we choose; the reserve counts towards it
    is_shared: bool = False  # those sizes also leave other models as much as the cache takes
    bandwidth: float = 1.0  # of its memory, by which a split compares the devices' speeds


@dataclass(frozen=True, slots=True)
class Share:
    """The part of the model that one device holds."""

    device: Device
    layers: range
    has_head: bool
    weights: int
    cache: int
    working: int
    # In a tensor split: how much it has of each layer, as a `Division` counts.
    bundles: int = 0
    blocks: int = 0

    @classmethod
    def of(cls, device: Device, layers: range, has_head: bool, sizes: "Sizes") -> Self:
        needs = device.footprint
        working = needs.working_with_head if has_head else needs.working
        working += needs.encoding if 0 in layers else 0
        held = slice(layers.start, layers.stop)
        per_token = sum(needs.caches[held]) + has_head * needs.draft_cache_per_token
        sliding = sum(compress(needs.caches[held], needs.windows[held]))
        spared = sizes.cache_size - (sizes.window_cache_size or sizes.cache_size)
        states = sum(needs.states[held]) * sizes.states
        return cls(
            device,
            layers,
            has_head,
            weights=sum(needs.layers[held]) + has_head * needs.head,
            cache=per_token * sizes.cache_size - sliding * spared + states,
            working=working + needs.working_per_token * sizes.max_seq_len,
        )

    @property
    def needed(self) -> int:
        return self.weights + self.cache + self.working

    def spare(self, extra_tokens: int = 0) -> int:
        """The bytes left on the device, if a step takes that many tokens beyond chunk_size."""
        extra = extra_tokens * self.device.footprint.working_per_chunk_token
        return self.device.free - self.device.reserve - self.needed - extra

    @property
    def beyond_headroom(self) -> int:
        """The spare bytes that a size of our own choosing may take."""
        left_free = self.device.headroom + self.device.is_shared * self.cache
        return min(self.spare(), self.device.free - left_free - self.needed)

    def room(self, headroom: bool = False) -> int:
        """How many more bytes of weights it could hold, if need be leaving the `headroom`."""
        spare, limit = self.beyond_headroom if headroom else self.spare(), self.device.weight_limit
        return spare if limit is None else min(spare, limit - self.weights)

    @property
    def fits(self) -> bool:
        return self.room() >= 0


@dataclass(frozen=True, slots=True)
class Sizes:
    """The sizes that memory limits. Lengths are in tokens."""

    max_seq_len: int
    cache_size: int
    window_cache_size: int = 0  # of the sliding-window layers; 0 if theirs is cache_size too
    states: int = 0  # of the recurrent layers


@dataclass(frozen=True, slots=True)
class Plan:
    """The sizes that fit, and each device's share of the model."""

    sizes: Sizes
    shares: list[Share]
    shrunk: bool  # the context is shorter than the model's own, for want of memory

    @property
    def split(self) -> Split:
        return "tensor" if self.shares[0].blocks else "layer" if self.shares[1:] else "none"

    @property
    def offload(self) -> Offload | None:
        return self.shares[0].device.footprint.offload

    @property
    def is_cramped(self) -> bool:
        """Whether want of memory has left too short a context to be of much use."""
        return self.shrunk and self.sizes.max_seq_len < _USEFUL_CACHE

    @property
    def spare_chunk_tokens(self) -> int:
        """How many more tokens a step could take, in the memory that is left over."""
        return min(
            max(share.beyond_headroom, 0) // share.device.footprint.working_per_chunk_token
            for share in self.shares
        )


# Gives each device's share at some sizes, with or without its headroom; or None if they do not fit.
Placer = Callable[[Sequence[Device], Sizes, bool], list[Share] | None]


def round_up(tokens: int) -> int:
    return -(-tokens // SIZE_STEP) * SIZE_STEP


def gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"


def usable(count: int, options: LoadOptions) -> list[int]:
    """Which of `count` GPUs the settings allow."""
    if count > 1 and any(options.gpu_split[:count]):
        return [index for index, limit in enumerate(options.gpu_split[:count]) if limit]
    return list(range(count if options.gpu_split_auto else 1))


def limited(device: Device, count: int, options: LoadOptions) -> Device:
    """Applies the manual split or the reserve. With one GPU in all, there is neither."""
    if count > 1 and any(options.gpu_split[:count]):
        return replace(device, weight_limit=int(options.gpu_split[device.index] * GIB))
    if count > 1 and options.gpu_split_auto and device.index < len(options.autosplit_reserve):
        return replace(device, reserve=int(options.autosplit_reserve[device.index] * MIB))
    return device


def place(devices: Sequence[Device], sizes: Sizes, headroom: bool = False) -> list[Share] | None:
    """Shares out the layers, or gives None. It fills devices in turn: each costs a hand-over."""

    def fits(share: Share) -> bool:
        return share.room(headroom) >= 0

    shares: list[Share] = []
    start, end = 0, len(devices[0].footprint.layers)
    for device in devices:
        if fits(rest := Share.of(device, range(start, end), True, sizes)):
            return [*shares, rest]
        if device.footprint.is_indivisible:
            continue
        runs = (
            Share.of(device, range(start, stop), False, sizes) for stop in range(end, start, -1)
        )
        if share := next(filter(fits, runs), None):
            shares.append(share)
            start = share.layers.stop
    return None


def make_plan(
    devices: Sequence[Device], options: LoadOptions, native_context: int, place: Placer = place
) -> Plan:
    """Plans the sizes that were set, or raises NoRoomError. The rest are the largest that fit,
    and leave each device its headroom."""
    context = options.max_seq_len or native_context
    if isinstance(options.cache_size, int):
        smallest = largest = round_up(options.cache_size)
    else:
        smallest, largest = round_up(options.max_seq_len or 1), round_up(context)
    if options.cache_size == "auto":
        largest = max(largest, sum(d.free // d.footprint.cache_per_token for d in devices))
    needs = devices[0].footprint
    room = sum(device.free for device in devices) - sum(needs.layers) - needs.head
    states = state_count(sum(needs.states), room, options)

    def sizes(cache_size: int) -> Sizes:
        max_seq_len, windows = min(context, cache_size), needs.windows
        sliding = round_up(window_cache_size(windows, max_seq_len, cache_size, options))
        return Sizes(max_seq_len, cache_size, sliding if sliding < cache_size else 0, states)

    def largest_fit(headroom: bool) -> int:
        steps = range(SIZE_STEP, largest + 1, SIZE_STEP)
        fitting = bisect_left(steps, True, key=lambda it: not place(devices, sizes(it), headroom))
        return SIZE_STEP * fitting

    size = most = largest_fit(headroom=False)
    if most < smallest:
        raise NoRoomError(_refusal(devices, sizes(smallest), most, options))
    if we_choose := smallest < largest:
        size = min(most, max(largest_fit(headroom=True), smallest, _USEFUL_CACHE))
    shares = place(devices, sizes(size), we_choose) or place(devices, sizes(size), False)
    assert shares  # no more than the most that fits
    return Plan(sizes(size), shares, size < context and not isinstance(options.cache_size, int))


def _refusal(devices: Sequence[Device], sizes: Sizes, most: int, options: LoadOptions) -> str:
    whole = Share.of(devices[0], range(len(devices[0].footprint.layers)), True, sizes)
    working = whole.working + sum(Share.of(d, range(0), False, sizes).working for d in devices[1:])
    free = " + ".join(gib(device.free) for device in devices)
    cures = []
    if most:
        setting = "cache_size" if isinstance(options.cache_size, int) else "max_seq_len"
        cures.append(f"lower model.{setting} to {most} or less")
    if place([replace(device, weight_limit=None) for device in devices], sizes):
        cures.insert(0, "allow more in model.gpu_split, or remove it")
    if place([replace(device, reserve=0) for device in devices], sizes):
        cures.append("lower model.autosplit_reserve")
    if sizes.states and place(devices, replace(sizes, states=states_for(1))):
        cures.append("lower model.max_batch_size, which sets the number of recurrent states")
    if not options.gpu_split_auto and not options.gpu_split:
        cures.append("turn model.gpu_split_auto on if there is another GPU")
    if devices[1:] and devices[0].footprint.is_indivisible:
        cures.append("free one GPU for all of it, since this model cannot be split")
    cures = cures or ["use a lower bit rate or a smaller model"]
    if devices[0].footprint.can_offload and not options.offload:
        cures.append("set model.offload to auto, which is slower but keeps a part in RAM")
    cure = ", or ".join(cures)
    states = f" with {sizes.states} recurrent states," if sizes.states else ""
    return (
        f"The model needs {gib(whole.weights + whole.cache + working)}, and {free} is free: "
        f"{gib(whole.weights)} of weights, {gib(whole.cache)} for a cache of {sizes.cache_size} "
        f"tokens{states} and {gib(working)} to work in. To fit it, {cure}."
    )


def describe(plan: Plan, names: Mapping[int, str]) -> str:
    """The plan as a table."""
    rows = [["Device", "Layers", "Weights", "Cache", "Working", "Left free"]]
    bundles, blocks = sum(it.bundles for it in plan.shares), sum(it.blocks for it in plan.shares)
    for share in plan.shares:
        layers = [f"{share.layers[0]}-{share.layers[-1]}"] if share.layers else []
        if blocks:
            layers = [
                f"{share.bundles / bundles:.0%} of attention, {share.blocks / blocks:.0%} of MLPs"
            ]
        memory = share.weights, share.cache, share.working, share.device.free - share.needed
        name, held = names[share.device.index], " + ".join(layers + ["head"] * share.has_head)
        rows.append([name, held, *map(gib, memory)])
    if offload := plan.offload:
        spans = {"experts of": offload.experts, "matrices of": offload.layers}
        held = ", ".join(f"{name} {own[0]}-{own[-1]}" for name, own in spans.items() if own)
        rows.append(["CPU", held, gib(offload.nbytes), "", "", ""])
    return format_table(rows, left=len(rows[0]))
