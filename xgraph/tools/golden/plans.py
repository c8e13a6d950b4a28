"""The steps that a graph compiles to for a named target. Nothing runs, and no device is opened."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from xgraph.compiler.program import Signature
from xgraph.cpu import compiler as cpu_compiler
from xgraph.cpu import machine
from xgraph.cpu.backend import CpuBackend
from xgraph.cpu.target import Target
from xgraph.custom.op import ops_for
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ops.method import check_choice
from xgraph.runtime.backend import Backend, Compiled, Options, Ranges, Step
from xgraph.runtime.programs import ProgramBackend
from xgraph.runtime.session import Session
from xgraph.tools.golden import targets
from xgraph.tools.inputs import all_sizes
from xgraph.tools.profile import plan_of
from xgraph.value import Value
from xgraph.vulkan import compiler as vulkan_compiler
from xgraph.vulkan.backend import VulkanBackend

#: What a size that a run would find is taken to be.
_FOUND_SIZE = 16


class _Planner(ProgramBackend):
    """A back end that can only describe its programs."""

    def __init__(self, target: str, options: Options) -> None:
        super().__init__(options)
        self.description, self._one_shape = target, False
        like = VulkanBackend if target == "vulkan" else CpuBackend
        self.block_size, self.has_own_memory = like.block_size, like.has_own_memory  # type: ignore[misc]

    def open(self, graph: Graph, origins: dict[Value, Value]) -> None:
        self._one_shape = not (graph.dynamic_dims or graph.found_sizes)
        self._open(graph, origins, (), 1)

    def compile_ahead(self, ranges: Ranges) -> None:
        pass

    def _compile(self, graph: Graph, signature: Signature) -> Compiled:
        options, name = self._options, self.description
        if name == "vulkan":
            steps = vulkan_compiler.plan_graph(graph, options, targets.GPU)
        else:
            dots = targets.DOTS[name]
            isa = machine.isas()["generic"]._replace(name=name, lanes=dots[0].lanes, dots=dots)
            narrow = options.precision == "bfloat16" and "bfloat16" in isa.dtypes
            settings = isa, options.threads or 1, narrow, options.optimize, self._one_shape
            target = Target(
                *settings, self._weights, None, ops_for("cpu", graph.nodes), targets.L2_SIZE
            )
            steps = cpu_compiler.plan_graph(graph, target)
        return Compiled(b"", (), lambda: steps)

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise Error("a plan for a target cannot run")

    _load = _export = _restore = roofline = _refuse


class _PlanningSession(Session):
    backend: _Planner

    def _open(self, device: str, options: Options, isa: str | None) -> Backend:
        return _Planner(device, options)

    def steps(self, sizes: Mapping[str, int]) -> list[Step]:
        """With control flow, those of every block once."""
        if self._layout:
            ranges = self._layout.with_capacities({name: (n, n) for name, n in sizes.items()})
            sizes = {name: size for name, (size, _) in ranges.items()}
        if not (flow := self.backend.flow):
            return self.backend.describe(sizes)
        return [
            step
            for call, (_, block) in flow.calls.items()
            for step in self.backend.describe_call(
                call, [sizes.get(name, _FOUND_SIZE) for name in block.sizes]
            )
        ]


def plan_text(graph: Graph, target: str, sizes: Mapping[str, int], **options: Any) -> str:
    """A step on each line. No line has a number, so a new step leaves the others as they are."""
    check_choice(target, targets.NAMES, "the target of a plan")
    with _PlanningSession(graph, device=target, **options) as session:
        sizes = all_sizes(graph, sizes)
        steps = plan_of(session, session.steps(sizes), 0).steps
    settings = ", ".join(f"{name}={value!r}" for name, value in (options | sizes).items())
    lines = [f"# {target}: {settings}"]
    for step in steps:
        ops = " ".join(node.partition(":")[0] for node in step.nodes)
        lines.append(f"{step.kernel}({ops})" + f" -> {step.result}" * bool(step.result))
    return "".join(f"{line}\n" for line in lines)


def changes(path: Path, text: str) -> Iterator[str]:
    old, new = (
        [" ".join(words) for line in plan.splitlines() if (words := line.partition("#")[0].split())]
        for plan in (path.read_text("utf-8-sig", "replace"), text)
    )
    if old != new:
        yield f"the plan had {len(old)} steps, and now has {len(new)}"
        # Layers repeat, so without this a changed step may be matched in another layer.
        head = _common_length(old, new)
        tail = _common_length(old[head:][::-1], new[head:][::-1])
        old, new = old[head : len(old) - tail], new[head : len(new) - tail]
        matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
        for kind, old_start, old_end, start, end in matcher.get_opcodes():
            if kind != "equal":
                yield f"at step {head + start}:"
                yield from (f"-{step}" for step in old[old_start:old_end])
                yield from (f"+{step}" for step in new[start:end])


def _common_length(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))
