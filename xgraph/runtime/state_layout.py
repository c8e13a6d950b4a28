"""How one session keeps states on its device, and takes them through a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xgraph.compiler.state import Storage, capacity_name
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Ints
from xgraph.runtime.backend import Backend, Data, Executable, Ranges, Resize, corner
from xgraph.runtime.state import State

_LEAST_CAPACITY = 64


class Resident:
    """A state's buffers, in the order of the graph's states."""

    def __init__(
        self, layout: StateLayout, buffers: list[Data], capacities: dict[str, int]
    ) -> None:
        self.layout, self.buffers, self.capacities = layout, buffers, capacities
        #: Where a run writes: a donated buffer itself, or else the one that the last run read.
        self.targets = list(buffers)

    def spare_axis(self, name: str) -> int | None:
        return self.layout.storages[self.layout.positions[name]].axis

    def read(self, name: str, shape: Ints) -> Array:
        return corner(self.buffers[self.layout.positions[name]], shape).copy()

    def copy(self, sizes: Mapping[str, int]) -> Resident:
        pairs = zip(self.buffers, self.layout.shapes(sizes), strict=True)
        buffers = self.layout.backend.resized(
            [Resize(data, tuple(map(min, used, data.shape)), data.shape) for data, used in pairs]
        )
        return Resident(self.layout, list(buffers), dict(self.capacities))


class Turn(NamedTuple):
    """A state that a run holds."""

    resident: Resident
    #: Every size of the run, and the state's sizes afterwards.
    sizes: dict[str, int]
    sizes_after: dict[str, int]


class _LastRun(NamedTuple):
    executable: Executable
    input_shapes: list[Ints]
    #: As in its turn, and what it added to each of the state's sizes.
    sizes: dict[str, int]
    growth: dict[str, int]


class StateLayout:
    def __init__(self, graph: Graph, storages: Sequence[Storage], backend: Backend) -> None:
        self.graph, self.storages, self.backend = graph, storages, backend
        self.positions = {state.name: i for i, state in enumerate(graph.states)}
        #: The states whose next size a run finds.
        self._open = [i for i, s in enumerate(graph.states) if graph.is_open(s.update)]
        self._swapped = [
            i
            for i, storage in enumerate(storages)
            if not storage.is_donated and i not in self._open
        ]
        self._overwrites = any(storage.overwrites for storage in storages)
        #: The name of the capacity of each size that is appended to.
        self._capacities: dict[str, str] = {}
        #: The pairs of a state's size and its update's that are not plainly the same.
        self._changes: dict[tuple[dims.Dim, dims.Dim], str] = {}
        self._own = set(graph.state_dims)
        for state, storage in zip(graph.states, storages, strict=True):
            if storage.axis is not None:
                name = str(state.value.dims[storage.axis])
                self._capacities[name] = capacity_name(graph, name)
            pairs = zip(state.value.dims, state.update.dims, strict=True)
            for old, new in () if graph.is_open(state.update) else pairs:
                if old != new or dims.name_of(old) in self._own:
                    self._changes.setdefault((old, new), state.name)
        self._named = dims.names_in(*(dim for state in graph.states for dim in state.value.dims))
        self._last: _LastRun | None = None
        #: Whether runs on inputs of one shape all add the same, and only where there is capacity.
        self._is_steady = not graph.has_control and all(
            self._own.isdisjoint(dims.names_in(new - old)) for old, new in self._changes
        )
        self._is_steady &= all(
            graph.states[i].update.dims == graph.states[i].value.dims for i in self._swapped
        )
        self._order = [*graph.dynamic_dims, *self._capacities.values()]

    def shapes(self, sizes: Mapping[str, int]) -> list[Ints]:
        size_of = dims.evaluator(sizes)
        return [tuple(map(size_of, state.value.dims)) for state in self.graph.states]

    def with_capacities(self, ranges: Ranges) -> Ranges:
        """Programs do not depend on a capacity, so one that is large enough stands for all."""
        most = 4 * sum(high for _, high in ranges.values()) + _LEAST_CAPACITY
        return {**ranges, **dict.fromkeys(self._capacities.values(), (most, most))}

    @contextlib.contextmanager
    def turn(self, state: object, input_sizes: dict[str, int]) -> Iterator[Turn]:
        """Holds the state, on the device and with room for this run."""
        if not isinstance(state, State):
            raise Error(
                "this graph has state; pass state=session.new_state()"
                + f", not {state!r:.60}" * (state is not None)
            )
        state._acquire()
        try:
            if state._graph is not self.graph:
                if state._digest() != self.graph.digest:
                    raise Error("the state belongs to another graph")
                state._graph = self.graph
            before = state._agreed_sizes()
            for name, size in input_sizes.items():
                if name in self._named and before.setdefault(name, size) != size:
                    raise Error(
                        f"the inputs make {name!r} {size}, but the state has {before[name]}"
                    )
            sizes = before | input_sizes
            after = before | self._sizes_after(sizes)
            resident = self._with_room(state, before, after)
            sizes |= {self._capacities[name]: size for name, size in resident.capacities.items()}
            yield Turn(resident, {name: sizes[name] for name in self._order}, after)
        finally:
            state._lock.release()

    def ports(self, turn: Turn, executable: Executable) -> tuple[list[Data], list[Any]]:
        """What follows the graph's own inputs, and its own outputs."""
        buffers, targets = turn.resident.buffers, turn.resident.targets
        shapes: Sequence[Any] = executable.output_shapes[len(self.graph.outputs) :]
        stale = [
            i for i in self._swapped if targets[i] is buffers[i] or targets[i].shape != shapes[i]
        ]
        if stale:
            fresh = self.backend.new_residents([(shapes[i], buffers[i].dtype) for i in stale])
            for i, target in zip(stale, fresh, strict=True):
                targets[i] = target
        if self._open:
            return buffers, [None if i in self._open else x for i, x in enumerate(targets)]
        return buffers, targets

    def run(
        self, state: State, turn: Turn, executable: Executable, ins: list[Data], outs: list[Data]
    ) -> list[Array] | None:
        """Returns the graph's own open outputs."""
        buffers, written = self.ports(turn, executable)
        state._is_spoiled = self._overwrites
        made = executable.run(ins + buffers, outs + written)
        updates = self._open_updates(turn, made) if made and self._open else {}
        self._finish(state, turn.resident, turn.sizes_after, updates)
        if self._is_steady:
            growth = {name: size - turn.sizes[name] for name, size in turn.sizes_after.items()}
            self._last = _LastRun(executable, [data.shape for data in ins], turn.sizes, growth)
        return made

    def run_again(
        self, state: object, inputs: list[Data], explain: Callable[[Error], None]
    ) -> list[Data] | None:
        """The outputs, if this run is like the last, as each step of a stream is. It skips what
        that one has checked. Otherwise it does nothing, and returns None.
        """
        last = self._last
        shapes = [data.shape for data in inputs]
        if not last or last.input_shapes != shapes or not isinstance(state, State):
            return None
        with state._held():
            resident, before = state._resident, state._sizes
            if resident is None or resident.layout is not self or state._pending:
                return None
            sizes, buffers, targets = last.sizes | before, resident.buffers, resident.targets
            after = {name: size + last.growth[name] for name, size in before.items()}
            for name, capacity in resident.capacities.items():
                if _must_grow(capacity, before[name], after[name]):
                    return None
                sizes[self._capacities[name]] = capacity
            if any(sizes[name] != last.sizes[name] for name in before.keys() - self._own) or any(
                targets[i] is buffers[i] for i in self._swapped
            ):
                return None
            outputs = self.backend.new_outputs(self.graph, last.executable, inputs)
            call = last.executable.resized(sizes, inputs + buffers, outputs + targets)
            if call is None:
                return None
            state._is_spoiled = self._overwrites
            try:
                call()
            except Error as error:
                explain(error)
                raise
            self._finish(state, resident, after, {})
        return outputs

    def forget(self) -> None:
        self._last = None

    def _finish(
        self, state: State, resident: Resident, sizes: dict[str, int], pending: dict[str, Array]
    ) -> None:
        buffers, targets = resident.buffers, resident.targets
        state._is_spoiled = True  # Ctrl-C may come at any line.
        for i in self._swapped:
            buffers[i], targets[i] = targets[i], buffers[i]
        state._pending, state._sizes, state._is_spoiled = pending, sizes, False

    def _open_updates(self, turn: Turn, made: list[Array]) -> dict[str, Array]:
        """Takes them off the end of `made`, and notes their sizes in the turn."""
        updates, after, planned = {}, dict[str, int](), {old for old, _ in self._changes}
        for state in (self.graph.states[i] for i in reversed(self._open)):
            update = updates[state.name] = made.pop()
            for old, size in zip(state.value.dims, update.shape, strict=True):
                if (own := dims.name_of(old)) in self._own and old not in planned:
                    turn.sizes_after[own] = after.setdefault(own, size)
                _check_update(state.name, old, size, dims.evaluate(old, turn.sizes_after))
        return updates

    def _sizes_after(self, sizes: Mapping[str, int]) -> dict[str, int]:
        size_of, after = dims.evaluator(sizes), dict[str, int]()
        for (old, new), name in self._changes.items():
            own = dims.name_of(old)
            expected = after.setdefault(own, size_of(new)) if own in self._own else size_of(old)
            _check_update(name, old, size_of(new), expected)
        return after

    def _with_room(self, state: State, before: dict[str, int], after: dict[str, int]) -> Resident:
        """Nothing that the state holds changes, even if this fails."""
        old = state._resident
        is_here = old is not None and old.layout is self
        capacities = dict(old.capacities) if old and is_here else dict.fromkeys(self._capacities, 0)
        for name, capacity in capacities.items():
            if _must_grow(capacity, before[name], after[name]):
                capacities[name] = max(2 * max(before[name], after[name]), _LEAST_CAPACITY)
        if old and is_here and not state._pending and capacities == old.capacities:
            return old
        buffers: list[Data] = []
        resizes: dict[int, Resize] = {}
        for i, (port, used) in enumerate(zip(self.graph.states, self.shapes(before), strict=True)):
            shape, axis = list(used), self.storages[i].axis
            if axis is not None:
                shape[axis] = capacities[str(port.value.dims[axis])]
            data: Data | None = state._pending.get(port.name)
            if data is None and old:
                data = old.buffers[i]
            if data is None:
                data = np.broadcast_to(np.zeros((), port.dtype), used)
            is_ready = old and is_here and data is old.buffers[i] and data.shape == tuple(shape)
            buffers.append(data)
            if not is_ready:
                resizes[i] = Resize(data, used, tuple(shape))
        for i, buffer in zip(resizes, self.backend.resized(list(resizes.values())), strict=True):
            buffers[i] = buffer
        resident = Resident(self, buffers, capacities)
        state._resident, state._pending, state._sizes = resident, {}, before
        return resident


def _must_grow(capacity: int, before: int, after: int) -> bool:
    return capacity <= max(before, after - 1)


def _check_update(name: str, dim: dims.Dim, size: int, expected: int) -> None:
    if size != expected:
        raise Error(
            f"the update of state {name!r} has {size} elements along {dim!r},"
            f" where {expected} are needed"
        )
