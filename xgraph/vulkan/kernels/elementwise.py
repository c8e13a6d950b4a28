"""Kernels in which each thread computes a few neighbouring results on its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from xgraph.ir.dtypes import BOOL, FLOAT32, FLOATS, INT8, INT32, INT64, UINT8
from xgraph.lower.primitives import Gather, Map, Resample
from xgraph.lower.program import Instruction, Program, copy_of
from xgraph.lower.view import Buffer, View, at_least_rank, coalesce
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target
from xgraph.vulkan.spirv import Lanes, Operand

#: One int32 in host memory, which a kernel sets when an index is out of range.
STATUS = View.dense(Buffer("output", 4, -1), INT32, (1,))

KINDS = {FLOAT32: "float", INT32: "int", INT64: "long"}
#: Threads that go down a column before they move along a row, when a kernel transposes.
_DOWN = 8


def each_item(
    target: Target, name: str, count: int, compute: Callable[[Kernel, Operand], None]
) -> Dispatch:
    threads = target.threads(256 if count > 512 * target.cores else 128)
    kernel = Kernel(target, "map", threads)
    kernel.define("item_count", lambda: kernel.size(count))
    kernel.define("compute", lambda item: compute(kernel, item))
    return kernel.dispatch(name, -(-count // threads))


def each_crosswise(
    target: Target,
    name: str,
    sizes: tuple[int, int, int],
    compute: Callable[[Kernel, Operand, Operand, Operand, Operand], None],
) -> Dispatch:
    """Calls `compute(kernel, outer, row, column, valid)` in an order that suits a transposition."""
    outer, rows, columns = sizes
    shape = outer, -(-rows // _DOWN), columns

    def locate(kernel: Kernel, item: Operand) -> None:
        first, band, column = kernel.split(item // _DOWN, shape)
        row = band * _DOWN + item % _DOWN
        compute(kernel, first, row, column, kernel.below(row, rows, _DOWN))

    return each_item(target, name, math.prod(shape) * _DOWN, locate)


def evaluate(
    kernel: Kernel, program: Program, place: Place, result: Sequence[Operand] = ()
) -> Lanes:
    """The program's lanes at a place of its operands."""
    values: list[Lanes] = []
    for instruction in program.instructions:
        if instruction.op == "result":
            lanes = list(result)
        elif instruction.op == "load":
            lanes = kernel.read(program.operands[instruction.value], place)
        elif instruction.op == "constant":
            is_float = instruction.dtype == FLOAT32
            lanes = [
                kernel.number(instruction.value) if is_float else instruction.value
            ] * place.lanes
        else:
            source = KINDS[program.instructions[instruction.args[-1]].dtype]
            operands = zip(*[values[position] for position in instruction.args], strict=True)
            lanes = [_apply(kernel, instruction, source, *lane) for lane in operands]
        values.append(lanes)
    return values[-1]


def _apply(kernel: Kernel, instruction: Instruction, source: str, *args: Operand) -> Operand:
    op, value, x = instruction.op, instruction.value, args[0]
    match op:
        case "narrow" if value in FLOATS:
            return kernel.call(f"round_{value}", x)
        case "narrow" if value in (INT8, UINT8, BOOL):
            return kernel.call("signed_field" if value == INT8 else "unsigned_field", x, 0, 8)
        case "cast":
            return kernel.call(f"cast_{source}_{KINDS[instruction.dtype]}", x)
        case "clamp":
            return kernel.call("clamp_float", x, *value)
        case "where":
            return kernel.call(f"select_{source}", kernel.call("holds", x), *args[1:])
        case "dequantize":
            return kernel.call(
                "multiply_float", kernel.call("cast_int_float", x - value[1]), value[0]
            )
        case "quantize":
            scaled = x if value.scale == 1 else kernel.call("divide_float", x, value.scale)
            return kernel.call("quantize", scaled, *value[1:])
    return kernel.call(f"{op}_{source}", *args)


def as_bits(target: Target, views: Sequence[View]) -> list[View]:
    """Views of one dtype as integers, which move unchanged. Mixed dtypes stay as they are."""
    stored = [target.stored(view) for view in views]
    if len({view.dtype for view in stored}) > 1 or stored[0].dtype.itemsize != 2:
        return stored
    return [view._replace(dtype=np.dtype(np.uint16)) for view in stored]


