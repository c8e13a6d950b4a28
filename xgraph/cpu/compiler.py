"""Takes a graph through lowering, selection, chaining and encoding."""

from __future__ import annotations

from functools import partial

from xgraph import _native
from xgraph.compiler.lower.lower import lower
from xgraph.compiler.program import Signature
from xgraph.cpu.encode import encode
from xgraph.cpu.kernels.blocks import takes_blocks
from xgraph.cpu.kernels.packing import Work
from xgraph.cpu.machine import Settings
from xgraph.cpu.passes.chain import join_chains, join_siblings, straighten
from xgraph.cpu.passes.in_place import overwrite_residuals
from xgraph.cpu.passes.long_rows import fold_long_rows
from xgraph.cpu.passes.narrowing import narrow_activations
from xgraph.cpu.passes.one_pass import join_copies, join_rotations
from xgraph.cpu.passes.select import rounds_input, select_tasks
from xgraph.cpu.passes.terms import absorb_terms
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array
from xgraph.runtime.backend import Compiled, Step
from xgraph.runtime.weights import Weights


def compile_graph(
    graph: Graph,
    signature: Signature,
    settings: Settings,
    weights: Weights,
    workspace: _native.Workspace,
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
    return Compiled(*encode(target, stages, signature), lambda: list(map(_describe, stages)))


def _stages(target: Target, work: Work, chains: bool) -> list[Task]:
    stages = select_tasks(target, work)
    stages = join_chains(stages, target.threads) if chains else stages
    for stage in stages:
        straighten(stage)
    return join_copies(join_siblings(stages)) if chains else stages


def _execute(target: Target, work: Work, outputs: list[Array]) -> None:
    signature = Signature([], [(array.dtype, array.shape) for array in outputs])
    code, constants = encode(target, _stages(target, work, chains=False), signature)
    program = _native.Program(code, tuple(constants), signature.dtypes, target.workspace)
    program.bind((), tuple(outputs))()


def _describe(stage: Task) -> Step:
    chain = stage.chain()[::-1]
    name = " > ".join(task.label or task.kernel for task in chain)
    primitives = [primitive for task in chain for primitive in task.primitives]
    return Step.of(name, primitives, max(chain, key=lambda task: task.cycles).arithmetic)
