"""Tasks for elementwise formulas and copies."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from xgraph.compiler.lower.formula import Formula, Instruction, copy_of
from xgraph.compiler.lower.view import View, at_least_rank
from xgraph.compiler.records import RECORDS, Code
from xgraph.cpu import costs
from xgraph.cpu.machine import Isa
from xgraph.cpu.primitives import Rotation
from xgraph.cpu.task import Task, Window
from xgraph.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, DType

_INSTRUCTION = RECORDS["Instruction"].layout
_CASTS = {
    (INT32, FLOAT32): "from_int32",
    (INT64, FLOAT32): "from_int64",
    (FLOAT32, INT32): "to_int32",
    (FLOAT32, INT64): "to_int64",
    (INT32, INT64): "int32_to_int64",
    (INT64, INT32): "int64_to_int32",
}
#: One native op for two: by the first, the second, and which of its arguments the first is.
_PAIRS = {
    ("multiply", "add", 0): "multiply_add",
    ("multiply", "add", 1): "multiply_add",
    ("multiply", "subtract", 0): "multiply_subtract",
    ("multiply", "subtract", 1): "subtract_product",
    ("multiply", "multiply_add", 2): "add_products",
    ("multiply", "multiply_subtract", 2): "subtract_products",
    ("subtract", "multiply", 0): "subtract_multiply",
    ("subtract", "square", 0): "subtract_square",
    ("add", "clamp", 0): "add_clamp",
    ("widen_int8", "dequantize", 0): "dequantize_int8",
    ("widen_uint8", "dequantize", 0): "dequantize_uint8",
    ("quantize", "narrow_byte", 0): "quantize_byte",
}
_PAIR_STARTS = {first for first, _, _ in _PAIRS}
#: The native ops that give bools, which are bytes.
_TESTS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_LOGIC = {f"bitwise_{name}_int32": f"bitwise_{name}_bool" for name in ("and", "or", "xor")}
_LINE = 64

#: A native op, the values that it reads, and its `whole`, `x`, `y` and `z`.
_Op = tuple[str, Sequence[int], tuple[Any, ...]]
_NOTHING = (0, 0.0, 0.0, 0.0)
_OPERAND: _Op = "operand", (), _NOTHING
_ONE: _Op = "constant32", [], (1, 0.0, 0.0, 0.0)


def map_task(isa: Isa, output: View, formula: Formula) -> Task:
    """The task keeps the formula's shape, so that it can be chained. Operand 1 can be a window."""
    if formula.instructions[-1].op == "constant":
        with np.errstate(over="ignore"):
            number = np.array(formula.instructions[-1].value, formula.instructions[-1].dtype)
            filler = View.constant(number.astype(output.dtype))
        formula = copy_of(filler.broadcast(output.shape))
    views = [at_least_rank(view, 3) for view in (output, *formula.operands)]
    copies = formula.is_load and formula.operands[0].dtype == output.dtype
    per_vector = len(views) + sum(
        costs.INSTRUCTION_VECTOR.get(i.op, 1) for i in formula.instructions
    )
    if not all(view.has_dense_rows or view.strides[-1] == 0 for view in views):
        per_vector += int(isa.lanes * costs.STRIDED_ELEMENT)
    return Task(
        "copy" if copies else "map",
        views[0].shape,
        tuple(views),
        Code(b"" if copies else _assemble(isa, formula, output.dtype)),
        output.size * per_vector / isa.lanes,
        _LINE // output.dtype.itemsize,
        Window(channelwise=True) if formula.operands else None,
        tuple(range(len(views))),
        is_elementwise=True,
        is_copy=copies,
    )


def copy_task(isa: Isa, source: View) -> Task:
    return map_task(isa, View.temporary(source.dtype, source.shape), copy_of(source))


def rotation_task(isa: Isa, rotation: Rotation) -> Task:
    views = rotation.output, *rotation.reads(), rotation.second_output
    operands = tuple(at_least_rank(view, 3) for view in views)
    return Task(
        "map",
        operands[0].shape,
        operands,
        RECORDS["Instruction"](op=isa.ops["rotate"], result=0, a=1, b=2, c=3, d=4, whole=5),
        rotation.output.size * costs.ROTATION_VECTOR / isa.lanes,
        isa.lanes,
        is_elementwise=True,
        can_fill_window=False,
        label="rotate",
    )


