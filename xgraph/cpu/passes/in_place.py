"""Lets a product write over the residual that it adds, which halves their lines of cache."""

from __future__ import annotations

from collections import Counter

from xgraph.compiler.lower.view import Buffer, View
from xgraph.cpu.passes.chain import stored_views
from xgraph.cpu.records import PLACES
from xgraph.cpu.task import Task, nbytes


def overwrite_residuals(stages: list[Task]) -> None:
    left = Counter(view.buffer for stage in stages for view in stored_views(stage))
    started: set[Buffer] = set()
    homes: dict[Buffer, Buffer] = {}
    for stage in stages:
        views = stored_views(stage)
        output = stage.output
        residual = (
            stage.operands[PLACES["RESIDUAL"]] if stage.kernel in ("gemm", "winograd") else None
        )
        if (
            residual
            and left[residual.buffer] == 1
            and output.buffer not in started
            and _fits(output, residual)
        ):
            homes[output.buffer] = homes.get(residual.buffer, residual.buffer)
        left.subtract(view.buffer for view in views)
        started.update(view.buffer for view in views)
    for stage in stages if homes else ():
        for task in (*stage.chain(), *stage.siblings):
            task.operands = [
                view and view._replace(buffer=homes.get(view.buffer, view.buffer))
                for view in task.operands
            ]


def _fits(output: View, residual: View) -> bool:
    """Whether each fills a temporary of its own, in the same way."""
    views = output, residual
    return (
        all(view.buffer.kind == "temporary" and nbytes(view) == view.buffer.size for view in views)
        and output.dtype.itemsize == residual.dtype.itemsize
        and output.same_elements(residual._replace(buffer=output.buffer))
    )
