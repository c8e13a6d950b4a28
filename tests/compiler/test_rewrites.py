"""Rewrites keep a graph's results, recognize what they should, and leave near misses alone."""

import contextlib
import math
import random
from collections import Counter

import numpy as np
import pytest
import random_graphs
from devices import REFERENCE
from fuzz import failure
from promises import assert_kept, expect
from sketch import Sketch, graph_of

import xgraph as xg
from xgraph.compiler.rewrite.optimize import optimized
from xgraph.compiler.rewrite.simplify import simplify


def data(*shape):
    return Sketch(shape).data(shape)


def run(graph, arrays):
    return [expected.array for expected in expect(graph, arrays)]


def ops_after(rewrite, function, *arrays):
    """The ops that the rewrite leaves, once its results are checked."""
    graph = graph_of(function, *arrays)
    rewritten = rewrite(graph)
    assert_kept(run(rewritten, arrays), expect(graph, arrays))
    return Counter(node.op.name for node in rewritten.nodes)


@pytest.mark.parametrize("rewrite", [optimized, simplify])
def test_random_graphs_keep_their_results(rewrite):
    def device(graph):
        return REFERENCE(rewrite(graph))

    problems = {seed: failure(device, {}, *random_graphs.generate(seed)) for seed in range(150)}
    assert {seed: problem for seed, problem in problems.items() if problem} == {}


def _rearrangement(rng, x, earlier):
    axis = rng.randrange(x.ndim)
    part = (slice(None),) * axis
    alike = rng.choice([v for v in earlier if v.dims == x.dims])
    ones = [rng.choice([1, n]) if isinstance(n, int) else 1 for n in x.dims[axis:]]
    return rng.choice(
        [
            *[lambda: x.transpose(rng.sample(range(x.ndim), x.ndim))] * 5,
            *[lambda: x.fuse_dims(axis, rng.randint(2, 3))] * 2,
            lambda: x.split_dim(axis, rng.choice([(2, -1), (-1, 2), (3, -1)])),
            lambda: x.reshape(rng.sample(x.dims, x.ndim)),
            lambda: x.expand_dims(axis),
            lambda: x.expand_dims(axis).broadcast_to((*x.dims[:axis], 2, *x.dims[axis:])),
            lambda: x.squeeze(axis),
            lambda: x[(*part, slice(None, None, rng.choice([-1, 2])))],
            lambda: x.gather(rng.choice([0, [0, -1], [[0], [-1]]]), axis),
            lambda: x.pad([(rng.randint(0, 1), rng.randint(0, 1)) for _ in x.dims], 3),
            lambda: x.concatenate(alike, axis=axis),
            lambda: x * data(*ones) - alike,
            lambda: x - x.max(axis, keepdims=True),
            lambda: x.sum(axis),
            lambda: x.argmax(axis, keepdims=rng.random() < 0.5).astype(np.float32),
            lambda: x.cumsum(axis),
            lambda: x.softmax(axis),
        ]
    )()


def test_transposes_sink_through_any_rearrangement():
    for seed in range(600):
        rng, b = random.Random(seed), xg.Builder()
        shape = rng.choices([1, 2, 3, 4, 6], k=rng.randint(2, 4))
        values = [b.input("x", [f"n{i}" if rng.random() < 0.2 else n for i, n in enumerate(shape)])]
        while len(values) < 8:
            with contextlib.suppress(xg.Error):
                if (value := _rearrangement(rng, values[-1], values)).ndim:
                    values.append(value)
        graph = b.output("y", values[-1]).output("z", rng.choice(values)).build()
        try:
            expectations = expect(graph, [data(*shape)])
        except xg.Error:  # These sizes do not suit a dynamic reshape.
            continue
        assert_kept(run(optimized(simplify(graph)), [data(*shape)]), expectations)


def conv(x, seed=0, **options):
    return x.conv2d(Sketch(seed).data((4, 3, 3, 4)), **options)


