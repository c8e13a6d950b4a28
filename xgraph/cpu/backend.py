"""`CpuBackend`: compiles graphs into native plans, or finds those in a cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xgraph import _cpu
from xgraph.cpu import machine
from xgraph.cpu.weights import Weights
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.runtime.backend import Backend, Data, Executable, Options, Roofline, Step
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.cpu.cache import Cache
    from xgraph.cpu.compiler import Compiled
    from xgraph.cpu.task import Task

#: More than the caches that one core can fill.
_EVICTION_BYTES = 256 << 20


class Settings(NamedTuple):
    """The choices that a plan depends on. `Target` describes them."""

    isa: machine.Isa
    threads: int
    bfloat16: bool
    optimize: bool
    one_shape: bool = False


class CpuExecutable(Executable):
    def __init__(self, plan: _cpu.Plan, arena_size: int, stages: Callable[[], list[Task]]) -> None:
        """Only tools ask for the `stages`, which a cache does not hold."""
        self.plan, self.arena_size, self._find_stages = plan, arena_size, stages

    @functools.cached_property
    def _stages(self) -> list[Task]:
        return self._find_stages()

    def run(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> None:
        self.plan.run((*inputs, *outputs))

    def bind(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> Callable[[], None]:
        return self.plan.bind((*inputs, *outputs))

    def steps(self) -> list[Step]:
        steps = []
        for stage in self._stages:
            chain = stage.chain()[::-1]
            name = " > ".join(task.label or task.kernel for task in chain)
            busiest = max(chain, key=lambda task: task.cycles)
            primitives = [primitive for task in chain for primitive in task.primitives]
            steps.append(Step.of(name, primitives, busiest.arithmetic))
        return steps

    def time(self, inputs: Sequence[Data], outputs: Sequence[Data], runs: int, cold: bool) -> float:
        arrays = (*inputs, *outputs)
        if not cold:
            return self.plan.run(arrays, runs)
        seconds, filler = 0.0, np.ones(_EVICTION_BYTES // 8)
        for _ in range(runs):
            filler += 1
            seconds += self.plan.run(arrays)
        return seconds

    def time_steps(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[float]:
        seconds = np.zeros(len(self._stages))
        self.plan.run((*inputs, *outputs), 1, seconds)
        return seconds.tolist()


class CpuBackend(Backend):
    def __init__(self, options: Options, isa: str | None = None) -> None:
        chosen = machine.choose_isa(isa)
        threads = min(options.threads or machine.default_threads(), _cpu.MAX_THREADS)
        narrow = options.precision == "bfloat16" and "bfloat16" in chosen.dtypes
        self._settings = Settings(chosen, threads, narrow, options.optimize)
        self._workspace, self._weights = _cpu.Workspace(), Weights()
        self._cache_path = options.cache
        self._cache: Cache | None = None
        self.description = f"cpu ({chosen.name}, {threads} thread{'s' * (threads > 1)})"

    def prepare(self, graph: Graph, origins: dict[Value, Value]) -> Graph:
        one_shape = all(dims.is_static(port.value.dims) for port in graph.inputs)
        self._settings = self._settings._replace(one_shape=one_shape)
        if self._cache_path is not None:
            from xgraph.cpu.cache import Cache

            target = self._settings, machine.l2_size()
            self._cache = Cache(self._cache_path, graph, target, self._settings.threads)
        constants = [value.data for value in graph.values if value.data is not None]
        self._weights = Weights(constants, self._cache.get if self._cache else None)
        return graph

    def compile(self, graph: Graph) -> CpuExecutable:
        return self._from_cache(graph) or self._from_scratch(graph)

    def _from_scratch(self, graph: Graph) -> CpuExecutable:
        plan, arena_size, stages = _compile(graph, self._settings, self._weights, self._workspace)
        if self._cache and not self._cache.is_filled:
            # In the file, None stands for the workspace.
            arguments = [None if item is self._workspace else item for item in plan.arguments]
            self._cache.fill({**self._weights.kept, _plan_key(graph): (arguments, arena_size)})
        return CpuExecutable(plan, arena_size, lambda: stages)

    def _from_cache(self, graph: Graph) -> CpuExecutable | None:
        if not (entry := self._cache and self._cache.get(_plan_key(graph))):
            return None
        stored, arena_size = entry
        arguments: list[Any] = [self._workspace if item is None else item for item in stored]
        stages = functools.partial(_stages_alone, graph, self._settings)
        return CpuExecutable(_cpu.Plan(*arguments), arena_size, stages)

    def roofline(self) -> Roofline:
        from xgraph.cpu.roofline import measure

        return measure(self._settings.isa.name, self._settings.threads)

    def close(self) -> None:
        self._cache, self._weights = None, Weights()
        self._workspace.release()


def _compile(
    graph: Graph, settings: Settings, weights: Weights, workspace: _cpu.Workspace
) -> Compiled:
    # Importing the compiler takes longer than finding a plan in a cache.
    from xgraph.cpu.compiler import compile_graph

    return compile_graph(graph, settings, weights, workspace)


def _stages_alone(graph: Graph, settings: Settings) -> list[Task]:
    """Shares nothing with the session, whose lock it does not hold."""
    with np.errstate(all="ignore"):
        return _compile(graph, settings, Weights(), _cpu.Workspace()).stages


def _plan_key(graph: Graph) -> tuple[Any, ...]:
    return "plan", *[port.shape for port in graph.inputs]
