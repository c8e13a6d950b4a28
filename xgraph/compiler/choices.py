"""Lists the other ways in which a step could run, and forces one.

Wherever a cost model picks among ways that are all right, it passes its pick through `choose`.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from xgraph.errors import Error
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.runtime.backend import Step

Way = TypeVar("Way")

#: In the order in which they are decided. An earlier one changes what a later one offers.
KINDS = "algorithm", "tile", "splits"


class Choice(NamedTuple):
    kind: str
    #: The nodes of the user's graph that it concerns.
    nodes: tuple[Value, ...]
    #: The names of the alternatives. The first is in use.
    names: tuple[str, ...]


class Forced(NamedTuple):
    """One entry of `Session(force=...)`."""

    key: str
    name: str
    kind: str
    #: None stands for every step that offers the alternative.
    node: Value | None

    def concerns(self, choice: Choice) -> bool:
        return self.kind == choice.kind and (self.node is None or self.node in set(choice.nodes))

    def offered(self, choices: Iterable[Choice]) -> list[str]:
        return list(dict.fromkeys(x for c in choices if self.concerns(c) for x in c.names))


def check_followed(forced: Iterable[Forced], choices: Sequence[Choice]) -> None:
    for entry in forced:
        if entry.name not in (offered := entry.offered(choices)):
            others = f"only {', '.join(offered)}" if offered else "nor any other; see its plan"
            raise Error(f"force: no step offers {entry.key}={entry.name!r:.40}, {others}")


class Chooser:
    """Serves one compilation. `origins` leads from its nodes to those of the user's graph."""

    def __init__(self, forced: Sequence[Forced], origins: Mapping[Value, Value]) -> None:
        self._forced, self._origins = forced, origins
        self.choices: list[Choice] = []

    @contextlib.contextmanager
    def choosing(self) -> Iterator[None]:
        token = _CHOOSER.set(self)
        try:
            yield
        finally:
            _CHOOSER.reset(token)

    def pick(self, kind: str, nodes: Sequence[Value], names: Sequence[str]) -> str:
        own = tuple(self._origins[node] for node in nodes if node in self._origins)
        choice = Choice(kind, own, ())
        wanted = (x.name for x in self._forced if x.concerns(choice) and x.name in names)
        name = next(wanted, names[0])
        self.choices.append(choice._replace(names=tuple(dict.fromkeys([name, *names]))))
        return name

    def attached(self, steps: Sequence[Step]) -> list[Step]:
        """Gives each choice to the last step with its first node. Earlier ones prepare operands."""
        last = {node: index for index, step in enumerate(steps) for node in step.nodes}
        steps = list(steps)
        for choice in self.choices:
            if choice.nodes and (index := last.get(choice.nodes[0])) is not None:
                steps[index] = steps[index]._replace(choices=(*steps[index].choices, choice))
        return steps


_CHOOSER = contextvars.ContextVar[Chooser | None]("chooser", default=None)


def choose(
    kind: str,
    nodes: Sequence[Value],
    usual: Way,
    alternatives: Callable[[], Iterable[Way]],
    name_of: Callable[[Way], str] = str,
) -> Way:
    """`usual`, unless an alternative is forced. Of several with one name, the first counts.

    Only a plan and a forced session ask for the alternatives, so those may be slow to list.
    """
    if (chooser := _CHOOSER.get()) is None:
        return usual
    ways: dict[str, Way] = {}
    for way in usual, *alternatives():
        ways.setdefault(name_of(way), way)
    return ways[chooser.pick(kind, nodes, list(ways))]
