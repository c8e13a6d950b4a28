"""Finds the float32 temporaries that a narrower view can stand in for. Kernels read any dtype."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.compiler.lower.primitives import (
    Attention,
    Conv,
    Custom,
    Map,
    MatMul,
    Pool,
    Primitive,
    Scatter,
)
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dtypes import FLOAT16, FLOAT32, FLOATS
from xgraph.vulkan.kernels.excite import Excite

_NARROWED: dict[type[Primitive], tuple[str, ...]] = {
    Conv: ("x", "weights"),
    MatMul: ("x", "weights"),
    Attention: ("x", "key", "value"),
    Pool: ("x",),
    Excite: ("x",),
}


def narrow_temporaries(
    primitives: Sequence[Primitive], half: bool
) -> tuple[list[Primitive], dict[Buffer, View]]:
    """The primitives that are still needed, and the stand-ins for `Target`.

    With `half`, what is multiplied or pooled is stored as float16. The rest keeps float32's range.
    """
    kept: list[Primitive] = []
    stand_ins: dict[Buffer, View] = {}
    # The position of the last scatter into each buffer.
    changes = {p.output.buffer: i for i, p in enumerate(primitives) if isinstance(p, Scatter)}
    # Users' shaders take only the dtypes that they were written for.
    fixed = {x.buffer for p in primitives if isinstance(p, Custom) for x in p.reads() + p.writes()}
    for position, primitive in enumerate(primitives):
        views = *primitive.reads(), primitive.output
        lasts = all(changes.get(view.buffer, 0) <= position for view in views)
        if (
            isinstance(primitive, Map)
            and _only_widens(primitive)
            and lasts
            and primitive.output.buffer not in fixed
        ):
            stand_ins[primitive.output.buffer] = primitive.formula.operands[0]
        else:
            kept.append(primitive)
    for primitive in kept if half else ():
        for view in [getattr(primitive, name) for name in _NARROWED.get(type(primitive), ())]:
            buffer = view.buffer
            if (
                (buffer.kind, view.dtype) == ("temporary", FLOAT32)
                and buffer not in changes
                and buffer not in fixed
            ):
                stand_ins.setdefault(buffer, View.temporary(FLOAT16, (buffer.size // 4,)))
    return kept, stand_ins


def _only_widens(primitive: Map) -> bool:
    if not primitive.formula.is_load:
        return False
    source, copy = primitive.formula.operands[0], primitive.output
    return (
        (copy.buffer.kind, copy.dtype) == ("temporary", FLOAT32)
        and source.dtype in FLOATS - {FLOAT32}
        and copy.size * 4 == copy.buffer.size
        and copy.is_dense
        and source.is_dense
    )
