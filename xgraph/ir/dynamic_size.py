"""Dynamic sizes as users get them: strings that support arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self, TypeAlias

from xgraph.errors import Error
from xgraph.ir import dim_text, dims
from xgraph.ir.dims import Dim, Shape, SizeText, Symbolic


def _arithmetic(function: Callable[[Dim, Dim], Dim]) -> tuple[Any, Any]:
    """An operator and its reflection."""

    def forward(self: DynamicSize, other: Any, reflected: bool = False) -> Any:
        if not isinstance(other, Integral | SizeText):
            return NotImplemented
        pair = self.size, dims.as_dim(other)
        return self.of(function(*(pair[::-1] if reflected else pair)))

    return forward, lambda self, other: forward(self, other, reflected=True)


def _ordering(function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: DynamicSize, other: Any) -> bool:
        if not isinstance(other, Real | str):
            return NotImplemented
        return function(self.size, dims.as_dim(other) if isinstance(other, str) else other)

    return compare


class DynamicSize(SizeText):
    """A dynamic dimension. It equals its own text, and supports `+`, `-`, `*`, `//` and `%`."""

    __array_ufunc__ = None  # Or NumPy's integers would repeat the text.
    __hash__ = str.__hash__

    @classmethod
    def of(cls, dim: Dim) -> int | Self:
        if not isinstance(dim, Symbolic):
            return dim
        text = cls(dim)
        text.size = dim
        return text

    @classmethod
    def shape(cls, shape: Shape) -> tuple[int | Self, ...]:
        return tuple(map(cls.of, shape))

    def __eq__(self, other: object) -> bool:
        # Models have dimensions with names such as "n + 1", which need not be that sum.
        return self.size is other.size if isinstance(other, SizeText) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __neg__(self) -> int | Self:
        return self.of(-self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _parse, (type(self), dim_text.expression(self.size))

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(dims.floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)


class UnknownSize(DynamicSize):
    """A value's dynamic dimension. Code that branched on it would record one branch for every
    size, so comparing it raises unless the answer is the same for all.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Real) and other % 1 == 0:
            difference = self.size - int(other)  # type: ignore[call-overload]
        elif isinstance(other, SizeText):
            difference = self.size - other.size
        else:
            return super().__eq__(other)
        if difference == 0 or dims.less(difference, 0) or dims.less(0, difference):
            return difference == 0
        raise Error(
            f"whether {self!r} is {other!r} is not known until the graph runs;"
            " choose with where(), or give the input a fixed size"
        )

    def __bool__(self) -> bool:
        return self != 0


UserDim: TypeAlias = int | DynamicSize


def _parse(kind: type[DynamicSize], text: str) -> UserDim:
    return kind.of(dim_text.parse(text))
