"""Takes a graph through lowering, selection, chaining and encoding."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from xgraph import _cpu
from xgraph.compiler.lower.context import shape_of
from xgraph.compiler.lower.lower import lower
from xgraph.cpu.encode import PlanWriter
from xgraph.cpu.kernels.blocks import takes_blocks
from xgraph.cpu.kernels.packing import Work
from xgraph.cpu.passes.chain import join_chains, join_siblings, straighten
from xgraph.cpu.passes.in_place import overwrite_residuals
from xgraph.cpu.passes.long_rows import fold_long_rows
from xgraph.cpu.passes.narrowing import narrow_activations
from xgraph.cpu.passes.one_pass import join_copies, join_rotations
from xgraph.cpu.passes.select import rounds_input, select_tasks
from xgraph.cpu.passes.terms import absorb_terms
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.cpu.weights import Weights
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array

if TYPE_CHECKING:
    from xgraph.cpu.backend import Settings


class Compiled(NamedTuple):
    plan: _cpu.Plan
    arena_size: int
    stages: list[Task]


def compile_graph(
    graph: Graph, settings: Settings, weights: Weights, workspace: _cpu.Workspace
) -> Compiled:
    isa, threads, bfloat16, optimize, one_shape = settings
    target = Target(isa, threads, bfloat16, weights, workspace, _execute, one_shape)
    primitives = lower(graph, optimize, takes_blocks)
    if optimize:
        primitives = fold_long_rows(absorb_terms(primitives), threads)
    if bfloat16:
        primitives = narrow_activations(primitives, partial(rounds_input, target))
    work: Work = join_rotations(isa, primitives) if optimize else [*primitives]
    stages = _stages(target, work, chains=optimize)
    if optimize:
        overwrite_residuals(stages)
    writer = PlanWriter(target, stages, len(graph.inputs))
    ports = [(port.dtype, shape_of(port.value)) for port in graph.inputs + graph.outputs]
    return Compiled(writer.plan(ports), writer.arena_size, stages)


def _stages(target: Target, work: Work, chains: bool) -> list[Task]:
    stages = select_tasks(target, work)
    stages = join_chains(stages, target.threads) if chains else stages
    for stage in stages:
        straighten(stage)
    return join_copies(join_siblings(stages)) if chains else stages


def _execute(target: Target, work: Work, outputs: list[Array]) -> None:
    writer = PlanWriter(target, _stages(target, work, chains=False), 0)
    writer.plan([(array.dtype, array.shape) for array in outputs]).run(tuple(outputs))
