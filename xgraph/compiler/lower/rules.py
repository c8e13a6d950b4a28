"""Lowers each core op that is neither elementwise nor a product. A rule returns the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xgraph.compiler.lower import primitives, selections
from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.formula import Formula, FormulaWriter
from xgraph.compiler.lower.fourier import lower_transform
from xgraph.compiler.lower.fuse import appended_part, parts
from xgraph.compiler.lower.input_blocks import lower_input_blocks
from xgraph.compiler.lower.view import Buffer, Entries, View, dense_strides
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, INT32, INT64
from xgraph.ops.matrix import causal_diagonal
from xgraph.ops.reduction import REDUCTIONS, RUNNING
from xgraph.ops.resize import sample_point
from xgraph.value import Value


def _reshape(context: Context, node: Value) -> View:
    x = context.view(node.inputs[0])
    view = x.reshape(node.dims)
    if view is None:
        view = context.dense_target(node)
        context.copy(x, view.restrided(x.shape, dense_strides(x.shape)))
    return view


def _slice(context: Context, node: Value) -> View:
    view = context.view(node.inputs[0])
    spans = zip(node.attrs["start"], node.dims, node.attrs["step"], strict=True)
    for axis, span in enumerate(spans):
        view = view.slice(axis, *span)
    return view


def _frames(context: Context, node: Value) -> View:
    x = context.view(node.inputs[0])
    *outer, stride = x.strides
    return x.restrided(node.dims, (*outer, stride * node.attrs["span"][1], stride))


def _concatenate(context: Context, node: Value) -> View:
    whole = context.target(node)
    for operand, part in zip(node.inputs, parts(node, whole), strict=True):
        context.copy(context.view(operand), part)
    return whole


def _append(context: Context, node: Value) -> View:
    context.copy(context.view(node.inputs[1]), appended_part(node, context.outputs))
    return context.view(node.inputs[0])


def _pad(context: Context, node: Value) -> View:
    x, filler = map(context.view, node.inputs)
    whole = inner = context.target(node)
    for axis, before in enumerate(node.attrs["before"]):
        context.copy(filler, inner.slice(axis, 0, before))
        context.copy(filler, inner.slice(axis, before + x.shape[axis], node.attrs["after"][axis]))
        inner = inner.slice(axis, before, x.shape[axis])
    context.copy(x, inner)
    return whole


def _arange(context: Context, node: Value) -> View:
    start, _, step = node.attrs["span"]
    return View.table(start + dims.INDEX * step, node.dims[0], INT64)


def _varying(context: Context, node: Value) -> View:
    """Equal tables become one, so each gets an entry of its own."""
    entries = Entries(len(context.views), 1, INT64, node.op.name)
    return View.dense(Buffer("table", INT64.itemsize, entries=(entries,)), INT64, ())


def _gather(context: Context, output: View, x: View, indices: View, axis: int, count: int) -> None:
    """`count` axes of the output, from `axis` on, stand for that axis of x."""
    if indices.size and not x.shape[axis]:
        raise Error(f"axis {axis} is empty, so every index is out of range")
    base = x.restrided(output.shape, (*x.strides[:axis], *[0] * count, *x.strides[axis + 1 :]))
    chosen = indices.broadcast(output.shape)
    context.emit(primitives.Gather(output, base, chosen, x.strides[axis], x.shape[axis]))


def _take(context: Context, node: Value) -> View:
    (x, indices), axis = map(context.view, node.inputs), node.attrs["axis"]
    output, trailing = context.target(node), len(x.shape) - axis - 1
    lined_up = indices.restrided(indices.shape + (1,) * trailing, indices.strides + (0,) * trailing)
    _gather(context, output, x, lined_up, axis, len(indices.shape))
    return output


def _take_along_axis(context: Context, node: Value) -> View:
    x, indices = map(context.view, node.inputs)
    output = context.target(node)
    _gather(context, output, x, indices, node.attrs["axis"], 1)
    return output


def _scatter(context: Context, node: Value) -> View:
    """The copy of x costs nothing if `fuse.place` had x written where the result goes."""
    whole, axes = context.target(node), node.attrs["axes"]
    x, *operands = map(context.view, node.inputs)
    context.copy(x, whole)
    if not operands[0].size:
        return whole
    updates, *indices = (context.densified(v) if v.buffer is whole.buffer else v for v in operands)
    window, others = whole, [axis for axis in range(node.ndim) if axis not in axes]
    for axis in others:
        span = node.attrs["start"][axis], updates.shape[axis], node.attrs["step"][axis]
        window = window.slice(axis, *span)
    output = window.transpose(others)
    updates = updates.transpose([*axes[:1], *others]).broadcast(
        (updates.shape[axes[0]] if axes else 1, *output.shape)
    )
    indexed = tuple(
        primitives.IndexedAxis(vector, whole.strides[axis], whole.shape[axis])
        for axis, vector in zip(axes, indices, strict=True)
    )
    context.emit(primitives.Scatter(output, updates, indexed, node.attrs["combine"]))
    return whole


def _donated(context: Context, node: Value) -> View:
    """What scatters will write over is copied, unless `fuse.place` found that it can stay."""
    buffer = context.outputs[node.attrs["output"]]
    view = context.target(node) if node.attrs["is_overwritten"] else buffer
    context.copy(buffer, view)
    return view


def _resize(context: Context, node: Value) -> View:
    x, output, attrs = context.rows(node.inputs[0]), context.target(node), node.attrs
    if not output.size:
        return output
    method = attrs["mode"], attrs["coordinates"], attrs["arithmetic"]
    (row, row_weight), (column, column_weight) = (
        sample_point(source, target, scale, *method)
        for source, target, scale in zip(x.shape[1:3], node.dims[1:3], attrs["scale"], strict=True)
    )
    height, width = node.dims[1:3]
    if attrs["mode"] == "bilinear":
        entries, lengths = (row, row_weight, column, column_weight), (height, height, width, width)
        tables = map(View.table, entries, lengths, (INT32, FLOAT32) * 2)
        context.emit(primitives.Resample(output, x, *tables))
    else:
        pixels = context.reshaped(x, (x.shape[0], x.shape[1] * x.shape[2], x.shape[3]))
        starts, columns = map(View.table, (row * x.shape[2], column), (height, width), (INT64,) * 2)
        indices = _outer_sum(context, starts, columns)
        _gather(context, output, pixels, context.reshaped(indices, (height, width, 1)), 1, 2)
    return output


def _interpolate(context: Context, node: Value) -> View:
    x, starts, weights = map(context.rows, node.inputs)
    axis, output = node.attrs["axis"], context.dense_target(node)
    if not output.size:
        return output
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    # An image keeps its axes, so that its two passes can run band by band.
    split = len(after) > 1
    outer = (math.prod(before),) if split else (math.prod(before[:-1]), math.prod(before[-1:]))
    inner = (math.prod(after[:-1]), after[-1]) if split else (math.prod(after),)
    result, image = (
        context.reshaped(view, (*outer, view.shape[axis], *inner)) for view in (output, x)
    )
    context.emit(primitives.Interpolate(result, image, starts, weights, len(outer)))
    return output


def _outer_sum(context: Context, rows: View, columns: View) -> View:
    rows = rows.restrided((*rows.shape, 1), (1, 0))
    if rows.is_constant and columns.is_constant:
        return View.constant(rows.array() + columns.array())
    sums = View.temporary(rows.dtype, (rows.shape[0], columns.shape[0]))
    writer = FormulaWriter(sums.shape, context.view)
    writer.emit("add", rows.dtype, writer.load(rows), writer.load(columns))
    context.emit(primitives.Map(sums, Formula(tuple(writer.instructions), tuple(writer.operands))))
    return sums


def _pool(context: Context, node: Value) -> View:
    x, output, attrs = context.rows(node.inputs[0]), context.target(node), node.attrs
    geometry = attrs["kernel"], attrs["stride"], attrs["dilation"], attrs["padding"][::2]

    def counts(axis: int) -> View | None:
        if "counted" not in attrs:
            return None
        kernel, stride, dilation, padding = (item[axis] for item in geometry)
        before, after = attrs["counted"][2 * axis : 2 * axis + 2]
        start = dims.INDEX * stride - padding
        first, end = (
            dims.minimum(dims.maximum(dims.ceil_divide(edge - start, dilation), 0), kernel)
            for edge in (-before, x.shape[1 + axis] + after)
        )
        return View.table(end - first, output.shape[1 + axis], FLOAT32)

    kind: Any = "mean" if "counted" in attrs else "max"
    context.emit(primitives.Pool(output, x, kind, *geometry, counts(0), counts(1)))
    return output


def _reduce(context: Context, node: Value) -> View:
    """One pass for each run of neighbouring axes, innermost first."""
    x, name = context.view(node.inputs[0]), node.op.name
    axes = node.attrs["axes"] if "axes" in node.attrs else (node.attrs["axis"],)
    divisor = math.prod(x.shape[axis] for axis in axes) if name == "mean" else 1
    runs = [
        [axis for _, axis in run]
        for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0])
    ]
    kind = "sum" if name == "mean" else name
    shape = list(x.shape)
    for run in reversed(runs):
        outer, length, inner = (
            math.prod(sizes)
            for sizes in (shape[: run[0]], shape[run[0] : run[-1] + 1], shape[run[-1] + 1 :])
        )
        x = context.reshaped(x, (outer, length, inner))
        if x.strides[2 if inner > 1 else 1] != 1 and length * inner > 1:
            x = context.densified(x)
        result = (outer, length if kind in RUNNING else 1, inner)
        is_last = run is runs[0]
        target = context.dense_target(node) if is_last else View.temporary(x.dtype, result)
        target = target.restrided(result, dense_strides(result))
        context.emit(primitives.Reduce(target, x, kind, divisor if is_last else 1))
        x, shape[run[0] : run[-1] + 1] = target, [1] * len(run)
    return context.reshaped(x, node.dims)


def _normalize(context: Context, node: Value) -> View:
    x, weight, bias, *_ = *map(context.rows, node.inputs), None, None
    output, kind = context.target(node), node.op.name
    context.emit(primitives.Normalize(output, x, kind, weight, bias, node.attrs.get("eps", 0.0)))  # type: ignore[arg-type]
    return output


def _quantize_dynamic(context: Context, node: Value) -> View:
    if node.attrs["block"]:
        return lower_input_blocks(context, node)
    x, kept = context.view(node.inputs[0]), node.ndim - node.attrs["axes"]
    shape = math.prod(x.shape[:kept]), math.prod(x.shape[kept:])
    rows = context.reshaped(x, shape)
    rows = rows if rows.has_dense_rows else context.densified(rows)
    output, parameters = View.temporary(node.dtype, shape), View.temporary(FLOAT32, (shape[0], 2))
    context.emit(primitives.QuantizeRows(output, rows, parameters))
    spread = (*x.shape[:kept], *[1] * (node.ndim - kept - 1), 2)
    context.row_parameters[node] = View.dense(parameters.buffer, FLOAT32, spread)
    return View.dense(output.buffer, node.dtype, x.shape)


def _attention(context: Context, node: Value) -> View:
    query, key, value = map(context.rows, node.inputs[:3])
    output, scores = context.target(node), (*query.shape[:3], key.shape[2])
    if not key.shape[2]:
        context.copy(View.constant(np.zeros((), FLOAT32)), output)
        return output
    masks = [context.view(x).broadcast(scores) for x in node.inputs[3:]]
    queries, keys = scores[2:]
    diagonal, window = causal_diagonal(node.attrs["causal"], queries, keys), node.attrs["window"]
    if window and node.attrs["causal"] == "end":
        # No query sees the keys before the first one's window.
        seen = dims.minimum(keys, queries + window - 1)
        key, value = (view.slice(2, keys - seen, seen) for view in (key, value))
        masks = [view.slice(3, keys - seen, seen) for view in masks]
        diagonal, keys = seen - queries, seen
    # The one query of a decoding step sees every key that is left.
    sees_last = diagonal is None or dims.never_negative(diagonal + 1 - keys)
    if sees_last and (queries == 1 or not window):
        diagonal, window = None, 0
    mask, keep, *_ = *masks, None, None
    settings = node.attrs["scale"], node.attrs["softmax"], diagonal, window
    context.emit(primitives.Attention(output, query, key, value, mask, keep, *settings))
    return output


RULES: dict[str, Callable[[Context, Value], View]] = {
    "reshape": _reshape,
    "transpose": lambda context, node: context.view(node.inputs[0]).transpose(node.attrs["axes"]),
    "broadcast_to": lambda context, node: context.view(node.inputs[0]).broadcast(node.dims),
    "slice": _slice,
    "concatenate": _concatenate,
    "pad": _pad,
    "donated": _donated,
    "append": _append,
    "arange": _arange,
    **dict.fromkeys(("run_count", "entropy"), _varying),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "scatter": _scatter,
    **selections.RULES,
    **dict.fromkeys(("rfft", "irfft"), lower_transform),
    "resize": _resize,
    "interpolate": _interpolate,
    "frames": _frames,
    "quantize_dynamic": _quantize_dynamic,
    "attention": _attention,
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _pool),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("softmax", "log_softmax", "layer_norm", "rms_norm"), _normalize),
}
