"""Tasks that normalize, reduce, quantize, gather or resample rows."""

from __future__ import annotations

import math
from typing import Any

import attrs

from xgraph.cpu.packing import Work, split
from xgraph.cpu.records import NORMS, RECORDS, REDUCTIONS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, as_images, as_rows
from xgraph.ir.dtypes import FLOAT32
from xgraph.lower import primitives
from xgraph.lower.primitives import Reduce
from xgraph.lower.view import View

#: Fewer elements than this are not worth sharing among threads.
_LONG_REDUCTION = 1 << 16


def normalize_tasks(target: Target, norm: primitives.Normalize) -> Work:
    output, x = as_images([norm.output, norm.x], keep_last=1)
    cycles = x.size / target.isa.lanes * 6 + x.size // x.shape[-1] * 40
    parameters = RECORDS["Normalize"](kind=NORMS[norm.kind], eps=norm.eps)
    operands = [output, x, norm.weight, norm.bias]
    return [
        Task(
            "normalize", x.shape, operands, parameters, cycles, 0, Reach(), (0, 1), label=norm.kind
        )
    ]


def reduce_tasks(target: Target, reduce: Reduce) -> Work:
    outer, length, inner = reduce.x.shape
    unit = 4 * target.isa.lanes
    starved = outer * -(-inner // unit) < target.threads and reduce.x.size >= _LONG_REDUCTION
    parts = math.gcd(length, target.threads)
    if starved and outer == 1 and 1 < parts < length and reduce.kind in ("sum", "max", "min"):
        partial = View.temporary(reduce.x.dtype, (1, parts, inner))
        pieces = split(reduce.x, -2, parts, length // parts)
        pieces = pieces.restrided(pieces.shape[1:], pieces.strides[1:])
        first = Reduce(partial.transpose((1, 0, 2)), pieces, reduce.kind)
        return [_reduce_task(target, first), _reduce_task(target, attrs.evolve(reduce, x=partial))]
    return [_reduce_task(target, reduce)]


def _reduce_task(target: Target, reduce: Reduce) -> Task:
    outer, _, inner = reduce.x.shape
    is_float, lanes = reduce.x.dtype == FLOAT32, target.isa.lanes
    parameters = RECORDS["Reduce"](
        kind=REDUCTIONS[reduce.kind], is_float=is_float, divisor=reduce.divisor
    )
    cycles = reduce.x.size * (2 / lanes if is_float and reduce.kind != "cumsum" else 1) + 20 * outer
    operands: list[View | None] = [reduce.output, reduce.x]
    return Task("reduce", (outer, 1, inner), operands, parameters, cycles, 4 * lanes, feeds=False)


def quantize_rows_tasks(target: Target, rows: primitives.QuantizeRows) -> Work:
    operands: list[Any] = [as_rows(view) for view in (rows.output, rows.x, rows.parameters)]
    cycles = rows.x.size / target.isa.lanes * 6 + 60 * rows.x.shape[0]
    shape = rows.x.shape[0], 1, 1
    return [Task("quantize_rows", shape, operands, b"", cycles, feeds=False)]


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
    cycles = math.prod(shape[:3]) * (4 + 4 * -(-shape[3] // lanes))
    return [Task("resample", shape, operands, b"", cycles, lanes)]
