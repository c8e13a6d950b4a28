"""Lists the other ways in which a step could run, and takes one that is forced or has won a timing.

Wherever a cost model picks among ways that are all right, it passes its pick through `choose`.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from xgraph.compiler.guards import typical
from xgraph.errors import Error
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.runtime.backend import Step

Way = TypeVar("Way")
#: The name of an alternative for some kinds of choice. The others are left to the cost model.
Picks: TypeAlias = dict[str, str]

#: In the order in which they are decided. An earlier one changes what a later one offers.
KINDS = "algorithm", "dot", "padding", "filters", "tile", "splits", "chain"


class Choice(NamedTuple):
    kind: str
    #: The nodes of the user's graph that it concerns.
    nodes: tuple[Value, ...]
    #: The names of the alternatives. The first is in use.
    names: tuple[str, ...]
    #: For the tuner: what steps that do the same work share, and the other names to time.
    problem: str = ""
    rivals: tuple[str, ...] = ()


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
    """Serves one compilation. `origins` leads from its nodes to those of the user's graph.

    A tuned session has `winners`, by `Choice.problem`. What is forced goes before them.
    """

    def __init__(
        self,
        forced: Sequence[Forced],
        origins: Mapping[Value, Value],
        winners: Mapping[str, Picks] | None = None,
    ) -> None:
        self._forced, self._origins, self._winners = forced, origins, winners or {}
        self.tunes = winners is not None
        self.choices: list[Choice] = []

    @contextlib.contextmanager
    def choosing(self) -> Iterator[None]:
        token = _CHOOSER.set(self)
        try:
            yield
        finally:
            _CHOOSER.reset(token)

    def pick(
        self, kind: str, nodes: Sequence[Value], names: Sequence[str], rivals: list[str]
    ) -> str:
        own = tuple(self._origins[node] for node in nodes if node in self._origins)
        choice = Choice(kind, own, ())
        wanted = (x.name for x in self._forced if x.concerns(choice) and x.name in names)
        name = next(wanted, None)
        if name is None and rivals:
            choice = choice._replace(problem=_problem(nodes), rivals=tuple(rivals))
            winner = self._winners.get(choice.problem, {}).get(kind)
            name = winner if winner in rivals else None
        name = name or names[0]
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


def _problem(nodes: Sequence[Value]) -> str:
    """Equal in every process for the same ops on the same classes of sizes."""
    spelled: list[object] = []
    for node in nodes:
        numbers = (x for x in node.attrs.values() if isinstance(x, int | tuple))
        spelled.append((node.op.name, *map(str, numbers)))
        spelled += [
            (x.dtype.name, x.data is None, *map(typical, x.dims)) for x in (node, *node.inputs)
        ]
    return hashlib.sha256(repr(spelled).encode()).hexdigest()[:16]


_CHOOSER = contextvars.ContextVar[Chooser | None]("chooser", default=None)


def choose(
    kind: str,
    nodes: Sequence[Value],
    usual: Way,
    alternatives: Callable[[], Iterable[Way]],
    name_of: Callable[[Way], str] = str,
    worth_timing: Callable[[Way], bool] = lambda way: True,
) -> Way:
    """`usual`, unless an alternative is forced or won. Of those with one name, the first counts.

    Only plans and forced or tuned sessions ask for the alternatives, so those may be slow to list.
    The tuner tries them in order. `worth_timing` rules out those that are far too slow or large.
    """
    if (chooser := _CHOOSER.get()) is None:
        return usual
    ways: dict[str, Way] = {}
    for way in usual, *alternatives():
        ways.setdefault(name_of(way), way)
    rivals = [name for name, way in list(ways.items())[1:] if chooser.tunes and worth_timing(way)]
    return ways[chooser.pick(kind, nodes, list(ways), rivals)]
