"""Turns each primitive into tasks for the native kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.formula import PLAIN, copy_of
from xgraph.compiler.lower.primitives import Map, MatMul, Primitive
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import blocks, depthwise, gemm, inner_products, rowwise, winograd
from xgraph.cpu.kernels.elementwise import rotation_task
from xgraph.cpu.kernels.epilogue import split_epilogue
from xgraph.cpu.kernels.packing import split
from xgraph.cpu.kernels.pool import pool_task
from xgraph.cpu.kernels.scatter import scatter_tasks
from xgraph.cpu.kernels.tables import table_or_map_task
from xgraph.cpu.passes.algorithms import as_conv, with_algorithm
from xgraph.cpu.primitives import Algorithm, CpuProduct, Rotation, SumOfTerms
from xgraph.cpu.records import NORMS, TRIANGLES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window, as_rows, linked
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32


def select_tasks(target: Target, primitives: list[Primitive]) -> list[Task]:
    """A primitive's last task writes its output. Those before it prepare operands."""
    tasks: list[Task] = []
    for primitive in primitives:
        *before, last = _RULES[type(primitive)](target, primitive)
        for task in before:
            parts = tuple(attrs.evolve(part, nodes=primitive.nodes) for part in task.primitives)
            tasks.append(task._replace(primitives=parts))
        tasks.append(last._replace(primitives=(primitive,)))
    return tasks


def _product_tasks(target: Target, product: CpuProduct, **triangle: Dim) -> list[Task]:
    """`triangle` says what causal attention may skip. Only the matrix kernel makes use of it."""
    epilogue = split_epilogue(product, target.bfloat16)
    if product.algorithm == "gemm":
        *before, task = gemm.gemm_tasks(target, product, epilogue, **triangle)
    else:
        *before, task = _ALGORITHMS[product.algorithm](target, product, epilogue)
    if epilogue.rest is None:
        return [*before, task]
    rest = table_or_map_task(target, Map(product.output, epilogue.rest))
    if task.can_fill_window:
        return [*before, rest._replace(source=task, primitives=())]
    return [*before, task, rest]


def _attention_tasks(target: Target, attention: primitives.Attention) -> list[Task]:
    """One chain, so that scores exist only in windows, a band of queries at a time."""
    for name in "key", "value":
        if (narrow := getattr(attention, name)).dtype != FLOAT32:
            wide = View.temporary(FLOAT32, narrow.shape)
            widened: dict[str, Any] = {name: wide}
            rest = _attention_tasks(target, attrs.evolve(attention, **widened))
            return [table_or_map_task(target, Map(wide, copy_of(narrow))), *rest]
    shared = attention.key.shape[1]
    sharing = attention.x.shape[1] // shared
    causal = attention.diagonal is not None
    diagonal = attention.key.shape[2] if attention.diagonal is None else attention.diagonal
    # Single queries that share their keys become rows, and read those keys once.
    order = (0, 1, 3, 2, 4) if attention.x.shape[2] == 1 and not causal else range(5)

    def grouped(view: View) -> View:
        return split(view, -3, shared, sharing).transpose(order)

    query, output = grouped(attention.x), grouped(attention.output)
    key, value = (
        split(v, -3, shared, 1).broadcast((*query.shape[:3], *v.shape[2:]))
        for v in (attention.key, attention.value.transpose((0, 1, 3, 2)))
    )
    shape = *query.shape[:4], key.shape[3]
    scores, probabilities = View.temporary(FLOAT32, shape), View.temporary(FLOAT32, shape)
    copies: list[Task] = []

    def dense_rows(mask: View) -> View:
        if not mask.has_dense_rows:
            mask = mask.without_repeats(3)
            dense = View.temporary(mask.dtype, mask.shape)
            copies.append(table_or_map_task(target, Map(dense, copy_of(mask))))
            mask = dense.broadcast((*attention.x.shape[:3], key.shape[3]))
        return as_rows(grouped(mask))

    mask, keep = (view and dense_rows(view) for view in (attention.mask, attention.keep))
    scoring, summing = (
        as_conv(MatMul(*views, None, None, None, PLAIN))
        for views in ((scores, query, key), (output, probabilities, value))
    )
    columns, terms = (TRIANGLES[name if causal else "none"] for name in ("columns", "terms"))
    *key_packing, first = _product_tasks(
        target, with_algorithm(target, scoring), triangle=columns, diagonal=diagonal
    )
    if attention.hides_keys:
        summing = with_algorithm(target, summing, "gemm")
        *value_packing, last = _product_tasks(
            target, summing, triangle=terms, diagonal=diagonal, hides=1
        )
        values = as_rows(value.transpose((0, 1, 2, 4, 3)))
        last = last._replace(operands=(*last.operands, values, mask))
    else:
        *value_packing, last = _product_tasks(target, with_algorithm(target, summing))
    if causal:
        last = last._replace(most_rows=costs.CAUSAL_BAND)
    softmax = Task(
        "normalize",
        first.shape,
        (as_rows(probabilities), first.output, mask, keep),
        RECORDS["Normalize"](
            kind=NORMS["attention"],
            scale=attention.scale,
            diagonal=diagonal,
            hides=attention.hides_keys,
            blind_is_nan=attention.softmax == "plain",
            clears_nan=attention.softmax == "nan_to_zero",
        ),
        scores.size / target.isa.lanes * costs.ATTENTION_SOFTMAX_VECTOR,
        window=Window(),
        label="softmax",
        source=first,
    )
    return [*copies, *key_packing, *value_packing, linked([*last.chain(), softmax])]


_ALGORITHMS: dict[Algorithm, Callable[..., list[Task]]] = {
    "blocks": blocks.blocks_tasks,
    "winograd": winograd.winograd_tasks,
    "depthwise": depthwise.depthwise_tasks,
    "inner_products": inner_products.inner_products_tasks,
}
_RULES: dict[type, Callable[[Target, Any], list[Task]]] = {
    Map: lambda target, p: [table_or_map_task(target, p)],
    Rotation: lambda target, p: [rotation_task(target.isa, p)],
    CpuProduct: _product_tasks,
    primitives.Attention: _attention_tasks,
    primitives.Pool: lambda target, p: [pool_task(target, p)],
    primitives.Normalize: rowwise.normalize_tasks,
    primitives.Reduce: rowwise.reduce_tasks,
    SumOfTerms: rowwise.reduce_tasks,
    primitives.QuantizeRows: rowwise.quantize_rows_tasks,
    primitives.Gather: rowwise.gather_tasks,
    primitives.Scatter: scatter_tasks,
    primitives.Resample: rowwise.resample_tasks,
}
