"""The few programs that serve all of a session's sizes, on any device that runs programs."""

from __future__ import annotations

import abc
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from xgraph import _native
from xgraph.compiler.guards import Guards
from xgraph.compiler.specialize import SizeError, guard, specialize
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array, DType
from xgraph.runtime.backend import Backend, Compiled, Data, Executable, Options, Ranges, Step
from xgraph.runtime.weights import Weights
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.compiler.program import Signature
    from xgraph.runtime.cache import Cache

#: Beside those for `sizes=`, a session keeps this many programs.
MAX_PROGRAMS = 32
_MOST_PROGRAMS_AHEAD = 256


class _Loaded(NamedTuple):
    program: _native.Program
    code: bytes
    constants: Sequence[Any]


class ProgramExecutable(Executable):
    def __init__(
        self,
        backend: ProgramBackend,
        program: _native.Program,
        sizes: Mapping[str, int],
        measured: Any,
    ) -> None:
        self.backend, self.program, self._named_sizes = backend, program, sizes
        self.sizes = tuple(sizes.values())
        self.output_shapes, self.arena_size = measured

    def run(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> None:
        self.program.bind(self.sizes, (*inputs, *outputs))()

    def bind(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> Callable[[], None]:
        return self.backend.bind(self.program, self.sizes, (*inputs, *outputs))

    def steps(self) -> list[Step]:
        return self._steps

    @functools.cached_property
    def _steps(self) -> list[Step]:
        return self.backend.describe(self._named_sizes)


class ProgramBackend(Backend):
    """Callers whose sizes a program takes need no lock. Compilations take turns."""

    executable_type: ClassVar[Callable[..., ProgramExecutable]]

    def __init__(self, options: Options) -> None:
        self._options = options
        self._workspace, self._weights = _native.Workspace(), Weights()
        self._lock = released_in_child(threading.RLock())
        self._graph: Graph | None = None
        self._cache: Cache | None = None
        self._ahead: list[_Loaded] = []
        self._recent: list[_Loaded] = []
        self._bound: weakref.WeakSet[_native.Bound] = weakref.WeakSet()

    @abc.abstractmethod
    def _compile(self, graph: Graph, signature: Signature) -> Compiled: ...

    @abc.abstractmethod
    def _load(
        self, code: bytes, constants: Sequence[Any], dtypes: tuple[DType, ...]
    ) -> _native.Program: ...

    @abc.abstractmethod
    def _export(self, constant: Any) -> Array:
        """A program's constant, or one of `_weights`, as the cache stores it."""

    @abc.abstractmethod
    def _restore(self, arrays: list[Array]) -> list[Any]:
        """Undoes `_export`."""

    def _open(
        self, graph: Graph, origins: dict[Value, Value], target: tuple[Any, ...], threads: int
    ) -> None:
        """`target` is everything but the graph and the build that programs depend on."""
        self._graph, self._origins = graph, origins
        self._dtypes = tuple(port.dtype for port in graph.inputs + graph.outputs)
        constants = [value.data for value in graph.values if value.data is not None]
        quants = [value.quant for value in graph.values if value.data is not None and value.quant]
        constants += [array for quant in quants for array in quant.stored_parameters]
        if self._options.cache is None:
            self._weights = Weights(constants)
            return
        from xgraph.runtime.cache import Cache

        self._cache = Cache(self._options.cache, graph, target, threads, self._restore)
        self._weights = Weights(constants, self._cache.recall)
        for code, items in self._cache.programs:
            self._recent.append(_Loaded(self._load(code, items, self._dtypes), code, items))
        self._publish()

    def executable(self, sizes: Mapping[str, int]) -> Executable:
        found = self._find(sizes)
        if found is None:
            guards = Guards(sizes)
            try:
                graph = self._guarded(guards)
            except SizeError:
                specialize(self._open_graph(), sizes)  # It raises too, with numbers for the names.
                raise
            with self._lock:
                if (found := self._find(sizes)) is None:
                    self._recent = [*self._recent[1 - MAX_PROGRAMS :], self._build(graph, guards)]
                    self._publish()
                    found = self._find(sizes)
                    self._save()
        if found is None:
            raise Error("a size overflows 64 bits")
        return found

    def compile_ahead(self, ranges: Ranges) -> None:
        from xgraph.runtime.ranges import Samples

        samples, added = Samples(ranges), False
        waiting = self._recent
        for loaded in waiting:
            if samples.drop(loaded.program.accepts(samples.points)):
                self._ahead.append(loaded)
        self._recent = [loaded for loaded in waiting if loaded not in self._ahead]
        refused: Mapping[str, int] = {}
        for sizes in samples:
            guards = Guards(sizes)
            try:
                graph = self._guarded(guards)
            except SizeError:
                refused = refused or sizes
                samples.drop_invalid(guards)
                continue
            if len(self._ahead) == _MOST_PROGRAMS_AHEAD:
                raise Error(
                    f"these ranges need more than {_MOST_PROGRAMS_AHEAD} programs; narrow them"
                )
            self._ahead.append(self._build(graph, guards))
            samples.drop(self._ahead[-1].program.accepts(samples.points))
            added = True
        if not self._ahead:
            problem = f"the graph takes no sizes in the ranges {dict(ranges)}"
            try:
                specialize(self._open_graph(), refused)
            except SizeError as error:
                problem += f"; {error}"
            raise Error(problem)
        self._publish()
        if added:
            self._save()

    def describe(self, sizes: Mapping[str, int]) -> list[Step]:
        """Programs keep nothing that only tools need, so this compiles again."""
        guards = Guards(sizes)
        with self._lock:
            self._open_graph()
            origins = dict(self._origins)
            graph = self._guarded(guards, origins)
            with guards.deciding():
                steps = self._compiled(graph, guards).describe()
        return [step.in_terms_of(origins) for step in steps]

    def bind(self, program: _native.Program, sizes: tuple[int, ...], data: Any) -> _native.Bound:
        return self.own(program.bind(sizes, data))

    def own(self, bound: _native.Bound) -> _native.Bound:
        """`close` closes it too."""
        self._bound.add(bound)
        return bound

    def close(self) -> None:
        with self._lock:
            self._graph, self._origins, self._cache, self._weights = None, {}, None, Weights()
            self._ahead, self._recent = [], []
            self._publish()
            for bound in list(self._bound):
                bound.close()
            self._workspace.close()

    def _open_graph(self) -> Graph:
        if self._graph is None:
            raise Error("the session is closed")
        return self._graph

    def _find(self, sizes: Mapping[str, int]) -> Executable | None:
        numbers = tuple(sizes.values())
        for program in self.programs:
            if measured := program.measure(numbers):
                return type(self).executable_type(self, program, sizes, measured)
        return None

    def _guarded(self, guards: Guards, origins: dict[Value, Value] | None = None) -> Graph:
        with guards.deciding():
            return guard(self._open_graph(), guards, origins)

    def _compiled(self, graph: Graph, guards: Guards) -> Compiled:
        from xgraph.compiler.program import Signature

        return self._compile(graph, Signature.of(self._open_graph(), graph, guards))

    def _build(self, graph: Graph, guards: Guards) -> _Loaded:
        with guards.deciding():
            code, constants, _ = self._compiled(graph, guards)
        return _Loaded(self._load(code, constants, self._dtypes), code, constants)

    def _publish(self) -> None:
        self.programs = tuple(loaded.program for loaded in (*self._recent[::-1], *self._ahead))

    def _save(self) -> None:
        if self._cache:
            programs = [(code, constants) for _, code, constants in self._ahead + self._recent]
            self._cache.write(programs, self._weights.kept, self._export)
