"""A session leaves out work that no result needs, and gives what the graph's own ops give."""

import contextlib
import random

import numpy as np
import pytest
from devices import REFERENCE
from sketch import Sketch, graph_of

import xgraph as xg
from xgraph.compiler.rewrite.optimize import optimized


def data(*shape, seed=0):
    return Sketch(seed).data(shape)


def checked(device, graph, *arrays):
    """The nodes that are left."""
    expected = REFERENCE(graph)(*arrays)
    np.testing.assert_allclose(device(graph)(*arrays), expected, 1e-4, 1e-4)
    return optimized(graph).nodes


def shapes(nodes, op):
    return [node.dims for node in nodes if node.op.name == op]


def block(x, mask):
    heads = x.layer_norm().fully_connected(data(8, 8)).split_dim(2, (2, 4)).swapaxes(1, 2)
    x = x + heads.attention(heads, heads, mask=mask).swapaxes(1, 2).fuse_dims(2, 2)
    return x + x.rms_norm().fully_connected(data(16, 8)).gelu().fully_connected(data(8, 16))


@pytest.mark.parametrize("tokens", [5, "n"])
@pytest.mark.parametrize("token", [0, -1])
def test_the_last_block_computes_only_the_token_that_is_read(native_device, tokens, token):
    b = xg.Builder()
    x, mask = b.input("x", (3, tokens, 8)), b.input("mask", (tokens, tokens))
    graph = b.output("y", block(x, mask)[:, token]).build()
    nodes = checked(native_device, graph, data(3, 5, 8), data(5, 5))
    assert shapes(nodes, "attention") == [(3, 2, 1, 4)]
    assert shapes(nodes, "fully_connected")[1:] == [(3, 1, 16), (3, 1, 8)]


def _rowwise(rng, x, earlier):
    axis = rng.randrange(x.ndim)
    part = rng.choice([slice(1), slice(-1, None), slice(None, None, -2), slice(1, None)])
    return rng.choice(
        [
            lambda: x.fully_connected(data(3, 4)),
            lambda: x.fully_connected(data(4, 4)).tanh(),
            lambda: x.layer_norm(eps=1),
            lambda: x + rng.choice(earlier),
            lambda: x * data(*[n if isinstance(n, int) else 1 for n in x.dims[axis:]]),
            lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.fuse_dims(axis, 2),
            lambda: x.expand_dims(axis),
            lambda: x.cumsum(axis),
            *[lambda: x[(*[slice(None)] * axis, part)]] * 3,
        ]
    )()


def test_slices_of_random_layers():
    for seed in range(300):
        rng, b = random.Random(seed), xg.Builder()
        values = [b.input("x", (rng.choice([3, "n"]), 4, 4))]
        while len(values) < 7:
            with contextlib.suppress(xg.Error):
                values.append(_rowwise(rng, values[-1], values))
        graph = b.output("y", values[-1]).output("z", rng.choice(values)[:1]).build()
        try:
            expected = REFERENCE(graph)(data(3, 4, 4))
        except xg.Error:  # This size does not suit a dynamic broadcast.
            continue
        for ours, theirs in zip(REFERENCE(optimized(graph))(data(3, 4, 4)), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, strict=True)


def spoiled(*shape):
    image = data(*shape)
    image[0, 0, 0, 1], image[0, -1, -1, 2], image[0, -1, -2, 3] = np.nan, np.inf, -np.inf
    return image


@pytest.mark.parametrize("resize", [xg.Value.resize_bilinear, xg.Value.resize_nearest])
def test_a_decoder_convolves_each_image_at_its_own_size(native_device, resize):
    def function(small, large):
        parts = large[..., :2], resize(small, (7, 9)), resize(large, (7, 9))
        joined = parts[0].concatenate(*parts[1:], axis=3)
        return joined.conv2d(data(6, 1, 1, 55), data(6)).relu()

    arrays = spoiled(2, 3, 4, 48), data(2, 7, 9, 5)
    nodes = checked(native_device, graph_of(function, *arrays), *arrays)
    assert sorted(shapes(nodes, "conv2d")) == [(2, 3, 4, 6), (2, 7, 9, 6)]
    assert shapes(nodes, "resize") == [(2, 7, 9, 6)]


@pytest.mark.parametrize(("padding", "pixels"), [(0, (3, 4)), (1, (6, 8))])
def test_an_average_goes_before_its_convolution(native_device, padding, pixels):
    def function(x):
        return x.conv2d(data(3, 1, 1, 5), data(3)).avg_pool2d(2, stride=2, padding=padding)

    x = spoiled(2, 6, 8, 5)
    assert shapes(checked(native_device, graph_of(function, x), x), "conv2d") == [(2, *pixels, 3)]


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("resize", [xg.Value.resize_bilinear, xg.Value.resize_nearest])
def test_planes_are_transposed_before_they_grow_tall(native_device, resize, coordinates):
    b = xg.Builder()
    x = b.input("x", ("n", "h", 4, 5))
    large = resize(x, (3 * x.dims[1], 7), coordinates=coordinates)
    graph = b.output("y", large.transpose(0, 3, 1, 2)).build()
    nodes = checked(native_device, graph, spoiled(2, 3, 4, 5))
    assert shapes(nodes, "transpose") == [(x.dims[0], 5, x.dims[1], 7)]


