"""What back ends implement.

No output is empty, but for a `Map`'s with dynamic sizes. Views may have any strides, but outside
`Map`, `Gather` and `Scatter` the last axis of `x` and of `output` is dense. Data is float32 unless
a primitive says otherwise. Only a `Scatter` writes elements that were written before, so no reader
of its buffer may be moved past it.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import attrs
import numpy as np

from xgraph.compiler.lower.formula import Formula
from xgraph.compiler.lower.view import View
from xgraph.custom.op import CustomOp, Launch
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints
from xgraph.ir.quant import Quant
from xgraph.ops.matrix import Softmax
from xgraph.ops.scatter import Combine
from xgraph.value import Value


@attrs.define(eq=False)
class Primitive:
    output: View
    #: The graph's nodes that it computes.
    nodes: tuple[Value, ...] = attrs.field(default=(), kw_only=True)

    def reads(self) -> list[View]:
        return [
            view
            for field in attrs.fields(type(self))[1:]
            for view in _views(getattr(self, field.name))
        ]

    def writes(self) -> list[View]:
        return [self.output]

    @property
    def flops(self) -> Dim:
        """Arithmetic by the plain algorithm, with a multiply-add as two."""
        return dims.maximum(self.output.size, (self.reads() or [self.output])[0].size)


def _views(item: object) -> tuple[View, ...]:
    if type(item) is View:
        return (item,)
    if type(item) is Formula:
        return item.operands
    if type(item) is IntegerSum:
        return _views(item.bias) + _views(item.row_parameters)
    return ()


@attrs.define(eq=False)
class Map(Primitive):
    """An elementwise formula, over any dtypes. It is also the copy and the fill."""

    formula: Formula

    @property
    def flops(self) -> Dim:
        return self.output.size * sum(bool(i.args) for i in self.formula.instructions)


@attrs.frozen
class IntegerSum:
    """float32(sum((x - zero_point) * (weights - their zero point)) + bias) * scale, exactly."""

    zero_point: int
    #: int32 [out].
    bias: View | None
    #: float32 [out], or [1] for all.
    scale: Array
    #: For a dynamically quantized `MatMul`: float32 [..., rows, 2], the scale and zero point of
    #: each row of x. That scale multiplies `scale` first.
    row_parameters: View | None = None
    #: If it is not 0, x is the output of `QuantizeBlocks`, and the blocks are added up as floats.
    block: int = 0


@attrs.define(eq=False)
class Product(Primitive):
    """epilogue(sum(x * weights) + bias). The sum may be over nothing.

    With `integer`, x is int8 or uint8 and the weights are int8, uint8 or constant int4. Without,
    x is float32, and weights are float32 or else constant and narrow or quantized. `integer` comes
    with weights in blocks only where a back end asked for that; each block's sum takes its scale.
    """

    x: View
    weights: View
    #: Per tensor, per output channel, or per block of the input channels.
    weight_quant: Quant | None
    #: float32 [out].
    bias: View | None
    integer: IntegerSum | None
    #: The output has any dtype that the epilogue leads to.
    epilogue: Formula
    #: Only for a `MatMul` and a back end with a `BlockSize`: int32 or int64 [..., 1, 1]. The
    #: weights are then [experts, out, in], and each matrix of x picks one as a `Gather` would.
    picks: View | None = attrs.field(default=None, kw_only=True)

    @property
    def has_terms(self) -> bool:
        return bool(self.weights.size and self.x.size)

    def has_finite(self, weights: View) -> bool:
        """Whether this part of the weights is known to be finite, so that it keeps zeros zero."""
        if self.integer is not None or not weights.is_constant:
            return self.integer is not None
        if self.weight_quant is None:
            return bool(np.isfinite(weights.array()).all())
        return float(self.weight_quant.scale.max()) * 255 < float(np.finfo(np.float32).max)


@attrs.define(eq=False)
class Conv(Product):
    """x [n, h, w, groups * in] and weights [out, kh, kw, in]. Padding is the real number 0.

    The output's size says how much padding follows the image.
    """

    stride: Ints
    dilation: Ints
    #: Top and left; not negative.
    padding: Shape
    groups: int
    #: False if it is certain that no window passes the bottom or the right edge.
    pads_end: bool = True

    @property
    def flops(self) -> Dim:
        return 2 * self.output.size * dims.product(self.weights.shape[1:])


@attrs.define(eq=False)
class MatMul(Product):
    """x [..., rows, in] and weights [..., out, in], whose leading axes are broadcast already."""

    @property
    def flops(self) -> Dim:
        return 2 * self.output.size * self.x.shape[-1]


@attrs.define(eq=False)
class Pool(Primitive):
    """Windows as in `Conv`. The maximum ignores padding; the mean divides its sum by a count.

    The maximum also takes int8 or uint8, and gives their lowest value for a window of padding.
    """

    x: View
    kind: Literal["max", "mean"]
    kernel: Ints
    stride: Ints
    dilation: Ints
    padding: Shape
    #: For a mean: float32 [h] and [w], whose product is the count.
    row_counts: View | None
    column_counts: View | None

    @property
    def flops(self) -> Dim:
        return self.output.size * self.kernel[0] * self.kernel[1]


@attrs.define(eq=False)
class Reduce(Primitive):
    """x [outer, length, inner] is float32, int32 or int64. If inner is 1, length is dense.

    The output is dense: [outer, 1, inner], or like x for a running reduction, and int64 for a
    position.
    """

    x: View
    #: The name of any reduction op but `mean`.
    kind: str
    #: Divides a float32 sum.
    divisor: Dim = 1


@attrs.define(eq=False)
class Normalize(Primitive):
    """Along the last axis of x [..., length]. Weight and bias are dense [length]."""

    x: View
    kind: Literal["softmax", "log_softmax", "layer_norm", "rms_norm"]
    weight: View | None = None
    bias: View | None = None
    eps: float = 0.0


@attrs.define(eq=False)
class QuantizeRows(Primitive):
    """`quantize_dynamic` of x [rows, length]: dense int8, and dense parameters [rows, 2]."""

    x: View
    parameters: View

    def reads(self) -> list[View]:
        return [self.x]

    def writes(self) -> list[View]:
        return [self.output, self.parameters]


@attrs.define(eq=False)
class RoundBlocks(Primitive):
    """The floats that `quantize_dynamic(block=...)` makes of x [blocks, block]."""

    x: View


@attrs.define(eq=False)
class QuantizeBlocks(Primitive):
    """`quantize_dynamic(block=...)` of x [..., length], for a back end with a `BlockSize`.

    The output is bytes: each block, then `BLOCK_TAIL` more for its parameters. An int8 x only
    takes that form.
    """

    x: View
    block: int
    #: The dtype of the weights that it is for.
    weights: DType


@attrs.define(eq=False)
class Attention(Primitive):
    """As the op, with at least one key. The masks have the scores' shape, and any strides.

    The key and the value may be any floats.
    """

    x: View
    key: View
    value: View
    mask: View | None
    keep: View | None
    scale: float
    softmax: Softmax
    #: Query i sees keys 0 to i + diagonal, which may be none of them. None hides no key.
    diagonal: Dim | None
    #: With a diagonal, it sees only this many of those keys, the last. 0 sets no limit.
    window: int

    @property
    def hides_keys(self) -> bool:
        return self.softmax == "hiding" and (self.mask is not None or self.diagonal is not None)

    @property
    def flops(self) -> Dim:
        return 2 * (self.x.size + self.output.size) * self.key.shape[2]


@attrs.define(eq=False)
class Gather(Primitive):
    """output[i] is the element `indices[i] * stride` past x[i], of any dtype; all have one shape.

    Indices are int32 or int64, and negative ones count back from `limit`. One that is out of
    range reads nothing, and the run raises an error.
    """

    x: View
    indices: View
    stride: Dim
    limit: Dim


@attrs.define(eq=False)
class Fourier(Primitive):
    """`rfft` of rows of this length, or `irfft` into them. The other's rows are [bins * 2]."""

    x: View
    length: int

    @property
    def flops(self) -> Dim:
        return self.x.shape[0] * int(2.5 * self.length * math.log2(self.length))