IMAGE, ROWS, VECTOR = data(2, 5, 6, 4), data(3, 5, 8), data(8)


def test_scales_offsets_and_padding_fold_into_a_convolution():
    def function(x):
        return conv(x.pad([(0, 0), (1, 2), (0, 1), (0, 0)])) * data(4) + data(1, 4)

    assert ops_after(optimized, function, IMAGE) == {"conv2d": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: conv(x.pad([(0, 0), (1, 1), (1, 1), (0, 0)], 1)),
        lambda x: conv(x.pad([(1, 0), (1, 1), (1, 1), (0, 0)])),
        lambda x: conv(x) * data(4, 1),
        lambda x: conv(x) * np.float32(1e30),
        lambda x: conv(x) + data(1, 1, 1, 1, 4),
    ],
)
def test_what_would_change_a_convolution_stays_apart(function):
    assert ops_after(optimized, function, IMAGE).total() == 2


def test_a_layer_that_is_read_twice_is_not_changed():
    def function(x):
        y = conv(x)
        return y * data(4) + y.relu()

    assert ops_after(optimized, function, IMAGE)["conv2d"] == 1


def test_a_broadcast_constant_is_not_made_large():
    def function(x):
        return x + x.lift(data(1000, 1)) * data(1, 1000)

    assert ops_after(optimized, function, data(1)) == {"multiply": 1, "add": 1}


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + cubic * x**3)).tanh())


def layer_norm(x, axis=-1, center=-1):
    centered = x - x.mean(center, keepdims=True)
    return centered / ((centered * centered).mean(axis, keepdims=True) + 1e-5).sqrt()


def softmax(x, axis):
    powers = (x - x.max(-1, keepdims=True)).exp()
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", lambda x: x.sigmoid() * x),
        ("gelu", lambda x: x * ((x / math.sqrt(2)).erf() + 1) * 0.5),
        ("gelu", lambda x: (x * 0.5) * (1 + (x * math.sqrt(0.5)).erf())),
        ("gelu", lambda x: x * (0.5 + 0.5 * (x * 0.707107).erf())),
        ("approx_gelu", tanh_gelu),
        ("approx_gelu", lambda x: x / 2 * (1 + (x * 0.7978846 * (1 + 0.044715 * x * x)).tanh())),
        ("hardswish", lambda x: x * (x + 3).relu6() / 6),
        ("hardswish", lambda x: x * ((x + 3).relu6() / 6)),
        ("layer_norm", lambda x: layer_norm(x) * VECTOR + VECTOR[::-1]),
        ("rms_norm", lambda x: VECTOR * (x * (1 / ((x**2).mean(2, keepdims=True) + 1e-6).sqrt()))),
        ("softmax", lambda x: softmax(x, -1)),
    ],
)
def test_a_function_that_is_spelled_out_becomes_one_op(name, function):
    assert ops_after(simplify, function, ROWS) == {name: 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (x * 1.702).sigmoid(),
        lambda x: x * (-x).sigmoid(),
        lambda x: x * ((x / 1.41).erf() + 1) * 0.5,
        lambda x: tanh_gelu(x, cubic=0.04),
        lambda x: x * (x + 3).clip(0, 5) / 6,
        lambda x: layer_norm(x, axis=1, center=1),
        lambda x: layer_norm(x, center=1),
        lambda x: softmax(x, 1),
    ],
)
def test_a_near_miss_is_not_taken_for_the_function(function):
    fused = {"silu", "gelu", "approx_gelu", "hardswish", "layer_norm", "softmax"}
    assert not fused & set(ops_after(simplify, function, ROWS))


HEADS = [Sketch(seed).data((2, 3, 5, 4)) for seed in range(3)]
MASK, ALLOWED = data(2, 1, 1, 5), np.tri(5, dtype=bool)


