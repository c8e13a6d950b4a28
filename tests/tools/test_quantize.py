import io
import sys
import types

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_static
from random_graphs import generate
from small_models import cnn, dense, graph_of, line_of, mlp, normal, samples

import xgraph as xg
from xgraph.tools.probe import Probe
from xgraph.tools.quantization import calibration

SCHEMES = {"int8": 0.03, "dynamic-int8": 0.02, "int4": 0.15}


def error_of(quantized, graph, inputs):
    actual = xg.Session(quantized).run(inputs)
    expected = xg.Session(graph, device="reference").run(inputs)
    assert [(n, a.dtype, a.shape) for n, a in actual.items()] == [
        (n, a.dtype, a.shape) for n, a in expected.items()
    ]
    pairs = [(a.astype(float), expected[name].astype(float)) for name, a in actual.items()]
    return max(np.linalg.norm(a - e) / (np.linalg.norm(e) or 1) for a, e in pairs)


def ops_of(graph):
    return [node.op.name for node in graph.nodes]


def layers_of(graph):
    return [node for node in graph.nodes if node.op.is_product]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("model", [mlp, cnn])
def test_results_stay_close_on_new_inputs(model, scheme):
    graph = model()
    quantized = xg.load(xg.quantize(graph, scheme, iter(samples(graph, 16))).to_bytes())
    fresh = samples(graph, 1, batch=5, seed=100)[0]
    assert 0 < error_of(quantized, graph, fresh) < SCHEMES[scheme]


def test_int8_stays_in_integers_from_the_first_layer_to_the_last():
    quantized = xg.quantize(cnn(), "int8", samples(cnn()))
    expected = "quantize conv2d max_pool2d conv2d conv2d add mean fully_connected"
    assert " ".join(ops_of(quantized)) == expected
    assert [node.dtype for node in quantized.nodes] == [np.int8] * 7 + [np.float32]
    for layer in layers_of(quantized):
        _, weights, bias = layer.inputs
        assert (weights.dtype, weights.quant.axis, bias.dtype) == (np.int8, 0, np.int32)


def test_an_activation_that_is_not_a_clamp_reads_the_unrounded_sum():
    graph = graph_of(lambda x: (x @ normal(64, 64)).gelu() @ normal(64, 64, seed=1))
    quantized = xg.quantize(graph, "int8", samples(graph))
    assert ops_of(quantized) == [
        "quantize",
        "fully_connected",
        "gelu",
        "quantize",
        "fully_connected",
    ]


def conv(x, outputs=4, **options):
    return x.conv2d(normal(outputs, 3, 3, x.shape[3]), normal(outputs), padding="same", **options)


BETWEEN_LAYERS = {
    "shared_before_relu": lambda p: p + p.relu(),
    "clamp_away_from_zero": lambda p: p.clip(0.25, 1.5),
    "negative_clamp": lambda p: p.clip(-1, -0.25),
    "two_clamps": lambda p: p.clip(-1, 2).clip(-2, 0.5),
    "relu_after_pool": lambda p: p.max_pool2d(2).relu(),
    "relu_after_shared_transpose": lambda p: p.swapaxes(1, 2).relu() + p,
    "concatenate": lambda p: p.relu().concatenate(conv(p) * 3, conv(p), axis=3),
    "concatenate_layers": lambda p: conv(p).relu().concatenate(conv(p, 5), p, axis=3),
    "zero_padding": lambda p: p.pad(((0, 0), (1, 1), (2, 0), (1, 0))),
    "other_padding": lambda p: p.pad(((0, 0), (1, 1), (2, 0), (0, 0)), 9.0),
    "slices": lambda p: p[..., :2] - p[..., 2:],
    "take": lambda p: p.take(np.array([3, 0, 1]), axis=3),
    "gate": lambda p: p * p.mean((1, 2), keepdims=True).sigmoid(),
    "product": lambda p: p * conv(p),
    "average": lambda p: p.avg_pool2d(2),
    "transposed": lambda p: p.conv_transpose2d(normal(3, 2, 2, 4), normal(3), stride=2),
    "grouped": lambda p: p.conv2d(normal(6, 1, 1, 2), groups=2),
    "comparison": lambda p: (p > -100).where(p, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("between", BETWEEN_LAYERS.values(), ids=BETWEEN_LAYERS)
def test_int8_keeps_the_meaning_of_what_is_between_layers(between, dtype):
    def layers(x):
        middle = conv(x)
        return conv(between(middle) if dtype == np.float32 else between(middle.astype("f4")))

    graph = graph_of(layers, ("batch", 6, 6, 3), dtype)
    given = samples(graph, 1)
    assert error_of(xg.quantize(graph, "int8", given), graph, given[0]) < 0.06


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_ports_keep_their_names_ids_and_types(scheme, dtype):
    b = xg.Builder()
    x = b.input("x", ("batch", 64), dtype, external_id=7)
    hidden = x.fully_connected(normal(32, 64).astype(dtype)).relu()
    b.output("last", hidden.fully_connected(normal(8, 32).astype(dtype)), external_id=3)
    graph = b.output("hidden", hidden).output("echo", x).build()
    quantized = xg.quantize(graph, scheme, samples(graph))

    def ports(g):
        return [(p.name, p.external_id, p.dtype, p.shape, p.quant) for p in g.inputs + g.outputs]

    assert ports(quantized) == ports(graph)
    assert error_of(quantized, graph, samples(graph)[0]) < SCHEMES[scheme]


def test_a_channel_with_next_to_no_weights_keeps_its_bias(device):
    weights = normal(4, 64) * np.float32([[1], [0], [1e-12], [1e-38]])
    bias = np.float32([0.5, 3, -2, 1])
    graph = graph_of(lambda x: x.fully_connected(weights, bias))
    quantized = xg.quantize(graph, "int8", samples(graph))
    result = device(quantized)(samples(graph)[0]["x"])
    np.testing.assert_allclose(result[:, 1:], np.tile(bias[1:], (8, 1)), rtol=1e-4)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-6, 1e25])
