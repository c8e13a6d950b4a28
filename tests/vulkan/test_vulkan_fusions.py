"""Steps that share a dispatch, and threads that share their loads."""

import numpy as np
import pytest
from promises import ONE_OP, check
from sketch import Sketch, graph_of

import xgraph as xg
from xgraph.vulkan.kernels import direct, patches, pool


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def checked_kernels(gpu, graph, arrays, tolerance=ONE_OP, **options):
    session = gpu(graph, **options)
    check(lambda _: session, graph, arrays, tolerance)
    inputs = dict(zip([port.name for port in graph.inputs], arrays, strict=True))
    return [step.kernel for step in session.plan(inputs).steps]


def gate_by_convolutions(x, hidden):
    channels = x.shape[-1]
    squeezed = x.mean((1, 2), keepdims=True).conv2d(normal(hidden, 1, 1, channels), normal(hidden))
    return squeezed.silu().conv2d(normal(channels, 1, 1, hidden) / 4, normal(channels)).sigmoid()


def gate_by_layers(x, hidden):
    squeezed = x.mean((1, 2)).fully_connected(normal(hidden, x.shape[-1])).relu()
    return squeezed.fully_connected(normal(x.shape[-1], hidden) / 4).sigmoid()[:, None, None]


@pytest.mark.parametrize(
    ("gate", "shape", "hidden", "precision"),
    [
        (gate_by_convolutions, (2, 25, 23, 70), 6, "float32"),
        (gate_by_convolutions, (1, 3, 3, 200), 72, "float16"),
        (gate_by_layers, (3, 5, 4, 9), 5, "float32"),
    ],
)
def test_squeeze_and_excite_takes_two_dispatches(gpu, pretend, gate, shape, hidden, precision):
    pretend(cores=8)
    arrays = normal(*shape) + 0.2, normal(*shape)[::-1].copy()
    graph = graph_of(lambda x, y: (x * gate(x, hidden) + y).relu(), *arrays)
    tolerance = ONE_OP if precision == "float32" else 5e-3
    kernels = checked_kernels(gpu, graph, arrays, tolerance, precision=precision)
    assert kernels == ["squeeze + excite"]


def test_squeeze_and_excite_of_any_size(gpu):
    b = xg.Builder()
    x = b.input("x", ("n", "h", "w", 12))
    graph = b.output("y", x * gate_by_convolutions(x, 4)).build()
    for shape in (2, 9, 30, 12), (3, 31, 8, 12):
        assert checked_kernels(gpu, graph, [normal(*shape)]) == ["squeeze + excite"]


def test_a_gate_that_others_read_is_stored(gpu):
    x = normal(2, 3, 3, 8)
    graph = graph_of(lambda x: [gate := gate_by_convolutions(x, 4), x * gate], x)
    assert "squeeze + excite" not in checked_kernels(gpu, graph, [x])


@pytest.mark.parametrize("channels", [16, 7])
def test_norms_and_attention_compute_the_maps_after_them(gpu, channels):
    def build(x):
        y = x.layer_norm()
        heads = (y * normal(channels)).tanh().swapaxes(1, 2)
        joined = heads.attention(heads, heads).swapaxes(1, 2).fuse_dims(2, 2)
        return [(joined * normal(3 * channels)).abs().sum(-1), y.max(-1)]

    x = normal(2, 5, 3, channels)
    kernels = checked_kernels(gpu, graph_of(build, x), [x])
    assert kernels == ["layer_norm", "attention", "reduce sum", "reduce max"]


@pytest.mark.parametrize("patch", [(2, 4, 2), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("scheme", ["f32", "u8"])
def test_patches_of_outputs(gpu, monkeypatch, patch, scheme):
    for module in direct, pool:
        monkeypatch.setattr(module, "choose_patch", lambda *_: patches.Patch(*patch))
    t = Sketch(0)
    x = t.activations((2, 9, 11, 10), scheme)
    grouped = t.conv(
        x, 10, 3, scheme, groups=5, padding=((2, 0), (1, 2)), stride=(1, 2), dilation=(2, 1)
    )
    pooled = x.max_pool2d(3, stride=2, padding=1), x.avg_pool2d((2, 3), stride=1, padding=(0, 1))
    assert "depthwise sliding" in checked_kernels(gpu, t.build([grouped, *pooled]), t.arrays)


def test_attention_writes_float16_results_where_they_belong(gpu):
    arrays = [normal(2, 3, 19 + i // 2, 8).astype(np.float16) for i in range(1, 4)]
    graph = graph_of(lambda q, k, v: q.attention(k, v).transpose(0, 2, 1, 3), *arrays)
    assert checked_kernels(gpu, graph, arrays, 2e-3) == ["attention"]


def test_a_quantized_norm_is_a_float16_residual(gpu):
    b = xg.Builder()
    y = b.input("x", (6, 16)).layer_norm()
    layer = y.quantize(xg.Quant(0.03)).dequantize().fully_connected(normal(16, 16) / 4)
    graph = b.output("y", layer + y).build()
    assert (
        checked_kernels(gpu, graph, [normal(6, 16)], 2e-3, precision="float16")[0] == "layer_norm"
    )


def test_gelu_after_a_float16_product(gpu):
    x = np.float16([*np.linspace(-9, 9, 2001), 6e4, -6e4, np.inf, -np.inf, np.nan])[:, None]
    graph = graph_of(lambda x: x.astype("f4").fully_connected(np.float32([[1], [-1]])).gelu(), x)
    with np.errstate(invalid="ignore"):
        expected = xg.Session(graph, device="reference")(x)
    np.testing.assert_allclose(gpu(graph, precision="float16")(x), expected, rtol=2e-7, atol=7e-6)
