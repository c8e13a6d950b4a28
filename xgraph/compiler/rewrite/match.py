"""Small tests that patterns are made of."""

from __future__ import annotations

from xgraph.compiler.rewrite.fold import scalar
from xgraph.ir import dims
from xgraph.ir.node import OPS, Op
from xgraph.value import Value

ADD, SUBTRACT, MULTIPLY, DIVIDE = (OPS[name] for name in ("add", "subtract", "multiply", "divide"))
_LIKELY_SIZE = 256


def likely(size: dims.Dim) -> int:
    """A guess at a size, to choose between two graphs that are both right for every size."""
    return dims.evaluate(size, dict.fromkeys(dims.names_in(size), _LIKELY_SIZE))


def is_plain(value: Value, op: Op) -> bool:
    """Whether this op made the value, with nothing quantized."""
    return value.op is op and not any(v.quant for v in (value, *value.inputs))


def either_way(node: Value) -> tuple[tuple[Value, ...], ...]:
    return (node.inputs,) if node.op is DIVIDE else (node.inputs, node.inputs[::-1])


def with_scalar(value: Value, op: Op) -> tuple[Value, float] | None:
    """x and c, if the value is op(x, c) for a number c."""
    if is_plain(value, op):
        for x, other in either_way(value):
            if (number := scalar(other)) is not None and x.dims == value.dims:
                return x, number
    return None
