"""Dimensions as text in files: Python expressions over names.

A long one is `shared(a, b, ..., result)`, in which `part(i)` stands for argument number i. So its
text grows with the number of its subexpressions, however often each is used.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Expression, Factor, Real, Symbolic

MAX_EXPRESSION_LENGTH = 1_000_000

_OPERATORS: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: dims.floor_divide,
}
#: The kind of each function's arguments: "i" for an integer and "f" for a float.
_SIGNATURES = {
    **dict.fromkeys(("min", "max"), "ii"),
    **dict.fromkeys(("group", "float", "not_one"), "i"),
    **dict.fromkeys(("floor", "sqrt", "float32"), "f"),
    **dict.fromkeys(("fadd", "fmul", "fdiv"), "ff"),
}


def expression(dim: Dim) -> str:
    """Text that `parse` turns back into `dim`."""
    if not isinstance(dim, Symbolic) or "#" not in dim.text:
        return dims.text_of(dim)
    parts: list[str] = []
    texts: dict[Expression, str] = {}

    def name(number: Any) -> str:
        return texts[number] if isinstance(number, Expression) else repr(number)

    for part in dims.in_order([dim]):
        texts[part] = dims.spell(part, name)
        if isinstance(part, Factor) and part.is_abbreviated:
            parts.append(texts[part])
            texts[part] = f"part({len(parts) - 1})"
    return f"shared({', '.join(parts)}, {texts[dim]})" if parts else texts[dim]


def parse(text: str) -> Dim:
    try:
        if len(text) <= MAX_EXPRESSION_LENGTH:
            return from_syntax(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise Error(f"{text[:80]!r} is not a dimension")


def from_syntax(tree: ast.expr) -> Dim:
    parts: list[Any] = []
    match tree:
        case ast.Call(ast.Name("shared"), [*shared, tree], []):
            for part in shared:
                parts.append(_number(part, parts, "if"))
    return _number(tree, parts, "i")


def _number(tree: ast.expr, parts: list[Any], kinds: str) -> Any:
    number = _read(tree, parts, kinds)
    if number is None or ("f" if isinstance(number, float | Real) else "i") not in kinds:
        raise Error(f"{ast.unparse(tree)[:80]!r} is not a dimension")
    return number


def _read(tree: ast.expr, parts: list[Any], kinds: str) -> Any:
    match tree:
        case ast.Constant(int(number)):
            return int(number)
        case ast.Constant(float(real)):
            return real
        case ast.Name("inf" | "nan" as name) if kinds == "f":
            return math.inf if name == "inf" else math.nan
        case ast.Constant(str(name)) | ast.Name(name):
            return dims.named(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand, parts, kinds)
        case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
            return _OPERATORS[type(symbol)](_number(left, parts, "i"), _number(right, parts, "i"))
        case ast.Call(ast.Name("part"), [ast.Constant(int(index))], []) if index < len(parts):
            return parts[index]
        case ast.Call(ast.Name("broadcast"), [_, _, *_] as args, []):
            return dims.broadcast(*[_number(arg, parts, "i") for arg in args])
        case ast.Call(ast.Name(name), [_, *_] as args, []):
            if len(args) == len(signature := _SIGNATURES.get(name, "")):
                pairs = zip(args, signature, strict=True)
                return dims.FUNCTIONS[name](*[_number(arg, parts, kind) for arg, kind in pairs])
    return None
