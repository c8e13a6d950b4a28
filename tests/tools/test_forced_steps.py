"""Every alternative that a plan lists is taken when forced, and gives the reference's result."""

import pickle

import numpy as np
import pytest
from devices import NATIVE
from small_models import graph_of, normal

import xgraph as xg
from xgraph.cpu.machine import choose_isa
from xgraph.vulkan.discovery import device_info
from xgraph.vulkan.dispatch import Target


def convolution(depth, outputs, size=5, groups=1):
    weights = normal(outputs, 3, 3, depth // groups)
    return graph_of(
        lambda x: x.conv2d(weights, normal(outputs), padding="same", groups=groups).relu(),
        ("batch", size, size, depth),
    )


def layer(scheme=None, depth=256, outputs=70):
    graph = graph_of(lambda x: x.fully_connected(normal(outputs, depth)), ("batch", depth))
    samples = [xg.random_inputs(graph, {"batch": 9})]
    return xg.quantize(graph, scheme, samples, progress=False) if scheme else graph


def half_float_layer():
    b = xg.Builder()
    weights = b.constant(normal(70, 256).astype(np.float16)).astype(np.float32)
    return b.output("y", b.input("x", ("batch", 256)).fully_connected(weights)).build()


def matrix_by_vector():
    b = xg.Builder()
    product = b.input("x", (1, 256)) @ b.input("w", (40, 256)).transpose((1, 0))
    return b.output("y", product).build()


def offers(session, inputs):
    return {k: v for step in session.plan(inputs).steps for k, v in step.alternatives.items()}


def check_alternatives(graph, batch, most=None, skipped=(), **options):
    """Returns the algorithms that there are."""
    inputs = xg.random_inputs(graph, dict.fromkeys(graph.dynamic_dims, batch))
    expected = xg.Session(graph, device="reference").run(inputs)["y"]
    usual = xg.Session(graph, **options)
    error = np.abs(usual.run(inputs)["y"] - expected).max()
    kernels, algorithms = [step.kernel for step in usual.plan(inputs).steps], set()
    for key, names in offers(usual, inputs).items():
        algorithms |= set(names if key.startswith("algorithm@") else ())
        if key.startswith(skipped):
            continue
        for name in names[1:][-(most or len(names)) :]:
            session = xg.Session(graph, force={key: name}, **options)
            actual = session.run(inputs)["y"]
            np.testing.assert_allclose(actual, expected, atol=error + 2e-5 * abs(expected).max())
            assert offers(session, inputs)[key][0] == name
            # Winograd's name shows neither its tile nor its filters.
            if not most and (key.startswith("algorithm") or "winograd" not in kernels[-1]):
                assert [step.kernel for step in session.plan(inputs).steps] != kernels
    return algorithms


@pytest.mark.parametrize(
    ("make", "algorithms"),
    [
        (lambda: convolution(16, 70), {"gemm", "winograd", "crossed"}),
        (lambda: convolution(3, 70), {"gemm", "winograd"}),
        (lambda: convolution(5, 5, groups=5), {"gemm", "winograd", "depthwise"}),
        (lambda: layer("int8"), set()),
        (half_float_layer, {"gemm", "blocks"}),
        (matrix_by_vector, {"gemm", "inner_products"}),
    ],
)
def test_alternatives_on_the_cpu(each_isa, make, algorithms):
    # Whether few channels are permuted depends on the count of lanes.
    assert check_alternatives(make(), 9) - {"permuted_products"} == algorithms


@pytest.mark.parametrize("native_device", [x for x in NATIVE if x.kind == "vulkan"], indirect=True)
def test_alternatives_on_vulkan(native_device):
    # test_vulkan_matrix_units.py forces the other dot, which is slow to compile.
    algorithms = check_alternatives(layer(), 9, most=1, skipped="dot@", device="vulkan")
    assert algorithms == {"gemm", "direct"}
    depthwise = convolution(16, 16, size=64, groups=16)
    batch = -(-Target(device_info("vulkan")).cores // 4)  # Too few threads would not slide.
    assert check_alternatives(depthwise, batch, device="vulkan") == {"sliding", "direct"}


def two_layers(x):
    first = x.conv2d(normal(16, 3, 3, 16), padding="same").named("first")
    return first.tanh().conv2d(normal(16, 3, 3, 16, seed=1), padding="same")


def test_one_step_is_forced_in_the_run_and_not_only_in_the_plan(tmp_path):
    graph = graph_of(two_layers, (1, 16, 16, 16))
    inputs = xg.random_inputs(graph)
    results = set()
    for force, wanted in (
        (None, ["winograd", "winograd"]),
        ({"algorithm@first": "gemm"}, ["gemm", "winograd"]),
        ({"algorithm": "gemm"}, ["gemm", "gemm"]),
        ({"algorithm": "gemm", "algorithm@first": "winograd"}, ["winograd", "gemm"]),
    ):
        session = pickle.loads(pickle.dumps(xg.Session(graph, force=force, cache=tmp_path / "c")))
        assert [v[0] for k, v in offers(session, inputs).items() if "algorithm" in k] == wanted
        results.add(session.run(inputs)["y"].tobytes())
    assert len(results) == 4  # Each algorithm rounds in its own way.


def test_a_step_in_a_branch_is_forced():
    b = xg.Builder()
    x = b.input("x", (1, 16, 16, 16))
    graph = b.output("y", b.cond(x.max() > 0, lambda: two_layers(x), lambda: -x)).build()
    inputs = xg.random_inputs(graph)
    usual, forced = (xg.Session(graph, force=f) for f in (None, {"algorithm@first": "gemm"}))
    assert 0 < np.abs(usual.run(inputs)["y"] - forced.run(inputs)["y"]).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"force": "gemm"}, "must be a dict"),
        ({"force": {"tiles": "1"}}, "one of algorithm, dot, padding, filters, tile, splits"),
        ({"force": {"tile@conv2d:99": "1"}}, "no node 'conv2d:99'"),
        ({"force": {"algorithm": "fft"}}, "algorithm='fft', only winograd, gemm"),
        ({"force": {"splits": 2}}, "nor any other"),
        ({"force": {"algorithm": "gemm"}, "device": "reference"}, "no step offers"),
    ],
)
def test_what_cannot_be_forced_is_refused(options, message):
    with pytest.raises(xg.Error, match=message):
        xg.Session(graph_of(two_layers, (1, 16, 16, 16)), **options)


@pytest.mark.parametrize(
    ("size", "usual"), [(5, "at_each_use"), (16, "at_each_use"), (17, "ahead")]
)
@pytest.mark.parametrize(("depth", "outputs", "groups"), [(17, 70, 1), (48, 38, 2), (16, 129, 1)])
def test_filters_for_few_tiles_are_transformed_at_each_use(
    each_isa, size, usual, depth, outputs, groups
):
    weights = normal(outputs, 3, 3, depth // groups)
    graph = graph_of(lambda x: x.conv2d(weights, padding=1, groups=groups), (1, size, size, depth))
    inputs = xg.random_inputs(graph)
    listed = offers(xg.Session(graph, force={"algorithm": "winograd"}), inputs)
    usual = "ahead" if choose_isa().has_few_registers else usual
    assert [names[0] for key, names in listed.items() if key.startswith("filters")] == [usual]
    expected = xg.Session(graph, device="reference").run(inputs)["y"]
    for filters in "ahead", "at_each_use":
        session = xg.Session(graph, force={"algorithm": "winograd", "filters": filters})
        np.testing.assert_allclose(session.run(inputs)["y"], expected, atol=1e-4)
