"""The NumPy reference, as a device."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xgraph import reference
from xgraph.compiler.specialize import specialize
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.runtime.backend import Backend, Executable, Roofline, Step
from xgraph.value import Value


class _Interpreter(Executable):
    arena_size = 0

    def __init__(self, graph: Graph, sizes: tuple[tuple[str, int], ...]) -> None:
        self._origins = {value: value for value in graph.values}
        self.graph = specialize(graph, dict(sizes), self._origins)
        self.output_shapes = tuple(tuple(map(int, port.shape)) for port in self.graph.outputs)

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for output, result in zip(outputs, reference.run(self.graph, inputs), strict=True):
            output[...] = result

    def steps(self) -> list[Step]:
        return [
            Step(f"numpy_{node.op.name}", (self._origins[node],), node, 0, _traffic(node))
            for node in self.graph.nodes
        ]

    def time(self, inputs: Sequence[Any], outputs: Sequence[Any], runs: int, cold: bool) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            self.run(inputs, outputs)
        return time.perf_counter() - began

    def time_steps(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[float]:
        seconds, began = {}, time.perf_counter()
        for value, _ in reference.trace(self.graph, inputs):
            seconds[value], began = time.perf_counter() - began, time.perf_counter()
        return [seconds[node] for node in self.graph.nodes]


def _traffic(node: Value) -> int:
    return sum(int(value.element_count) * value.dtype.itemsize for value in (node, *node.inputs))


class ReferenceBackend(Backend):
    description = "reference (NumPy)"
    _interpreter: Callable[[Any], _Interpreter] | None = None

    def open(self, graph: Graph, origins: dict[Value, Value]) -> None:
        self._interpreter = functools.lru_cache(1)(functools.partial(_Interpreter, graph))

    def executable(self, sizes: Mapping[str, int]) -> Executable:
        if self._interpreter is None:
            raise Error("the session is closed")
        return self._interpreter(tuple(sizes.items()))

    def close(self) -> None:
        self._interpreter = None

    def roofline(self) -> Roofline:
        from xgraph.cpu import machine, roofline

        return roofline.measure(machine.choose_isa().name, 1)
