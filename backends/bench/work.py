"""The benchmark's workload, and the throughput that memory bandwidth allows for it."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from loguru import logger

from backends.engine.scheduling.pages import PAGE_SIZE, pages_for
from common.errors import ConfigError
from common.protocol.loading import ModelInfo

_LEAST_CONTEXT = 64  # a shorter reply is too brief to time


class Work(NamedTuple):
    """The lengths to time, in tokens."""

    prompt_tokens: int  # of each stream
    new_tokens: int
    prefill_tokens: int

    @classmethod
    def suited_to(cls, info: ModelInfo) -> Self:
        """Returns the workload of benchmarks/load.py, cut to the context. A CPU gets an eighth."""
        if info.max_seq_len < _LEAST_CONTEXT:
            raise ConfigError(f"The benchmark needs a max_seq_len of {_LEAST_CONTEXT} or more.")
        half, prefill = (32, 512) if info.device.startswith("CPU") else (256, 4096)
        half = min(half, info.max_seq_len // 2)
        return cls(half, half, min(prefill, info.max_seq_len - 1))

    def stream_counts(self, wanted: Iterable[int], info: ModelInfo) -> list[int]:
        """Returns the wanted numbers of streams, each capped at as many as can run at once."""
        room = pages_for(self.prompt_tokens + self.new_tokens) * PAGE_SIZE
        cache_size = info.window_cache_size or info.cache_size
        most = min(info.max_batch_size, cache_size // room)
        if (largest := max(wanted := set(wanted))) > most:
            logger.warning(
                "There is room for {} streams. For {}, set --max-batch-size {} --cache-size {}{}.",
                most,
                largest,
                max(largest, info.max_batch_size),
                max(largest * room, info.cache_size),
                f" --window-cache-size {largest * room}" if info.window_cache_size else "",
            )
        return sorted({min(count, most) for count in wanted})

    def memory_limit(self, streams: int, info: ModelInfo, bandwidth: float) -> float:
        """Tokens a second, if a step only read the weights and each stream's cache, once.

        Of a mixture's experts it counts those that the streams would reach by choosing evenly.
        """
        unread = info.expert_bytes * (1 - info.expert_share) ** streams
        mean_context = self.prompt_tokens + self.new_tokens / 2
        cache_bytes = streams * mean_context * info.cache_bytes / info.cache_size
        if info.states:  # each stream reads one, and writes another
            cache_bytes += 2 * streams * info.state_bytes / info.states
        return streams * bandwidth / (info.weight_bytes - unread + cache_bytes)
