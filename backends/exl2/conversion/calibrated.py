"""Quantises to EXL2 by the calibrated method: it measures, shares out the bits, and rounds."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import torch
from loguru import logger

from backends.exl2.conversion.calibration.allocation import Widths, share_bits
from backends.exl2.conversion.calibration.gptq import round_matrices
from backends.exl2.conversion.calibration.hessian import Factors, Hessian
from backends.exl2.conversion.calibration.job import ConversionJob, ConversionRequest, open_job
from backends.exl2.conversion.calibration.lone_layer import (
    RESIDUAL,
    LoneLayer,
    Stream,
    batches_of,
    lone_head,
    moved,
)
from backends.exl2.conversion.calibration.observer import Observer
from backends.exl2.conversion.calibration.sensitivity import measure
from backends.exl2.conversion.calibration.text import CORPUS, calibration_passages
from backends.exl2.conversion.device import choose_device
from backends.exl2.conversion.output import write_model
from backends.exl2.conversion.progress import stage
from backends.exl2.conversion.quantise import quantise_mtp
from backends.exl2.conversion.quantise_matrix import GROUP_ROWS, SCALE_BITS
from backends.exl2.conversion.source import Source
from backends.exl2.conversion.tensors import (
    InputGroup,
    Named,
    as_fp16,
    head_group,
    layer_groups,
    matrix_tensors,
    roles_of,
)
from backends.exl2.kernels.batch import Batch
from common.runtime.progress import OnProgress
from common.storage.model_files import read_text
from common.storage.model_folders import new_folder

# A sensitivity needs far less text than a Hessian does: one batch in so many, and at least these.
_MEASURED_ONE_IN, _FEWEST_MEASURED = 16, 2
_ROW_BITS = 32 + 48 / GROUP_ROWS  # a row's place, and its share of its group's width and ceiling


def work_folder(destination: Path) -> Path:
    """Returns the hidden folder, beside `destination`, that holds the conversion's state."""
    return destination.absolute().with_name(f".{destination.name}.convert")


def calibrate(
    source: Source, destination: Path, bits: float, head_bits: int, text: Path | None = None
) -> None:
    """Runs or resumes the conversion, on the `text` in that file or else the built-in one.
    `destination` appears whole or not at all."""
    passages = calibration_passages(source, text)
    request, tokens = _request(source, bits, head_bits, text or CORPUS), sum(map(len, passages))
    with open_job(work_folder(destination), request) as job:
        logger.info("Calibrating on {:,} tokens of {}.", tokens, text or "the built-in text")
        device = choose_device(bytes_needed(source))
        batches = list(batches_of(passages, device))
        if not job.widths:
            measured = batches[: max(len(batches) // _MEASURED_ONE_IN, _FEWEST_MEASURED)]
            with stage("Measuring") as show:
                sensitivities = measure(source, measured, device, show)
            job.begin(share_bits(sensitivities, bits - _overhead(source)))
        with stage("Quantising") as show, torch.no_grad():
            _quantise(source, batches, job, head_bits, device, show)
        calibration = {
            "rows": len(passages),
            "length": max(map(len, passages)),
            "dataset": text.name if text else "(default)",
        }
        settings = {"bits": bits, "head_bits": head_bits, "calibration": calibration}
        tensors = chain(job.tensors(source.shape.layers + 1), quantise_mtp(source, bits, device))
        with new_folder(destination) as folder:
            write_model(source, tensors, folder, settings)


def bytes_needed(source: Source) -> int:
    """About the most that the device holds: a layer with its Hessians, or else the head."""

    def needed(groups: Sequence[InputGroup], bytes_a_weight: int) -> int:
        weights = sum(m.rows * m.columns for group in groups for m in group.matrices.values())
        hessians = [4 * group.rows**2 for group in groups]
        return bytes_a_weight * weights + 2 * sum(hessians) + 2 * max(hessians)

    layers = (needed(layer_groups(source, index), 6) for index in range(source.shape.layers))
    return max(*layers, needed([head_group(source)], 9))


def _request(source: Source, bits: float, head_bits: int, text: Path) -> ConversionRequest:
    files = {path.name: path.stat() for path in source.checkpoint.paths}
    return ConversionRequest(
        source=str(source.folder.resolve()),
        config=source.config,
        files={name: (file.st_size, int(file.st_mtime)) for name, file in files.items()},
        bits=bits,
        head_bits=head_bits,
        text=hashlib.sha256(read_text(text).encode()).hexdigest(),
    )


def _overhead(source: Source) -> float:
    """The bits for each of the layers' weights that go to all but its own value."""
    groups = (group for i in range(source.shape.layers) for group in layer_groups(source, i))
    matrices = [matrix for group in groups for matrix in group.matrices.values()]
    rows, weights = sum(m.rows for m in matrices), sum(m.rows * m.columns for m in matrices)
    return SCALE_BITS + _ROW_BITS * rows / weights


def _quantise(
    source: Source,
    batches: Sequence[Batch],
    job: ConversionJob,
    head_bits: int,
    device: torch.device,
    show: OnProgress,
) -> None:
    """Reads the text through the original, a layer at a time, and saves each layer rounded.

    No layer depends on how another was rounded, so a resumed job only reads through those it has.
    """
    layers = source.shape.layers
    streams: list[Stream] = [{} for _ in batches]
    for index in range(layers):
        groups = [] if job.has(index) else layer_groups(source, index)
        observer = Observer(device, groups)
        _advance(observer.build_layer(source.spec, index), batches, streams)
        if groups:
            job.save(index, _rounded(groups, observer.factorise(), job.widths))
        show(index + 1, layers + 1)

    hessian = _head_hessian(source, batches, streams, device)
    widths = {"lm_head": [head_bits] * (source.shape.hidden // GROUP_ROWS)}
    job.save(layers, _rounded([head_group(source)], {"lm_head": hessian.factorise()}, widths))
    show(layers + 1, layers + 1)


def _advance(layer: LoneLayer, batches: Sequence[Batch], streams: list[Stream]) -> None:
    """Replaces each stream, on the host, with what the layer makes of it."""
    for index, batch in enumerate(batches):
        streams[index] = moved(layer.forward(moved(streams[index], layer.device), batch), "cpu")


def _head_hessian(
    source: Source, batches: Sequence[Batch], streams: list[Stream], device: torch.device
) -> Hessian:
    head, hessian = lone_head(source.spec, device), Hessian(source.shape.hidden, device)
    for stream, batch in zip(streams, batches, strict=True):
        hessian.add(head.forward(stream[RESIDUAL].to(device), batch))
    return hessian


def _rounded(groups: list[InputGroup], factors: Mapping[str, Factors], widths: Widths) -> Named:
    for role, matrices in roles_of(groups).items():
        distinct = list({id(factors[name]): factors[name] for name in matrices}.values())
        device = distinct[0].order.device
        weights = torch.stack(
            [as_fp16(m.dequantise().to(device), f"{name}.weight") for name, m in matrices.items()]
        )
        rounded = round_matrices(weights, distinct, widths[role])
        for (name, matrix), parts in zip(matrices.items(), rounded, strict=True):
            yield from matrix_tensors(name, matrix, parts)
