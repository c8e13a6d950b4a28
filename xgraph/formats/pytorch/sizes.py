"""PyTorch's symbolic numbers, which are SymPy expressions, as sizes and values."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from xgraph.errors import Error
from xgraph.formats.foreign import require
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ops.control import found_size
from xgraph.value import Value

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _power(base: Any, exponent: Any) -> Any:
    require(
        isinstance(exponent, int | float) and (abs(exponent) == 0.5 or exponent % 1 == 0),
        f"a size cannot be raised to the power {exponent}",
    )
    power = dims.sqrt(base) if abs(exponent) == 0.5 else math.prod([base] * int(abs(exponent)))
    return 1 / power if exponent < 0 else power


def _less(a: Any, b: Any) -> Dim:
    return dims.is_positive(dims.ceil(b - a))


def differ(a: Any, b: Any) -> Dim:
    return _less(a, b) + _less(b, a)


def _truncate(x: Any) -> Dim:
    return dims.maximum(dims.floor(x), 0) + dims.minimum(dims.ceil(x), 0)


def _round(x: Any) -> Dim:
    """Ties go to the even number."""
    above, below = dims.floor(x + 0.5), dims.ceil(x - 0.5)
    return above - (above - below) * (above % 2)


def _each(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


#: By the name of SymPy's class. A truth is 0 or 1.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": _each(operator.add),
    "Mul": _each(operator.mul),
    "Max": _each(dims.maximum),
    "Min": _each(dims.minimum),
    "Abs": lambda n: dims.maximum(n, -n),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], dims.floor_divide),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], _power),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["floor", "FloorToInt"], dims.floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], dims.ceil),
    "TruncToInt": _truncate,
    "RoundToInt": _round,
    "ToFloat": lambda n: n * 1.0,
    "OpaqueUnaryFn_sqrt": dims.sqrt,
    "Identity": lambda n: n,
    "StrictLessThan": _less,
    "StrictGreaterThan": lambda a, b: _less(b, a),
    "LessThan": lambda a, b: 1 - _less(b, a),
    "GreaterThan": lambda a, b: 1 - _less(a, b),
    "Unequality": differ,
    "Equality": lambda a, b: 1 - differ(a, b),
    "And": _each(operator.mul),
    "Or": _each(dims.maximum),
    "Not": lambda truth: 1 - truth,
    "ExprCondPair": lambda n, truth: (n, truth),
    "Piecewise": lambda *cases: functools.reduce(
        lambda other, case: other + (case[0] - other) * case[1], cases[::-1], 0
    ),
}

#: The same for floats that meet tensors.
_ON_VALUES: dict[str, Callable[..., Value]] = {
    "Add": _each(operator.add),
    "Mul": _each(operator.mul),
    "Max": _each(Value.maximum),
    "Min": _each(Value.minimum),
    "Abs": Value.abs,
    **dict.fromkeys(["Pow", "FloatPow"], Value.power),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], Value.divide),
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_log2": lambda x: x.log() / math.log(2),
    **{
        f"OpaqueUnaryFn_{name}": getattr(Value, name)
        for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")
    },
}


def expression_of(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def _function(table: dict[str, Callable[..., Any]], expression: sympy.Basic) -> Callable[..., Any]:
    if (name := type(expression).__name__) not in table:
        raise Error(f"the function {name} of a size, in {expression}, is not supported")
    return table[name]


def _found(number: Value) -> Dim:
    """An integer of either sign as a size. Unlike `found_offset`, it never clips one."""
    if number.data is not None:
        return int(number.data)
    return found_size(number.maximum(0)) - found_size((-number).maximum(0))


class Sizes:
    def __init__(self) -> None:
        #: What each symbol stands for: a size, or a number that was read from a tensor.
        self.symbols: dict[sympy.Symbol, Dim | Value] = {}

    def declare(self, size: int | torch.SymInt, name: str) -> Dim:
        """The dimension of an input. It gets this name unless earlier ones determine it."""
        expression = expression_of(size)
        unknown = expression.free_symbols - self.symbols.keys()
        if not unknown and (expression.is_Integer or expression.is_Symbol):
            return self.size(expression)
        if not unknown:
            return dims.named(name)
        (symbol, *others), dim = unknown, dims.named(name)
        offset, factor = expression.subs(symbol, 0), sympy.expand(expression).coeff(symbol)
        is_linear = factor.is_Integer and sympy.expand(factor * symbol + offset - expression) == 0
        require(is_linear and not others, f"the size {expression} is not supported for an input")
        self.symbols[symbol] = (dim - self.size(offset)) // int(factor)
        return dim

    def learn(self, example: Any, result: Any) -> Any:
        """The result, as later operators take it. It gives symbols that depend on data a value."""
        if not isinstance(result, Value):
            return result
        if isinstance(example, torch.Tensor):
            for size, dim in zip(example.shape, result.dims, strict=False):
                if (symbol := expression_of(size)).is_Symbol:
                    self.symbols.setdefault(symbol, dim)
            return result
        # It is one of Python's numbers, such as `Tensor.item` gives.
        scalar = result.reshape(())
        for symbol in expression_of(example).free_symbols - self.symbols.keys():
            is_float = isinstance(example, torch.SymFloat)
            self.symbols[symbol] = scalar if is_float else _found(scalar.astype(dtypes.INT64))
        return self.number(example)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is learnt inside holds only there, as in the body of a loop."""
        outer = self.symbols
        self.symbols = dict(outer)
        try:
            yield
        finally:
            self.symbols = outer

    def shape(self, example: torch.Tensor) -> Shape:
        return tuple(self.size(expression_of(size)) for size in example.shape)

    def text(self, expression: sympy.Basic) -> str:
        """The expression in the names of the graph's dimensions."""
        names = {old: sympy.Symbol(str(self.symbols[old])) for old in expression.free_symbols}
        with sympy.evaluate(False):
            return str(expression.xreplace(names))

    def number(self, number: Any) -> Dim | float | Value:
        """An operator's argument. A float that changes between runs is a scalar value."""
        expression = expression_of(number)
        if not isinstance(number, torch.SymFloat):
            return self.size(expression)
        return float(expression) if expression.is_number else self._value(expression)

    def size(self, expression: sympy.Basic) -> Any:
        if expression.is_Symbol:
            require(expression in self.symbols, f"nothing gives the size {expression} its value")
            known = self.symbols[expression]
            require(not isinstance(known, Value), "a size cannot depend on a tensor's contents")
            return known
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return int(expression) if expression.is_Integer else int(bool(expression))
        if expression.is_Number:
            return float(expression)
        return _function(_ON_SIZES, expression)(*map(self.size, expression.args))

    def _value(self, expression: sympy.Basic) -> Value:
        if isinstance(known := self.symbols.get(expression), Value):
            return known.astype(dtypes.FLOAT32)
        if expression.is_integer or expression.is_Number:
            return Value.lift(self.size(expression), dtypes.FLOAT32)
        return _function(_ON_VALUES, expression)(*map(self._value, expression.args))
