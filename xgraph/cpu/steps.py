"""Describes a stage as a step of a plan."""

from __future__ import annotations

from xgraph.compiler.lower.view import Buffer
from xgraph.cpu.kernels import crossed, winograd
from xgraph.cpu.primitives import CpuProduct
from xgraph.cpu.task import Task
from xgraph.ir import dtypes
from xgraph.runtime.backend import Step
from xgraph.runtime.work import Method, narrow_width, step_of

_SHARES_OF_PRODUCTS = {"winograd": winograd.SHARE_OF_PRODUCTS, "crossed": crossed.SHARE_OF_PRODUCTS}


def describe(stage: Task) -> Step:
    chain = stage.chain()[::-1]
    methods: list[Method] = []
    widths: dict[Buffer, float] = {}
    for task in *chain, *stage.siblings:
        for primitive in task.primitives:
            if not isinstance(primitive, CpuProduct):
                methods.append(Method(primitive, share=task.kernel != "look_up"))
                continue
            share = _SHARES_OF_PRODUCTS.get(primitive.algorithm, 1)
            methods.append(Method(primitive, primitive.arithmetic, share))
            if primitive.weights.is_constant:
                widths[primitive.weights.buffer] = _packed_width(primitive, task)
    return step_of(" > ".join(task.label or task.kernel for task in chain), methods, widths)


def _packed_width(product: CpuProduct, task: Task) -> float:
    if product.algorithm == "blocks":
        return narrow_width(product)
    if product.algorithm == "winograd":
        return winograd.packed_width(task)
    return dtypes.BY_NAME[product.arithmetic].itemsize
