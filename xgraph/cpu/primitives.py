"""The primitives that the CPU's own passes add to those of lowering."""

from __future__ import annotations

from typing import Literal

import attrs

from xgraph.compiler.lower.primitives import Conv, Primitive, Reduce
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim

Algorithm = Literal[
    "gemm",
    "crossed",
    "blocks",
    "winograd",
    "depthwise",
    "inner_products",
    "small_products",
    "permuted_products",
    "few_outputs",
]


@attrs.define(eq=False)
class CpuProduct(Conv):
    """Any product, as a convolution whose algorithm is chosen. The weights may have batch axes."""

    algorithm: Algorithm = "gemm"
    #: The dtype that it multiplies in.
    arithmetic: str = "float32"

    @property
    def flops(self) -> Dim:
        return 2 * self.output.size * dims.product(self.weights.shape[-3:])


@attrs.define(eq=False)
class SumOfTerms(Reduce):
    """Sums x - center or its squares, or counts bools."""

    native_kind: str = "sum"
    #: Like the output.
    center: View | None = None


@attrs.define(eq=False)
class Rotation(Primitive):
    """The output is a * cos - b * sin, and the second output a * sin + b * cos."""

    a: View
    b: View
    cos: View
    sin: View
    second_output: View

    def reads(self) -> list[View]:
        return [self.a, self.b, self.cos, self.sin]

    def writes(self) -> list[View]:
        return [self.output, self.second_output]

    @property
    def flops(self) -> Dim:
        return 6 * self.output.size
