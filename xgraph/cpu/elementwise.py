"""Tasks for elementwise programs and copies."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from xgraph.cpu.machine import Isa
from xgraph.cpu.records import RECORDS
from xgraph.cpu.task import Reach, Task
from xgraph.ir.dtypes import FLOAT32, FLOATS, INT32, INT64, DType
from xgraph.lower.program import Instruction, Program, copy_of
from xgraph.lower.view import View, at_least_rank

_INSTRUCTION = RECORDS["Instruction"].layout
_CASTS = {
    (INT32, FLOAT32): "from_int32",
    (INT64, FLOAT32): "from_int64",
    (FLOAT32, INT32): "to_int32",
    (FLOAT32, INT64): "to_int64",
    (INT32, INT64): "int32_to_int64",
    (INT64, INT32): "int64_to_int32",
}
#: Cycles for each vector, where that is much more than one.
_CYCLES = {
    **dict.fromkeys(("divide", "sqrt", "rsqrt", "quantize", "sigmoid", "silu"), 5),
    **dict.fromkeys(("exp", "log", "sin", "cos", "tanh", "erf", "softplus", "scaled_elu"), 12),
    **dict.fromkeys(("gelu", "approx_gelu"), 10),
    **dict.fromkeys(("cbrt", "floor_divide", "remainder", "fmod", "arctan2"), 300),
    "power": 25,
}
_LINE = 64

#: A native op, the values that it reads, and its `whole`, `x`, `y` and `z`.
_Op = tuple[str, Sequence[int], tuple[Any, ...]]
_NOTHING = (0, 0.0, 0.0, 0.0)


def map_task(isa: Isa, output: View, program: Program) -> Task:
    """The task keeps the program's shape, so that it can be chained. Operand 1 can be a window."""
    if program.instructions[-1].op == "constant":
        with np.errstate(over="ignore"):
            number = np.array(program.instructions[-1].value, program.instructions[-1].dtype)
            filler = View.constant(number.astype(output.dtype))
        program = copy_of(filler.broadcast(output.shape))
    views: list[Any] = [at_least_rank(view, 3) for view in (output, *program.operands)]
    copies = program.is_load and program.operands[0].dtype == output.dtype
    per_vector = len(views) + sum(_CYCLES.get(i.op, 1) for i in program.instructions)
    if not all(view.has_dense_rows or view.strides[-1] == 0 for view in views):
        per_vector += isa.lanes // 2
    return Task(
        "copy" if copies else "map",
        views[0].shape,
        views,
        b"" if copies else _assemble(isa, program, output.dtype),
        output.size * per_vector / isa.lanes,
        _LINE // output.dtype.itemsize,
        Reach(channelwise=True) if program.operands else None,
        tuple(range(len(views))),
    )


def copy_task(isa: Isa, source: View) -> Task:
    return map_task(isa, View.temporary(source.dtype, source.shape), copy_of(source))


def _narrowing(dtype: DType) -> str:
    return f"narrow_{dtype.name}" if dtype in FLOATS else "narrow_byte"


def _select(program: Program, stored: DType) -> list[_Op]:
    """The native ops that compute a program. Each op's position names its value."""
    ops: list[_Op] = []
    values: list[int] = []
    instructions = program.instructions
    for instruction in instructions:
        op, _, arguments, value = instruction
        args = [values[arg] for arg in arguments]
        if op == "load":
            ops.append(("load", (), (value + 1, 0.0, 0.0, 0.0)))
            if (dtype := program.operands[value].dtype).itemsize < 4:
                ops.append((f"widen_{dtype.name}", (len(ops) - 1,), _NOTHING))
        elif op == "narrow":
            ops.append((_narrowing(value), args, _NOTHING))
            ops.append((f"widen_{value.name}", (len(ops) - 1,), _NOTHING))
        else:
            taken = instructions[arguments[-1]].dtype if arguments else instruction.dtype
            name, numbers = _native(instruction, taken)
            ops.append((name, args, numbers))
        values.append(len(ops) - 1)
    if stored.itemsize < 4:
        ops.append((_narrowing(stored), (len(ops) - 1,), _NOTHING))
    return ops


def _native(instruction: Instruction, taken: DType) -> tuple[str, tuple[Any, ...]]:
    op, dtype, _, value = instruction
    if value is None:
        if op == "cast":
            return _CASTS[taken, dtype], _NOTHING
        plain = taken == FLOAT32 or (op == "where" and taken == INT32)
        return op if plain else f"{op}_int{8 * taken.itemsize}", _NOTHING
    if op == "constant":
        bits = struct.unpack("i", struct.pack("f", value))[0] if dtype == FLOAT32 else value
        return f"constant{8 * dtype.itemsize}", (bits, 0.0, 0.0, 0.0)
    if op == "clamp":
        return op, (0, *value, 0.0)
    if op == "dequantize":
        return op, (value[1], value[0], 0.0, 0.0)
    scale, zero_point, low, high = value
    return op, (zero_point, scale, low - zero_point, high - zero_point)


def _assemble(isa: Isa, program: Program, stored: DType) -> bytes:
    """Gives each value a slot, reusing few of them so that they stay in L1."""
    ops = _select(program, stored)
    last_use: dict[int, float] = {arg: i for i, (_, args, _) in enumerate(ops) for arg in args}
    constants, body = [], []
    slots: list[int] = []
    free: list[int] = []
    count = 0
    for position, (name, args, numbers) in enumerate(ops):
        is_constant = name.startswith("constant")
        if position == len(ops) - 1:
            slot = 0
        elif free and not is_constant:
            slot = free.pop()
        else:
            slot = count = count + 1
        slots.append(slot)
        if is_constant:
            last_use[position] = math.inf
        read = [slots[arg] for arg in args] or [0]
        a, b, c = (*read, read[0], read[0])[:3]
        (constants if is_constant else body).append(
            _INSTRUCTION.pack(isa.ops[name], slot, a, b, c, *numbers)
        )
        free += [slots[arg] for arg in set(args) if last_use[arg] == position]
    return b"".join(constants + body)
