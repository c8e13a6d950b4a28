"""`Session`: a graph, compiled for a device."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast, get_args

import numpy as np

from xgraph import _cpu
from xgraph.compiler.lower.widen import widen
from xgraph.compiler.rewrite.fold import fold
from xgraph.compiler.rewrite.specialize import sizes_of, specialize
from xgraph.errors import Error
from xgraph.graph import Graph, Port
from xgraph.ir import dims
from xgraph.ir.node import Ints
from xgraph.runtime import feeds
from xgraph.runtime.backend import Backend, Data, DeviceTensor, Executable, Options, Precision
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.tools.profile import Plan, Profile

#: A session keeps its plans for this many sets of input shapes.
MAX_PLANS = 32


class _Compiled(NamedTuple):
    executable: Executable
    output_shapes: tuple[Ints, ...]
    origins: dict[Value, Value]


class Session(_cpu.Caller):
    """Runs a graph. `session(*arrays)` takes the inputs in order, and returns an array or a tuple.

    `device` is "cpu", "vulkan", "vulkan:N" or "reference". `threads` defaults to the processors
    that this process may use. A `precision` other than "float32" lets products round their
    operands, where the device is faster that way. `cache` is a file for compiled state, which
    makes later sessions start sooner. `isa` caps the CPU's instruction set, as XGRAPH_ISA does.
    Without `optimize`, nothing is folded or fused. Threads may share a session.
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
    ) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"a Session takes a Graph, from build() or load(), not {graph!r:.60}")
        if precision not in get_args(Precision):
            raise Error(f"precision must be one of {get_args(Precision)}, not {precision!r:.40}")
        if not isinstance(cache, str | os.PathLike | None):
            raise Error(f"cache must be the path of a file, not {cache!r:.40}")
        cache_path = Path(cache).absolute() if cache else None
        options = Options(_thread_count(threads), precision, cache_path, optimize)
        self.graph, self.device, self.backend = graph, device, _open(device, options, isa)
        self._options, self._isa = options, isa
        self._plans: dict[tuple[Ints, ...], _Compiled] = {}
        self._lock, self._closed = threading.Lock(), False
        self._origins = {value: value for value in graph.values}
        _sessions.add(self)
        with _compiling():
            if device != "reference":
                graph = widen(fold(graph, self._origins) if optimize else graph, self._origins)
            self._rewritten = self.backend.prepare(graph, self._origins)
        if all(dims.is_static(port.value.dims) for port in graph.inputs):
            self._compiled(_fixed_shapes(graph.inputs))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes the inputs by name, and returns the outputs by name, in order."""
        results = self(*feeds.by_name(self.graph.inputs, inputs, "input"))
        ports = self.graph.outputs
        if len(ports) == 1:
            return {ports[0].name: results}
        return {port.name: result for port, result in zip(ports, results, strict=True)}

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Callable[[], None]:
        """A callable that runs on these very arrays. On the CPU it allocates and copies nothing."""
        ins = feeds.all_shared(self.graph.inputs, inputs, "input")
        outs = feeds.all_shared(self.graph.outputs, outputs, "output")
        self._check_residence(ins + outs)
        compiled = self._compiled(tuple(data.shape for data in ins))
        feeds.check_outputs(self.graph.outputs, compiled.output_shapes, outs, ins)
        return compiled.executable.bind(ins, outs)

    def profile(self, inputs: Mapping[str, Any]) -> Profile:
        """The time that each step takes, and its share of the device's roofline."""
        from xgraph.tools.profile import profile

        return profile(self, inputs)

    def plan(self, inputs: Mapping[str, Any]) -> Plan:
        """The steps that run for inputs of these shapes, and the arena's size."""
        from xgraph.tools.profile import plan

        return plan(self, inputs)

    def prepare(self, inputs: Mapping[str, Any]) -> tuple[Executable, list[Data], list[Data]]:
        """What would run on these inputs, the inputs as it takes them, and room for the outputs."""
        return self._set_up_run(feeds.by_name(self.graph.inputs, inputs, "input"))

    def origins(self, executable: Executable) -> dict[Value, Value]:
        """For nodes in the executable's steps, the equal values of this session's graph."""
        plans = list(self._plans.values())
        return next((plan.origins for plan in plans if plan.executable is executable), {})

    def close(self) -> None:
        """Releases memory and the device now, without waiting for the garbage collector."""
        with self._lock:
            self._closed, self._recent = True, None
            self._plans.clear()
            self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A session travels as its graph and settings, and compiles again where it lands."""
        settings = {"device": self.device, "isa": self._isa, **self._options._asdict()}
        return functools.partial(Session, **settings), (self.graph,)

    def __repr__(self) -> str:
        return f"<Session on {self.backend.description}: {self.graph!r}>"

    def _call(self, *arrays: Any, **named: Any) -> Any:
        """The base class passes on to this every call that it cannot give to `_recent`."""
        if named:
            raise Error("a session takes its inputs in order; to name them, use run({name: array})")
        executable, inputs, outputs = self._set_up_run(arrays)
        executable.run(inputs, outputs)
        # The base class runs a CPU plan by itself, for as long as the shapes repeat.
        self._recent = None if self._closed else getattr(executable, "plan", None)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _set_up_run(self, arrays: Sequence[Any]) -> tuple[Executable, list[Data], list[Data]]:
        ports = self.graph.inputs
        if len(arrays) != len(ports):
            names = [port.name for port in ports]
            raise Error(f"the graph takes {len(ports)} inputs, {names}, not {len(arrays)}")
        inputs = list(map(feeds.converted, ports, arrays))
        self._check_residence(inputs)
        executable, shapes, _ = self._compiled(tuple([data.shape for data in inputs]))
        pairs = zip(shapes, self.graph.outputs, strict=True)
        try:
            outputs = [self.backend.new_output(shape, port.dtype, inputs) for shape, port in pairs]
        except MemoryError as error:
            raise _out_of_memory(error) from None
        return executable, inputs, outputs

    def _check_residence(self, tensors: list[Data]) -> None:
        if self.device in ("cpu", "reference") and any(
            isinstance(t, DeviceTensor) for t in tensors
        ):
            raise Error(f"a {self.device} session cannot use a device tensor; call its numpy()")

    def _compiled(self, shapes: tuple[Ints, ...]) -> _Compiled:
        """`_plans` is kept in order of use, so that the first is the one to drop."""
        with self._lock:
            if self._closed:
                raise Error("the session is closed")
            compiled = self._plans.pop(shapes, None)
            if compiled is None:
                compiled = self._compile(shapes)
            self._plans[shapes] = compiled
            if len(self._plans) > MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            return compiled

    def _compile(self, shapes: tuple[Ints, ...]) -> _Compiled:
        sizes = sizes_of(self._rewritten, shapes)
        origins = dict(self._origins) if sizes else self._origins
        graph = specialize(self._rewritten, sizes, origins)
        with _compiling():
            executable = self.backend.compile(graph)
        return _Compiled(executable, _fixed_shapes(graph.outputs), origins)


def _fixed_shapes(ports: Sequence[Port]) -> tuple[Ints, ...]:
    return tuple(cast(Ints, port.shape) for port in ports)


def _thread_count(threads: Any) -> int | None:
    with contextlib.suppress(TypeError):
        if threads is None or operator.index(threads) > 0:
            return threads and operator.index(threads)
    raise Error(f"threads must be a positive integer or None, not {threads!r:.40}")


def _open(device: str, options: Options, isa: str | None) -> Backend:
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


def _renew_locks() -> None:
    """A forked child would wait for ever on a lock that another thread held."""
    for session in _sessions:
        session._lock = threading.Lock()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
