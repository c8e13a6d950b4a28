"""Programs for the C library, which runs them without Python. See docs/c-library.md."""

from pathlib import Path

from xgraph import _native


def get_include() -> str:
    """The folder that holds xgraph.h."""
    return str(Path(get_library_dir()) / "include")


def get_library_dir() -> str:
    """The folder that holds libxgraph."""
    return str(Path(_native.__file__).parent)
