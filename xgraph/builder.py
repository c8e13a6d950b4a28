"""`Builder`: declares a graph's inputs, constants and outputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from xgraph.control_flow.trees import ControlFlow
from xgraph.errors import Error
from xgraph.graph import Graph, Port, StatePort
from xgraph.graph_checks import check_size_order, check_update
from xgraph.ir import dims, dtypes
from xgraph.ir.naming import checked_name, on_discard, options, unused
from xgraph.ir.node import ANY_BUILDER, op_error
from xgraph.ir.origin import SCOPES, joined, scope_of
from xgraph.ir.quant import Quant
from xgraph.names import collected
from xgraph.ops import Ops
from xgraph.ops.arrangement import diagonals
from xgraph.ops.control import computed_range, whole_number
from xgraph.ops.einsum import einsum
from xgraph.ops.method import DimLike, Operand, integer
from xgraph.ops.random import ENTROPY, seed_of_run
from xgraph.value import Value

if TYPE_CHECKING:
    import numpy.typing as npt

MAX_EXTERNAL_ID = (1 << 32) - 2

_Declared = dict[str, tuple[Value, int | None]]


class Builder(Ops, ControlFlow):
    """Builds a graph. Every op is a method here, and of the values that it returns."""

    def __init__(self) -> None:
        self._inputs: _Declared = {}
        self._outputs: _Declared = {}
        #: For each state's value: its name, and its update if it has one.
        self._states: dict[Value, tuple[str, Value | None]] = {}
        self._ids: set[int] = set()
        #: The names that came with called graphs, and what holds each.
        self._claims: dict[str, object] = {}
        #: The `size` nodes of a file that is being read.
        self._found: list[Value] = []
        #: Its values' `owner`. It is weak, or a graph would keep every value of its builder.
        self._token = weakref.ref(self)
        hash(self._token)  # It then stays hashable once the builder is gone.

    @staticmethod
    def of(*values: Value) -> Builder | None:
        """The builder whose inputs these values depend on."""
        owners = (value.owner() for value in values if isinstance(value.owner, weakref.ref))
        return next(owners, None)

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Inside the block, names and states get "name/" in front, and nodes are in that scope."""
        token = SCOPES.set({**SCOPES.get(), self._token: self.scoped(checked_name(name))})
        try:
            yield
        finally:
            SCOPES.reset(token)

    def scoped(self, name: str) -> str:
        return joined(scope_of(self._token), name)

    def claim(self, name: str, holder: object) -> str:
        """A called graph's name in the open scope, with a number if another holder has it."""
        texts = options(self.scoped(name))
        text = next(text for text in texts if self._claims.get(text, holder) is holder)
        if text not in self._claims:
            self._claims[text] = holder
            on_discard(lambda: self._claims.pop(text))
        return text

    def unused_size(self, name: str) -> dims.Symbolic:
        """A dynamic size that no input or state has yet: `name`, with a number if need be."""
        return dims.named(unused(name, self.dynamic_dims()))

    def dynamic_dims(self) -> set[str]:
        sources = *(value for value, _ in self._inputs.values()), *self._states
        return dims.names_in(*(dim for source in sources for dim in source.dims))

    def input(
        self,
        name: str,
        shape: Sequence[DimLike],
        dtype: npt.DTypeLike = np.float32,
        *,
        quant: Quant | None = None,
        external_id: int | None = None,
    ) -> Value:
        """Declares an input. A string in `shape` names a dimension that may change between runs."""
        try:
            value = Value.new_input(
                dims.as_shape(shape), dtypes.as_dtype(dtype), quant, self._token
            )
            self._declare(self._inputs, name, value, external_id)
        except Error as error:
            raise Error(f"input {name!r}: {error}") from None
        return value

    def state(
        self,
        name: str,
        shape: Sequence[DimLike],
        dtype: npt.DTypeLike = np.float32,
        *,
        quant: Quant | None = None,
    ) -> Value:
        """Declares a value that starts as zeros and lasts between runs; see `update`.

        A named size that no input has starts at 0, and an update may change it.
        """
        try:
            value = Value.new_input(
                dims.as_shape(shape), dtypes.as_dtype(dtype), quant, self._token
            )
            _check_name(name, ())
            name = self.scoped(name)
            _check_name(name, [*self._inputs, *(taken for taken, _ in self._states.values())])
        except Error as error:
            raise Error(f"state {name!r}: {error}") from None
        self._states[value] = name, None
        return value

    def update(self, state: Value, value: Operand) -> Self:
        """Gives a state its value for the next run, and returns the builder."""
        if not isinstance(state, Value) or state not in self._states:
            raise Error(f"update takes a value from this builder's state(), not {state!r:.60}")
        name, earlier = self._states[state]
        try:
            if earlier is not None:
                raise Error("it has an update already")
            result = self._own(state.operand(value))
            check_update(state, result, dims.names_in(*state.dims))
        except Error as error:
            raise Error(f"state {name!r}: {error}") from None
        self._states[state] = name, result
        return self

    def constant(self, array: npt.ArrayLike, *, quant: Quant | None = None) -> Value:
        """A snapshot of `array`. Python floats become float32, and Python integers int64."""
        try:
            return Value.lift(array, quant=quant)
        except Error as error:
            raise op_error("constant", error, (array,)) from None

    def arange(
        self, start: DimLike | Value, stop: DimLike | Value | None = None, step: int = 1
    ) -> Value:
        """int64 numbers as from Python's `range`. A bound may be a dynamic size or a value."""
        bounds = (0, start) if stop is None else (start, stop)
        if integer(step, "arange: step") == 0:
            raise Error("arange: step cannot be 0")
        if any(isinstance(bound, Value) for bound in bounds):
            return computed_range(*map(whole_number, map(Value.lift, (*bounds, step))))
        first, end = dims.as_shape(bounds)
        count = dims.ceil_divide(
            dims.maximum(end - first if step > 0 else first - end, 0), abs(step)
        )
        return Value.new_range(first, count, int(step))

    def full(
        self,
        shape: DimLike | Sequence[DimLike],
        fill_value: Operand,
        dtype: npt.DTypeLike | None = None,
    ) -> Value:
        """One number in every place. The shape may be dynamic, and the result takes no memory."""
        kind = None if dtype is None else dtypes.as_dtype(dtype)
        fill = Value.lift(fill_value, kind)
        return (fill if kind is None else fill.astype(kind)).broadcast_to(dims.as_shape(shape))

    def zeros(self, shape: DimLike | Sequence[DimLike], dtype: npt.DTypeLike = np.float32) -> Value:
        """Zeros in a shape that may be dynamic."""
        return self.full(shape, 0, dtype)

    def ones(self, shape: DimLike | Sequence[DimLike], dtype: npt.DTypeLike = np.float32) -> Value:
        """Ones in a shape that may be dynamic."""
        return self.full(shape, 1, dtype)

    def eye(
        self,
        rows: DimLike,
        columns: DimLike | None = None,
        k: int = 0,
        dtype: npt.DTypeLike = np.float32,
    ) -> Value:
        """A matrix with ones on diagonal k, and zeros elsewhere."""
        shape = dims.as_shape((rows, rows if columns is None else columns))
        return (diagonals(Value.lift(0), *shape) == k).astype(dtype)

    def einsum(self, equation: str, *operands: Operand) -> Value:
        """As NumPy's. It becomes matrix products, in an order that keeps their results small."""
        try:
            if not isinstance(equation, str) or not operands:
                raise Error("give the equation, and then the operands")
            return einsum(equation, Value.lift_together(*operands))
        except Error as error:
            raise op_error("einsum", error, operands) from None

    def fresh_seed(self, sequence: int | None = None) -> Value:
        """A seed for `random_uniform` or `random_normal` that is new on each run.

        With a number as `sequence`, every new session goes through the same seeds.
        """
        if sequence is None:
            return Value.apply(ENTROPY)
        return seed_of_run(Value.lift(integer(sequence, "fresh_seed: sequence")))

    def output(self, name: str, value: Operand, *, external_id: int | None = None) -> Self:
        """Marks a value as an output, and returns the builder."""
        try:
            self._declare(self._outputs, name, self._own(Value.lift(value)), external_id)
        except Error as error:
            raise Error(f"output {name!r}: {error}") from None
        return self

    def build(self) -> Graph:
        """The graph so far, without the nodes that no output needs. The builder stays usable."""
        free = (number for number in itertools.count() if number not in self._ids)
        inputs, outputs = (
            [
                Port(name, value, next(free) if id is None else id)
                for name, (value, id) in ports.items()
            ]
            for ports in (self._inputs, self._outputs)
        )
        states = [
            StatePort(name, value, value if update is None else update)
            for value, (name, update) in self._states.items()
        ]
        check_size_order(self._found)
        return Graph.of(
            inputs, outputs, states, self._found, functools.partial(collected, owner=self._token)
        )

    def _own(self, value: Value) -> Value:
        if value.owner not in (None, ANY_BUILDER, self._token):
            raise Error("the value comes from another builder")
        return value

    def _declare(self, ports: _Declared, name: str, value: Value, external_id: int | None) -> None:
        _check_name(name, ports)
        if external_id is not None:
            external_id = integer(external_id, "external_id")
            if external_id in self._ids or not 0 <= external_id <= MAX_EXTERNAL_ID:
                raise Error(f"external id {external_id} is taken or outside 0..{MAX_EXTERNAL_ID}")
            self._ids.add(external_id)
        ports[name] = value, external_id

    def _bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """An op as a builder method, whose first operand need not be a value yet."""

        def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(first) is not Value:
                try:
                    first = _first_operand(function.__name__, first, [*args, *kwargs.values()])
                except Error as error:
                    raise op_error(function.__name__, error, (first, *args)) from None
            return function(first, *args, **kwargs)

        call.__wrapped__, call.__doc__ = function, function.__doc__  # type: ignore[attr-defined]
        return call


def _check_name(name: str, taken: Container[str]) -> None:
    if not isinstance(name, str) or not name:
        raise Error("the name must be a string that is not empty, and comes first")
    if name in taken:
        raise Error("the name is taken; choose another")


def _first_operand(op: str, first: Any, others: list[Any]) -> Value | list[Value]:
    if op in ("concatenate", "stack") and isinstance(first, list | tuple):
        if not first:
            raise Error("there is nothing to join")
        return Value.lift_together(*first)
    like = next((other for other in others if isinstance(other, Value)), None)
    takes_other_dtype = op in ("where", "take", "gather", "take_along_axis", "unpool2d")
    return Value.lift(first) if like is None or takes_other_dtype else like.operand(first)
