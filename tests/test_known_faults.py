"""Kinds of wrong result that other runtimes have shipped, each with its right value."""

import numpy as np
import pytest
from devices import CPUS
from op_cases.table import TAILS
from promises import WHOLE_MODEL, check, results_of
from sketch import Sketch, evaluate, graph_of

import xgraph as xg

close, equal = np.testing.assert_allclose, np.testing.assert_array_equal
UNIT = xg.Quant(1)


def floats(*numbers):
    return np.array(numbers, "f")


def constant(array, quant):
    return xg.Builder().constant(array, quant=quant)


@pytest.mark.parametrize(
    "shapes", [[(1, 2, 1), (2, 2, 2)], [(8, 32, 900, 4), (8, 1, 900, 4)], [(), ()], [(), (3,)]]
)
def test_broadcasting(device, shapes):
    x, y = map(Sketch(0).data, shapes)
    results = evaluate(device, lambda x, y: [x - y, y - x, x * y], x, y)
    for result, expected in zip(results, [x - y, y - x, x * y], strict=True):
        equal(result, expected, strict=True)


def test_an_empty_sum_is_zero_in_a_used_arena(device):
    b = xg.Builder()
    product = b.input("x", ("m", "k")) @ b.input("y", ("k", 16))
    session = device(b.output("z", product.T.cumsum(0)).build())
    assert session(np.ones((16, 5), "f"), np.ones((5, 16), "f")).all()
    equal(session(np.ones((16, 0), "f"), np.ones((0, 16), "f")), np.zeros((16, 16), "f"))
    assert session(np.ones((0, 5), "f"), np.ones((5, 16), "f")).shape == (16, 0)


def test_a_new_size_gives_what_a_fresh_session_gives(device):
    t = Sketch(0)
    graph = t.build(t.builder.input("x", ("m", 16)) @ t.data((16, 24)))
    session = device(graph)
    for rows in 10, 1, 3, 64, 10:
        x = t.data((rows, 16))
        equal(session(x), device(graph)(x))


def test_ceil_mode_makes_no_window_of_padding_alone(device):
    x = Sketch(0).data((1, 6, 5, 2))
    result = evaluate(device, lambda x: x.max_pool2d(3, stride=3, padding=1, ceil_mode=True), x)
    assert result.shape == (1, 3, 2, 2)
    assert np.isfinite(result).all()


def test_dilated_depthwise(device):
    def blur(x):
        return x.depthwise_conv2d(np.full((1, 3, 3, 1), 1 / 9, "f"), [1], dilation=2, padding=2)

    result = evaluate(device, blur, np.ones((1, 5, 5, 1), "f"))[0, :, :, 0]
    close(result[2, 2], 2, 1e-6)
    close(result[::4, ::4], 1 + 4 / 9, 1e-6)


