"""Runs tasks while compiling, to make constants such as packed weights."""

from __future__ import annotations

from collections.abc import Callable

from xgraph import _native
from xgraph.compiler.lower.view import Buffer, View
from xgraph.compiler.program import Signature
from xgraph.cpu.encode import encode
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, in_memory_order
from xgraph.ir.dtypes import Array


def precompute(target: Target, arrays: list[Array], tasks_for: Callable[..., list[Task]]) -> None:
    """Fills the arrays. `tasks_for` gets a view of each, and its tasks read only constants."""
    if target.workspace is None:
        return
    views = [
        View.dense(Buffer("output", array.nbytes, index), array.dtype, array.shape)
        for index, array in enumerate(arrays)
    ]
    stages = [in_memory_order(task) if task.is_elementwise else task for task in tasks_for(*views)]
    signature = Signature([], [(array.dtype, array.shape) for array in arrays])
    code, constants = encode(target, stages, signature)
    program = _native.Program(code, tuple(constants), signature.dtypes, target.workspace)
    program.bind((), tuple(arrays))()
