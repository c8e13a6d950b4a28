"""Elementwise formulas: straight-line code over float32, int32 and int64 values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xgraph.compiler.lower.view import View
from xgraph.ir import dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32, WIDE, DType
from xgraph.ir.quant import Quant
from xgraph.ops.quantization import quantize_array
from xgraph.value import Value

#: The most views that a formula loads, and the most nodes that it computes.
MAX_OPERANDS = 8
MAX_NODES = 24


class Rounding(NamedTuple):
    """clip(rint(x / scale) + zero_point, low, high), where NaN counts as 0."""

    scale: float
    zero_point: int
    low: int
    high: int


class Instruction(NamedTuple):
    """`op` is the name of a core unary or binary op, or one of these:

    result      what the primitive computed, before its epilogue
    load        operand number `value`, widened to `dtype`
    constant    the number `value`
    narrow      rounds a float to, or wraps an integer into, the storage dtype `value`
    cast        to `dtype`; floats truncate and saturate, NaN gives 0, int64 wraps into int32
    clamp       a float, between the two numbers `value`
    where       args[1] where the int32 args[0] is not 0, else args[2]
    dequantize  float32(x - zero_point) * scale, for `value` (scale, zero_point)
    quantize    to int32, by the `Rounding` in `value`

    Comparisons give an int32 0 or 1. Otherwise arguments and result share a dtype.
    """

    op: str
    dtype: DType
    #: Positions of earlier instructions.
    args: tuple[int, ...] = ()
    value: Any = None


class Formula(NamedTuple):
    """The last value is stored, and narrowed to the output's dtype as by `narrow`."""

    instructions: tuple[Instruction, ...]
    #: Each has the shape of the output.
    operands: tuple[View, ...] = ()

    @property
    def is_load(self) -> bool:
        """Whether it only converts its one operand to the output's dtype, or copies it."""
        return len(self.instructions) == 1 and self.instructions[0].op == "load"

    def with_views(self, change: Callable[[View], View]) -> Formula:
        return Formula(self.instructions, tuple(map(change, self.operands)))


#: The epilogue that does nothing.
PLAIN = Formula((Instruction("result", FLOAT32),))


def copy_of(view: View) -> Formula:
    """When the dtypes match, back ends copy the bits, so that NaN payloads survive."""
    return Formula((Instruction("load", WIDE[view.dtype], (), 0),), (view,))


def rounding(quant: Quant, dtype: DType) -> Rounding:
    return Rounding(float(quant.scale), int(quant.zero_point), *dtypes.integer_range(dtype))


def needed(instructions: Sequence[Instruction], operands: Sequence[View], last: int) -> Formula:
    """The formula that computes instruction number `last` and nothing else.

    Its operands are in the order of their loads.
    """
    live = {last}
    for position in range(last, -1, -1):
        if position in live:
            live.update(instructions[position].args)
    moved = {old: new for new, old in enumerate(sorted(live))}
    kept, views = [], []
    for position in moved:
        op, dtype, args, value = instructions[position]
        if op == "load":
            views.append(operands[value])
            value = len(views) - 1
        kept.append(Instruction(op, dtype, tuple(moved[arg] for arg in args), value))
    return Formula(tuple(kept), tuple(views))