def test_channel_multiplier(device):
    x, filter = map(Sketch(0).data, [(1, 4, 5, 3), (96, 3, 3, 1)])
    expected = np.empty((1, 2, 3, 96))
    for row, column, out in np.ndindex(2, 3, 96):
        seen = x[0, row : row + 3, column : column + 3, out // 32]
        expected[0, row, column, out] = (seen * filter[out, :, :, 0]).sum()
    close(evaluate(device, lambda x: x.depthwise_conv2d(filter), x), expected, atol=1e-5)


def test_same_padding(device):
    def layers(x):
        return [
            x.conv2d(np.ones((1, 3, 3, 1), "f"), dilation=2, padding="same"),
            x.conv2d(np.ones((1, 32, 1, 1), "f"), padding="same"),
            x[:, :2, :2].conv_transpose2d(np.ones((1, 2, 2, 1), "f"), padding="same"),
        ]

    dilated, tall, transposed = evaluate(device, layers, np.ones((1, 40, 7, 1), "f"))
    assert dilated.shape == tall.shape == (1, 40, 7, 1)
    assert (tall[0, 0, 0, 0], tall[0, -1, 0, 0]) == (32 - 15, 32 - 16)
    equal(transposed[0, :, :, 0], [[1, 2], [2, 4]])


def test_a_clamp_is_not_fused_into_a_value_that_is_used_again(device):
    def twice(x):
        p = x.conv2d(floats(-2, 3).reshape(2, 1, 1, 1))
        return p + p.relu()

    equal(evaluate(device, twice, np.ones((1, 1, 1, 1), "f")).ravel(), [-2, 6])


def _network(t):
    x = t.input((1, 10, 10, 8))
    y = (t.conv(x.pad(((0, 0), (1, 1), (1, 1), (0, 0))), 16, 3) * t.data(16) + 1).relu6()
    y = t.conv(y, 16, 3, groups=16, padding=1)
    y = (t.conv(y * y.sigmoid(), 8) + x).reshape(1, 1, 100, 8).layer_norm()
    return (y @ y.swapaxes(2, 3) * 0.3).softmax() @ y


def test_making_a_value_an_output_changes_nothing_else(device):
    t = Sketch(0)
    graph = t.build(_network(t))
    alone = device(graph)(*t.arrays)
    for index in range(0, len(graph.values), 5 if device.sampled else 1):
        t = Sketch(0)
        last = _network(t)
        value = t.build(last).values[index]
        both = t.builder.output("also", value).output("again", value).build()
        result, also, again = results_of(device(both), t.arrays)
        close(result, alone, atol=1e-5)
        equal(also, again)
        assert not np.shares_memory(also, again)
        assert not np.shares_memory(also, t.arrays[0] if value.data is None else value.data)


def test_every_value_as_an_output(device):
    t = Sketch(0)
    for index, value in enumerate(t.build(_network(t)).values):
        t.builder.output(f"v{index}", value)
    check(device, t.builder.build(), t.arrays, WHOLE_MODEL)


def test_one_nan_at_each_position(device):
    b = xg.Builder()
    x = b.input("x", ("n", "n"))
    columns = x.expand_dims((0, 2)).pad(((0, 0), (0, 1), (0, 0), (0, 0)), 1)
    rows = x.expand_dims((1, 3)).pad(((0, 0), (0, 0), (0, 64), (0, 0)), 1)
    pointwise = [x.relu(), x.clip(-1, 1), x.maximum(0), b.maximum(0, x), x.minimum(0)]
    pointwise.append(columns.max_pool2d((2, 1), stride=1)[0, :, 0])
    reduced = [x.max(0), x.max(1), x.min(1), rows.max_pool2d((1, 65))[:, 0, 0, 0]]
    for index, value in enumerate(pointwise + reduced):
        b.output(str(index), value)
    session = device(b.build())
    for n in TAILS[::32] if device.sampled else TAILS:
        diagonal = np.eye(n, dtype=bool)
        results = [np.isnan(y) for y in session(np.where(diagonal, np.nan, 2).astype("f"))]
        for result in results[:5]:
            equal(result, diagonal)
        equal(results[5], diagonal | np.eye(n, k=1, dtype=bool))
        assert all(result.all() for result in results[6:])


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_convolution_never_hides_a_non_finite_input(device, kernel, bad):
    t = Sketch(0)
    graph = t.build(t.conv(t.input((1, 24, 24, 64)), 64, kernel, padding="same").maximum(-np.inf))
    (x,) = t.arrays
    x[0, 9, 14, 5] = bad
    finite = np.isfinite(device(graph)(x)[0])
    assert not finite[9 - kernel // 2 : 10 + kernel // 2, 14 - kernel // 2 : 15 + kernel // 2].any()
    assert finite[18:].all()


def test_a_fused_clamp_keeps_nan(device):
    def layers(x):
        ones = np.ones((20, 1, 1, 20), "f")
        return [x.conv2d(ones).relu(), x.depthwise_conv2d(ones[..., :1]).relu6()]

    for result in evaluate(device, layers, np.full((1, 3, 3, 20), np.nan, "f")):
        assert np.isnan(result).all()


def test_activations_of_large_numbers(device):
    for gelu in evaluate(device, lambda x: [x.gelu(), x.approx_gelu()], floats(-13.24, 20.625)):
        close(gelu, [0, 20.625], 1e-6, 1e-7)
    close(evaluate(device, xg.Value.sigmoid, floats(5e29, -5e29)), [1, 0], 0, 1e-30)
    names = ["tanh", "erf", "silu", "gelu", "approx_gelu", "softplus", "hardswish", "elu"]
    huge = floats(3e38, 1e20, 1e13, 89, -89, -1e13, -1e20, -3e38)
    results = evaluate(device, lambda x: [getattr(x, name)() for name in names], huge)
    assert [name for name, y in zip(names, results, strict=True) if not np.isfinite(y).all()] == []


def test_softmax_extremes(device):
    x = np.array([[0, -np.inf], [-1000, -1000], [3e38, -3e38]], "f")
    close(evaluate(device, xg.Value.softmax, x), [[1, 0], [0.5, 0.5], [1, 0]], 1e-6, 1e-30)


def test_layer_norm_far_from_zero(device):
    result = evaluate(device, xg.Value.layer_norm, floats(40000, 40001, 40002, 40003))
    close(result, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    equal(evaluate(device, xg.Value.layer_norm, np.full(256, 1234, "f")), 0)


def test_nothing_is_narrowed_unasked(device):
    plane = np.full((1, 256, 256, 1), 2, "float16")
    for mean in evaluate(device, lambda x: [x.global_avg_pool2d(), x.avg_pool2d(256)], plane):
        assert mean.item() == 2
    assert evaluate(device, xg.Value.copy, floats(70000)) == 70000


def test_tiny_weights_leave_the_callers_floating_point_mode_alone(device):
    weights = np.full((64, 64), 1e-40, "f")
    result = evaluate(device, lambda x: x.fully_connected(weights), np.ones((64, 64), "f"))
    assert ((result >= 0) & (result < 1e-38)).all()
    assert (weights * np.float32(0.5)).view("int32").all()


@pytest.mark.parametrize("cpu", CPUS, ids=str)
def test_subnormal_weights_count_as_zero_and_so_cost_nothing_extra(cpu):
    weights = np.full((256, 256), 1e-40, "f")
    x = np.ones((256, 256), "f")
    assert not evaluate(cpu, lambda x: x.fully_connected(weights), x, threads=2).any()


@pytest.mark.parametrize(("weight", "total"), [(127, 2_072_640), (-128, -2_088_960)])
def test_no_sixteen_bit_saturation(device, weight, total):
    t = Sketch(0)
    x = t.feed(np.full((1, 8, 8, 64), 255, "uint8"), UNIT)

    def weights(*shape):
        return constant(np.full(shape, weight, "int8"), UNIT)

    products = [
        x.fully_connected(weights(3, 64)),
        x.conv2d(weights(3, 1, 1, 64)),
        x @ weights(64, 3),
    ]
    graph = t.build([*products, x.depthwise_conv2d(weights(64, 8, 8, 1))])
    for result in device(graph)(*t.arrays):
        equal(result, total)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 101)])
