"""Runs the benchmark, and writes its results as JSON or as a table."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from loguru import logger
from pydantic import BaseModel

from backends.bench.bandwidth import measure_bandwidths
from backends.bench.timing import time_decoding, time_prefill
from backends.bench.work import Work
from backends.client.engine_client import EngineClient
from common.protocol.loading import LoadOptions, ModelInfo, Speculation
from common.runtime.progress import progress_bar


class Decoding(BaseModel):
    """The decode throughput at one number of streams, and the limit that memory bandwidth sets."""

    streams: int
    tokens_per_s: float
    limit_tokens_per_s: float

    @property
    def label(self) -> str:
        return f"{self.streams} stream{'s' * (self.streams > 1)}"


class Report(BaseModel):
    """The results of a benchmark."""

    name: str
    info: ModelInfo
    bandwidth_bytes_per_s: float
    prompt_tokens: int
    new_tokens: int
    decoding: list[Decoding]
    prefill_tokens: int
    prefill_tokens_per_s: float

    @property
    def prefill_label(self) -> str:
        return f"Prefill, {self.prefill_tokens:,} tokens"

    def speeds(self) -> dict[str, float]:
        """Tokens a second, by the label of their row."""
        decoding = {run.label: run.tokens_per_s for run in self.decoding}
        return decoding | {self.prefill_label: self.prefill_tokens_per_s}

    def table(self) -> str:
        """Formats the results for a terminal."""
        info, row = self.info, "{:<24}{:>10}{:>14}{:>8}".format
        in_ram = f" and {size / 1e6:,.0f} in RAM" if (size := info.offloaded_bytes) else ""
        lines = [
            f"{self.name} on {info.device}, with the {info.kernel} kernel",
            f"{info.weight_bytes / 1e6:,.0f} MB of weights{in_ram}, {info.cache_mode} cache, "
            f"memory at {self.bandwidth_bytes_per_s / 1e9:,.0f} GB/s",
            f"Each stream samples {self.new_tokens} tokens after {self.prompt_tokens} of prompt",
            "",
            row("", "Tokens/s", "Memory limit", "Share"),
        ]
        for run in self.decoding:
            speed, limit = run.tokens_per_s, run.limit_tokens_per_s
            lines.append(row(run.label, f"{speed:,.1f}", f"{limit:,.1f}", f"{speed / limit:.0%}"))
        prefill = row(self.prefill_label, f"{self.prefill_tokens_per_s:,.1f}", "", "")
        return "\n".join([*lines, prefill.rstrip()])


def run_benchmark(options: LoadOptions, streams: Iterable[int]) -> Report:
    """Loads the model, and times its decoding and prefill. Speculation is off, since it can pass
    the memory's limit and its gain depends on the text."""
    logger.info("Measuring the memory's bandwidth")
    bandwidths = measure_bandwidths(options)
    plain = replace(options, speculation=Speculation(mtp=False))
    return asyncio.run(_run(plain, streams, bandwidths))


async def _run(options: LoadOptions, streams: Iterable[int], speeds: dict[str, float]) -> Report:
    logger.info("Loading {}", options.name)
    with progress_bar("Loading") as show:
        model = await EngineClient.load(options, show)
    try:
        info = model.info
        each = [speeds[name] for name in info.device.split(" + ")]
        # The GPUs of a layer split take turns, so together they cannot beat the fastest.
        bandwidth = sum(each) if info.split == "tensor" else max(each)
        work, decoding = Work.suited_to(info), []
        for count in work.stream_counts(streams, info):
            logger.info("Timing {} at a time", count)
            speed = await time_decoding(model, count, work.prompt_tokens, work.new_tokens)
            limit = work.memory_limit(count, info, bandwidth)
            decoding.append(Decoding(streams=count, tokens_per_s=speed, limit_tokens_per_s=limit))
        logger.info("Timing the prefill")
        return Report(
            name=model.name,
            info=info,
            bandwidth_bytes_per_s=bandwidth,
            decoding=decoding,
            prefill_tokens_per_s=await time_prefill(model, work.prefill_tokens),
            **work._asdict(),
        )
    finally:
        await model.unload()
