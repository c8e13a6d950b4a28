"""What flows between ONNX nodes, and its conversion to what a rule's annotations ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any, TypeAlias

import numpy as np

from xgraph import reference
from xgraph.compiler.rewrite.computed_sizes import shape_in
from xgraph.compiler.rewrite.sizes import numbers_in, sizes_in
from xgraph.errors import Error
from xgraph.formats.foreign import relabelled
from xgraph.formats.onnx.float64 import UNSUPPORTED, Float64, is_float64
from xgraph.formats.onnx.packed import Packed
from xgraph.formats.onnx.tensors import graph_dtype
from xgraph.graph import in_order
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import Array
from xgraph.ir.node import INPUT
from xgraph.ops.control import found_count, found_offset
from xgraph.value import Value

#: A value, a sequence of them, a tensor of a dtype that graphs lack, or None if left out.
Operand: TypeAlias = Value | list[Value] | Packed | Array | Float64 | None
#: A sequence. It is a list if import knows its length.
Items: TypeAlias = list[Value] | Packed
#: Sizes that may be negative.
Offsets: TypeAlias = Shape
#: Floats that are not negative, and may be computed from sizes or found by a run.
Numbers: TypeAlias = tuple[Number, ...]
#: The sizes that operators leave no choice for, by the name of the dimension. Rules add to it.
FixedSizes: TypeAlias = dict[str, int]
#: The positions of each input and output of a node that the model declares with one shape.
Alike: TypeAlias = set[tuple[int, int]]
#: A subgraph, as a function from its inputs to its outputs.
Body: TypeAlias = Callable[[Sequence[Operand]], list[Operand]]


class NotConstant(Error):
    """An operand decides the graph's structure, but is known only once the graph runs."""

    def __init__(self, value: Value, what: str = "an operand") -> None:
        super().__init__(f"{what} must be known before the model runs")
        self.value = value


def lift(array: Array) -> Operand:
    return Value.new_constant(array) if array.dtype in dtypes.ANY else array


def labelled(operand: Any) -> Value:
    if is_float64(operand):
        raise Error(UNSUPPORTED)
    if isinstance(operand, np.ndarray):
        graph_dtype(operand.dtype)
    if isinstance(operand, list | Packed):
        raise Error("expected a tensor, not a sequence")
    if not isinstance(operand, Value):
        raise Error(f"expected a tensor, not a {type(operand).__name__}")
    return operand


def plain(operand: Any) -> Value:
    """The operand with float32 for its floats, and with integers that stand for themselves."""
    value = relabelled(labelled(operand), None)
    if value.dtype not in dtypes.FLOATS or value.dtype == dtypes.FLOAT32:
        return value
    if value.data is None:
        return value.astype(dtypes.FLOAT32)
    return Value.new_constant(value.data.astype(dtypes.FLOAT32))


def _weights(operand: Any) -> Value:
    value = labelled(operand)
    return plain(value) if value.data is None else relabelled(value, None)


def constant(operand: Any) -> Array:
    """The elements of an attribute, or of an operand that constants alone decide."""
    if isinstance(operand, Float64):
        raise Error(UNSUPPORTED)
    if not isinstance(operand, Value):
        return np.asarray(operand)
    if operand.data is not None:
        return operand.data
    contents: dict[Value, Any] = {}
    for value in in_order([], [operand]) if operand.owner is None else [operand]:
        spans = [item for item in value.attrs.values() if type(item) is tuple]
        if value.owner is not None or value.op is INPUT or not all(map(dims.is_static, spans)):
            raise NotConstant(operand)
        contents[value] = reference.evaluate(value, [contents[x] for x in value.inputs])
    return np.asarray(contents[operand])


def _elements(operand: Any, kinds: str) -> list[Any]:
    array = constant(operand)
    if array.size and array.dtype.kind not in kinds:
        raise Error(f"expected {'numbers' if 'f' in kinds else 'integers'}, not {array.dtype}")
    return array.ravel().tolist()


def _integers(operand: Any) -> tuple[int, ...]:
    return tuple(map(int, _elements(operand, "iub")))


def _floats(operand: Any) -> tuple[float, ...]:
    return tuple(map(float, _elements(operand, "iufV")))  # NumPy's kind for bfloat16 is V.


def shape(operand: Any, find: Callable[[Value], Dim] = found_count) -> Shape:
    """`find` makes a size of each element that only a run computes."""
    computed = isinstance(operand, Value) and (operand.data is None or operand.dtype.kind == "f")
    sizes = sizes_in(operand) if computed else None
    if sizes is not None:
        return tuple(sizes.flat)
    try:
        return _integers(operand)
    except NotConstant:
        if (found := shape_in(plain(operand), find)) is None:
            raise
        return found


def numbers(operand: Any) -> Numbers:
    computed = numbers_in(operand) if isinstance(operand, Value) else None
    if computed is not None:
        return tuple(computed.flat)
    try:
        return _floats(operand)
    except NotConstant:
        # A run finds only whole sizes. Two of them hold any float32 from 2^-16 up exactly.
        value, unit = plain(operand).astype(dtypes.FLOAT32), 2.0**39
        parts = value.floor(), (value - value.floor()) * unit
        wholes, fractions = (shape(part.astype(dtypes.INT64)) for part in parts)
        return tuple(w + f / unit for w, f in zip(wholes, fractions, strict=True))


def _single(convert: Callable[[Any], tuple[Any, ...]]) -> Callable[[Any], Any]:
    def single(operand: Any) -> Any:
        if len(items := convert(operand)) != 1:
            raise Error(f"expected one number, not {len(items)}")
        return items[0]

    return single


def _instance(kind: type | UnionType, what: str) -> Callable[[Any], Any]:
    def check(operand: Any) -> Any:
        if not isinstance(operand, kind):
            raise Error(f"expected {what}")
        return operand

    return check


dim: Callable[[Any], Dim] = _single(shape)

CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "Value": plain,
    "Labelled": labelled,
    "Weights": _weights,
    "Operand": lambda operand: operand,
    "FixedSizes": _instance(dict, "sizes"),
    "Alike": _instance(set, "positions"),
    "Items": _instance(list | Packed, "a sequence"),
    "Body": _instance(Callable, "a graph"),  # type: ignore[arg-type]
    "Array": constant,
    "Shape": shape,
    "Offsets": lambda operand: shape(operand, found_offset),
    "Dim": dim,
    "Ints": _integers,
    "Floats": _floats,
    "Numbers": numbers,
    "int": _single(_integers),
    "float": _single(_floats),
    "bool": lambda operand: bool(_single(_integers)(operand)),
    "str": _instance(str, "a string"),
    "tuple[str, ...]": _instance(tuple, "strings"),
}
