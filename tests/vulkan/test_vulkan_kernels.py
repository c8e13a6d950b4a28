"""Tiers, tiles and limits, which the size of a test would not choose by itself."""

import shutil
import subprocess

import numpy as np
import pytest
from op_cases import CASES
from promises import ONE_OP, check
from sketch import Sketch, graph_of

import xgraph as xg
from xgraph.compiler.lower.lower import lower
from xgraph.compiler.lower.widen import widen
from xgraph.runtime.weights import Weights
from xgraph.vulkan import compiler
from xgraph.vulkan.constants import Constants
from xgraph.vulkan.discovery import TIERS
from xgraph.vulkan.dispatch import Target
from xgraph.vulkan.kernels import product, tile_costs
from xgraph.vulkan.kernels.tiling import Tiling
from xgraph.vulkan.passes.narrowing import narrow_temporaries
from xgraph.vulkan.passes.select import select_dispatches
from xgraph.vulkan.runtime.device import open_device
from xgraph.vulkan.runtime.pipelines import Pipelines

HALF = 2e-3


def kernels_of(session, arrays):
    inputs = dict(zip([port.name for port in session.graph.inputs], arrays, strict=True))
    return " ".join(step.kernel for step in session.prepare(inputs)[0].steps())


def check_kernel(gpu, graph, arrays, name, tolerance=ONE_OP, **options):
    session = gpu(graph, **options)
    check(lambda _: session, graph, arrays, tolerance)
    assert name in kernels_of(session, arrays)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def problem(build, *arrays):
    return graph_of(build, *arrays), arrays


def convolution(scheme):
    t = Sketch(0)
    y = t.conv(t.activations((2, 9, 8, 40), scheme), 72, 3, scheme, padding="same")
    return t.build(y), t.arrays


@pytest.fixture(params=TIERS)
def tier(request, pretend):
    if TIERS.index(request.param) > TIERS.index(pretend().tier):
        pytest.skip(f"{pretend().name} has no {request.param}")
    return pretend(tier=request.param).tier


def test_float16_precision_uses_the_matrix_units(gpu, tier):
    name = "gemm float32" if tier == "plain" else "gemm float16"
    check_kernel(gpu, *convolution("f32"), name, HALF, precision="float16")
    check_kernel(gpu, *convolution("f32"), "gemm float32")


@pytest.mark.parametrize("sizes", [(64, 96, 128), (45, 40, 72)], ids=["whole", "ragged"])
def test_products_of_float16_tensors(gpu, tier, sizes):
    rows, columns, terms = sizes
    shapes = (2, rows, terms), (2, terms, columns), (2, rows, columns)
    case = problem(lambda x, y, z: (x @ y).relu() * z, *[normal(*s, dtype="f2") for s in shapes])
    check_kernel(gpu, *case, "gemm float32" if tier == "plain" else "gemm float16", HALF)


def test_float16_products_accumulate_in_float32(gpu, tier):
    graph, arrays = problem(
        lambda x: x.fully_connected(np.ones((8, 4096), "f4")), np.full((8, 4096), 32, "f4")
    )
    assert np.all(gpu(graph, precision="float16")(*arrays) == 4096 * 32)


@pytest.mark.parametrize(
    ("rows", "keys", "channels", "causal", "window"),
    [(64, 128, 16, False, None), (37, 150, 20, "end", None), (200, 64, 16, "start", 25)],
)
def test_float16_attention(gpu, tier, rows, keys, channels, causal, window):
    shapes = (2, 4, rows, channels), (2, 2, keys, channels), (2, 2, keys, channels)
    mask = np.where(normal(rows, keys) > 1, -np.inf, normal(rows, keys)).astype("f4")
    mask[3] = -np.inf
    case = problem(
        lambda q, k, v: (q * 2).attention(k * 2, v * 2, mask, causal=causal, window=window),
        *[normal(*shape) / 2 for shape in shapes],
    )
    name = "attention" if tier == "plain" else "attention float16"
    check_kernel(gpu, *case, name, HALF, precision="float16")


