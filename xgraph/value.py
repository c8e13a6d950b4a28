"""`Value`: a node with every op as a method, and NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from xgraph.errors import Error, MissingAttribute
from xgraph.ir import dims, dtypes
from xgraph.ir.array_pool import ArrayPool
from xgraph.ir.dims import Dim, Symbolic
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.dynamic_size import SizeCondition, UnknownSize, UserDim
from xgraph.ir.naming import Tag, checked_name, on_discard
from xgraph.ir.node import MAX_ELEMENTS, Node, check_limits, op_error
from xgraph.ir.origin import SCOPES
from xgraph.ir.quant import Quant
from xgraph.ops import Ops
from xgraph.ops.indexing import ARANGE, subscript
from xgraph.ops.method import Operand
from xgraph.ops.scatter import At

#: An array that is used again and again, as in a loop, is held once.
_snapshots = ArrayPool()


#: The ufunc behind each operator of an array, and the method of a value on its right.
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}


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


def _snapshot(array: Array, wanted: DType | None) -> Array:
    """A copy in a dtype that graphs hold: its own if possible, else `wanted` if of its kind."""
    if (own := dtypes.CANONICAL.get(array.dtype)) is not None:
        return array.astype(own, "C")
    if not dtypes.is_numeric(array):
        shown = array.item() if array.ndim == 0 else array.dtype
        raise Error(f"expected a value, an array or real numbers, not {shown!r:.60}")
    if wanted is None or (array.dtype.kind == "f") != (wanted in dtypes.FLOATS):
        wanted = dtypes.FLOAT32 if array.dtype.kind == "f" else dtypes.INT64
    if (converted := dtypes.exactly(array, wanted)) is None:
        raise Error(
            f"{array.dtype} data would lose precision as {wanted}; convert it with astype()"
        )
    return np.asarray(converted, order="C")


def _definiteness(operand: Any) -> tuple[bool, ...]:
    """Ranks values above arrays, arrays above Python numbers, and floats above integers."""
    if isinstance(operand, Value):
        return (True, True, True)
    dtype = dtypes.INT64 if isinstance(operand, str | Symbolic) else Value.lift(operand).dtype
    return (
        False,
        dtype in dtypes.FLOATS,
        not isinstance(operand, dtypes.PYTHON_TYPES),
        dtype != np.bool_,
    )


class Value(Node, Ops):
    """A tensor in a graph that is being built or has been built."""

    __slots__ = ()
    __hash__ = object.__hash__

    if TYPE_CHECKING:

        @property
        def inputs(self) -> tuple[Value, ...]: ...

    @property
    def shape(self) -> tuple[UserDim, ...]:
        """The sizes of the axes. The package itself works on `dims`."""
        return UnknownSize.shape(self.dims)

    @property
    def size(self) -> UserDim:
        """The number of elements."""
        return UnknownSize.of(self.element_count)

    @classmethod
    def lift(cls, operand: Any, dtype: DType | None = None, quant: Quant | None = None) -> Value:
        """`operand` as a value; an array is copied into a constant.

        Python numbers, and arrays of a dtype that graphs do not hold, become `dtype`.
        """
        if isinstance(operand, Value):
            if quant is not None:
                raise Error("this is already a value; call quantize() on it")
            return operand
        if isinstance(operand, SizeCondition):
            return cls.lift(operand.truth).astype(dtype or dtypes.BOOL)
        if isinstance(operand, str | Symbolic):
            if dtype is not None and dtype.itemsize == 1:
                raise Error(f"{operand!r} may not fit {dtype}; widen the operand with astype()")
            size = cls.new_range(dims.as_dim(operand), 1, 1).reshape(())
            return size if dtype is None else size.astype(dtype)
        if isinstance(operand, dtypes.PYTHON_TYPES) or (dtype and isinstance(operand, np.number)):
            return cls.new_constant(_snapshots.shared(dtypes.from_python(operand, dtype)), quant)
        array = dtypes.as_array(operand)
        if array.size > MAX_ELEMENTS:
            check_limits(array.shape)
        try:
            return cls.new_constant(_snapshots.shared(_snapshot(array, dtype)), quant)
        except MemoryError:
            raise Error(f"there is no memory to copy {array.nbytes:,} bytes") from None

    @classmethod
    def lift_together(cls, *operands: Any) -> list[Value]:
        """Operands that must share a dtype, which the most definite of them decides."""
        like = cls.lift(max(operands, key=_definiteness))
        return [like.operand(operand) for operand in operands]

    @classmethod
    def new_range(cls, start: Dim, count: Dim, step: Dim) -> Value:
        return cls.apply(ARANGE, span=(start, count, step))

    def operand(self, other: Any) -> Value:
        """`other` as a value to combine with this one: numbers take this one's dtype."""
        if type(other) is Value:
            return other
        dtype = self.real_dtype
        value = self.lift(other, dtype)
        if value.dtype is not dtype and value.dtype != dtype and isinstance(other, np.ndarray):
            assert value.data is not None
            if value.dtype not in dtypes.FLOATS and not self.quant:
                converted = dtypes.exactly(value.data, self.dtype)
                return value if converted is None else self.lift(converted)
        return value

    def named(self, name: str) -> Value:
        """Gives this value a name in the graphs that are built from now on, and returns it."""
        self.draft_tag(Tag(checked_name(name), scopes=SCOPES.get()))
        return self

    def draft_tag(self, tag: Tag) -> None:
        """`tag`, unless the code that gives it is recorded again."""
        earlier = self.tags
        on_discard(lambda: object.__setattr__(self, "tags", earlier))
        self.tag(tag)

    def widened(self) -> Value:
        """Quantized numbers and narrow floats as float32, in which composite ops compute."""
        return self.astype(dtypes.FLOAT32) if self.dtype in dtypes.FLOATS else self.dequantize()

    def quantized_like(self, source: Value, quant: Quant | None) -> Value:
        """The result of a composite op on `source`, quantized if `source` is."""
        if (quant is None) != (source.quant is None):
            raise Error("give the result's parameters as quant= if, and only if, x is quantized")
        return self if quant is None else self.quantize(quant, source.dtype)

    @property
    def T(self) -> Value:
        return self.transpose()

    @property
    def at(self) -> At:
        """`x.at[index].set(v)` is x with v in the place of `x[index]`; see also `add` and `max`."""
        return At(self)

    def __getitem__(self, key: Any) -> Value:
        try:
            return subscript(self, key)
        except Error as error:
            raise op_error("index", error, (self,)) from None

    def __setitem__(self, key: Any, updates: Operand) -> NoReturn:
        raise Error("a value never changes; write x = x.at[index].set(v) for x[index] = v")

    def __iter__(self) -> Iterator[Value]:
        if not self.dims or not isinstance(self.dims[0], int):
            raise Error(f"cannot iterate over {self.signature}: its first size is not fixed")
        return (self[index] for index in range(self.dims[0]))

    def __bool__(self) -> NoReturn:
        raise Error("a value has no truth until the graph runs; use where() to choose")

    def __len__(self) -> int:
        if not self.dims or not isinstance(self.dims[0], int):
            raise Error(
                f"len() needs a fixed first size, which {self.signature} lacks; use shape[0]"
            )
        return self.dims[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        from xgraph.numpy_api.ufuncs import apply_ufunc

        reflected = _REFLECTED.get(ufunc) if method == "__call__" else None
        if reflected and isinstance(inputs[0], np.ndarray | np.generic) and not options:
            # NumPy sends `array + value` here, and an operator never promotes.
            return getattr(self, reflected)(inputs[0])
        return apply_ufunc(ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from xgraph.numpy_api.functions import apply_function

        return apply_function(function, args, kwargs)

    if not TYPE_CHECKING:  # Or checkers would take a value for an array.

        def __array__(self, *args, **kwargs):
            raise Error(
                "a value has no contents until the graph runs, so it cannot become a plain array;"
                " join values with np.stack, or run the graph in a Session"
            )

        @property
        def real(self):
            """Raises an error, because there is no complex dtype."""
            raise MissingAttribute(
                "a value has no real or imag, because there is no complex dtype;"
                " the two parts of a spectrum from rfft or stft are x[..., 0] and x[..., 1]"
            )

        imag = real

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else self.equal(other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else self.not_equal(other)

    def __neg__(self) -> Value:
        return self.negative()

    def __pos__(self) -> Value:
        return self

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
