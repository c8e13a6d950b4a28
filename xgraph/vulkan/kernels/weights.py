"""The one layout in which products read their second operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from xgraph.compiler.guards import example
from xgraph.compiler.lower.primitives import Conv, Product
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dims import Dim, ceil_divide, round_up
from xgraph.ir.dtypes import FLOAT16, FLOAT32, FLOATS, INT4, INT8, INT32, UINT8, Array, DType
from xgraph.ir.quant import Quant
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import as_bits
from xgraph.vulkan.kernels.items import each_crosswise
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import encode, pack_fields


class Packing(NamedTuple):
    """Rearranges [..., *terms, columns] into dense [..., rows, columns], padded with zeros.

    A row holds one term of floats or int32. Narrower integers fill int32 words with several.
    With a `block` of (columns, terms), the result is [..., column blocks, term blocks, elements],
    for matrix units.
    """

    source: View
    term_axes: int
    dtype: DType
    block: tuple[int, ...] = ()
    #: Whether narrow integers stay elements of their own, with one term in a row.
    is_table: bool = False

    @property
    def bits(self) -> int:
        """The width of one term in a word."""
        return 32 if self._keeps_dtype else 4 if self.dtype == INT4 else 8 * self.dtype.itemsize

    @property
    def _keeps_dtype(self) -> bool:
        return self.is_table or self.dtype in FLOATS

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
        if self.block:
            # Steps past the end of the sum read one more block, of zeros.
            counts = ceil_divide(columns, self.block[0]), ceil_divide(self.terms, self.block[1]) + 1
            shape = (*batch, *counts, math.prod(self.block))
        dtype = self.dtype if self._keeps_dtype else INT32
        return View.dense(Buffer(kind, math.prod(shape) * dtype.itemsize), dtype, shape)

    def dispatch(self, target: Target, packed: View) -> Dispatch:
        return (self._into_blocks if self.block else self._into_rows)(target, packed)

    def _read(
        self, kernel: Kernel, source: View, at: Sequence[Operand], lanes: int, valid: Operand
    ) -> Lanes:
        """From a batch, a term and a column."""
        counts = len(source.shape) - 1 - self.term_axes, self.term_axes, 1
        valid = kernel.all(
            valid, kernel.below(at[1], self.terms), kernel.below(at[2], source.shape[-1])
        )
        return kernel.read(source, Place(list(zip(at, counts, strict=True)), lanes, valid))

    def _into_blocks(self, target: Target, packed: View) -> Dispatch:
        (width, depth), count = self.block, math.prod(packed.shape[:-1])
        grid = math.prod(packed.shape[:-3]), packed.shape[-2], packed.shape[-3]
        source, _ = as_bits(target, [self.source, packed])
        threads, repeats = target.threads(128), 4 if example(count) > 256 * target.cores else 1
        kernel = Kernel(
            target, "pack_fragments", threads, FRAGMENT_N=width, FRAGMENT_K=depth, REPEATS=repeats
        )

        @kernel.hook
        def load(fragment: Operand, k: Operand, column: Operand) -> Operand:
            outer, down, across = kernel.split(fragment, grid)
            at = outer, down * depth + k, across * width + column
            lanes = self._read(kernel, source, at, 1, kernel.below(fragment, count))
            return lanes[0] if source.dtype not in FLOATS else encode(kernel, FLOAT16, lanes)[0]

        @kernel.hook
        def store(fragment: Operand, lane: Operand, chunk: Lanes) -> None:
            outer, down, across = kernel.split(fragment, grid)
            at = [(outer, len(packed.shape) - 3), (across, 1), (down, 1), (lane * 8, 1)]
            address = kernel.address(packed, kernel.offset(packed, at), writes=True)
            kernel.call("store16", address, kernel.below(fragment, count), chunk)

        each = threads // target.info.subgroup_size * repeats
        return kernel.dispatch("pack", ceil_divide(count, each), "float16")

    def _into_rows(self, target: Target, packed: View) -> Dispatch:
        # An int4 array has a byte for each element.
        source = self.source._replace(dtype=UINT8) if self.dtype == INT4 else self.source
        *batch, rows, columns = packed.shape
        depth = 32 // self.bits

        def compute(
            kernel: Kernel, outer: Operand, row: Operand, chunk: Operand, valid: Operand
        ) -> None:
            terms = [
                self._read(kernel, source, (outer, row * depth + i, chunk * 4), 4, True)
                for i in range(depth)
            ]
            lanes = [
                pack_fields(kernel, fields, self.bits)[0] for fields in zip(*terms, strict=True)
            ]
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
