"""Digests, plans for named targets, the default tolerance and texts that are written by hand."""

import numpy as np
import pytest
from small_models import cnn, graph_of, mlp, normal, samples

import xgraph as xg
from xgraph.cpu import machine
from xgraph.tools.golden import targets
from xgraph.tools.golden.outputs import Tolerance
from xgraph.tools.golden.plans import changes, plan_text


@pytest.mark.parametrize("scheme", [None, "int8", "int4"])
def test_a_digest_equals_its_graph(scheme):
    graph = xg.quantize(mlp(), scheme, samples(mlp())) if scheme else mlp()
    digest = graph.to_bytes("digest")
    assert not xg.diff(digest, graph) and not xg.diff(graph.to_text(brief=True), digest)
    with pytest.raises(xg.Error, match="cannot load"):
        xg.load(digest)


def test_a_digest_sees_a_scale_change():
    def layer(scale):
        quant = xg.Quant(np.full(64, scale), axis=0)
        weights = xg.Value.lift(np.ones((64, 64), np.int8), quant=quant)
        return graph_of(lambda x: x.fully_connected(weights))

    (change,) = xg.diff(layer(2).to_bytes("digest"), layer(3).to_bytes("digest"))
    assert change.kind == "quantization" and "mean 2 -> 3" in change.detail


@pytest.mark.parametrize("target", targets.DOTS)
def test_a_target_plans_as_its_processor_does(target, monkeypatch):
    isa = machine.isas().get(target)
    if isa is None or len(isa.dots) != len(targets.DOTS[target]):
        pytest.skip("this processor is not the target")
    assert isa.dots == targets.DOTS[target]
    graph = mlp()
    steps = xg.Session(graph, isa=target, threads=1).plan(xg.random_inputs(graph)).steps
    only_generic = {"generic": machine.isas()["generic"]}
    monkeypatch.setattr(machine, "isas", lambda: only_generic)
    lines = plan_text(graph, target, {}).splitlines()[1:]
    assert [line.partition("(")[0] for line in lines] == [step.kernel for step in steps]


@pytest.mark.parametrize("target", ["avx512", "vulkan"])
def test_plans_take_state_and_loops(target):
    b = xg.Builder()
    x, cache = b.input("x", (1, 4)), b.state("cache", ("past", 4))
    b.update(cache, longer := b.concatenate([cache, x], 0))
    assert "sum" in plan_text(b.output("y", longer.sum(0)).build(), target, {"past": 9})
    b = xg.Builder()
    x = b.input("x", (5, 4))
    b.output("y", b.scan(lambda h, row: ((h + row).tanh(),) * 2, x[0], x)[1])
    assert "add tanh" in plan_text(b.build(), target, {})
    assert "conv2d" in plan_text(cnn(), target, {})


@pytest.mark.parametrize("scale", [1e-8, 1, 1e4])
def test_the_default_tolerance_follows_the_output(scale):
    random = np.random.default_rng(0)

    def network(x):
        for _ in range(6):
            x = x.relu().conv2d(random.standard_normal((16, 3, 3, 16), "f4") / 8, padding="same")
        return x

    graph, x = graph_of(network, (1, 12, 12, 16)), normal(1, 12, 12, 16) * np.float32(scale)
    best, expected = xg.Session(graph)(x), xg.Session(graph, isa="generic")(x)
    accepts = Tolerance(None, None, "float32").accepts
    assert accepts(best, expected, 0).all() and not accepts(best * 1.001, expected, 0).all()


def by_hand(*lines):
    head = "xgraph 2", "", "# a comment", "x: float32[n, 4] = input('x')"
    return xg.load("\n".join([*head, *lines, "output('y', y)", "end"]))


def test_a_text_takes_the_builders_ops():
    graph = by_hand("h = relu(x)", "h = h.leaky_relu(0.5)", "y = softmax(h, axis=0)")
    assert graph == graph_of(lambda x: x.relu().leaky_relu(0.5).softmax(axis=0), ("n", 4))
    with pytest.raises(xg.Error, match=r"line 5, .*did you mean 'relu'"):
        by_hand("y = rellu(x)")
    with pytest.raises(xg.Error, match=r"line 5, .*axes"):
        by_hand("y = relu(x, axes=1)")
    with pytest.raises(xg.Error, match="<text>:5"):
        xg.Session(by_hand("y = reshape(x, shape=[8])"))(np.ones((3, 4), np.float32))


def test_a_changed_step_is_not_matched_in_another_layer(tmp_path):
    (path := tmp_path / "old.plan").write_text("relu\nrelu\nrelu\n")
    assert list(changes(path, "relu\ntanh\nrelu\n"))[1:] == ["at step 1:", "-relu", "+tanh"]
