"""`Value`: a node with every op as a method, and NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Node, op_error
from xgraph.ir.quant import Quant
from xgraph.ops import Ops
from xgraph.ops.indexing import ARANGE, subscript
from xgraph.ops.method import Operand


def _operator(name: str) -> Callable[[Value, Operand], Value]:
    function: Callable[[Value, Operand], Value] = getattr(Ops, name)
    return function


def _reflected(name: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        try:
            return _operator(name)(self.operand(other), self)
        except Error as error:
            raise op_error(name, error, (other, self)) from None

    return operator


class Value(Node, Ops):
    """A tensor in a graph that is being built or has been built."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `array + value` call our reflected operator.
    __hash__ = object.__hash__

    if TYPE_CHECKING:

        @property
        def inputs(self) -> tuple[Value, ...]: ...

    @classmethod
    def lift(cls, operand: Any, dtype: DType | None = None, quant: Quant | None = None) -> Value:
        """`operand` as a value; an array is copied into a constant.

        Python numbers, and arrays of a dtype that graphs do not hold, become `dtype`.
        """
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, str):
            size = cls.new_range(dims.as_dim(operand), 1, 1).reshape(())
            return size if dtype is None else size.astype(dtype)
        if isinstance(operand, bool | int | float | list | tuple) or (
            dtype and isinstance(operand, np.number)
        ):
            return cls.new_constant(dtypes.from_python(operand, dtype), quant)
        array = np.asarray(operand)
        known = dtypes.BY_NAME.get(array.dtype.name)
        if known is not None:
            return cls.new_constant(np.array(array, known, order="C"), quant)
        if dtype is None or (array.dtype.kind == "f") != (dtype in dtypes.FLOATS):
            dtype = dtypes.FLOAT32 if array.dtype.kind == "f" else dtypes.INT64
        converted = dtypes.exactly(array, dtype)
        if converted is None:
            raise Error(
                f"{array.dtype} data would lose precision as {dtype}; convert it with astype()"
            )
        return cls.new_constant(converted, quant)

    @classmethod
    def new_range(cls, start: Dim, count: Dim, step: Dim) -> Value:
        return cls.apply(ARANGE, span=(start, count, step))

    def operand(self, other: Any) -> Value:
        """`other` as a value to combine with this one: numbers take this one's dtype."""
        if type(other) is Value:
            return other
        value = self.lift(other, self.real_dtype)
        if isinstance(other, np.ndarray) and value.dtype != self.real_dtype:
            assert value.data is not None
            if value.dtype not in dtypes.FLOATS and not self.quant:
                converted = dtypes.exactly(value.data, self.dtype)
                return value if converted is None else self.new_constant(converted)
        return value

    def quantized_like(self, source: Value, quant: Quant | None) -> Value:
        """The result of a composite op on `source`, quantized if `source` is."""
        if (quant is None) != (source.quant is None):
            raise Error("give the result's parameters as quant= if, and only if, x is quantized")
        return self if quant is None else self.quantize(quant, source.dtype)

    @property
    def T(self) -> Value:
        return self.transpose()

    def __getitem__(self, key: Any) -> Value:
        try:
            return subscript(self, key)
        except Error as error:
            raise op_error("index", error, (self,)) from None

    def __iter__(self) -> Iterator[Value]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise Error(f"cannot iterate over {self.signature}: its first size is not fixed")
        return (self[index] for index in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise Error("a value has no truth until the graph runs; use where() to choose")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error("a value has no contents until the graph runs; use xgraph's ops, not NumPy's")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else self.equal(other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else self.not_equal(other)

    def __neg__(self) -> Value:
        return self.negative()

    def __abs__(self) -> Value:
        return self.abs()

    def __invert__(self) -> Value:
        return self.bitwise_not()

    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift"), _reflected("right_shift")
