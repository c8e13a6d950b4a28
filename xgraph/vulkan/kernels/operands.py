"""Presents a convolution or a matrix product as one batched A x B, for every product kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from xgraph.compiler.lower.primitives import Conv, Product
from xgraph.compiler.lower.view import View
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import FLOAT16, FLOATS, INT4, INT8, UINT8, Array, DType
from xgraph.vulkan.dispatch import Target
from xgraph.vulkan.kernels.elementwise import evaluate
from xgraph.vulkan.kernels.lookup import checked_index
from xgraph.vulkan.kernels.pool import window_pixel
from xgraph.vulkan.kernels.weights import Packing, scale_packing, weight_packing, zero_packing
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import pack_fields


class Operands:
    """A is [batch, rows, terms] and B is [batch, terms, columns].

    A convolution's groups are the batch. With `merge_groups` they are columns instead, each of
    which then has a part of A to itself. With experts, each of the batch picks its matrix of B.
    """

    def __init__(
        self, target: Target, product: Product, pack: Callable[[Packing], View], merge_groups: bool
    ) -> None:
        self.product, self.integer = product, product.integer
        self._conv = product if isinstance(product, Conv) else None
        self._groups = self._conv.groups if self._conv and not merge_groups else 1
        self.merged = merge_groups and self._conv is not None and self._conv.groups > 1
        self.output = self._arranged(product.output)
        self._row_axes = 3 if self._conv else 1
        self.batch_axes = len(self.output.shape) - self._row_axes - 1
        self.batch = math.prod(self.output.shape[: self.batch_axes])
        self.rows = math.prod(self.output.shape[self.batch_axes : -1])
        self.columns = self.output.shape[-1]
        self.a = self._first_operand()

        self.packing = weight_packing(target, product)
        self.terms, self._pack = self.packing.terms, pack
        #: The terms in one row of B.
        self.depth = 32 // self.packing.bits

        quant = product.weight_quant
        #: The terms that share a scale, unless that follows the sum.
        self._block = 0
        self._scales: View | float | None = None
        self._zeros: View | float | None = None
        if quant is not None and self.terms:
            if quant.block or product.picks:
                self._block = min(quant.block or int(self.terms), int(self.terms))
                self._scales, zeros = pack(scale_packing(product)), zero_packing(product)
                self._zeros = zeros if isinstance(zeros, int) else pack(zeros)
            else:
                self._scales, self._zeros = map(self._by_column, (quant.scale, quant.zero_point))

    def _arranged(self, view: View) -> View:
        """A view of the output's shape, with the batch first."""
        if not self._conv:
            return view
        columns, step = view.shape[3] // self._groups, view.strides[3]
        return view.restrided(
            (self._groups, *view.shape[:3], columns), (columns * step, *view.strides)
        )

    def _first_operand(self) -> View:
        x = self.product.x
        if not self._conv:
            return x
        groups, channels = self._conv.groups, self.product.weights.shape[3]
        if self.merged:
            shape = 1, *x.shape[:3], channels, groups, self.columns // groups
            return x.restrided(shape, (0, *x.strides[:3], 1, channels, 0))
        return x.restrided((groups, *x.shape[:3], channels), (channels, *x.strides[:3], 1))

    @property
    def b_in_place(self) -> bool:
        """Whether B can be read where it lies. Constants are always packed."""
        view = self.packing.source
        is_constant = self.packing.once().source.is_constant
        is_floats = view.dtype in FLOATS and not self.packing.is_interleaved
        return not view.size or (is_floats and view.has_dense_rows and not is_constant)

    @functools.cached_property
    def b(self) -> View:
        view = self.packing.source if self.b_in_place else self._packed(self.packing)
        if not self._conv or self.packing.is_interleaved:
            return view
        columns = self.columns if self._groups > 1 else view.shape[-1]
        shape = self._groups, *view.shape[:-1], columns
        return view.restrided(shape, (columns * view.strides[-1], *view.strides))

    def interleave(self, dtype: DType) -> None:
        """Makes B words of `dtype`, as in `Packing.is_interleaved`. Call it before `b` is used."""
        source = self.packing.source
        if self._conv:
            shape = self._groups, *source.shape[:-1], self.columns
            source = source.restrided(shape, (self.columns * source.strides[-1], *source.strides))
        self.packing = self.packing._replace(source=source, dtype=dtype, is_interleaved=True)

    @functools.cached_property
    def summary(self) -> View:
        """Like an interleaved `b`, with the one row of `Packing.is_summary`."""
        return self._packed(self.packing._replace(is_summary=True))

    def _packed(self, packing: Packing) -> View:
        batch = packing.source.shape[: -1 - packing.term_axes]
        packed = self._pack(packing.once())
        return packed.broadcast((*batch, *packed.shape[-2:]))

    def _by_column(self, numbers: Array) -> View | float:
        if np.all(numbers == numbers.flat[0]):
            return numbers.flat[0].item()
        return self._arranged(View.constant(numbers).broadcast(self.product.output.shape))

    def matrix(self, kernel: Kernel, batch: Operand, notes: bool = False) -> tuple[Operand, int]:
        """The first coordinate of B. `notes` is as for `checked_index`."""
        if (picks := self.product.picks) is None:
            return batch, self.batch_axes
        place = Place([(batch, len(picks.shape))])
        return checked_index(kernel, picks, place, self.product.weights.shape[0], notes), 1

    def _block_at(
        self, kernel: Kernel, batch: Operand, block: Operand, column: Operand
    ) -> list[tuple[Operand, int]]:
        """The coordinates of a scale or a zero point."""
        return [self.matrix(kernel, batch)] * bool(self.product.picks) + [(block, 1), (column, 1)]

    @property
    def is_plain(self) -> bool:
        """Whether each row of A is a row of x."""
        conv = self._conv
        return conv is None or (
            conv.weights.shape[1:3] == conv.stride == (1, 1)
            and conv.padding == (0, 0)
            and conv.x.shape[1:3] == conv.output.shape[1:3]
        )

    @property
    def has_centered_b(self) -> bool:
        """Whether B is signed bytes that have no zero point."""
        return self.product.weights.dtype == INT8 and self._zeros in (None, 0)

    @property
    def has_plain_nibbles(self) -> bool:
        """Whether each word of B is 4-bit numbers times one float16 scale."""
        is_half = isinstance(self._scales, View) and self._scales.dtype == FLOAT16
        return is_half and self.depth == 8 and self._block % 8 == 0 and self._zeros == 0

    def scale_words(
        self, kernel: Kernel, batch: Operand, k: Operand, column: Operand, valid: Operand
    ) -> Lanes:
        """Of term k of four columns, if B has plain nibbles."""
        assert isinstance(self._scales, View)
        place = Place(self._block_at(kernel, batch, k // self._block, column), 4, valid)
        return kernel.read_words(self._scales, place, FLOAT16)

    @property
    def run(self) -> Dim:
        """How many terms of A lie side by side."""
        return self.product.weights.shape[-1]

    @property
    def b_rows(self) -> Dim:
        return ceil_divide(self.terms, self.depth)

    def place(
        self, batch: Operand, row: Operand, column: Operand, lanes: int, valid: Operand
    ) -> Place:
        """Of the output."""
        return Place([(batch, self.batch_axes), (row, self._row_axes), (column, 1)], lanes, valid)

    def a_place(
        self,
        kernel: Kernel,
        batch: Operand,
        row: Operand,
        k: Operand,
        lanes: int,
        valid: Operand,
    ) -> Place:
        """Lanes run along the terms, and must not leave their `run`."""
        conv = self._conv
        if conv is None or self.is_plain:
            return self.place(batch, row, k, lanes, valid)
        image, *output = kernel.split(row, conv.output.shape[:3])
        tap, channel = k // (self.run or 1), k % (self.run or 1)
        pixel, inside = window_pixel(kernel, conv, conv.weights.shape[1:3], output, tap)
        return Place(
            [(batch, 1), (image, 1), *pixel, (channel, 1)], lanes, kernel.all(valid, inside)
        )

    def a_zero(self, kernel: Kernel, batch: Operand, row: Operand, valid: Operand) -> Operand:
        assert self.integer is not None
        if self.integer.row_parameters is None:
            return kernel.parameter(self.integer.zero_point)
        (zero,) = kernel.read(self.integer.row_parameters, self.place(batch, row, 1, 1, valid))
        return kernel.call("cast_float_int", zero)

    def b_place(
        self,
        kernel: Kernel,
        batch: Operand,
        row: Operand,
        column: Operand,
        lanes: int,
        valid: Operand,
    ) -> Place:
        matrix = self.matrix(kernel, batch)
        return Place([matrix, (row, len(self.b.shape) - matrix[1] - 1), (column, 1)], lanes, valid)

    def b_zeros(self, kernel: Kernel, batch: Operand, column: Operand, lanes: int) -> Lanes:
        inside = kernel.below(column, self.columns)
        return _lanes(kernel, self._zeros or 0, self.place(batch, 0, column, lanes, inside))

    def b_fields(self, kernel: Kernel, words: Lanes, index: Operand) -> Lanes:
        """Term number `index` of each word of packed integers."""
        field = "unsigned_field" if self.product.weights.dtype == UINT8 else "signed_field"
        bits = self.packing.bits
        return [kernel.call(field, word, index * bits, bits) for word in words]

    def b_terms(
        self,
        kernel: Kernel,
        batch: Operand,
        row: Operand,
        index: Operand,
        column: Operand,
        lanes: int,
        valid: Operand,
    ) -> Lanes:
        """Term `row * depth + index` of some columns: centered integers, or floats."""
        values = kernel.read(self.b, self.b_place(kernel, batch, row, column, lanes, valid))
        if self.depth == 1:
            return values
        values = self.b_fields(kernel, values, index)
        if not self._block:
            zeros = self.b_zeros(kernel, batch, column, lanes)
            centered = [value - zero for value, zero in zip(values, zeros, strict=True)]
            return centered if self.integer else kernel.lanewise("cast_int_float", centered)
        if self._block % self.depth:
            block = (
                kernel.call("minimum_int", row * self.depth + index, self.terms - 1) // self._block
            )
        else:
            block = row // (self._block // self.depth)
        at = Place(self._block_at(kernel, batch, block, column), lanes, valid)
        zeros, scales = (_lanes(kernel, table, at) for table in (self._zeros, self._scales))
        centered = [value - zero for value, zero in zip(values, zeros, strict=True)]
        return kernel.lanewise(
            "multiply_float", kernel.lanewise("cast_int_float", centered), scales
        )

    def b_bytes(
        self, kernel: Kernel, batch: Operand, row: Operand, column: Operand, valid: Operand
    ) -> Lanes:
        """For four columns, terms `4 * row` to `4 * row + 3` as a word of bytes."""
        if self.product.weights.dtype != INT4:
            return kernel.read(self.b, self.b_place(kernel, batch, row, column, 4, valid))
        words = kernel.read(self.b, self.b_place(kernel, batch, row // 2, column, 4, valid))
        terms = [self.b_fields(kernel, words, row % 2 * 4 + i) for i in range(4)]
        return [pack_fields(kernel, fields, 8)[0] for fields in zip(*terms, strict=True)]

    @property
    def bias(self) -> View | None:
        """The first that the sums meet, arranged like the output."""
        bias = (self.integer and self.integer.bias) or self.product.bias
        return bias and self._arranged(bias.broadcast(self.product.output.shape))

    @property
    def residual(self) -> View | None:
        """An operand of the epilogue that differs from row to row, such as a skip connection."""
        views = map(self._arranged, self.product.epilogue.operands)
        return next((x for x in views if self._has_rows(x) and x.dtype.itemsize <= 4), None)

    def _has_rows(self, view: View) -> bool:
        """Whether an arranged view differs from row to row."""
        return any(stride != 0 for stride in view.strides[self.batch_axes : -1])

    def _may_overflow(self, bias: View | None) -> bool:
        """Whether an integer sum with this bias might not fit int32."""
        if bias is None or not bias.is_constant or not isinstance(self.terms, int):
            return bias is not None
        return np.abs(bias.array(), dtype=np.int64).max(initial=0) + self.terms * 255**2 >= 2**31

    def finish(
        self,
        kernel: Kernel,
        place: Place,
        sums: Sequence[Operand],
        known: Mapping[View, Lanes] | None = None,
        columns: Place | None = None,
    ) -> None:
        """Takes the sums through the scales, the bias and the epilogue, and stores them.

        `columns` is the same place in the first row. Read there, one load can serve many rows.
        """
        known, columns = known or {}, columns or place
        product, integer, lanes = self.product, self.integer, list(sums)
        self.matrix(kernel, place.coordinates[0][0], notes=True)

        def by_column(view: View) -> Lanes:
            view = self._arranged(view.broadcast(product.output.shape))
            return known[view] if view in known else kernel.read(view, columns)

        if integer is not None:
            bias = [0] * len(lanes) if integer.bias is None else by_column(integer.bias)
            if self._may_overflow(integer.bias):
                lanes = kernel.lanewise("exact_sum", lanes, bias)
            else:
                totals = [lane + addend for lane, addend in zip(lanes, bias, strict=True)]
                lanes = kernel.lanewise("cast_int_float", totals)
            scale = self._by_column(integer.scale)
            scale = scale if isinstance(scale, View) else kernel.parameter(scale)
            scales = _lanes(kernel, scale, columns)
            if integer.row_parameters is not None:
                at = Place([*place.coordinates[:2], (0, 1)], 1, place.valid)
                row_scale = kernel.read(integer.row_parameters, at) * place.lanes
                scales = kernel.lanewise("multiply_float", row_scale, scales)
            lanes = kernel.lanewise("multiply_float", lanes, scales)
        elif self._scales is not None and not self._block:
            lanes = kernel.lanewise("multiply_float", lanes, _lanes(kernel, self._scales, columns))
        if product.bias is not None:
            lanes = kernel.lanewise("add_float", lanes, by_column(product.bias))
        epilogue = product.epilogue.with_views(self._arranged)
        shared = {x: kernel.read(x, columns) for x in epilogue.operands if not self._has_rows(x)}
        lanes = evaluate(kernel, epilogue, place, lanes, {**shared, **known})
        kernel.write(self.output, place, lanes)


def _lanes(kernel: Kernel, table: View | float | None, place: Place) -> Lanes:
    return kernel.read(table, place) if isinstance(table, View) else [table] * place.lanes
