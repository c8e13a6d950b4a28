"""Memory levels off, and work grows in proportion to a graph's size."""

import cProfile

import numpy as np
import pytest
import soak
from promises import WHOLE_MODEL, assert_kept, expect, results_of
from sketch import Sketch

import xgraph as xg


@pytest.mark.linux
@pytest.mark.parametrize(
    ("make", "count"), [(soak.runs, 12_000), (soak.sessions, 60), (soak.shapes, 1000)]
)
def test_memory_levels_off(native_device, make, count):
    count //= 10 if native_device.sampled else 1
    assert soak.growth(make(native_device), count) < soak.SLACK


def chain(t, size):
    x = y = t.input(4)
    for _ in range(size):
        y = y * 0.5 + x
    return y


def views(t, size):
    x = t.input((2, 3, 4))
    for _ in range(size // 2):
        x = x.transpose(1, 2, 0).abs().flip(0)
    return x


def diamonds(t, size):
    x = t.input(4)
    for _ in range(size // 2):
        x = (x.tanh() + x.sin()) * 0.5
    return x


def layers(t, size):
    t.sizes["n"] = 2
    x = t.input(("n", 2, 2, 4))
    for _ in range(size // 4):
        x = (t.conv(x, 4) * 0.1 + x).tanh()
    return x


def fan_out(t, size):
    x = t.input(4)
    return [x + t.data(4) for _ in range(size)]


def fan_in(t, size):
    x = t.input((2, 4))
    return t.builder.concatenate([(x + t.data(4)).softmax() for _ in range(size // 2)])


def growing_join(t, size):
    x = y = t.input((1, 4))
    for _ in range(size // 2):
        y = y.concatenate(x.abs())
    return y


SHAPES = [chain, views, diamonds, layers, fan_out, fan_in, growing_join]


@pytest.mark.parametrize("shape", SHAPES)
def test_work_is_linear_and_depth_is_no_limit(device, shape):
    """Counts function calls, which unlike seconds are the same on every machine."""

    def calls(size):
        t = Sketch(0)
        with cProfile.Profile() as profile:
            graph = t.build(shape(t, size))
            results = results_of(device(graph), t.arrays)
        assert_kept(results, expect(graph, t.arrays), WHOLE_MODEL)
        return np.sum([entry.callcount for entry in profile.getstats()])

    calls(8)
    size = 16 if device.sampled else 300
    assert calls(4 * size) < 4.6 * calls(size)


def test_too_many_values_are_refused(monkeypatch):
    t = Sketch(0)
    graph = t.build(chain(t, 30))
    files = graph.to_bytes(), graph.to_text().encode()
    monkeypatch.setattr("xgraph.ir.node.MAX_VALUES", 20)
    with pytest.raises(xg.Error, match="values are above the limit of 20"):
        xg.Builder().output("y", sum(map(xg.Builder().constant, range(30)))).build()
    for file, unit in zip(files, ("tables", "lines"), strict=True):
        with pytest.raises(xg.Error, match=f"{unit} are above the limit of 20"):
            xg.load(file)
