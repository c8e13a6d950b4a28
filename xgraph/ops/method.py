"""What op definitions share: the method descriptor, and checks of operands and arguments."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar, overload

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints, Node, op_error

if TYPE_CHECKING:
    import numpy.typing as npt

    from xgraph.value import Value

Operand: TypeAlias = "Value | npt.ArrayLike | dims.Symbolic | Sequence[Operand]"
Axes: TypeAlias = int | Sequence[int] | None
DimLike: TypeAlias = Dim | str
Pair: TypeAlias = int | Sequence[int]

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class method(Generic[P, R]):
    """Makes `f(x, ...)` callable as `x.f(...)` and `builder.f(x, ...)`, and names it in errors."""

    def __init__(self, function: Callable[Concatenate[Value, P], R]) -> None:
        @functools.wraps(function)
        def named(*args: Any, **kwargs: Any) -> R:
            try:
                return function(*args, **kwargs)
            except Error as error:
                operands = [
                    *(args[0] if isinstance(args[0], list) else ()),
                    *args,
                    *kwargs.values(),
                ]
                raise op_error(function.__name__, error, operands) from None
            except TypeError:
                if (mismatch := _mismatch(function, args, kwargs)) is None:
                    raise
                raise op_error(function.__name__, mismatch, args) from None

        self.function = named
        self.__doc__ = function.__doc__

    @overload
    def __get__(self, instance: Value, owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Callable[Concatenate[Operand, P], R]: ...
    def __get__(self, instance: Any, owner: type) -> Callable[..., R]:
        if instance is None:
            return self.function
        if isinstance(instance, Node):
            return MethodType(self.function, instance)
        bound: Callable[..., R] = instance._bind(self.function)
        return bound


def _mismatch(function: Callable[..., Any], args: Any, kwargs: Any) -> Error | None:
    """Why the function cannot be called with these arguments, if it cannot."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return Error(f"{error}; its parameters are {', '.join(signature.parameters)}")
    return None


def partial_method(
    function: Callable[Concatenate[T, Value, P], R], first: T, name: str, doc: str
) -> method[P, R]:
    """The method that is `function` with its first argument filled in."""
    applied: Any = functools.partial(function, first)
    applied.__name__, applied.__doc__ = name, doc
    return method(applied)


def integer(number: Any, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise Error(f"{what} must be an integer, not {number!r:.60}") from None


def real(number: Any, what: str) -> float:
    try:
        return float(number)
    except (TypeError, ValueError):
        raise Error(f"{what} must be a number, not {number!r:.60}") from None


def both(setting: Any) -> tuple[Any, ...]:
    """A (height, width) setting that may be given once for the two."""
    single = isinstance(setting, str) or not isinstance(setting, Iterable)
    return (setting, setting) if single else tuple(setting)


def pair(numbers: Pair, what: str) -> tuple[int, int]:
    """A positive (height, width) setting, from one number or two."""
    result = tuple(integer(item, what) for item in both(numbers))
    check_pair(result, what)
    return result[0], result[1]


def check_pair(numbers: Ints, what: str) -> None:
    if len(numbers) != 2 or not all(0 < number < 1 << 31 for number in numbers):
        raise Error(f"{what} must be two positive integers (height, width), not {numbers}")


def axis_of(axis: Any, rank: int) -> int:
    index = integer(axis, "axis")
    if not -rank <= index < rank:
        raise Error(f"axis {index} is out of range for rank {rank}")
    return index % rank


def axes_of(axes: Axes, rank: int) -> Ints:
    """Sorted non-negative axes; None means all of them."""
    if axes is None:
        return tuple(range(rank))
    result = sorted(
        axis_of(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])
    )
    if len(set(result)) != len(result):
        raise Error(f"axes {axes} repeat an axis")
    return tuple(result)


def slice_axis(x: Value, axis: int, first: Dim, count: Dim, step: int = 1) -> Value:
    """`x.slice` on one axis."""
    spans: list[tuple[Dim, Dim, int]] = [(0, size, 1) for size in x.dims]
    spans[axis_of(axis, x.ndim)] = first, count, step
    return x.slice(*zip(*spans, strict=True))


def check_axis(axis: int, rank: int) -> None:
    if not 0 <= axis < rank:
        raise Error(f"axis {axis} is out of range for rank {rank}")


def check_rank(x: Node, rank: int, what: str) -> None:
    if x.ndim != rank:
        raise Error(f"{what} must have rank {rank}, not {x.ndim}")


def check_image(x: Node) -> None:
    check_rank(x, 4, "the input [batch, height, width, channels]")


def check_size(actual: Dim, expected: Dim, what: str) -> None:
    if dims.differ(actual, expected):
        raise Error(f"{what} must be {expected}, not {actual}")


def check_choice(choice: str, choices: Iterable[str], what: str) -> None:
    if not isinstance(choice, str) or choice not in choices:
        raise Error(f"{what} must be one of {', '.join(map(repr, choices))}, not {choice!r:.60}")


def common_dtype(allowed: frozenset[DType], first: Node, *others: Node) -> DType:
    """The real dtype that the operands must share."""
    dtype = first.real_dtype
    for other in others:
        if (own := other.real_dtype) is not dtype and own != dtype:
            raise Error(f"dtypes {dtype} and {own} differ; cast one with astype()")
    if dtype not in allowed:
        names = ", ".join(sorted(map(str, allowed)))
        raise Error(f"this op takes {names}, not {dtype}; cast with astype()")
    return dtype
