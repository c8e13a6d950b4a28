"""Multiplies and transposes an image where it has the fewest pixels.

A 1x1 convolution mixes only channels, and resizing or averaging mixes only pixels. Both are linear,
so either may go first.
"""

from __future__ import annotations

from xgraph.compiler.rewrite.engine import Rule, Uses
from xgraph.compiler.rewrite.match import likely
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32
from xgraph.ir.node import OPS, Op
from xgraph.ops.convolution import CONV2D
from xgraph.ops.resize import RESIZE
from xgraph.ops.shape import CONCATENATE, TRANSPOSE
from xgraph.value import Value

#: With fewer input channels, the products that are saved cost less than resizing their sums.
_FEWEST_CHANNELS = 48


def _is_pointwise(conv: Value) -> bool:
    if conv.op is not CONV2D or any(x.dtype != FLOAT32 for x in (conv, *conv.inputs)):
        return False
    geometry = conv.inputs[1].dims[1:3], conv.attrs["stride"], conv.attrs["padding"]
    is_constant = all(x.data is not None for x in conv.inputs[1:])
    return is_constant and conv.attrs["groups"] == 1 and geometry == ((1, 1), (1, 1), (0, 0, 0, 0))


def _doubles(resize: Value, axes: slice) -> bool:
    """Whether these axes hold at least twice as much after the resize."""
    spare = dims.product(resize.dims[axes]) - 2 * dims.product(resize.inputs[0].dims[axes])
    return likely(spare) >= 0


def _may_round(resize: Value) -> bool:
    """Whether positions may miss their pixels along a long axis that keeps its size."""
    return (resize.attrs["coordinates"], resize.attrs["arithmetic"]) == ("align_corners", "onnx")


def _is_enlarged(x: Value, uses: Uses) -> bool:
    return (
        x.op is RESIZE
        and uses(x) == 1
        and x.inputs[0].dtype == FLOAT32
        and int(x.dims[3]) >= _FEWEST_CHANNELS
        and _doubles(x, slice(1, 3))
    )


def _convolve_before_enlarging(conv: Value, uses: Uses) -> Value | None:
    """The enlarged image may be one of several whose channels are joined, as in a decoder."""
    x, weights, *bias = conv.inputs
    is_joined = x.op is CONCATENATE and x.attrs["axis"] == 3 and uses(x) == 1
    parts = x.inputs if is_joined else (x,)
    if not _is_pointwise(conv) or not dims.is_static([part.dims[3] for part in parts]):
        return None
    if not any(_is_enlarged(part, uses) for part in parts):
        return None
    assert weights.data is not None
    terms, others, columns, start = [], [], list[int](), 0
    for part in parts:
        span = range(start, start := start + int(part.dims[3]))
        if _is_enlarged(part, uses):
            own = Value.new_constant(weights.data.take(span, 3))
            terms.append(part.with_inputs(conv.with_inputs(part.inputs[0], own, *bias)))
            bias = []
        else:
            others.append(part)
            columns += span
    if columns:
        rest = x.with_inputs(*others) if others[1:] else others[0]
        terms.append(conv.with_inputs(rest, Value.new_constant(weights.data.take(columns, 3))))
    total = sum(terms[1:], terms[0])
    # Dynamic sizes of different names would be broadcast, where the concatenation compares them.
    return total if all(term.dims == conv.dims for term in terms) else None


def _average_before_convolving(pool: Value, uses: Uses) -> Value | None:
    conv = pool.inputs[0]
    if not _is_pointwise(conv) or uses(conv) > 1 or pool.dtype != FLOAT32:
        return None
    # Padding that is counted would thin the bias out.
    if any(pool.attrs["padding"]) or pool.attrs["stride"] == (1, 1):
        return None
    return conv.with_inputs(pool.with_inputs(conv.inputs[0]), *conv.inputs[1:])


def _simpler_resize(resize: Value, uses: Uses) -> Value | None:
    x = resize.inputs[0]
    is_same = (x.dims, x.dtype, x.quant) == (resize.dims, resize.dtype, resize.quant)
    if is_same and {*resize.attrs["scale"]} <= {0, 1} and not _may_round(resize):
        return x
    planes = _as_planes(resize) if x.dims[3] == 1 else None
    return None if planes is None else planes.reshape(resize.dims)


def _resize_planes(transpose: Value, uses: Uses) -> Value | None:
    resize = transpose.inputs[0]
    applies = resize.op is RESIZE and transpose.attrs["axes"] == (0, 3, 1, 2) and uses(resize) == 1
    return _as_planes(resize) if applies else None


def _as_planes(resize: Value) -> Value | None:
    """The result with its channels first. It gets its height last, a whole row at a time."""
    x, (down, across) = resize.inputs[0], resize.attrs["scale"]
    if {x.dtype, resize.dtype} != {FLOAT32} or _may_round(resize):
        return None
    if not _doubles(resize, slice(1, 2)):
        return None
    batch, height, width, channels = resize.dims
    wide = resize.with_inputs(x, size=(x.dims[1], width), scale=(0.0, across))
    rows = wide.transpose((0, 3, 1, 2)).reshape(batch * channels, x.dims[1], 1, width)
    tall = resize.with_inputs(rows, size=(height, 1), scale=(down, 0.0))
    return tall.reshape(batch, channels, height, width)


RULES: dict[Op, Rule] = {
    CONV2D: _convolve_before_enlarging,
    OPS["avg_pool2d"]: _average_before_convolving,
    RESIZE: _simpler_resize,
    TRANSPOSE: _resize_planes,
}
