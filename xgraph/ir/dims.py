"""Dimensions: integers, names, and arithmetic over them."""

from __future__ import annotations

import ast
import keyword
import operator
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, TypeAlias

from xgraph.errors import Error

MAX_EXPRESSION_LENGTH = 10_000
_MAX_TERMS = 256


class _Factor(NamedTuple):
    """A name, or a function that polynomials cannot express. Factors sort by their text."""

    text: str
    function: str
    args: tuple[Any, ...]


_Terms: TypeAlias = dict[tuple[_Factor, ...], int]


class Symbolic(str):
    """A dynamic dimension. It equals its own text, and supports `+`, `-`, `*` and `//`.

    It is held as a polynomial in normal form, so sizes that are equal usually compare equal.
    """

    terms: _Terms
    __array_ufunc__ = None  # Or NumPy's integers would repeat the text.
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        # Models have dimensions with names such as "n + 1", which need not be that sum.
        return self.terms == other.terms if type(other) is Symbolic else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: object) -> NoReturn:
        raise Error(f"the dynamic dimension {self!r} has no size to compare until the graph runs")

    __le__ = __gt__ = __ge__ = __lt__

    def __add__(self, other: Dim) -> Dim:  # type: ignore[override]
        if not isinstance(other, _ARITHMETIC):
            return NotImplemented
        return _from_terms([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:  # type: ignore[override]
        if not isinstance(other, _ARITHMETIC):
            return NotImplemented
        return _from_terms(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms.items()
            for right, b in _terms(other).items()
        )

    def __radd__(self, other: int) -> Dim:
        return self.__add__(other)

    def __rmul__(self, other: int) -> Dim:  # type: ignore[override]
        return self.__mul__(other)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if not isinstance(other, _ARITHMETIC):
            return NotImplemented
        return floor_divide(self, as_dim(other))

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_divide(as_dim(other), self)

    def __mod__(self, other: Dim) -> Dim:  # type: ignore[override]
        if not isinstance(other, _ARITHMETIC):
            return NotImplemented
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:  # type: ignore[override]
        return other - other // self * self

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (expression(self),)


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]
_ARITHMETIC = (int, Symbolic, Integral)


def named(name: str) -> Symbolic:
    """The dynamic dimension called `name`. Any text is a name; it is never parsed."""
    if not name:
        raise Error("a dynamic dimension needs a name, such as 'batch'")
    dim = Symbolic(name)
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    dim.terms = {(_Factor(name if plain else repr(name), "name", (name,)),): 1}
    return dim


def as_dim(dim: Any) -> Dim:
    if isinstance(dim, str):
        return dim if isinstance(dim, Symbolic) else named(str(dim))
    try:
        return operator.index(dim)
    except TypeError:
        raise Error(f"{dim!r} is not a dimension; give an integer or a name") from None


def as_shape(shape: Any) -> Shape:
    """A shape from a sequence of dimensions, or from a single one."""
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        shape = (shape,)
    return tuple(map(as_dim, shape))


def is_static(shape: Iterable[Dim]) -> bool:
    return Symbolic not in map(type, shape)


def name_of(dim: Dim) -> str | None:
    """The name, if `dim` is nothing but one."""
    factor = _only_factor(dim)
    return factor.args[0] if factor and factor.function == "name" else None


def names_in(dim: Dim) -> set[str]:
    names: set[str] = set()
    for factors in _terms(dim):
        for factor in factors:
            names.update(
                *([factor.args] if factor.function == "name" else map(names_in, factor.args))
            )
    return names


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise Error("a dimension is divided by zero")
    if isinstance(b, int):
        return a // b if isinstance(a, int) else _divide_by_integer(a, b)
    quotient = _exact_quotient(a, b)
    return _function("floordiv", a, b) if quotient is None else quotient


def ceil_divide(a: Dim, b: int) -> Dim:
    return floor_divide(a + (b - 1), b)


def minimum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else _function("min", *sorted((a, b), key=expression))


def maximum(a: Dim, b: Dim) -> Dim:
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else _function("max", *sorted((a, b), key=expression))


def never_negative(dim: Dim, effort: int = 6) -> bool:
    """True only if that is certain, given that names are sizes."""
    if isinstance(dim, int):
        return dim >= 0
    terms = dim.terms.items()
    if all(weight > 0 and all(map(_factor_never_negative, term)) for term, weight in terms):
        return True
    # Otherwise the outermost function that stands alone in a term gives way to its bounds.
    alone = [term[0] for term in dim.terms if len(term) == 1 and term[0].function != "name"]
    if not alone or effort <= 0:
        return False
    factor = max(alone, key=lambda factor: len(factor.text))
    weight, rest = dim.terms[factor,], _from_terms(item for item in terms if item[0] != (factor,))
    if factor.function == "floordiv" and isinstance(divisor := factor.args[1], int):
        bound = factor.args[0] - (divisor - 1) * (weight > 0)
        return never_negative(rest * divisor + bound * weight + divisor - 1, effort - 1)
    if factor.function in ("min", "max"):
        needed = any if (factor.function == "max") == (weight > 0) else all
        return needed(never_negative(rest + arg * weight, effort - 2) for arg in factor.args)
    return False


def differ(a: Dim, b: Dim) -> bool:
    """True only if the two can never be equal. Other cases are checked once sizes are known."""
    return a != b and isinstance(a - b, int)


def broadcast(*dims: Dim) -> Dim:
    """The size that NumPy's broadcasting gives these sizes."""
    fixed = {dim for dim in dims if isinstance(dim, int) and dim != 1}
    if len(fixed) > 1:
        raise Error(f"sizes {' and '.join(map(str, sorted(fixed)))} do not broadcast")
    if fixed:
        return fixed.pop()
    options: set[Dim] = set()
    for dim in dims:
        factor = _only_factor(dim)
        options.update(factor.args if factor and factor.function == "broadcast" else [dim])
    options -= {1} | {dim for dim in options if _is_capped_form(dim, options)}
    if len(options) < 2:
        return options.pop() if options else 1
    return _function("broadcast", *sorted(options, key=expression))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(broadcast(*dims) for dims in zip(*padded, strict=True))


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for factors, weight in dim.terms.items():
        for _, function, args in factors:
            if function == "name":
                weight *= sizes[args[0]]
            else:
                weight *= int(_FUNCTIONS[function](*(evaluate(arg, sizes) for arg in args)))
        total += weight
    return total


def expression(dim: Dim) -> str:
    """Text that `parse` turns back into `dim`. Names that are not identifiers are quoted."""
    return str(dim) if isinstance(dim, int) else _text(dim.terms)


def parse(text: str) -> Dim:
    try:
        if len(text) <= MAX_EXPRESSION_LENGTH:
            return from_syntax(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise Error(f"{text[:80]!r} is not a dimension")


def from_syntax(tree: ast.expr) -> Dim:
    match tree:
        case ast.Constant(int(number)):
            return int(number)
        case ast.Constant(str(name)) | ast.Name(name):
            return named(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -from_syntax(operand)
        case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
            return _OPERATORS[type(symbol)](from_syntax(left), from_syntax(right))
        case ast.Call(ast.Name("broadcast"), [_, _, *_] as args, []):
            return broadcast(*map(from_syntax, args))
        case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
            return _FUNCTIONS[name](from_syntax(left), from_syntax(right))
    raise Error(f"{ast.unparse(tree)[:80]!r} is not a dimension")


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
_OPERATORS: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floor_divide,
}


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Symbolic) else {(): int(dim)}


def _from_terms(items: Iterable[tuple[tuple[_Factor, ...], int]]) -> Dim:
    sums: _Terms = {}
    for factors, weight in items:
        sums[factors] = sums.get(factors, 0) + weight
    order = sorted(sums, key=lambda factors: (not factors, factors))
    terms = {factors: sums[factors] for factors in order if sums[factors]}
    if not any(terms):
        return terms.get((), 0)
    match list(terms.items()):
        case [((_Factor(_, "name", (name,)),), 1)]:
            return named(name)
    if len(terms) > _MAX_TERMS or len(text := _text(terms)) > MAX_EXPRESSION_LENGTH:
        raise Error("the arithmetic on a dynamic dimension has grown too long")
    dim = Symbolic(text)
    dim.terms = terms
    return dim


def _text(terms: _Terms) -> str:
    text = ""
    for factors, weight in terms.items():
        parts = [str(abs(weight))] * (abs(weight) != 1 or not factors) + [f.text for f in factors]
        sign = "-" if weight < 0 else "+"
        text += (f" {sign} " if text else sign.strip("+")) + "*".join(parts)
    return text


def _function(name: str, *args: Dim) -> Dim:
    texts = [expression(arg) for arg in args]
    if name == "floordiv":
        top, bottom = (text if text.isalnum() else f"({text})" for text in texts)
        text = f"({top}//{bottom})"
    else:
        text = f"{name}({', '.join(texts)})"
    return _from_terms([((_Factor(text, name, args),), 1)])


def _only_factor(dim: Dim) -> _Factor | None:
    match list(_terms(dim).items()):
        case [((factor,), 1)]:
            return factor
    return None


def _factor_never_negative(factor: _Factor) -> bool:
    if factor.function in ("name", "broadcast"):
        return True
    return (any if factor.function == "max" else all)(map(never_negative, factor.args))


def _is_capped_form(dim: Dim, others: set[Dim]) -> bool:
    """Whether `dim` is min(n, limit) for an n in `others`, as in `table[:n]`: n prevails."""
    factor = _only_factor(dim)
    if not factor or factor.function != "min":
        return False
    return any(
        a in others and isinstance(b, int) and b > 0 for a, b in (factor.args, factor.args[::-1])
    )


def _divide_by_integer(a: Symbolic, b: int) -> Dim:
    if b < 0:
        return floor_divide(-a, -b)
    whole = _from_terms((factors, weight // b) for factors, weight in a.terms.items())
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    # (x//m + c)//b is (x + c*m)//(m*b), so strided layers on different paths get one form.
    offset = rest.terms.get((), 0)
    inner = _only_factor(rest - offset)
    if inner and inner.function == "floordiv" and isinstance(inner.args[1], int):
        x, m = inner.args
        return whole + floor_divide(x + offset * m, m * b)
    return whole + _function("floordiv", rest, b)


def _exact_quotient(a: Dim, b: Symbolic) -> Dim | None:
    """a / b, if dividing by the highest term of `b` happens to give it."""
    lead = max(b.terms, key=len)
    items = []
    for factors, weight in _terms(a).items():
        rest = list(factors)
        for factor in lead:
            if factor not in rest:
                break
            rest.remove(factor)
        else:
            items.append((tuple(rest), weight // b.terms[lead]))
    quotient = _from_terms(items)
    return quotient if quotient * b == a else None
