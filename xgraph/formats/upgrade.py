"""Gives a node from an older file the attributes that its op takes today, with the same meaning."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def upgraded_attributes(op: str, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Every node of a graph file or a text passes through here, before it is checked.

    An older form is told by its attributes' names and kinds, so a change of meaning must change
    one of those. No op has an older form.
    """
    return attributes
