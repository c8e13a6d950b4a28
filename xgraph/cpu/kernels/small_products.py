"""Tasks for a batch of products of small matrices, each with weights of its own."""

from __future__ import annotations

import functools
import math

from xgraph.compiler.guards import rounded
from xgraph.compiler.lower.formula import copy_of
from xgraph.compiler.lower.primitives import Conv, Map
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.tables import table_or_map_task
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32


def takes(conv: Conv) -> bool:
    """Its sums are not added up in blocks, so they must be short."""
    weights = conv.weights
    is_plain = weights.dtype == FLOAT32 and conv.bias is None and conv.picks is None
    return is_plain and len(weights.shape) > 4 and weights.shape[-1] <= costs.MOST_SMALL_SIDE


def suits(conv: Conv) -> bool:
    if len(conv.weights.shape) < 5:
        return False
    rows, _, columns = conv.output.shape[-3:]
    sides = rows, columns, conv.weights.shape[-1]
    longest = functools.reduce(dims.maximum, map(rounded, sides))
    return longest <= costs.MOST_SMALL_SIDE and takes(conv)


def small_products_tasks(target: Target, conv: Conv, epilogue: Epilogue) -> list[Task]:
    """The last axis of the batch gives the task's rows."""

    def as_matrices(view: View) -> View:
        *lead, _, channels = range(len(view.shape))
        return view.restrided(*(tuple(x[i] for i in (*lead, channels)) for x in view[3:]))

    output, x = as_matrices(epilogue.output), as_matrices(conv.x)
    weights = as_matrices(as_matrices(conv.weights))
    rank, copies = len(weights.shape), []
    weights = weights.transpose([*range(rank - 2), rank - 1, rank - 2])
    if not weights.has_dense_rows:
        source = weights.without_repeats(rank - 2)
        weights = View.temporary(FLOAT32, source.shape)
        copies = [table_or_map_task(target, Map(weights, copy_of(source)))]
    weights = weights.broadcast((*output.shape[:-2], *weights.shape[-2:]))
    residual = epilogue.residual and as_matrices(epilogue.residual)
    vectors = math.prod(output.shape[:-1]) * dims.ceil_divide(output.shape[-1], target.isa.lanes)
    task = Task(
        "small_products",
        output.shape,
        (output, x, weights, None, residual),
        RECORDS["Epilogue"](**epilogue.fields),
        vectors * (costs.SMALL_PRODUCT_VECTOR * x.shape[-1] + epilogue.cycles_per_vector),
        window=Window(),
        can_fill_window=False,
    )
    return [*copies, task]
