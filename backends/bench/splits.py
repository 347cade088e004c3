"""Runs the benchmark with and without tensor parallelism, and sets the results side by side."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from backends.bench.report import Report, run_benchmark
from common.errors import ConfigError
from common.protocol.loading import LoadOptions
from common.runtime.tables import format_table


class SplitComparison(BaseModel):
    """The results of both benchmarks."""

    layer: Report  # on one GPU, if that holds the model
    tensor: Report

    def table(self) -> str:
        """Formats the tokens a second for a terminal."""
        layer, tensor = self.layer.speeds(), self.tensor.speeds()
        usual = "By layer" if self.layer.info.split == "layer" else "One device"
        rows = [["Tokens/s", usual, "By tensor", "Ratio"]]
        # The two may have room for different contexts, and so for different work.
        for label in layer | tensor:
            speeds = [f"{own[label]:,.1f}" if label in own else "" for own in (layer, tensor)]
            ratio = f"{tensor[label] / layer[label]:.2f}" if all(speeds) else ""
            rows.append([label, *speeds, ratio])
        return f"{self.tensor.name} on {self.tensor.info.device}\n\n{format_table(rows, left=1)}"


def compare_splits(options: LoadOptions, streams: Sequence[int]) -> SplitComparison:
    """Raises ConfigError if the model gets no tensor split."""
    options = replace(options, gpu_split_auto=True)
    tensor = run_benchmark(replace(options, tensor_parallel=True), streams)
    if tensor.info.split != "tensor":
        raise ConfigError(
            f"{tensor.name} gets no tensor split on {tensor.info.device}, so there is nothing to "
            "compare. That takes two GPUs; with those, the log above says what is in the way."
        )
    layer = run_benchmark(replace(options, tensor_parallel=False), streams)
    return SplitComparison(layer=layer, tensor=tensor)
