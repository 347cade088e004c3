"""Lists the devices that torch sees, with their names, abilities and free memory."""

import re
import timeit
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import psutil
import torch

from common.errors import LoadError, NoRoomError

HOST = torch.device("cpu")
OLDEST_ARCH = 75  # of the cards that our own kernels run on: Turing
_LEFT_TO_THE_SYSTEM = 1 << 30  # bytes, of memory that a GPU shares with its host
_HOST_BANDWIDTH = 50e9
_ROOM_FOR_KERNELS = 256 << 20  # bytes. Some are loaded before a plan can say what is missing
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PROBE_BYTES = 512 << 20  # more than any CPU's caches hold
_NO_TENSOR_CORES = re.compile(r"GTX 16\d\d|MX[45]50")  # though they are Turing cards


def visible_devices(listed: Sequence[str] = ()) -> list[torch.device]:
    """Those `listed`, or else the GPUs that torch can use, or else the CPU. Raises LoadError."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(count)]
    if missing := next((name for name in listed if name not in ("cpu", *gpus)), None):
        seen = ", ".join(gpus) or "no GPU"
        raise LoadError(f"developer.devices lists {missing}, but torch sees {seen}.")
    return [torch.device(name) for name in listed or gpus or ["cpu"]]


def imagined_card(index: int) -> torch.device:
    """Stands for a GPU that our own kernels run on, in the plan for another machine."""
    return torch.device("meta", index)


def open_card(device: torch.device) -> None:
    """Makes a GPU's CUDA context. Raises NoRoomError if there is no room for it and for kernels."""
    if device.type != "cuda":
        return
    try:
        is_full = free_memory(device) < _ROOM_FOR_KERNELS
    except torch.AcceleratorError as error:
        if not (is_full := getattr(error, "error_code", None) == _OUT_OF_MEMORY):
            raise
    if is_full:
        raise NoRoomError(f"Other processes hold nearly all of the memory of {device}.")


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU torch's current device for a block."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def synchronise(devices: Iterable[torch.device]) -> None:
    """Waits for all that the devices have been given."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def wait_for_stream(device: torch.device) -> None:
    """Waits for what torch's current stream has been given, and not for other threads' copies."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def flush(device: torch.device) -> None:
    """Sends a GPU the launches that its driver holds back for a batch, as that of Windows does."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).query()


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def arch_of(device: torch.device) -> int | None:
    """An NVIDIA card's compute capability, such as 86. None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    return int(10 * properties.major + properties.minor)


def bandwidth_of(device: torch.device) -> float:
    """The bytes a second that a GPU's memory is built for. Other devices count as a desktop."""
    if device.type != "cuda":
        return _HOST_BANDWIDTH
    card = torch.cuda.get_device_properties(device)
    # The clock is in kHz, and each of its cycles has two transfers. An APU may report none.
    return float(2e3 * card.memory_clock_rate * card.memory_bus_width / 8) or _HOST_BANDWIDTH


@cache
def measured_host_bandwidth() -> float:
    """The bytes a second that torch's threads read from host memory. It takes a moment."""
    values = torch.ones(min(_PROBE_BYTES, free_memory(HOST) // 4) // 4)
    return values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=3))


def is_old(device: torch.device) -> bool:
    """Whether it is an NVIDIA card too old for our own kernels."""
    arch = arch_of(device)
    return arch is not None and arch < OLDEST_ARCH


def torch_has_dropped(device: torch.device) -> bool:
    """Whether the card is older than all that this build of torch has code for."""
    built = [int(arch) for arch in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    arch = arch_of(device)
    return arch is not None and arch < min(built, default=0)


def handicap(device: torch.device) -> str | None:
    """Why a card is far slower than others of its age, if it is."""
    arch = arch_of(device)
    if arch == 61:
        return "computes in FP16 at 1/64 of its FP32 rate, so every kernel is very slow on it"
    if arch == 75 and _NO_TENSOR_CORES.search(name_of(device)):
        return "has no tensor cores, so prompts and batches are slow on it"
    return None


def uses_host_memory(device: torch.device) -> bool:
    """Whether it is the CPU, or an NVIDIA GPU with no memory of its own (DGX Spark, Jetson)."""
    if arch_of(device) is None:
        return device.type == "cpu"
    return bool(torch.cuda.get_device_properties(device).is_integrated)


def free_memory(device: torch.device) -> int:
    if not uses_host_memory(device):
        return torch.cuda.mem_get_info(device)[0]
    # CUDA's own figure would count the page cache as used, which a download or a load fills.
    available = int(psutil.virtual_memory().available)
    return available if device.type == "cpu" else max(available - _LEFT_TO_THE_SYSTEM, 0)


def free_share(devices: Sequence[torch.device], index: int) -> int:
    """The free memory of one logical device. Those that are the same device share it equally."""
    return free_memory(devices[index]) // devices.count(devices[index])
