"""Tasks for float products with fewer multiplications; see native/cpu/kernels/crossed.c."""

from __future__ import annotations

import math

from xgraph import _native
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import crossed_weights, gemm
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.packing import Layout
from xgraph.cpu.records import PLACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, nbytes
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, Array

#: Three terms take two multiplications, at best.
SHARE_OF_PRODUCTS = 2 / 3


def takes(target: Target, conv: Conv) -> bool:
    return _has_shape(target, conv) and bool(_measures(target, conv))


def _has_shape(target: Target, conv: Conv) -> bool:
    weights = conv.weights
    if not weights.is_constant or len(weights.shape) > 4 or conv.picks or conv.groups > 1:
        return False
    _, height, width, depth = weights.fixed_shape
    return (
        weights.dtype == conv.x.dtype == FLOAT32
        and (width == 1 or gemm.merges_taps(conv))
        and (height == 1 or width * depth % target.isa.lanes == 0)
        and height * width * depth <= _native.MAX_CROSSED_TERMS
    )


def suits(target: Target, conv: Conv) -> bool:
    if not target.isa.has_idle_adders or target.bfloat16 or not _has_shape(target, conv):
        return False
    columns, *taps = conv.weights.fixed_shape
    terms = math.prod(taps)
    plain = terms * dims.ceil_divide(columns, target.isa.lanes) * costs.PLAIN_PRODUCT_VECTOR
    return (
        sum(_cycles_per_row(target, terms, columns)) < plain
        and _has_rows_enough(target, conv)
        and bool(_measures(target, conv))
    )


def _has_rows_enough(target: Target, conv: Conv) -> bool:
    """A size that may change plays no part, so that weights are packed once for every size."""
    if target.one_shape:
        is_small = conv.weights.size < costs.FEWEST_SHARED_CROSSED_WEIGHTS
        if target.threads > 1 and is_small:
            return math.prod(conv.output.shape[-3:-1]) >= costs.FEWEST_SHARED_CROSSED_ROWS
        return math.prod(conv.output.shape[-3:-1]) >= costs.FEWEST_CROSSED_ROWS
    is_image = any(node.op.name == "conv2d" for node in conv.nodes)
    return is_image or conv.weights.size >= costs.FEWEST_CROSSED_WEIGHTS


def _cycles_per_row(target: Target, terms: int, columns: int) -> tuple[float, float]:
    """For preparing it, and for multiplying it."""
    groups, vectors = (dims.ceil_divide(n, target.isa.lanes) for n in (terms, columns))
    # A panel of one vector is bound by its loads.
    products = groups * target.isa.lanes * (vectors + vectors % 2 / 2)
    return (
        groups * costs.CROSSED_INPUT_VECTOR + costs.CROSSED_ROW,
        products * costs.CROSSED_PRODUCT_VECTOR + vectors * costs.CROSSED_OUTPUT_VECTOR,
    )


def _matrix(conv: Conv) -> Array:
    return conv.weights.array().reshape(conv.weights.fixed_shape[0], -1)


def _measures(target: Target, conv: Conv) -> list[Array]:
    def make() -> list[Array]:
        return crossed_weights.measure(_matrix(conv), target.isa.lanes)

    return list(target.weights.derived(conv.weights, ("crossed measures",), make))


def crossed_tasks(target: Target, conv: Conv, epilogue: Epilogue) -> list[Task]:
    lanes, shape = target.isa.lanes, conv.weights.fixed_shape
    layout = Layout("float32", 2 * lanes, merged=True)
    columns, gains, least_fill = _measures(target, conv)

    def make() -> list[Array]:
        panels = dims.ceil_divide(shape[0], layout.panel)
        packed = target.weights.allocate((panels, len(gains), layout.panel), FLOAT32)
        crossed_weights.pack(_matrix(conv), columns, packed)
        return [packed]

    weights = View.constant(target.weights.derived(conv.weights, ("crossed",), make)[0])
    x = gemm.read_input(target, conv, layout._replace(merged=shape[2] > 1))
    rows = dims.product(conv.output.shape[:-1])
    preparing, multiplying = _cycles_per_row(target, len(gains), shape[0])
    cycles = rows * (preparing + multiplying + shape[0] / lanes * epilogue.cycles_per_vector)
    operands = epilogue.output, x.view, weights, conv.bias, epilogue.residual, None, None
    slide = {name: x.fields[name] for name in ("stride_y", "stride_x", "tap_rows", "dilation_y")}
    task = Task(
        "crossed",
        conv.output.shape,
        (*operands, View.constant(columns), View.constant(gains)),
        RECORDS["Crossed"](
            **epilogue.fields, **slide, words=layout.words(shape), least_fill=least_fill.item()
        ),
        dims.larger(cycles, nbytes(weights) / costs.BYTES_PER_CYCLE),
        layout.panel,
        x.window,
        x.pixelwise,
        residual_position=PLACES["RESIDUAL"],
        has_panels=True,
        reuses_panels=True,
        weight_bytes=nbytes(weights),
        shared_cycles=rows * preparing,
        source=x.source,
    )
    return [task]
