"""Numbers and arrays as text that gives the same bits back."""

from __future__ import annotations

import ast
import base64
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xgraph.errors import Error
from xgraph.formats import arrays
from xgraph.ir import dtypes
from xgraph.ir.bits import bits
from xgraph.ir.dtypes import Array, DType

#: Larger arrays are written in base64 or, in the brief form, as a digest.
MAX_LISTED = 32
FLOAT64: DType = np.dtype(np.float64)

#: Whether a hash stands for a large array, or else a function that gives what does.
Brief: TypeAlias = bool | Callable[[Array], object]

_SPECIAL = {"inf": math.inf, "nan": math.nan}


class Misplaced(Error):
    """An error in one part of a line."""

    def __init__(self, where: ast.expr | ast.stmt | ast.keyword, cause: str) -> None:
        super().__init__(cause)
        self.where = where


def number_text(number: Any) -> str:
    """A NumPy scalar, in the fewest digits that tell it from its neighbours."""
    if number.dtype == dtypes.BOOL:
        return str(bool(number))
    if not _is_float(number.dtype):
        return str(int(number))
    if number != number:
        pattern = int(bits(np.asarray(number)))
        usual = int(bits(np.array(math.nan, number.dtype)))
        return "nan" if pattern == usual else f"nan({pattern:#x})"
    wide = np.float32(number) if number.dtype == dtypes.BFLOAT16 else number
    short = float(np.format_float_scientific(wide))
    # Reading goes through float64, and rounding twice can miss.
    return repr(short if number.dtype.type(short) == number else float(number))


def array_text(array: Array, brief: Brief) -> str:
    if array.size <= MAX_LISTED:
        with np.errstate(all="ignore"):
            numbers = ", ".join(map(number_text, array.flat))
        return f"[{numbers}]" if array.ndim else numbers
    if callable(brief):
        return str(brief(array))
    if brief:
        return f"sha256('{short_digest(array)}')"
    return f"base64('{base64.b64encode(b''.join(arrays.stored_chunks(array))).decode()}')"


def short_digest(array: Array) -> str:
    return arrays.digest(array)[:16]


def parse_number(tree: ast.expr, dtype: DType) -> Array:
    """A number as an array of rank 0."""
    number: float
    match tree:
        case ast.Call(ast.Name("nan"), [ast.Constant(int(pattern))], []) if _is_float(dtype):
            array = np.array(pattern % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)
            if pattern >= 256**dtype.itemsize or not np.isnan(array):
                raise Misplaced(tree, f"these are not the bits of a NaN in {dtype}")
            return array
        case ast.UnaryOp(ast.USub(), operand):
            number = -_magnitude(operand)
        case ast.UnaryOp(ast.UAdd(), operand) | operand:
            number = _magnitude(operand)
    try:
        if _is_float(dtype):
            array = np.array(float(number)).astype(dtype)
            fits = math.isinf(array) == math.isinf(number)
        else:
            low, high = (0, 1) if dtype == dtypes.BOOL else dtypes.integer_range(dtype)
            fits = low <= number <= high and number == int(number)
            array = np.array(int(number) if fits else 0).astype(dtype)
    except OverflowError:
        fits = False
    if not fits:
        raise Misplaced(tree, f"this number does not fit {dtype}")
    return array


def parse_array(tree: ast.expr, shape: tuple[int, ...], dtype: DType) -> Array:
    match tree:
        case ast.Call(ast.Name("base64"), [ast.Constant(str(text))], []):
            try:
                return arrays.from_stored(base64.b64decode(text, validate=True), shape, dtype)
            except (ValueError, Error) as error:
                raise Misplaced(tree, f"bad base64 data: {error}") from None
        case ast.Call(ast.Name("sha256")):
            raise Misplaced(
                tree, "the brief form and the digest form cannot load: no earlier line has this"
            )
    numbers = _elements(tree, shape, dtype)
    return np.array(numbers, dtype).reshape(shape)


def _elements(tree: ast.expr, shape: tuple[int, ...], dtype: DType) -> list[Array]:
    """The numbers of a flat list, or of lists nested as in `shape`."""
    items = tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree]
    nested = len(shape) > 1 and any(isinstance(item, ast.List | ast.Tuple) for item in items)
    if len(items) != (count := shape[0] if nested else math.prod(shape)):
        raise Misplaced(tree, f"expected {count} items here, not {len(items)}")
    if nested:
        return [number for item in items for number in _elements(item, shape[1:], dtype)]
    return [parse_number(item, dtype) for item in items]


def _magnitude(tree: ast.expr) -> float:
    match tree:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Name(name) if name in _SPECIAL:
            return _SPECIAL[name]
    raise Misplaced(tree, "expected a number")


def _is_float(dtype: DType) -> bool:
    return dtype in dtypes.FLOATS or dtype == FLOAT64