def test_quantization_rounds_ties_to_even_and_saturates(device, dtype, zero):
    x = floats(0.5, 1.5, 2.5, -0.5, -2.5, 1e30, -1e30, np.inf, -np.inf)
    rounded = [n + zero for n in (0, 2, 2, 0, -2)]
    bounds = [np.iinfo(dtype).max, np.iinfo(dtype).min]
    equal(evaluate(device, lambda x: x.quantize(xg.Quant(1, zero), dtype), x), rounded + bounds * 2)


@pytest.mark.parametrize(
    ("product", "bias", "scale", "expected"),
    [
        (84, 7900, 0.00144027, 11),
        (5, 0, 0.5, 2),
        (-7, 0, 0.5, -4),
        (100, 0, 1e30, 127),
        (100, 2**31 - 1, 2**-25, 64),
    ],
)
def test_requantization_rounds_once(device, product, bias, scale, expected):
    t = Sketch(0)
    x = t.feed(np.full((1, 1, 1, 2), product, "int8"), xg.Quant(scale))
    weights, biases = np.eye(2, dtype="int8"), np.full(2, bias, "int32")
    layers = [
        x.fully_connected(constant(weights, UNIT), biases, quant=UNIT),
        x.conv2d(constant(weights.reshape(2, 1, 1, 2), UNIT), biases, quant=UNIT),
        x.depthwise_conv2d(constant(np.ones((2, 1, 1, 1), "int8"), UNIT), biases, quant=UNIT),
    ]
    for result in device(t.build(layers))(*t.arrays):
        equal(result, expected)


def test_a_bias_that_dwarfs_its_channels_weights(device):
    t = Sketch(0)
    x = t.feed(np.full((1, 2), 10, "int8"), UNIT)
    weights = constant(np.ones((2, 2), "int8"), xg.Quant([1, 1e-12], axis=0))
    graph = t.build(x.fully_connected(weights, floats(1, 5), quant=UNIT))
    equal(device(graph)(*t.arrays), [[21, 5]])


@pytest.mark.parametrize("scheme", ["dyn_w8", "dyn_w4b32"])
def test_dynamic_quantization_of_zeros_gives_the_bias_and_nan_stays(device, scheme):
    t = Sketch(0)
    y = t.dense(t.activations((3, 64), scheme), 9, scheme)
    (x,) = t.arrays
    x[1], x[2, 40] = 0, np.nan
    result = device(t.build(y))(x)
    equal(result[1], y.inputs[2].data)
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[2]).all()


@pytest.mark.parametrize(
    ("stored", "scale", "expected"),
    [
        ([1, 10, 3, 200, 5], 10000, [0, 0, 0, 255, 0]),
        ([1, 10, 3, 20, 5], 0.1, [20, 49, 24, 133, 30]),
    ],
)
def test_quantized_softmax(device, tmp_path, stored, scale, expected):
    t = Sketch(0)
    x = t.feed(np.array([stored], "uint8"), xg.Quant(scale, 1))
    graph = t.build(x.softmax(quant=xg.Quant(1 / 255)))
    for cache in None, tmp_path / "cache", tmp_path / "cache":
        equal(device(graph, cache=cache)(*t.arrays), [expected])


@pytest.mark.parametrize("op", ["take", "take_along_axis"])
@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_is_an_error(device, op, index):
    x, fine = floats(0, 1, 2, 3, 4), np.array([4, -5])
    session = device(graph_of(lambda x, i: getattr(x, op)(i, 0), x, fine))
    with pytest.raises(xg.Error, match="out of range"):
        session(x, np.array([0, index]))
    equal(session(x, fine), [4, 0])
