"""What tends to break on other systems. CI runs this on Windows, and without Linux's calls."""

import ast
import importlib
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import xgraph as xg
from xgraph import system
from xgraph.cpu import default_threads

NAME = "\N{GREEK SMALL LETTER ALPHA}\N{CJK UNIFIED IDEOGRAPH-5165}"


def scaling(factor, name="x"):
    b = xg.Builder()
    return b.output("y", b.input(name, (4,)) * np.float32(factor)).build()


def test_only_one_module_uses_what_a_system_may_lack():
    modules = {name: importlib.import_module(name) for name in ("os", "mmap", "time")}
    package, missing = Path(xg.__file__).parent, []
    for path in set(package.rglob("*.py")) - {package / "system.py"}:
        text = path.read_text("utf-8")
        if any(f"import {name}\n" in text for name in modules):
            missing += [
                f"{path.name}: {ast.unparse(node)}"
                for node in ast.walk(ast.parse(text))
                if isinstance(node, ast.Attribute)
                and (module := modules.get(getattr(node.value, "id", None)))
                and not hasattr(module, node.attr)
            ]
    assert missing == []


def test_the_processor_is_described():
    assert system.architecture() in ("x86_64", "aarch64")
    assert system.processor_name().strip().isprintable() and system.processor_name()
    assert default_threads() >= 1
    clusters = system.clusters()
    assert system.allowed(frozenset().union(*(cluster.processors for cluster in clusters)))
    # Linux does not know the caches of some virtual machines.
    assert system.sys.platform == "linux" or all(x.l2_size >= 128 << 10 for x in clusters)


def test_a_save_waits_for_a_reader_to_close_the_file(tmp_path):
    scaling(2).save(path := tmp_path / "net.xg")
    with open(path, "rb") as reader:
        (saver := threading.Thread(target=scaling(3).save, args=[path])).start()
        saver.join(0.2)
        assert reader.read() == scaling(2).to_bytes()
    saver.join()
    assert xg.load(path) == scaling(3)
    assert list(tmp_path.iterdir()) == [path]


def test_a_large_file_is_read_by_several_threads(tmp_path):
    weights = np.arange(5 << 20, dtype=np.int32)
    xg.Builder().output("y", xg.Value.new_constant(weights)).build().save(tmp_path / "net.xg")
    assert np.array_equal(xg.load(tmp_path / "net.xg").values[0].data, weights)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_the_text_form_is_utf8_whatever_the_locale(tmp_path, line_end):
    graph, path = scaling(2, NAME), tmp_path / f"{NAME}.xgt"
    graph.save(path)
    assert path.read_bytes() == graph.to_text().encode()
    path.write_bytes(path.read_bytes().replace(b"\n", line_end))
    assert xg.load(path) == graph


def test_the_command_writes_any_name_to_a_pipe(tmp_path):
    scaling(2, NAME).save(tmp_path / "net.xg")
    command = [sys.executable, "-m", "xgraph", "inspect", tmp_path / "net.xg"]
    assert NAME.encode() in subprocess.run(command, capture_output=True, check=True).stdout
