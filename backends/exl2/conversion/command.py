"""`tortie convert`: chooses a method, says why, and runs it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import torch
from loguru import logger
from rich.filesize import decimal

from backends.exl2.conversion import calibrated
from backends.exl2.conversion.device import gpu_with_room
from backends.exl2.conversion.progress import stage
from backends.exl2.conversion.quantise import QuantiseTask, quantise_model
from backends.exl2.conversion.source import ConversionError, Source, check_request, read_source
from common.errors import ConfigError, LoadError
from common.tokenization.tokenizer import Tokenizer

Method = Literal["auto", "calibrated", "quick"]

_LOSSY_BELOW_BITS = 4


def convert(
    folder: Path,
    destination: Path,
    bits: float,
    head_bits: int | None = None,
    method: Method = "auto",
    text: Path | None = None,
) -> None:
    """Converts the model in `folder` to EXL2 at `destination`, calibrated on the file `text` if
    there is one. Raises ConversionError."""
    if text and method == "quick":
        raise ConversionError("The quick method reads no text. Leave out --method or --text.")
    if head_bits is None:
        head_bits = 8 if bits > 6 else 6
    check_request(destination, bits, head_bits)
    source, started = read_source(folder), time.monotonic()
    logger.info("Converting {} to {:g} bits a weight, with a head of {}.", folder, bits, head_bits)
    try:
        if text or _is_to_calibrate(source, destination, method):
            calibrated.calibrate(source, destination, bits, head_bits, text)
        else:
            _quickly(folder, destination, bits, head_bits)
    except OSError as error:
        raise ConversionError(f"Cannot make {destination}: {error}.") from None
    except (LoadError, ConfigError) as error:  # of the tokenizer or the text
        raise ConversionError(str(error)) from None
    except torch.OutOfMemoryError:
        raise ConversionError(
            "The GPU ran out of memory. Free it, or set CUDA_VISIBLE_DEVICES to nothing to use the "
            "CPU, and repeat the command."
        ) from None
    size = decimal(sum(file.stat().st_size for file in destination.iterdir()))
    logger.info("Wrote {} ({}) in {:.0f} s.", destination, size, time.monotonic() - started)


def _is_to_calibrate(source: Source, destination: Path, method: Method) -> bool:
    if method != "auto":
        return method == "calibrated"
    if calibrated.work_folder(destination).exists():  # a job does not turn quick by itself
        return True
    if reason := obstacle(source):
        logger.info("Using the quick method. The calibrated one cannot run: {}", reason)
        return False
    if not gpu_with_room(calibrated.bytes_needed(source)):
        logger.info(
            "Using the quick method, since no GPU has room for a layer. --method calibrated also "
            "runs on the CPU: it loses less than half as much, and takes some 15 times as long."
        )
        return False
    logger.info(
        "Using the calibrated method, since a GPU can run it. It resumes if it is stopped. "
        "--method quick is faster, and loses more."
    )
    return True


def obstacle(source: Source) -> str | None:
    """Why the calibrated method cannot run, if it cannot."""
    try:
        Tokenizer(source.folder)
    except LoadError as error:
        return str(error)
    return None


def _quickly(folder: Path, destination: Path, bits: float, head_bits: int) -> None:
    if bits < _LOSSY_BELOW_BITS:
        logger.warning("Below {} bits the quick method loses much.", _LOSSY_BELOW_BITS)
    # The operations are small, so a core does better with blocks of its own than with a share of
    # each operation.
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    with stage("Quantising") as show, ExitStack() as afterwards:
        afterwards.callback(torch.set_num_threads, cores)

        def track(tasks: Sequence[QuantiseTask]) -> Iterator[QuantiseTask]:
            for done, task in enumerate(tasks, 1):
                yield task
                show(done, len(tasks))

        quantise_model(folder, destination, bits, head_bits, track, workers=cores)
