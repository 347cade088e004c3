"""Cuts a long step into shorter ones, which in turn do its work, with its rows in order."""

from dataclasses import replace

from backends.engine.scheduling.step import Chunk, SchedulerOutput, count_sampled
from backends.exl2.vision.step_images import images_in

LEAST_ROWS = 512
_PIECES_PER_STAGE = 2


def invariant_parts(step: SchedulerOutput, most_rows: int) -> list[SchedulerOutput]:
    """Keeps the chunks that give a next token in steps of up to `most_rows`, whose kernels sum in
    one order. So no reply depends on what else its step has. With 0, the step stays whole."""
    chunks = step.chunks
    if not 0 < most_rows < sum(chunk.size for chunk in chunks):
        return [step]
    sampled = count_sampled(chunks)
    parts: list[list[Chunk]] = []
    room = 0
    for chunk in chunks[:sampled]:
        if chunk.size > room:
            parts.append([])
            room = most_rows
        parts[-1].append(chunk)
        room -= chunk.size
    return [replace(step, chunks=tuple(own)) for own in [*parts, chunks[sampled:]] if own]


def micro_batches(step: SchedulerOutput, stages: int) -> list[SchedulerOutput]:
    """Pieces of about equal size, so that the devices of a layer split all have one at a time.

    With n devices and m pieces, a step takes (m + n - 1) / (n * m) of the time. But each piece
    reads or decodes every weight again, so pieces are few and not short.
    """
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
