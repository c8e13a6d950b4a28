"""What a `Session` asks of a device."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from xgraph import _native
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.compiler.choices import Choice, Forced
    from xgraph.runtime.tuning import Tuning

Precision: TypeAlias = Literal["float32", "float16", "bfloat16"]
#: The least and the greatest of each dynamic size.
Ranges: TypeAlias = Mapping[str, tuple[int, int]]


class DeviceTensor(abc.ABC):
    """Data that stays on a device. A session checks its shape and dtype, and hands it on."""

    shape: Ints
    dtype: DType

    @abc.abstractmethod
    def numpy(self) -> Array:
        """Downloads the data."""


#: An array here is C-contiguous and aligned, with exactly its port's shape and dtype.
Data: TypeAlias = Array | DeviceTensor


class StateBuffer(int):
    """The address of a state's buffer on a device, which lasts as long as this."""

    allocation: object


class Options(NamedTuple):
    threads: int | None
    precision: Precision
    cache: Path | None
    optimize: bool


class Touch(NamedTuple):
    """Bytes of one buffer that a step reads or writes, each counted once."""

    #: Tells apart the constants, inputs and outputs. It is None for intermediate values.
    buffer: Hashable
    bytes: int
    is_constant: bool = False


class Step(NamedTuple):
    """One entry of a plan, for people to read."""

    kernel: str
    nodes: tuple[Value, ...]
    #: The last of them, with the run's sizes.
    result: Value | None
    #: By the plain algorithm.
    flops: int
    #: What it must read and write at the least, as that is stored.
    bytes: int
    #: The arithmetic that it really does, by the dtype whose peak rate bounds it.
    operations: Mapping[str, int] = {}
    #: Any other of its bytes may be repeats, as a gather's rows may.
    touches: tuple[Touch, ...] = ()
    #: The scopes of its nodes, each with an estimate of its share of the work.
    scopes: Mapping[str, float] = {}
    choices: tuple[Choice, ...] = ()
    #: The times that a loop ran it. `flops` and `bytes` count them all, and nothing else does.
    repeats: int = 1
    #: Equal for the steps that are repeated together.
    block: int = 0

    def in_terms_of(self, origins: Mapping[Value, Value]) -> Step:
        return self._replace(nodes=tuple(origins[node] for node in self.nodes if node in origins))


class Compiled(NamedTuple):
    """A program as `_native.Program` loads it."""

    code: bytes
    constants: Sequence[Any]
    describe: Callable[[], list[Step]]


class Roofline(NamedTuple):
    """Measured limits of a device, as a session uses it."""

    #: Per second, for each dtype of `Step.operations`.
    flops: dict[str, float]
    #: (working set in bytes, bytes per second), from the smallest set to the largest.
    bandwidths: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, flops: dict[str, float], rates: Mapping[int, float]) -> Roofline:
        """No set is slower than a larger one, except by a call's overhead or by noise."""
        best = np.maximum.accumulate([*rates.values()][::-1])[::-1].tolist()
        return cls(flops, tuple(zip(rates, best, strict=True)))

    def bandwidth(self, working_set: float) -> float:
        """A cache may end anywhere between two measured sets, so each rate holds up to the next."""
        sizes, rates = zip(*self.bandwidths, strict=True)
        return float(np.interp(working_set, [*sizes[1:], 2 * sizes[-1]], rates))


def working_sets(smallest: int, largest: int) -> list[int]:
    """The sizes at which to measure bandwidth: two for each doubling."""
    doublings = range(max((largest // smallest).bit_length() - 1, 0))
    return [size << n for n in doublings for size in (smallest, smallest * 3 // 2)] + [largest]


class Executable(abc.ABC):
    """What runs a graph for one set of sizes. Threads may share it."""

    #: None for an *open* output, whose size the run finds.
    output_shapes: tuple[Ints | None, ...]
    #: The bytes that hold intermediate values.
    arena_size: int

    @abc.abstractmethod
    def run(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[Array] | None:
        """Fills the outputs, which overlap neither each other nor an input.

        It gets None for each open output, and returns those as new arrays.
        """

    def rehearse(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> None:  # noqa: B027
        """Learns which `steps` these inputs take, if that depends on their contents."""

    def bind(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> Any:
        """A callable that does `run` on these."""
        return lambda: self.run(inputs, outputs)

    @abc.abstractmethod
    def steps(self) -> list[Step]:
        """Their nodes are those of the session's own graph."""

    @abc.abstractmethod
    def time(self, inputs: Sequence[Data], outputs: Sequence[Data], runs: int, cold: bool) -> float:
        """The seconds that `runs` runs take in all, without Python and without transfers.

        With `cold`, caches are emptied before each run, which does not count.
        """

    @abc.abstractmethod
    def time_steps(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[float]:
        """Runs once, and returns the seconds that each of `steps` took."""


class Backend(abc.ABC):
    """One session's use of a device."""

    #: Such as "cpu (avx512, 2 threads)".
    description: str
    #: What the session may run by itself, on arrays in host memory.
    programs: tuple[_native.Program, ...] = ()
    #: Equal for the back ends that can use one another's states where those lie.
    memory: Hashable = "host"
    #: `diagnosis.node_error` for the user's graph.
    node_error: Callable[..., Error]
    #: What replaces the choices of its cost models.
    forced: Sequence[Forced] = ()
    #: Set if the session or its cache is tuned. While there is time, `tools.tuner.tune` adds to it.
    tuning: Tuning | None = None
    tuner: Callable[..., None] | None = None
    #: If it multiplies by weights in blocks; see `compiler.lower.narrow_weights.BlockSize`.
    block_size: Callable[..., int] | None = None

    @abc.abstractmethod
    def open(self, graph: Graph, origins: dict[Value, Value]) -> None:
        """Takes the rewritten graph. `origins` is as for `rewrite.engine.rewrite`."""

    @abc.abstractmethod
    def executable(self, sizes: Mapping[str, int]) -> Executable:
        """For a size of each dynamic dimension, in the graph's order. It compiles if it must."""

    def compile_ahead(self, ranges: Ranges) -> None:  # noqa: B027
        """Afterwards `executable` need not compile for sizes in these ranges."""

    def new_output(self, shape: Ints, dtype: DType, inputs: Sequence[Data]) -> Data:
        """Room for one result of a run on these inputs."""
        return np.empty(shape, dtype)

    def new_outputs(
        self, graph: Graph, executable: Executable, inputs: Sequence[Data]
    ) -> list[Any]:
        """Room for each of the graph's outputs, or None for an open one."""
        pairs, new = zip(executable.output_shapes, graph.outputs, strict=False), self.new_output
        return [None if shape is None else new(shape, port.dtype, inputs) for shape, port in pairs]

    def as_output(self, array: Array, inputs: Sequence[Data]) -> Data:
        """An open output, moved to where `new_output` puts the others."""
        return array

    def placed(self, array: Array) -> Data:
        """The array, in the device's own memory."""
        return array

    def load_state_layout(self, code: bytes, dtypes: tuple[DType, ...]) -> _native.Program:
        """For states that live on this device; see native/runtime/state.h."""
        return _native.Program(code, (), dtypes, _native.Workspace(), None, None, True)

    @abc.abstractmethod
    def roofline(self) -> Roofline: ...

    def wake(self) -> None:  # noqa: B027
        """Brings a device that has been idle to its full speed, before it is timed."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the device's resources now, those of every executable included."""