def test_one_channel_is_enlarged_by_rows(native_device):
    x = data(2, 3, 4, 1)
    nodes = checked(native_device, graph_of(lambda x: x.resize_bilinear((7, 19)), x), x)
    assert shapes(nodes, "resize") == [(2, 3, 19, 1), (2, 7, 1, 19)]


def test_an_empty_part_of_one_row():
    x = data(1, 4)
    checked(xg.Session, graph_of(lambda x: (x + 1).fully_connected(data(3, 4)).tanh()[1:], x), x)


def test_a_growing_concatenation_is_written_once():
    def function(x):
        parts = [x.relu()]
        for seed in range(4):
            joined = parts[0].concatenate(*parts[1:], axis=1)
            parts.append(joined.fully_connected(data(4, joined.dims[1], seed=seed)))
        return parts[0].concatenate(*parts[1:], axis=1)

    x = data(3, 4)
    graph = graph_of(function, x)
    checked(xg.Session, graph, x)
    steps = xg.Session(graph).plan({graph.inputs[0].name: x}).steps
    assert not any("copy" in step.kernel for step in steps)


def test_a_table_of_relative_positions_is_computed_ahead():
    def function(x):
        positions = np.arange(300)
        distances = x.lift(positions[:, None]) - (positions - 299)
        return x + x.lift(data(599, 2)).gather(distances).transpose(2, 0, 1)

    x = data(2, 300, 300)
    (add,) = checked(xg.Session, graph_of(function, x), x)
    assert add.inputs[1].data.flags.c_contiguous


def test_queries_meet_a_table_of_positions_before_its_rows_are_looked_up(native_device):
    def function(queries, distances):
        return queries @ queries.lift(data(7, 8)).gather(distances).expand_dims(1).swapaxes(2, 3)

    arrays = data(5, 2, 3, 8), np.subtract.outer(range(5), range(6))
    nodes = checked(native_device, graph_of(function, *arrays), *arrays)
    assert shapes(nodes, "fully_connected") == [(5, 2, 3, 7)]


def test_a_constant_is_not_repeated_for_each_of_a_batch(native_device):
    b = xg.Builder()
    x = b.input("x", ("n", 2, 5, 8))
    keys = x.lift(data(1, 2, 7, 8)).broadcast_to((x.dims[0], 2, 7, 8))
    graph = b.output("y", x.fuse_dims(0, 2) @ keys.fuse_dims(0, 2).swapaxes(1, 2)).build()
    assert not shapes(checked(native_device, graph, data(3, 2, 5, 8)), "broadcast_to")


@pytest.mark.parametrize(
    ("rows", "columns", "is_slice"),
    [
        ([1, 2], [0, 2, 4], True),
        ([3], [1, 2, 3], True),
        ([2, 1], [0, 2, 4], False),
        ([1, 1], [0, 2, 4], False),
        ([1, 2], [0, 1, 4], False),
        ([-1, 0], [0, 1, 2], False),
    ],
)
def test_constant_indices_that_fill_a_slice_are_not_read(native_device, rows, columns, is_slice):
    def function(x, y):
        return x.at[(slice(None), *np.ix_(rows, columns))].add(y)

    arrays = data(2, 4, 5, 3), data(2, len(rows), 3, 3)
    scatter = checked(native_device, graph_of(function, *arrays), *arrays)[-1]
    assert (not scatter.attrs["axes"]) == is_slice


@pytest.mark.parametrize("batch", [1, 3, "n"])
def test_a_residual_joins_a_layer_that_had_its_tokens_first(native_device, batch):
    b = xg.Builder()
    heads, x = b.input("heads", (batch, 2, 5, 4)), b.input("x", (batch, 5, 6))
    layer = heads.transpose((2, 0, 1, 3)).reshape(-1, 8).fully_connected(data(6, 8), data(6))
    graph = b.output("y", layer.reshape(5, -1, 6).swapaxes(0, 1) + x).build()
    count = 1 if batch == 1 else 3
    nodes = checked(native_device, graph, data(count, 2, 5, 4), data(count, 5, 6))
    assert [node.op.name for node in nodes[-2:]] == ["fully_connected", "add"]


def test_a_mask_that_is_alike_for_all_queries_is_computed_once(native_device):
    def build(x, padding):
        mask = ((padding > 0) & np.ones((5, 1), bool)).where(0.0, -1e9)
        return x.attention(x, x, mask)

    arrays = data(3, 2, 5, 4), abs(data(3, 1, 1, 5)) - np.float32([0, 0, 0, 9, 9])
    nodes = checked(native_device, graph_of(build, *arrays), *arrays)
    assert shapes(nodes, "where") == [(3, 1, 1, 5)]
