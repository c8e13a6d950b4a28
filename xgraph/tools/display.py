"""Tables, units and progress bars for people to read."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from xgraph.formats.text.labels import printable as printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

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
    with _bar(screen, thread) as bar:
        yield from bar.track(items, description=description)


@contextlib.contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """A bar, and a function that sets how much is done. Only that function redraws it."""
    if (screen := _screen()) is None:
        yield lambda done: None
        return
    with _bar(screen, thread=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)


def _bar(screen: Console, thread: bool) -> Progress:
    from rich.progress import Progress

    return Progress(
        console=screen, transient=True, auto_refresh=thread, redirect_stdout=sys.stdout.isatty()
    )


def waiting(description: str) -> contextlib.AbstractContextManager[object]:
    """A spinner, for work that has no parts to count."""
    return screen.status(description) if (screen := _screen()) else contextlib.nullcontext()


def _screen() -> Console | None:
    """Where progress shows: standard error if it is a terminal, or a notebook."""
    from rich.console import Console

    screen = Console(stderr=True)
    return screen if screen.is_terminal or screen.is_jupyter else None