@attrs.define(eq=False)
class Sort(Primitive):
    """Sorts the rows of x [rows, length], float32 or int32, as the op does.

    An int64 output [rows, count] gets the positions of the first elements in that order instead.
    """

    x: View
    descending: bool


@attrs.define(eq=False)
class Nonzero(Primitive):
    """The int64 positions at which a bool vector holds, as many as fit, and then zeros."""

    x: View


@attrs.define(eq=False)
class Suppress(Primitive):
    """As the op `non_max_suppression`, with at least one box. x is the scores."""

    x: View
    boxes: View
    settings: View


@attrs.define(eq=False)
class RoiAlign(Primitive):
    """As the op. `images` are indices into the batch, as in `Gather`."""

    x: View
    images: View
    rows: View
    columns: View
    #: The limits of a bin's counts, down and across.
    most_samples: Shape
    takes_max: bool


@attrs.define(eq=False)
class Custom(Primitive):
    """A user's kernel. Its views, of any dtype, are dense, start their buffers and may be empty."""

    other_outputs: tuple[View, ...]
    inputs: tuple[View, ...]
    op: CustomOp
    launch: Launch

    def reads(self) -> list[View]:
        return list(self.inputs)

    def writes(self) -> list[View]:
        return [self.output, *self.other_outputs]

    @property
    def flops(self) -> Dim:
        return self.launch.flops


class IndexedAxis(NamedTuple):
    """An axis of `limit` elements, `stride` apart, and an index into it for each update."""

    indices: View
    stride: Dim
    limit: Dim


@attrs.define(eq=False)
class Scatter(Primitive):
    """Combines each of `updates` [count, ...] in turn with the output [...], in place.

    The axes' indices move the output for each update, and are as in `Gather`. Data has any dtype,
    and rounds to it after each update. Neither updates nor indices lie in the output's buffer.
    """

    updates: View
    axes: tuple[IndexedAxis, ...]
    combine: Combine

    @property
    def count(self) -> Dim:
        return self.updates.shape[0]

    @property
    def first_update(self) -> View:
        return self.updates.restrided(self.updates.shape[1:], self.updates.strides[1:])

    def reads(self) -> list[View]:
        return [self.updates, *(axis.indices for axis in self.axes), self.output]


@attrs.define(eq=False)
class Resample(Primitive):
    """Bilinear interpolation of x [n, h, w, c].

    For each output row and column: an int32 source index, and the float32 weight of the index
    after it. A weight of 0 reads nothing there.
    """

    x: View
    rows: View
    row_weights: View
    columns: View
    column_weights: View


@attrs.define(eq=False)
class Interpolate(Primitive):
    """As the op, along axis 1 or 2 of x [n, h, w, c], which is float32 or uint8."""

    x: View
    starts: View
    weights: View
    axis: int

    @property
    def flops(self) -> Dim:
        return 2 * self.output.size * self.weights.shape[1]
