"""Networks in bfloat16 and in bytes, on data for which every rounding is known."""

import numpy as np
import pytest
from devices import CPUS
from guard_pages import run_guarded

import xgraph as xg

pytestmark = pytest.mark.parametrize("cpu", CPUS, ids=str)


def _whole_number_network(rng):
    """Every tensor holds small integers, which bfloat16 stores exactly."""

    def conv(x, outputs, kernel=1, groups=1, **options):
        shape = outputs, kernel, kernel, x.shape[3] // groups
        weights = rng.choice([-1, 1], shape) * (rng.random(shape) < 6 / np.prod(shape[1:]))
        bias = rng.integers(-2, 3, outputs).astype(np.float32)
        return x.conv2d(weights.astype(np.float32), bias, groups=groups, padding="same", **options)

    def channels():
        return int(rng.choice([2, 6, 16, 17, 24, 32, 40, 64, 98, 288]))

    b, width = xg.Builder(), int(rng.choice([1, 5, 7, 13, 14, 17, 33, 56, 257]))
    x = b.input("x", (rng.integers(1, 3), rng.integers(1, 2 + 500 // width), width, channels()))
    image = rng.integers(-3, 4, x.shape).astype(np.float32)
    for _ in range(4):
        depth, kernel = x.shape[3], int(rng.choice([1, 1, 3]))
        inner = conv(x, channels(), kernel).clamp(0, 6)
        match rng.integers(6):
            case 0:
                x = conv(inner, channels(), 3, stride=2)
            case 1:
                x = conv(conv(inner, inner.shape[3], 3, inner.shape[3]).clamp(0, 6), depth) + x
            case 2:
                x = inner.concat(conv(x, 6, 3, dilation=2), axis=3)
            case 3:
                x = conv(inner * inner[:, :1, :1], depth) - x
            case 4:
                x = conv(conv(inner, 12).clamp(-4, 4), 40, 3, groups=2)
            case _:
                x = conv(inner, depth, kernel) + x
        x = x.clamp(-8, 8)
    return b.output("y", conv(x, 9)).build(), image


@pytest.mark.parametrize("seed", range(40))
def test_bfloat16_is_exact_on_small_integers(cpu, seed):
    graph, image = _whole_number_network(np.random.default_rng(seed))
    expected = xg.Session(graph, device="reference")(image)
    assert expected.std() > 0
    for threads in 1, 3:
        session = cpu(graph, precision="bfloat16", threads=threads)
        (result,) = run_guarded(session, graph, [image], [expected], at_end=threads == 1)
        # Winograd's algorithm is not exact.
        np.testing.assert_allclose(result, expected, atol=0.1)


def test_a_residual_that_is_read_again_is_not_overwritten(cpu):
    rng, b = np.random.default_rng(0), xg.Builder()
    w, data = rng.integers(-2, 3, (2, 24, 24)).astype(np.float32)
    first = b.input("x", data.shape) @ w
    second = (first @ w).relu() @ w + first
    third = (second @ w).relu() @ w + second
    graph = b.output("y", third.clamp(-99, 99) @ w + first).build()
    np.testing.assert_array_equal(cpu(graph)(data), xg.Session(graph, device="reference")(data))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    "scales", [(1, 1, 2), (0.3, 0.1, 0.6), (0.0137, 0.0291, 0.0333), (1e-30, 1, 1e-9)]
)
def test_every_pair_of_bytes_adds_as_in_float32(cpu, dtype, scales):
    every = np.arange(256).astype(dtype)
    left, right = (np.ascontiguousarray(a.reshape(-1, 32)) for a in np.meshgrid(every, every))
    (first, second, third), b = (xg.Quant(scale, 7) for scale in scales), xg.Builder()
    identity = b.constant(np.eye(32, dtype=np.int8), quant=xg.Quant(1))
    x = b.input("x", left.shape, dtype, quant=first).fully_connected(identity, quant=first)
    y = x.add(b.input("y", right.shape, dtype, quant=second), quant=third)
    a, c, out = np.float32(scales)
    total = ((left - np.float32(7)) * a + (right - np.float32(7)) * c) / out
    expected = (np.rint(total) + 7).clip(every.min(), every.max())
    np.testing.assert_array_equal(cpu(b.output("z", y).build())(left, right), expected)


def _convolves_exactly(cpu, image, weights, zero_points, groups=1, scale=7e-4):
    """`zero_points` are those of the image, the weights and the result."""
    (before, zero, after), b, scale = zero_points, xg.Builder(), np.float32(scale)
    x = b.input("x", image.shape, image.dtype, quant=xg.Quant(1, before))
    constant = b.constant(weights, quant=xg.Quant(scale, zero))
    graph = b.output("y", x.conv2d(constant, groups=groups, quant=xg.Quant(1, after))).build()
    windows = np.lib.stride_tricks.sliding_window_view(image, weights.shape[1:3], (1, 2))
    terms = "nhwcyx,oyxc->nhwo" if groups == 1 else "nhwoyx,oyxc->nhwo"
    sums = np.einsum(terms, windows - np.int64(before), weights - np.int64(zero))
    limits = np.iinfo(image.dtype)
    expected = (np.rint(sums.astype(np.float32) * scale) + after).clip(limits.min, limits.max)
    np.testing.assert_array_equal(cpu(graph)(image), expected)


@pytest.mark.parametrize("zero_point", [0, 128, 255])
@pytest.mark.parametrize("scale", [1e-3, 1e6])
@pytest.mark.parametrize(("channels", "kernel"), [(8, 3), (30, 5), (70, 3), (100, 2)])
def test_depthwise_bytes_at_their_extremes(cpu, zero_point, scale, channels, kernel):
    rng = np.random.default_rng(channels)
    image, weights = (
        rng.choice([0, 1, 128, 255], shape).astype(np.uint8)
        for shape in ((2, 6, 9, channels), (channels, kernel, kernel, 1))
    )
    _convolves_exactly(cpu, image, weights, (200, zero_point, 100), channels, scale)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(24, 1, 1, 2300), (40, 3, 3, 44), (7, 3, 3, 3)])
