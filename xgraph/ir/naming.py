"""The names that nodes carry until a graph collects them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from xgraph.errors import Error
from xgraph.ir.dims import Shape

#: Steps that rearrange a value: "transpose" with its axes, or "reshape" with its shape.
View: TypeAlias = tuple[tuple[str, Shape], ...]
#: For each name that was given in an open draft, what takes it back.
_retractions: ContextVar[list[Callable[[], object]] | None] = ContextVar("names", default=None)


class Tag(NamedTuple):
    """The first three fields are those of `xgraph.names.Name`."""

    text: str
    view: View = ()
    is_replaceable: bool = True
    #: For a name from `Value.named`: the scopes that were open.
    scopes: Mapping[object, str] | None = None


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise Error(f"a name must be a string that is not empty, not {name!r:.60}")
    return str(name)


def options(name: str) -> itertools.chain[str]:
    """The name, and then the name with each number after it."""
    return itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))


def unused(name: str, taken: Container[str]) -> str:
    return next(option for option in options(name) if option not in taken)


@contextlib.contextmanager
def draft() -> Iterator[Callable[[], None]]:
    """Gives a function that takes back the block's names, so that its code can run again."""
    outer = _retractions.get()
    retractions = [] if outer is None else outer
    first, token = len(retractions), _retractions.set(retractions)

    def discard() -> None:
        while len(retractions) > first:
            retractions.pop()()

    try:
        yield discard
    finally:
        _retractions.reset(token)


def on_discard(retract: Callable[[], object]) -> None:
    if (retractions := _retractions.get()) is not None:
        retractions.append(retract)
