"""Softmax, normalization and dynamic quantization, which rewrite a row from its statistics."""

from __future__ import annotations

import math
from collections.abc import Iterator

from xgraph.lower.primitives import Normalize, QuantizeRows
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target, power_of_two
from xgraph.vulkan.spirv import Operand


def rows(target: Target, primitive: Normalize | QuantizeRows) -> Iterator[Dispatch]:
    x = primitive.x
    count, length = math.prod(x.shape[:-1]), x.shape[-1]
    chunks = max(-(-length // 4), 1)
    each = 1 if count * chunks <= 1024 * target.cores else 4
    sharers = target.threads(min(power_of_two(2 * -(-chunks // each) - 1), 1024))
    threads, unroll = target.threads(max(sharers, 128)), min(-(-chunks // sharers), 4)
    kind = primitive.kind if isinstance(primitive, Normalize) else "quantize"
    kernel = Kernel(target, f"rows_{kind}", threads, SHARERS=sharers, UNROLL=unroll)

    def place(row: Operand, column: Operand) -> Place:
        inside = kernel.below(column, length, 4 * sharers * unroll)
        return Place([(row, len(x.shape) - 1), (column, 1)], 4, inside)

    kernel.define("row_count", lambda: kernel.size(count))
    kernel.define("row_length", lambda: kernel.size(length))
    kernel.define("load", lambda row, column: kernel.read(x, place(row, column)))

    @kernel.hook
    def store(row: Operand, column: Operand, lanes: list[Operand]) -> None:
        at = place(row, column)
        if isinstance(primitive, QuantizeRows):
            lanes = [kernel.call("cast_float_int", lane) for lane in lanes]
        else:
            for op, vector in ("multiply", primitive.weight), ("add", primitive.bias):
                if vector is not None:
                    operands = kernel.read(vector, at._replace(coordinates=[(column, 1)]))
                    lanes = [kernel.op(op, *pair) for pair in zip(lanes, operands, strict=True)]
        kernel.write(primitive.output, at, lanes)

    if isinstance(primitive, Normalize):
        kernel.define("epsilon", lambda: primitive.eps)
    else:

        @kernel.hook
        def store_parameters(row: Operand, *parameters: Operand) -> None:
            kernel.write(primitive.parameters, Place([(row, 1), (0, 1)], 2), parameters)

    yield kernel.dispatch(kind, -(-count // (threads // sharers)))