@pytest.mark.parametrize(
    ("fused", "adjust"),
    [
        (True, lambda scores: scores),
        (True, lambda scores: MASK + scores / 2),
        (True, lambda scores: (scores + MASK) * 0.3 + data(3, 5, 5)),
        (True, lambda scores: scores.lift(ALLOWED).where(scores, -math.inf)),
        (True, lambda scores: scores.lift(~ALLOWED).where(-3e38, scores * 0.5)),
        (True, lambda scores: scores.lift(ALLOWED).where(scores, -1.0)),
        (True, lambda scores: scores * np.float32([1, 9, 0.5]).reshape(3, 1, 1) + MASK),
        (True, lambda scores: (scores.fuse_dims(0, 2) + data(6, 1, 5)).reshape(scores.dims) + MASK),
        (
            True,
            lambda scores: ((scores + MASK).reshape(3, 2, 5, 5) + data(2, 5, 5)).reshape(
                2, 3, 5, 5
            ),
        ),
        (False, lambda scores: scores * np.float32([1, 0, 2]).reshape(3, 1, 1)),
        (False, lambda scores: (scores.reshape(2, 3, 25) + data(25)).reshape(scores.dims)),
        (False, lambda scores: scores * MASK),
        (False, lambda scores: scores + scores.tanh()),
    ],
)
def test_attention(fused, adjust):
    def function(q, k, v):
        return adjust(q * 0.7 @ (k.swapaxes(2, 3) * 0.9)).softmax() @ v

    assert ops_after(simplify, function, *HEADS)["attention"] == fused


@pytest.mark.parametrize("guarded", [False, True])
def test_attention_through_products_with_one_batch_axis(guarded):
    def function(q, k, v):
        scores = (q.fuse_dims(0, 2) @ k.fuse_dims(0, 2).swapaxes(1, 2)).reshape(2, 3, 5, 5)
        if guarded:
            scores += np.where(np.tri(5, k=-1), 0, -np.inf).astype(np.float32)
            blind = (scores == -math.inf).all(-1, keepdims=True)
            weights = blind.where(0, scores.softmax()).fuse_dims(0, 2)
        else:
            weights = (scores + MASK).fuse_dims(0, 2).softmax()
        return (weights @ v.fuse_dims(0, 2)).reshape(v.shape)

    assert ops_after(simplify, function, *HEADS) == {"attention": 1}


def test_attention_within_windows_of_heads():
    def function(q, k, v):
        return (q @ k.swapaxes(3, 4) + data(3, 1, 5, 5)).softmax() @ v

    arrays = (Sketch(seed).data((2, 3, 2, 5, 4)) for seed in range(3))
    assert ops_after(simplify, function, *arrays)["attention"] == 1


def test_attention_weights_that_are_an_output_are_kept():
    def function(q, k, v):
        weights = (q @ k.swapaxes(2, 3)).softmax()
        return [weights @ v, weights]

    assert ops_after(simplify, function, *HEADS)["softmax"] == 1


def test_attention_whose_mask_is_broadcast_to_sizes_of_another_name():
    b = xg.Builder()
    q, k, v = (b.input(name, (2, 3, "n", 4)) for name in "qkv")
    mask = b.input("mask", (2, 1, "m", 1))
    scores = q @ k.swapaxes(2, 3) + mask.broadcast_to((2, 1, "m", "m"))
    graph, arrays = b.output("y", scores.softmax() @ v).build(), [*HEADS, data(2, 1, 5, 1)]
    assert "attention" in [node.op.name for node in simplify(graph).nodes]
    assert_kept(run(simplify(graph), arrays), expect(graph, arrays))


def test_attention_whose_one_key_is_broadcast_by_the_mask():
    def function(q, k, v):
        return (q @ k[:, :, :1].swapaxes(2, 3) + MASK).softmax() @ v

    assert ops_after(simplify, function, *HEADS)["attention"] == 1


