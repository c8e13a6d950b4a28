"""`State`: the values of a graph's states, which last between runs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.graph import Graph, NamedValue
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints, check_limits
from xgraph.ops.method import integer
from xgraph.runtime import feeds
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph import _native
    from xgraph.runtime.state_layout import StateLayout


class _Entry(NamedTuple):
    #: A string names a dynamic size.
    shape: tuple[int | str, ...]
    dtype: DType


class State(Mapping[str, Array]):
    """From `Session.new_state`. `state[name]` reads a copy, and `state[name] = array` sets one.

    Any session of the same graph takes it, one run at a time. It pickles without its graph.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, graph: Graph | str, entries: dict[str, _Entry], sizes: Mapping[str, int]
    ) -> None:
        """`graph` may be a digest. `sizes` are those that are known so far."""
        self._graph, self._entries, self._first_sizes = graph, entries, dict(sizes)
        #: Arrays that are not on a device yet. A value that is in neither place is zeros.
        self._pending: dict[str, Array] = {}
        #: From the first run on: the values on a device, and how they are kept there.
        self._resident: _native.Resident | None = None
        self._layout: StateLayout
        self._lock = released_in_child(threading.Lock())

    @classmethod
    def new(cls, graph: Graph, given: Mapping[str, Any]) -> State:
        entries = {
            state.name: _Entry(
                tuple(d if isinstance(d, int) else str(d) for d in state.value.dims), state.dtype
            )
            for state in graph.states
        }
        names = {d: None for entry in entries.values() for d in entry.shape if isinstance(d, str)}
        sizes = dict.fromkeys(graph.state_dims, 0) | _checked_sizes(given, list(names))
        for name, entry in entries.items():
            try:
                check_limits(
                    tuple(sizes.get(d, 1) if isinstance(d, str) else d for d in entry.shape)
                )
            except Error as error:
                raise Error(f"state {name!r}: {error}") from None
        return cls(graph, entries, sizes)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each named axis. One that an input shares is known from the first run on."""
        with self._held():
            return self._agreed_sizes()

    def __getitem__(self, name: str) -> Array:
        with self._held():
            return self._read(self._known(name))

    def __setitem__(self, name: str, given: Any) -> None:
        with self._held():
            shape, dtype = self._entries[self._known(name)]
            port = NamedValue(name, Value.new_input((), dtype, None, None))
            array = np.array(feeds.converted(port, given, "state"), order="C")
            pairs = list(zip(shape, array.shape, strict=False))
            if array.ndim != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
                raise Error(f"state {name!r} must have shape {shape}, not {array.shape}")
            self._pending[name] = array

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def arrays(self, input_sizes: Mapping[str, int]) -> list[Array]:
        """Every value, as a run whose inputs have these sizes would find it."""
        with self._held():
            return self._arrays(input_sizes)

    def _arrays(self, input_sizes: Mapping[str, int]) -> list[Array]:
        """For whoever holds the state."""
        return [self._read(name, input_sizes) for name in self._entries]

    def copy(self) -> State:
        """An independent copy of this state, on the same device."""
        with self._held():
            fork = State(self._graph, self._entries, self._sizes)
            fork._pending = dict(self._pending)
            if self._resident:
                fork._resident, fork._layout = self._resident.copy(), self._layout
            return fork

    __copy__ = copy

    def truncate(self, sizes: Mapping[str, int] | None = None, /, **named: int) -> None:
        """Keeps only the start of the axes with these names, as in `truncate(past=10)`."""
        with self._held():
            current = self._agreed_sizes()
            kept = _checked_sizes({**(sizes or {}), **named}, list(current))
            for name, size in kept.items():
                if size > current[name]:
                    raise Error(f"cannot truncate {name!r} to {size}: it is only {current[name]}")
            if self._resident:
                held = self._sizes
                shorter = {name: size for name, size in kept.items() if size < held.get(name, 0)}
                self._resident.change(self._layout.numbers(shorter), (None,) * len(self))
            self._first_sizes = current | kept
            for name, array in self._pending.items():
                corner: Any = *map(slice, self._shape(name, current | kept)), ...
                self._pending[name] = np.array(array[corner], order="C")

    def __reduce__(self) -> tuple[Any, ...]:
        with self._held():
            names = self._entries if self._resident else self._pending
            arrays = {name: self._read(name) for name in names}
            return _unpickled, (self._digest(), self._entries, self._sizes, arrays)

    def __repr__(self) -> str:
        sizes = "".join(f", {name!r} = {size}" for name, size in self._sizes.items())
        return f"<State of {len(self)} values{sizes}>"

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        self._acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _acquire(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise Error("the state is in use by another run; give each its own, as from copy()")
        if self._resident and self._resident.is_spoiled():
            self._lock.release()
            raise Error("a run failed while it was writing over this state; start from a new one")

    @property
    def _sizes(self) -> dict[str, int]:
        """Those that are known, apart from what pending arrays will change."""
        if self._resident is None:
            return self._first_sizes
        pairs = zip(self._layout.graph.dynamic_dims, self._resident.sizes(), strict=True)
        return {name: size for name, size in pairs if size >= 0}

    def _digest(self) -> str:
        return self._graph if isinstance(self._graph, str) else self._graph.digest

    def _known(self, name: str) -> str:
        if name not in self._entries:
            raise _UnknownState(f"there is no state {name!r:.60}, only {list(self._entries)}")
        return name

    def _shape(self, name: str, sizes: Mapping[str, int]) -> Ints:
        shape = self._entries[name].shape
        for dim in shape:
            if isinstance(dim, str) and dim not in sizes:
                raise Error(f"state {name!r} has no size {dim!r} yet; give it to new_state()")
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in shape)

    def _read(self, name: str, input_sizes: Mapping[str, int] | None = None) -> Array:
        if name in self._pending:
            return self._pending[name].copy()
        shape = self._shape(name, {**(input_sizes or {}), **self._sizes})
        if self._resident is None or not self._layout.held.issubset(self._sizes):
            return np.zeros(shape, self._entries[name].dtype)
        return self._resident.read(self._layout.positions[name])

    def _agreed_sizes(self) -> dict[str, int]:
        """Setting one value may change a size that others share, so they are compared only now."""
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for name, entry in self._entries.items() if self._pending else ():
            for axis, dim in enumerate(entry.shape):
                if isinstance(dim, int):
                    continue
                array = self._pending.get(name)
                size = self._sizes.get(dim) if array is None else array.shape[axis]
                if size is not None and sizes.setdefault(dim, size) != size:
                    raise Error(
                        f"{dim!r} is {sizes[dim]} in state {sources[dim]!r} but {size} in state"
                        f" {name!r}; set every state that has this size"
                    )
                if size is not None:
                    sources.setdefault(dim, name)
        return self._sizes | sizes


class _UnknownState(Error, KeyError):
    __str__ = Error.__str__


def _checked_sizes(given: Mapping[str, Any], names: list[str]) -> dict[str, int]:
    sizes = {name: integer(size, f"the size {name!r}") for name, size in given.items()}
    for name, size in sizes.items():
        if name not in names:
            raise Error(f"the state has no size {name!r:.60}, only {names}")
        if size < 0:
            raise Error(f"the size {name!r} cannot be {size}")
    return sizes


def _unpickled(
    digest: str, entries: dict[str, _Entry], sizes: dict[str, int], arrays: dict[str, Array]
) -> State:
    state = State(digest, entries, sizes)
    state._pending = arrays
    return state
