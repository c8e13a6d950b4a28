"""`Session`: a graph, compiled for a device."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, get_args

import attrs
import numpy as np

from xgraph import _native
from xgraph.compiler.choices import check_followed
from xgraph.compiler.lower.narrow_weights import keep_weights_narrow
from xgraph.compiler.lower.widen import widen
from xgraph.compiler.rewrite.optimize import optimized
from xgraph.compiler.rewrite.share import share_constants, share_nodes
from xgraph.compiler.specialize import SizeError, sizes_of, specialize
from xgraph.errors import Error
from xgraph.formats.storage import user_path
from xgraph.graph import Graph
from xgraph.ir.node import MAX_ELEMENTS
from xgraph.ops.method import both, integer
from xgraph.runtime import feeds
from xgraph.runtime.backend import (
    Backend,
    Data,
    DeviceTensor,
    Executable,
    Options,
    Precision,
    Ranges,
)
from xgraph.runtime.tuning import Tuning
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.runtime.state import State
    from xgraph.runtime.state_layout import StateLayout, Turn
    from xgraph.tools.profile import Plan, Profile

#: The range of a dynamic size that `sizes=` leaves out.
_DEFAULT_RANGE = 1, 8


class Session(_native.Caller):
    """Compiles a graph for a device, and runs it. Threads may share a session.

    `session(*arrays)` takes the inputs in order, and returns an array or a tuple of arrays.

    - `device` is "cpu", "vulkan", "vulkan:N" or "reference".
    - `threads` defaults to the number of processors that this process may use.
    - `precision` of "bfloat16" or "float16" lets convolutions and matrix products round their
      operands, where that is faster.
    - `sizes` maps dynamic dimensions to (least, greatest) pairs, to compile for in advance.
    - `cache` is a file that keeps the compiled code, so that later sessions start sooner.
    - `tune` times each step's alternatives, and keeps the fastest. True allows that a minute, and
      a number allows that many seconds.
    - `isa` is the highest instruction set to use, as with the variable XGRAPH_ISA.
    - `optimize=False` turns off the folding of constants and the fusion of ops.
    - `force` chooses algorithms or tiles by hand, from the `alternatives` in a plan.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        device: str = "cpu",
        threads: int | None = None,
        precision: Precision = "float32",
        cache: str | os.PathLike[str] | None = None,
        isa: str | None = None,
        optimize: bool = True,
        sizes: Mapping[str, int | tuple[int, int]] | None = None,
        force: Mapping[str, str | int] | None = None,
        tune: bool | float = False,
    ) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"a Session takes a Graph, from build() or load(), not {graph!r:.60}")
        if precision not in get_args(Precision):
            raise Error(f"precision must be one of {get_args(Precision)}, not {precision!r:.40}")
        if not isinstance(cache, str | os.PathLike | None):
            raise Error(f"cache must be the path of a file, not {cache!r:.40}")
        cache_path = user_path(cache).absolute() if cache else None
        options = Options(_thread_count(threads), precision, cache_path, optimize)
        ranges = None if sizes is None else checked_ranges(graph, sizes)
        tuning = Tuning.of(tune)
        self.graph, self.device, self.backend = graph, device, self._open(device, options, isa)
        self._settings = {"device": device, "isa": isa, "sizes": ranges, **options._asdict()}
        if force is not None:
            from xgraph.runtime.forcing import parse_forced

            self.backend.forced, self._settings["force"] = parse_forced(graph, force), dict(force)
            if device == "reference":
                check_followed(self.backend.forced, ())
        if tuning:
            from xgraph.tools import tuner

            self.backend.tuning, self.backend.tuner = tuning, tuner.tune
        origins = {value: value for value in graph.values}
        self.backend.node_error = functools.partial(_node_error, graph)
        graph = attrs.evolve(graph, named=())  # Tools find the names through the origins.
        with _compiling():
            if device != "reference":
                graph = keep_weights_narrow(graph, origins, self.backend.block_size)
                graph = widen(optimized(graph, origins) if optimize else graph, origins)
                graph = share_constants(graph, origins)
            self._layout: StateLayout | None = None
            if graph.states:
                graph, self._layout = _lay_out_state(self, graph, origins)
                ranges = ranges and self._layout.with_capacities(ranges)
            if optimize and device != "reference":
                graph = share_nodes(graph, origins)
            self.backend.open(graph, origins)
            if ranges or not graph.dynamic_dims:
                self.backend.compile_ahead(ranges or {})
        self._offer_programs()

    def new_state(self, sizes: Mapping[str, int] | None = None, /, **named: int) -> State:
        """Zeros for each of the graph's states, to pass as `state=`, as in `new_state(batch=2)`.

        A size that no input has starts at 0. One that an input has is taken from the first run.
        """
        from xgraph.runtime.state import State

        if self._layout is None:
            raise Error("this graph has no state; declare one with state() or with_state()")
        return State.new(self.graph, {**(sizes or {}), **named})

    def run(self, inputs: Mapping[str, Any], *, state: State | None = None) -> dict[str, Any]:
        """Takes the inputs by name, and returns the outputs by name, in order."""
        arrays = feeds.by_name(self.graph.inputs, inputs, "input")
        results = self(*arrays) if state is None else self._call(*arrays, state=state)
        ports = self.graph.outputs
        if len(ports) == 1:
            return {ports[0].name: results}
        return {port.name: result for port, result in zip(ports, results, strict=True)}

    def bind(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], *, state: State | None = None
    ) -> Callable[[], None]:
        """A callable that runs on the given arrays. On the CPU it allocates and copies nothing."""
        ins = feeds.all_shared(self.graph.inputs, inputs, "input")
        outs = feeds.all_shared(self.graph.outputs, outputs, "output")
        self._check_residence(ins + outs)
        with self._started(ins, state) as (executable, _):
            feeds.check_outputs(self.graph.outputs, executable.output_shapes, outs, ins)
        call = executable.bind(ins, outs) if state is None else None
        if isinstance(call, _native.Bound) and not self.graph.has_control:
            graph = self.graph
            call.explain = lambda error, _: _explain_run(graph, ins, None, error)
            return call

        # It keeps the session alive, which compiles a flow's blocks as they are reached.
        def step() -> None:
            if call is None:
                self._run(ins, outs, state)
                return
            try:
                call()
            except Error as error:
                self._explain(error, ins)
                raise

        return step

    def profile(self, inputs: Mapping[str, Any], *, state: State | None = None) -> Profile:
        """The time that each step takes, and its share of the device's roofline."""
        from xgraph.tools.profile import profile

        return profile(self, inputs, state)

    def plan(self, inputs: Mapping[str, Any], *, state: State | None = None) -> Plan:
        """The steps that run for inputs of these shapes, and the arena's size."""
        from xgraph.tools.profile import plan

        return plan(self, inputs, state)

    def prepare(
        self, inputs: Mapping[str, Any], *, state: State | None = None
    ) -> tuple[Executable, list[Data], list[Data]]:
        """What would run on these inputs, the inputs as it takes them, and room for the outputs.

        A copy of the state, or else a new one, follows both lists.
        """
        ins = self._converted(feeds.by_name(self.graph.inputs, inputs, "input"))
        if self._layout:
            state = self.new_state() if state is None else copy.copy(state)
        with self._started(ins, state) as (executable, turn):
            more = turn.ports() if turn else ([], [])
            outs = self.backend.new_outputs(self.graph, executable, ins)
            ports = ins + more[0], outs + more[1]
            executable.rehearse(*ports)
            return executable, *ports

    def close(self) -> None:
        """Releases memory and the device now, without waiting for the garbage collector."""
        self.backend.close()
        self._offer(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A session travels as its graph, settings and winners, and compiles where it lands."""
        settings: dict[str, Any] = {**self._settings, "tune": self.backend.tuning}
        return functools.partial(Session, **settings), (self.graph,)

    def __repr__(self) -> str:
        return f"<Session on {self.backend.description}: {self.graph!r}>"

    def _open(self, device: str, options: Options, isa: str | None) -> Backend:
        return _backend(device, options, isa)

    def _call(self, *arrays: Any, state: State | None = None, **named: Any) -> Any:
        """The base class passes on to this every call that it cannot run by itself."""
        if named:
            raise Error("a session takes its inputs in order; to name them, use run({name: array})")
        if self._layout:
            results = self._layout.run_directly(state, arrays, _explain_run)
            if results is not None:
                return results
        outputs = self._run(self._converted(arrays), None, state)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, inputs: list[Data], bound: list[Data] | None, state: Any) -> list[Data]:
        with self._started(inputs, state) as (executable, turn):
            if bound is not None:
                feeds.check_shapes(self.graph.outputs, executable.output_shapes, bound)
            outputs = bound or self.backend.new_outputs(self.graph, executable, inputs)
            try:
                made = (
                    turn.run(executable, inputs, outputs)
                    if turn
                    else executable.run(inputs, outputs)
                )
            except Error as error:
                _explain_run(self.graph, inputs, state, error)
                raise
        if made:
            placed = (self.backend.as_output(array, inputs) for array in made)
            return [next(placed) if output is None else output for output in outputs]
        return outputs

    def _explain(self, error: BaseException, inputs: Sequence[Data]) -> None:
        """The base class lets this raise a better error for a run of its own that fails."""
        _explain_run(self.graph, inputs, None, error)

    def _converted(self, arrays: Sequence[Any]) -> list[Data]:
        ports = self.graph.inputs
        if len(arrays) != len(ports):
            names = [port.name for port in ports]
            raise Error(f"the graph takes {len(ports)} inputs, {names}, not {len(arrays)}")
        inputs = list(map(feeds.converted, ports, arrays))
        self._check_residence(inputs)
        return inputs

    def _check_residence(self, tensors: list[Data]) -> None:
        if self.device in ("cpu", "reference") and any(
            isinstance(t, DeviceTensor) for t in tensors
        ):
            raise Error(f"a {self.device} session cannot use a device tensor; call its numpy()")

    @contextlib.contextmanager
    def _started(self, inputs: list[Data], state: Any) -> Iterator[tuple[Executable, Turn | None]]:
        """What runs these inputs, and a hold on the state."""
        sizes = sizes_of(self.graph, [data.shape for data in inputs])
        try:
            if self._layout is not None:
                with self._layout.turn(state, sizes) as turn:
                    yield self._executable(turn.sizes), turn
            elif state is None:
                yield self._executable(sizes), None
            else:
                raise Error("this graph has no state, so it takes no state=")
        except MemoryError as error:
            raise _out_of_memory(error) from None

    def _executable(self, sizes: Mapping[str, int]) -> Executable:
        try:
            with np.errstate(all="ignore"):
                return self.backend.executable(sizes)
        except SizeError as error:
            raise _explained(self.graph, sizes, error) from None
        finally:
            self._offer_programs()

    def _offer_programs(self) -> None:
        if self._layout is None:
            self._offer(self.backend.programs)


def _lay_out_state(
    session: Session, graph: Graph, origins: dict[Value, Value]
) -> tuple[Graph, StateLayout]:
    """The rewritten graph with ports for its states, and how the session keeps those."""
    from xgraph.compiler.state import Storage, choose_storage, in_place
    from xgraph.runtime.state_layout import StateLayout

    plain = session.device == "reference"
    storages = [Storage() if plain else choose_storage(graph, state) for state in graph.states]
    return in_place(graph, storages, origins), StateLayout(session.graph, storages, session.backend)


def _explained(graph: Graph, sizes: Mapping[str, int], error: SizeError) -> Error:
    """The error in terms of the user's own graph, which rewrites have not changed."""
    try:
        specialize(graph, sizes)
    except SizeError as own:
        return _node_error(graph, own.node, f" {own.sizes}", own.cause, sizes)
    return Error(str(error))


def _node_error(graph: Graph, *details: Any) -> Error:
    from xgraph.runtime.diagnosis import node_error

    return node_error(graph, *details)


def _explain_run(graph: Graph, inputs: Sequence[Any], state: Any, error: BaseException) -> None:
    from xgraph.runtime.diagnosis import explain_run

    def sources() -> list[Any]:
        sizes = sizes_of(graph, [data.shape for data in inputs])
        return [*inputs, *(() if state is None else state._arrays(sizes))]

    explain_run(graph, error, sources)


def checked_ranges(graph: Graph, sizes: Any) -> Ranges:
    if not isinstance(sizes, Mapping):
        raise Error(f"sizes must be a dict such as {{'batch': (1, 8)}}, not {sizes!r:.60}")
    ranges = dict.fromkeys(graph.dynamic_dims, _DEFAULT_RANGE)
    for name, given in sizes.items():
        if name not in ranges and name not in graph.found_sizes:
            raise Error(f"sizes: the graph has no dynamic dimension {name!r:.60}, only {[*ranges]}")
        ends = [integer(end, f"sizes: each end of {name!r}") for end in both(given)]
        if len(ends) != 2 or not 0 <= ends[0] <= ends[1] <= MAX_ELEMENTS:
            raise Error(
                f"sizes: {name!r} needs a (least, greatest) pair from 0 to 2^40, not {given!r:.60}"
            )
        ranges[name] = ends[0], ends[1]
    return ranges


def _thread_count(threads: Any) -> int | None:
    with contextlib.suppress(TypeError):
        if threads is None or operator.index(threads) > 0:
            return threads and operator.index(threads)
    raise Error(f"threads must be a positive integer or None, not {threads!r:.40}")


def _backend(device: str, options: Options, isa: str | None) -> Backend:
    # Back ends load on demand, which keeps `import xgraph` quick.
    if device == "cpu":
        from xgraph.cpu.backend import CpuBackend

        return CpuBackend(options, isa)
    if device == "reference":
        from xgraph.runtime.reference_backend import ReferenceBackend

        return ReferenceBackend()
    if isinstance(device, str) and device.startswith("vulkan"):
        from xgraph.vulkan.backend import VulkanBackend

        return VulkanBackend(device, options)
    raise Error(f"device must be 'cpu', 'vulkan', 'vulkan:N' or 'reference', not {device!r:.40}")


def _out_of_memory(error: MemoryError) -> Error:
    return Error(f"out of memory: {error}")


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Reports a lack of memory, and lets constants overflow quietly, as they would in a run."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MemoryError as error:
        raise _out_of_memory(error) from None
