"""Lets a text that is written by hand call ops as the builder does, as in `softmax(x, axis=-1)`."""

from __future__ import annotations

import ast
import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from xgraph.errors import Error
from xgraph.formats import replay
from xgraph.formats.replay import TensorType
from xgraph.formats.text.literals import FLOAT64, Misplaced, parse_number
from xgraph.ir.node import OPS, unknown_op
from xgraph.ir.quant import DYNAMIC
from xgraph.ops import Ops
from xgraph.ops.method import method
from xgraph.value import Value


@functools.cache
def methods() -> dict[str, Callable[..., Any]]:
    """The builder's ops that give one value. A text can reach no other code."""
    found = {name: inspect.getattr_static(Ops, name) for name in dir(Ops)}
    return {
        name: item.function
        for name, item in found.items()
        if isinstance(item, method)
        and inspect.signature(item.function).return_annotation == "Value"
    }


def refusal(name: str) -> Error:
    if hasattr(Ops, name) and not name.startswith("_"):
        return Error(f"{name} is not an op that gives one value; see to_text() for its core ops")
    return unknown_op(name, difflib.get_close_matches(name[:60].lower(), {*OPS, *methods()}, 1))


def apply(
    name: str, call: ast.Call, operand: Callable[[ast.expr], Value], stated: TensorType | None
) -> Value:
    def argument(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(str() | int() | float() | None as literal):
                return literal
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.List(items):
                return list(map(argument, items))
            case ast.Tuple(items):
                return tuple(map(argument, items))
            case ast.Name(variable) if variable not in ("inf", "nan"):
                return operand(tree)
        return parse_number(tree, FLOAT64).item()

    function = methods()[name]
    signature = inspect.signature(function)
    allowed = [name for name in signature.parameters if name != "quant"][1:]
    arguments, keywords = list(map(argument, call.args)), {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in keywords or keyword.arg not in allowed:
            raise Misplaced(
                keyword, f"expected each of {allowed} only once, not {keyword.arg!r:.60}"
            )
        keywords[keyword.arg] = argument(keyword.value)
    if stated and stated.quant not in (None, DYNAMIC) and "quant" in signature.parameters:
        keywords["quant"] = stated.quant
    first = arguments[0] if arguments else None
    firsts = first if isinstance(first, list) and first else [first]
    if not all(isinstance(x, Value) for x in firsts):
        raise Error(f"the first operand of {name} must be a variable")
    try:
        value = function(*arguments, **keywords)
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        usage = f"{name}({', '.join(signature.parameters)})"
        raise Error(f"these arguments do not suit {usage}: {error}") from None
    return replay.checked(name, value, stated)
