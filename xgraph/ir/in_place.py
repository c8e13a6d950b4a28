"""The ops through which a session updates state where it lies. No file or builder has them."""

from __future__ import annotations

from typing import NoReturn

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.node import OPS, Node, Op, Typed


def _donated_rule(x: Node, *, output: int, is_overwritten: bool) -> Typed:
    """An input that is the same memory as this output, and so may be written."""
    return x.dims, x.real_dtype


def _append_rule(room: Node, part: Node, *, axis: int, start: Shape) -> Typed:
    """Writes `part` into the spare capacity of a donated input, from `start[0]` on an axis."""
    if any(
        dims.differ(a, b)
        for i, (a, b) in enumerate(zip(room.dims, part.dims, strict=True))
        if i != axis
    ):
        raise Error(f"only axis {axis} may differ")
    return room.dims, room.real_dtype


def _refuse(*operands: object, **attributes: object) -> NoReturn:
    raise Error("the reference does not work in place")


DONATED = Op("donated", _donated_rule, _refuse, "moves")
APPEND = Op("append", _append_rule, _refuse, "moves")
del OPS["donated"], OPS["append"]
