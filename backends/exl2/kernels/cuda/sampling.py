"""The sampler's kernels. Most give a row of logits to one block."""

import torch
from torch import Tensor

from backends.engine.sampling.kernels import SamplingKernels
from backends.exl2.kernels.cuda.launcher import WARP, Argument, Launcher
from backends.exl2.kernels.devices import on_device

_HEAT_TOKENS, _HEAT_FLOATS = 512, 5  # of a Heat in heat.cuh
_HEAT_WARPS = 4  # in run_heats.cu


def sampling_kernels(launcher: Launcher) -> SamplingKernels:
    """Returns the sampler's operations as CUDA kernels on the launcher's device."""

    def launch(name: str, logits: Tensor, *arguments: Argument) -> None:
        rows, count = logits.shape
        warps = min(max(-(-count // (8 * WARP)), 2), 32)
        with on_device(launcher.device):
            launcher.kernel(name)((rows, 1, 1), warps * WARP, logits, *arguments)

    def draw(logits: Tensor, table: Tensor) -> Tensor:
        (rows, size), ids = logits.shape, logits.new_empty(len(logits), dtype=torch.int32)
        heats = -(-size // _HEAT_TOKENS)
        race = logits.stride(0), size, table, logits.new_empty(rows, heats, _HEAT_FLOATS), heats
        with on_device(launcher.device):
            grid = rows, -(-heats // _HEAT_WARPS), 1
            launcher.kernel("run_heats")(grid, _HEAT_WARPS * WARP, logits, *race)
        launch("draw", logits, *race, ids)
        return ids

    def score(logits: Tensor, chosen: Tensor, count: int) -> Tensor:
        table = logits.new_empty(len(logits), 1 + 2 * count)
        launch("score", logits, logits.stride(0), logits.shape[1], chosen, count, table)
        return table

    def shape(ordered: Tensor, ids: Tensor, table: Tensor, exempt: Tensor) -> Tensor:
        logprobs = ordered.new_full(ordered.shape, -torch.inf)
        launch(
            "shape", ordered.contiguous(), ids.contiguous(), ids.shape[1], table, exempt, logprobs
        )
        return logprobs

    class CudaSampling(SamplingKernels):
        def mask(self, logits: Tensor, table: Tensor) -> None:
            size, (rows, words) = logits.shape[1], table.shape
            with on_device(launcher.device):
                grid = -(-size // 1024), rows, 1
                launcher.kernel("mask")(grid, 1024, logits, logits.stride(0), size, table, words)

    return CudaSampling(draw, score, shape)
