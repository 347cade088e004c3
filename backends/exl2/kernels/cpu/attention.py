"""The kernels around the matrices: the norm, RoPE with the cache's write, and paged attention.

Each does one token at a time, so its result is the same in any batch.
"""

from typing import NamedTuple

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.kernels.cpu.functions import exp
from backends.exl2.kernels.cpu.ir import (
    F32,
    FLOATS,
    I32,
    LANES,
    LINE,
    WORDS,
    Expr,
    IrFunction,
    Variable,
    as_float,
    vector,
)

_LOWEST = -1e30  # a score that gets no weight


class Heads(NamedTuple):
    """What `store` is compiled for."""

    size: int
    rotary_dims: int
    interleaved: bool
    is_normed: bool


def add_norm(f: IrFunction) -> None:
    """Adds scale times any update to a token's residual, and writes its RMS norm."""
    residual, update, scale, weights, eps, width, y = f.arguments(7)
    with f.blocks() as token:
        start, squares = token * width * 4, Variable(f.constant(FLOATS, 0))
        with f.when(update > 0), f.loop(start + width * 4, start, LINE) as at:
            own = residual + at
            own.store((update + at).load(FLOATS).fma(as_float(scale), own.load(FLOATS)))
        with f.loop(start + width * 4, start, LINE) as at:
            x = (residual + at).load(FLOATS)
            squares.set(x.fma(x, squares.get()))
        rms = (squares.get().sum() / width.to(F32) + as_float(eps)).math("sqrt")
        with f.loop(width * 4, step=LINE) as at:
            x = (residual + start + at).load(FLOATS)
            (y + start + at).store(x / rms * (weights + at).load(FLOATS))


