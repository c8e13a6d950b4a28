"""Takes a graph through the CPU's passes, in order. No pass changes what it is given."""

from __future__ import annotations

from xgraph import _native
from xgraph.compiler.lower.lower import lower
from xgraph.compiler.lower.primitives import Primitive
from xgraph.compiler.program import Signature
from xgraph.cpu import cores
from xgraph.cpu.encode import encode
from xgraph.cpu.kernels.fourier import takes_length
from xgraph.cpu.machine import Settings, block_size
from xgraph.cpu.passes.algorithms import choose_algorithms
from xgraph.cpu.passes.chain import join_chains
from xgraph.cpu.passes.in_place import overwrite_residuals
from xgraph.cpu.passes.long_rows import fold_long_rows
from xgraph.cpu.passes.narrowing import narrow_activations
from xgraph.cpu.passes.rotations import join_rotations
from xgraph.cpu.passes.select import select_tasks
from xgraph.cpu.passes.siblings import join_copies, join_siblings
from xgraph.cpu.passes.straighten import straighten
from xgraph.cpu.passes.terms import absorb_terms
from xgraph.cpu.passes.tied_tables import gather_from_panels
from xgraph.cpu.steps import describe
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.custom.op import CustomOp
from xgraph.graph import Graph
from xgraph.runtime.backend import Compiled, Step
from xgraph.runtime.weights import Weights


def compile_graph(
    graph: Graph,
    signature: Signature,
    settings: Settings,
    weights: Weights,
    workspace: _native.Workspace,
    custom_ops: tuple[CustomOp, ...] = (),
) -> Compiled:
    shares = cores.l2_size(settings.threads), cores.are_uneven(settings.threads)
    target = Target(*settings, weights, workspace, custom_ops, *shares)
    stages = _stages(graph, target)
    return Compiled(
        *encode(target, stages, signature, custom_ops), lambda: list(map(describe, stages))
    )


def plan_graph(graph: Graph, target: Target) -> list[Step]:
    return list(map(describe, _stages(graph, target)))


def _stages(graph: Graph, target: Target) -> list[Task]:
    primitives = _primitive_passes(
        target, lower(graph, target.optimize, block_size, transforms=takes_length)
    )
    return _task_passes(target, select_tasks(target, primitives))


def _primitive_passes(target: Target, primitives: list[Primitive]) -> list[Primitive]:
    if target.optimize:
        primitives = absorb_terms(primitives)
        primitives = fold_long_rows(primitives, target.threads)
    primitives = gather_from_panels(target, choose_algorithms(target, primitives))
    if target.bfloat16:
        primitives = narrow_activations(primitives)
    return join_rotations(primitives) if target.optimize else primitives


def _task_passes(target: Target, tasks: list[Task]) -> list[Task]:
    """Each task in these lists is a stage, together with its sources and siblings."""
    if not target.optimize:
        return straighten(tasks)
    tasks = join_chains(tasks, target.threads, target.l2_size)
    tasks = straighten(tasks)
    tasks = join_siblings(tasks)
    tasks = join_copies(tasks)
    return overwrite_residuals(tasks)
