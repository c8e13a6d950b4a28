"""Size expressions, and arithmetic that keeps them in normal form."""

from __future__ import annotations

import functools
import itertools
import keyword
import math
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Protocol, TypeAlias, TypeVar

from xgraph.errors import Error
from xgraph.forking import released_in_child

#: Past these, a polynomial becomes one factor of the next, so that arithmetic grows linearly.
_MAX_TERMS, _MAX_DEGREE = 256, 16
#: Other texts name a longer factor by its digest.
_LONGEST_TEXT = 200

_caches: list[Any] = []
_found_numbers = itertools.count()


def _remembered(function: Callable[..., Any]) -> Any:
    _caches.append(functools.lru_cache(1 << 13, typed=True)(function))
    return _caches[-1]


class Decider(Protocol):
    """Answers, while a graph is compiled, what only the sizes of a run can tell."""

    def is_negative(self, dim: Symbolic) -> bool: ...
    def are_equal(self, a: Dim, b: Dim) -> bool: ...
    def pin(self, dim: Symbolic) -> int: ...


DECIDER: ContextVar[Decider | None] = ContextVar("decider", default=None)


class Expression:
    """A number that depends on dynamic sizes."""

    __slots__ = ("__weakref__", "operands", "text")
    __array_ufunc__ = None  # Makes NumPy's scalars call our reflected operators.
    #: The expressions that it is made of.
    operands: tuple[Expression, ...]
    text: str

    def __lt__(self, other: Number) -> bool:
        return _decide_less(self, other)

    def __gt__(self, other: Number) -> bool:
        return _decide_less(other, self)

    def __le__(self, other: Number) -> bool:
        return not _decide_less(other, self)

    def __ge__(self, other: Number) -> bool:
        return not _decide_less(self, other)

    def __truediv__(self, other: Number) -> Any:
        return real_factor("fdiv", self, other)

    def __rtruediv__(self, other: Number) -> Any:
        return real_factor("fdiv", other, self)

    def __repr__(self) -> str:
        return repr(str(self))

    def __str__(self) -> str:
        return self.text

    def __deepcopy__(self, memo: object) -> Expression:
        return self


class Factor(Expression):
    """A name, or one of `FUNCTIONS` applied to numbers."""

    __slots__ = ("args", "function", "is_abbreviated", "is_never_negative", "source")
    function: str
    args: tuple[Any, ...]
    is_abbreviated: bool
    is_never_negative: bool
    #: For a size that a graph under construction finds at run time: the node that finds it.
    source: Any


class Real(Factor):
    """A float64. Arithmetic on a size gives one where Python would give a float."""

    __slots__ = ()

    def __add__(self, other: Number) -> Any:
        return real_factor("fadd", self, other)

    def __mul__(self, other: Number) -> Any:
        return real_factor("fmul", self, other)

    def __neg__(self) -> Any:
        return self * -1.0

    def __sub__(self, other: Number) -> Any:
        return self + -other

    def __rsub__(self, other: Number) -> Any:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


_Terms: TypeAlias = dict[tuple[Factor, ...], int]


class Symbolic(Expression):
    """A dynamic size: a polynomial in normal form, so that equal sizes are usually the same."""

    __slots__ = ("terms",)
    terms: _Terms

    def __add__(self, other: Any) -> Any:
        if isinstance(other, _WHOLE):
            return _add(self, as_dim(other))
        return (
            real_factor("fadd", self, other) if isinstance(other, _FRACTIONAL) else NotImplemented
        )

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, _WHOLE):
            return _multiply(self, as_dim(other))
        return (
            real_factor("fmul", self, other) if isinstance(other, _FRACTIONAL) else NotImplemented
        )

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, as_dim(other)) if isinstance(other, _WHOLE) else NotImplemented

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_divide(as_dim(other), self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if isinstance(other, _WHOLE) else NotImplemented

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __index__(self) -> int:
        """While compiling: the run's own size, which the program is then valid for alone."""
        if (decider := DECIDER.get()) is None:
            raise TypeError(f"the dynamic dimension {self!r} has no size until the graph runs")
        return decider.pin(self)

    def __str__(self) -> str:
        return name_of(self) or self.text

    __radd__, __rmul__ = __add__, __mul__


class SizeText(str):
    """The text of a dynamic size, as users get it, with the size itself."""

    size: Symbolic


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]
Number: TypeAlias = int | float | Symbolic | Real
_WHOLE, _FRACTIONAL = (int, Symbolic, Integral), (float, Real)


