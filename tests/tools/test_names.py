"""Names, scopes and source lines, in files, tools and errors."""

import inspect
import json
import pickle

import numpy as np
import pytest
from click.testing import CliRunner
from small_models import normal

import xgraph as xg
from xgraph.cli import main

ODD = 'a"b\\<c>&\x1b[2J\n'


def _line():
    return f"test_names.py:{inspect.currentframe().f_back.f_lineno}"


def _network(name="hidden"):
    b = xg.Builder()
    x = b.input("x", ("n", 64))
    with b.scope("encoder"):
        with b.scope("first"):
            weights = b.constant(normal(64, 64)).named("weights")
            x, line = x.fully_connected(weights).named(name), _line()
        x = x.softmax()
    with b.scope("head"):
        x = x.fully_connected(normal(8, 64))
    return b.output("y", x).build(), line


@pytest.mark.parametrize("format", ["xgraph", "text"])
def test_files_keep_names_and_scopes_but_not_lines(format):
    graph, _ = _network(ODD)
    loaded = xg.load(graph.to_bytes(format))
    assert loaded == graph != _network()[0]
    assert loaded.names == ("x", "y", f"encoder/first/{ODD}", "encoder/first/weights")
    assert [node.origin.scope for node in loaded.nodes] == ["encoder/first", "encoder", "head"]
    np.testing.assert_array_equal(loaded["encoder/first/weights"].data, normal(64, 64))
    assert b"test_names" not in graph.to_bytes(format)


def test_a_name_belongs_to_one_value_and_to_graphs_built_later():
    b = xg.Builder()
    hidden = b.input("x", (2,)).exp()
    before = b.output("y", (hidden + 1).named("y")).build()
    assert hidden.named("hidden") is hidden and b.build()["hidden"] is hidden
    assert before.names == ("x", "y")
    with pytest.raises(xg.Error, match=r"no value named 'hiden'.*\['hidden'\]"):
        b.build()["hiden"]
    with pytest.raises(xg.Error, match="'hidden' is used twice"):
        b.output("z", (-hidden).named("hidden")).build()
    for name in "", 3:
        with pytest.raises(xg.Error, match="a name must be a string"):
            hidden.named(name)


@pytest.mark.parametrize("grows", [False, True])
def test_a_loops_functions_give_each_name_once(grows):
    b = xg.Builder()
    total = b.output("y", b.input("x", ("n",)).abs().named("sizes").sum()).build()

    def keep_going(carry):
        return (total(carry) < b.constant(np.float32(9)).named("limit")).named("goes_on")

    def body(carry):
        return (np.concatenate([carry, carry]) if grows else carry * 2).named("next")

    b = xg.Builder()
    graph = b.output("y", b.while_loop(keep_going, body, b.input("x", ("n",))).sum()).build()
    assert graph.names == ("x", "y", "goes_on", "limit", "next", "sizes")
    assert xg.Session(graph)(np.ones(1, np.float32)) == 16
    assert xg.Session(graph.replace({"limit": np.float32(20)}))(np.ones(1, np.float32)) == 32


def test_a_scope_is_its_builders_alone():
    with xg.Builder().scope("other"):
        assert _network()[0].to_text() == pickle.loads(pickle.dumps(_network()[0])).to_text()
        assert "other" not in _network()[0].to_text()


@pytest.mark.parametrize("text", ["name('a', x.transpose([0, 0]))", "name('a', x.reshape([5]))"])
def test_a_name_in_a_file_must_fit_its_value(text):
    with pytest.raises(xg.Error, match="the name 'a'"):
        xg.load(f"xgraph 2\nx: float32[2, 3] = input('x'); {text}\noutput('y', x)\nend\n")


