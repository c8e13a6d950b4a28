"""The hooks of the two templates that compute a product tile by tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from xgraph.compiler.guards import example, typical
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide, round_up
from xgraph.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT8
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.direct import direct
from xgraph.vulkan.kernels.fold import fold
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.kernels.operands import Operands
from xgraph.vulkan.kernels.tiling import Tiling
from xgraph.vulkan.shaders.kernel import Kernel, Place, is_vector
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import decode, encode, pack_fields


class Gemm:
    """The hooks of gemm.glsl. When the sum is split, a second dispatch adds the parts in order."""

    def __init__(self, target: Target, operands: Operands, tile: Tiling, aligns: bool) -> None:
        """With `aligns`, an A that could only be read piecemeal is copied first."""
        self.target, self.operands, self.tile = target, operands, tile
        self.dtype = FLOAT16 if tile.arithmetic == "float16" else FLOAT32
        #: The terms in one step of the template's sum, and the steps in one chunk.
        self.step, self.chunk = tile.step_terms, tile.chunk_steps
        self.steps = ceil_divide(operands.terms, self.step)
        self.share = ceil_divide(self.steps, tile.k * tile.splits) * tile.k
        self.splits = ceil_divide(self.steps, self.share) if tile.splits > 1 else 1
        self.whole = direct(operands)
        self.partials = View.temporary(self.whole.dtype, (self.splits, self.whole.items * 4))
        #: A as aligned chunks, [batch, rows, words], where reading it piecemeal would cost more.
        self.restaged: View | None = None
        if aligns and self._reads_piecemeal():
            words = round_up(self.steps, tile.k) // self.chunk * 4
            self.restaged = View.temporary(INT32, (operands.batch, operands.rows, words))
        settings = tile.settings(target.info) | {"ONE_ROUND": self.share == tile.k}
        self.kernel = Kernel(target, self._module(), tile.threads(target.info), **settings)

    def _module(self) -> str:
        dot = self.operands.integer is not None and self.target.info.integer_dot
        return f"gemm_{self.tile.arithmetic}" + "_dot" * dot + "_int4" * (self.tile.kind == "int4")

    def _define_hooks(self) -> None:
        self.kernel.hook(self.load_b)
        self.kernel.hook(self.finish)
        if self.tile.kind == "int4":
            self.kernel.hook(self.load_scales)
        if self.operands.integer:
            self.kernel.hook(self.b_zeros)

    def dispatches(self) -> Iterator[Dispatch]:
        kernel, tile = self.kernel, self.tile
        groups = self._define_grid()
        self._define_hooks()
        kernel.hook(self.round_count)
        if self.restaged is None:
            kernel.define("load_a", functools.partial(self._a_chunk, kernel))
        else:
            yield self._restage(self.restaged)
        if self.operands.integer:
            kernel.hook(self.a_zero)
        parts = f"/{example(self.splits)}" * (self.splits != 1)
        arithmetic = "split" if tile.kind == "split" else tile.arithmetic
        name = f"gemm {arithmetic} {tile.m}x{tile.n}{parts}"
        yield kernel.dispatch(name, groups, arithmetic, tile.on_matrix_units)
        if self.splits != 1:
            yield from fold(self.target, self.whole.of_partials(self.partials))

    def _define_grid(self) -> Dim:
        """Gives each workgroup a tile and a part of the sum, and returns their number."""
        kernel, operands, height, width = self.kernel, self.operands, self.tile.m, self.tile.n
        down, across = ceil_divide(operands.rows, height), ceil_divide(operands.columns, width)
        # Walking down bands of tiles, the workgroups in flight share rows of both A and B.
        band = dims.common_divisor(down, 8) if typical(across) > 8 else 1
        grid = operands.batch, self.splits, down // band, across, band

        @kernel.hook
        def locate(group: Operand) -> Lanes:
            batch, split, outer, column, inner = kernel.split(group, grid)
            return [
                batch,
                (outer * band + inner) * height,
                column * width,
                split * kernel.size(self.share),
            ]

        kernel.define("group_count", lambda: kernel.size(math.prod(grid)))
        return math.prod(grid)

    def round_count(self, first: Operand) -> Operand:
        most, rounds = self.share // self.tile.k, ceil_divide(self.steps, self.tile.k)
        if rounds % most == 0:
            return self.kernel.size(most)
        left = self.kernel.call("subtract_int", self.kernel.size(rounds), first // self.tile.k)
        return self.kernel.call("minimum_int", left, self.kernel.size(most))

    def _has_row(self, kernel: Kernel, row: Operand) -> Operand:
        return kernel.below(row, self.operands.rows, self.tile.m)

    def _has_column(self, column: Operand) -> Operand:
        return self.kernel.below(column, self.operands.columns, self.tile.n)

    def _reads_piecemeal(self) -> bool:
        a, terms = self.target.stored(self.operands.a), self.chunk * self.step
        whole = a.shape[-1] % terms == 0 and is_vector(a, self.operands.place(0, 0, 0, terms, True))
        return self.operands.is_plain and not whole

    def _restage(self, copy: View) -> Dispatch:
        """Makes the product read a copy of A, and returns the dispatch that writes that."""
        shape = *copy.shape[:2], copy.shape[2] // 4

        def place(batch: Operand, row: Operand, chunk: Operand, valid: Operand = True) -> Place:
            return Place([(batch, 1), (row, 1), (chunk * 4, 1)], 4, valid)

        def compute(kernel: Kernel, item: Operand) -> None:
            batch, row, chunk = kernel.split(item, shape)
            words = self._a_chunk(kernel, batch, row, chunk * self.chunk)
            kernel.write(copy, place(batch, row, chunk), words)

        @self.kernel.hook
        def load_a(batch: Operand, row: Operand, k: Operand) -> Lanes:
            valid = self._has_row(self.kernel, row)
            return self.kernel.read(copy, place(batch, row, k // self.chunk, valid))

        return each_item(self.target, "align", math.prod(shape), compute)

    def _a_places(self, kernel: Kernel, batch: Operand, row: Operand, k: Operand) -> list[Place]:
        """Places that together hold a chunk of terms, each as wide as A allows."""
        operands, count = self.operands, self.chunk * self.step
        may_overhang = operands.is_plain and not operands.integer  # Absent lanes read as 0.
        lanes = count if may_overhang else dims.common_divisor(count, operands.run)
        has_row, places = self._has_row(kernel, row), []
        if has_row is not True and operands.is_plain:
            # The sums of such rows are dropped, and a load with no condition can start sooner.
            has_row, row = True, kernel.call("minimum_int", row, kernel.size(operands.rows - 1))
        for start in range(0, count, lanes):
            term = k * self.step + start
            inside = kernel.below(term, operands.terms, self.tile.k * self.step)
            valid = kernel.all(has_row, inside)
            places.append(operands.a_place(kernel, batch, row, term, lanes, valid))
        return places

    def _a_chunk(self, kernel: Kernel, batch: Operand, row: Operand, k: Operand) -> Lanes:
        """Four words of A, from step k of the sum. Absent terms stand for the real number 0."""
        a, places = self.operands.a, self._a_places(kernel, batch, row, k)
        if not self.operands.integer:
            if places[0].lanes > 1:
                return [word for p in places for word in kernel.read_words(a, p, self.dtype)]
            return encode(kernel, self.dtype, [kernel.read(a, p)[0] for p in places])
        zero = self.operands.a_zero(kernel, batch, row, self._has_row(kernel, row))
        if places[0].lanes >= 4:
            zeros = kernel.call("bitwise_and_int", zero, 0xFF) * 0x01010101
            words = [
                kernel.select(p.valid, w, zeros)
                for p in places
                for w in kernel.read_words(a, p, a.dtype)
            ]
        else:
            words = pack_fields(
                kernel, [x for p in places for x in kernel.read(a, p, fill=zero)], 8
            )
        return _signed(kernel, a, words)

    def a_zero(self, batch: Operand, row: Operand) -> Operand:
        zero = self.operands.a_zero(self.kernel, batch, row, self._has_row(self.kernel, row))
        return zero - 128 * (self.operands.a.dtype == UINT8)

    def b_zeros(self, batch: Operand, column: Operand) -> Lanes:
        shift = 128 * (self.operands.product.weights.dtype == UINT8)
        return [zero - shift for zero in self.operands.b_zeros(self.kernel, batch, column, 4)]

    def _has_b(self, k: Operand, column: Operand) -> Operand:
        has_step = self.kernel.below(k, self.steps, self.tile.k)
        return self.kernel.all(has_step, self._has_column(column))

    def load_scales(self, batch: Operand, k: Operand, column: Operand) -> Lanes:
        return self.operands.scale_words(self.kernel, batch, k, column, self._has_b(k, column))

    def load_b(self, batch: Operand, k: Operand, column: Operand) -> Lanes:
        kernel, operands, lanes = self.kernel, self.operands, self.chunk
        valid = self._has_b(k, column)
        if self.tile.kind == "int4":
            place = operands.b_place(kernel, batch, k // 8, column, 4, valid)
            return kernel.read(operands.b, place)
        if operands.integer:
            words = operands.b_bytes(kernel, batch, k, column, valid)
            return _signed(kernel, operands.product.weights, words)
        if operands.depth == 1:
            place = operands.b_place(kernel, batch, k, column, lanes, valid)
            return kernel.read_words(operands.b, place, self.dtype)
        at = k // operands.depth, k % operands.depth
        return encode(
            kernel, self.dtype, operands.b_terms(kernel, batch, *at, column, lanes, valid)
        )

    def _column_place(self, batch: Operand, column: Operand) -> Place:
        return self.operands.place(batch, 0, column, 4, self._has_column(column))

    def _result_place(self, batch: Operand, row: Operand, column: Operand) -> Place:
        valid = self.kernel.all(self._has_row(self.kernel, row), self._has_column(column))
        return self.operands.place(batch, row, column, 4, valid)

    def finish(
        self,
        batch: Operand,
        row: Operand,
        column: Operand,
        first: Operand,
        sums: Lanes,
        known: Mapping[View, Lanes] | None = None,
    ) -> None:
        kernel, operands, place = self.kernel, self.operands, self._result_place(batch, row, column)
        if self.splits == 1:
            operands.finish(kernel, place, sums, known, self._column_place(batch, column))
            return
        width = round_up(operands.columns, 4)
        at = (batch * kernel.size(operands.rows) + row) * kernel.size(width) + column
        place = Place([(first // kernel.size(self.share), 1), (at, 1)], 4, place.valid)
        kernel.write(self.partials, place, sums)


class RegisterGemm(Gemm):
    """The hooks of gemm_registers.glsl."""

    def _module(self) -> str:
        return f"gemm_registers_{self.tile.kind}"

    def _define_hooks(self) -> None:
        kernel, operands = self.kernel, self.operands
        sums, middle = operands.integer, 128 * (operands.a.dtype == UINT8)
        operands.interleave(np.dtype(self.tile.arithmetic))
        kernel.hook(self.load_interleaved)
        is_shifted = sums and (sums.row_parameters or sums.zero_point != middle)
        if is_shifted or self.tile.kind == "split":
            kernel.hook(self.load_summary)
        bias, residual = (operands.bias, operands.residual) if self.splits == 1 else (None, None)

        def load(view: View | None, place: Callable[..., Place], *at: Operand) -> Lanes:
            if view is None:
                return [0] * 4
            words = kernel.read_words(view, place(*at), self.target.stored(view).dtype)
            return [*words, 0, 0, 0][:4]

        kernel.define("load_bias", functools.partial(load, bias, self._column_place))
        kernel.define("load_residual", functools.partial(load, residual, self._result_place))

        @kernel.hook
        def finish(*arguments: Any) -> None:
            known = {
                view: decode(kernel, self.target.stored(view).dtype, words, 4)
                for view, words in zip((bias, residual), arguments[-2:], strict=True)
                if view is not None
            }
            self.finish(*arguments[:-2], known=known)  # type: ignore[misc]

    def load_interleaved(
        self, batch: Operand, row: Operand, rows_ahead: Operand, column: Operand
    ) -> Lanes:
        """`rows_ahead` is added last, so that a round's loads share one address."""
        kernel, b = self.kernel, self.operands.b
        rows, width = b.shape[-2:]
        has_row = kernel.below(row + rows_ahead, rows, self.tile.k // 4)
        valid = kernel.all(has_row, kernel.below(column, width, 4 * self.tile.n))
        place = self.operands.b_place(kernel, batch, row, column, 4, valid)
        first = kernel.address(b, kernel.offset(b, place.coordinates))
        address = kernel.call("advance", first, rows_ahead * kernel.size(width), 4)
        return kernel.call("load16", address, valid)

    def load_summary(self, batch: Operand, column: Operand) -> Lanes:
        at = [self.operands.matrix(self.kernel, batch), (0, 1), (column, 1)]
        return self.kernel.read(self.operands.summary, Place(at, 4, self._has_column(column)))


def _signed(kernel: Kernel, source: View, words: Lanes) -> Lanes:
    """Unsigned bytes and their zero points both move down by 128."""
    if source.dtype != UINT8:
        return words
    return [kernel.call("bitwise_xor_int", word, 0x80808080) for word in words]
