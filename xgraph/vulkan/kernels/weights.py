"""The one layout in which products read their second operand."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.ir.dtypes import FLOATS, INT4, INT32, UINT8, DType
from xgraph.lower.view import Buffer, View
from xgraph.vulkan.device import aligned
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target
from xgraph.vulkan.kernels.elementwise import each_crosswise
from xgraph.vulkan.spirv import Operand


class Packing(NamedTuple):
    """Rearranges [..., *terms, columns] into dense [..., rows, columns], padded with zeros.

    A row holds one term of floats or int32. Narrower integers fill int32 words with several.
    """

    source: View
    term_axes: int
    dtype: DType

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
        dtype = self.dtype if self.dtype in FLOATS else INT32
        return View.dense(Buffer(kind, math.prod(shape) * dtype.itemsize), dtype, shape)  # type: ignore[arg-type]

    def dispatch(self, target: Target, packed: View) -> Dispatch:
        # An int4 array has a byte for each element.
        source = self.source._replace(dtype=UINT8) if self.dtype == INT4 else self.source
        *batch, rows, columns = packed.shape
        depth = 32 // self.bits

        def compute(
            kernel: Kernel, outer: Operand, row: Operand, chunk: Operand, valid: Operand
        ) -> None:
            def term(k: Operand) -> list[Operand]:
                inside = kernel.all(
                    kernel.below(k, self.terms), kernel.below(chunk * 4, source.shape[-1], 8)
                )
                at = [(outer, len(batch)), (k, self.term_axes), (chunk * 4, 1)]
                return kernel.read(source, Place(at, 4, inside))

            terms = [term(row * depth + i) for i in range(depth)]
            lanes = [kernel.pack(fields, self.bits)[0] for fields in zip(*terms, strict=True)]
            kernel.write(
                packed, Place([(outer, len(batch)), (row, 1), (chunk * 4, 1)], 4, valid), lanes
            )

        return each_crosswise(target, "pack", (math.prod(batch), rows, columns // 4), compute)
