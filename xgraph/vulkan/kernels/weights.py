"""The one layout in which products read their second operand."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.ir.dtypes import FLOATS, INT4, INT32, UINT8, DType
from xgraph.lower.view import Buffer, View
from xgraph.vulkan.device import aligned
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target
from xgraph.vulkan.kernels.elementwise import as_bits, each_crosswise, each_item
from xgraph.vulkan.spirv import Operand


class Packing(NamedTuple):
    """Rearranges [..., *terms, columns] into dense [..., rows, columns], padded with zeros.

    A row holds one term of floats or int32. Narrower integers fill int32 words with several.
    With a `block` of (columns, terms), the result is [..., column blocks, term blocks, *block].
    """

    source: View
    term_axes: int
    dtype: DType
    block: tuple[int, ...] = ()

    @property
    def bits(self) -> int:
        """The width of one term in a word."""
        return 4 if self.dtype == INT4 else 32 if self.dtype in FLOATS else 8 * self.dtype.itemsize

    @property
    def terms(self) -> int:
        return math.prod(self.source.shape[-1 - self.term_axes : -1])

    def new_view(self, kind: str) -> View:
        *batch, columns = self.source.shape[: -1 - self.term_axes] + self.source.shape[-1:]
        shape = (*batch, -(-self.terms * self.bits // 32), aligned(columns, 8))
        if self.block:
            # Steps past the end of the sum read one more block, of zeros.
            counts = -(-columns // self.block[0]), -(-self.terms // self.block[1]) + 1
            shape = (*batch, *counts, *self.block)
        dtype = self.dtype if self.dtype in FLOATS else INT32
        return View.dense(Buffer(kind, math.prod(shape) * dtype.itemsize), dtype, shape)  # type: ignore[arg-type]

    def dispatch(self, target: Target, packed: View) -> Dispatch:
        return (self._into_blocks if self.block else self._into_rows)(target, packed)

    def _into_blocks(self, target: Target, packed: View) -> Dispatch:
        """Each thread writes eight terms of one column, or of four if those lie side by side."""
        source, output = as_bits(target, [self.source, packed])
        batch_axes, columns = len(packed.shape) - 4, source.shape[-1]
        *batch, column_blocks, term_blocks, width, depth = packed.shape
        across = 4 if source.has_dense_rows else 1
        grid = math.prod(batch), term_blocks, column_blocks, width // across, depth // 8

        def compute(kernel: Kernel, item: Operand) -> None:
            outer, term_block, column_block, inner, half = kernel.split(item, grid)
            column, k = column_block * width + inner * across, term_block * depth + half * 8
            inside = kernel.below(column, columns, width)
            if across == 1:
                rank = len(source.shape)
                turned = source.transpose(
                    [*range(batch_axes), rank - 1, *range(batch_axes, rank - 1)]
                )
                at = [(outer, batch_axes), (column, 1), (k, self.term_axes)]
                lines = [
                    kernel.read(
                        turned, Place(at, 8, kernel.all(inside, kernel.below(k, self.terms)))
                    )
                ]
            else:
                terms = [self._term(kernel, source, outer, k + i, column, inside) for i in range(8)]
                lines = [list(line) for line in zip(*terms, strict=True)]
            for i, line in enumerate(lines):
                block = [(outer, batch_axes), (column_block, 1), (term_block, 1)]
                kernel.write(
                    output, Place([*block, (inner * across + i, 1), (half * 8, 1)], 8), line
                )

        return each_item(target, "pack", math.prod(grid), compute)

    def _term(
        self,
        kernel: Kernel,
        source: View,
        outer: Operand,
        k: Operand,
        column: Operand,
        inside: Operand,
    ) -> list[Operand]:
        """Term k of four columns."""
        at = [(outer, len(source.shape) - 1 - self.term_axes), (k, self.term_axes), (column, 1)]
        return kernel.read(source, Place(at, 4, kernel.all(inside, kernel.below(k, self.terms))))

    def _into_rows(self, target: Target, packed: View) -> Dispatch:
        # An int4 array has a byte for each element.
        source = self.source._replace(dtype=UINT8) if self.dtype == INT4 else self.source
        *batch, rows, columns = packed.shape
        depth = 32 // self.bits

        def compute(
            kernel: Kernel, outer: Operand, row: Operand, chunk: Operand, valid: Operand
        ) -> None:
            inside = kernel.below(chunk * 4, source.shape[-1], 8)
            terms = [
                self._term(kernel, source, outer, row * depth + i, chunk * 4, inside)
                for i in range(depth)
            ]
            lanes = [kernel.pack(fields, self.bits)[0] for fields in zip(*terms, strict=True)]
            kernel.write(
                packed, Place([(outer, len(batch)), (row, 1), (chunk * 4, 1)], 4, valid), lanes
            )

        return each_crosswise(target, "pack", (math.prod(batch), rows, columns // 4), compute)
