"""Tasks for a vector times a matrix that changes on every run."""

from __future__ import annotations

import attrs

from xgraph.compiler.lower.primitives import Conv, MatMul
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window


def _is_plain(product: Conv | MatMul) -> bool:
    weights = product.weights
    changes = not weights.is_constant and product.integer is None and product.bias is None
    is_dense = (
        weights.has_dense_rows or weights.strides[-2 if isinstance(product, MatMul) else -4] == 1
    )
    return changes and is_dense and weights.shape[-1] >= costs.FEWEST_INNER_PRODUCT_TERMS


def vector_first(product: MatMul) -> MatMul:
    """A matrix times a column, as that column times the matrix's transpose."""

    def flipped(view: View) -> View:
        rank = len(view.shape)
        return view.transpose([*range(rank - 2), rank - 1, rank - 2])

    output = flipped(product.output)
    is_column = output.shape[-2] == 1 and output.has_dense_rows and product.weights.has_dense_rows
    if not is_column or not _is_plain(product):
        return product
    epilogue = product.epilogue.with_views(flipped)
    return attrs.evolve(
        product, output=output, x=product.weights, weights=product.x, epilogue=epilogue
    )


def suits(conv: Conv) -> bool:
    rows, width = conv.output.shape[-3:-1]
    pointwise = (*conv.weights.shape[-3:-1], *conv.stride, conv.groups, width) == (1,) * 6
    same_pixels = conv.x.shape[-3:-1] == (rows, width) and not any(conv.padding)
    return pointwise and same_pixels and _is_plain(conv) and rows <= costs.MOST_INNER_PRODUCT_ROWS


def inner_products_tasks(target: Target, conv: Conv, epilogue: Epilogue) -> list[Task]:
    shape, strides = conv.weights.shape, conv.weights.strides
    rows = conv.weights.restrided((*shape[:-2], shape[-1]), (*strides[:-2], strides[-1]))
    if not rows.has_dense_rows:
        rank = len(rows.shape)
        rows = rows.transpose([*range(rank - 3), rank - 2, rank - 1, rank - 3])
    task = Task(
        "inner_products",
        conv.output.shape,
        (epilogue.output, conv.x, rows, None, epilogue.residual),
        RECORDS["Epilogue"](**epilogue.fields),
        4 * conv.output.size * shape[-1] / costs.BYTES_PER_CYCLE,
        target.isa.lanes,
        Window(),
    )
    return [task]
