"""Lays weights out in panels. Packing is made of primitives, so it can run once or in a plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xgraph.compiler.lower.formula import Formula, Instruction, copy_of
from xgraph.compiler.lower.primitives import Map, Primitive, Reduce
from xgraph.compiler.lower.view import Buffer, View
from xgraph.cpu.machine import Dot
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, Array, DType
from xgraph.ir.quant import Quant
from xgraph.ops.quantization import Stored

Work = list[Primitive | Task]


class Layout(NamedTuple):
    """Weights [..., out, kh, kw, in] become [..., groups * panels, steps, panel] of 4 bytes."""

    dtype: str
    panel: int
    groups: int = 1
    #: Whether the taps of a filter's row follow each other in the input, as one run.
    merged: bool = False
    form: str = "plain"

    @property
    def alignment(self) -> int:
        """Pixels are padded to a multiple of this: a zero weight would not cancel a stray NaN."""
        return 2 if self.dtype == "bfloat16" else 1

    def depth(self, shape: Shape) -> Dim:
        return shape[-1] + -shape[-1] % self.alignment

    def run(self, shape: Shape) -> Dim:
        """The elements in a run."""
        return self.depth(shape) * (shape[-2] if self.merged else 1)

    def steps(self, shape: Shape) -> Dim:
        """The steps in a run."""
        return -(-self.run(shape) * _STORED[self.dtype].itemsize // 4)

    def shape(self, shape: Shape) -> Shape:
        steps = self.steps(shape) * shape[-3] * (1 if self.merged else shape[-2])
        panels = dims.ceil_divide(shape[-4] // self.groups, self.panel)
        padded = steps + -steps % 16 if self.form == "matrix" else steps
        return *shape[:-4], self.groups * panels, padded, self.panel


_STORED = {"float32": FLOAT32, "bfloat16": BFLOAT16, "int8": INT8}


def panel_width(dot: Dot, columns: Dim) -> int:
    """The widest panel, unless a slightly narrower one leaves no thin remainder."""
    if not isinstance(columns, int):
        return dot.vectors * dot.lanes
    if dot.form == "pairs":
        return columns + -columns % (dot.lanes // 2)
    vectors, widest = dims.ceil_divide(columns, dot.lanes), dot.vectors
    # Bytes are narrowed four vectors at a time.
    if dot.dtype != "int8" and 3 < widest < vectors and (vectors % 3 or 3) > (vectors % 4 or 4):
        widest -= 1
    return min(vectors, widest) * dot.lanes


def real_weights(weights: View, quant: Quant | None) -> View:
    """Narrow or quantized constant weights [..., out, kh, kw, in] as float32."""
    if weights.dtype == FLOAT32:
        return weights
    array = weights.array()
    if quant is None:
        return View.constant(array.astype(FLOAT32))
    scale, zero_point = (
        quant.spread(array.shape) if quant.block else (quant.scale, quant.zero_point)
    )
    along = (len(scale) if scale.ndim else 1, 1, 1, -1)
    return View.constant(Stored(array, scale.reshape(along), zero_point.reshape(along)).real())


def split(view: View, axis: int, count: Dim, size: Dim) -> View:
    """The first `count * size` elements of a negative axis, as two axes."""
    index = len(view.shape) + axis
    shape, strides = list(view.shape), list(view.strides)
    shape[index : index + 1] = count, size
    strides.insert(index, strides[index] * size)
    return view.restrided(tuple(shape), tuple(strides))


def _zero(view: View) -> Map:
    return Map(view, copy_of(View.constant(np.zeros((), view.dtype)).broadcast(view.shape)))


def per_column(numbers: Array, columns: Dim, dtype: DType) -> View:
    """A dense vector, from a number for each column or one for all."""
    if numbers.size == 1:
        return View.table(numbers.item(), columns, dtype)
    return View.constant(np.ascontiguousarray(numbers, dtype))


def shifted(view: View, amount: int) -> Formula:
    load, constant = Instruction("load", INT32, (), 0), Instruction("constant", INT32, (), amount)
    return (
        Formula((load, constant, Instruction("add", INT32, (0, 1))), (view,))
        if amount
        else copy_of(view)
    )


def signed_offset(dtype: DType) -> int:
    """What packing adds to an integer weight."""
    return -128 if dtype == UINT8 else 0


def _as_words(work: Work, weights: View, layout: Layout) -> View:
    """The elements, dense and padded to whole steps, as [..., out, runs, 1, steps] of int32."""
    stored, shape = _STORED[layout.dtype], weights.shape
    runs = (*shape[:-3], shape[-3] * (1 if layout.merged else shape[-2]))
    padded = View.temporary(stored, (*runs, layout.steps(shape) * 4 // stored.itemsize))
    if padded.size != weights.size:
        work.append(_zero(padded))
    elements = padded.slice(-1, 0, layout.run(shape)).reshape((*shape[:-1], layout.depth(shape)))
    assert elements is not None
    elements = elements.slice(-1, 0, shape[-1])
    work.append(Map(elements, shifted(weights, signed_offset(weights.dtype))))
    return View.dense(padded.buffer, INT32, (*runs, 1, layout.steps(shape)))


def pack(weights: View, layout: Layout, packed: View) -> Work:
    work: Work = []
    in_place = layout.dtype == "float32" and layout.form != "pairs"
    source = weights if in_place else _as_words(work, weights, layout)
    if layout.form == "pairs":
        source = View.dense(source.buffer, INT64, (*source.shape[:-1], source.shape[-1] // 2))
        packed = View.dense(
            packed.buffer, INT64, (*packed.shape[:-2], packed.shape[-2] // 2, layout.panel)
        )
    *_, outputs, height, width, depth = source.shape
    packed = packed._replace(dtype=source.dtype)
    columns = outputs // layout.groups
    # Padding steps are summed. The columns past the last one are computed, but never stored.
    if packed.buffer.kind != "output" and layout.form == "matrix":
        work.append(_zero(packed))
    source = split(source, -4, layout.groups, columns)
    target = split(packed, -3, layout.groups, packed.shape[-3] // layout.groups)
    target = split(split(target, -2, height * width, depth), -3, height, width)
    lead = len(target.shape) - 4
    target = target.transpose([*range(lead), lead + 3, lead, lead + 1, lead + 2])
    whole, rest = divmod(columns, layout.panel)
    for first, count, size in (0, whole, layout.panel), (whole, 1, rest):
        if count and size:
            part = split(source.slice(-4, first * layout.panel, count * size), -4, count, size)
            work.append(Map(target.slice(-5, first, count).slice(-4, 0, size), copy_of(part)))
    return work


def sum_columns(weights: View, quant: Quant, sums: View) -> Work:
    """For each output channel, the sum of its weights less their zero point."""
    zero_points = View.constant(quant.zero_point.reshape(-1, 1, 1, 1)).broadcast(weights.shape)
    loads = (Instruction("load", INT32, (), i) for i in range(2))
    formula = Formula((*loads, Instruction("subtract", INT32, (0, 1))), (weights, zero_points))
    centered = View.temporary(INT32, weights.shape)
    rows = View.dense(centered.buffer, INT32, (sums.size, math.prod(weights.shape[-3:]), 1))
    return [
        Map(centered, formula),
        Reduce(View.dense(sums.buffer, INT32, (sums.size, 1, 1)), rows, "sum"),
    ]


def made_by(
    target: Target,
    work: Work,
    weights: View,
    form: tuple[object, ...],
    shapes: Sequence[Shape],
    describe: Callable[..., Work],
) -> list[View]:
    """Tensors of 4-byte elements that `describe` computes from weights: once, for constants.

    For other weights, what computes them is added to `work`.
    """
    if not weights.is_constant:
        views = [View.temporary(INT32, shape) for shape in shapes]
        work += describe(*views)
        return views

    def make() -> list[Array]:
        arrays = [target.weights.allocate(shape, INT32) for shape in shapes]
        views = [
            View.dense(Buffer("output", a.nbytes, i), INT32, a.shape) for i, a in enumerate(arrays)
        ]
        target.execute(target, describe(*views), arrays)
        return arrays

    return list(map(View.constant, target.weights.derived(weights, form, make)))
