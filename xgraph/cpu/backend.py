"""`CpuBackend`: compiles graphs into native plans."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from xgraph import _cpu
from xgraph.backend import Backend, Data, Executable, Options, Roofline, Step
from xgraph.cpu import machine
from xgraph.cpu.blocks import takes_blocks
from xgraph.cpu.chain import join_chains, join_siblings, straighten
from xgraph.cpu.encode import PlanWriter
from xgraph.cpu.long_rows import fold_long_rows
from xgraph.cpu.packing import Work
from xgraph.cpu.select import select_tasks
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.cpu.terms import absorb_terms
from xgraph.cpu.weights import Weights
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dtypes import Array
from xgraph.lower.context import shape_of
from xgraph.lower.lower import lower
from xgraph.value import Value

#: More than the caches that one core can fill.
_EVICTION_BYTES = 256 << 20


class CpuExecutable(Executable):
    def __init__(self, plan: _cpu.Plan, stages: list[Task], arena_size: int) -> None:
        self.plan, self.arena_size, self._stages = plan, arena_size, stages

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


def _stages(target: Target, work: Work, chains: bool) -> list[Task]:
    stages = select_tasks(target, work)
    stages = join_chains(stages, target.threads) if chains else stages
    for stage in stages:
        straighten(stage)
    return join_siblings(stages) if chains else stages


def _execute(target: Target, work: Work, outputs: list[Array]) -> None:
    writer = PlanWriter(target, _stages(target, work, chains=False), 0, lasts=False)
    writer.plan([(array.dtype, array.shape) for array in outputs]).run(tuple(outputs))


class CpuBackend(Backend):
    def __init__(self, options: Options, isa: str | None = None) -> None:
        chosen = machine.choose_isa(isa)
        threads = min(options.threads or machine.default_threads(), _cpu.MAX_THREADS)
        narrow = options.precision == "bfloat16" and "bfloat16" in chosen.dtypes
        self._target = Target(chosen, threads, narrow, Weights(), _cpu.Workspace(), _execute)
        self._optimize = options.optimize
        self.description = f"cpu ({chosen.name}, {threads} thread{'s' * (threads > 1)})"

    def prepare(self, graph: Graph, origins: dict[Value, Value]) -> Graph:
        self._target.weights.adopt(value.data for value in graph.values if value.data is not None)
        one_shape = all(dims.is_static(port.shape) for port in graph.inputs)
        self._target = attrs.evolve(self._target, one_shape=one_shape)
        return graph

    def compile(self, graph: Graph) -> CpuExecutable:
        ports = [(port.dtype, shape_of(port.value)) for port in graph.inputs + graph.outputs]
        primitives = lower(graph, self._optimize, takes_blocks)
        if self._optimize:
            primitives = fold_long_rows(absorb_terms(primitives), self._target.threads)
        work: Work = [*primitives]
        stages = _stages(self._target, work, self._optimize)
        writer = PlanWriter(self._target, stages, len(graph.inputs), lasts=True)
        return CpuExecutable(writer.plan(ports), stages, writer.arena_size)

    def roofline(self) -> Roofline:
        from xgraph.cpu.roofline import measure

        return measure(self._target.isa.name, self._target.threads)

    def close(self) -> None:
        self._target.weights.clear()
        self._target.workspace.release()