class FormulaWriter:
    """Translates elementwise nodes of one shape. `view_of` gives what they read from memory."""

    def __init__(self, shape: Shape, view_of: Callable[[Value], View]) -> None:
        self.shape, self.view_of = shape, view_of
        self.instructions: list[Instruction] = []
        self.operands: list[View] = []
        self.positions: dict[Value, int] = {}

    def finish(self, result: Value) -> Formula:
        last = self.positions[result]
        # A narrow store does the last narrowing itself.
        if self.instructions[last].op == "narrow" and result.dtype.itemsize < 4:
            last = self.instructions[last].args[0]
        return needed(self.instructions, self.operands, last)

    def emit(self, op: str, dtype: DType, *args: int, value: Any = None) -> int:
        self.instructions.append(Instruction(op, dtype, args, value))
        return len(self.instructions) - 1

    def number(self, number: float, dtype: DType) -> int:
        return self.emit("constant", dtype, value=(float if dtype == FLOAT32 else int)(number))

    def load(self, view: View) -> int:
        self.operands.append(view.broadcast(self.shape))
        return self.emit("load", WIDE[view.dtype], value=len(self.operands) - 1)

    def read(self, value: Value) -> int:
        position = self.positions.get(value)
        if position is None:
            if value.data is not None and value.data.size == 1:
                position = self.number(value.data.item(), WIDE[value.dtype])
            else:
                position = self.load(self.view_of(value))
            self.positions[value] = position
        return position

    def add(self, node: Value) -> None:
        name, dtype = node.op.name, node.dtype
        args = [self.read(operand) for operand in node.inputs]
        if name in _SPECIAL:
            result = _SPECIAL[name](self, node, *args)
        else:
            result = self.emit(name, WIDE[dtype], *args)
            if dtype.itemsize < 4 and dtype != BOOL:
                result = self.emit("narrow", WIDE[dtype], result, value=dtype)
        self.positions[node] = result

    def _parameters(self, value: Value) -> list[int]:
        assert value.quant is not None
        spread = value.quant.spread(value.dims)  # type: ignore[arg-type]
        return [self.load(View.constant(array.astype(FLOAT32))) for array in spread]

    def _quantize(self, node: Value, x: int) -> int:
        assert node.quant is not None
        if node.quant.per_tensor:
            return self.emit("quantize", INT32, x, value=rounding(node.quant, node.dtype))
        scale, zero_point = self._parameters(node)
        whole = self.emit("rint", FLOAT32, self.emit("divide", FLOAT32, x, scale))
        is_number = self.emit("equal", INT32, whole, whole)
        shifted = self.emit("add", FLOAT32, whole, zero_point)
        chosen = self.emit("where", FLOAT32, is_number, shifted, zero_point)
        return self.emit("quantize", INT32, chosen, value=rounding(Quant(1), node.dtype))

    def _dequantize(self, node: Value, x: int) -> int:
        quant = node.inputs[0].quant
        assert quant is not None
        if quant.per_tensor:
            parameters = float(quant.scale), int(quant.zero_point)
            return self.emit("dequantize", FLOAT32, x, value=parameters)
        scale, zero_point = self._parameters(node.inputs[0])
        centered = self.emit("subtract", FLOAT32, self.emit("cast", FLOAT32, x), zero_point)
        return self.emit("multiply", FLOAT32, centered, scale)

    def _clamp(self, node: Value, x: int) -> int:
        bounds = node.attrs["min"], node.attrs["max"]
        if node.quant is None:
            # Rounding the bounds is rounding the result.
            with np.errstate(over="ignore"):
                low, high = map(float, np.array(bounds, FLOAT32).astype(node.dtype))
            return self.emit("clamp", FLOAT32, x, value=(low, high))
        low, high = quantize_array(np.array(bounds), node.quant, node.dtype).tolist()
        op, _, args, before = self.instructions[x]
        if op != "quantize":
            return self._limit(x, int(low), int(high))
        low, high = np.clip([before.low, before.high], low, high).tolist()
        return self.emit("quantize", INT32, *args, value=before._replace(low=low, high=high))

    def _limit(self, x: int, low: int, high: int) -> int:
        floored = self.emit("maximum", INT32, x, self.number(low, INT32))
        return self.emit("minimum", INT32, floored, self.number(high, INT32))

    def _cast(self, node: Value, x: int) -> int:
        source, target = WIDE[node.inputs[0].dtype], node.dtype
        if target == BOOL:
            return self.emit("not_equal", INT32, x, self.number(0, source))
        if source != WIDE[target]:
            x = self.emit("cast", WIDE[target], x)
        if target.itemsize >= 4:
            return x
        if source == FLOAT32 and target not in FLOATS:
            return self._limit(x, *dtypes.integer_range(target))
        return self.emit("narrow", WIDE[target], x, value=target)

    def _bitwise_not(self, node: Value, x: int) -> int:
        ones = 1 if node.dtype == BOOL else 255 if node.dtype == dtypes.UINT8 else -1
        wide = WIDE[node.dtype]
        return self.emit("bitwise_xor", wide, x, self.number(ones, wide))

    def _square(self, node: Value, x: int) -> int:
        wide = WIDE[node.dtype]
        result = self.emit("multiply", wide, x, x)
        return result if wide == node.dtype else self.emit("narrow", wide, result, value=node.dtype)


_SPECIAL: dict[str, Callable[..., int]] = {
    "quantize": FormulaWriter._quantize,
    "dequantize": FormulaWriter._dequantize,
    "clamp": FormulaWriter._clamp,
    "cast": FormulaWriter._cast,
    "bitwise_not": FormulaWriter._bitwise_not,
    "square": FormulaWriter._square,
}