def test_calibration_data_of_any_size(size):
    graph, given = mlp(), {"x": normal(8, 64) * np.float32(size)}
    assert error_of(xg.quantize(graph, "int8", [given]), graph, given) < 0.03


def test_a_large_batch_is_calibrated_in_parts(monkeypatch):
    given, batches, read = samples(mlp(), 1, batch=100), [], Probe.read
    whole = xg.quantize(mlp(), "int8", given)
    monkeypatch.setattr(calibration, "_MOST_ELEMENTS", 30 * (64 + 96))
    monkeypatch.setattr(Probe, "read", lambda p, x: batches.append(len(x["x"])) or read(p, x))
    assert error_of(xg.quantize(mlp(), "int8", given), whole, given[0]) < 1e-3
    assert batches == [25] * 4


def test_the_bias_takes_up_the_mean_error_of_the_weights():
    # Each small weight rounds to zero, and together they matter.
    weights = np.full((1, 64), 0.003, np.float32)
    weights[0, 0] = 1
    graph = graph_of(lambda x: x.fully_connected(weights))
    given = {"x": 1 + normal(100, 64) / 10}
    assert error_of(xg.quantize(graph, "int8", [given]), graph, given) < 0.005


@pytest.mark.parametrize("kind", ["depthwise", "multiplier", "fully_connected"])
def test_one_wide_channel_does_not_drown_the_others(kind):
    spans = np.float32([100] + [1] * 7)
    layer = {
        "depthwise": lambda x: x.depthwise_conv2d(normal(8, 3, 3, 1) / spans[:, None, None, None]),
        "multiplier": lambda x: x.depthwise_conv2d(
            normal(16, 3, 3, 1) / spans.repeat(2)[:, None, None, None]
        ),
        "fully_connected": lambda x: x.fully_connected(normal(8, 8) / spans),
    }[kind]
    graph = graph_of(lambda x: layer(x.tanh() * spans), ("batch", 6, 6, 8))
    quantized = xg.quantize(graph, "int8", samples(graph))
    assert error_of(quantized, graph, samples(graph, seed=9)[0]) < 0.06


@pytest.mark.parametrize("inputs", [5, 32, 100])
def test_int4_rounds_no_worse_than_scaling_by_the_largest_weight(inputs):
    weights = normal(7, inputs)
    graph = graph_of(lambda x: x.fully_connected(weights), ("batch", inputs))
    quantized = xg.quantize(graph, "int4")
    stored = layers_of(quantized)[0].inputs[1]
    assert (stored.dtype, stored.quant.block) == (ml_dtypes.int4, 32)
    rounded = xg.Session(quantized, device="reference")(np.eye(inputs, dtype=np.float32)).T
    for start in range(0, inputs, 32):
        block = weights[:, start : start + 32]
        step = abs(block).max(1, keepdims=True) / 7
        plain = np.linalg.norm(np.rint(block / step) * step - block)
        assert np.linalg.norm(rounded[:, start : start + 32] - block) <= plain * 1.001


