"""Imports run one way, in the order that docs/architecture.md gives."""

import ast
from pathlib import Path

import xgraph

LAYERS = """
    _cpu _vulkan errors ir ops value graph builder reference rewrite formats cache_file lower
    backend shadergen cpu vulkan reference_backend feeds session onnx tools quantization
    difference pytest_plugin cli __main__ __init__
""".split()  # noqa: SIM905

#: Their methods load formats and tools on first use.
FACADES = {"graph.py", "session.py"}


def _imported_parts(tree):
    """What a module imports from the package, in functions too, unless only for type checkers."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "xgraph":
            yield from node.module.split(".")[1:2] or [name.name for name in node.names]
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from _imported_parts(node)


def test_no_module_imports_a_later_layer():
    package, backwards = Path(xgraph.__file__).parent, []
    for path in package.rglob("*.py"):
        tree, place = ast.parse(path.read_text()), path.relative_to(package)
        if str(place) in FACADES:
            tree.body = [node for node in tree.body if not isinstance(node, ast.ClassDef)]
        layer = LAYERS.index(Path(place.parts[0]).stem)
        backwards += [(place, part) for part in _imported_parts(tree) if LAYERS.index(part) > layer]
    assert backwards == []
