"""Quantises to EXL2 by the quick method: no calibration text, any device, one shard in memory."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from backends.exl2.conversion.device import choose_device
from backends.exl2.conversion.output import write_model
from backends.exl2.conversion.quantise_matrix import SCALE_BITS, quantise_matrix
from backends.exl2.conversion.source import ConversionError, Source, check_request, read_source
from backends.exl2.conversion.tensors import (
    InputGroup,
    Named,
    as_fp16,
    head_group,
    layer_groups,
    matrix_tensors,
    mtp_groups,
)
from backends.exl2.formats import Matrix
from common.storage.model_folders import new_folder

__all__ = ["ConversionError", "QuantiseTask", "quantise_model", "quantise_mtp"]

_BYTES_A_WEIGHT = 8  # a device holds a matrix as stored, as FP16 and transposed
_LEAST_MTP_BITS = 4  # one layer costs little, and a rough one would guess badly


class QuantiseTask(NamedTuple):
    """Matrices that read one input. They share a row order, so a kernel permutes it once."""

    matrices: tuple[str, ...]
    norm: str | None
    bits: float  # for each value, without the scales


class _InOrder(QuantiseTask):
    """A task whose rows are not permuted."""


def quantise_model(
    source: Path,
    destination: Path,
    bits: float,
    head_bits: int = 6,
    track: Callable[[Sequence[QuantiseTask]], Iterable[QuantiseTask]] = iter,
    workers: int = 1,
) -> None:
    """Writes the model in `source` as EXL2. `destination` appears whole or not at all.

    `bits` is the layers' size for each weight, scales included. `head_bits` is the width of the
    output layer. `track` wraps the list of work, as progress bars do. Without a GPU, `workers`
    threads share that work.
    """
    check_request(destination, bits, head_bits)
    model = read_source(source)
    layers = (group for index in range(model.shape.layers) for group in layer_groups(model, index))
    widths = [(group, bits - SCALE_BITS) for group in layers]
    tasks, matrices = _plan([*widths, *_mtp_widths(model, bits), (head_group(model), head_bits)])
    largest = max(matrix.rows * matrix.columns for matrix in matrices.values())
    device = choose_device(_BYTES_A_WEIGHT * largest)
    with (
        new_folder(destination) as folder,
        ThreadPoolExecutor(workers if device.type == "cpu" else 1) as pool,
    ):
        quantised = (_quantise(model, task, matrices, device, pool) for task in track(tasks))
        settings = {"bits": bits, "head_bits": head_bits}
        write_model(model, chain.from_iterable(quantised), folder, settings)


def quantise_mtp(model: Source, bits: float, device: torch.device) -> Named:
    """Yields the EXL2 tensors of any MTP head, for a model whose layers have `bits`."""
    tasks, matrices = _plan(_mtp_widths(model, bits))
    with ThreadPoolExecutor(1) as pool:
        for task in tasks:
            yield from _quantise(model, task, matrices, device, pool)


def _mtp_widths(model: Source, bits: float) -> list[tuple[InputGroup, float]]:
    return [(group, max(bits, _LEAST_MTP_BITS) - SCALE_BITS) for group in mtp_groups(model)]


def _plan(groups: list[tuple[InputGroup, float]]) -> tuple[list[QuantiseTask], dict[str, Matrix]]:
    tasks = [
        (QuantiseTask if group.reordered else _InOrder)(tuple(group.matrices), group.norm, width)
        for group, width in groups
    ]
    return tasks, {name: matrix for group, _ in groups for name, matrix in group.matrices.items()}


def _quantise(
    model: Source,
    task: QuantiseTask,
    matrices: dict[str, Matrix],
    device: torch.device,
    pool: Executor,
) -> Named:
    """Yields the EXL2 tensors of a task's matrices. It reads each matrix twice, so as to hold only
    one: all of a layer's experts may be one task."""

    def read(name: str) -> Tensor:
        return as_fp16(matrices[name].dequantise().T.to(device), f"{name}.weight")

    rows = matrices[task.matrices[0]].rows
    # A norm's gains are the best guess, without data, at how large each input is.
    importance = torch.ones(rows, device=device)
    if task.norm:
        family = model.shape.family
        offset = family.norm_offset * (task.norm != "model.norm" or family.offset_in_last_norm)
        gains = model.checkpoint[f"{task.norm}.weight"].float() + offset
        importance = gains.square().to(device)
    order = torch.arange(rows, device=device)
    if not isinstance(task, _InOrder):
        slices = (part for name in task.matrices for part in read(name).split(256))
        energy = sum(part.float().square().sum(0) for part in slices)
        order = (importance * energy).argsort(descending=True, stable=True)

    for name in task.matrices:
        parts = quantise_matrix(read(name).T.contiguous(), task.bits, importance, order, pool)
        yield from matrix_tensors(name, matrices[name], parts)
