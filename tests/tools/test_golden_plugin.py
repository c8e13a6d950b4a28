"""The xgraph_golden fixture, as a project that uses it sees it."""

import itertools
import sys

import pytest

import xgraph as xg

MODULE = """
import numpy as np
import pytest
import xgraph as xg

def graph(bias):
    b = xg.Builder()
    x = b.input("x", (2,)) + bias
    return b.output("y", x).output("narrow", x.astype("bfloat16")).output("sign", x > 0).build()

def ones(offset):
    return {"x": np.array([1 + offset, np.nan], np.float32)}
"""
_numbers = itertools.count()


class Project:
    def __init__(self, folder, capsys):
        self.file = folder / f"test_project{next(_numbers)}.py"
        self.goldens = folder / "golden" / self.file.stem
        self.capsys = capsys

    def run(self, source, *flags):
        """What pytest prints if the tests fail, or None."""
        if not source.startswith("@"):
            source = f"def test_net(xgraph_golden):\n    {source}"
        self.file.write_text(MODULE + source)
        sys.modules.pop(self.file.stem, None)
        options = ["-p", "xgraph.pytest_plugin", "--import-mode=importlib", "--capture=no"]
        status = pytest.main([str(self.file), f"--rootdir={self.file.parent}", *options, *flags])
        printed = self.printed = self.capsys.readouterr().out
        return printed if status else None

    def files(self):
        return sorted(path.name for path in self.goldens.glob("*"))


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    # A test module is edited faster than the timestamps of cached bytecode can tell.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Project(tmp_path, capsys)


def test_a_missing_file_fails_until_the_flag_writes_it(project):
    failure = project.run("xgraph_golden(graph(1))")
    assert "the file is missing" in failure and "--xgraph-update" in failure
    assert project.files() == []
    assert not project.run("xgraph_golden(graph(1))", "--xgraph-update")
    assert project.files() == ["test_net.xg"]
    assert not project.run("xgraph_golden(graph(1))")


def test_a_mismatch_prints_the_diff_and_keeps_the_file(project):
    project.run("xgraph_golden(graph(1))", "--xgraph-update")
    assert "add:4: operand 1, constant float32: 1.0 -> 3.0" in project.run(
        "xgraph_golden(graph(3))"
    )
    assert not project.run("xgraph_golden(graph(1))")
    assert not project.run("xgraph_golden(graph(3))", "--xgraph-update")
    assert project.run("xgraph_golden(graph(1))")


def test_outputs_are_compared_within_a_tolerance(project):
    project.run("xgraph_golden(graph(1), ones(0))", "--xgraph-update")
    recorded = (project.goldens / "test_net.outputs.xg").read_bytes()
    assert xg.load(recorded).outputs[0].value.data[0] == 2
    assert not project.run("xgraph_golden(graph(1), ones(1e-5))")
    assert not project.run("xgraph_golden(graph(1), ones(1e-5))", "--xgraph-update")
    assert (project.goldens / "test_net.outputs.xg").read_bytes() == recorded
    assert "output 'y'" in project.run("xgraph_golden(graph(1), ones(1e-5), rtol=0, atol=0)")
    failure = project.run("xgraph_golden(graph(1), ones(-3), atol=10)")
    assert "output 'sign'" in failure and "output 'y'" not in failure


def test_a_text_golden_may_be_edited_and_a_damaged_one_is_named(project):
    source = "xgraph_golden(graph(1), format='text')"
    project.run(source, "--xgraph-update")
    path = project.goldens / "test_net.xgt"
    path.write_bytes(b"# checked\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert not project.run(source)
    path.write_bytes(path.read_bytes() + b"<<<<<<< HEAD\n")
    last = len(path.read_bytes().splitlines())
    assert f"line {last}, column 1" in project.run(source)
    project.run(source, "--xgraph-update")
    assert not project.run(source)


def test_only_a_golden_that_could_hold_names_must_have_them(project):
    named = "xgraph_golden(graph(1).replace({'x': lambda x: x.copy().named('a')}), format='text')"
    project.run(named.replace(".named('a')", ""), "--xgraph-update")
    assert "no name -> name('a', x)" in project.run(named)
    path = project.goldens / "test_net.xgt"
    path.write_text(path.read_text().replace("xgraph 2", "xgraph 1").removesuffix("end\n"))
    assert not project.run(named)


def test_other_bytes_for_the_same_graph_fail(project):
    project.run("xgraph_golden(graph(1))", "--xgraph-update")
    xg.load(project.goldens / "test_net.xg").save(project.goldens / "test_net.xg", "text")
    assert "the bytes that encode them differ" in project.run("xgraph_golden(graph(1))")


def test_every_graph_has_a_file_of_its_own(project):
    source = """@pytest.mark.parametrize("label", ["a", "A", "a/b", "a_b", "../b", "z" * 300])
def test_net(xgraph_golden, label):
    for index, name in enumerate([None, None, "2", "outputs"]):
        xgraph_golden(graph(sum(label.encode()) + index / 4), ones(0), name=name)
"""
    assert not project.run(source, "--xgraph-update")
    assert len({name.lower() for name in project.files()}) == 6 * 4 * 2
    assert not project.run(source)


def test_a_digest_golden_is_small_and_sees_one_bit(project):
    source = """w = np.ones((256, 256), np.float32); w.view(np.int32)[3, 4] += {}
    b = xg.Builder(); b.output("y", b.input("x", (1, 256)).fully_connected(w))
    xgraph_golden(b.build(), format="digest")"""
    assert not project.run(source.format(0), "--xgraph-update")
    assert (project.goldens / "test_net.xgd").stat().st_size < 400
    assert not project.run(source.format(0))
    assert "constant float32[256, 256]: sha256" in project.run(source.format(1))


def test_mistakes_are_not_recorded(project):
    assert "did you mean 'format'" in project.run("xgraph_golden(graph(1), fromat='text')")
    source = "xgraph_golden(graph(np.nan), ones(0){})"
    assert "'y': 2 of 2 are NaN" in project.run(source.format(""), "--xgraph-update")
    assert "test_net.outputs.xg" not in project.files()
    assert not project.run(source.format(", allow_nan=True"), "--xgraph-update")
    assert not project.run(source.format("")) and "tests little" in project.printed


def test_the_summary_tells_what_changed_and_what_is_unused(project):
    project.run("xgraph_golden(graph(1)); xgraph_golden(graph(2), name='b')", "--xgraph-update")
    assert project.printed.count("created ") == 2 and "unused " not in project.printed
    project.run("xgraph_golden(graph(3))", "--xgraph-update")
    assert "updated " in project.printed and "1.0 -> 3.0" in project.printed
    assert f"unused {project.goldens / 'test_net+b.xg'}" in project.printed
    for arguments in ["pytest.skip()"], ["xgraph_golden(graph(3))", "-k", "net"]:
        assert not project.run(*arguments) and "unused " not in project.printed


def test_a_plan_catches_a_lost_fusion(project):
    source = "xgraph_golden.plan(graph(1), 'avx2', optimize={})"
    assert not project.run(source.format(True), "--xgraph-update")
    assert project.files() == ["test_net.avx2.plan"] and not project.run(source.format(True))
    assert "the plan had" in project.run(source.format(False))
