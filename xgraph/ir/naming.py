"""Names of values, and where each node came from."""

from __future__ import annotations

import itertools
from collections.abc import Container


def unused(name: str, taken: Container[str]) -> str:
    """The name, with a number after it if it is taken."""
    options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    return next(option for option in options if option not in taken)
