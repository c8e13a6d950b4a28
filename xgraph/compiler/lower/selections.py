"""Lowers the ops that order or choose elements and boxes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.view import View
from xgraph.errors import Error
from xgraph.ops.detection import most_samples
from xgraph.value import Value


def _sort(context: Context, node: Value) -> View:
    x, output = context.view(node.inputs[0]), context.dense_target(node)
    rows = math.prod(x.shape[:-1])
    sorted_rows, x = (context.reshaped(view, (rows, view.shape[-1])) for view in (output, x))
    x = x if x.has_dense_rows else context.densified(x)
    context.emit(primitives.Sort(sorted_rows, x, node.attrs["descending"]))
    return output


def _filled(context: Context, output: View, number: int) -> View:
    context.copy(View.constant(np.array(number, output.dtype)), output)
    return output


def _flatnonzero(context: Context, node: Value) -> View:
    mask, output = context.rows(node.inputs[0]), context.target(node)
    if not mask.size:
        return _filled(context, output, 0)
    context.emit(primitives.Nonzero(output, mask))
    return output


def _non_max_suppression(context: Context, node: Value) -> View:
    (boxes, scores, settings), output = map(context.rows, node.inputs), context.target(node)
    if not scores.size:
        return _filled(context, output, -1)
    context.emit(primitives.Suppress(output, scores, boxes, settings))
    return output


def _roi_align(context: Context, node: Value) -> View:
    (x, images, rows, columns), output = map(context.rows, node.inputs), context.target(node)
    if images.size and not x.shape[0]:
        raise Error("there are no images, so every index is out of range")
    most = tuple(most_samples(node.attrs["samples"], size) for size in x.shape[1:3])
    takes_max = node.attrs["mode"] == "max"
    context.emit(primitives.RoiAlign(output, x, images, rows, columns, most, takes_max))
    return output


RULES: dict[str, Callable[[Context, Value], View]] = {
    "sort": _sort,
    "argsort": _sort,
    "flatnonzero": _flatnonzero,
    "non_max_suppression": _non_max_suppression,
    "roi_align": _roi_align,
}
