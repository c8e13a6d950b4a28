"""Products whose sums stay in the matrix units' registers: float16, int8 and split float32."""

import numpy as np
import pytest
import sampling
from promises import ONE_OP, check
from sketch import Sketch, graph_of

from xgraph.vulkan import fragments
from xgraph.vulkan.kernels import tile_costs
from xgraph.vulkan.kernels.tiling import RegisterTiling
from xgraph.vulkan.runtime.device import open_device

ON_UNITS = {"force": {"dot": "matrix"}}
OPTIONS = {"float16": {"precision": "float16"}, "int8": ON_UNITS, "split": ON_UNITS}
#: A software device takes seconds to compile each, and longer for a large one.
SMALL_TILES = {
    "float16": [(8, 64, 16, 8, 32, 1, 2), (16, 32, 64, 16, 32, 4)],
    "int8": [(8, 64, 16, 8, 32, 4)],
    "split": [],
}


@pytest.fixture
def info(pretend):
    if not all(fragments.has_fragments(open_device(), dtype) for dtype in ("float16", "int8")):
        pytest.skip(f"{pretend().name} has no matrix units whose layout is known")
    return pretend()


def test_the_expected_layout_is_the_one_that_an_h100_reports():
    left, right, sums = (matrix[:, 5].T.tolist() for matrix in fragments._expected(32, 8))
    assert left == sums == [[row, column] for row in (1, 9) for column in (2, 3, 10, 11)]
    assert right == [[row, column] for column in (1, 9) for row in (2, 3, 10, 11)]


@pytest.mark.parametrize("kind", OPTIONS)
def test_each_tile_with_groups_a_residual_and_ragged_edges(gpu, info, pretend, monkeypatch, kind):
    tiles = [RegisterTiling(kind, *shape) for shape in SMALL_TILES[kind]]
    if info.kind != "cpu":
        listed = tile_costs.tiles(info, (RegisterTiling, kind), every=True)
        tiles = [tile._replace(splits=splits) for tile in listed for splits in (1, 2)]
    elif not tiles:
        pytest.skip("the last test runs the only tile of a software device")
    elif not sampling.FULL:
        tiles = sampling.shuffled(tiles)[:1]
    pretend(kind="discrete")
    t, scheme = Sketch(0), "s8" if kind == "int8" else "f32"
    x, skip = t.activations((2, 5, 7, 48), scheme), t.activations((2, 5, 7, 76), "f32")
    y = t.conv(x, 76, 3, scheme, padding="same", groups=2)
    graph = t.build((y.dequantize() if y.quant else y) + skip)
    inputs = dict(zip([port.name for port in graph.inputs], t.arrays, strict=True))
    for tile in tiles:
        monkeypatch.setattr(tile_costs, "choose", lambda _, tile=tile: tile)
        session = gpu(graph, **OPTIONS[kind])
        check(lambda _, s=session: s, graph, t.arrays, 2e-3 if kind == "float16" else ONE_OP)
        assert f"gemm {kind} {tile.m}x{tile.n}" in repr(session.plan(inputs))


def test_int8_rows_with_their_own_zero_points(gpu, info, monkeypatch):
    if info.kind == "cpu":
        monkeypatch.setattr(
            tile_costs, "choose", lambda _: RegisterTiling("int8", *SMALL_TILES["int8"][0])
        )
    t = Sketch(0)
    y = t.dense(t.activations((21, 100), "dyn_w8"), 37, "dyn_w8")
    check(gpu, t.build(y), t.arrays, **ON_UNITS)


def hard_operands():
    """Bands of 16 rows of A, and of 32 columns of B, each of which is hard in its own way."""
    random = np.random.default_rng(0)
    terms = 160

    def normal(count):
        return random.standard_normal((count, terms))

    opposed = 10 ** random.uniform(-12, 12, terms)
    rows = [
        normal(16),
        abs(normal(16)),
        1000 + normal(16),
        normal(16) * np.exp(4 * normal(16)),
        normal(16) * 10 ** random.uniform(-14, 14, (16, 1)),
        normal(16) * opposed,
        normal(16) * (random.random((16, terms)) < 0.02),
    ]
    columns = [
        normal(32),
        abs(normal(32)),
        normal(32) * np.exp(4 * normal(32)),
        normal(32) * 10 ** random.uniform(-10, 10, (32, 1)),
        normal(32) / opposed,
    ]
    return np.concatenate(rows).astype("f4"), np.concatenate(columns).astype("f4")


def test_split_products_keep_float32s_accuracy_range_and_special_values(gpu, info):
    x, weights = hard_operands()
    random = np.random.default_rng(1)
    whole, odd = random.integers(-300, 300, (2, 32, x.shape[1])).astype("f4")
    odd += 0.5
    odd[0], odd[1, 3], odd[2, 100] = 0, np.inf, np.nan
    hard_columns, weights = len(weights), np.concatenate([weights, whole, odd])
    graph = graph_of(lambda x: x.fully_connected(weights), x)
    split, plain = gpu(graph, **ON_UNITS), gpu(graph, force={"dot": "plain"})
    assert "gemm split" in repr(split.plan({graph.inputs[0].name: x}))

    def errors(session):
        a, b = x.astype("f8"), weights[:hard_columns].astype("f8").T
        error = (session(x)[:, :hard_columns] - a @ b) / np.sqrt(a**2 @ b**2 + 1e-300)
        return np.sqrt(np.mean(error.reshape(-1, 16, hard_columns // 32, 32) ** 2, axis=(1, 3)))

    assert np.all(errors(split) <= 2 * errors(plain))

    x[:16] = random.integers(-300, 300, x[:16].shape)
    x[16], x[17, 5], x[18, 70], x[19, 9] = 0, np.inf, np.nan, -np.inf
    x[20], x[21] = x[20] * 1e31, x[21] * 1e-22
    result, expected = split(x), plain(x)
    is_special = ~np.isfinite(expected) | (expected == 0)
    is_special[20] = False  # Where partial sums overflow, their order decides.
    np.testing.assert_array_equal(result[is_special], expected[is_special])
    np.testing.assert_allclose(result[20:22, 32:64], expected[20:22, 32:64], rtol=1e-5)
    exact = x[:16].astype(int) @ whole.astype(int).T
    np.testing.assert_array_equal(result[:16, hard_columns:-32], exact)
