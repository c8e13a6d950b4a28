"""Tasks that normalize, reduce, quantize, gather or resample rows."""

from __future__ import annotations

import math
from typing import Any

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.primitives import Reduce
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS, Code
from xgraph.cpu import costs
from xgraph.cpu.primitives import SumOfTerms
from xgraph.cpu.records import NORMS, REDUCTIONS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window, as_images, as_rows
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32


def normalize_tasks(target: Target, norm: primitives.Normalize) -> list[Task]:
    output, x = as_images([norm.output, norm.x], keep_last=1)
    vectors, rows = x.size / target.isa.lanes, math.prod(x.shape[:-1])
    cycles = vectors * costs.NORMALIZE_VECTOR + rows * costs.NORMALIZE_ROW
    parameters = RECORDS["Normalize"](kind=NORMS[norm.kind], eps=norm.eps)
    operands = output, x, norm.weight, norm.bias
    return [
        Task(
            "normalize", x.shape, operands, parameters, cycles, 0, Window(), (0, 1), label=norm.kind
        )
    ]


def reduce_tasks(target: Target, reduce: Reduce) -> list[Task]:
    x, output, parts = reduce.x, reduce.output, target.threads
    outer, length, inner = x.shape
    kind, center = reduce.kind, None
    if isinstance(reduce, SumOfTerms):
        kind, center = reduce.native_kind, reduce.center
    if not (
        reduce.kind in ("sum", "max", "min", "nanmax", "nanmin")
        and outer == 1 < parts
        and x.size >= costs.FEWEST_SHARED_TERMS
        and inner < costs.FEWEST_SHARED_COLUMNS
        and parts <= length // costs.FEWEST_TERMS_PER_THREAD
    ):
        return [_reduce_task(target, kind, [output, x, center], divisor=reduce.divisor)]
    partial, (size, extra) = View.temporary(output.dtype, (1, parts, inner)), divmod(length, parts)
    pieces = x.restrided((parts, size + extra, inner), (size * x.strides[1], *x.strides[1:]))
    first = [partial.transpose((1, 0, 2)), pieces, center and center.broadcast((parts, 1, inner))]
    return [
        _reduce_task(target, kind, first, overlap=extra)._replace(primitives=(reduce,)),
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
    per_floats = costs.CUMSUM_VECTOR if kind == "cumsum" else x.dtype.itemsize * costs.REDUCE_BYTE
    in_vectors = is_float and kind not in ("cumprod", "cummax", "cummin")
    cycles = x.size * (per_floats if in_vectors else lanes) / lanes + costs.REDUCE_ROW * outer
    unit = 0 if outer % target.threads == 0 else 4 * lanes
    return Task(
        "reduce",
        (outer, 1, inner),
        tuple(operands),
        parameters,
        cycles,
        unit,
        can_fill_window=False,
    )


def quantize_rows_tasks(target: Target, rows: primitives.QuantizeRows) -> list[Task]:
    def task(output: View, x: View, parameters: View | None, extremes: View | None) -> Task:
        operands = tuple(view and as_rows(view) for view in (output, x, parameters, extremes))
        per_vector = costs.QUANTIZE_VECTOR if parameters else costs.RANGE_VECTOR
        cycles = x.size / target.isa.lanes * per_vector + costs.QUANTIZE_ROW * x.shape[0]
        return Task(
            "quantize_rows", (x.shape[0], 1, 1), operands, Code(), cycles, can_fill_window=False
        )

    count, length = rows.x.shape
    parts = dims.common_divisor(length, target.threads)
    if count != 1 or parts == 1 or dims.is_below(length, costs.FEWEST_SHARED_QUANTIZED):
        return [task(rows.output, rows.x, rows.parameters, None)]
    shape, extremes = (parts, length // parts), View.temporary(FLOAT32, (parts, 2))
    x, output = (view.restrided(shape, (shape[1], 1)) for view in (rows.x, rows.output))
    shared = extremes.restrided((parts, 2 * parts), (0, 1))
    return [
        task(extremes, x, None, None),
        task(output, x, rows.parameters.broadcast(extremes.shape), shared),
    ]


def gather_tasks(target: Target, gather: primitives.Gather) -> list[Task]:
    operands = tuple(as_images([gather.output, gather.x, gather.indices], keep_last=0))
    parameters = RECORDS["Gather"](
        stride=gather.stride * gather.x.dtype.itemsize, limit=gather.limit
    )
    per_element = costs.GATHER_ELEMENT if operands[2].strides[-1] else costs.GATHER_RUN_ELEMENT
    cycles = gather.output.size * per_element
    return [
        Task("gather", operands[0].shape, operands, parameters, cycles, 64, can_fill_window=False)
    ]


def resample_tasks(target: Target, resample: primitives.Resample) -> list[Task]:
    operands = resample.output, *resample.reads()
    shape, lanes = resample.output.shape, target.isa.lanes
    per_pixel = costs.RESAMPLE_PIXEL + costs.RESAMPLE_VECTOR * dims.ceil_divide(shape[3], lanes)
    cycles = math.prod(shape[:3]) * per_pixel
    return [Task("resample", shape, operands, Code(), cycles, lanes)]


def interpolate_tasks(target: Target, p: primitives.Interpolate) -> list[Task]:
    *rows, width, channels = p.output.shape
    operands, lanes = (p.output, p.x, p.starts, p.weights), target.isa.lanes
    if p.axis == 1:
        kernel, window, vectors = "rows", None, dims.ceil_divide(width * channels, lanes)
    else:
        kernel, window, vectors = "columns", Window(), width * dims.ceil_divide(channels, lanes)
    cycles = math.prod(rows) * vectors * p.weights.shape[1] * costs.INTERPOLATE_TAP
    return [Task(f"interpolate_{kernel}", p.output.shape, operands, Code(), cycles, 0, window)]