def store(f: IrFunction, shape: Heads) -> None:
    """Norms and turns a token's queries and keys, and writes its keys and values to its page."""
    qkv, queries, keys, values, heads, kv_heads, positions, page_starts, pages, *rest = f.arguments(
        13
    )
    frequencies, gain, norm, eps = rest
    head_type, head_bytes, pairs = vector(F32, shape.size), 4 * shape.size, shape.rotary_dims // 2
    cos, sin = f.buffer(head_bytes), f.buffer(head_bytes)
    with f.blocks() as token:
        position = positions.item(token)
        page = pages.item(page_starts.item(token) + position // PAGE_SIZE)
        slot = (page * PAGE_SIZE + position % PAGE_SIZE) * kv_heads
        source = qkv + token * (heads + kv_heads * 2) * head_bytes

        # A vector x turns into x * cos + (its partners) * sin.
        cos.store(f.constant(head_type, 1))
        sin.store(f.constant(head_type, 0))
        step, apart = (2, 1) if shape.interleaved else (1, pairs)
        partners = [
            lane if lane >= 2 * pairs else lane - apart if lane // apart % 2 else lane + apart
            for lane in range(shape.size)
        ]
        with f.loop(pairs) as pair:
            angle = position.to(F32) * (frequencies + pair * 4).load(F32)
            for dim, sign in ((pair * step, -1), (pair * step + apart, 1)):
                (cos + dim * 4).store(angle.math("cos") * as_float(gain))
                (sin + dim * 4).store(angle.math("sin") * as_float(gain) * sign)

        with f.loop(heads + kv_heads) as head:
            x = (source + head * head_bytes).load(head_type)
            if shape.is_normed:
                rms = (_dot(x, x).sum() / shape.size + as_float(eps)).math("sqrt")
                x = x / rms * (norm + head * head_bytes).load(head_type)
            as_query = queries + (token * heads + head) * head_bytes
            place = as_query.where(head < heads, keys + (slot + head - heads) * head_bytes)
            place.store(x.fma(cos.load(head_type), x.pick(partners) * sin.load(head_type)))
        with f.loop(kv_heads) as head:
            x = (source + (heads + kv_heads + head) * head_bytes).load(head_type)
            (values + (slot + head) * head_bytes).store(x)


def attend(f: IrFunction, size: int, group: int) -> None:
    """Causal attention. A block is one token's `group` query heads, which share their keys.

    Blocks go by group and then by token, so that a thread finds the keys in its cache.
    """
    queries, keys, values, heads, kv_heads, positions, page_starts, pages, *rest = f.arguments(13)
    tokens, scale, window, sinks, y = rest
    head_type, head_bytes = vector(F32, size), 4 * size
    # For each head: its largest score so far, and the sums of the weights under that, by lane.
    peaks, totals = f.buffer(group * 4), f.buffer(group * LINE)
    # A page's, end to end. In the cache they lie a power of two apart, and so evict each other.
    near_keys, near_values = (f.buffer(PAGE_SIZE * head_bytes) for _ in range(2))
    with f.blocks() as block:
        token, first_head = block % tokens, block // tokens * group
        own = (token * heads + first_head) * head_bytes
        kv_head, position = first_head // (heads // kv_heads), positions.item(token)
        with f.loop(group) as head:
            (y + own + head * head_bytes).store(f.constant(head_type, 0))
            (peaks + head * 4).store(f.constant(F32, _LOWEST))
            (totals + head * LINE).store(f.constant(FLOATS, 0))
            with f.when(sinks > 0):
                (peaks + head * 4).store((sinks + (first_head + head) * 4).load(F32))
                (totals + head * LINE).store(f.constant(F32, 1))

        oldest = (position + 1 - window).at_least(0)
        with f.loop(position // PAGE_SIZE + 1, oldest // PAGE_SIZE) as index:
            indices = index, (index + 1).at_most(position // PAGE_SIZE)
            page, following = (pages.item(page_starts.item(token) + it) for it in indices)
            low, high = (end - index * PAGE_SIZE for end in (oldest, position))
            lanes = f.constant(WORDS, range(PAGE_SIZE))
            is_seen = (lanes > low.to(I32) - 1) & (lanes < high.to(I32) + 1)
            # A slot out of sight may hold anything, so the nearest in sight is read in its place.
            with f.loop(PAGE_SIZE) as slot:
                nearest = page * PAGE_SIZE + low.at_least(slot).at_most(high)
                slots = nearest, following * PAGE_SIZE + slot
                at, ahead = ((it * kv_heads + kv_head) * head_bytes for it in slots)
                for cache, copy in (keys, near_keys), (values, near_values):
                    (copy + slot * head_bytes).store((cache + at).load(head_type))
                    for offset in range(0, head_bytes, LINE):
                        (cache + ahead + offset).prefetch()
            places = range(0, PAGE_SIZE * head_bytes, head_bytes)
            with f.loop(group) as head:
                query = (queries + own + head * head_bytes).load(head_type)
                scores = _sum_each([_dot(query, (near_keys + at).load(head_type)) for at in places])
                scores = (scores * as_float(scale)).where(is_seen, _LOWEST)
                peak, total, result = (
                    peaks + head * 4,
                    totals + head * LINE,
                    y + own + head * head_bytes,
                )
                higher = scores.reduce(Expr.at_least).at_least(peak.load(F32))
                fading, weights = exp(peak.load(F32) - higher), exp(scores - higher)
                peak.store(higher)
                total.store(total.load(FLOATS).fma(fading, weights))
                weighed = result.load(head_type) * fading
                for lane, place in enumerate(places):
                    weighed = (near_values + place).load(head_type).fma(weights[lane], weighed)
                result.store(weighed)

        with f.loop(group) as head:
            result = y + own + head * head_bytes
            result.store(result.load(head_type) / (totals + head * LINE).load(FLOATS).sum())


def _dot(a: Expr, b: Expr) -> Expr:
    """The products of two vectors, added up only as far as one vector."""
    total = a.f.constant(FLOATS, 0)
    for left, right in zip(a.split(), b.split(), strict=True):
        total = left.fma(right, total)
    return total


def _sum_each(vectors: list[Expr]) -> Expr:
    """Lane i is the sum of vector i."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        vectors = [a.pick(even, b) + a.pick(odd, b) for a, b in pairs]
    return vectors[0]
