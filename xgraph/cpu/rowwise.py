"""Tasks that normalize, reduce, quantize, gather or resample rows."""

from __future__ import annotations

import math
from typing import Any

import attrs

from xgraph.cpu.packing import Work, split
from xgraph.cpu.records import NORMS, RECORDS, REDUCTIONS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, as_images, as_rows
from xgraph.ir.dtypes import BOOL, FLOAT32, INT32, DType
from xgraph.lower import primitives
from xgraph.lower.primitives import Reduce
from xgraph.lower.program import Instruction
from xgraph.lower.view import View

#: Fewer elements than this are not worth sharing among threads.
_LONG_REDUCTION = 1 << 16

_FLOAT, _BOOL = (Instruction("load", dtype, (), 0) for dtype in (FLOAT32, INT32))
_NOT = Instruction("constant", INT32, (), 1), Instruction("bitwise_xor", INT32, (0, 1))
#: By an operand's dtype and a program on it, the reduction that sums the program's results.
_TERMS: dict[tuple[DType, tuple[Instruction, ...]], str] = {
    (FLOAT32, (_FLOAT, Instruction("multiply", FLOAT32, (0, 0)))): "sum_squares",
    (BOOL, (_BOOL, Instruction("cast", FLOAT32, (0,)))): "count_true",
    (BOOL, (_BOOL, *_NOT, Instruction("cast", FLOAT32, (2,)))): "count_false",
}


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
    cycles = (
        reduce.x.size * ((2 + 3 * (reduce.kind == "cumsum")) / lanes if is_float else 1)
        + 20 * outer
    )
    operands: list[View | None] = [reduce.output, reduce.x]
    return Task("reduce", (outer, 1, inner), operands, parameters, cycles, 4 * lanes, feeds=False)


def absorb_terms(producer: Task, reduction: Task) -> bool:
    """Lets a sum square or count the producer's operand itself, if the producer only does that."""
    if producer.kernel != "map" or producer.source is not None:
        return False
    *_, computed = None, *producer.primitives
    if not isinstance(computed, primitives.Map) or len(computed.program.operands) != 1:
        return False
    fields, (x,) = RECORDS["Reduce"].unpack(reduction.parameters), computed.program.operands
    kind, read = _TERMS.get((x.dtype, computed.program.instructions)), reduction.input
    if kind is None or fields["kind"] != REDUCTIONS["sum"] or producer.output.dtype != FLOAT32:
        return False
    if x.dtype == BOOL and read.shape[-1] > 1:
        return False
    if not (x.is_dense and producer.output.is_dense and x.size == read.buffer.size // 4):
        return False
    reduction.operands[1] = read._replace(
        buffer=x.buffer, dtype=x.dtype, offset=x.offset + read.offset
    )
    reduction.parameters = RECORDS["Reduce"](**fields | {"kind": REDUCTIONS[kind]})
    reduction.cycles *= x.dtype.itemsize / 4
    reduction.primitives = producer.primitives + reduction.primitives
    return True


def quantize_rows_tasks(target: Target, rows: primitives.QuantizeRows) -> Work:
    def task(output: View, x: View, parameters: View | None, extremes: View | None) -> Task:
        operands = [view and as_rows(view) for view in (output, x, parameters, extremes)]
        cycles = x.size / target.isa.lanes * (5 if parameters else 2) + 60 * x.shape[0]
        return Task("quantize_rows", (x.shape[0], 1, 1), operands, b"", cycles, feeds=False)

    count, length = rows.x.shape
    parts = math.gcd(length, target.threads)
    if count > 1 or parts == 1 or length < _LONG_REDUCTION // 4:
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
    cycles = math.prod(shape[:3]) * (4 + 4 * -(-shape[3] // lanes))
    return [Task("resample", shape, operands, b"", cycles, lanes)]
