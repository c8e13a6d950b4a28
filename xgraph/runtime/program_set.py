"""The few programs that serve all the sizes of one graph, or of one block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xgraph import _native
from xgraph.compiler.guards import Guards
from xgraph.compiler.specialize import SizeError, guard, specialize
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.runtime.backend import Ranges
from xgraph.value import Value

#: Beside those for `sizes=`, a set keeps this many programs.
MAX_PROGRAMS = 32
_MOST_PROGRAMS_AHEAD = 256


class Loaded(NamedTuple):
    program: _native.Program
    code: bytes
    constants: Sequence[Any]


#: From a set's own graph, the same as guards leave it, and those guards.
Build: TypeAlias = Callable[[Graph, Graph, Guards], Loaded]


class NoSizes(Error):
    """A graph takes none of the sizes in some ranges."""


class ProgramSet:
    """Threads may `find` at any time. Its owner lets only one of them add programs."""

    def __init__(self, graph: Graph, keeps_empty: bool = False) -> None:
        self.graph, self._keeps_empty = graph, keeps_empty
        self._ahead: list[Loaded] = []
        self._recent: list[Loaded] = []
        self.programs: tuple[_native.Program, ...] = ()

    @property
    def loaded(self) -> list[Loaded]:
        return self._ahead + self._recent

    def find(self, sizes: Mapping[str, int]) -> tuple[_native.Program, Any] | None:
        """A program that takes the sizes, and what it measures for them."""
        numbers = tuple(sizes.values())
        for program in self.programs:
            if measured := program.measure(numbers):
                return program, measured
        return None

    def guarded(self, guards: Guards, origins: dict[Value, Value] | None = None) -> Graph:
        if self.graph.has_control:  # Its blocks check the sizes, once they run.
            return self.graph
        with guards.deciding():
            return guard(self.graph, guards, origins, self._keeps_empty)

    def add(self, loaded: Loaded) -> None:
        self._recent = [*self._recent[1 - MAX_PROGRAMS :], loaded]
        self._publish()

    def restore(self, loaded: list[Loaded]) -> None:
        self._recent = loaded
        self._publish()

    def cover(self, ranges: Ranges, build: Build) -> bool:
        """Compiles for all the sizes in the ranges. Returns whether that added a program."""
        from xgraph.runtime.ranges import Samples

        samples, added = Samples(ranges), False
        for loaded in self._ahead:
            samples.drop(loaded.program.accepts(samples.points))
        for loaded in self._recent:
            if samples.drop(loaded.program.accepts(samples.points)):
                self._ahead.append(loaded)
        self._recent = [loaded for loaded in self._recent if loaded not in self._ahead]
        refused: Mapping[str, int] = {}
        for sizes in samples:
            guards = Guards(sizes)
            try:
                graph = self.guarded(guards)
            except SizeError:
                refused = refused or sizes
                samples.drop_invalid(guards)
                continue
            if len(self._ahead) == _MOST_PROGRAMS_AHEAD:
                raise Error(
                    f"these ranges need more than {_MOST_PROGRAMS_AHEAD} programs; narrow them"
                )
            self._ahead.append(build(self.graph, graph, guards))
            samples.drop(self._ahead[-1].program.accepts(samples.points))
            added = True
        if not self._ahead:
            problem = f"the graph takes no sizes in the ranges {dict(ranges)}"
            try:
                specialize(self.graph, refused)
            except SizeError as error:
                problem += f"; {error}"
            raise NoSizes(problem)
        self._publish()
        return added

    def _publish(self) -> None:
        self.programs = tuple(loaded.program for loaded in (*self._recent[::-1], *self._ahead))
