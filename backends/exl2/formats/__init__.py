"""Checkpoint formats. Each turns the tensors stored for a matrix into a description of it.

A matrix has `rows` inputs and `columns` outputs: y = x @ matrix.dequantise() + matrix.bias.
"""

from backends.exl2.checkpoint import Checkpoint
from backends.exl2.formats import dense, exl2
from backends.exl2.formats.dense import DenseMatrix
from backends.exl2.formats.exl2 import Exl2Matrix
from backends.exl2.formats.grouped import GroupedMatrix
from common.errors import LoadError

__all__ = ["DenseMatrix", "Exl2Matrix", "GroupedMatrix", "Matrix", "has_matrix", "read_matrix"]

Matrix = Exl2Matrix | GroupedMatrix | DenseMatrix

# The first of a format's tensors identifies it: old folders do not name their format.
_FORMATS: list[tuple[tuple[str, ...], type[Exl2Matrix | DenseMatrix]]] = [
    (exl2.TENSORS, Exl2Matrix),
    (dense.TENSORS, DenseMatrix),
]


def has_matrix(checkpoint: Checkpoint, key: str) -> bool:
    return any(f"{key}.{names[0]}" in checkpoint for names, _ in _FORMATS)


def read_matrix(checkpoint: Checkpoint, key: str) -> Matrix:
    """Describes the matrix. Its weights stay in the mapped file until a kernel takes them."""
    for names, kind in _FORMATS:
        if f"{key}.{names[0]}" in checkpoint:
            stored = [*names, "bias"] if f"{key}.bias" in checkpoint else names
            try:
                return kind.from_tensors({name: checkpoint[f"{key}.{name}"] for name in stored})
            except ValueError as error:
                raise LoadError(f"Cannot read {key} in {checkpoint.folder}: {error}.") from None
    raise checkpoint.missing(key)
