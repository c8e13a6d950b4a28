"""Checks that two dynamic sizes agree in a run.

A check is a reshape that changes nothing unless it fails. Its scope, which files keep, says what it
is for, so that the error can say so too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from xgraph.errors import Error
from xgraph.ir.dims import Dim
from xgraph.ir.node import Node
from xgraph.ir.origin import current, inheriting, joined
from xgraph.ops.shape import RESHAPE

if TYPE_CHECKING:
    from xgraph.value import Value

ROW_CHECK, LENGTH_CHECK = "row_check", "length_check"
_MESSAGES = {
    ROW_CHECK: "what a loop stacks needs one shape in all steps, but a size changes from {} to {};"
    " pad it, or append it to a carried value",
    LENGTH_CHECK: "scan has an operand of length {}, but takes {} steps",
}


def checked_size(x: Value, axis: int, size: Dim, check: str) -> Value:
    """x, with this size for the axis. A run fails if x is not empty and has another."""
    if x.dims[axis] == size:
        return x
    origin = current(x.owner)
    with inheriting(origin._replace(scope=joined(origin.scope, check))):
        return x.reshape(*x.dims[:axis], size, *x.dims[axis + 1 :])


def explained(node: Node, cause: Error, size_of: Callable[[Dim], Dim]) -> Error:
    """What it means that this node has failed, if it is a check. Otherwise `cause`."""
    message = _MESSAGES.get(node.origin.scope.rpartition("/")[2])
    if message and node.op is RESHAPE:
        for old, new in zip(node.inputs[0].dims, node.dims, strict=False):
            if size_of(old) != size_of(new):
                return Error(message.format(size_of(old), size_of(new)))
    return cause
