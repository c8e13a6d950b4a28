"""The NumPy reference, as a device."""

from __future__ import annotations

import contextvars
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xgraph import reference
from xgraph.compiler.specialize import specialize
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dtypes import Array
from xgraph.ops.random import RUNS
from xgraph.runtime.backend import Backend, Executable, Roofline, Step
from xgraph.value import Value


class _Interpreter(Executable):
    arena_size = 0

    def __init__(
        self, graph: Graph, runs: Iterator[int], sizes: tuple[tuple[str, int], ...]
    ) -> None:
        self._runs = runs
        self._origins = {value: value for value in graph.values}
        # A branch that is not taken need not accept the sizes.
        self.graph = graph if graph.has_control else specialize(graph, dict(sizes), self._origins)
        size_of = dims.evaluator(dict(sizes))
        self.output_shapes = tuple(
            None if graph.is_open(value) else tuple(max(size_of(dim), 0) for dim in value.dims)
            for value in self.graph.results
        )

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Array]:
        context = contextvars.copy_context()
        context.run(RUNS.set, self._runs)
        pairs = list(zip(outputs, context.run(reference.run, self.graph, inputs), strict=True))
        for output, result in pairs:
            if output is not None:
                output[...] = result
        return [result for output, result in pairs if output is None]

    def steps(self) -> list[Step]:
        return [
            Step(
                f"numpy_{node.op.name}",
                (self._origins[node],),
                node,
                0,
                _traffic(node),
                scopes={node.origin.full_scope: 1},
            )
            for node in self.graph.nodes
        ]

    def time(self, inputs: Sequence[Any], outputs: Sequence[Any], runs: int, cold: bool) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            self.run(inputs, outputs)
        return time.perf_counter() - began

    def time_steps(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[float]:
        seconds, began = dict.fromkeys(self.graph.values, 0.0), time.perf_counter()
        for value, _ in reference.trace(self.graph, inputs):
            seconds[value] += time.perf_counter() - began
            began = time.perf_counter()
        return [seconds[node] for node in self.graph.nodes]


def _traffic(node: Value) -> int:
    fixed = (value for value in (node, *node.inputs) if dims.is_static(value.dims))
    return sum(int(value.element_count) * value.dtype.itemsize for value in fixed)


class ReferenceBackend(Backend):
    description = "reference (NumPy)"
    _interpreter: Callable[[Any], _Interpreter] | None = None

    def open(self, graph: Graph, origins: dict[Value, Value]) -> None:
        interpreter = functools.partial(_Interpreter, graph, itertools.count())
        self._interpreter = functools.lru_cache(1)(interpreter)

    def executable(self, sizes: Mapping[str, int]) -> Executable:
        if self._interpreter is None:
            raise Error("the session is closed")
        return self._interpreter(tuple(sizes.items()))

    def close(self) -> None:
        self._interpreter = None

    def roofline(self) -> Roofline:
        from xgraph.cpu import machine, roofline

        return roofline.measure(machine.choose_isa().name, 1)
