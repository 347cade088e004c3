"""Measures how much an error in each group of each matrix's rows moves the model's predictions.

To second order, rounding adds to the KL divergence the sum, over all weights, of the squared error
times its row's pivot times its column's Fisher information. The last is the mean squared gradient
at the matrix's output, so one pass forwards and one backwards measure every matrix at once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import allow_mutation_on_saved_tensors

from backends.exl2.conversion.calibration.hessian import Factors
from backends.exl2.conversion.calibration.lone_layer import (
    RESIDUAL,
    LoneLayer,
    Stream,
    lone_head,
    moved,
)
from backends.exl2.conversion.calibration.observer import Observer
from backends.exl2.conversion.quantise_matrix import GROUP_ROWS
from backends.exl2.conversion.source import ConversionError, Source
from backends.exl2.conversion.tensors import layer_groups, roles_of
from backends.exl2.formats import Matrix
from backends.exl2.kernels.batch import Batch
from backends.exl2.model.decoder import Stage
from common.runtime.progress import OnProgress

_LOGIT_ROWS = 256  # at once


class Sensitivity(NamedTuple):
    """What the matrices of one role lose by rounding."""

    # For each group of rows, in stored order: the divergence if each error were as large as its
    # weight. Only the ratios between these have a meaning.
    losses: Tensor
    group_weights: int  # how many weights such a group has, in all those matrices


def measure(
    source: Source, batches: Sequence[Batch], device: torch.device, show: OnProgress
) -> dict[str, Sensitivity]:
    """The sensitivity of each role in each layer. It holds one layer, and every layer's input."""
    layers, model = source.shape.layers, source.spec
    streams: list[list[Stream]] = [[{} for _ in batches]]
    for index in range(layers):
        streams.append(_forward(Observer(device).build_layer(model, index), batches, streams[-1]))
        show(index + 1, 4 * layers)  # the way back takes three times as long

    residuals = [stream[RESIDUAL] for stream in streams.pop()]
    gradients = _head_gradients(lone_head(model, device), batches, residuals)
    if not all(gradient[RESIDUAL].isfinite().all() for gradient in gradients):
        raise ConversionError(f"{source.folder} gives logits that are not finite: it is damaged.")
    found: dict[str, Sensitivity] = {}
    for index in reversed(range(layers)):
        observer = Observer(device, groups := layer_groups(source, index))
        gradients = _backward(observer.build_layer(model, index), batches, streams.pop(), gradients)
        factors = observer.factorise()
        for role, matrices in roles_of(groups).items():
            losses = [_losses(m, factors[n], observer.gradients[n]) for n, m in matrices.items()]
            weights = GROUP_ROWS * sum(matrix.columns for matrix in matrices.values())
            found[role] = Sensitivity(torch.stack(losses).sum(0).cpu(), weights)
        del factors  # before the next layer's are made
        show(4 * layers - 3 * index, 4 * layers)
    return found


def _forward(layer: LoneLayer, batches: Sequence[Batch], streams: list[Stream]) -> list[Stream]:
    """The layer's outputs, on the host. BF16 halves their size, and is exact enough to measure."""
    with torch.no_grad():
        return [
            moved(layer.forward(moved(stream, layer.device), batch), "cpu", torch.bfloat16)
            for stream, batch in zip(streams, batches, strict=True)
        ]


def _backward(
    layer: LoneLayer, batches: Sequence[Batch], streams: list[Stream], gradients: list[Stream]
) -> list[Stream]:
    """Runs the layer again, and turns the gradients of its outputs into those of its inputs."""
    earlier = []
    for batch, stream, gradient in zip(batches, streams, gradients, strict=True):
        incoming = {key: x.requires_grad_() for key, x in moved(stream, layer.device).items()}
        with _autograd():
            outgoing = layer.forward(incoming, batch)
            torch.autograd.backward([outgoing[key] for key in gradient], [*gradient.values()])
        earlier.append({key: x.grad for key, x in incoming.items() if x.grad is not None})
    return earlier


def _head_gradients(
    stage: Stage, batches: Sequence[Batch], residuals: list[Tensor]
) -> list[Stream]:
    """Random gradients of the last residual stream, whose covariance is its Fisher information.

    A label drawn from the prediction would give that too, but with far more noise where the model
    is sure of itself. This gives each token of the vocabulary a random sign, and the root of its
    probability.
    """
    assert stage.head is not None
    generator = torch.Generator(stage.ops.device).manual_seed(0)
    gradients: list[Tensor] = []
    for batch, residual in zip(batches, residuals, strict=True):
        for rows in residual.split(_LOGIT_ROWS):
            incoming = rows.to(stage.ops.device, torch.float32).requires_grad_()
            with _autograd():
                logprobs = stage.head.logits(stage.forward(incoming, batch)).log_softmax(1)
                signs = torch.empty_like(logprobs).bernoulli_(generator=generator) * 2 - 1
                gradients += torch.autograd.grad(
                    logprobs, incoming, signs * (logprobs.detach() / 2).exp()
                )
    return [{RESIDUAL: own} for own in torch.cat(gradients).split([*map(len, residuals)])]


def _losses(matrix: Matrix, factors: Factors, fisher: Tensor) -> Tensor:
    """A matrix's `Sensitivity.losses`. A group's errors grow with its weights."""
    energy = matrix.dequantise().to(fisher.device).float().square() @ fisher
    energy, pivots = (rows.view(-1, GROUP_ROWS) for rows in (energy[factors.order], factors.pivots))
    return energy.mean(1) * pivots.sum(1)


@contextmanager
def _autograd() -> Iterator[None]:
    """Lets autograd follow the decoder, which works in place."""
    with torch.enable_grad(), allow_mutation_on_saved_tensors():
        yield