@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("reads_tokens", [False, True])
def test_int4_takes_most_care_of_the_largest_channels(norm, reads_tokens):
    b, table = xg.Builder(), normal(200, 64, seed=1)
    gains = np.where(np.arange(64) % 32, 1, 10).astype(np.float32)
    ids = np.random.default_rng(0).integers(0, 200, (3, 50))

    def graph(x):
        y = getattr(x, norm)(gains, gains / 8)
        return b.output("y", y @ normal(64, 96) + y @ normal(64, 96, seed=2)).build()

    def errors(graph, given, calibration):
        return error_of(xg.quantize(graph, "int4", calibration), graph, given)

    floats, given = graph(b.input("x", ("batch", "n", 64))), {"x": table[ids]}
    blind = errors(floats, given, None)
    if reads_tokens:
        b = xg.Builder()
        tokens = graph(b.gather(table, b.input("ids", ("batch", "n"), np.int64)))
        assert errors(tokens, {"ids": ids}, None) < 0.7 * blind
    else:
        assert errors(floats, given, [{"x": table[None]}]) < 0.7 * blind


def test_int4_does_without_random_tokens_that_the_graph_refuses():
    b = xg.Builder()
    rows = b.gather(normal(20, 64), b.input("ids", ("n",), np.int64))
    graph = b.output("y", rows.reshape(5, -1, 64) @ normal(64, 64, seed=1)).build()
    assert error_of(xg.quantize(graph, "int4"), graph, {"ids": np.arange(10)}) < SCHEMES["int4"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_embedding_tables_shrink(scheme):
    table = normal(2048, 64) * np.geomspace(0.01, 100, 2048, dtype=np.float32)[:, None]
    b = xg.Builder()
    graph = b.output("y", b.take(table, b.input("ids", ("batch", 3), np.int64), axis=0)).build()
    quantized = xg.quantize(graph, scheme, samples(graph))
    assert len(quantized.to_bytes()) < 0.3 * len(graph.to_bytes())
    ids = np.array([[0, 1000, -1]])
    errors = np.linalg.norm(xg.Session(quantized)(ids) - table[ids], axis=2)
    assert (errors < 0.01 * np.linalg.norm(table[ids], axis=2)).all()


def test_layers_that_share_an_input_round_it_once():
    graph = graph_of(lambda x: x @ normal(64, 8) + (x @ normal(64, 8, seed=1)).tanh())
    assert ops_of(xg.quantize(graph, "dynamic-int8")).count("quantize_dynamic") == 1
    assert ops_of(xg.quantize(graph, "int8", samples(graph))).count("quantize") == 1


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8"])
def test_layers_that_cannot_be_integer_stay_float(scheme):
    infinite = normal(8, 8)
    infinite[0, 0] = np.inf

    def layers(x):
        wide = x.fully_connected(np.ones((8, 70_000), np.float32))
        return wide.fully_connected(normal(8, 8)).fully_connected(infinite)

    graph = graph_of(layers, ("batch", 70_000))
    quantized = xg.quantize(graph, scheme, samples(graph, 1, 2))
    assert [layer.inputs[1].dtype for layer in layers_of(quantized)] == ["f4", "i1", "f4"]


def test_schemes_combine():
    first = xg.quantize(cnn(), "int4")
    both = xg.quantize(first, "int8", samples(first))
    assert [x.inputs[1].dtype.name for x in layers_of(both)] == ["int8"] * 3 + ["int4"]
    assert error_of(both, cnn(), samples(first)[0]) < SCHEMES["int4"]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_stay_close(seed):
    graph, runs = generate(seed)
    given = [{p.name: array for p, array in zip(graph.inputs, run, strict=True)} for run in runs]
    for scheme, bound in SCHEMES.items():
        try:
            quantized = xg.quantize(graph, scheme, given)
        except xg.Error as error:
            assert "with constant float weights" in str(error)
        else:
            assert error_of(quantized, graph, given[0]) < 5 * bound


def test_int8_errs_no_more_than_onnx_runtimes_quantizer(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[batch, 3, 12, 12] x) => (float[batch, 10, 6, 6] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, stem)
            b = Relu(a)
            c = Conv<pads=[1, 1, 1, 1], group=16>(b, depthwise)
            d = Add(b, c)
            e = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(d)
            y = Conv(e, head)
        }""")
    shapes = {"stem": (16, 3, 3, 3), "depthwise": (16, 1, 3, 3), "head": (10, 16, 1, 1)}
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape), name))
    graph = xg.load(model.SerializeToString())
    *given, fresh = samples(graph, 5)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, fresh)[0]
    remaining = iter(given)
    reader = types.SimpleNamespace(get_next=lambda: next(remaining, None))
    quantize_static(model, tmp_path / "peer.onnx", reader, per_channel=True)
    theirs = onnxruntime.InferenceSession(tmp_path / "peer.onnx").run(None, fresh)[0]
    ours = xg.Session(xg.quantize(graph, "int8", given))(fresh["x"])
    assert np.linalg.norm(ours - expected) <= np.linalg.norm(theirs - expected)


def test_a_quantized_network_exports_to_xnnpack():
    graph = graph_of(lambda x: conv(conv(x).relu()), (1, 6, 6, 3))
    given = [xg.random_inputs(graph)]
    quantized = xg.quantize(graph, "int8", given)
    exported = xg.Session(xg.load(quantized.to_bytes("executorch-xnnpack")))
    x = given[0]["x"]
    np.testing.assert_allclose(exported(x), xg.Session(quantized)(x), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((mlp(), "int3"), "must be one of 'int8', 'dynamic-int8', 'int4'"),
        (("net.xg", "int4"), "takes a Graph"),
        ((mlp(), "int8"), "iterable of input dicts"),
        ((mlp(), "int8", {"x": normal(2, 64)}), "not dict"),
        ((mlp(), "int8", []), "no calibration samples"),
        ((mlp(), "int8", [normal(2, 64)]), "sample 1: .*dict"),
        ((mlp(), "int8", [{"x": normal(2, 64)}, {"x": normal(2, 3)}]), "sample 2: input 'x'"),
        ((mlp(), "int8", [{"x": normal(2, 64) * np.nan}]), "sample 1: .*NaN"),
        ((mlp(), "int8", [{"x": normal(0, 64)}]), "empty"),
        ((graph_of(lambda x: x.relu()), "int4"), "needs a fully connected layer"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(xg.Error, match=message):
        xg.quantize(*arguments)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sensitivity_finds_the_fragile_layer_and_exclude_spares_it(scheme):
    # A huge weight on an input that is always zero leaves the others no precision.
    fragile = normal(32, 32)
    fragile[:, 0] = 30

    def layers(x):
        x = x.fully_connected(normal(32, 64)) * np.float32([0] + [1] * 31)
        x = (x @ fragile.T + normal(32)).relu()
        return x.fully_connected(normal(8, 32))

    graph, given = graph_of(layers), samples(dense())
    report = xg.sensitivity(graph, scheme, iter(given))
    (worst,) = report.worst(1)
    assert "matmul(" in line_of(graph, worst) and len(report.layers) == 3
    assert str(report).splitlines()[1].startswith(worst)
    whole = error_of(xg.quantize(graph, scheme, given), graph, given[0])
    assert report.total == pytest.approx(whole, rel=0.3)
    assert error_of(xg.quantize(graph, scheme, given, exclude=[worst]), graph, given[0]) < whole / 2
    with pytest.raises(xg.Error, match="no layer is called 'conv2d:1'"):
        xg.quantize(graph, scheme, given, exclude=["conv2d:1"])


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
@pytest.mark.parametrize("wanted", [False, True])
def test_progress_shows_only_on_a_terminal(stream, wanted, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "stderr", screen := stream())
    xg.quantize(mlp(), "int8", samples(mlp()), progress=wanted)
    for stage in "Calibrating", "Rounding weights":
        assert (stage in screen.getvalue()) == (screen.isatty() and wanted)


def test_the_bar_takes_no_output_and_ends_with_an_error(monkeypatch, capsys):
    def given():
        print("reading a sample")
        yield {"x": normal(2, 3)}

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    # The traceback stays alive, as it does at a prompt.
    with pytest.raises(xg.Error, match="sample 1") as caught:
        xg.quantize(mlp(), "int8", given())
    assert sys.stderr is screen, caught.value
    assert capsys.readouterr().out == "reading a sample\n"
