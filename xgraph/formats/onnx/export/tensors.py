"""Rules for ops that move data, reduce it, or work along rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from xgraph.compiler.rewrite.fold import moves_elements
from xgraph.control_flow import Step, loop, scan
from xgraph.formats.onnx.export.calls import call, call_for, folded, vector, with_found_size
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32, INT32, INT64
from xgraph.ops.fourier import inverse_by
from xgraph.ops.indexing import flat_indices
from xgraph.ops.reduction import NANMAX
from xgraph.ops.shape import inverse
from xgraph.value import Value

_REDUCTIONS = {"set": "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
#: A slice that runs backwards to here takes the first element too.
_BEFORE_START = -(1 << 63)
#: The random bits that one float32 gives.
_DRAWN_BITS = 21


def _reshape(node: Value) -> Value:
    x, sizes = node.inputs[0], list(node.dims)
    dynamic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    if all(x.dims[axis : axis + 1] == node.dims[axis : axis + 1] for axis in dynamic):
        # A zero copies the operand's size, so the shape can be a constant.
        return call_for(node, "Reshape", x, vector(n if isinstance(n, int) else 0 for n in sizes))
    return call_for(node, "Reshape", x, vector(sizes), allowzero=1)


def _transpose(node: Value) -> Value:
    if not moves_elements(node):
        return node.inputs[0].reshape(node.dims)
    return call_for(node, "Transpose", *node.inputs, perm=node.attrs["axes"])


def _slice(node: Value) -> Value:
    x, spans = node.inputs[0], []
    for axis, (start, step) in enumerate(zip(node.attrs["start"], node.attrs["step"], strict=True)):
        count, size = node.dims[axis], x.dims[axis]
        step = 1 if count == 1 else step
        end: Dim = start + count * step
        if (start, count, step) == (size - 1, size, -1):
            start, end = -1, _BEFORE_START
        elif step < 0:
            # Counted from the axis's end, since -1 would be its last element.
            start, end = start * dims.is_positive(count), (end - size) * dims.is_positive(count)
        if (start, count, step) != (0, size, 1):
            spans.append((start, end, axis, step))
    return call_for(node, "Slice", x, *map(vector, zip(*spans, strict=True))) if spans else x


def _pad(node: Value) -> Value:
    x, fill = node.inputs
    widths = vector(node.attrs["before"] + node.attrs["after"])
    if 0 in x.dims:
        return fill.broadcast_to(node.dims)
    return call_for(node, "Pad", x, widths, fill) if x.ndim else x


def _arange(node: Value) -> Value:
    start, count, step = node.attrs["span"]
    if count == 1:
        return vector([start])
    ends = (vector([size]).reshape(()) for size in (0, count, 1))
    positions = call_for(node, "Range", *ends)
    positions = positions if step == 1 else positions * vector([step])
    return positions if start == 0 else positions + vector([start])


def _frames(node: Value) -> Value:
    x, (length, hop) = node.inputs[0], node.attrs["span"]
    return x.gather(x.new_range(0, node.dims[-2], hop)[:, None] + x.new_range(0, length, 1), -1)


def _scatter(node: Value) -> Value:
    """ScatterND indexes the leading axes, so those that are not taken whole go first."""
    x, updates, *vectors = node.inputs
    start, step, axes, combine = (node.attrs[key] for key in ("start", "step", "axes", "combine"))
    if 0 in updates.dims:
        return x
    if axes and combine == "set":
        updates = _last_updates(updates, vectors, tuple(x.dims[i] for i in axes), axes[0])
    spans = {i: (start[i], updates.dims[i], step[i]) for i in range(x.ndim) if i not in axes}
    whole = [i for i, span in spans.items() if span == (0, x.dims[i], 1)]
    sliced = [i for i in spans if i not in whole]
    if not axes and not sliced:
        return updates if combine == "set" else getattr(x, combine)(updates)

    order = [*axes, *sliced, *whole]
    updates = updates.transpose(order).squeeze(range(1, len(axes)))
    grid = updates.dims[: updates.ndim - len(whole)]
    columns = [(0, indices.astype(INT64)) for indices in vectors]
    columns += [(place, x.new_range(*spans[i])) for place, i in enumerate(sliced, bool(axes))]
    first, *others = (
        column.expand_dims(range(1, len(grid) - place + 1)).broadcast_to((*grid, 1))
        for place, column in columns
    )
    places = first.concatenate(*others, axis=-1) if others else first
    result = call("ScatterND", x.transpose(order), places, updates, reduction=_REDUCTIONS[combine])
    return result.transpose(inverse(order))


def _last_updates(updates: Value, vectors: list[Value], sizes: dims.Shape, axis: int) -> Value:
    """Makes the updates of one element equal, since ONNX does not say which of them lasts."""
    count, zero = updates.dims[axis], updates.lift(0)
    places = flat_indices(vectors, sizes, zero)
    known = folded(places).data
    if count == 1 or (known is not None and len(np.unique(known)) == count):
        return updates
    last = zero.broadcast_to([dims.product(sizes)]).at[places].max(zero.new_range(0, count, 1))
    return updates.gather(last.gather(places), axis)


def _reduce(node: Value) -> Value:
    x, axes, name = node.inputs[0], node.attrs["axes"], node.op.name.title()
    if not axes:
        return x
    if 0 in x.dims:
        return node.operand({"Sum": 0, "Prod": 1, "Mean": np.nan}[name]).broadcast_to(node.dims)
    if name == "Mean" and x.ndim == 4 and axes == (2, 3) and isinstance(x.dims[1], int):
        return call("GlobalAveragePool", x, dims=(*x.dims[:2], 1, 1)).reshape(node.dims)
    if name == "Sum" and x.op.name == "square" and x.dtype == FLOAT32 and not x.inputs[0].quant:
        x, name = x.inputs[0], "SumSquare"
    return call_for(node, f"Reduce{name}", x, vector(axes), keepdims=node.attrs["keepdims"])


def _skipping_nan(node: Value) -> Value:
    x, axes, keepdims = node.inputs[0], node.attrs["axes"], node.attrs["keepdims"]
    reduce, neutral = (Value.max, -np.inf) if node.op is NANMAX else (Value.min, np.inf)
    extremes = reduce(x.isnan().where(neutral, x), axes, keepdims=keepdims)
    return x.isnan().all(axes, keepdims=keepdims).where(np.nan, extremes)


def _running_product(node: Value) -> Value:
    """A loop, since few runtimes have CumProd. In any other order a product may overflow."""
    rows = node.inputs[0].moveaxis(node.attrs["axis"], 0)

    def step(products: list[Value], row: list[Value]) -> Step:
        return Step(product := [products[0] * row[0]], product)

    _, (rows,) = scan(step, [rows.operand(1).broadcast_to(rows.dims[1:])], [rows])
    return rows.moveaxis(0, node.attrs["axis"])


def _running_extreme(combine: Callable[[Value, Value], Value], node: Value) -> Value:
    """Each step goes from the extreme of the last `reach` elements to that of twice as many."""
    x, axis = node.inputs[0], node.attrs["axis"]
    places = x.new_range(0, x.dims[axis], 1)

    def step(number: Value, carried: list[Value]) -> Step:
        extremes, reach = carried
        doubled = combine(extremes, extremes.gather((places - reach).maximum(0), axis))
        return Step([doubled, reach * 2], [], reach * 2 < x.dims[axis])

    return loop(step, [x, Value.lift(1)])[0][0]


def _norm(name: str, node: Value) -> Value:
    x, *affine = node.inputs
    weight, *bias = affine or [x.operand(1).broadcast_to(x.dims[-1:])]
    if bias and name == "RMSNormalization":
        return node.with_inputs(x, weight) + bias[0]
    return call(name, x, weight, *bias, epsilon=node.attrs["eps"])


def _top_k(index: int, node: Value) -> Value:
    operands = node.inputs[0], vector(node.dims[-1:])
    return call_for(
        node, "TopK", *operands, largest=node.attrs["descending"], results=2, index=index
    )


def _flatnonzero(node: Value) -> Value:
    (mask,), (size,) = node.inputs, node.dims
    found = with_found_size(call("NonZero", mask, dims=(1, *mask.dims), dtype=INT64), 1).squeeze(0)
    return found.concatenate(found.operand(0).broadcast_to([size])).slice([0], [size])


def _rfft(node: Value) -> Value:
    x = node.inputs[0]
    rows, length = dims.product(x.dims[:-1]), x.dims[-1]
    operands = x.reshape(rows, length, 1), None, np.array(1, INT64)
    spectrum = call("DFT", *operands, dims=(rows, *node.dims[-2:]), onesided=1)
    return spectrum.reshape(node.dims)


def _entropy(node: Value) -> Value:
    drawn = call("RandomUniform", dims=(3,), dtype=FLOAT32, shape=[3], high=2.0**_DRAWN_BITS)
    first, second, third = drawn.astype(INT32).astype(INT64)
    return (first << _DRAWN_BITS | second) << _DRAWN_BITS | third


def _with_attributes(name: str, node: Value) -> Value:
    return call_for(node, name, *node.inputs, **node.attrs)


_SAME_ATTRIBUTES = {
    "concatenate": "Concat",
    "take": "Gather",
    "take_along_axis": "GatherElements",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
}

RULES: dict[str, Callable[[Value], Value]] = {
    **{op: functools.partial(_with_attributes, name) for op, name in _SAME_ATTRIBUTES.items()},
    **dict.fromkeys(("sum", "prod", "mean", "max", "min"), _reduce),
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_to": lambda node: call_for(node, "Expand", *node.inputs, vector(node.dims)),
    "slice": _slice,
    "pad": _pad,
    "arange": _arange,
    "frames": _frames,
    "scatter": _scatter,
    "cumsum": lambda node: call("CumSum", *node.inputs, np.array(node.attrs["axis"], INT64)),
    "cumprod": _running_product,
    "cummax": functools.partial(_running_extreme, Value.maximum),
    "cummin": functools.partial(_running_extreme, Value.minimum),
    **dict.fromkeys(("nanmax", "nanmin"), _skipping_nan),
    "layer_norm": functools.partial(_norm, "LayerNormalization"),
    "rms_norm": functools.partial(_norm, "RMSNormalization"),
    "sort": functools.partial(_top_k, 0),
    "argsort": functools.partial(_top_k, 1),
    "flatnonzero": _flatnonzero,
    "rfft": _rfft,
    "irfft": lambda node: inverse_by(Value.rfft, node.inputs[0], node.dims[-1]),
    "entropy": _entropy,
}
