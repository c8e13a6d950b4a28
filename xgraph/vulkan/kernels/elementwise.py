"""Elementwise formulas, alone and as epilogues."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from xgraph.compiler.lower.formula import Formula, Instruction, Rounding, copy_of
from xgraph.compiler.lower.primitives import Map, Primitive
from xgraph.compiler.lower.view import View, at_least_rank, coalesce
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import BOOL, FLOAT32, FLOATS, INT8, UINT8
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.items import BAND_ROWS, each_crosswise, each_item
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS, rounded


def evaluate(
    kernel: Kernel,
    formula: Formula,
    place: Place,
    result: Sequence[Operand] = (),
    known: Mapping[View, Lanes] | None = None,
) -> Lanes:
    """The formula's lanes at a place of its operands. Those that are `known` are not read."""
    values: list[Lanes] = []
    for instruction in formula.instructions:
        if instruction.op == "result":
            lanes = list(result)
        elif instruction.op == "load":
            view = formula.operands[instruction.value]
            lanes = known[view] if known and view in known else kernel.read(view, place)
        elif instruction.op == "constant":
            is_float = instruction.dtype == FLOAT32
            lanes = [
                kernel.number(instruction.value) if is_float else instruction.value
            ] * place.lanes
        elif instruction.op == "narrow" and instruction.value in FLOATS:
            lanes = rounded(kernel, instruction.value, values[instruction.args[0]])
        elif instruction.op == "gelu" and result and kernel.target.half:
            # The product's rounded operands have cost more digits than this does.
            lanes = kernel.lanewise("rough_gelu_float", values[instruction.args[0]])
        else:
            source = KINDS[formula.instructions[instruction.args[-1]].dtype]
            operands = zip(*[values[position] for position in instruction.args], strict=True)
            lanes = [_apply(kernel, instruction, source, *lane) for lane in operands]
        values.append(lanes)
    return values[-1]


def _apply(kernel: Kernel, instruction: Instruction, source: str, *args: Operand) -> Operand:
    op, value, x = instruction.op, instruction.value, args[0]
    match op:
        case "narrow" if value in (INT8, UINT8, BOOL):
            return kernel.call("signed_field" if value == INT8 else "unsigned_field", x, 0, 8)
        case "cast":
            return kernel.call(f"cast_{source}_{KINDS[instruction.dtype]}", x)
        case "clamp":
            return kernel.call("clamp_float", x, *value)
        case "where":
            return kernel.call(f"select_{source}", kernel.call("holds", x), *args[1:])
        case "dequantize":
            scale, zero_point = map(kernel.parameter, value)
            return kernel.call(
                "multiply_float", kernel.call("cast_int_float", x - zero_point), scale
            )
        case "quantize":
            return quantized(kernel, x, value)
    return kernel.call(f"{op}_{source}", *args)


def quantized(kernel: Kernel, x: Operand, rounding: Rounding) -> Operand:
    scale, zero_point, *ends = rounding
    if not 2**-40 < scale < 2**40:
        x, scale = kernel.call("divide_float", x, scale), 1.0
    low, high = (float((end - zero_point) * scale) for end in ends)
    if low == 0:
        x = kernel.call("rectified", x, kernel.parameter(high))
    else:
        x = kernel.call("saturated", x, kernel.parameter(low), kernel.parameter(high))
    if scale != 1:
        x = kernel.call("byte_quotient", x, kernel.parameter(scale), kernel.parameter(1 / scale))
    return kernel.call("nearest_integer", x) + kernel.parameter(zero_point)


@attrs.define(eq=False)
class Followed(Primitive):
    """A primitive whose kernel also computes a map of each result, as it writes that."""

    first: Primitive
    map: Map
    #: The map's one operand that is not constant. It is all of the first's buffer, in order.
    source: View
    #: Whether the first's own result is still needed.
    is_read: bool

    def reads(self) -> list[View]:
        return self.first.reads() + [view for view in self.map.reads() if view != self.source]

    def writes(self) -> list[View]:
        return [self.first.output] * self.is_read + [self.output]

    @property
    def flops(self) -> Dim:
        return self.first.flops + self.map.flops

    def write(self, kernel: Kernel, view: View, place: Place, lanes: Sequence[Operand]) -> None:
        """Stands in for `Kernel.write` to the first's buffer."""
        if self.is_read:
            kernel.store(view, place, lanes)
        for offset, valid, run in kernel.runs(view, place, lanes):
            at = Place([(offset, len(self.source.shape))], len(run), valid)
            values = evaluate(kernel, self.map.formula, at, known={self.source: run})
            kernel.write(self.output, at, values)


def as_bits(target: Target, views: Sequence[View]) -> list[View]:
    """Views of one dtype as integers, which move unchanged. Mixed dtypes stay as they are."""
    stored = [target.stored(view) for view in views]
    if len({view.dtype for view in stored}) > 1 or stored[0].dtype.itemsize != 2:
        return stored
    return [view._replace(dtype=np.dtype(np.uint16)) for view in stored]


def _lane_count(target: Target, views: Sequence[View]) -> int:
    return 8 if all(target.stored(view).dtype.itemsize < 4 for view in views) else 4


def elementwise(target: Target, primitive: Map) -> Iterator[Dispatch]:
    formula, views = primitive.formula, [primitive.output, *primitive.formula.operands]
    views = [
        at_least_rank(v, 1) for v in coalesce(as_bits(target, views) if formula.is_load else views)
    ]
    lanes, rank = _lane_count(target, views), len(views[0].shape)

    def compute(kernel: Kernel, place: Place) -> None:
        values = evaluate(kernel, formula._replace(operands=tuple(views[1:])), place)
        kernel.write(views[0], place, values)

    name = "copy" if formula.is_load else "map"
    axis = _transposed_axis(views)
    if axis is None:
        count = ceil_divide(views[0].size, lanes)
        yield each_item(
            target, name, count, lambda k, i: compute(k, Place([(i * lanes, rank)], lanes))
        )
        return
    order = [*(i for i in range(rank - 1) if i != axis), axis, rank - 1]
    views = [view.transpose(order) for view in views]
    *outer, rows, columns = views[0].shape

    def at(kernel: Kernel, first: Operand, row: Operand, chunk: Operand, valid: Operand) -> None:
        compute(kernel, Place([(first, rank - 2), (row, 1), (chunk * lanes, 1)], lanes, valid))

    yield each_crosswise(target, name, (math.prod(outer), rows, ceil_divide(columns, lanes)), at)


def _transposed_axis(views: Sequence[View]) -> int | None:
    """An axis along which some operand is dense, where it is not along the last."""
    for view in views[1:]:
        is_wide = not dims.is_below(view.shape[-1], BAND_ROWS)
        if view.strides[-1] not in (-1, 0, 1) and is_wide and 1 in view.strides:
            axis = view.strides.index(1)
            return None if dims.is_below(view.shape[axis], BAND_ROWS) else axis
    return None


def copy(target: Target, output: View, source: View) -> Dispatch:
    return next(elementwise(target, Map(output, copy_of(source))))
