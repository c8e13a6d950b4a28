"""The one layout in which products read their second operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from xgraph.compiler.lower.primitives import Conv, Product
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dims import Dim, ceil_divide, round_up
from xgraph.ir.dtypes import FLOAT16, FLOAT32, FLOATS, INT4, INT8, INT32, UINT8, Array, DType
from xgraph.ir.quant import Quant
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import Fold, fold_at_once
from xgraph.vulkan.kernels.items import each_crosswise
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import encode, pack_fields


class Packing(NamedTuple):
    """Rearranges [..., *terms, columns] into dense [..., rows, columns], padded with zeros.

    A row holds one term of floats or int32. Narrower integers fill int32 words with several.
    """

    source: View
    term_axes: int
    dtype: DType
    #: Whether it is for gemm_registers.glsl. A word then holds two terms of float16, and the words
    #: are shuffled so that a subgroup's lanes read neighbouring chunks. See `_word_origins`.
    is_interleaved: bool = False
    #: Whether narrow integers stay elements of their own, with one term in a row.
    is_table: bool = False
    #: Whether the result is instead one row, which sums up each column. See `_summarize`.
    is_summary: bool = False

    @property
    def bits(self) -> int:
        """The width of one term in a word."""
        return 32 if self._keeps_dtype else 4 if self.dtype == INT4 else 8 * self.dtype.itemsize

    @property
    def _keeps_dtype(self) -> bool:
        return self.is_table or (self.dtype in FLOATS and not self.is_interleaved)

    @property
    def terms(self) -> Dim:
        return math.prod(self.source.shape[-1 - self.term_axes : -1])

    def once(self) -> Packing:
        """Of only the matrices that differ, so that every batch of them finds the same copy."""
        batch_axes = len(self.source.shape) - 1 - self.term_axes
        view = self.source.without_repeats(batch_axes)
        first = next((i for i in range(batch_axes) if view.shape[i] != 1), batch_axes)
        return self._replace(source=view.restrided(view.shape[first:], view.strides[first:]))

    def new_view(self, kind: Literal["constant", "temporary"]) -> View:
        *batch, columns = self.source.shape[: -1 - self.term_axes] + self.source.shape[-1:]
        shape = (*batch, ceil_divide(self.terms * self.bits, 32), round_up(columns, 8))
        if self.is_summary:
            shape = (*batch, 1, shape[-1])
        elif self.is_interleaved:
            rows = round_up(shape[-2], 32 if self.dtype == FLOAT32 else 16)
            shape = (*batch, rows // 4, round_up(columns, 32) * 4)
        dtype = self.dtype if self._keeps_dtype else INT32
        return View.dense(Buffer(kind, math.prod(shape) * dtype.itemsize), dtype, shape)

    def _read(
        self, kernel: Kernel, source: View, at: Sequence[Operand], lanes: int, valid: Operand
    ) -> Lanes:
        """From a batch, a term and a column."""
        counts = len(source.shape) - 1 - self.term_axes, self.term_axes, 1
        valid = kernel.all(
            valid, kernel.below(at[1], self.terms), kernel.below(at[2], source.shape[-1])
        )
        return kernel.read(source, Place(list(zip(at, counts, strict=True)), lanes, valid))

    def dispatch(self, target: Target, packed: View) -> Dispatch:
        return (self._summarize if self.is_summary else self._into_rows)(target, packed)

    def _summarize(self, target: Target, packed: View) -> Dispatch:
        """The sum of a column of integers, and the `column_scale` of a column of floats."""
        shape, is_float = (math.prod(packed.shape[:-2]), packed.shape[-1]), self.dtype in FLOATS

        def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
            outer, column = kernel.split(item, shape)
            (x,) = self._read(kernel, self._bytes, (outer, term, column), 1, True)
            if is_float:
                return job.combine(kernel, total, kernel.call("weight_measures", x))
            return [total[0] + (kernel.call("signed_field", x, 0, self.bits)), *total[1:]]

        def finish(kernel: Kernel, item: Operand, total: Lanes) -> None:
            number = kernel.call("column_scale", total) if is_float else total[0]
            kernel.write(packed, Place([(item, len(packed.shape))]), [number])

        kind, dtype = ("max", FLOAT32) if is_float else ("sum", INT32)
        job = Fold("pack", kind, dtype, packed.size, self.terms, accumulate, finish, True)
        return fold_at_once(target, job)

    @property
    def _bytes(self) -> View:
        """An int4 array has a byte for each element."""
        return self.source._replace(dtype=UINT8) if self.dtype == INT4 else self.source

    def _word_origins(self, row: Operand, chunk: Operand) -> list[tuple[Operand, Operand, int]]:
        """For a chunk's words: their rows of words in B, first columns and numbers of columns.

        An interleaved chunk holds what the lane `chunk % 32` needs in the header `rounds_*.h`.
        """
        if not self.is_interleaved:
            return [(row, chunk * 4, 4)]
        four_columns, own = chunk // 4 * 4, chunk % 4
        if self.dtype == FLOAT32:
            return [(row // 8 * 32 + own * 8 + row % 8, four_columns, 4)]
        if self.dtype == FLOAT16:
            k = row // 4 * 16 + own * 4 + row // 2 % 2 * 2
            return [(k + i, four_columns + row % 2 * 2, 2) for i in range(2)]
        column = chunk // 32 * 32 + chunk % 8 * 4 + chunk // 8 % 4
        return [(row * 4 + i, column, 1) for i in range(4)]

    def _into_rows(self, target: Target, packed: View) -> Dispatch:
        *batch, rows, columns = packed.shape
        depth = 32 // self.bits

        def word(kernel: Kernel, fields: Sequence[Operand]) -> Operand:
            if self.dtype in FLOATS and self.is_interleaved:
                return encode(kernel, self.dtype, fields)[0]
            return pack_fields(kernel, fields, self.bits)[0]

        def compute(
            kernel: Kernel, outer: Operand, row: Operand, chunk: Operand, valid: Operand
        ) -> None:
            lanes = []
            for k, column, count in self._word_origins(row, chunk):
                terms = [
                    self._read(kernel, self._bytes, (outer, k * depth + i, column), count, True)
                    for i in range(depth)
                ]
                lanes += [word(kernel, fields) for fields in zip(*terms, strict=True)]
            kernel.write(
                packed, Place([(outer, len(batch)), (row, 1), (chunk * 4, 1)], 4, valid), lanes
            )

        return each_crosswise(target, "pack", (math.prod(batch), rows, columns // 4), compute)


def weight_packing(target: Target, product: Product) -> Packing:
    weights = target.stored(product.weights)
    rank, term_axes = len(weights.shape), 3 if isinstance(product, Conv) else 1
    columns_axis = rank - term_axes - 1
    order = [*range(columns_axis), *range(columns_axis + 1, rank), columns_axis]
    narrowed = target.half and weights.dtype in FLOATS
    return Packing(weights.transpose(order), term_axes, FLOAT16 if narrowed else weights.dtype)


def scale_packing(product: Product) -> Packing:
    """The scales of a matrix product's weights. They are float16 if that is exact."""
    quant = product.weight_quant
    assert quant is not None
    dtype = FLOAT16 if quant.has_half_scales else FLOAT32
    return Packing(_by_block(product, quant, quant.stored_parameters[0]), 1, dtype)


def zero_packing(product: Product) -> Packing | int:
    """Likewise their zero points, as bytes, or else the one that all share."""
    quant = product.weight_quant
    assert quant is not None
    if not (zeros := quant.stored_parameters[1]).ndim:
        return int(zeros)
    dtype = UINT8 if product.weights.dtype == UINT8 else INT8
    return Packing(_by_block(product, quant, zeros), 1, dtype, is_table=True)


def _by_block(product: Product, quant: Quant, numbers: Array) -> View:
    """As [blocks, columns], after the experts if there are any. A whole row may be one block."""
    view, experts = View.constant(numbers), product.weights.shape[:1] * bool(product.picks)
    if quant.block:
        return view.transpose((0, 2, 1) if experts else (1, 0))
    if experts and quant.axis == 0:
        view = view.restrided((*experts, 1, 1), (*view.strides, 0, 0))
    return view.broadcast((*experts, 1, product.weights.shape[-2]))
