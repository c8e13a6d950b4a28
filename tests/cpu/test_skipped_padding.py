"""Convolutions leave out the taps in their padding, unless that would change a result."""

import numpy as np
import pytest
from devices import CPUS
from guard_pages import run_guarded
from promises import assert_kept, check, expect, results_of
from sketch import Sketch

import xgraph as xg

SKIPPED = {"padding": "skipped"}
on_each_cpu = pytest.mark.parametrize("cpu", CPUS, ids=str)


def ways(session, t):
    names = [port.name for port in session.graph.inputs]
    steps = session.plan(dict(zip(names, t.arrays, strict=True))).steps
    return [x[0] for step in steps for k, x in step.alternatives.items() if "padding" in k]


def random_layer(seed, scheme, depth, groups, outputs):
    t = Sketch(seed)
    kernel, stride, dilation = (t.rng.integers(1, top, 2).tolist() for top in (5, 3, 7))
    kernel[seed % 2] += 1
    # Some windows lie wholly in the padding, and some have the image between two taps.
    padding = [
        t.rng.integers(1, k * d + 2, 2).tolist() for k, d in zip(kernel, dilation, strict=True)
    ]
    t.sizes = {
        name: max((k - 1) * d + 1 - sum(p), 0) + int(t.rng.integers(1, 9))
        for name, k, d, p in zip("hw", kernel, dilation, padding, strict=True)
    }
    x = t.activations(([1, 2, 7][seed % 3], "h", "w", depth * groups), scheme)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}
    y, other = (
        t.conv(x, outputs * groups, kernel, scheme, groups=groups, **geometry) for _ in "ab"
    )
    return t, t.build((y + other).tanh() * 2 if seed % 2 and not y.quant else y)


@on_each_cpu
@pytest.mark.parametrize(
    ("seed", "layer"),
    list(
        enumerate(
            [
                ("f32", 3, 1, 70),
                ("f32", 600, 1, 9),
                ("f32", 20, 2, 20),
                ("f32", 1, 21, 1),
                ("f32", 1, 80, 1),
                ("f32_w4b32", 64, 1, 20),
                ("s8", 64, 1, 40),
                ("u8", 64, 2, 8),
                ("s8_runtime", 64, 1, 17),
                ("s8_to_f32", 128, 1, 33),
            ]
        )
    ),
)
def test_any_geometry_may_skip_its_padding(cpu, seed, layer):
    t, graph = random_layer(seed, *layer)
    session = cpu(graph, threads=3, force=SKIPPED)
    results = run_guarded(session, graph, t.arrays, results_of(session, t.arrays), seed % 2)
    assert_kept(results, expect(graph, t.arrays))


@on_each_cpu
@pytest.mark.parametrize(("shape", "dilation"), [((1, "h", 20, 12), 12), (("h", 4, 4, 128), 1)])
def test_large_dilations_and_batches_of_small_images_skip_it(cpu, shape, dilation):
    t = Sketch(0)
    t.sizes["h"] = 110
    graph = t.build(t.conv(t.input(shape), max(shape[3], 16), 3, dilation=dilation, padding="same"))
    session = cpu(graph, threads=2)
    assert ways(session, t) == ["skipped"]
    for size in 110, 37, 9, 1:
        arrays = [t.arrays[0][:size] if dilation == 1 else t.arrays[0][:, :size]]
        assert_kept(results_of(session, arrays), expect(graph, arrays))


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(("height", "weight"), [(5, np.inf), ("h", np.nan)])
def test_padding_times_a_weight_that_is_not_finite_is_nan(device, groups, height, weight):
    filters = np.ones((16, 3, 3, 16 // groups), np.float32)
    filters[3, 0, 0, 0] = weight
    b = xg.Builder()
    y = b.input("x", (1, height, 5, 16)).conv2d(filters, dilation=9, padding="same", groups=groups)
    result = device(b.output("y", y).build())(np.ones((1, 5, 5, 16), np.float32))
    assert np.isnan(result[..., 3]).all()
    assert (np.delete(result, 3, -1) == 16 // groups).all()


@pytest.mark.parametrize("scheme", ["f32", "u8"])
def test_taps_that_see_only_padding_are_dropped(device, scheme):
    t = Sketch(0)
    x = t.activations((1, 6, 7, 4), scheme)
    geometry = {"dilation": (8, 5), "stride": (1, 2), "padding": ((8, 8), (9, 6))}
    graph = t.build(t.conv(x, 5, (3, 5), scheme, **geometry))
    check(device, graph, t.arrays)
    steps = xg.Session(graph).plan({"x0": t.arrays[0]}).steps
    assert sum(step.flops for step in steps) == 2 * 6 * 5 * 4 * 2
