"""Lowers convolutions and matrix products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from xgraph.compiler.guards import may_be_dynamic
from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.formula import Formula, FormulaWriter, rounding
from xgraph.compiler.lower.input_blocks import integer_block, quantized_blocks
from xgraph.compiler.lower.narrow_weights import BY_EXPERTS
from xgraph.compiler.lower.primitives import Conv, IntegerSum, Map, MatMul
from xgraph.compiler.lower.view import View, at_least_rank, coalesce
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.convolution import CONV2D, CONV_TRANSPOSE2D
from xgraph.ops.matrix import MATMUL, sums_integers
from xgraph.value import Value

#: A product's `weight_quant`, `bias` and `integer`.
_Fixed: TypeAlias = tuple[Quant | None, View | None, IntegerSum | None]


def start_epilogue(writer: FormulaWriter, node: Value) -> None:
    result = writer.emit("result", FLOAT32)
    if node.quant is not None:  # The product's own scale already includes the output's.
        unscaled = rounding(node.quant, node.dtype)._replace(scale=1.0)
        result = writer.emit("quantize", INT32, result, value=unscaled)
    writer.positions[node] = result


def lower_product(context: Context, node: Value, epilogue: Formula, output: View) -> None:
    source, weight_node, *biases = node.inputs
    x, weights = context.rows(source), context.view(weight_node)
    picks = context.view(biases.pop(0)) if node.op is BY_EXPERTS else None
    bias = context.rows(biases[0]) if biases else None
    is_conv = node.op is CONV2D or node.op is CONV_TRANSPOSE2D
    integer = None
    if sums_integers(source, weight_node) and not ((is_conv or picks) and source.quant is DYNAMIC):
        joins_sum = bias is not None and bias.dtype == INT32
        integer = _integer_sum(node, bias if joins_sum else None)
        bias = None if joins_sum else bias
    elif source.quant is DYNAMIC and (block := integer_block(context, node)):
        x = context.quantized_blocks.get(node) or quantized_blocks(context, x, block, weights.dtype)
        integer = IntegerSum(0, None, np.ones(1, FLOAT32), block=block)
    elif source.quant is DYNAMIC:
        if source in context.row_parameters:
            x = _dequantized_rows(context, x, context.row_parameters[source])
        if weight_node.quant and not weights.is_constant:
            real = weight_node.dequantize()
            writer = FormulaWriter(weights.shape, context.view)
            writer.add(real)
            weights, weight_node = View.temporary(FLOAT32, weights.shape), real
            context.emit(Map(weights, writer.finish(real)))
    fixed = weight_node.quant, bias, integer
    if node.op is CONV2D:
        attrs = node.attrs
        geometry = attrs["stride"], attrs["dilation"], attrs["padding"][::2], attrs["groups"]
        conv = Conv(output, x, weights, *fixed, epilogue, *geometry, any(attrs["padding"][1::2]))
        context.emit(_without_idle_taps(_without_idle_taps(conv, 1), 2))
    elif node.op is CONV_TRANSPOSE2D:
        _transposed(context, node, output, x, weights, fixed, epilogue)
    else:
        if node.op is MATMUL:
            rank = len(weights.shape)
            weights = weights.transpose([*range(rank - 2), rank - 1, rank - 2])
        parameters = context.row_parameters.get(source) if integer else None
        _matmul(context, output, x, weights, fixed, epilogue, parameters, picks)


def _without_idle_taps(conv: Conv, axis: int) -> Conv:
    """Drops the taps at the filter's ends that see only padding, along an axis of fixed size."""
    x, weights, quant = conv.x, conv.weights, conv.weight_quant
    sizes = x.shape[axis], conv.output.shape[axis], weights.shape[axis], conv.padding[axis - 1]
    if may_be_dynamic(sizes[0]) or not dims.is_static(sizes):
        return conv
    if not conv.has_terms or (quant and quant.block):
        return conv
    size, outputs, taps, before = map(int, sizes)
    stride, dilation = conv.stride[axis - 1], conv.dilation[axis - 1]
    first = max(dims.ceil_divide(before - (outputs - 1) * stride, dilation), 0)
    end = min(dims.ceil_divide(before + size, dilation), taps)
    if not 0 < end - first < taps:
        return conv
    idle = weights.slice(axis, 0, first), weights.slice(axis, end, taps - end)
    if not all(map(conv.has_finite, idle)):
        return conv
    origin = first * dilation - before
    padding = list(conv.padding)
    padding[axis - 1], skipped = max(-origin, 0), max(origin, 0)
    return attrs.evolve(
        conv,
        x=x.slice(axis, skipped, size - skipped),
        weights=weights.slice(axis, first, end - first),
        padding=tuple(padding),
    )


def _integer_sum(node: Value, bias: View | None) -> IntegerSum:
    x, weights = node.inputs[0].quant, node.inputs[1].quant
    assert x is not None and weights is not None
    scale = x.scale * weights.scale.reshape(-1)
    if node.quant is not None:
        # An infinite scale would turn a sum of zero into NaN.
        with np.errstate(over="ignore"):
            scale = np.minimum(scale / node.quant.scale, np.finfo(FLOAT32).max)
    return IntegerSum(int(x.zero_point), bias, scale)


