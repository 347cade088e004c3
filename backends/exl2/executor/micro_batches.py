"""Cuts a long step into pieces, so that the devices of a layer split all have one at a time.

With n devices and m pieces, a step takes (m + n - 1) / (n * m) of the time. But each piece reads
or decodes every weight again, so pieces are few and not short.
"""

from dataclasses import replace

from backends.engine.scheduling.step import Chunk, SchedulerOutput
from backends.exl2.vision.step_images import images_in

LEAST_ROWS = 512
_PIECES_PER_STAGE = 2


def micro_batches(step: SchedulerOutput, stages: int) -> list[SchedulerOutput]:
    """Steps of about equal size, which in turn do the work of this one, with its rows in order."""
    rows = sum(chunk.size for chunk in step.chunks)
    count = min(rows // LEAST_ROWS, _PIECES_PER_STAGE * stages)
    if stages == 1 or count < 2:
        return [step]
    size = -(-rows // count)
    pieces: list[list[Chunk]] = [[]]
    room = size
    for chunk in step.chunks:
        while room < chunk.size and _can_cut(chunk):
            head, chunk = _cut(chunk, room)
            pieces[-1].append(head)
            pieces.append([])
            room = size
        pieces[-1].append(chunk)
        if (room := room - chunk.size) <= 0:
            pieces.append([])
            room = size
    return [replace(step, chunks=tuple(chunks)) for chunks in pieces if chunks]


def _can_cut(chunk: Chunk) -> bool:
    """Not if that would need one more recurrent state, or could part an image's tokens."""
    return chunk.states is None and not any(it.image.is_two_way for it in images_in(chunk))


def _cut(chunk: Chunk, rows: int) -> tuple[Chunk, Chunk]:
    """Both keep all its pages: a kernel finds those that it needs by position."""
    middle = chunk.start + rows
    head = chunk._replace(end=middle, ids=chunk.ids[:rows], last=False)
    return head, chunk._replace(start=middle, ids=chunk.ids[rows:])
