"""What a model is loaded with, and what the loaded model reports about itself."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from common.protocol.image_layouts import ImageLayout
from common.templating.chat_settings import ChatSettings

KernelChoice = Literal["auto", "cuda", "exllamav2", "cpu", "torch"]
CacheMode = Literal["FP16", "Q8", "Q6", "Q4"]
Quantisation = Literal["int8", "fp8", "nf4", "fp4"]
DraftHeadKind = Literal["mtp", "eagle3", "assistant"]
Split = Literal["none", "layer", "tensor"]
MOST_DRAFT_TOKENS = 15  # with the token before them, they fill a page
DEFAULT_BATCH_SIZE = 32
_CPU_BOUND_BYTES = 64 << 20  # of weights: with fewer, Python takes most of the time


@dataclass(frozen=True, slots=True)
class DraftOptions:
    """How to load the draft model: a smaller one with the same tokenizer, or a draft head."""

    folder: Path
    cache_mode: CacheMode = "FP16"
    rope_scale: float = 1.0
    rope_alpha: float | None = None
    listed_as: str = field(default="", compare=False)  # its name in a folder of models

    @property
    def name(self) -> str:
        return self.listed_as or self.folder.name


@dataclass(frozen=True, slots=True)
class Speculation:
    """The settings of speculative decoding."""

    draft: DraftOptions | None = None
    ngram: bool = False  # use n-gram speculation for every request, not only on demand
    ngram_match_min: int = 2  # how many of the newest tokens an earlier place must share
    most_tokens: int = MOST_DRAFT_TOKENS  # draft tokens for a sequence in one step
    # Whether to load the model's own MTP head, without `draft` or `ngram`. None does so if
    # both then fit the devices, with a context that is of use.
    mtp: bool | None = None


@dataclass(frozen=True, slots=True)
class TierOptions:
    """How much of the cache may be kept off its devices."""

    host_bytes: int | None = None  # None suits it to the machine
    disk_folder: Path | None = None
    disk_bytes: int = 0


@dataclass(frozen=True, slots=True)
class LoadOptions:
    """How to load a model. Sizes are in tokens, and one left as None is chosen to suit the model
    and the free memory."""

    folder: Path
    max_seq_len: int | None = None
    cache_size: int | Literal["auto"] | None = None
    chunk_size: int = 2048
    max_batch_size: int | None = None
    kernel: KernelChoice = "auto"
    unsafe_launch: bool = False  # skips exllamav2's version check
    rolling_context: bool = True
    rope_scale: float = 1.0  # linear
    rope_alpha: float | None = None  # NTK; None suits it to max_seq_len
    gpu_split: tuple[float, ...] = ()  # the most GiB to use on each GPU; beats gpu_split_auto
    gpu_split_auto: bool = True  # False keeps the model on the first GPU
    autosplit_reserve: tuple[float, ...] = (96,)  # MiB that an automatic split leaves on each GPU
    cache_mode: CacheMode = "FP16"
    speculation: Speculation = Speculation()
    quantize: Quantisation | None = None  # applied to an unquantised model as it loads
    adapter_slots: int = 8  # how many adapters the worker can hold at once
    adapter_reserve: int = 0  # bytes that the memory plan keeps for them
    chat: ChatSettings = ChatSettings()  # noqa: RUF009 (it is immutable)
    pin_embedding: bool = True  # False keeps the embedding table on the GPU
    shares_memory: bool = False  # other models may be loaded beside it
    listed_as: str = field(default="", compare=False)  # its name in model_dir
    tiers: TierOptions = TierOptions()
    window_cache_size: int | None = None  # the cache_size of layers with a sliding window
    generate_window: int = 0  # this and the next are for the requests that leave them unset
    context_shift: bool = False
    vision: bool | None = None  # None loads a tower if neither context nor cache shrinks for it
    devices: tuple[str, ...] = ()  # logical ones, in place of the visible GPUs
    tensor_parallel: bool = False
    deterministic: bool = False
    fp16_sums: bool | None = None  # None leaves it to each card's model
    offload: bool = False  # what does not fit the GPUs may stay in host memory

    @property
    def name(self) -> str:
        return self.listed_as or self.folder.name


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a loaded model reports: its sizes and the settings in force, with nothing left unset."""

    architecture: str
    max_seq_len: int
    cache_size: int
    chunk_size: int
    max_batch_size: int
    vocab_size: int  # ids from 0 up to this are valid in prompts, biases and stops
    device: str
    kernel: str
    weight_bytes: int  # on the devices
    rope_scale: float = 1.0
    rope_alpha: float = 1.0
    rolling_context: bool = True
    cache_mode: CacheMode = "FP16"
    cache_bytes: int = 0
    idle_chunk_size: int = 0  # a larger chunk, if memory allows, for when no reply is running
    draft: "ModelInfo | None" = None
    expert_bytes: int = 0  # of weight_bytes: those of a mixture's experts
    expert_share: float = 1.0  # of the experts, how many one token goes to
    window_cache_size: int = 0  # of the sliding-window layers; 0 if theirs is cache_size too
    sliding_window: int = 0  # the widest of any layer, or 0
    states: int = 0  # how many the recurrent layers have; 0 if there are no such layers
    state_bytes: int = 0  # of them all, beside cache_bytes
    most_shifts: int = 0  # how often a context shift may move a key; 0 if this model allows none
    vision: ImageLayout | None = None  # if it reads images
    has_idle_tower: bool = False  # it does not, but would with `LoadOptions.vision`
    split: Split = "none"  # how it is divided among its devices
    draft_head: DraftHeadKind | None = None  # if `draft` is one
    deterministic: bool = False
    offloaded_bytes: int = 0  # of weights in host memory, beside weight_bytes

    @property
    def is_cpu_bound(self) -> bool:
        """Whether the `cpu` kernel takes most of a step's time."""
        on_cpu = self.offloaded_bytes + (self.kernel == "cpu") * self.weight_bytes
        return on_cpu > _CPU_BOUND_BYTES


@dataclass(frozen=True, slots=True)
class EngineStats:
    """A snapshot of the scheduler's queues and the KV cache's pages."""

    running: int
    waiting: int
    pages: int
    free_pages: int  # equals `pages` when no request holds one
    preemptions: int  # since the load
    host_bytes: int = 0  # of pages in host memory
    disk_bytes: int = 0  # and in the disk cache's folder, of any model
