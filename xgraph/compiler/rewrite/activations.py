"""Recognizes activations that exporters spell out in arithmetic, in any order of its terms."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import scalar
from xgraph.ir.dtypes import DType
from xgraph.ir.node import OPS
from xgraph.value import Value

#: The coefficient of each x**i * gate**j, by (i, j).
Polynomial: TypeAlias = dict[tuple[int, int], float]

_ONE, _X, _CUBE, _GATE, _GATED = (0, 0), (1, 0), (3, 0), (0, 1), (1, 1)
_ARITHMETIC = ("add", "multiply", "divide", "square")
_MAX_DEPTH = 6
#: Constants beyond this ratio of 1 are there to overflow or round, and are not just coefficients.
_MODERATE = 100


class _Form(NamedTuple):
    """result(x) = outer(x, gate(inner(x)))."""

    result: str
    gate: str
    attrs: dict[str, Any]
    inner: Polynomial
    outer: Polynomial


_SLOPE = math.sqrt(2 / math.pi)
_RELU6 = {"min": 0, "max": 6}
_FORMS = (
    _Form("silu", "sigmoid", {}, {_X: 1}, {_GATED: 1}),
    _Form("gelu", "erf", {}, {_X: math.sqrt(0.5)}, {_X: 0.5, _GATED: 0.5}),
    _Form(
        "approx_gelu", "tanh", {}, {_X: _SLOPE, _CUBE: 0.044715 * _SLOPE}, {_X: 0.5, _GATED: 0.5}
    ),
    _Form("hardswish", "hardsigmoid", {}, {_X: 1}, {_GATED: 1}),
    _Form("hardswish", "clamp", _RELU6, {_X: 1, _ONE: 3}, {_GATED: 1 / 6}),
    _Form("hardsigmoid", "clamp", _RELU6, {_X: 1, _ONE: 3}, {_GATE: 1 / 6}),
)


def activation(node: Value, uses: Uses, stored: Iterable[DType] = ()) -> Value | None:
    """The activation that ends in this product or quotient, as one op.

    `stored` holds the float dtypes that its coefficients may have been rounded to.
    """
    errors = (2 * float(ml_dtypes.finfo(dtype).eps) for dtype in (node.dtype, *stored))  # type: ignore[no-untyped-call]
    # Exporters print constants to six or seven digits.
    tolerance = max(1e-6, *errors)

    def matches(found: Polynomial | None, wanted: Polynomial) -> bool:
        return (
            found is not None
            and found.keys() == wanted.keys()
            and all(math.isclose(found[term], wanted[term], rel_tol=tolerance) for term in wanted)
        )

    for gate in _terms(node):
        for form in _FORMS:
            if gate.op.name != form.gate or gate.attrs != form.attrs:
                continue
            for x in _terms(gate.inputs[0]):
                if (
                    (x.dims, x.dtype) == (node.dims, node.dtype)
                    and matches(_polynomial(gate.inputs[0], x, None, 0), form.inner)
                    and matches(_polynomial(node, x, gate, 0), form.outer)
                ):
                    return x.apply(OPS[form.result], x)
    return None


def _terms(value: Value) -> list[Value]:
    """The value, and those that a few steps of arithmetic make it from."""
    found = level = {value: None}
    for _ in range(_MAX_DEPTH):
        level = {x: None for v in level if v.op.name in _ARITHMETIC for x in v.inputs}
        found = found | level
    return [term for term in found if term.data is None]


def _polynomial(value: Value, x: Value, gate: Value | None, depth: int) -> Polynomial | None:
    if value.quant:
        return None
    if value is x or value is gate:
        return {_X if value is x else _GATE: 1}
    if (number := scalar(value)) is not None:
        return {_ONE: number} if 1 / _MODERATE < abs(number) < _MODERATE else None
    name = value.op.name
    if name not in _ARITHMETIC or depth == _MAX_DEPTH:
        return None
    left = _polynomial(value.inputs[0], x, gate, depth + 1)
    right = left and (
        left if name == "square" else _polynomial(value.inputs[1], x, gate, depth + 1)
    )
    if not left or not right:
        return None
    if name == "add":
        # Terms that cancel make NaN of an infinity.
        if any(left[term] * right[term] < 0 for term in left.keys() & right.keys()):
            return None
        return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
    if name == "divide":
        if right.keys() != {_ONE}:
            return None
        right = {_ONE: 1 / right[_ONE]}
    product: Polynomial = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            product[i + k, j + m] += a * b
    return product if len(product) <= 4 else None