@pytest.mark.parametrize("causal", [False, True], ids=["mask", "causal"])
def test_hidden_keys_and_values_do_not_leak(gpu, tier, causal):
    query, key, value = normal(3, 1, 2, 70, 16)
    mask = None if causal else np.tri(70, dtype=bool)
    graph = graph_of(lambda q, k, v: q.attention(k, v, mask, causal=causal), query, key, value)
    session = gpu(graph, precision="float16")
    expected = session(query, key, value)
    key[0, 0, 50, 0], key[0, 0, 51, 1], expected[0, 0, 50:] = np.nan, np.inf, np.nan
    for row, channel, bad in (5, 0, np.inf), (21, 7, np.nan), (69, 13, -np.inf):
        value[0, 1, row, channel] = expected[0, 1, row:, channel] = bad
    np.testing.assert_allclose(session(query, key, value), expected, atol=1e-6)


def test_an_infinite_weight_stays_infinite_in_a_ragged_sum(gpu, tier):
    weights = np.ones((40, 70), "f4")
    weights[3, -1], weights[-1, 64] = np.inf, -np.inf
    graph, arrays = problem(lambda x: x.fully_connected(weights), np.ones((33, 70), "f4"))
    result = gpu(graph, precision="float16")(*arrays)
    np.testing.assert_array_equal(result, np.tile(weights.sum(1), (33, 1)))


def test_a_constant_zero_does_not_swallow_special_values(gpu):
    x = np.float32([np.nan, np.inf, -np.inf, -1, 0])
    graph = graph_of(lambda x: [x * 0.0, 0.0 / x, x * -0.0], x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(gpu(graph)(x), [x * 0, 0 / x, x * 0])


def test_attention_over_many_keys_keeps_its_digits(gpu, pretend):
    pretend(cores=1)
    query, key = np.zeros((1, 1, 24, 4), "f4"), np.zeros((1, 1, 12_000, 4), "f4")
    graph, arrays = problem(lambda q, k, v: q.attention(k, v), query, key, key + np.float32(0.7))
    np.testing.assert_allclose(gpu(graph)(*arrays), 0.7, rtol=1e-5)


def test_small_attention_weights_count_in_float16(gpu, tier):
    key, value = np.full((1, 1, 300, 16), -18, "f4"), np.full((1, 1, 300, 16), 1e4, "f4")
    key[:, :, 0] = value[:, :, 0] = 0
    query = np.full((1, 1, 16, 16), 0.25, "f4")
    case = problem(lambda q, k, v: q.attention(k, v), query, key, value)
    check_kernel(gpu, *case, "attention", HALF, precision="float16")


@pytest.mark.parametrize("channels", [64, 72, 128])
def test_float16_attention_that_fills_a_gpu(gpu, pretend, channels):
    if pretend(cores=1).kind == "cpu" or pretend().tier == "plain":
        pytest.skip("only a GPU's matrix units take the large layouts")
    arrays = [normal(1, 3, rows, channels, dtype="f2") for rows in (200, 333, 333)]
    case = problem(lambda q, k, v: q.attention(k, v * 2), *arrays)
    check_kernel(gpu, *case, "attention float16", HALF, precision="float16")


@pytest.mark.parametrize(
    ("scheme", "precision"), [("f32", "float32"), ("u8", "float32"), ("f32", "float16")]
)
def test_tiles_with_teams_and_split_sums(gpu, pretend, monkeypatch, scheme, precision):
    monkeypatch.setattr(compiler, "has_fragments", lambda *_: False)
    info, half = pretend(), precision == "float16"
    arithmetic = (
        "int8" if scheme == "u8" else "float16" if half and info.tier != "plain" else "float32"
    )
    tiles = tile_costs.tiles(info, (Tiling, arithmetic))
    if info.kind == "cpu":  # It has one tile, and takes seconds to compile a large one.
        tiles = [tiles[0]._replace(m=16, n=16, k=32, worker_m=2 * tiles[0].worker_m, teams=2)]
    for position, tile in enumerate(tiles):
        split = tile._replace(splits=1 if position % 2 else 3)
        monkeypatch.setattr(tile_costs, "choose", lambda *_, tile=split: tile)
        name, tolerance = f"gemm {arithmetic} {tile.m}x{tile.n}", HALF if half else ONE_OP
        check_kernel(gpu, *convolution(scheme), name, tolerance, precision=precision)


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="no spirv-val on PATH")
@pytest.mark.parametrize("tokens", [128, 45], ids=["whole", "ragged"])
def test_shaders_for_a_large_gpu_are_valid_even_where_they_cannot_run(pretend, tokens):
    info = pretend(
        tier="cooperative_matrix2",
        kind="discrete",
        cores=132,
        subgroup_size=32,
        matrix_shape=(16, 16, 16),
        rounds_float16=True,
    )
    graph = graph_of(
        lambda x, y: (x @ y).gelu().attention(x, x, causal="start").fully_connected(normal(48, 64)),
        *[normal(1, 2, rows, 64, dtype="f2") for rows in (tokens, 64)],
    )
    constants = Constants(Pipelines(open_device()), Weights())
    primitives, stand_ins = narrow_temporaries(lower(widen(graph)), half=True)
    target = Target(info, True, stand_ins, has_fragments=lambda _: True)
    steps = select_dispatches(target, primitives, constants.packed)
    dispatches = [dispatch for step in steps for dispatch in step] + constants.dispatches
    assert "attention float16" in [dispatch.name for dispatch in dispatches]
    for dispatch in dispatches:
        command = ["spirv-val", "--target-env", "vulkan1.3", "-"]
        subprocess.run(command, input=dispatch.shader.spirv, check=True)


