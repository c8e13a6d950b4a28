"""Names a test's golden files, and finds those that no test uses."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from xgraph.formats import WRITERS
from xgraph.tools.golden import graphs

PLAN_SUFFIX = ".plan"
_FOLDER = "golden"
_MAX_NAME_LENGTH = 100


def folder_of(module: Path) -> Path:
    return module.parent / _FOLDER / module.stem


def suffix_of(format: str) -> str:
    return graphs.SUFFIXES.get(format, f".{format}")


def file_name(test: str) -> str:
    """A name that is safe everywhere, and that no other test has even if case is ignored."""
    name = re.sub(r"^(\w+)\[(.*)\]$", r"\1-\2", test)
    safe = re.sub(r"[^a-z0-9_-]", "_", name.lower())[:_MAX_NAME_LENGTH]
    return name if safe == name else f"{safe}-{zlib.crc32(ascii(test).encode()):08x}"


def unused(
    modules: Collection[Path], used: Collection[Path], unfinished: Collection[tuple[Path, str]]
) -> Iterator[Path]:
    """The files of these modules, and of modules beside them that are gone, that no test used.

    A test that was skipped or failed may not have reached all of its files, so it keeps them.
    """
    folders = set(map(folder_of, modules))
    for parent in {module.parent for module in modules}:
        stored = (parent / _FOLDER).glob("*/")
        folders.update(x for x in stored if not (parent / f"{x.name}.py").exists())
    kept = {folder_of(module) / file_name(test) for module, test in unfinished}
    suffixes = {PLAN_SUFFIX, *map(suffix_of, WRITERS)}
    for path in sorted(path for folder in folders for path in folder.glob("*")):
        owner = path.parent / re.split(r"[+~.]", path.name)[0]
        if path.suffix in suffixes and path not in used and owner not in kept:
            yield path
