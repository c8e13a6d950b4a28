"""Tables, units and progress bars for people to read."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from xgraph.formats.text.labels import printable as printable

if TYPE_CHECKING:
    from rich.console import Console

Item = TypeVar("Item")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. One whose heading starts with ">" is set flush right."""
    cells = [[heading.removeprefix(">") for heading in header], *rows]
    lines = [[printable(str(cell)) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if heading.startswith(">") else cell.ljust(width)
            for cell, width, heading in zip(line, widths, header, strict=True)
        ).rstrip()
        for line in lines
    )


def listed(texts: Sequence[str], most: int, separator: str = " ") -> str:
    return separator.join(texts[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


def figure(number: float) -> str:
    """Three significant digits or more, without an exponent where that stays short."""
    if not 1e-3 <= abs(number) < 1e7:
        return f"{number:.3g}"
    return f"{number:.{max(2 - math.floor(math.log10(abs(number))), 0)}f}"


def _in_units(number: float, step: int, units: Sequence[str]) -> str:
    # What would round up to a whole step, as 999.7 us does, takes the next unit.
    power = sum(number >= (step - 0.5) * step ** (power - 1) for power in range(1, len(units)))
    scaled = figure(max(number / step**power, 1)) if power else f"{number:.0f}"
    return f"{scaled} {units[power]}"


def duration(seconds: float) -> str:
    return _in_units(seconds * 1e9, 1000, ("ns", "us", "ms", "s"))


def size(byte_count: int) -> str:
    return _in_units(byte_count, 1024, ("B", "KiB", "MiB", "GiB"))


def operations(count: int) -> str:
    return _in_units(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def tracked(
    items: Iterable[Item], description: str, shown: bool, *, thread: bool = True
) -> Iterator[Item]:
    """The items, under a progress bar. Call it in the `for` line, so that an error ends the bar.

    Without a `thread` to redraw it, which would disturb timings, it is redrawn after each item.
    """
    if not shown or (screen := _screen()) is None:
        yield from items
        return
    from rich.progress import Progress

    with Progress(
        console=screen, transient=True, auto_refresh=thread, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield from bar.track(items, description=description)


def waiting(description: str) -> contextlib.AbstractContextManager[object]:
    """A spinner, for work that has no parts to count."""
    return screen.status(description) if (screen := _screen()) else contextlib.nullcontext()


def _screen() -> Console | None:
    """Where progress shows: standard error if it is a terminal, or a notebook."""
    from rich.console import Console

    screen = Console(stderr=True)
    return screen if screen.is_terminal or screen.is_jupyter else None