@pytest.mark.parametrize("scheme", ["f16", "f32", "u8"])
def test_large_products_align_their_rows_first(gpu, monkeypatch, scheme):
    for name in "_MANY_ROWS", "_MANY_COLUMNS", "_MANY_PRODUCTS":
        monkeypatch.setattr(product, name, 1)
    t = Sketch(0)
    y = t.dense(t.activations((2, 21, 203), scheme), 37, scheme)
    check_kernel(gpu, t.build(y), t.arrays, "align", HALF if scheme == "f16" else ONE_OP)


@pytest.mark.parametrize("scheme", ["f32", "s8"])
def test_a_large_image_of_three_colours_gets_a_fourth(gpu, monkeypatch, scheme):
    monkeypatch.setattr(product, "_MANY_PIXEL_PRODUCTS", 1)
    t = Sketch(0)
    y = t.conv(t.activations((2, 9, 8, 3), scheme), 20, 3, scheme, padding="same", stride=2)
    check_kernel(gpu, t.build(y), t.arrays, "pad + gemm")


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_running_sums_across_threads_and_tiles(gpu, pretend, dtype):
    pretend(cores=1)
    b = xg.Builder()
    x = b.input("x", ("rows", "length"), dtype)
    session = gpu(b.output("y", x.cumsum(1)).output("z", x[:, 1:].cumsum(1)).build())
    for shape in (700, 37), (3000, 3), (9, 1152), (8, 1153), (3, 5000), (2, 130):
        array = (normal(*shape) * 50).astype("int32").astype(dtype)  # Float sums are exact.
        whole, shifted = session(array)
        np.testing.assert_array_equal(whole, array.cumsum(1))
        np.testing.assert_array_equal(shifted, array[:, 1:].cumsum(1))


@pytest.mark.parametrize("natively", [False, True])
def test_float16_rounds_to_even(gpu, pretend, natively):
    if natively and not pretend().rounds_float16:
        pytest.skip(f"{pretend().name} makes no promise about rounding")
    pretend(rounds_float16=natively)
    halves = np.arange(0x7C00, dtype="u2").view("f2").astype("f4")
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    x = np.concatenate([halves, ties, *(np.nextafter(ties, np.float32(end)) for end in (0, 1e9))])
    x = np.concatenate([x, -x, np.float32([1e9, np.inf, -np.inf])])
    graph = graph_of(lambda x: [x.astype("f2"), (x.astype("f2") * 3).astype("f4")], x)
    with np.errstate(over="ignore"):
        expected = x.astype("f2"), (x.astype("f2") * 3).astype("f4")
    assert [y.tobytes() for y in gpu(graph)(x)] == [y.tobytes() for y in expected]


