"""Writes reports to files."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TypeAlias

from xgraph.formats.storage import write_file

PathLike: TypeAlias = str | os.PathLike[str]


def to_json(document: object) -> str:
    """JSON has no NaN or infinity, so those are the strings "NaN", "Infinity" and "-Infinity"."""
    lax = json.dumps(document, default=lambda array: array.tolist())
    return json.dumps(json.loads(lax, parse_constant=str), indent=1) + "\n"


def save_text(path: PathLike, text: str) -> None:
    write_file(Path(path), [text.encode(errors="backslashreplace")])
