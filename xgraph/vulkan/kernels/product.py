"""Convolutions and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from xgraph.compiler.choices import choose
from xgraph.compiler.guards import example, typical
from xgraph.compiler.lower.primitives import Conv, Product
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Symbolic, ceil_divide, round_up
from xgraph.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT8
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels import tiling
from xgraph.vulkan.kernels.direct import direct, sliding
from xgraph.vulkan.kernels.fold import fold
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.kernels.operands import Operands
from xgraph.vulkan.kernels.weights import Packing
from xgraph.vulkan.shaders.kernel import Kernel, Place, is_vector
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import encode, pack_fields

#: Up to this many rows, staging B in shared memory costs more than it saves.
_FEW_ROWS = 4
#: A group with fewer outputs would leave most of a tile empty.
_FEW_COLUMNS = 8
#: The tuner times `direct` for up to this many rows, and splits within this factor of the model's.
_MOST_DIRECT_ROWS, _SPLITS_APART = 64, 4
_MANY_ROWS, _MANY_COLUMNS, _MANY_PRODUCTS = 1024, 1024, 1 << 32


def product(
    target: Target, primitive: Product, pack: Callable[[Packing], View]
) -> Iterator[Dispatch]:
    groups = primitive.groups if isinstance(primitive, Conv) else 1
    narrow = groups > 1 and typical(primitive.output.shape[-1]) < _FEW_COLUMNS * groups
    operands = Operands(target, primitive, pack, merge_groups=narrow)
    slides = sliding(target, operands) if narrow else None
    possible = ["sliding"] if slides else ["gemm"] if operands.terms and not narrow else []
    possible.append("direct")
    usual = "direct" if not narrow and typical(operands.rows) <= _FEW_ROWS else possible[0]

    def is_close(algorithm: str) -> bool:
        return algorithm != "direct" or narrow or typical(operands.rows) <= _MOST_DIRECT_ROWS

    algorithm = choose("algorithm", primitive.nodes, usual, lambda: possible, str, is_close)
    if slides and algorithm == "sliding":
        yield slides
        return
    if algorithm == "direct":
        yield from fold(target, direct(operands))
        return
    sizes = [*map(typical, (operands.batch, operands.rows, operands.columns, operands.terms))]
    halves = target.stored(operands.a).dtype == operands.packing.source.dtype == FLOAT16
    arithmetic = "int8" if operands.integer else "float32"
    if not operands.integer and target.info.tier != "plain" and (target.half or halves):
        arithmetic = "float16"
    large = math.prod(sizes) >= _MANY_PRODUCTS
    # Blocks are the fastest layout, but a B that changes must be packed anew in every run. That
    # pays sooner if its rows are not aligned.
    repaid = large and typical(operands.rows) >= _MANY_ROWS * (1 if operands.columns % 8 else 2)
    blocked = arithmetic == "float16" and target.info.packs_fragments and operands.depth == 1
    blocked &= repaid or not operands.b_in_place
    rows_vary = isinstance(operands.rows, Symbolic)
    # A few rows read half floats in the plain layout, and a second copy would double their memory.
    blocked &= not (target.decodes and rows_vary and primitive.weights.dtype != FLOAT32)
    widens = arithmetic == "float16" and target.info.rounds_float16 and operands.has_plain_nibbles
    form = "blocked" if blocked else "int4" if widens else ""
    tile = _choose_tile(primitive, target.info, target.cores, arithmetic, form, *sizes, rows_vary)
    yield from _Tiled(target, operands, tile, large).dispatches()


def _choose_tile(primitive: Product, *problem: Any) -> tiling.Tiling:
    """`problem` is what `tiling.ranked` takes."""

    def every() -> list[tiling.Tiling]:
        return tiling.ranked(*problem, every=True)  # type: ignore[misc]

    def splits() -> list[tiling.Tiling]:
        return [other for other in every() if other.name == tile.name]

    def is_close(other: tiling.Tiling) -> bool:
        return tile.splits <= other.splits * _SPLITS_APART <= tile.splits * _SPLITS_APART**2

    tile = choose("tile", primitive.nodes, tiling.choose(*problem), every, lambda x: x.name)
    return choose("splits", primitive.nodes, tile, splits, lambda x: str(x.splits), is_close)


class _Tiled:
    """The hooks of gemm.glsl. When the sum is split, a second dispatch adds the parts in order."""

    def __init__(
        self, target: Target, operands: Operands, tile: tiling.Tiling, large: bool
    ) -> None:
        self.target, self.operands, self.tile = target, operands, tile
        self.dtype = FLOAT16 if tile.arithmetic == "float16" else FLOAT32
        #: The terms in one step of the template's sum.
        self.step = 4 if operands.integer else 1
        self.steps = ceil_divide(operands.terms, self.step)
        self.share = ceil_divide(self.steps, tile.k * tile.splits) * tile.k
        self.splits = ceil_divide(self.steps, self.share) if tile.splits > 1 else 1
        self.whole = direct(operands)
        self.partials = View.temporary(self.whole.dtype, (self.splits, self.whole.items * 4))
        self.chunk = 16 // self.dtype.itemsize
        #: A as aligned chunks, [batch, rows, words], where reading it piecemeal would cost more.
        self.restaged: View | None = None
        if large and typical(operands.columns) >= _MANY_COLUMNS and self._reads_piecemeal():
            words = round_up(self.steps, tile.k) // self.chunk * 4
            self.restaged = View.temporary(INT32, (operands.batch, operands.rows, words))
        dot = operands.integer is not None and target.info.integer_dot
        module = f"gemm_{tile.arithmetic}" + "_dot" * dot + f"_{tile.form}" * bool(tile.form)
        settings = tile.settings(target.info) | {"ONE_ROUND": self.share == tile.k}
        self.kernel = Kernel(target, module, tile.threads(target.info), **settings)

    def dispatches(self) -> Iterator[Dispatch]:
        kernel, operands, tile = self.kernel, self.operands, self.tile
        groups = self._define_grid()
        kernel.hook(self.round_count)
        kernel.hook(self.load_fragment if tile.blocked else self.load_b)
        kernel.hook(self.finish)
        if tile.form == "int4":
            kernel.hook(self.load_scales)
        if self.restaged is None:
            kernel.define("load_a", functools.partial(self._a_chunk, kernel))
        else:
            yield self._restage(self.restaged)
        if operands.integer:
            kernel.hook(self.a_zero)
            kernel.hook(self.b_zeros)
        name = f"gemm {tile.arithmetic} {tile.m}x{tile.n}" + f"/{example(self.splits)}" * (
            self.splits != 1
        )
        yield kernel.dispatch(name, groups, tile.arithmetic)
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
        places = []
        for start in range(0, count, lanes):
            term = k * self.step + start
            inside = kernel.below(term, operands.terms, self.tile.k * self.step)
            valid = kernel.all(self._has_row(kernel, row), inside)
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
        at = [operands.matrix(kernel, batch), (across, 1), (down, 1), (lane * 8, 1)]
        return kernel.read_words(blocks, Place(at, 8), FLOAT16)

    def _has_b(self, k: Operand, column: Operand) -> Operand:
        has_step = self.kernel.below(k, self.steps, self.tile.k)
        return self.kernel.all(has_step, self._has_column(column))

    def load_scales(self, batch: Operand, k: Operand, column: Operand) -> Lanes:
        return self.operands.scale_words(self.kernel, batch, k, column, self._has_b(k, column))

    def load_b(self, batch: Operand, k: Operand, column: Operand) -> Lanes:
        kernel, operands, lanes = self.kernel, self.operands, self.chunk
        valid = self._has_b(k, column)
        if self.tile.form == "int4":
            return kernel.read(
                operands.b, operands.b_place(kernel, batch, k // 8, column, 4, valid)
            )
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

    def finish(
        self, batch: Operand, row: Operand, column: Operand, first: Operand, sums: Lanes
    ) -> None:
        kernel, operands = self.kernel, self.operands
        valid = kernel.all(self._has_row(kernel, row), self._has_column(column))
        if self.splits == 1:
            operands.finish(kernel, operands.place(batch, row, column, 4, valid), sums)
            return
        width = round_up(operands.columns, 4)
        at = (batch * kernel.size(operands.rows) + row) * kernel.size(width) + column
        place = Place([(first // kernel.size(self.share), 1), (at, 1)], 4, valid)
        kernel.write(self.partials, place, sums)


def _signed(kernel: Kernel, source: View, words: Lanes) -> Lanes:
    """Unsigned bytes and their zero points both move down by 128."""
    if source.dtype != UINT8:
        return words
    return [kernel.call("bitwise_xor_int", word, 0x80808080) for word in words]
