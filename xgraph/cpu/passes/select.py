"""Chooses the kernels for each primitive."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast

import attrs
import numpy as np

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.formula import PLAIN, copy_of
from xgraph.compiler.lower.primitives import Conv, MatMul, Primitive, Product
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu.kernels import blocks, depthwise, inner_products, rowwise, winograd
from xgraph.cpu.kernels.epilogue import split_epilogue
from xgraph.cpu.kernels.gemm import gemm_task, multiplies_bfloat16
from xgraph.cpu.kernels.packing import Work, split
from xgraph.cpu.kernels.pool import pool_task
from xgraph.cpu.kernels.tables import table_or_map_task
from xgraph.cpu.passes.terms import SumOfTerms
from xgraph.cpu.records import NORMS, TRIANGLES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, as_rows
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32

#: A band of causal attention computes scores up to its last row, so low bands skip more.
_CAUSAL_BAND = 48


def select_tasks(target: Target, work: Iterable[Primitive | Task]) -> list[Task]:
    tasks: list[Task] = []
    for item in work:
        if isinstance(item, Task):
            tasks.append(item)
            continue
        *before, last = select_tasks(target, _RULES[type(item)](target, item))
        for task in before:
            task.primitives = [attrs.evolve(p, nodes=item.nodes) for p in task.primitives]
        for task in last.chain():
            task.primitives = [item] if task is last else []
        tasks += [*before, last]
    return tasks


def _convolve(target: Target, work: Work, conv: Conv, **fields: Dim) -> Task:
    """The last task of a convolution. What comes before it is appended to `work`."""
    if not (conv.weights.size and conv.x.size):
        conv = _without_terms(conv)
    conv = depthwise.without_multiplier(target, work, conv)
    finish = split_epilogue(conv, target.bfloat16)
    if blocks.suits(conv):
        task = blocks.blocks_task(target, conv, finish)
    elif winograd.suits(target, conv):
        task = winograd.winograd_task(target, work, conv, finish)
    elif depthwise.suits(conv):
        task = depthwise.depthwise_task(target, work, conv, finish)
    elif inner_products.suits(conv):
        task = inner_products.inner_products_task(target, conv, finish)
    else:
        task = gemm_task(target, work, conv, finish, **fields)
    if finish.rest is None:
        return task
    rest = table_or_map_task(target, conv.output, finish.rest)
    if task.feeds:
        rest.source = task
    else:
        work.append(task)
    return rest


def rounds_input(target: Target, product: Product) -> bool:
    """Whether it will multiply in bfloat16, and can read that type where it lies."""
    conv = product if isinstance(product, Conv) else _as_conv(cast(MatMul, product))
    if (
        not (conv.weights.size and conv.x.size)
        or blocks.suits(conv)
        or winograd.suits(target, conv)
    ):
        return False
    # An odd count of channels is padded as it is converted.
    return multiplies_bfloat16(target, conv) and conv.weights.shape[-1] % 2 == 0


def _without_terms(conv: Conv) -> Conv:
    """A sum over nothing, as one product of zeros."""
    quant = conv.integer and conv.weight_quant
    zeros = np.zeros((conv.output.shape[-1], 1, 1, 1), conv.weights.dtype if quant else FLOAT32)
    if quant:
        zeros[:, 0, 0, 0] = quant.zero_point
    x = View.constant(np.zeros(1, conv.x.dtype)).broadcast((*conv.output.shape[:-1], 1))
    plain = {"stride": (1, 1), "padding": (0, 0), "groups": 1, "pads_end": False}
    return attrs.evolve(conv, x=x, weights=View.constant(zeros), weight_quant=quant, **plain)  # type: ignore[arg-type]


def _conv(target: Target, conv: Conv) -> Work:
    work: Work = []
    task = _convolve(target, work, conv)
    return [*work, task]


def _as_conv(product: MatMul) -> Conv:
    weights = product.weights.without_repeats(len(product.weights.shape) - 2)
    integer = product.integer
    batch = weights.shape[:-2] if any(weights.strides[:-2]) else ()
    shape = *batch, weights.shape[-2], 1, 1, weights.shape[-1]
    strides = *weights.strides[: len(batch)], weights.strides[-2], 0, 0, weights.strides[-1]
    if integer is not None and integer.row_parameters is not None:
        integer = attrs.evolve(integer, row_parameters=as_rows(integer.row_parameters))
    return Conv(
        as_rows(product.output),
        as_rows(product.x),
        weights.restrided(shape, strides),
        product.weight_quant,
        product.bias,
        integer,
        product.epilogue.with_views(as_rows),
        stride=(1, 1),
        dilation=(1, 1),
        padding=(0, 0),
        groups=1,
        pads_end=False,
    )


def _attention(target: Target, attention: primitives.Attention) -> Work:
    """Scores exist only in windows, a band of queries at a time."""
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
    scores, chances = (View.temporary(FLOAT32, (*query.shape[:4], key.shape[3])) for _ in range(2))
    work: Work = []

    def dense_rows(mask: View) -> View:
        if not mask.has_dense_rows:
            mask = mask.without_repeats(3)
            dense = View.temporary(mask.dtype, mask.shape)
            work.append(primitives.Map(dense, copy_of(mask)))
            mask = dense.broadcast((*attention.x.shape[:3], key.shape[3]))
        return as_rows(grouped(mask))

    mask, keep = (view and dense_rows(view) for view in (attention.mask, attention.keep))
    scoring, summing = (
        _as_conv(MatMul(*views, None, None, None, PLAIN))
        for views in ((scores, query, key), (output, chances, value))
    )
    columns, steps = (TRIANGLES[name if causal else "none"] for name in ("columns", "terms"))
    first = _convolve(target, work, scoring, triangle=columns, diagonal=diagonal)
    if attention.hides_keys:
        finish = split_epilogue(summing, target.bfloat16)
        last = gemm_task(target, work, summing, finish, triangle=steps, diagonal=diagonal, hides=1)
        last.operands += [as_rows(value.transpose((0, 1, 2, 4, 3))), mask]
    else:
        last = _convolve(target, work, summing)
    if causal:
        last.most_rows = _CAUSAL_BAND
    last.chain()[-1].source = Task(
        "normalize",
        first.shape,
        [as_rows(chances), first.output, mask, keep],
        RECORDS["Normalize"](
            kind=NORMS["attention"],
            scale=attention.scale,
            diagonal=diagonal,
            hides=attention.hides_keys,
            blind_is_nan=attention.softmax == "plain",
            clears_nan=attention.softmax == "nan_to_zero",
        ),
        scores.size / target.isa.lanes * 10,
        reach=Reach(),
        label="softmax",
        source=first,
    )
    return [*work, last]


_RULES: dict[type, Callable[[Target, Any], Work]] = {
    primitives.Map: lambda target, p: [table_or_map_task(target, p.output, p.formula)],
    primitives.Conv: _conv,
    primitives.MatMul: lambda target, p: _conv(target, _as_conv(inner_products.vector_first(p))),
    primitives.Attention: _attention,
    primitives.Pool: lambda target, p: [pool_task(target, p)],
    primitives.Normalize: rowwise.normalize_tasks,
    primitives.Reduce: rowwise.reduce_tasks,
    SumOfTerms: rowwise.reduce_tasks,
    primitives.QuantizeRows: rowwise.quantize_rows_tasks,
    primitives.Gather: rowwise.gather_tasks,
    primitives.Resample: rowwise.resample_tasks,
}
