"""`cond`, `while_loop` and `scan` as users call them: on nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xgraph import control_flow
from xgraph.control_flow import Step
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.naming import draft
from xgraph.ops.method import DimLike, Operand
from xgraph.value import Value


class ControlFlow:
    """The functions that these take may use values from outside. Each is called while the graph is
    built, perhaps more than once, and never during a run.
    """

    def cond(
        self, predicate: Operand, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        """What `if_true()` or `if_false()` gives. Only the branch that is chosen runs."""
        _check_functions("cond", if_true, if_false)
        trees: list[Any] = []

        def branch(function: Callable[[], Any]) -> list[Operand]:
            trees.append(function())
            _check_structure("cond: the branches give {} and {}", trees[0], trees[-1])
            return _leaves(trees[-1])

        chosen = Value.lift(predicate)
        results = control_flow.cond(chosen, lambda: branch(if_true), lambda: branch(if_false))
        return _rebuilt(trees[0], iter(results))

    def while_loop(
        self, keep_going: Callable[[Any], Operand], body: Callable[[Any], Any], initial: Any
    ) -> Any:
        """From `carry = initial`, repeats `carry = body(carry)` while `keep_going(carry)`."""
        _check_functions("while_loop", keep_going, body)
        first = _values(initial)

        def goes_on(carried: Sequence[Value]) -> Value:
            return Value.lift(keep_going(_rebuilt(initial, iter(carried))))

        def step(number: Value, carried: list[Value]) -> Step:
            carry = _rebuilt(initial, iter(carried))
            updates = _updates("while_loop", carry, body(carry))
            return Step(updates, repeats=goes_on(updates))

        with draft() as discard:
            enters = goes_on(first)
            discard()  # The test after each step gets the names.
        return _rebuilt(initial, iter(control_flow.loop(step, first, enters=enters)[0]))

    def scan(
        self,
        body: Callable[[Any, Any], tuple[Any, Any]],
        initial: Any,
        xs: Any = None,
        length: DimLike | Value | None = None,
        reverse: bool = False,
    ) -> tuple[Any, Any]:
        """Repeats `carry, y = body(carry, x)` for each x along the first axis of `xs`.

        It gives the last carry, and the stacked ys. Without `xs`, it takes `length` steps.
        """
        _check_functions("scan", body)
        trees: list[Any] = []

        def step(carried: list[Value], rows: list[Value]) -> Step:
            carry = _rebuilt(initial, iter(carried))
            given = body(carry, _rebuilt(xs, iter(rows)))
            if not isinstance(given, tuple | list) or len(given) != 2:
                raise Error(f"scan: the body must give a pair (carry, y), not {_outline(given)}")
            trees.append(given[1])
            return Step(_updates("scan", carry, given[0]), _values(given[1]))

        count = None if length is None else dims.as_dim(length)
        last, ys = control_flow.scan(step, _values(initial), _values(xs), count, reverse)
        return _rebuilt(initial, iter(last)), _rebuilt(trees[-1], iter(ys))


def _check_functions(name: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise Error(f"{name} takes functions, such as lambda: x, not {function!r:.60}")


def _updates(name: str, carry: Any, given: Any) -> list[Value]:
    _check_structure(f"{name}: the loop carries {{}}, but its body gives {{}}", carry, given)
    return _values(given, carry)


def _check_structure(message: str, first: Any, second: Any) -> None:
    if _outline(first) != _outline(second):
        raise Error(message.format(_outline(first), _outline(second)))


def _outline(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"{{{', '.join(f'{key!r}: {_outline(tree[key])}' for key in sorted(tree))}}}"
    if isinstance(tree, tuple | list):
        return f"({', '.join(map(_outline, tree))})"
    return "None" if tree is None else "value"


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list):
        return [leaf for part in tree for leaf in _leaves(part)]
    return [] if tree is None else [tree]


def _values(tree: Any, like: Any = None) -> list[Value]:
    """A number takes the dtype of the value in its place in `like`."""
    pairs = zip(_leaves(tree), _leaves(tree if like is None else like), strict=True)
    return [model.operand(x) if isinstance(model, Value) else Value.lift(x) for x, model in pairs]


def _rebuilt(tree: Any, values: Iterator[Value]) -> Any:
    if isinstance(tree, dict):
        parts = {key: _rebuilt(tree[key], values) for key in sorted(tree)}
        return {key: parts[key] for key in tree}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([_rebuilt(part, values) for part in tree])
    return None if tree is None else next(values)
