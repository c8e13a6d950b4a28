"""Imports run one way, in the order that docs/architecture.md gives."""

import ast
from pathlib import Path

import xgraph

LAYERS = """
    _cpu _vulkan errors ir ops value graph builder reference rewrite formats cache_file lower
    backend shadergen cpu vulkan reference_backend feeds session onnx tools quantization
    difference pytest_plugin cli __main__ __init__
""".split()  # noqa: SIM905


def _imported_parts(path):
    """What a module imports from the package as it loads."""
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.ImportFrom) and statement.module.split(".")[0] == "xgraph":
            yield from statement.module.split(".")[1:2] or [name.name for name in statement.names]


def test_no_module_imports_a_later_layer():
    package = Path(xgraph.__file__).parent
    backwards = [
        (str(path.relative_to(package)), part)
        for path in package.rglob("*.py")
        for part in _imported_parts(path)
        if LAYERS.index(part) > LAYERS.index(Path(path.relative_to(package).parts[0]).stem)
    ]
    assert backwards == []