def _lane_count(target: Target, views: Sequence[View]) -> int:
    return 8 if all(target.stored(view).dtype.itemsize < 4 for view in views) else 4


def elementwise(target: Target, primitive: Map) -> Iterator[Dispatch]:
    program, views = primitive.program, [primitive.output, *primitive.program.operands]
    views = [
        at_least_rank(v, 1) for v in coalesce(as_bits(target, views) if program.is_load else views)
    ]
    lanes, rank = _lane_count(target, views), len(views[0].shape)

    def compute(kernel: Kernel, place: Place) -> None:
        values = evaluate(kernel, program._replace(operands=tuple(views[1:])), place)
        kernel.write(views[0], place, values)

    name = "copy" if program.is_load else "map"
    axis = _transposed_axis(views)
    if axis is None:
        count = -(-views[0].size // lanes)
        yield each_item(
            target, name, count, lambda k, i: compute(k, Place([(i * lanes, rank)], lanes))
        )
        return
    order = [*(i for i in range(rank - 1) if i != axis), axis, rank - 1]
    views = [view.transpose(order) for view in views]
    *outer, rows, columns = views[0].shape

    def at(kernel: Kernel, first: Operand, row: Operand, chunk: Operand, valid: Operand) -> None:
        compute(kernel, Place([(first, rank - 2), (row, 1), (chunk * lanes, 1)], lanes, valid))

    yield each_crosswise(target, name, (math.prod(outer), rows, -(-columns // lanes)), at)


def _transposed_axis(views: Sequence[View]) -> int | None:
    """An axis along which some operand is dense, where it is not along the last."""
    for view in views[1:]:
        if abs(view.strides[-1]) > 1 and view.shape[-1] >= _DOWN and 1 in view.strides:
            axis = view.strides.index(1)
            return axis if view.shape[axis] >= _DOWN else None
    return None


def copy(target: Target, output: View, source: View) -> Dispatch:
    return next(elementwise(target, Map(output, copy_of(source))))


def gather(target: Target, primitive: Gather) -> Iterator[Dispatch]:
    data = as_bits(target, [primitive.output, primitive.x])
    output, x, indices = (at_least_rank(v, 1) for v in coalesce([*data, primitive.indices]))
    takes_rows = indices.strides[-1] == 0 and output.shape[-1] % 4 == primitive.stride % 4 == 0
    lanes = 4 if takes_rows else 1

    def compute(kernel: Kernel, item: Operand) -> None:
        place = Place([(item * lanes, len(output.shape))], lanes)
        index = kernel.read(indices, place._replace(lanes=1))[0]
        position = kernel.call(
            f"wrapped_{KINDS[indices.dtype]}", index, kernel.size(primitive.limit)
        )
        inside = kernel.below(position, primitive.limit)
        shift = kernel.select(inside, position, 0) * kernel.size(primitive.stride)
        kernel.write(output, place, kernel.read(x, place, shift))
        kernel.write(STATUS, Place([(0, 1)], 1, kernel.call("fails", inside)), [1])

    yield each_item(target, "gather", output.size // lanes, compute)


def resample(target: Target, primitive: Resample) -> Iterator[Dispatch]:
    *pixels, channels = primitive.output.shape
    shape = (*pixels, -(-channels // 4))

    def compute(kernel: Kernel, item: Operand) -> None:
        image, row, column, chunk = kernel.split(item, shape)

        def place(y: Operand, x: Operand) -> Place:
            return Place([(image, 1), (y, 1), (x, 1), (chunk * 4, 1)], 4)

        def blend(
            starts: View, weights: View, at: Operand, sample: Callable[[Operand], Lanes]
        ) -> Lanes:
            start, weight = (kernel.read(table, Place([(at, 1)]))[0] for table in (starts, weights))
            ends = sample(start), sample(start + kernel.call("not_equal_float", weight, 0))
            return [kernel.call("interpolate", *pair, weight) for pair in zip(*ends, strict=True)]

        def along_rows(x: Operand) -> Lanes:
            tables = primitive.rows, primitive.row_weights
            return blend(*tables, row, lambda y: kernel.read(primitive.x, place(y, x)))

        lanes = blend(primitive.columns, primitive.column_weights, column, along_rows)
        kernel.write(primitive.output, place(row, column), lanes)

    yield each_item(target, "resample", math.prod(shape), compute)
