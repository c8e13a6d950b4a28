"""Rewrites for models of sound."""

from __future__ import annotations

import numpy as np

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import scalar
from xgraph.compiler.rewrite.match import DIVIDE, is_plain
from xgraph.ir.node import OPS
from xgraph.ops.fourier import RFFT
from xgraph.value import Value

_PI = float(np.float32(np.pi))


def phase(node: Value, uses: Uses) -> Value | None:
    """The angles of a spectrum, which PyTorch exports as arctan(y / x) and a half turn if x < 0.

    Where y is exactly 0, that gives -pi for pi, or NaN if x is 0 too. Whether a bin is exactly 0
    depends on how the transform rounds, so for a spectrum `arctan2` gives what was meant.
    """
    is_left, turned, angle = node.inputs
    if turned.op is not node.op or angle.op is not OPS["arctan2"]:
        return None
    quotient, (is_above, up, down) = angle.inputs[0], turned.inputs
    if not is_plain(quotient, DIVIDE):
        return None
    y, x = quotient.inputs
    for value, op, operand, number in (
        (angle, "arctan2", quotient, 1),
        (is_left, "less", x, 0),
        (is_above, "greater", y, 0),
        (up, "add", angle, _PI),
        (down, "subtract", angle, _PI),
    ):
        is_alike = value.op is OPS[op] and value.inputs[0] is operand
        if not is_alike or scalar(value.inputs[1]) != number:
            return None
    if not (_is_spectrum(x) and _is_spectrum(y) and x.dims == node.dims):
        return None
    return (y + 0.0).arctan2(x)  # The sum makes 0.0 of -0.0.


def _is_spectrum(value: Value) -> bool:
    while value.op.only_moves_data:
        value = value.inputs[0]
    return value.op is RFFT