def test_pairs_of_weights_on_both_sides_of_what_16_bits_hold(cpu, dtype, shape):
    """255 times two neighbouring weights fits only if they add up to at most 128 in size."""
    rng, limits = np.random.default_rng(shape), np.iinfo(dtype)
    weights = rng.choice([-64, 0, 64], shape, p=[0.45, 0.1, 0.45])
    for rare in 65, -65, 127, -128:
        weights[rng.random(shape) < 0.002] = rare
    image = np.where(rng.random((1, 9, 9, shape[3])) < 0.9, limits.max, limits.min).astype(dtype)
    b, padding = xg.Builder(), shape[1] // 2
    x = b.input("x", image.shape, dtype, quant=xg.Quant(1))
    y = x.conv2d(b.constant(weights.astype(np.int8), quant=xg.Quant(1)), padding=padding)
    padded = np.pad(image[0].astype(int), [(padding, padding)] * 2 + [(0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, shape[1:])[:, :, 0]
    expected = np.einsum("yxijc,oijc->yxo", windows, weights)
    np.testing.assert_array_equal(cpu(b.output("y", y).build())(image)[0], expected)


@pytest.mark.parametrize("kernel", [2, 3, 5])
def test_depthwise_weights_of_which_few_exceed_a_byte(cpu, kernel):
    """Each panel has one in another row, and the last has none."""
    rng, channels = np.random.default_rng(kernel), 64 * kernel + 20
    weights = rng.integers(0, 220, (channels, kernel, kernel, 1), np.uint8)
    for row in range(kernel):
        weights[64 * row + rng.integers(64), row, rng.integers(kernel)] = 255
    image = rng.integers(0, 256, (1, 7, 9, channels), np.uint8)
    _convolves_exactly(cpu, image, weights, (0, 100, 0), groups=channels)


@pytest.mark.parametrize(
    ("dtype", "zero_points"),
    [
        (np.uint8, (0, 128, 0)),
        (np.uint8, (9, 120, 0)),
        (np.int8, (-128, 0, -128)),
        (np.int8, (5, -3, 7)),
    ],
)
@pytest.mark.parametrize(
    "shape", [(16, 1, 1, 12), (96, 3, 3, 3), (112, 1, 1, 70), (64, 1, 1, 2100)]
)
def test_whole_vectors_of_bytes_saturate(cpu, dtype, zero_points, shape):
    rng = np.random.default_rng(shape)
    for width in 3, 7, 8:
        image, weights = (
            rng.integers(0, 256, size).astype(dtype) for size in ((1, 7, width, shape[3]), shape)
        )
        _convolves_exactly(cpu, image, weights, zero_points)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("channels", [7, 64, 150])
def test_a_table_gives_what_the_program_gives(cpu, dtype, channels):
    b, quant = xg.Builder(), xg.Quant(0.05, 100)
    x = b.input("x", ("rows", channels + 3), dtype, quant=quant)[:, 1:-2]
    y = x.multiply(x.sigmoid(quant=xg.Quant(1 / 256)), quant=xg.Quant(0.03, 20))
    session = cpu(b.output("y", y).build())
    data = np.random.default_rng(0).integers(0, 256, (1000, channels + 3)).astype(dtype)
    assert any("look_up" in step.kernel for step in session.prepare({"x": data})[0].steps())
    by_program = np.concatenate([session(rows) for rows in np.split(data, 50)])
    np.testing.assert_array_equal(session(data), by_program)


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("channels", [1, 7, 32, 58, 131])
def test_a_channel_shuffle_of_bytes(cpu, groups, channels):
    data = np.random.default_rng(0).integers(0, 256, (5, groups, channels), np.uint8)
    b = xg.Builder()
    session = cpu(b.output("y", b.input("x", data.shape, np.uint8).swapaxes(1, 2)).build())
    expected = data.swapaxes(1, 2).copy()
    (result,) = run_guarded(session, session.graph, [data], [expected], at_end=True)
    np.testing.assert_array_equal(result, expected)