def named(name: str) -> Symbolic:
    """The dynamic dimension called `name`. Any text is a name; it is never parsed."""
    if not name:
        raise Error("a dynamic dimension needs a name, such as 'batch'")
    return whole_factor("name", name)


def found(source: Callable[[Symbolic], Any]) -> Symbolic:
    """A new name, for the size that the node `source(size)` finds."""
    size = named(f"found#{next(_found_numbers)}")
    name_factors(size)[0].source = source(size)
    return size


def forget() -> None:
    """Empties the caches, through which a found size would keep its graph's weights alive."""
    for cache in _caches:
        cache.cache_clear()


def as_dim(dim: Any) -> Dim:
    if type(dim) is int or type(dim) is Symbolic:
        return dim
    if isinstance(dim, str):
        return dim.size if isinstance(dim, SizeText) else named(str(dim))
    if hasattr(dim, "as_size"):
        return as_dim(dim.as_size())
    try:
        return operator.index(dim)
    except TypeError:
        raise Error(f"{dim!r} is not a dimension; give an integer or a name") from None


def as_shape(shape: Any) -> Shape:
    """A shape from a sequence of dimensions, or from a single one."""
    if isinstance(shape, str) or not isinstance(shape, Iterable) or not getattr(shape, "ndim", 1):
        shape = (shape,)
    return tuple(map(as_dim, shape))


def is_static(shape: Iterable[Dim]) -> bool:
    return Symbolic not in map(type, shape)


def name_of(dim: Dim) -> str | None:
    """The name, if `dim` is nothing but one."""
    factor = only_factor(dim)
    return factor.args[0] if factor and factor.function == "name" else None


def name_factors(*numbers: Number) -> list[Factor]:
    return [x for x in in_order(numbers) if isinstance(x, Factor) and x.function == "name"]


def names_in(*numbers: Number) -> set[str]:
    return {factor.args[0] for factor in name_factors(*numbers)}


def in_order(numbers: Iterable[Any], known: Container[Expression] = ()) -> Iterator[Expression]:
    """Every subexpression that is not known already, after its operands."""
    done: set[Expression] = set()
    stack = [number for number in numbers if isinstance(number, Expression)][::-1]
    while stack:
        top = stack.pop()
        if top in done or top in known:
            continue
        if waiting := [x for x in reversed(top.operands) if x not in done and x not in known]:
            stack += [top, *waiting]
        else:
            done.add(top)
            yield top


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise Error("a dimension is divided by zero")
    return a // b if type(a) is type(b) is int else _divide(a, b)


def ceil_divide(a: Dim, b: Dim) -> Any:
    """A dynamic `b` must be positive."""
    if type(b) is int and b < 0:
        a, b = -a, -b
    return floor_divide(a + (b - 1), b)


def round_up(a: Dim, multiple: Dim) -> Any:
    return ceil_divide(a, multiple) * multiple


def common_divisor(*dims: Dim) -> int:
    """The greatest integer that is certain to divide them all."""
    return math.gcd(*(weight for dim in dims for weight in terms_of(dim).values()))


def minimum(a: Dim, b: Dim) -> Dim:
    if type(a) is type(b) is int:
        return min(a, b)
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else whole_factor("min", *sorted((a, b), key=text_of))


def maximum(a: Dim, b: Dim) -> Dim:
    if type(a) is type(b) is int:
        return max(a, b)
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else whole_factor("max", *sorted((a, b), key=text_of))


def is_positive(dim: Dim) -> Dim:
    """1 in the runs where it is, and 0 in the others."""
    return minimum(maximum(dim, 0), 1)


def larger(a: Number, b: Number) -> Dim:
    """`maximum` of the whole parts, with no search for a simpler form."""
    a, b = floor(a), floor(b)
    if not isinstance(difference := a - b, Symbolic):
        return a if difference > 0 else b
    return whole_factor("max", *sorted((a, b), key=text_of))


def floor(x: Number) -> Dim:
    if isinstance(x, Real):
        return x.args[0] if x.function == "float" else whole_factor("floor", x)
    if isinstance(x, float) and not abs(x) < 1 << 63:
        raise Error(f"a size cannot be {x}")
    return math.floor(x) if isinstance(x, float) else as_dim(x)


def ceil(x: Number) -> Dim:
    return -floor(-x)


def sqrt(x: Number) -> float | Real:
    return real_factor("sqrt", x)