def _narrowing(dtype: DType) -> str:
    return f"narrow_{dtype.name}" if dtype in FLOATS else "narrow_byte"


def _select(formula: Formula, stored: DType) -> list[_Op]:
    """The native ops that compute a formula. Each op's position names its value.

    A bool is always followed by its widening, which is left unused if its readers take bytes.
    """
    ops = [_OPERAND] * (1 + len(formula.operands))
    values: list[int] = []
    instructions = formula.instructions

    def emit(name: str, *args: int) -> int:
        ops.append((name, args, _NOTHING))
        return len(ops) - 1

    def as_bool(value: int) -> int | None:
        return ops[value][1][0] if ops[value][0] == "widen_bool" else None

    for instruction in instructions:
        op, _, arguments, value = instruction
        args = [values[arg] for arg in arguments]
        if op == "load":
            dtype = formula.operands[value].dtype
            values.append(
                emit(f"widen_{dtype.name}", value + 1) if dtype.itemsize < 4 else value + 1
            )
            continue
        if op == "narrow":
            values.append(emit(f"widen_{value.name}", emit(_narrowing(value), *args)))
            continue
        taken = instructions[arguments[-1]].dtype if arguments else instruction.dtype
        name, numbers = _native(instruction, taken)
        gives_bool = name in _TESTS
        if op == "where":
            args[0] = as_bool(args[0]) or emit("nonzero", args[0])
        elif name == "multiply" and args[0] == args[1]:
            name, args = "square", args[:1]
        elif name in _LOGIC and (left := as_bool(args[0])):
            if right := as_bool(args[1]):
                name, args, gives_bool = _LOGIC[name], [left, right], True
            elif op == "bitwise_xor" and ops[args[1]] == _ONE:
                name, args, gives_bool = "not_bool", [left], True
        ops.append((name, args, numbers))
        values.append(emit("widen_bool", len(ops) - 1) if gives_bool else len(ops) - 1)
    if stored == BOOL and as_bool(-1):
        ops.pop()
    elif stored.itemsize < 4:
        emit(_narrowing(stored), values[-1])
    return ops


def _pair_up(ops: list[_Op]) -> list[int]:
    """Merges pairs of ops in place. Returns how often each value is read."""
    uses = [0] * (len(ops) - 1) + [1]
    for position in reversed(range(len(ops))):
        if uses[position]:
            for arg in ops[position][1]:
                uses[arg] += 1
    for position, (name, args, numbers) in enumerate(ops):
        place = 0
        while place < len(args):
            first, inner, given = ops[args[place]]
            if first in _PAIR_STARTS and uses[args[place]] == 1 and (first, name, place) in _PAIRS:
                name, uses[args[place]] = _PAIRS[first, name, place], 0
                args = [*inner, *args[:place], *args[place + 1 :]]
                ops[position] = name, args, numbers if given is _NOTHING else given
            place += 1
    return uses


def _native(instruction: Instruction, taken: DType) -> tuple[str, tuple[Any, ...]]:
    """The native op's name and numbers. `taken` is the dtype of the last argument."""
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


def _assemble(isa: Isa, formula: Formula, stored: DType) -> bytes:
    """Gives each value a slot, reusing few of them so that they stay in L1."""
    ops = _select(formula, stored)
    uses = _pair_up(ops)
    constants, body = [], []
    count = operands = len(formula.operands)
    slots = list(range(len(ops)))
    free: list[int] = []
    for position in range(operands + 1, len(ops)):
        if not uses[position]:
            continue
        name, args, numbers = ops[position]
        if position == len(ops) - 1:
            slot = 0
        elif free and args:
            slot = free.pop()
        else:
            slot = count = count + 1
        slots[position] = slot
        if not args:
            constants.append(_INSTRUCTION.pack(isa.ops[name], slot, 0, 0, 0, 0, *numbers))
            continue
        read = ([slots[arg] for arg in args] * 4)[:4]
        body.append(_INSTRUCTION.pack(isa.ops[name], slot, *read, *numbers))
        for arg in args:
            uses[arg] -= 1
            if not uses[arg] and ops[arg][1]:
                free.append(slots[arg])
    return b"".join(constants + body)
