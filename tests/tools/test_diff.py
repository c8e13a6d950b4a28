"""xg.diff names each cause once, and misses nothing."""

import random

import attrs
import numpy as np
import pytest
from fuzz_files import mutate_tokens
from random_graphs import generate
from specimens import RECIPES, ramp, specimen

import xgraph as xg
from xgraph.ir.node import OPS

FILTER = ramp((4, 3, 3, 2))
NUDGED = FILTER.copy()
NUDGED[1, 2, 0, 1] += 0.5


def network(
    name="x", size=8, filter=FILTER, bias=None, stride=1, step=xg.Value.tanh, scale=0.5, **output
):
    b = xg.Builder()
    x = step(b.input(name, ("n", size, 8, 2)).conv2d(filter, bias, stride=stride))
    y = x.relu().quantize(xg.Quant(scale, output.pop("zero_point", 0))).max_pool2d(2).T
    return b.output("y", y, **output).build()


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        ({"name": "image"}, "name", "input 'image': renamed from 'x'"),
        ({"size": 9}, "shape", "input 'x': shape float32[n, 8, 8, 2] -> float32[n, 9, 8, 2]"),
        ({"external_id": 7}, "external id", "output 'y': external id 1 -> 7"),
        (
            {"stride": 2},
            "attribute",
            "conv2d:4: stride [1, 1] -> [2, 2], giving float32[n, 3, 3, 4] for",
        ),
        (
            {"filter": NUDGED},
            "constant",
            "operand 1, constant float32[4, 3, 3, 2]: 1 of 72 differ, by at most 0.5 "
            "(0.5 -> 1.0 at [1, 2, 0, 1])",
        ),
        ({"filter": FILTER[:3]}, "shape", "float32[4, 3, 3, 2] -> float32[3, 3, 3, 2]"),
        ({"filter": FILTER.astype(np.float16)}, "dtype", "-> float16[4, 3, 3, 2]"),
        ({"bias": ramp((4,))}, "operand", "operand 2, added constant float32[4]"),
        ({"scale": 0.75}, "quantization", "quantize:7: quantization scale: 0.5 -> 0.75 (by 0.25)"),
        ({"zero_point": 3}, "quantization", "quantization zero point: 0 -> 3 (by 3)"),
        ({"step": xg.Value.sin}, "op", "sin:5: op tanh(conv2d:4)"),
        ({"step": lambda x: x}, "removed", "old tanh:5: removed"),
        ({"step": lambda x: x.tanh() * 2}, "inserted", "multiply:7: inserted"),
        ({"step": lambda x: x.tanh().avg_pool2d(2)}, "inserted", "giving float32[n, 3, 3, 4]"),
    ],
)
def test_one_change_is_one_difference(change, kind, text):
    changes = xg.diff(network(), network(**change))
    assert [difference.kind for difference in changes] == [kind]
    assert text in str(changes)


def test_equal_graphs_have_none(tmp_path):
    graph = specimen(*RECIPES)
    graph.save(tmp_path / "all.xg")
    assert not xg.diff(graph, specimen(*RECIPES))
    assert str(xg.diff(tmp_path / "all.xg", graph.to_text())) == "no differences"


def built(function):
    b = xg.Builder()
    return b.output("y", function(b.input("x", (2,)), b.input("z", (2,)), b)).build()


def shared_constant(x, z, b):
    two = b.constant(2.0)
    return x * two + z * two


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        (lambda x, z, b: x - z, lambda x, z, b: z - x, ["operand", "operand"]),
        (lambda x, z, b: x + 1, lambda x, z, b: x + z, ["operand"]),
        (lambda x, z, b: x, lambda x, z, b: z, ["operand"]),
        (lambda x, z, b: x + 0.0, lambda x, z, b: x + -0.0, ["constant"]),
        (lambda x, z, b: x.clip(0.0), lambda x, z, b: x.clip(-0.0), ["attribute"]),
        (lambda x, z, b: x, lambda x, z, b: b.input("w", (2,)), ["inserted", "external id"]),
        (shared_constant, lambda x, z, b: x * 2 + z * 2, ["operand"]),
    ],
)
def test_subtle_changes(old, new, kinds):
    assert [difference.kind for difference in xg.diff(built(old), built(new))] == kinds


def with_insertion(graph, user, position):
    """`graph` with a copy of one operand of `user`."""
    new = {}
    for value in graph.nodes:
        operands = [new.get(operand, operand) for operand in value.inputs]
        if value is user:
            source = operands[position]
            operands[position] = source.apply(OPS["reshape"], source, shape=source.dims)
        new[value] = value.with_inputs(*operands)
    outputs = [attrs.evolve(p, value=new.get(p.value, p.value)) for p in graph.outputs]
    return xg.Graph.of(graph.inputs, outputs)


def test_one_node_inserted_anywhere_is_one_difference():
    for seed in range(300):
        graph, rng = generate(seed)[0], random.Random(seed)
        edges = [(n, i) for n in graph.nodes for i, v in enumerate(n.inputs) if not v.quant]
        if edges:
            longer = with_insertion(graph, *rng.choice(edges))
            assert [d.kind for d in xg.diff(graph, longer)] == ["inserted"], seed
            assert [d.kind for d in xg.diff(longer, graph)] == ["removed"], seed


def chain(names):
    def function(x, z, b):
        for name in names:
            x = x + name if isinstance(name, float) else getattr(x, name)()
        return x

    return built(function)


@pytest.mark.parametrize("pattern", [["sin"], ["sin", "cos"], ["sin", 1.0, "relu"]])
def test_edits_far_apart_in_a_long_repetitive_chain(pattern):
    old = pattern * (3000 // len(pattern))
    new = [*old[:500], "exp", *old[500:1500], "log", *old[1501:2500], "exp", *old[2500:]]
    assert sorted(d.kind for d in xg.diff(chain(old), chain(new))) == ["inserted"] * 2 + ["op"]


def test_an_insertion_is_found_when_every_weight_has_changed():
    old, new = ([step for i in range(20) for step in (i + shift, "relu")] for shift in (0.0, 0.5))
    new.insert(11, "tanh")
    kinds = [difference.kind for difference in xg.diff(chain(old), chain(new))]
    assert kinds == ["constant"] * 6 + ["inserted"] + ["constant"] * 14


@pytest.mark.filterwarnings("ignore:invalid ")
def test_graphs_differ_exactly_when_their_bytes_do():
    rng, outcomes = random.Random(0), set()
    for name in [*RECIPES] * 20:
        graph = specimen(name)
        try:
            other = xg.load(mutate_tokens(rng, graph.to_bytes("text")))
            equal = other.to_bytes() == graph.to_bytes()
        except xg.Error:
            continue
        assert bool(xg.diff(graph, other)) != equal, other.to_text()
        outcomes.add(equal)
    assert outcomes == {False, True}