def _dequantized_rows(context: Context, x: View, parameters: View) -> View:
    writer = FormulaWriter(x.shape, context.view)
    scale, zero_point = (writer.load(parameters.slice(-1, i, 1)) for i in range(2))
    whole = writer.emit("cast", FLOAT32, writer.load(x))
    writer.emit("multiply", FLOAT32, writer.emit("subtract", FLOAT32, whole, zero_point), scale)
    real = View.temporary(FLOAT32, x.shape)
    context.emit(Map(real, Formula(tuple(writer.instructions), tuple(writer.operands))))
    return real


def _matmul(
    context: Context,
    output: View,
    x: View,
    weights: View,
    fixed: _Fixed,
    epilogue: Formula,
    parameters: View | None,
    picks: View | None,
) -> None:
    """Axes along which the weights repeat become rows, where every operand's strides allow."""
    lead = output.shape[:-1]
    by_row = [view.broadcast((*lead, view.shape[-1])) for view in filter(None, (x, parameters))]
    # A row of the weights, or its index, stands for the whole matrix. Its own axis never merges
    # into the rows.
    if picks is None:
        batch = weights.broadcast((*lead[:-1], *weights.shape[-2:]))
    else:
        batch = picks.restrided((*picks.shape, 1, 1), (*picks.strides, 0, 0))
        batch = batch.broadcast((*lead[:-1], 1, 1))
    marker = batch.restrided((*lead, 1), (*batch.strides[:-2], 0, 0)[-len(lead) - 1 :])
    views = coalesce([output, marker, *epilogue.operands, *by_row], keep_last=1)
    if len(views[1].shape) < 2 or views[1].strides[-2]:
        views = [
            v.restrided((*v.shape[:-1], 1, v.shape[-1]), (*v.strides[:-1], 0, v.strides[-1]))
            for v in views
        ]
    output, marker, *rest = (at_least_rank(view, 2) for view in views)
    count = len(epilogue.operands)
    batch = batch.restrided(
        (*marker.shape[:-2], *batch.shape[-2:]), (*marker.strides[:-2], *batch.strides[-2:])
    )
    weights, picks = (batch, None) if picks is None else (weights, batch)
    quant, bias, integer = fixed
    if parameters is not None and integer is not None:
        integer = attrs.evolve(integer, zero_point=0, row_parameters=rest[-1])
    epilogue = Formula(epilogue.instructions, tuple(rest[:count]))
    context.emit(MatMul(output, rest[count], weights, quant, bias, integer, epilogue, picks=picks))


class _Phase(NamedTuple):
    """Along one axis: the outputs of a transposed convolution that share their filter taps."""

    outputs: tuple[int, Dim, int]
    taps: tuple[int, int, int]
    dilation: int
    #: The input position under the first tap of the first output.
    origin: int


def _phases(size: Dim, kernel: Dim, stride: int, dilation: int, cut: Dim) -> Iterator[_Phase]:
    shared, cut = math.gcd(stride, dilation), int(cut)
    for first in range(min(stride, size)):
        taps = [tap for tap in range(kernel) if (first + cut - tap * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        yield _Phase(
            (first, dims.ceil_divide(size - first, stride), stride),
            (last, len(taps), -stride // shared),
            dilation // shared,
            (first + cut - last * dilation) // stride,
        )


def _transposed(
    context: Context,
    node: Value,
    output: View,
    x: View,
    weights: View,
    fixed: _Fixed,
    epilogue: Formula,
) -> None:
    """One plain convolution for each phase, so that no product is with an inserted zero."""
    attrs = node.attrs
    geometry = attrs["stride"], attrs["dilation"], attrs["padding"][::2]
    for phases in itertools.product(
        *map(_phases, output.shape[1:3], weights.shape[1:3], *geometry)
    ):
        targets, seen, taps = [output, *epilogue.operands], x, weights
        for axis, phase in enumerate(phases, 1):
            targets = [view.slice(axis, *phase.outputs) for view in targets]
            skipped = min(max(phase.origin, 0), x.shape[axis])
            seen = seen.slice(axis, skipped, x.shape[axis] - skipped)
            taps = taps.slice(axis, *phase.taps)
        padding = tuple(max(-phase.origin, 0) for phase in phases)
        if not (taps.size and seen.size):
            taps = weights.restrided((weights.shape[0], 1, 1, 0), (0, 0, 0, 1))
            seen, padding = x.restrided((*targets[0].shape[:3], 0), (0, 0, 0, 1)), (0, 0)
        part = Formula(epilogue.instructions, tuple(targets[1:]))
        dilation = tuple(phase.dilation for phase in phases)
        context.emit(
            Conv(targets[0], seen, taps, *fixed, part, (1, 1), dilation, padding, attrs["groups"])
        )
