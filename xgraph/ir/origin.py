"""Where a node came from: a line of the user's code, or a node of an imported model."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from types import CodeType
from typing import NamedTuple

import numpy as np

#: NumPy's operators pass calls on to a traced array.
_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (os.path.dirname(__file__), np.__file__))


class Origin(NamedTuple):
    #: The scopes that were open, joined by slashes.
    scope: str = ""
    #: The imported node's name and operator.
    node: str = ""
    operator: str = ""
    #: The user's instruction, which files leave out. Finding its line would slow building down.
    #: For a node of the text form, these are the file's name and the line.
    code: CodeType | str | None = None
    offset: int = 0

    @property
    def place(self) -> str:
        """The user's file and line, as in "/home/me/model.py:12"."""
        if self.code is None:
            return ""
        if isinstance(self.code, str):
            return f"{self.code}:{self.offset}"
        line = next(line for _, end, line in self.code.co_lines() if self.offset < end)
        return f"{self.code.co_filename}:{line}"

    @property
    def saved(self) -> dict[str, str]:
        """What files hold of it."""
        return {key: text for key, text in zip(self._fields, self[:3], strict=False) if text}

    @property
    def full_scope(self) -> str:
        """Exporters write a node's scope into its name. TFLite lists fused nodes after a ";"."""
        return joined(self.scope, self.node.partition(";")[0].rpartition("/")[0].strip("/"))


NOWHERE = Origin()

#: If set, the origin of every new node.
INHERITED: ContextVar[Origin | None] = ContextVar("inherited", default=None)
#: The open scope of each builder, by the `owner` of its values.
SCOPES: ContextVar[Mapping[object, str]] = ContextVar("scopes", default={})  # noqa: B039


def joined(scope: str, name: str) -> str:
    return f"{scope}/{name.removeprefix('/')}" if scope and name else scope or name


def scope_of(owner: object) -> str:
    return SCOPES.get().get(owner, "")


def current(owner: object) -> Origin:
    """The origin of a node that is being made."""
    if (origin := INHERITED.get()) is not None:
        return origin
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and (caller := frame.f_back):
        frame = caller
    scope = SCOPES.get().get(owner, "")
    return tuple.__new__(Origin, (scope, "", "", frame.f_code, frame.f_lasti))


class inheriting:
    """Gives an origin to the nodes that are made in a block. A generator would be slower."""

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = INHERITED.set(self._origin)

    def __exit__(self, *exception: object) -> None:
        INHERITED.reset(self._token)
