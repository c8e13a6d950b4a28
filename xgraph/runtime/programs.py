"""What all devices that run programs share: a session's programs, and what runs them."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs
import numpy as np

from xgraph import _native
from xgraph.compiler.choices import Choice, Chooser, Picks, check_followed
from xgraph.compiler.guards import Guards
from xgraph.compiler.specialize import SizeError, specialize
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array, DType
from xgraph.ops.control import check_found
from xgraph.runtime.backend import Backend, Compiled, Data, Executable, Options, Ranges, Step
from xgraph.runtime.program_set import Loaded, NoSizes, ProgramSet
from xgraph.runtime.rehearsal import Rehearsal
from xgraph.runtime.tuning import Tuning
from xgraph.runtime.weights import Weights
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.compiler.flow.encode import Flow
    from xgraph.compiler.program import Signature
    from xgraph.runtime.cache import Cache, Stored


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
        self._rehearsal: Rehearsal | None = None
        if backend.flow:
            self.output_shapes = tuple(None if -1 in shape else shape for shape in measured[0])

    def run(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[Array] | None:
        return open_outputs(self.program.bind(self.sizes, (*inputs, *outputs))())

    def bind(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> Callable[[], Any]:
        return self._bound(inputs, outputs)

    def rehearse(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> None:
        if self.backend.flow:
            self._rehearsal = Rehearsal(self._bound(inputs, outputs))
            self.arena_size = self._rehearsal.arena_size

    def steps(self) -> list[Step]:
        return self._steps

    def time_steps(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[float]:
        bound, count = self._bound(inputs, outputs), len(self.steps())
        if self._rehearsal:
            return self._rehearsal.seconds_in(Rehearsal(bound))
        return bound.time_stages()[:count].tolist()

    def _bound(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> _native.Bound:
        return self.backend.bind(self.program, self.sizes, (*inputs, *outputs))

    @functools.cached_property
    def _steps(self) -> list[Step]:
        if self._rehearsal:
            return self._rehearsal.steps(self.backend.describe_call)
        return self.backend.describe(self._named_sizes)


def open_outputs(made: list[Array | None] | None) -> list[Array] | None:
    """From what a bound program returns."""
    return made and [array for array in made if array is not None]  # type: ignore[return-value]


class ProgramBackend(Backend):
    """Callers whose sizes a program takes need no lock. Compilations take turns."""

    executable_type: ClassVar[Callable[..., ProgramExecutable]]
    #: Whether a host array is copied for each program that reads it.
    has_own_memory: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self._options = options
        self._workspace, self._weights = _native.Workspace(), Weights()
        self._lock = released_in_child(threading.RLock())
        #: For the whole graph, and then for each block of its flow. It is empty once closed.
        self._sets: list[ProgramSet] = []
        self.flow: Flow | None = None
        self._cache: Cache | None = None
        self._bound: weakref.WeakSet[_native.Bound] = weakref.WeakSet()
        self._attempts = 0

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
        self._sets, self._origins = [ProgramSet(graph)], origins
        if graph.has_control:
            from xgraph.compiler.flow.encode import compile_flow

            self.flow = compile_flow(graph, self.has_own_memory)
            self._sets += [ProgramSet(x.graph, x.keeps_empty) for x in self.flow.blocks]
        constants = [value.data for value in graph.values if value.data is not None]
        quants = [value.quant for value in graph.values if value.data is not None and value.quant]
        constants += [array for quant in quants for array in quant.stored_parameters]
        target += tuple((entry.key, entry.name) for entry in self.forced)
        if self.tuning and self.tuning.target != repr(target):  # It is new, or from elsewhere.
            self.tuning = Tuning(self.tuning.budget, self.tuning.budget, repr(target))
        if self._options.cache is None:
            self._weights = Weights(constants)
            return
        from xgraph.runtime.cache import Cache

        path, budget = self._options.cache, self.tuning.budget if self.tuning else None
        self._cache = Cache(path, graph, target, threads, self._restore, budget)
        if found := self._cache.tuning:
            self.tuning = attrs.evolve(self.tuning or Tuning(), target=repr(target), **found)
        self._weights = Weights(constants, self._cache.recall)
        for programs, stored in zip(self._sets, self._cache.programs, strict=False):
            programs.restore([self._loaded(programs.graph, *program) for program in stored])

    @property
    def programs(self) -> tuple[_native.Program, ...]:  # type: ignore[override]
        return next(iter(self._sets)).programs if self._sets else ()

    def stored(self) -> list[list[Stored]]:
        """The programs so far: those for the whole graph, and then those for each block."""
        return [[(x.code, x.constants) for x in programs.loaded] for programs in self._sets]

    def executable(self, sizes: Mapping[str, int]) -> Executable:
        program, measured = self._program(self._set(0), sizes)
        return type(self).executable_type(self, program, sizes, measured)

    def compile_ahead(self, ranges: Ranges) -> None:
        """Of a flow, it compiles the blocks that use no other sizes."""
        whole = self._set(0)
        added = self._cover(
            whole, {x: y for x, y in ranges.items() if x not in whole.graph.found_sizes}
        )
        # Calls that share a block's programs may each give it other ranges.
        wanted = dict.fromkeys(
            (number, tuple((new, ranges[old]) for old, new in block.sizes.items()))
            for number, block in (self.flow.calls.values() if self.flow else ())
            if block.sizes.keys() <= ranges.keys()
        )
        for number, own in wanted:
            # A branch need not accept any of the sizes.
            with contextlib.suppress(NoSizes):
                added |= self._cover(self._set(1 + number), dict(own))
        if added:
            self._save()

    def describe(self, sizes: Mapping[str, int]) -> list[Step]:
        return self._described(self._set(0), sizes)

    def describe_call(self, call: int, sizes: Sequence[int]) -> list[Step]:
        """The steps of the block that the flow calls at this position of its code."""
        assert self.flow
        block = self.flow.calls[call][1]
        named = dict(zip(block.sizes.values(), sizes, strict=True))
        return self._described(ProgramSet(block.graph, block.keeps_empty), named)

    def apart(self) -> Self:
        """Another back end for `attempt`, whose runs and memory leave no trace in this one."""
        other = copy.copy(self)
        other._workspace, other._weights = _native.Workspace(), self._weights.apart()
        other._bound, other._cache = weakref.WeakSet(), None
        return other

    def attempt(
        self, graph: Graph, sizes: Mapping[str, int], winners: Mapping[str, Picks]
    ) -> tuple[Callable[[Mapping[str, int]], Executable], list[Step]]:
        """Compiles the whole graph or a block with other winners, for the tuner to time.

        It returns what gives the executable for some sizes, and the steps. Only the first
        attempt's packed weights outlive its program.
        """
        weights = self._weights
        if self._attempts:
            self._weights = weights.apart()
        self._attempts += 1
        try:
            compiled, _ = self._chosen(self._set_of(graph), Guards(sizes), winners)
        finally:
            self._weights = weights
        program, steps = self._loaded(graph, *compiled[:2]).program, compiled.describe()

        def executable(sizes: Mapping[str, int]) -> Executable:
            if not (measured := program.measure(tuple(sizes.values()))):
                raise Error("the program does not take these sizes")
            made = type(self).executable_type(self, program, sizes, measured)
            made._steps = steps
            return made

        return executable, steps

    def bind(self, program: _native.Program, sizes: tuple[int, ...], data: Any) -> _native.Bound:
        return self.own(program.bind(sizes, data))

    def own(self, bound: _native.Bound) -> _native.Bound:
        """`close` closes it too."""
        self._bound.add(bound)
        return bound

    def close(self) -> None:
        with self._lock:
            self._sets, self._origins, self.flow = [], {}, None
            self._cache, self._weights = None, Weights()
            for bound in list(self._bound):
                bound.close()
            self._workspace.close()

    def _set(self, number: int) -> ProgramSet:
        if not (sets := self._sets):
            raise Error("the session is closed")
        return sets[number]

    def _program(self, programs: ProgramSet, sizes: Mapping[str, int]) -> tuple[Any, Any]:
        """`programs.find`, which compiles if it must."""
        found = programs.find(sizes)
        if found is None:
            guards = Guards(sizes)
            try:
                graph = programs.guarded(guards)
            except SizeError:
                specialize(programs.graph, sizes)  # It raises too, with numbers for the names.
                raise
            with self._lock:
                if (found := programs.find(sizes)) is None:
                    programs.add(self._build(programs.graph, graph, guards))
                    found = programs.find(sizes)
                    self._save()
        if found is None:
            raise Error("a size overflows 64 bits")
        return found

    def _cover(self, programs: ProgramSet, ranges: Ranges) -> bool:
        if ranges:
            return programs.cover(ranges, self._build)
        if programs.programs:
            return False
        guards = Guards({})
        programs.add(self._build(programs.graph, programs.guarded(guards), guards))
        return True

    def _block_program(self, call: int, sizes: Sequence[int]) -> _native.Program:
        if not (flow := self.flow):
            raise Error("the session is closed")
        number, block = flow.calls[call]
        named = dict(zip(block.sizes.values(), map(check_found, sizes), strict=True))
        try:
            with np.errstate(all="ignore"):
                return self._program(self._set(1 + number), named)[0]
        except SizeError:
            raise block.size_error(sizes, self._set(0).graph, self._rewritten_error) from None

    def _rewritten_error(self, node: Value | None, *details: Any) -> Error:
        return self.node_error(None if node is None else self._origins.get(node), *details)

    def _origins_of(self, graph: Graph) -> dict[Value, Value]:
        """For the whole graph or a block, in a new dict."""
        for _, block in self.flow.calls.values() if self.flow else ():
            if block.graph is graph:
                return {x: self._origins[y] for x, y in block.origins.items() if y in self._origins}
        return dict(self._origins)

    def _described(self, programs: ProgramSet, sizes: Mapping[str, int]) -> list[Step]:
        """Programs keep nothing that only tools need, so this compiles again."""
        with self._lock:
            winners = self.tuning.winners if self.tuning else None
            return self._chosen(programs, Guards(sizes), winners)[0].describe()

    def _chosen(
        self, programs: ProgramSet, guards: Guards, winners: Mapping[str, Picks] | None
    ) -> tuple[Compiled, list[Choice]]:
        """Compiles with what is forced and what has won. Steps get the user's nodes and choices."""
        origins = self._origins_of(programs.graph)
        guarded, chooser = programs.guarded(guards, origins), Chooser(self.forced, origins, winners)
        with guards.deciding(), chooser.choosing():
            compiled = self._compiled(programs.graph, guarded, guards)

        def describe() -> list[Step]:
            with guards.deciding():
                return chooser.attached([x.in_terms_of(origins) for x in compiled.describe()])

        return compiled._replace(describe=describe), chooser.choices

    def _set_of(self, graph: Graph) -> ProgramSet:
        self._set(0)
        return next(programs for programs in self._sets if programs.graph is graph)

    def _compiled(self, graph: Graph, guarded: Graph, guards: Guards) -> Compiled:
        from xgraph.compiler.program import Signature

        self._set(0)
        if self.flow and graph.has_control:
            return Compiled(self.flow.program(graph, guards), (), list)
        return self._compile(guarded, Signature.of(graph, guarded, guards))

    def _build(self, graph: Graph, guarded: Graph, guards: Guards) -> Loaded:
        tuning = None if graph.has_control else self.tuning
        if not (self.forced or tuning):
            with guards.deciding():
                return self._loaded(graph, *self._compiled(graph, guarded, guards)[:2])
        if tuning and self.tuner and tuning.seconds > 0:
            try:
                self.tuner(self, graph, guards.sizes)
            except KeyboardInterrupt:
                self._save()
                raise
        # Guarding again finds which of the user's nodes each one stands for.
        winners = tuning.winners if tuning else None
        compiled, choices = self._chosen(self._set_of(graph), guards, winners)
        if not self.flow:  # Another block may offer what this one lacks.
            check_followed(self.forced, choices)
        if tuning:
            tuning.settle(choice.problem for choice in choices if choice.problem)
        return self._loaded(graph, *compiled[:2])

    def _loaded(self, graph: Graph, code: bytes, constants: Sequence[Any]) -> Loaded:
        dtypes = tuple(port.dtype for port in graph.inputs + graph.outputs)
        if not graph.has_control:
            return Loaded(self._load(code, constants, dtypes), code, constants)
        # The garbage collector cannot see what a program holds, so that must not be a cycle.
        find_block = functools.partial(ProgramBackend._block_program, weakref.proxy(self))
        return Loaded(_native.Program(code, (), dtypes, self._workspace, find_block), code, ())

    def _save(self) -> None:
        if self._cache:
            tuning = self.tuning.record() if self.tuning else None
            self._cache.write(self.stored(), self._weights.kept, self._export, tuning)
