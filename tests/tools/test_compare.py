import ml_dtypes
import numpy as np
import pytest
from small_models import cnn, graph_of, line_of, mlp, normal, samples

import xgraph as xg
from xgraph.compiler.rewrite.engine import rewrite


@pytest.fixture
def miscompile(monkeypatch):
    """Gives every session a faulty rewrite."""

    def install(rule):
        original = xg.Session.__init__

        def faulty(self, graph, **options):
            original(self, rewrite(graph, rule), **options)

        monkeypatch.setattr(xg.Session, "__init__", faulty)

    return install


def chain():
    return graph_of(lambda x: ((x @ normal(64, 64)).tanh().abs() + 1).log().softmax())


@pytest.mark.parametrize("scheme", [None, "int8", "dynamic-int8", "int4"])
def test_a_sound_device_agrees(scheme, device):
    graph = mlp() if device.kind == "vulkan" else cnn()  # Software Vulkan compiles slowly.
    graph = graph if scheme is None else xg.quantize(graph, scheme, samples(graph))
    isa = device.name if device.kind == "cpu" else None
    found = xg.compare(graph, samples(graph)[0], device=device.kind, isa=isa)
    assert not found and found.first is None and "agree" in str(found)
    assert max(found.errors.values()) < 1e-5 and list(found.outputs) == ["y"]


def test_the_tolerance_follows_the_precision():
    assert not xg.compare(mlp(), precision="bfloat16")
    assert not xg.compare(graph_of(lambda x: x.exp().tanh() * x, dtype=ml_dtypes.bfloat16))


@pytest.mark.parametrize("fault", [1.01, np.nan])
def test_only_the_faulty_node_is_blamed(fault, miscompile):
    miscompile(lambda node, uses: node * fault if node.op.name == "tanh" else None)
    found = xg.compare(chain())
    assert [(f.node, f.kind) for f in found.findings] == [("tanh:5", "departs")]
    assert "= tanh(" in line_of(chain(), found.first.node) and "tanh:5 departs" in str(found)
    if fault == fault:
        assert found.first.error == pytest.approx(0.01, rel=1e-3)
        assert not xg.compare(chain(), tolerance=0.02)


def test_finds_a_fault_that_needs_fusion(miscompile):
    miscompile(lambda x, uses: x * 2 if x.op.name == "abs" and uses(x.inputs[0]) == 1 else None)
    assert [(f.node, f.kind) for f in xg.compare(chain()).findings] == [
        ("abs:6", "departs when fused")
    ]


def test_integers_must_be_equal(miscompile):
    miscompile(lambda node, uses: node + 1 if node.op.name == "square" else None)
    graph = graph_of(lambda x: (x + 100_000).square() - x, dtype=np.int64)
    assert xg.compare(graph).first.node == "square:5"


@pytest.mark.parametrize(
    ("function", "x", "node"),
    [
        (lambda x: (x.tanh().log() + 1).exp(), [1, -1], "log:4"),
        (lambda x: (x * 100).exp() + 1, [1, -1], "exp:5"),
        (lambda x: x.tanh(), [1, np.nan], "input:2"),
        (lambda x: (x + np.float32([0, -np.inf])).softmax(), [1, 2], None),
        (lambda x: (x + np.float32([0, -np.inf])).softmax(), [-np.inf, 2], "softmax:5"),
    ],
)
def test_names_where_numbers_turn_non_finite(function, x, node):
    found = xg.compare(graph_of(function, (2,)), {"x": np.float32(x)})
    assert [(f.node, f.kind) for f in found.findings] == [(node, "turns non-finite")] * bool(node)


def test_a_graph_without_nodes():
    assert xg.compare(graph_of(lambda x: x)).outputs == {"y": 0}


@pytest.mark.parametrize(
    "join", [lambda mask, y: mask.maximum(-9) + y - y, lambda mask, y: (mask + y).softmax()]
)
def test_leads_with_the_node_that_spoils_the_outputs(join):
    graph = graph_of(lambda x: join(x.log(), (x * 100).exp()), (3,))
    found = xg.compare(graph, {"x": np.float32([0, 0.1, 2])})
    assert found.first.node.startswith("exp") and found.first.spoils_outputs
    assert found.findings[-1].node == "log:3" and not found.findings[-1].spoils_outputs
    assert np.isnan(found.outputs["y"]) and "0.0e+00" not in str(found)


@pytest.mark.parametrize(
    ("step", "op"), [(lambda v: v * v + 2, "mul"), (lambda v: (v - 1).sqrt().square(), "sqrt")]
)
def test_finds_what_turns_non_finite_in_a_later_step_of_a_loop(step, op):
    b = xg.Builder()
    start = 0, b.input("x", (2,))
    _, y = b.while_loop(lambda c: c[0] < 9, lambda c: (c[0] + 1, step(c[1])), start)
    found = xg.compare(b.output("y", y).build(), {"x": np.float32([3.5, 4.5])})
    assert found.first.node.startswith(op) and found.first.spoils_outputs


def test_a_mask_in_a_loop_spoils_nothing():
    b = xg.Builder()
    start = 0, b.input("x", (2,))
    _, y = b.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1].log().softmax()), start)
    found = xg.compare(b.output("y", y).build(), {"x": np.float32([0, 1])})
    assert found.first.node.startswith("log") and not found.first.spoils_outputs


@pytest.mark.parametrize(("first", "spoils"), [(-1, True), (0, False)])
def test_a_nan_spoils_an_argmax_but_a_mask_does_not(first, spoils):
    graph = graph_of(lambda x: x.log().argmax(axis=-1) + 1, (3,))
    found = xg.compare(graph, {"x": np.float32([first, 1, 2])})
    assert (found.first.node, found.first.spoils_outputs) == ("log:3", spoils)


def test_says_when_the_precision_cannot_hold_an_operand(miscompile):
    def rounded(node, uses):
        if node.op.name == "tanh":
            return node.inputs[0].cast(np.float16).cast(np.float32).minimum(np.inf)

    miscompile(rounded)
    graph, inputs = graph_of(lambda x: (x * 1000).tanh(), (2,)), {"x": np.float32([0, -100])}
    found = xg.compare(graph, inputs, precision="float16")
    assert found.first.overflow == 1e5 and "reaches 1e+05, which overflows" in str(found)
    assert xg.compare(graph, inputs).first.overflow is None
