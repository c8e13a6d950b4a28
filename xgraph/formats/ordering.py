"""Orders the operators of a model that lists some before those that they depend on."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence


def dependency_order(
    reads: Sequence[Iterable[Hashable]], writes: Sequence[Iterable[Hashable]]
) -> Iterator[int]:
    """The position of each operator, after the first writer of each tensor that it reads.

    Operators that are in order stay so. A cycle is cut, which leaves a read of nothing to refuse.
    """
    positions = range(len(reads))[::-1]
    writers = {tensor: position for position in positions for tensor in writes[position]}
    seen = set()
    stack = [(position, False) for position in positions]
    while stack:
        position, ready = stack.pop()
        if ready:
            yield position
        elif position not in seen:
            seen.add(position)
            stack.append((position, True))
            stack += [(writers[tensor], False) for tensor in reads[position] if tensor in writers]
