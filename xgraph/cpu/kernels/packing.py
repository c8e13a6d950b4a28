"""Lays weights out in panels. Tasks do that: once for constants, and otherwise in every run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xgraph.compiler.lower.formula import Formula, Instruction, copy_of
from xgraph.compiler.lower.primitives import Map, Reduce
from xgraph.compiler.lower.view import View
from xgraph.cpu.kernels.rowwise import reduce_tasks
from xgraph.cpu.kernels.tables import table_or_map_task
from xgraph.cpu.machine import Dot
from xgraph.cpu.precompute import precompute
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, Array, DType
from xgraph.ir.quant import Quant
from xgraph.ops.quantization import Stored


class Layout(NamedTuple):
    """Weights [..., out, kh, kw, in] become [..., groups * panels, words, panel] of 4 bytes."""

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
        return dims.round_up(shape[-1], self.alignment)

    def run(self, shape: Shape) -> Dim:
        """The elements in a run."""
        return self.depth(shape) * (shape[-2] if self.merged else 1)

    def words(self, shape: Shape) -> Dim:
        """The words in a run."""
        return dims.ceil_divide(self.run(shape) * _STORED[self.dtype].itemsize, 4)

    def shape(self, shape: Shape) -> Shape:
        words = self.words(shape) * shape[-3] * (1 if self.merged else shape[-2])
        panels = dims.ceil_divide(shape[-4] // self.groups, self.panel)
        padded = dims.round_up(words, 16) if self.form == "matrix" else words
        return *shape[:-4], self.groups * panels, padded, self.panel


_STORED = {"float32": FLOAT32, "bfloat16": BFLOAT16, "int8": INT8}


def panel_width(dot: Dot, columns: Dim) -> int:
    """The widest panel, unless a slightly narrower one leaves no thin remainder."""
    if not isinstance(columns, int):
        return dot.vectors * dot.lanes
    if dot.form == "pairs":
        return dims.round_up(columns, dot.lanes // 2)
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


def combined(view: View, op: str, number: int) -> Formula:
    """A binary op, for which 0 changes nothing, of each integer and the number."""
    load, constant = Instruction("load", INT32, (), 0), Instruction("constant", INT32, (), number)
    steps = load, constant, Instruction(op, INT32, (0, 1))
    return Formula(steps, (view,)) if number else copy_of(view)


def shifted(view: View, amount: int) -> Formula:
    return combined(view, "add", amount)


def signed_offset(dtype: DType) -> int:
    """What packing adds to an integer weight."""
    return -128 if dtype == UINT8 else 0


def _as_words(weights: View, layout: Layout) -> tuple[View, list[Map]]:
    """The elements, dense and padded to whole words, as [..., out, runs, 1, words] of int32."""
    stored, shape = _STORED[layout.dtype], weights.shape
    runs = (*shape[:-3], shape[-3] * (1 if layout.merged else shape[-2]))
    padded = View.temporary(stored, (*runs, layout.words(shape) * 4 // stored.itemsize))
    maps = [_zero(padded)] if padded.size != weights.size else []
    elements = padded.slice(-1, 0, layout.run(shape)).reshape((*shape[:-1], layout.depth(shape)))
    assert elements is not None
    elements = elements.slice(-1, 0, shape[-1])
    maps.append(Map(elements, shifted(weights, signed_offset(weights.dtype))))
    return View.dense(padded.buffer, INT32, (*runs, 1, layout.words(shape))), maps


def pack(target: Target, weights: View, layout: Layout, packed: View) -> list[Task]:
    in_place = layout.dtype == "float32" and layout.form != "pairs"
    source, maps = (weights, []) if in_place else _as_words(weights, layout)
    if layout.form == "pairs":
        source = View.dense(source.buffer, INT64, (*source.shape[:-1], source.shape[-1] // 2))
        packed = View.dense(
            packed.buffer, INT64, (*packed.shape[:-2], packed.shape[-2] // 2, layout.panel)
        )
    *_, outputs, height, width, depth = source.shape
    packed = packed._replace(dtype=source.dtype)
    columns = outputs // layout.groups
    # Padding words are summed. The columns past the last one are computed, but never stored.
    if packed.buffer.kind != "output" and layout.form == "matrix":
        maps.append(_zero(packed))
    source = split(source, -4, layout.groups, columns)
    panels = split(packed, -3, layout.groups, packed.shape[-3] // layout.groups)
    panels = split(split(panels, -2, height * width, depth), -3, height, width)
    lead = len(panels.shape) - 4
    panels = panels.transpose([*range(lead), lead + 3, lead, lead + 1, lead + 2])
    whole, rest = divmod(columns, layout.panel)
    for first, count, size in (0, whole, layout.panel), (whole, 1, rest):
        if count and size:
            part = split(source.slice(-4, first * layout.panel, count * size), -4, count, size)
            maps.append(Map(panels.slice(-5, first, count).slice(-4, 0, size), copy_of(part)))
    return [table_or_map_task(target, part) for part in maps]


def sum_columns(target: Target, weights: View, quant: Quant, sums: View) -> list[Task]:
    """For each output channel, the sum of its weights less their zero point.

    The sums are [..., 1, 1, out], or else [1, taps, out].
    """
    zero_points = View.constant(quant.zero_point.reshape(-1, 1, 1, 1)).broadcast(weights.shape)
    loads = (Instruction("load", INT32, (), i) for i in range(2))
    formula = Formula((*loads, Instruction("subtract", INT32, (0, 1))), (weights, zero_points))
    terms = math.prod(weights.shape[-3:])
    if sums.shape[-2] != 1:
        formula, terms = formula.with_views(lambda v: v.transpose((1, 2, 0, 3))), weights.shape[-1]
    centered = View.temporary(INT32, formula.operands[0].shape)
    rows = View.dense(centered.buffer, INT32, (sums.size, terms, 1))
    reduce = Reduce(View.dense(sums.buffer, INT32, (sums.size, 1, 1)), rows, "sum")
    *before, last = reduce_tasks(target, reduce)
    centering = table_or_map_task(target, Map(centered, formula))
    return [centering, *before, last._replace(primitives=(reduce,))]


def packed_weights(
    target: Target,
    weights: View,
    form: tuple[object, ...],
    shapes: Sequence[Shape],
    tasks_for: Callable[..., list[Task]],
) -> tuple[list[View], list[Task]]:
    """Tensors of words in these shapes, and the tasks that must fill them in every run.

    `tasks_for` gets the tensors, and says how to compute them from the weights. For constant
    weights its tasks run now, unless this `form` of them is already there.
    """
    if not weights.is_constant:
        views = [View.temporary(INT32, shape) for shape in shapes]
        return views, tasks_for(*views)

    def make() -> list[Array]:
        arrays = [target.weights.allocate(shape, INT32) for shape in shapes]
        precompute(target, arrays, tasks_for)
        return arrays

    return list(map(View.constant, target.weights.derived(weights, form, make))), []
