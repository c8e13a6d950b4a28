"""Each result of a 3x3 convolution is accurate beside its own terms, whatever lies next to them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import xgraph as xg

pytestmark = pytest.mark.usefixtures("each_isa")


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def plain_convolution(x, filters, padding=1, groups=1):
    padded = np.pad(x.astype(np.float64), [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    parts = np.split(sliding_window_view(padded, (3, 3), (1, 2)), groups, 3)
    pairs = zip(parts, np.split(filters.transpose(0, 3, 1, 2), groups), strict=True)
    return np.concatenate([np.tensordot(a, w, ((3, 4, 5), (1, 2, 3))) for a, w in pairs], -1)


def session_for(x, filters, padding=1, groups=1, threads=1):
    b = xg.Builder()
    y = b.input("x", x.shape).conv2d(filters, padding=padding, groups=groups)
    return xg.Session(b.output("y", y).build(), threads=threads)


def check(x, filters, **window):
    """Returns whether the layer was given to Winograd's algorithm."""
    session = session_for(x, filters, **window)
    actual, wanted = session(x), plain_convolution(x, filters, **window)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(actual[~finite], wanted[~finite])
    terms = plain_convolution(abs(x), abs(filters), **window)
    assert (abs(actual - wanted) <= 1e-5 * terms)[finite].all()
    return "winograd" in str(session.plan({"x": x}))


@pytest.mark.parametrize(("depth", "outputs"), [(16, 16), (19, 70), (200, 160)])
@pytest.mark.parametrize("fill", [0, -9999, 1e30, -3e37, np.nan, np.inf])
def test_a_fill_stays_in_its_own_windows(random, fill, depth, outputs):
    x = normal(random, 2, 14, 17, depth)
    x[0, 3:10, 5:12] = fill
    x[1, 6, 9, depth - 1] = fill * 100
    assert check(x, normal(random, outputs, 3, 3, depth) / 100)


@pytest.mark.parametrize("padding", [0, 1, 2, 3])
@pytest.mark.parametrize("size", [(1, 30), (30, 2), (9, 11)])
def test_windows_that_are_mostly_padding(random, size, padding):
    filters = normal(random, 16, 3, 3, 16)
    filters[0, 1], filters[1, 0, 0], filters[1, 2, 2] = 0, 0, 0
    if min(size) + 2 * padding >= 3:
        assert check(normal(random, 1, *size, 16), filters, padding=padding)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("ignored_by", [1, 8, 32])
@pytest.mark.parametrize("size", [1e6, 1e37])
def test_a_huge_channel_that_filters_ignore(random, size, ignored_by, groups):
    x, filters = normal(random, 1, 16, 16, 24 * groups), normal(random, 32, 3, 3, 24) / 100
    x[:, 3:12, 2:9] = 0
    x[..., -1] = size
    filters[-ignored_by:, ..., -1] = 0
    assert check(x, filters, groups=groups)


def test_channels_in_very_different_units(random):
    x, units = normal(random, 1, 16, 16, 16), 10 ** np.linspace(-5, 5, 16, dtype=np.float32)
    x[:, 3:12, 2:9, :-1] = 0
    x[:, 3:12, 2:9, -1] *= 1e-6
    x[:, 12:, 9:, 0] = 1e6
    assert check(x * units, normal(random, 16, 3, 3, 16) / units)


@pytest.mark.parametrize("kept", ["one tap", "own channel", "blocks", "past pixels", "one filter"])
def test_filters_that_are_mostly_zeros(random, kept):
    keeps = np.ones((16, 3, 3, 16), bool)
    if kept == "one tap":
        keeps[:, 1:], keeps[:, :, 1:] = False, False
    elif kept == "past pixels":
        keeps[:, 2], keeps[:, 1, 1:] = False, False
    elif kept == "one filter":
        keeps[5, ..., 1:] = False
    else:
        block = np.arange(16) // (8 if kept == "blocks" else 1)
        keeps &= (block[:, None] == block)[:, None, None]
    x = normal(random, 1, 16, 16, 16)
    x[:, 3:12, 2:9, :8] = 0
    check(x, normal(random, *keeps.shape) * keeps)


@pytest.mark.parametrize(("limit", "unit"), [(2, 1), (256, 1), (3000, 1), (16, 1 / 64)])
def test_sums_of_small_integers_are_exact(random, limit, unit):
    x = random.integers(1, 16, (1, 12, 12, 32)).astype(np.float32)
    filters = normal(random, 16, 3, 3, 32)
    filters[8:] = random.integers(1, limit, (8, 3, 3, 32)) * unit
    actual, wanted = session_for(x, filters)(x), plain_convolution(x, filters)
    np.testing.assert_array_equal(actual[..., 8:], wanted[..., 8:])


def test_sparse_activations_and_narrow_weights_are_still_transformed(random):
    x = np.maximum(normal(random, 1, 14, 14, 64) - 0.5, 0)
    filters = normal(random, 32, 3, 3, 64).astype(np.float16).astype(np.float32)
    filters[3], filters[..., 7] = 0, 0
    assert check(x, filters)
    # A NaN in every tile, but in no window of every other pixel, makes all tiles direct.
    spoiled = x.copy()
    spoiled[:, ::4, ::4] = np.nan
    session = session_for(x, filters)
    transformed, direct = (session(image)[:, 2::4, 2::4] for image in (x, spoiled))
    np.testing.assert_allclose(transformed, direct, atol=1e-3)
    assert (transformed != direct).any(-1).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_direct_tiles_get_the_bias_residual_and_activation(random, threads):
    x, filters = normal(random, 1, 30, 27, 40), normal(random, 40, 3, 3, 40) / 20
    x[:, 5:19, 8:20], bias = 0, normal(random, 40)
    b = xg.Builder()
    image = b.input("x", x.shape)
    y = (image.conv2d(filters, bias, padding=1) + image).relu()
    actual = xg.Session(b.output("y", y).build(), threads=threads)(x)
    wanted = np.maximum(plain_convolution(x, filters) + bias + x, 0)
    np.testing.assert_allclose(actual, wanted, atol=5e-5)
    assert (actual[:, 6:18, 9:19] == np.maximum(bias, 0)).all()