@pytest.mark.parametrize("op", ["softmax", "layer_norm"])
def test_rows_of_any_length_on_a_full_device(gpu, pretend, op):
    pretend(cores=1)
    arrays = [normal(*shape) * 9 for shape in [(900, 7), (300, 37), (300, 32), (2, 20_001)]]
    check(gpu, *problem(lambda *xs: [getattr(x, op)() for x in xs], *arrays))


def test_sines_are_accurate_beside_their_zeros(gpu):
    zeros = (np.arange(1, 6000) * (np.pi / 2)).astype("f4")
    x = np.concatenate([zeros, np.nextafter(zeros, np.float32(0)), -zeros])
    results = gpu(graph_of(lambda x: [x.sin(), x.cos()], x))(x)
    expected = np.sin(x, dtype="f8"), np.cos(x, dtype="f8")
    np.testing.assert_allclose(results, expected, rtol=1e-6, atol=1e-11)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_positions_of_extreme_values(gpu, dtype):
    if dtype == "float32":
        values = [-np.inf, -1, -1e-45, -0.0, 0.0, 1e-45, np.inf, np.nan, -np.nan]
    else:
        values = [np.iinfo(dtype).min, -1, 0, 1, np.iinfo(dtype).max]
    x = np.random.default_rng(0).choice(np.array(values, dtype), (500, 5))
    x[:, 3:] = np.where(np.arange(500)[:, None] % 2, x[:, 3:], x[:, :1])
    results = gpu(graph_of(lambda x: [x.argmax(1), x.argmin(1)], x))(x)
    np.testing.assert_array_equal(results, [x.argmax(1), x.argmin(1)])


def test_integer_products_without_dot_instructions(gpu, pretend):
    pretend(integer_dot=False)
    check_kernel(gpu, *convolution("u8"), "gemm int8")


@pytest.mark.parametrize("scheme", ["f32", "u8"])
def test_sliding_depthwise_windows(gpu, pretend, scheme):
    pretend(cores=1)
    t = Sketch(0)
    y = t.conv(
        t.activations((2, 41, 37, 22), scheme),
        22,
        (2, 3),
        scheme,
        groups=22,
        stride=(1, 2),
        dilation=(2, 1),
        padding=1,
    )
    check_kernel(gpu, t.build(y), t.arrays, "sliding")


@pytest.mark.parametrize("causal", [False, "start", "end"])
def test_few_queries_share_the_keys_out(gpu, causal):
    mask = np.zeros((3, 801), np.float32)
    mask[0, :500] = mask[1] = -np.inf
    arrays = normal(1, 2, 3, 10), normal(1, 1, 801, 10), normal(1, 1, 801, 70)
    check_kernel(
        gpu, *problem(lambda q, k, v: q.attention(k, v, mask, causal=causal), *arrays), "merge"
    )


def test_dynamic_quantization_of_a_long_row(gpu):
    t = Sketch(0)
    y = t.dense(t.feed(normal(1, 301, 35)).quantize_dynamic(2), 5, "dyn_w8")
    check_kernel(gpu, t.build(y), t.arrays, "range")


