"""Describes a primitive's dispatches as a step of a plan."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.compiler.lower.primitives import Primitive, Product
from xgraph.compiler.lower.view import Buffer
from xgraph.ir.dtypes import FLOATS
from xgraph.runtime.backend import Step
from xgraph.runtime.work import Method, narrow_width, step_of
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import Followed
from xgraph.vulkan.kernels.excite import Excite
from xgraph.vulkan.kernels.matvec import MatVec
from xgraph.vulkan.kernels.weights import weight_packing


def describe(target: Target, primitive: Primitive, dispatches: Sequence[Dispatch]) -> Step:
    arithmetic = next((d.arithmetic for d in dispatches if d.arithmetic != "float32"), "float32")
    widths: dict[Buffer, float] = {
        view.buffer: target.stored(view).dtype.itemsize
        for view in (*primitive.reads(), *primitive.writes())
    }
    products = [primitive] if isinstance(primitive, Product) else []
    if isinstance(primitive, MatVec):
        products = [columns.product for job in primitive.jobs for columns in job.columns]
    if isinstance(primitive, Excite):
        products = list(primitive.layers)
    for product in products:
        if product.weights.is_constant:
            dtype = weight_packing(target, product).dtype
            width = dtype.itemsize if dtype in FLOATS else narrow_width(product)
            widths[product.weights.buffer] = width
    method = ("float16", 3.0) if arithmetic == "split" else (arithmetic, 1.0)
    methods = [Method(primitive, *method)]
    if isinstance(primitive, Followed):
        methods = [Method(primitive.first, *method), Method(primitive.map)]
    return step_of(" + ".join(d.name for d in dispatches), methods, widths)
