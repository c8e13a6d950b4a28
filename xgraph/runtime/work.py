"""Counts what a step must really do: its arithmetic, and the bytes that it reads and writes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from xgraph.compiler.guards import example
from xgraph.compiler.lower import primitives as kinds
from xgraph.compiler.lower.primitives import Attention, Conv, Primitive, Product
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir import dtypes
from xgraph.runtime.backend import Step, Touch

#: These only move data or compare it, at rates that no peak of arithmetic bounds.
_MOVES = kinds.Gather, kinds.Scatter, kinds.Nonzero, kinds.Sort, kinds.Suppress, kinds.RoiAlign


class Method(NamedTuple):
    """How a device runs a primitive."""

    primitive: Primitive
    #: The dtype that it multiplies in.
    arithmetic: str = "float32"
    #: The part of the plain algorithm's arithmetic that it does.
    share: float = 1.0


class _Access(NamedTuple):
    view: View
    elements: float
    #: Those that differ for certain, whatever the indices are.
    distinct: float


def step_of(kernel: str, methods: Sequence[Method], widths: Mapping[Buffer, float]) -> Step:
    """The step that runs these, and keeps what passes between them to itself.

    `widths` has the bytes of an element in each buffer that is not stored as it is declared.
    """
    primitives = [method.primitive for method in methods]
    nodes = tuple(dict.fromkeys(node for p in primitives for node in p.nodes))
    result = attrs.evolve(nodes[-1], dims=tuple(map(example, nodes[-1].dims))) if nodes else None
    operations: Counter[str] = Counter()
    for primitive, arithmetic, share in methods:
        operations[arithmetic] += int(example(primitive.flops) * share * _share_done(primitive))
    inner = {view.buffer for p in primitives[:-1] for view in p.writes()}
    inner &= {v.buffer for p in primitives if type(p) is not kinds.Scatter for v in p.reads()}
    reads = [x for p in primitives for x in _reads(p) if x.view.buffer not in inner]
    writes = [_whole(view) for p in primitives for view in p.writes() if view.buffer not in inner]
    (read, read_touches), (written, write_touches) = (_traffic(x, widths) for x in (reads, writes))
    flops = sum(example(p.flops) for p in primitives)
    work = dict(operations), (*read_touches, *write_touches), _scopes(primitives)
    return Step(kernel, nodes, result, flops, read + written, *work)


def narrow_width(product: Product) -> float:
    """The bytes for each weight that stays as narrow as it is, with its share of the scales."""
    weights, quant = product.weights, product.weight_quant
    width = 0.5 if weights.dtype == dtypes.INT4 else weights.dtype.itemsize
    if quant is None or not quant.block:
        return width
    scales, zeros = quant.stored_parameters
    return width + (dtypes.narrowest_floats(scales).itemsize + (zeros.ndim > 0)) / quant.block


def _share_done(primitive: Primitive) -> float:
    if isinstance(primitive, Attention):
        return _visible(primitive)[0]
    if isinstance(primitive, Product) or not primitive.reads():
        return 1
    # A vector holds more of narrower elements.
    narrowest = min(view.dtype.itemsize for view in (*primitive.reads(), primitive.output))
    return 0 if isinstance(primitive, _MOVES) else min(narrowest / 4, 1)


def _visible(attention: Attention) -> tuple[float, float]:
    """The parts of the scores and of the keys that a causal mask and a window leave."""
    queries, keys = example(attention.x.shape[2]), example(attention.key.shape[2])
    if attention.diagonal is None:
        return 1, 1
    ends = np.arange(queries) + example(attention.diagonal) + 1
    starts, ends = np.clip(
        [ends - attention.window if attention.window else 0 * ends, ends], 0, keys
    )
    return float(np.mean(ends - starts) / keys), float((ends[-1] - starts[0]) / keys)


def _whole(view: View) -> _Access:
    count, span = 1, 1
    for size, stride in zip(map(example, view.shape), map(example, view.strides), strict=True):
        count *= size if stride else min(size, 1)
        span += (size - 1) * abs(stride)
    return _Access(view, min(count, max(span, 0)), min(count, max(span, 0)))


def _reads(primitive: Primitive) -> Iterator[_Access]:
    """Each operand's elements once, less those that the primitive passes over."""
    results = example(primitive.output.size)
    for view in primitive.reads():
        _, count, distinct = _whole(view)
        match primitive:
            case kinds.Gather(x=x) if view is x:
                count = min(results, count * example(primitive.limit))
            case Product(weights=weights, picks=View() as picks) if view is weights:
                distinct = count / example(weights.shape[0])
                count = min(count, distinct * _whole(picks).elements)
            case Conv(x=x) if view is x:
                pixels = results / max(example(primitive.output.shape[-1]), 1)
                taps = example(primitive.weights.shape[-3] * primitive.weights.shape[-2])
                count = min(count, pixels * taps * example(x.shape[-1]))
            case kinds.Pool(x=x) | kinds.Interpolate(x=x) if view is x:
                taps = 2 if isinstance(primitive, kinds.Interpolate) else 1
                count = min(count, example(primitive.flops) / taps)
            case kinds.Resample(x=x) | kinds.RoiAlign(x=x) if view is x:
                count = min(count, results)
            case Attention(x=x) if view is not x:
                is_cache = view is primitive.key or view is primitive.value
                count *= _visible(primitive)[is_cache]
        yield _Access(view, count, min(distinct, count))


def _traffic(
    accesses: Sequence[_Access], widths: Mapping[Buffer, float]
) -> tuple[int, list[Touch]]:
    by_buffer: dict[Buffer, dict[View, _Access]] = defaultdict(dict)
    for access in accesses:
        by_buffer[access.view.buffer][access.view] = access
    total, touches, passing = 0, [], 0
    for buffer, views in by_buffer.items():
        itemsize = next(iter(views)).dtype.itemsize
        counts = zip(*(access[1:] for access in views.values()), strict=True)
        size, distinct = (
            int(min(sum(x), example(buffer.size) / itemsize) * widths.get(buffer, itemsize))
            for x in counts
        )
        total += size
        if buffer.kind == "constant":
            touches.append(Touch(id(buffer.data), distinct, is_constant=True))
        elif buffer.kind in ("input", "output"):
            touches.append(Touch((buffer.kind, buffer.index), distinct))
        else:
            passing += distinct
    return total, [*touches, Touch(None, passing)]


def _scopes(primitives: Sequence[Primitive]) -> dict[str, float]:
    """By arithmetic. That of a product with an epilogue is all the product's."""
    work: dict[str, float] = defaultdict(float)
    for primitive in primitives:
        nodes = [node for node in primitive.nodes if node.op.is_product] or primitive.nodes
        for node in nodes:
            work[node.origin.full_scope] += max(example(primitive.flops), 1) / len(nodes)
    total = sum(work.values())
    return {scope: amount / total for scope, amount in work.items()}