def float32(x: Number) -> float | Real:
    """Rounds to float32. After each float64 operation, that gives float32's own result."""
    return x if isinstance(x, Real) and x.function == "float32" else real_factor("float32", x)


def never_negative(dim: Dim) -> bool:
    """True only if that is certain, given that names are sizes."""
    return _never_negative(dim, 6) if isinstance(dim, Symbolic) else dim >= 0


def is_below(dim: Dim, limit: int) -> bool:
    """Whether that holds for every size. Unlike `<`, it never adds a guard."""
    return never_negative(limit - 1 - dim)


def text_of(number: Number | Factor) -> str:
    """Short text that tells expressions apart. Names that are not identifiers are quoted."""
    return number.text if isinstance(number, Expression) else repr(number)


def spell(expression: Expression, name: Callable[[Any], str]) -> str:
    """One level of an expression's text. `name` gives that of its operands."""
    if isinstance(expression, Factor):
        return _call_text(expression.function, expression.args, name)
    assert isinstance(expression, Symbolic)
    return _sum_text(expression.terms, name)


def _call_text(function: str, args: tuple[Any, ...], name: Callable[[Any], str]) -> str:
    if function == "name":
        plain = args[0].isascii() and args[0].isidentifier() and not keyword.iskeyword(args[0])
        return args[0] if plain else repr(args[0])
    texts = list(map(name, args))
    if function == "floordiv":
        return "({}//{})".format(*(text if text.isalnum() else f"({text})" for text in texts))
    return f"{function}({', '.join(texts)})"


def _sum_text(terms: _Terms, name: Callable[[Any], str]) -> str:
    text = ""
    for factors, weight in terms.items():
        parts = [str(abs(weight))] * (abs(weight) != 1 or not factors) + list(map(name, factors))
        sign = "-" if weight < 0 else "+"
        text += (f" {sign} " if text else sign.strip("+")) + "*".join(parts)
    return text


_E = TypeVar("_E", bound=Expression)
_made: weakref.WeakValueDictionary[tuple[type, str], Any] = weakref.WeakValueDictionary()
_making = released_in_child(threading.RLock())


def _unique(expression: _E) -> _E:
    with _making:
        return _made.setdefault((type(expression), expression.text), expression)


def _factor(kind: type[Factor], function: str, *args: Any) -> Any:
    factor = kind()
    factor.function, factor.args, factor.source = function, args, None
    factor.text = _call_text(function, args, text_of)
    factor.operands = tuple(arg for arg in args if isinstance(arg, Expression))
    factor.is_abbreviated = function != "name" and len(factor.text) > _LONGEST_TEXT
    if factor.is_abbreviated:
        import hashlib  # Slow to import, and seldom needed.

        factor.text = f"{function}(#{hashlib.blake2s(factor.text.encode()).hexdigest()[:24]})"
    signs = (x.is_never_negative if isinstance(x, Real) else never_negative(x) for x in args)
    needed = any if function == "max" else all
    factor.is_never_negative = function in ("name", "broadcast") or needed(signs)
    return _unique(factor)


@_remembered
def whole_factor(function: str, *args: Any) -> Any:
    return _from_terms([((_factor(Factor, function, *args),), 1)])


@_remembered
def real_factor(function: str, *args: Any) -> Any:
    reals = [x if isinstance(x, Real) else as_real(x) for x in args]
    if Real not in map(type, reals):
        return ON_FLOATS[function](*reals)
    if function != "fadd" and reals[1:] == [1.0]:
        return reals[0]
    return _factor(Real, function, *reals)


def as_real(number: Any) -> float | Real:
    return _factor(Real, "float", number) if isinstance(number, Symbolic) else float(number)


