"""Tasks that normalize, reduce, quantize, gather or resample rows."""

from __future__ import annotations

import math
from typing import Any

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.primitives import Reduce
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS, Code
from xgraph.cpu.kernels.packing import Work
from xgraph.cpu.passes.terms import SumOfTerms
from xgraph.cpu.records import NORMS, REDUCTIONS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, as_images, as_rows
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32

#: Fewer elements than this are not worth sharing among threads.
_LONG_REDUCTION = 1 << 16
#: Threads share the rows of a reduction, not its columns, if a row has fewer elements than this.
_WIDE_ROW = 4096


def normalize_tasks(target: Target, norm: primitives.Normalize) -> Work:
    output, x = as_images([norm.output, norm.x], keep_last=1)
    cycles = x.size / target.isa.lanes * 6 + math.prod(x.shape[:-1]) * 40
    parameters = RECORDS["Normalize"](kind=NORMS[norm.kind], eps=norm.eps)
    operands = [output, x, norm.weight, norm.bias]
    return [
        Task(
            "normalize", x.shape, operands, parameters, cycles, 0, Reach(), (0, 1), label=norm.kind
        )
    ]


def reduce_tasks(target: Target, reduce: Reduce) -> Work:
    x, output, parts = reduce.x, reduce.output, target.threads
    outer, length, inner = x.shape
    kind, center = str(reduce.kind), None
    if isinstance(reduce, SumOfTerms):
        kind, center = reduce.native_kind, reduce.center
    splits = reduce.kind in ("sum", "max", "min") and not dims.is_below(x.size, _LONG_REDUCTION)
    if not (splits and outer == 1 < parts <= length // 8 and inner < _WIDE_ROW):
        return [_reduce_task(target, kind, [output, x, center], divisor=reduce.divisor)]
    partial, (size, extra) = View.temporary(output.dtype, (1, parts, inner)), divmod(length, parts)
    pieces = x.restrided((parts, size + extra, inner), (size * x.strides[1], *x.strides[1:]))
    first = [partial.transpose((1, 0, 2)), pieces, center and center.broadcast((parts, 1, inner))]
    return [
        _reduce_task(target, kind, first, overlap=extra),
        _reduce_task(target, reduce.kind, [output, partial, None], divisor=reduce.divisor),
    ]


def _reduce_task(
    target: Target, kind: str, operands: list[Any], divisor: Dim = 1, overlap: Dim = 0
) -> Task:
    x, lanes = operands[1], target.isa.lanes
    outer, _, inner = x.shape
    is_float = x.dtype.kind != "i"
    parameters = RECORDS["Reduce"](
        kind=REDUCTIONS[kind], is_float=is_float, divisor=divisor, overlap=overlap
    )
    per_vector = (5 if kind == "cumsum" else x.dtype.itemsize / 2) if is_float else lanes
    cycles = x.size * per_vector / lanes + 20 * outer
    unit = 0 if outer % target.threads == 0 else 4 * lanes
    return Task("reduce", (outer, 1, inner), operands, parameters, cycles, unit, feeds=False)


def quantize_rows_tasks(target: Target, rows: primitives.QuantizeRows) -> Work:
    def task(output: View, x: View, parameters: View | None, extremes: View | None) -> Task:
        operands = [view and as_rows(view) for view in (output, x, parameters, extremes)]
        cycles = x.size / target.isa.lanes * (5 if parameters else 2) + 60 * x.shape[0]
        return Task("quantize_rows", (x.shape[0], 1, 1), operands, Code(), cycles, feeds=False)

    count, length = rows.x.shape
    parts = dims.common_divisor(length, target.threads)
    if count != 1 or parts == 1 or dims.is_below(length, _LONG_REDUCTION // 4):
        return [task(rows.output, rows.x, rows.parameters, None)]
    shape, extremes = (parts, length // parts), View.temporary(FLOAT32, (parts, 2))
    x, output = (view.restrided(shape, (shape[1], 1)) for view in (rows.x, rows.output))
    shared = extremes.restrided((parts, 2 * parts), (0, 1))
    return [
        task(extremes, x, None, None),
        task(output, x, rows.parameters.broadcast(extremes.shape), shared),
    ]


def gather_tasks(target: Target, gather: primitives.Gather) -> Work:
    operands: list[Any] = as_images([gather.output, gather.x, gather.indices], keep_last=0)
    parameters = RECORDS["Gather"](
        stride=gather.stride * gather.x.dtype.itemsize, limit=gather.limit
    )
    cycles = gather.output.size * (2 if operands[2].strides[-1] else 0.2)
    return [Task("gather", operands[0].shape, operands, parameters, cycles, 64, feeds=False)]


def resample_tasks(target: Target, resample: primitives.Resample) -> Work:
    operands: list[Any] = [resample.output, *resample.reads()]
    shape, lanes = resample.output.shape, target.isa.lanes
    cycles = math.prod(shape[:3]) * (4 + 4 * dims.ceil_divide(shape[3], lanes))
    return [Task("resample", shape, operands, Code(), cycles, lanes)]