# name: (the step before the quantization, whether its range takes a pass of its own)
WRITERS = {
    "map": (lambda x: x * 3 - 20, False),
    "rows": (lambda x: x.softmax(), False),
    "gemm": (lambda x: x.fully_connected(normal(37, 35)) + 30, False),
    "attention": (lambda x: x.attention(x, x), False),
    "part": (lambda x: (x * np.arange(3, dtype="f4").reshape(3, 1, 1) ** 4)[:, :2], True),
    "two": (lambda x: (x * 2).concat(x * x, axis=1), True),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_dynamic_quantization_takes_its_range_from_the_writer(gpu, writer):
    build, own_pass = WRITERS[writer]
    x = normal(1, 3, 131, 35)

    def product_graph(array, before):
        t = Sketch(0)
        return t.build(t.dense(before(t.feed(array)).quantize_dynamic(4), 5, "dyn_w8"))

    floats, whole = gpu(graph_of(build, x)), gpu(product_graph(x, build))
    assert ("range" in kernels_of(whole, [x])) == own_pass
    reference = xg.Session(product_graph(floats(x), lambda y: y), device="reference")
    last_is_widest, spoiled = x.copy(), x.copy()
    last_is_widest[0, 1, -1, -1], spoiled[0, 1, -1, -1] = -50, np.nan
    for array in spoiled, last_is_widest, x:
        np.testing.assert_array_equal(whole(array), reference(floats(array)))


def test_writers_report_extremes_for_changing_shapes(gpu):
    t = Sketch(0)
    x = t.builder.input("x", ("rows", 35))
    graph = t.build(t.dense((x + 1).quantize_dynamic(2), 5, "dyn_w8"))
    session, reference = gpu(graph), xg.Session(graph, device="reference")
    for rows in 301, 1000, 7, 450:
        np.testing.assert_array_equal(session(normal(rows, 35)), reference(normal(rows, 35)))


SMALLEST_LIMITS = {"max_groups": 97, "max_threads": 128, "max_shared_bytes": 16384}
FAMILIES = ["broadcasting-301x1021", "residual_network-f32", "transformer_layer-3", "long_rows"]


@pytest.mark.parametrize("family", FAMILIES)
def test_low_limits_give_the_same_results(gpu, pretend, family):
    pretend(**SMALLEST_LIMITS)
    case = next(case for name, case in CASES.items() if name.startswith(family))
    check(gpu, *case.build(), case.tolerance)


def test_quantized_layers_that_differ_only_in_their_scales_share_a_shader(gpu):
    def shader_count(layers):
        t = Sketch(0)
        x = t.activations((40, 32), "s8")
        for i in range(layers):
            y = x.fully_connected(t.weights((32, 32), "s8"), quant=xg.Quant(0.3 + i / 7, 5 + i))
            x = y.add(x, quant=xg.Quant(0.55 + i / 9, -9 - i))
        graph = t.build(x)
        session = gpu(graph)
        check(lambda _: session, graph, t.arrays)
        return len(session.backend.pipelines)

    assert shader_count(6) == shader_count(2)


def test_many_similar_steps_share_their_shaders(gpu, monkeypatch):
    monkeypatch.setattr("xgraph.vulkan.passes.select._MANY_SHADERS", 4)

    def parts(x):
        first, *rest = [(x * (i + 2.0)).softmax() for i in range(40)]
        return first.concatenate(*rest, axis=0)

    graph, arrays = problem(parts, normal(2, 4))
    session = gpu(graph)
    check(lambda _: session, graph, arrays)
    assert len(session.backend.pipelines) < 20


def test_what_exceeds_a_limit_is_refused(gpu, pretend):
    graph, arrays = problem(lambda x: x.relu(), normal(1 << 18))
    pretend(max_buffer_bytes=1 << 19)
    with pytest.raises(xg.Error, match="allows 524,288"):
        gpu(graph)(*arrays)
    pretend(max_groups=3)
    with pytest.raises(xg.Error, match="workgroups"):
        gpu(graph)


def test_weights_spread_over_several_buffers(gpu, pretend):
    pretend(max_buffer_bytes=100_000)

    def layers(x):
        for i in range(4):
            x = x.fully_connected(normal(128 + i + 1, 128 + i) / 10)
        return x

    check(gpu, *problem(layers, normal(2, 128)))


def test_steps_are_timed_on_the_device(gpu):
    graph, arrays = problem(lambda x: (x @ x).softmax(), normal(64, 64))
    session = gpu(graph)
    executable, *ports = session.prepare({"x0": arrays[0]})
    seconds = executable.time_steps(*ports)
    assert len(seconds) == len(executable.steps()) == 2
    assert all(0 < step < 10 for step in seconds)
    assert 0 < executable.time(*ports, 3, False) < 10
    assert 0 < executable.time(*ports, 1, True) < 10
    limits = session.backend.roofline()
    assert min(limits.flops.values()) > 1e7
    assert min(rate for _, rate in limits.bandwidths) > 1e7
