"""Turns each primitive into tasks for the native kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.primitives import Map, Primitive
from xgraph.cpu.kernels import (
    blocks,
    crossed,
    depthwise,
    few_channels,
    gemm,
    inner_products,
    rowwise,
    selections,
    small_products,
    winograd,
)
from xgraph.cpu.kernels.attention import attention_tasks
from xgraph.cpu.kernels.custom import custom_tasks
from xgraph.cpu.kernels.elementwise import rotation_task
from xgraph.cpu.kernels.epilogue import split_epilogue
from xgraph.cpu.kernels.fourier import fourier_tasks
from xgraph.cpu.kernels.pool import pool_task
from xgraph.cpu.kernels.scatter import scatter_tasks
from xgraph.cpu.kernels.tables import table_or_map_task
from xgraph.cpu.primitives import Algorithm, CpuProduct, Rotation, SumOfTerms
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task


def select_tasks(target: Target, primitives: list[Primitive]) -> list[Task]:
    """A primitive's last task writes its output. Those before it prepare operands."""
    tasks: list[Task] = []
    for primitive in primitives:
        *before, last = _RULES[type(primitive)](target, primitive)
        # The last task stands for the whole primitive in a plan, unless an earlier one asks to.
        is_claimed = any(primitive in task.primitives for task in before)
        for task in [*before, last] if is_claimed else before:
            parts = tuple(attrs.evolve(part, nodes=primitive.nodes) for part in task.primitives)
            tasks.append(task._replace(primitives=parts))
        if not is_claimed:
            tasks.append(last._replace(primitives=(primitive,)))
    return tasks


def _product_tasks(target: Target, product: CpuProduct) -> list[Task]:
    epilogue = split_epilogue(product, target.bfloat16)
    *before, task = _ALGORITHMS[product.algorithm](target, product, epilogue)
    if epilogue.rest is None:
        return [*before, task]
    rest = table_or_map_task(target, Map(product.output, epilogue.rest))
    if task.can_fill_window and not task.is_tiny:
        return [*before, rest._replace(source=task, primitives=())]
    return [*before, task._replace(primitives=(product,)), rest]


_ALGORITHMS: dict[Algorithm, Callable[..., list[Task]]] = {
    "gemm": gemm.gemm_tasks,
    "crossed": crossed.crossed_tasks,
    "blocks": blocks.blocks_tasks,
    "winograd": winograd.winograd_tasks,
    "depthwise": depthwise.depthwise_tasks,
    "inner_products": inner_products.inner_products_tasks,
    "small_products": small_products.small_products_tasks,
    "permuted_products": few_channels.few_channels_tasks,
    "few_outputs": few_channels.few_channels_tasks,
}
_RULES: dict[type, Callable[[Target, Any], list[Task]]] = {
    Map: lambda target, p: [table_or_map_task(target, p)],
    Rotation: lambda target, p: [rotation_task(target.isa, p)],
    CpuProduct: _product_tasks,
    primitives.Attention: attention_tasks,
    primitives.Pool: lambda target, p: [pool_task(target, p)],
    primitives.Normalize: rowwise.normalize_tasks,
    primitives.Reduce: rowwise.reduce_tasks,
    SumOfTerms: rowwise.reduce_tasks,
    primitives.QuantizeBlocks: blocks.quantize_blocks_tasks,
    primitives.QuantizeRows: rowwise.quantize_rows_tasks,
    primitives.Fourier: fourier_tasks,
    primitives.Sort: selections.sort_tasks,
    primitives.Nonzero: selections.nonzero_tasks,
    primitives.Suppress: selections.suppress_tasks,
    primitives.RoiAlign: selections.roi_align_tasks,
    primitives.Custom: custom_tasks,
    primitives.Gather: rowwise.gather_tasks,
    primitives.Scatter: scatter_tasks,
    primitives.Interpolate: rowwise.interpolate_tasks,
    primitives.Resample: rowwise.resample_tasks,
}
