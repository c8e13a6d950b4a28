"""Convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from xgraph.ir.dtypes import FLOAT16, FLOAT32, UINT8
from xgraph.lower.primitives import Conv, Product
from xgraph.lower.view import View
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target
from xgraph.vulkan.kernels import tiling
from xgraph.vulkan.kernels.direct import direct, sliding
from xgraph.vulkan.kernels.operands import Operands
from xgraph.vulkan.kernels.reduction import fold
from xgraph.vulkan.kernels.weights import Packing
from xgraph.vulkan.kernels.workgroup import workgroup_product
from xgraph.vulkan.spirv import Lanes, Operand

#: Up to this many rows, staging B in shared memory costs more than it saves.
_FEW_ROWS = 4
#: A group with fewer outputs would leave most of a tile empty.
_FEW_COLUMNS = 8
_MANY_ROWS, _MANY_PRODUCTS = 1024, 1 << 32


def product(
    target: Target, primitive: Product, pack: Callable[[Packing], View]
) -> Iterator[Dispatch]:
    groups = primitive.groups if isinstance(primitive, Conv) else 1
    narrow = groups > 1 and primitive.output.shape[-1] < _FEW_COLUMNS * groups
    operands = Operands(target, primitive, pack, merge_groups=narrow)
    if narrow and (dispatch := sliding(target, operands)):
        yield dispatch
        return
    if narrow or operands.rows <= _FEW_ROWS or not operands.terms:
        yield from fold(target, direct(operands))
        return
    sizes = operands.batch, operands.rows, operands.columns, operands.terms
    halves = target.stored(operands.a).dtype == operands.packing.source.dtype == FLOAT16
    arithmetic = "int8" if operands.integer else "float32"
    if not operands.integer and target.info.tier != "plain" and (target.half or halves):
        arithmetic = "float16"
    # Blocks are the fastest layout, but a B that changes must be packed anew in every run.
    repaid = operands.rows >= _MANY_ROWS and math.prod(sizes) >= _MANY_PRODUCTS
    blocked = arithmetic == "float16" and target.info.packs_fragments and operands.depth == 1
    blocked &= repaid or not operands.b_in_place
    if not blocked and (dispatch := workgroup_product(target, operands)):
        yield dispatch
    else:
        tile = tiling.choose(target, arithmetic, blocked, *sizes)
        yield from _Tiled(target, operands, tile).dispatches()


class _Tiled:
    """The hooks of gemm.glsl. When the sum is split, a second dispatch adds the parts in order."""

    def __init__(self, target: Target, operands: Operands, tile: tiling.Tiling) -> None:
        self.target, self.operands, self.tile = target, operands, tile
        self.dtype = FLOAT16 if tile.arithmetic == "float16" else FLOAT32
        #: The terms in one step of the template's sum.
        self.step = 4 if operands.integer else 1
        self.steps = -(-operands.terms // self.step)
        self.share = -(-self.steps // (tile.k * tile.splits)) * tile.k
        self.splits = -(-self.steps // self.share)
        self.whole = direct(operands)
        self.partials = View.temporary(self.whole.dtype, (self.splits, self.whole.items * 4))
        dot = operands.integer is not None and target.info.integer_dot
        module = f"gemm_{tile.arithmetic}" + "_dot" * dot + "_blocked" * tile.blocked
        settings = tile.settings(target.info) | {"ONE_ROUND": self.share == tile.k}
        self.kernel = Kernel(target, module, tile.threads(target.info), **settings)

    def dispatches(self) -> Iterator[Dispatch]:
        kernel, operands, tile = self.kernel, self.operands, self.tile
        groups = operands.define_grid(kernel, tile.m, tile.n, self.splits, self.share)
        kernel.hook(self.round_count)
        kernel.hook(self.load_fragment if tile.blocked else self.load_b)
        kernel.hook(self.finish)
        kernel.define("load_a", self.load_bytes if operands.integer else self.load_a)
        if operands.integer:
            kernel.hook(self.a_zero)
            kernel.hook(self.b_zeros)
        name = f"gemm {tile.arithmetic} {tile.m}x{tile.n}" + f"/{self.splits}" * (self.splits > 1)
        yield kernel.dispatch(name, groups, tile.arithmetic)
        if self.splits > 1:
            yield from fold(self.target, self.whole.of_partials(self.partials))

    def round_count(self, first: Operand) -> Operand:
        most, rounds = self.share // self.tile.k, -(-self.steps // self.tile.k)
        if rounds % most == 0:
            return self.kernel.size(most)
        left = self.kernel.call("subtract_int", self.kernel.size(rounds), first // self.tile.k)
        return self.kernel.call("minimum_int", left, self.kernel.size(most))

    def _has_row(self, row: Operand) -> Operand:
        return self.kernel.below(row, self.operands.rows, self.tile.m)

    def _has_column(self, column: Operand) -> Operand:
        return self.kernel.below(column, self.operands.columns, self.tile.n)

    def _a_places(self, batch: Operand, row: Operand, k: Operand, count: int) -> list[Place]:
        """Places that together hold `count` terms, each as wide as A allows."""
        kernel, operands = self.kernel, self.operands
        may_overhang = operands.is_plain and not operands.integer  # Absent lanes read as 0.
        lanes = count if may_overhang else math.gcd(count, operands.run)
        places = []
        for start in range(0, count, lanes):
            inside = kernel.below(k + start, operands.terms, self.tile.k * self.step)
            valid = kernel.all(self._has_row(row), inside)
            places.append(operands.a_place(kernel, batch, row, k + start, lanes, valid))
        return places

    def load_a(self, batch: Operand, row: Operand, k: Operand) -> Lanes:
        kernel, a = self.kernel, self.operands.a
        places = self._a_places(batch, row, k, 16 // self.dtype.itemsize)
        if places[0].lanes > 1:
            return [word for place in places for word in kernel.read_words(a, place, self.dtype)]
        return kernel.encode(self.dtype, [kernel.read(a, place)[0] for place in places])

    def load_bytes(self, batch: Operand, row: Operand, k: Operand) -> Lanes:
        """Absent terms are the zero point."""
        kernel, a = self.kernel, self.operands.a
        zero = self.operands.a_zero(kernel, batch, row, self._has_row(row))
        places = self._a_places(batch, row, k * 4, 16)
        if places[0].lanes >= 4:
            zeros = kernel.call("bitwise_and_int", zero, 0xFF) * 0x01010101
            words = [
                kernel.select(p.valid, w, zeros)
                for p in places
                for w in kernel.read_words(a, p, a.dtype)
            ]
        else:
            words = kernel.pack([x for p in places for x in kernel.read(a, p, fill=zero)], 8)
        return self._signed(a, words)

    def _signed(self, source: View, words: Lanes) -> Lanes:
        """Unsigned bytes and their zero points both move down by 128."""
        if source.dtype != UINT8:
            return words
        return [self.kernel.call("bitwise_xor_int", word, 0x80808080) for word in words]

    def a_zero(self, batch: Operand, row: Operand) -> Operand:
        zero = self.operands.a_zero(self.kernel, batch, row, self._has_row(row))
        return zero - 128 * (self.operands.a.dtype == UINT8)

    def b_zeros(self, batch: Operand, column: Operand) -> Lanes:
        shift = 128 * (self.operands.product.weights.dtype == UINT8)
        return [zero - shift for zero in self.operands.b_zeros(self.kernel, batch, column, 4)]

    def load_fragment(self, batch: Operand, k: Operand, column: Operand, lane: Operand) -> Lanes:
        kernel, operands = self.kernel, self.operands
        _, width, depth = self.target.info.matrix_shape
        blocks = operands.blocked_b((width, depth))
        across, down = column // width, k // depth
        # A tile that hangs over repeats the last block: unused columns, or terms of zero.
        if operands.columns % self.tile.n:
            across = kernel.call("minimum_int", across, kernel.size(blocks.shape[-3] - 1))
        if operands.terms % self.tile.k:
            down = kernel.call("minimum_int", down, kernel.size(blocks.shape[-2] - 1))
        at = [(batch, operands.batch_axes), (across, 1), (down, 1), (lane * 8, 1)]
        return kernel.read_words(blocks, Place(at, 8), FLOAT16)

    def load_b(self, batch: Operand, k: Operand, column: Operand) -> Lanes:
        kernel, operands, lanes = self.kernel, self.operands, 16 // self.dtype.itemsize
        valid = kernel.all(kernel.below(k, self.steps, self.tile.k), self._has_column(column))
        if operands.integer:
            words = operands.b_bytes(kernel, batch, k, column, valid)
            return self._signed(operands.product.weights, words)
        if operands.depth == 1:
            place = operands.b_place(batch, k, column, lanes, valid)
            return kernel.read_words(operands.b, place, self.dtype)
        at = k // operands.depth, k % operands.depth
        return kernel.encode(self.dtype, operands.b_terms(kernel, batch, *at, column, lanes, valid))

    def finish(
        self, batch: Operand, row: Operand, column: Operand, first: Operand, sums: Lanes
    ) -> None:
        kernel, operands = self.kernel, self.operands
        valid = kernel.all(self._has_row(row), self._has_column(column))
        if self.splits == 1:
            operands.finish(kernel, operands.place(batch, row, column, 4, valid), sums)
            return
        width = -(-operands.columns // 4) * 4
        at = (batch * kernel.size(operands.rows) + row) * kernel.size(width) + column
        place = Place([(first // kernel.size(self.share), 1), (at, 1)], 4, valid)
        kernel.write(self.partials, place, sums)
