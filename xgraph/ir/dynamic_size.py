"""Dynamic sizes as users get them: strings that support arithmetic."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self, TypeAlias

import attrs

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


@attrs.frozen(eq=False, repr=False)
class SizeCondition:
    """A comparison of sizes that each run decides. Ops take it as a bool, and Python cannot."""

    #: 1 in the runs where it holds, and 0 in the others.
    truth: Dim
    text: str

    def __bool__(self) -> bool:
        raise Error(
            f"whether {self} is not known until the graph runs;"
            " pass the comparison to cond() or where(), or give the input a fixed size"
        )

    def __repr__(self) -> str:
        return self.text

    def __invert__(self) -> SizeCondition:
        return SizeCondition(1 - self.truth, f"not ({self})")

    def __and__(self, other: Any) -> Any:
        return self._joined(other, dims.minimum, "and")

    def __or__(self, other: Any) -> Any:
        return self._joined(other, dims.maximum, "or")

    def _joined(self, other: Any, function: Callable[[Dim, Dim], Dim], word: str) -> Any:
        if not isinstance(other, SizeCondition | bool):
            return NotImplemented
        truth = int(other) if isinstance(other, bool) else other.truth
        return SizeCondition(function(self.truth, truth), f"({self}) {word} ({other})")

    __rand__, __ror__ = __and__, __or__


def _deferred(sign: str, function: Callable[[Any, Any], bool]) -> Any:
    """An ordering that is a bool if that is the same for all sizes, and a condition if not."""

    def compare(self: DynamicSize, other: Any) -> Any:
        if not isinstance(other, Real | str):
            return NotImplemented
        bound: Any = dims.as_dim(other) if isinstance(other, str) else other
        with contextlib.suppress(Error):
            return function(self.size, bound)
        # The margin is positive where the ordering holds.
        if sign in ("<", ">="):
            margin = dims.ceil(bound) - self.size
        else:
            margin = self.size - dims.floor(bound)
        truth = dims.is_positive(1 - margin if "=" in sign else margin)
        return SizeCondition(truth, f"{self!r} {sign} {other!r}")

    return compare


class UnknownSize(DynamicSize):
    """A value's dynamic dimension. Code that branched on it would record one branch for every
    size, so a comparison is a bool only if the answer is the same for all.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Real) and other % 1 == 0:
            difference = self.size - int(other)  # type: ignore[call-overload]
        elif isinstance(other, SizeText):
            difference = self.size - other.size
        else:
            return super().__eq__(other)
        if difference == 0 or dims.less(difference, 0) or dims.less(0, difference):
            return difference == 0
        distance = dims.maximum(difference, -difference)
        return SizeCondition(1 - dims.is_positive(distance), f"{self!r} is {other!r}")

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, SizeCondition) else not equal

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    __lt__, __le__ = _deferred("<", operator.lt), _deferred("<=", operator.le)
    __gt__, __ge__ = _deferred(">", operator.gt), _deferred(">=", operator.ge)


UserDim: TypeAlias = int | DynamicSize


def _parse(kind: type[DynamicSize], text: str) -> UserDim:
    return kind.of(dim_text.parse(text))