def test_the_scale_of_attention_ends_in_the_weights_of_the_query():
    def function(x):
        q, k, v = (x.fully_connected(Sketch(i).data((8, 8))) for i in range(3))
        q, k, v = (part.split_dim(2, (2, 4)).swapaxes(1, 2) for part in (q, k, v))
        return ((q * 0.3) @ (k.swapaxes(2, 3) * 0.3)).softmax() @ v

    ops = ops_after(simplify, function, ROWS)
    assert (ops["attention"], ops["multiply"]) == (1, 0)


@pytest.mark.parametrize(
    ("fused", "parts"),
    [
        (True, lambda x: (-x[..., 4:], x[..., :4])),
        (False, lambda x: (-x[..., :4], x[..., 4:])),
        (False, lambda x: (x[..., 4:], -x[..., :4])),
        (False, lambda x: (-x[..., 3:], x[..., :3])),
        (False, lambda x: (-x[..., 4:], x[..., ::2])),
        (False, lambda x: (-x[::-1, :, 4:], x[..., :4])),
    ],
)
def test_rotary_embedding_needs_no_concatenation(fused, parts):
    def function(x, cos, sin):
        first, second = parts(x)
        return sin * first.concatenate(second, axis=2) + x * cos

    ops = ops_after(simplify, function, ROWS, data(5, 8), data(1, 5, 8))
    assert ("concatenate" not in ops) == fused


def test_a_channel_shuffle_costs_one_transpose():
    def function(x):
        first = conv(x).transpose(0, 3, 1, 2)
        shuffled = first.split_dim(1, (2, 2)).swapaxes(1, 2).fuse_dims(1, 2)
        return conv(shuffled.transpose(0, 2, 3, 1), 1)

    assert ops_after(simplify, function, IMAGE)["transpose"] == 1


@pytest.mark.parametrize(("zero_point", "clamps"), [(-128, 0), (0, 1)])
def test_a_clamp_between_quantized_ops_is_kept_only_if_it_matters(zero_point, clamps):
    stored = np.arange(-64, 64, dtype=np.int8).reshape(16, 8)

    def function(x):
        weights = x.lift(stored, quant=xg.Quant(np.full(16, 2.0**-6), axis=0)).dequantize()
        rounded = x.quantize(xg.Quant(2.0**-5)).dequantize()
        return (rounded @ weights.T).relu().quantize(xg.Quant(2.0**-4, zero_point))

    ops = ops_after(simplify, function, ROWS)
    assert ops == Counter(quantize=1, fully_connected=1, clamp=clamps)


def test_a_batch_norm_and_an_activation_reach_a_layer_through_reshapes():
    def function(x):
        flat = x.fully_connected(data(6, 8)).fuse_dims(0, 2)
        return (flat * data(6) + data(1, 6)).reshape(3, 5, 6).silu()

    assert ops_after(simplify, function, ROWS) == {"fully_connected": 1, "silu": 1}


def test_a_batch_norm_reaches_the_convolutions_of_a_concatenation():
    def function(x):
        return conv(x).concatenate(conv(x, 1), axis=3) * data(8) + data(1, 8)

    assert ops_after(simplify, function, IMAGE) == {"conv2d": 2, "concatenate": 1}


def test_a_residual_stays_in_the_layout_of_its_layers():
    def function(x):
        x = x.transpose(2, 1, 0)
        for seed in range(3):
            x = x + x.layer_norm().fully_connected(Sketch(seed).data((3, 3)))
        return x

    assert ops_after(simplify, function, ROWS)["transpose"] == 1


def test_patches_of_a_channels_first_image_cost_one_transpose():
    def function(x):
        patches = x.transpose(0, 3, 1, 2).reshape(2 * 5 * 3, 2, 2, 2).swapaxes(1, 2)
        return patches.reshape(2, 5, 6, 4).swapaxes(1, 3).reshape(8, 6, 5)

    assert ops_after(simplify, function, data(2, 6, 4, 5))["transpose"] == 1
