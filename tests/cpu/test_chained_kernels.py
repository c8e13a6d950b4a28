"""Kernels that are right alone, in the company of others."""

import numpy as np
import pytest
from devices import CPUS
from promises import assert_kept, check, expect, results_of
from sketch import Sketch

import xgraph as xg

pytestmark = pytest.mark.parametrize("cpu", CPUS, ids=str)


@pytest.mark.parametrize("channels", [64, 96, 144])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_float_product_feeds_depthwise_bytes(cpu, channels, precision):
    t = Sketch(0)
    image = t.feed(t.data((1, 14, 14, 16), "int8", (-3, 3)).astype(np.float32))
    weights = t.data((channels, 1, 1, 16), "int8", (-3, 3)).astype(np.float32)
    x = image.conv2d(weights).quantize(xg.Quant(1, 3), np.int8)
    filters = t.weights((channels, 3, 3, 1), "s8")
    y = x.conv2d(filters, groups=channels, padding="same", quant=xg.Quant(0.5))
    check(cpu, t.build(y), t.arrays, threads=2, precision=precision)


def test_a_clamped_sum_of_bytes_lies_above_a_negative_zero_point(cpu):
    t = Sketch(0)
    x, residual = t.dense(t.input((8, 32), "qint8"), 32, "s8"), t.input((8, 32), "qint8")
    total = (x.dequantize() + residual.dequantize()).clamp(1, 3)
    check(cpu, t.build(total.quantize(xg.Quant(0.02, -10), np.int8)), t.arrays)


def test_the_second_half_of_a_rotation_is_whole_before_it_is_read(cpu):
    t = Sketch(0)
    a, b, cos, sin = (t.input((400, 256)) for _ in range(4))
    y = (a * cos - b * sin).concat((a * sin + b * cos)[::-1], axis=-1)
    check(cpu, t.build(y), t.arrays, threads=1)


def test_a_scale_that_overflows_leaves_zero_at_the_zero_point(cpu):
    t, huge = Sketch(0), xg.Quant(1e20)
    x = t.feed(np.repeat(np.int8([[-1], [0], [1]]), 32, 1), huge)
    weights = t.builder.constant(np.ones((8, 32), np.int8), quant=huge)
    graph = t.build(x.fully_connected(weights, quant=xg.Quant(1, 5)))
    np.testing.assert_array_equal(cpu(graph)(*t.arrays), np.repeat([[-128], [5], [127]], 8, 1))


@pytest.mark.parametrize("size", [(8, 7), (12, 5), (6, 8), (28, 3)])
@pytest.mark.parametrize("threads", [3, 4])
def test_4_bit_weights_repeat_whichever_thread_takes_a_tile(cpu, size, threads):
    t = Sketch(0)
    x = t.conv(t.input((1, *size, 512)), 32, 1, "f32_w4")
    graph = t.build(t.conv(x, 32, 3, groups=32, padding="same"))
    session = cpu(graph, threads=threads)
    assert_kept(results_of(session, t.arrays), expect(graph, t.arrays))
    assert len({session(*t.arrays).tobytes() for _ in range(100)}) == 1


@pytest.mark.parametrize("view", [np.s_[:, :1], np.s_[::-1, 2:]])
def test_a_table_takes_one_strided_channel(cpu, view):
    t = Sketch(0)
    x = t.input((5000, 3), "qint8")
    check(cpu, t.build(x[view].tanh(quant=x.quant)), t.arrays)


def test_unsigned_weights_of_one_input_channel_are_packed(cpu):
    t = Sketch(0)
    x = t.input((1, 8, 14, 64), "quint8")
    check(cpu, t.build(t.conv(x, 576, 3, "u8", groups=64)), t.arrays)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_chain_passes_from_tokens_to_an_image_and_back(cpu, batch, threads):
    t = Sketch(0)
    x = t.input((batch, 57 * 55, 8))
    image = t.dense(x, 96).reshape(batch, 57, 55, 96)
    tokens = t.conv(image, 96, 3, groups=96, padding="same").fuse_dims(1, 2)
    graph = t.build(t.dense(tokens, 8) + x)
    check(cpu, graph, t.arrays, threads=threads)
    feeds = dict(zip([port.name for port in graph.inputs], t.arrays, strict=True))
    assert len(cpu(graph, threads=1).plan(feeds).steps) == 1


@pytest.mark.parametrize("weights", ["f32", "f32_w4"])
def test_a_batch_of_single_pixels(cpu, weights):
    t = Sketch(0)
    x = t.input((9, 1, 1, 512))
    check(cpu, t.build(t.conv(t.conv(x, 320, 1, weights), 512, 1, weights) * x), t.arrays)
