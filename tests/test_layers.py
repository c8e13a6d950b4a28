"""Imports run one way, in the order that docs/architecture.md gives."""

import ast
from pathlib import Path

import xgraph

LAYERS = """
    _native _vulkan errors system forking parallel ir ops value names graph_checks graph
    control_flow builder reference numpy_api custom compiler formats runtime shadergen cpu vulkan
    runtime.reference_backend runtime.session deploy onnx torch_backend tools pytest_plugin
    cli __main__ __init__
""".split()  # noqa: SIM905

#: Their methods load formats and tools on first use.
FACADES = {"value.py", "graph.py", "runtime/session.py"}


def _layer(parts):
    names = [name for name in (".".join(parts[:2]), parts[0]) if name in LAYERS]
    return LAYERS.index(names[0])


def _imported_modules(tree):
    """What a module imports from the package, in functions too, unless only for type checkers."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "xgraph":
            yield from ([*node.module.split(".")[1:], name.name] for name in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from _imported_modules(node)


def test_no_module_imports_a_later_layer():
    package, backwards = Path(xgraph.__file__).parent, []
    for path in package.rglob("*.py"):
        tree, place = ast.parse(path.read_text()), path.relative_to(package)
        if str(place) in FACADES:
            tree.body = [node for node in tree.body if not isinstance(node, ast.ClassDef)]
        layer = _layer(place.with_suffix("").parts)
        backwards += [(place, parts) for parts in _imported_modules(tree) if _layer(parts) > layer]
    assert backwards == []
