"""Computes both halves of a rotary embedding at once, so that their operands are read once."""

from __future__ import annotations

from xgraph.compiler.lower.primitives import Map, Primitive
from xgraph.compiler.lower.view import View
from xgraph.cpu.primitives import Rotation
from xgraph.ir.dtypes import FLOAT32


def join_rotations(primitives: list[Primitive]) -> list[Primitive]:
    """`a * cos - b * sin` and then `a * sin + b * cos` become one `Rotation`."""
    joined: list[Primitive] = []
    for primitive in primitives:
        if joined and (rotation := _rotation(joined[-1], primitive)):
            joined[-1] = rotation
        else:
            joined.append(primitive)
    return joined


def _rotation(first: Primitive, second: Primitive) -> Rotation | None:
    if not (isinstance(first, Map) and isinstance(second, Map)):
        return None
    difference, total = _two_products(first, "subtract"), _two_products(second, "add")
    if difference is None or total is None:
        return None
    (a, cos), (b, sin) = difference
    pairs = set(map(frozenset, total))
    if frozenset((a, sin)) not in pairs:
        b, sin = sin, b
    if pairs != {frozenset((a, sin)), frozenset((b, cos))}:
        return None
    return Rotation(first.output, a, b, cos, sin, second.output, nodes=first.nodes + second.nodes)


def _two_products(primitive: Map, op: str) -> list[list[View]] | None:
    """The factors, if the formula is `op` of two products of float32 operands."""
    instructions, operands = primitive.formula
    products = [instructions[arg] for arg in instructions[-1].args]
    if instructions[-1].op != op or any(product.op != "multiply" for product in products):
        return None
    if any(instructions[arg].op != "load" for product in products for arg in product.args):
        return None
    if any(view.dtype != FLOAT32 for view in (primitive.output, *operands)):
        return None
    return [[operands[instructions[arg].value] for arg in product.args] for product in products]