def test_tools_show_the_name_and_the_line():
    graph, line = _network(ODD)
    inputs, session = {"x": normal(4, 64)}, xg.Session(graph)
    broken = graph.replace({"encoder/first/weights": np.full((64, 64), 3e38, np.float32)})
    reports = (
        session.plan(inputs),
        session.profile(inputs),
        xg.diff(graph, broken),
        xg.compare(broken, inputs, device="reference"),
        xg.sensitivity(graph, "int8", [inputs], progress=False),
        graph.to_dot(),
    )
    for text in map(str, reports):
        assert "encoder/first/a" in text and line in text and "\x1b" not in text
    assert 'a\\"b\\\\<c>&amp;' in graph.to_dot()


def test_diff_reports_a_new_name():
    (change,) = xg.diff(_network()[0], _network("other")[0])
    assert (change.kind, change.where) == ("value name", "fully_connected:4")


def test_quantize_excludes_by_name_and_keeps_names():
    graph, _ = _network()
    quantized = xg.quantize(graph, "dynamic-int8", exclude=["encoder/first/hidden"], progress=False)
    assert quantized["encoder/first/weights"].quant is None
    assert sum(x.dtype == np.int8 for x in quantized.values if x.data is not None) == 1
    assert quantized.extract(["encoder/first/hidden"]).inputs[0].shape == ("n", 64)


def test_a_profile_sums_by_scope(device, tmp_path):
    profile = device(_network()[0]).profile({"x": normal(4, 64)})
    assert profile.by_scope().keys() == {"encoder/first", "encoder", "head"}
    assert profile.by_scope(1).keys() == {"encoder", "head"}
    assert sum(profile.by_scope(1).values()) == pytest.approx(profile.total.seconds)


def test_the_command_sums_by_scope(tmp_path):
    _network()[0].save(path := tmp_path / "net.xg")
    result = CliRunner().invoke(main, ["profile", str(path), "--depth", "1", "--json"])
    assert json.loads(result.stdout).keys() == {"encoder", "head"}
    assert "encoder/first" in CliRunner().invoke(main, ["profile", str(path), "--by-scope"]).stdout


def test_a_bad_index_is_blamed_on_its_node(device):
    b = xg.Builder()
    table, good, bad = normal(7, 4), *(b.input(name, ("n",), np.int64) for name in "ij")
    rows = b.gather(table, good).named("first")
    rows, line = rows + b.gather(table * 2, bad + 1).named("second"), _line()
    session = device(b.output("y", rows).build())
    inputs = {"i": np.array([0, 6]), "j": np.array([0, 2**40])}
    message = rf"'second'.*index {2**40 + 1} .* size 7.*{line}"
    bound = session.bind(inputs, {"y": normal(2, 4)})
    for run in bound, lambda: session.run(inputs), lambda: session(*map(list, inputs.values())):
        with pytest.raises(xg.Error, match=message):
            run()


def test_a_bad_index_is_found_in_a_state_and_in_a_loop(device):
    b = xg.Builder()
    x, rows, count = b.input("x", (3,)), b.state("rows", (2, 3)), b.state("count", (), np.int64)
    b.update(rows, rows.at[count].set(x).named("write")).update(count, count + 1)
    session = device(b.output("y", x + 1).build())
    state = session.new_state()
    with pytest.raises(xg.Error, match=r"'write'.*index 2 .* size 2"):
        for _ in range(3):
            session(normal(3), state=state)

    b = xg.Builder()
    x = b.input("x", (3,))
    _, total = b.while_loop(
        lambda c: c[0] < 5, lambda c: (c[0] + 1, c[1] + x.gather(c[0]).named("pick")), (0, 0.0)
    )
    with pytest.raises(xg.Error, match=r"'pick'.*index 3 .* size 3"):
        device(b.output("y", total).build())(normal(3))


def test_a_refused_size_names_the_node_and_its_line():
    b = xg.Builder()
    pairs, line = b.input("x", ("n",)).reshape(-1, 2).named("pairs"), _line()
    with pytest.raises(xg.Error, match=f"'pairs' with 'n' = 3 .*{line}"):
        xg.Session(b.output("y", pairs).build())(normal(3))
