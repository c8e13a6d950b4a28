"""`Dataflow`: which primitives read and write each buffer, for passes that merge primitives."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from xgraph.compiler.lower.primitives import Primitive
from xgraph.compiler.lower.view import Buffer, View


class Dataflow:
    def __init__(self, steps: Sequence[Primitive]) -> None:
        self.readers: dict[Buffer, list[Primitive]] = collections.defaultdict(list)
        self.writers: dict[Buffer, list[Primitive]] = collections.defaultdict(list)
        self._positions: dict[Primitive, int] = {}
        for position, step in enumerate(steps):
            self._add(step, position)

    def steps(self) -> list[Primitive]:
        return self.in_order(self._positions)

    def in_order(self, steps: Iterable[Primitive]) -> list[Primitive]:
        return sorted(steps, key=self._positions.__getitem__)

    def users(self, buffer: Buffer) -> list[Primitive]:
        return self.readers[buffer] + self.writers[buffer]

    def maker(self, view: View) -> Primitive | None:
        """The only writer of a temporary, if both it and the view take all of that in order."""
        writers = self.writers[view.buffer]
        if len(writers) == 1 and is_whole_temporary(view) and is_whole_temporary(writers[0].output):
            return writers[0] if writers[0].output.buffer is view.buffer else None
        return None

    def can_merge(self, members: Sequence[Primitive], repeated: Sequence[Primitive] = ()) -> bool:
        """Whether the members can all wait for the last, and `repeated` can run again there."""
        end = max(map(self._positions.__getitem__, members))

        def overtake(others: Iterable[Primitive], step: Primitive) -> bool:
            start = self._positions[step]
            return any(start < self._positions[x] <= end and x not in members for x in others)

        return not any(
            overtake(self.writers[view.buffer], step)
            for step in (*members, *repeated)
            for view in step.reads()
        ) and not any(
            overtake(self.readers[view.buffer], step) for step in members for view in step.writes()
        )

    def merge(self, members: Sequence[Primitive], merged: Primitive) -> None:
        """It takes the place of the last member."""
        self._add(merged, max(map(self.drop, members)))

    def drop_if_unread(self, step: Primitive) -> None:
        if not self.readers[step.output.buffer]:
            self.drop(step)

    def drop(self, step: Primitive) -> int:
        """Returns the position that it had."""
        for users, views in (self.readers, step.reads()), (self.writers, step.writes()):
            for buffer in {view.buffer for view in views}:
                users[buffer].remove(step)
        return self._positions.pop(step)

    def _add(self, step: Primitive, position: int) -> None:
        self._positions[step] = position
        for users, views in (self.readers, step.reads()), (self.writers, step.writes()):
            for buffer in {view.buffer for view in views}:
                users[buffer].append(step)


def is_whole_temporary(view: View) -> bool:
    whole = view.size * view.dtype.itemsize == view.buffer.size
    return view.buffer.kind == "temporary" and whole and view.is_dense
