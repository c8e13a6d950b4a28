"""Splits an epilogue into what a product's kernel does itself, and a formula for the rest."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.compiler.lower.formula import Formula, Instruction, needed
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View
from xgraph.cpu import costs
from xgraph.cpu.records import ACTIVATIONS
from xgraph.ir.dtypes import BFLOAT16, FLOAT32, INT8, UINT8, WIDE, DType


class Epilogue(NamedTuple):
    """A product's epilogue, divided between its kernel and a formula."""

    #: Those of the native record.
    fields: dict[str, float]
    residual: View | None
    #: What the kernel writes: the product's output, or else operand 0 of `rest`.
    output: View
    rest: Formula | None

    @property
    def cycles_per_vector(self) -> int:
        activation = costs.ACTIVATION_VECTOR * bool(self.fields.get("activation"))
        rounding = costs.ROUNDING_VECTOR * bool(self.fields.get("rounds"))
        return costs.EPILOGUE_VECTOR + activation + rounding


class _Cursor:
    """Follows the product's value through instructions that are its only reader."""

    def __init__(self, formula: Formula) -> None:
        self.formula, self.position = formula, 0
        self.readers: dict[int, list[int]] = {}
        for position, instruction in enumerate(formula.instructions):
            for arg in instruction.args:
                self.readers.setdefault(arg, []).append(position)

    def peek(self) -> Instruction | None:
        readers = self.readers.get(self.position, ())
        return self.formula.instructions[readers[0]] if len(readers) == 1 else None

    def take(self, *ops: str) -> Instruction | None:
        instruction = self.peek()
        if instruction is None or instruction.op not in ops:
            return None
        self.position = self.readers[self.position][0]
        return instruction

    def addend(self) -> Instruction | None:
        """What the next instruction adds to the value, if it is an addition."""
        add = self.peek()
        if add is None or add.op != "add":
            return None
        return self.formula.instructions[add.args[add.args[0] == self.position]]

    def loaded(self, instruction: Instruction | None, dtypes: tuple[DType, ...]) -> View | None:
        if instruction is None or instruction.op != "load":
            return None
        view = self.formula.operands[instruction.value]
        return view if view.dtype in dtypes and view.has_dense_rows else None

    def bounds(self) -> tuple[float, float]:
        clamp = self.take("clamp")
        return (-math.inf, math.inf) if clamp is None else clamp.value


def split_epilogue(conv: Conv, bfloat16: bool) -> Epilogue:
    formula, output, integer = conv.epilogue, conv.output, conv.integer
    cursor = _Cursor(formula)
    first = cursor.peek()
    rounds = first is not None and first.op == "quantize" and first.value.scale == 1
    if rounds and integer is not None and integer.row_parameters is None and conv.bias is None:
        fields, residual, dtype = _requantized(cursor, output, float(integer.scale.max()))
        fits = output.dtype == dtype or output.dtype.itemsize == dtype.itemsize == 1
    else:
        reals = (FLOAT32, BFLOAT16) if bfloat16 else (FLOAT32,)
        fields, residual = _real(cursor, reals)
        dtype, fits = FLOAT32, output.dtype in reals
    if fits and cursor.position == len(formula.instructions) - 1:
        return Epilogue(fields, residual, output, None)
    between = View.temporary(dtype, output.shape)
    # The rest reads it first, which makes it the operand that can be a window.
    load = Instruction("load", WIDE[dtype], (), len(formula.operands))
    rewired = [
        i._replace(args=tuple(0 if arg == cursor.position else arg for arg in i.args))
        for i in formula.instructions[1:]
    ]
    last = len(rewired) if cursor.position < len(rewired) else 0
    rest = needed([load, *rewired], [*formula.operands, between], last)
    return Epilogue(fields, residual, between, rest)


def _requantized(
    cursor: _Cursor, output: View, largest_scale: float
) -> tuple[dict[str, float], View | None, DType]:
    """The fields and the residual of an integer sum that is rounded, and its stored dtype."""
    fields, residual = _rounded(cursor)
    rounding = cursor.formula.instructions[cursor.position].value
    # What is left may then be a table from bytes to bytes.
    stays_bytes = output.dtype.itemsize == 1 and len(cursor.formula.operands) == bool(residual)
    real = cursor.peek()
    if (
        not stays_bytes
        and real
        and real.op == "dequantize"
        and real.value[1] == rounding.zero_point
    ):
        cursor.take("dequantize")
        return fields | {"unit": real.value[0]}, residual, FLOAT32
    # The kernels saturate to unsigned bytes, which may be all the clamping that is needed.
    signed = min(rounding.low, rounding.zero_point) < 0
    zero_point = rounding.zero_point + 128 * signed
    fits_int32 = residual is not None or largest_scale < 0.5
    if fits_int32 and (fields["low"], fields["high"]) == (-zero_point, 255 - zero_point):
        fields |= {"low": -math.inf, "high": math.inf}
    fields |= {"zero_point": zero_point, "output_flip": 0x80808080 * signed}
    return fields, residual, INT8 if signed else UINT8


def _real(cursor: _Cursor, dtypes: tuple[DType, ...]) -> tuple[dict[str, float], View | None]:
    residual = cursor.loaded(cursor.addend(), dtypes)
    if residual is not None:
        cursor.take("add")
    low, high = cursor.bounds()
    activation = cursor.take(*ACTIVATIONS)
    number = 0 if activation is None else ACTIVATIONS[activation.op]
    return {"low": low, "high": high, "activation": number}, residual


def _are_ordinary(*scales: float) -> bool:
    """Whether a sum of bytes at two of these scales, over the third, is far from any overflow."""
    return 1e-20 < min(scales) <= max(scales) < min(1e20, 1e5 * min(scales))


def _rounded(cursor: _Cursor) -> tuple[dict[str, float], View | None]:
    def rounding(quantize: Instruction | None, *bounds: float) -> dict[str, float]:
        assert quantize is not None
        scale, zero, low, high = quantize.value
        limits = (low - zero, high - zero)
        if bounds:
            low, high = (min(max(FLOAT32.type(b) / scale, limits[0]), limits[1]) for b in bounds)
            limits = float(low), float(high)
        return {"rounds": 1, "zero_point": zero, "low": limits[0], "high": limits[1]}

    alone = rounding(cursor.take("quantize"))
    start = cursor.position
    own, other = cursor.take("dequantize"), cursor.addend()
    if own and own.value[1] == alone["zero_point"] and other and other.op == "dequantize":
        residual = cursor.loaded(cursor.formula.instructions[other.args[0]], (INT8, UINT8))
        cursor.take("add")
        bounds = cursor.bounds()
        quantize = cursor.take("quantize")
        if (
            quantize
            and residual is not None
            and _are_ordinary(own.value[0], other.value[0], quantize.value.scale)
        ):
            flip = 128 * (residual.dtype == INT8)
            return rounding(quantize, *bounds) | {
                "first_low": alone["low"],
                "first_high": alone["high"],
                "first_scale": own.value[0],
                "residual_flip": flip,
                "residual_zero": other.value[1] + flip,
                "residual_scale": other.value[0],
                "output_scale": quantize.value.scale,
            }, residual
    cursor.position = start
    return alone, None
