"""Parts of a matrix against the same part of its decoded weights, bit for bit."""

import random

import pytest
import torch

from backends.exl2.formats import DenseMatrix
from backends.exl2.formats.cutting import grain, stored_inputs, take_columns, take_rows
from backends.exl2.formats.grouped import Levels
from backends.exl2.formats.on_load import quantised
from backends.exl2.kernels.cuda.packers import can_pack
from tests.backends.exl2.factories import RandomGrouped, exl2_matrix
from tests.backends.exl2.formats.exl3_models import exl3_matrix
from tests.backends.exl2.formats.made import CASES, read_case

EVERY_WIDTH = [(8, 32), (6, 128), (5, 64), (5, 64), (4, 128), (3, 32), (2, 128), (2, 96)]
MATRICES = {
    "exl2": lambda: exl2_matrix(EVERY_WIDTH, 256, bias=True),
    "exl3": lambda: exl3_matrix(384, 384, 2.5, bias=True),
    "exl3 with padding": lambda: exl3_matrix(320, 328, 3, "mcg"),
    **{
        f"{bits} bits in act-order": lambda bits=bits: RandomGrouped(
            bits, 448, 256, 128, act_order=True, bias=True
        )
        for bits in (2, 3, 4, 8)
    },
    "fp8": lambda: RandomGrouped(Levels.FP8, 256, 256, 256),
    "rounded": lambda: quantised(DenseMatrix(torch.randn(256, 256)), "nf4"),
    "dense": lambda: DenseMatrix(torch.randn(64, 40), torch.randn(64)),
}


def dealt(indices, size):
    """Two hands of its blocks, each rising."""
    blocks = [*indices.split(size)]
    random.shuffle(blocks)
    first = random.randrange(1, len(blocks))
    return [torch.cat(hand).sort().values for hand in (blocks[:first], blocks[first:])]


def check_parts(matrix):
    weights, cpu, size = matrix.dequantise(), torch.device("cpu"), grain(matrix)
    scattered = torch.arange if matrix.layout == "exl3" else torch.randperm
    for columns in dealt(scattered(matrix.columns), size) if matrix.columns > size else []:
        part = take_columns(matrix, columns).to(cpu)
        assert torch.equal(part.dequantise(), weights[:, columns])
        assert matrix.bias is None or torch.equal(part.bias, matrix.bias[columns])
    for first, inputs in enumerate(dealt(stored_inputs(matrix), size)):
        part = take_rows(matrix, inputs, keeps_bias=bool(first))
        assert torch.equal(part.to(cpu).dequantise(), weights[inputs])
        assert part.bias is (matrix.bias if first else None)
        assert can_pack(part) == can_pack(matrix) or len(inputs) < 128


@pytest.mark.parametrize("name", MATRICES)
def test_parts_decode_to_the_same_weights(name):
    for seed in range(3):
        random.seed(seed), torch.manual_seed(seed)
        check_parts(MATRICES[name]())


@pytest.mark.parametrize("case", CASES)
def test_so_do_those_of_every_library(case, tmp_path):
    random.seed(0), torch.manual_seed(0)
    check_parts(read_case(case, tmp_path)[0])