def _rounded_to_float32(x: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", x))[0]
    except OverflowError:
        return math.copysign(math.inf, x)


ON_FLOATS: dict[str, Callable[..., float]] = {
    "fadd": operator.add,
    "fmul": operator.mul,
    "fdiv": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "float32": _rounded_to_float32,
}


def _decide_less(a: Any, b: Any) -> bool:
    difference = floor(a - b)
    if not isinstance(difference, Symbolic):
        return difference < 0
    if decider := DECIDER.get():
        return decider.is_negative(difference)
    if never_negative(difference) or never_negative(-difference - 1):
        return not never_negative(difference)
    raise Error(f"{a!r} and {b!r} have no size to compare until the graph runs")


def terms_of(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Symbolic) else {(): int(dim)}


def _from_terms(items: Iterable[tuple[tuple[Factor, ...], int]]) -> Dim:
    sums: _Terms = {}
    for factors, weight in items:
        sums[factors] = sums.get(factors, 0) + weight
    order = sorted(sums, key=lambda factors: (not factors, [factor.text for factor in factors]))
    terms = {factors: sums[factors] for factors in order if sums[factors]}
    if not any(terms):
        return terms.get((), 0)
    dim = Symbolic()
    dim.terms, dim.text = terms, _sum_text(terms, text_of)
    dim.operands = tuple(dict.fromkeys(factor for factors in terms for factor in factors))
    return _unique(dim)


def grouped(dim: Dim) -> Dim:
    return dim if not isinstance(dim, Symbolic) or only_factor(dim) else whole_factor("group", dim)


@_remembered
def _add(a: Symbolic, b: Dim) -> Dim:
    total = _from_terms([*a.terms.items(), *terms_of(b).items()])
    return grouped(total) if len(terms_of(total)) > _MAX_TERMS else total


@_remembered
def _multiply(a: Dim, b: Dim) -> Dim:
    degree = max(map(len, terms_of(a))) + max(map(len, terms_of(b)))
    if len(terms_of(a)) * len(terms_of(b)) > _MAX_TERMS or degree > _MAX_DEGREE:
        a, b = grouped(a), grouped(b)
    return _from_terms(
        (tuple(sorted(left + right, key=text_of)), v * w)
        for left, v in terms_of(a).items()
        for right, w in terms_of(b).items()
    )


def only_factor(dim: Dim) -> Factor | None:
    match list(terms_of(dim).items()):
        case [((factor,), 1)]:
            return factor
    return None


@_remembered
def _never_negative(dim: Dim, effort: int) -> bool:
    if not isinstance(dim, Symbolic):
        return dim >= 0
    terms = dim.terms.items()
    if all(weight > 0 and all(f.is_never_negative for f in term) for term, weight in terms):
        return True
    # Otherwise the outermost function that stands alone in a term gives way to its bounds.
    alone = [term[0] for term in dim.terms if len(term) == 1 and term[0].function != "name"]
    if not alone or effort <= 0:
        return False
    factor = max(alone, key=lambda factor: (factor.is_abbreviated, len(factor.text)))
    weight, rest = dim.terms[factor,], _from_terms(item for item in terms if item[0] != (factor,))
    if factor.function == "floordiv" and isinstance(divisor := factor.args[1], int):
        bound = factor.args[0] - (divisor - 1) * (weight > 0)
        return _never_negative(rest * divisor + bound * weight + divisor - 1, effort - 1)
    if factor.function in ("min", "max"):
        needed = any if (factor.function == "max") == (weight > 0) else all
        return needed(_never_negative(rest + arg * weight, effort - 2) for arg in factor.args)
    return False


@_remembered
def _divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Symbolic):
        quotient = exact_quotient(a, b)
        return whole_factor("floordiv", a, b) if quotient is None else quotient
    if b < 0:
        return floor_divide(-a, -b)
    whole = _from_terms((factors, weight // b) for factors, weight in terms_of(a).items())
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    # (x//m + c)//b is (x + c*m)//(m*b), so strided layers on different paths get one form.
    offset = rest.terms.get((), 0)
    inner = only_factor(rest - offset)
    if inner and inner.function == "floordiv" and isinstance(inner.args[1], int):
        x, m = inner.args
        return whole + floor_divide(x + offset * m, m * b)
    return whole + whole_factor("floordiv", rest, b)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if polynomial division leaves no remainder."""
    if type(a) is type(b) is int:
        return None if a % b else a // b
    return _long_division(a, b)


@_remembered
def _long_division(a: Dim, b: Dim) -> Dim | None:
    def leading(dim: Dim) -> tuple[list[Factor], int]:
        factors = min(terms_of(dim), key=lambda term: (-len(term), list(map(text_of, term))))
        return list(factors), terms_of(dim)[factors]

    (divisors, divisor), quotient = leading(b), as_dim(0)
    for _ in range(_MAX_TERMS):
        if a == 0:
            return quotient
        factors, weight = leading(a)
        for factor in divisors:
            if factor not in factors:
                return None
            factors.remove(factor)
        if weight % divisor:
            return None
        term = _from_terms([(tuple(factors), weight // divisor)])
        quotient, a = quotient + term, a - term * b
    return None


#: The position in a table whose entries are an expression. No dimension can have its name.
INDEX: Symbolic = whole_factor("name", "")
