"""The kernels and fusions of a decoding step, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from narrow_weights import exact_inputs, prepared, weights

import xgraph as xg

pytestmark = pytest.mark.usefixtures("gpu")


class Layers:
    """Random 4-bit products, in a graph and in NumPy."""

    def __init__(self, block=32, scales=np.float16):
        self.b, self.random = xg.Builder(), np.random.default_rng(0)
        self.block, self.scales = block, scales

    def linear(self, inputs, outputs, bias=False):
        stored = self.random.integers(-8, 8, (outputs, inputs))
        scales = self.random.uniform(0.01, 0.1, (outputs, inputs // self.block)).astype(self.scales)
        quant = xg.Quant(scales.astype(np.float32), block=self.block)
        weights = self.b.constant(stored.astype(ml_dtypes.int4), quant=quant)
        real = stored * scales.astype(np.float64).repeat(self.block, 1)
        added = self.random.standard_normal(outputs, np.float32) if bias else None

        def apply(x):
            if isinstance(x, xg.Value):
                return x.quantize_dynamic(block=32).fully_connected(weights, added)
            return rounded(x) @ real.T + (added if bias else 0)

        return apply


def rounded(x):
    blocks = x.astype(np.float32).reshape(-1, 32)
    scale = abs(blocks).max(1, keepdims=True) / np.float32(127)
    scale[scale == 0] = 1
    return (np.rint(blocks / scale) * scale.astype(np.float64)).reshape(x.shape)


def kernels(session, inputs, **state):
    return [step.kernel for step in session.plan(inputs, **state).steps]


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(
    ("inputs", "outputs", "block", "scales"),
    [(32, 4, 32, np.float32), (448, 1100, 64, np.float16), (4640, 36, 32, np.float32)],
)
def test_one_row_is_rounded_and_multiplied_in_one_dispatch(inputs, outputs, block, scales):
    layers = Layers(block, scales)
    linear, b = layers.linear(inputs, outputs, bias=True), layers.b
    graph = b.output("y", linear(b.input("x", (1, inputs))) + b.input("z", (outputs,))).build()
    x, z = (layers.random.standard_normal(n, np.float32) for n in ((1, inputs), outputs))
    x[0, 32:64] = 0
    session = xg.Session(graph, device="vulkan")
    assert kernels(session, {"x": x, "z": z}) == ["matvec int4"]
    assert_close(session(x, z), linear(x) + z)
    for spoiled in (np.inf, np.nan):
        x[0, 5] = spoiled
        assert np.isnan(session(x, z)).all()


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("rows", [3, 40])
def test_many_rows(rows, precision):
    layers = Layers()
    linear, b = layers.linear(160, 76, bias=True), layers.b
    graph = b.output("y", linear(b.input("x", ("rows", 160)))).build()
    x = layers.random.standard_normal((rows, 160), np.float32)
    result = xg.Session(graph, device="vulkan", precision=precision)(x)
    assert_close(result, linear(x), 1e-5 if precision == "float32" else 2e-3)


@pytest.mark.parametrize(
    ("form", "mode", "terms", "rows"),
    [
        ("int4_zeros", 64, 192, 8),
        ("int4_zeros", "float", 192, 1),
        ("int4", 32, 12288, 3),
        ("int8", 32, 160, 1),
        ("int8_blocks", "float", 160, 2),
        ("uint8_zeros", 32, 160, 5),
        ("uint8_zeros", "float", 160, 1),
        ("float16", "float", 160, 6),
        ("bfloat16", "float", 160, 1),
    ],
)
def test_a_few_rows_and_any_narrow_weights_take_one_dispatch(form, mode, terms, rows):
    b = xg.Builder()
    (w, real), bias = weights(b, form, (76, terms)), np.arange(76, dtype=np.float32)
    y = prepared(b.input("x", ("n", terms)), mode).fully_connected(w, bias)
    session = xg.Session(b.output("y", y + b.input("z", ("n", 76))).build(), device="vulkan")
    x = exact_inputs((rows, terms), mode).astype(np.float32)
    z = np.random.default_rng(0).standard_normal((rows, 76), np.float32)
    assert_close(session(x, z), x @ real.T + bias + z)
    assert kernels(session, {"x": x, "z": z}) == [f"matvec {w.dtype}"]


@pytest.mark.parametrize(("form", "mode"), [("int4_zeros", 32), ("float16", "float")])
def test_the_gate_of_picked_experts_is_one_dispatch(form, mode):
    b = xg.Builder()
    stored, real = zip(*(weights(b, form, (5, 24, 64), seed) for seed in range(2)), strict=True)
    x, chosen = b.input("x", ("n", 1, 1, 64)), b.input("chosen", ("n", 2), np.int64)
    rows = prepared(x.rms_norm(eps=1e-6), mode)
    gate, up = (rows @ experts.gather(chosen).swapaxes(-1, -2) for experts in stored)
    session = xg.Session(b.output("y", gate.relu() * up).build(), device="vulkan")
    x = np.random.default_rng(0).standard_normal((11, 1, 1, 64), np.float32)
    chosen = np.random.default_rng(0).integers(-5, 5, (11, 2))
    rows = x / np.sqrt(np.mean(np.float64(x) ** 2, 3, keepdims=True) + 1e-6)
    gate, up = ((rounded(rows) if mode == 32 else rows) @ w[chosen].swapaxes(2, 3) for w in real)
    assert_close(session(x, chosen), np.maximum(gate, 0) * up)
    assert kernels(session, {"x": x, "chosen": chosen}) == [f"matvec {stored[0].dtype}"]
    chosen[7, 1] = -6
    with pytest.raises(xg.Error, match="out of range"):
        session(x, chosen)


@pytest.mark.parametrize(("form", "mode"), [("int4_zeros", 32), ("float16", "float")])
def test_a_long_prompt_is_sorted_by_expert(form, mode, monkeypatch):
    if mode == 32:  # Four bits are sorted only for the matrix units, which round more.
        monkeypatch.setattr("xgraph.vulkan.passes.experts._BYTES_WITHOUT", (0, 16))
    b, random = xg.Builder(), np.random.default_rng(0)
    stored, real = zip(*(weights(b, form, (3, 24, 64), seed) for seed in range(2)), strict=True)
    x, chosen = b.input("x", ("n", 1, 1, 64)), b.input("chosen", ("n", 2), np.int64)
    rows = prepared(x, mode)
    gate, up = (rows @ experts.gather(chosen).swapaxes(-1, -2) for experts in stored)
    session = xg.Session(b.output("y", gate.relu() * up).build(), device="vulkan")
    # Any picks; all for one expert; and a count for each that is one more than fills its tiles.
    for chosen in (
        random.integers(-3, 3, (63, 2)),
        np.full((32, 2), 2),
        np.arange(98).reshape(-1, 2) // 33,
    ):
        x = random.standard_normal((len(chosen), 1, 1, 64), np.float32)
        x[0] = np.nan  # The padding holds copies of this row.
        rows = rounded(x[1:]) if mode == 32 else x[1:]
        gate, up = (rows @ w[chosen[1:]].swapaxes(2, 3) for w in real)
        assert_close(session(x, chosen)[1:], np.maximum(gate, 0) * up)
    names = kernels(session, {"x": x, "chosen": chosen})
    assert sum("gemm" in name for name in names) == 2
    chosen[7, 1] = 3
    with pytest.raises(xg.Error, match="out of range"):
        session(x, chosen)


@pytest.mark.parametrize(
    ("axis", "rows", "precision"), [(0, 1, "float32"), (1, 3, "float32"), (None, 40, "float16")]
)
def test_experts_whose_rows_have_one_scale(axis, rows, precision):
    random, b = np.random.default_rng(0), xg.Builder()
    stored, count = random.integers(0, 256, (3, 20, 64), np.uint8), {0: 3, 1: 20, None: 1}[axis]
    quant = xg.Quant(random.uniform(0.5, 1, count), random.integers(0, 256, count), axis)
    x, chosen = random.standard_normal((4, rows, 64), np.float32), np.int32([2, 0, 1, 2])
    picked = b.constant(stored, quant=quant).gather(b.input("chosen", (4,), np.int32))
    graph = b.output("y", b.input("x", x.shape) @ picked.swapaxes(1, 2)).build()
    session = xg.Session(graph, device="vulkan", precision=precision)
    scale, zero = quant.spread(stored.shape)
    expected = x @ ((np.float64(stored) - zero) * scale)[chosen].swapaxes(1, 2)
    assert_close(session(chosen, x), expected, 1e-5 if precision == "float32" else 2e-3)
    assert "gather" not in kernels(session, {"chosen": chosen, "x": x})


@pytest.mark.parametrize("rows", [1, 3])
def test_a_norm_a_gate_and_its_two_products_are_one_dispatch(rows):
    layers = Layers()
    gate, up, b = layers.linear(96, 200), layers.linear(96, 200, bias=True), layers.b
    gains = layers.random.uniform(0.5, 1.5, 96).astype(np.float32)
    normal = b.input("x", (rows, 96)).rms_norm(gains, eps=1e-6)
    session = xg.Session(b.output("y", gate(normal).silu() * up(normal)).build(), device="vulkan")
    for size in (1, 1e30, 1e-4):
        x = (layers.random.standard_normal((rows, 96)) * size).astype(np.float32)
        normal = gains * x / np.sqrt(np.mean(np.float64(x) ** 2, 1, keepdims=True) + 1e-6)
        assert_close(session(x), gate(normal) / (1 + np.exp(-gate(normal))) * up(normal))
    assert kernels(session, {"x": x}) == ["matvec int4"]


@pytest.mark.parametrize(("cache", "n"), [(np.float16, 1), (np.float32, 1), (np.float16, 2)])
def test_projections_rotation_and_append_are_one_dispatch(cache, n):
    layers = Layers()
    b, projections = layers.b, [layers.linear(64, heads * 16, bias=True) for heads in (4, 2, 2)]
    table = layers.random.standard_normal((8, 16), np.float32)
    x, rows = b.input("x", (1, n, 64)), b.constant(table)
    query, key, value = (linear(x).reshape(1, n, -1, 16) for linear in projections)
    pasts = [b.state(name, (1, 2, "past", 16), cache) for name in "kv"]
    position = b.arange(pasts[0].shape[2], pasts[0].shape[2] + n)
    for past, new in zip(pasts, (key.rope(rows, position), value), strict=True):
        b.update(past, past.concatenate(new.swapaxes(1, 2).astype(cache), axis=2))
    session = xg.Session(b.output("q", query.rope(rows, position)).build(), device="vulkan")
    state = session.new_state()

    def turned(heads, row):
        (first, second), (cos, sin) = np.split(heads, 2, -1), np.split(row[:, None], 2, -1)
        return np.dstack([first * cos - second * sin, first * sin + second * cos])

    for past in range(0, 3 * n, n):
        x = layers.random.standard_normal((1, n, 64), np.float32)
        query, key, value = (linear(x).reshape(n, -1, 16) for linear in projections)
        assert_close(session(x, state=state)[0], turned(query, table[past : past + n]))
        for name, new in ("k", turned(key, table[past : past + n])), ("v", value):
            assert_close(state[name][0, :, past:].swapaxes(0, 1), new, 1e-3)
    assert kernels(session, {"x": x}, state=state) == ["gather", "matvec int4"]


@pytest.mark.parametrize(
    "combine",
    [
        lambda x, f, g, h: [f(x) * g(x) + h(x)],
        lambda x, f, g, h: [f(x), g(x) * 2, h(g(x) * 2)],
        lambda x, f, g, h: [(y := f(x))[:, 2:34] + y[:, :32], g(x)[:, ::-1] * h(x)],
        lambda x, f, g, h: [(y := f(x)) * g(x), y.sum(), h(x) + y.max()],
        lambda x, f, g, h: [(f(x) + 1) * (z := g(x) - 1), z, h(x)[:, :32] * 2],
        lambda x, f, g, h: [(y := f(x)) * 2, y + 1, g(x) + h(x * 2)],
    ],
)
def test_products_whose_results_meet_in_other_ways(combine):
    layers = Layers()
    b, linears = layers.b, [layers.linear(64, 64) for _ in range(3)]
    for index, value in enumerate(combine(b.input("x", (1, 64)), *linears)):
        b.output(str(index), value)
    x = layers.random.standard_normal((1, 64), np.float32)
    results = xg.Session(b.build(), device="vulkan").run({"x": x})
    for result, expected in zip(results.values(), combine(x, *linears), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "shared", "depth", "width", "masked"),
    [
        (np.float16, 8, 2, 64, 64, False),
        (ml_dtypes.bfloat16, 6, 2, 128, 40, True),
        (np.float32, 2, 2, 18, 7, True),
    ],
)
def test_one_query_attends_to_a_cache_of_any_length(
    pretend, dtype, heads, shared, depth, width, masked
):
    pretend(cores=16)
    random, b = np.random.default_rng(0), xg.Builder()
    query = b.input("q", (2, heads, 1, depth))
    cache = [b.input(name, (2, shared, "n", n), dtype) for name, n in (("k", depth), ("v", width))]
    mask = b.input("mask", (2, heads, 1, "n"), bool)
    y = query.attention(*cache, mask if masked else None)
    session = xg.Session(b.output("y", y).build(), device="vulkan")
    for length in (5, 200, 1500):
        query = random.standard_normal((2, heads, 1, depth), np.float32)
        key, value = (random.standard_normal((2, shared, length, n)) for n in (depth, width))
        key, value = key.astype(dtype), value.astype(dtype)
        mask = random.random((2, heads, 1, length)) < (0.7 if masked else 1)
        mask[..., 0], mask[..., 1 : length * 2 // 3] = True, not masked
        keys, values = (x.astype(np.float64).repeat(heads // shared, 1) for x in (key, value))
        weights = np.exp(query @ keys.swapaxes(2, 3) / depth**0.5) * mask
        if masked:
            key[:, :, 1], value[:, :, 2] = np.nan, np.inf
        assert_close(session(query, key, value, mask), weights @ values / weights.sum(3)[..., None])
    inputs = {"q": query, "k": key, "v": value, "mask": mask}
    assert kernels(session, inputs)[-1] == "attention row + merge"


@pytest.mark.parametrize(
    ("precision", "heads", "rows", "window", "masked"),
    [
        ("float16", 8, 3, None, False),
        ("float16", 8, 1, None, False),
        ("float16", 6, 8, 700, True),
        ("float32", 6, 5, 700, True),
    ],
)
def test_a_few_queries_of_heads_that_share_a_long_cache(
    pretend, precision, heads, rows, window, masked
):
    pretend(cores=16)
    random, b, length = np.random.default_rng(0), xg.Builder(), 1100
    query = b.input("q", (1, heads, "n", 16))
    cache = [b.input(name, (1, 2, "keys", 16), np.float16) for name in "kv"]
    mask = b.input("mask", (1, heads, "n", "keys"), bool)
    y = query.attention(*cache, mask if masked else None, causal="end", window=window)
    session = xg.Session(b.output("y", y).build(), device="vulkan", precision=precision)
    query = random.standard_normal((1, heads, rows, 16), np.float32)
    key, value = random.standard_normal((2, 1, 2, length, 16)).astype(np.float16)
    mask = random.random((1, heads, rows, length)) < (0.7 if masked else 1)
    behind = np.arange(length - rows, length)[:, None] - np.arange(length)
    keys, values = (x.astype(np.float64).repeat(heads // 2, 1) for x in (key, value))
    weights = np.exp(query @ keys.swapaxes(2, 3) / 4) * mask
    weights *= (behind >= 0) & (behind < (window or length))
    expected = weights @ values / weights.sum(3)[..., None]
    result = session(query, key, value, mask)
    assert_close(result, expected, 1e-5 if precision == "float32" else 3e-3)
    value[:, :, -1] = np.inf  # Only the last query may see it.
    result[:, :, -1][mask[:, :, -1, -1]] = np.inf
    np.testing.assert_array_equal(session(query, key, value, mask), result)
    inputs = {"q": query, "k": key, "v": value, "mask": mask}
    assert kernels(session, inputs)[-1].endswith("+ merge")


def test_a_state_grows_and_forks_on_the_device_in_one_allocation(monkeypatch):
    from xgraph import vulkan
    from xgraph.vulkan.runtime.device import Device

    b = xg.Builder()
    x = b.input("x", (3, "n", 5))
    for index, dtype in enumerate([np.float16, np.float32, np.int8] * 4):
        past = b.state(str(index), (3, "past", 5), dtype)
        b.update(past, past.concatenate((x + index).astype(dtype), axis=1))
    session = xg.Session(b.output("y", x.sum()).build(), device="vulkan")
    state = session.new_state()
    x = np.random.default_rng(0).integers(100, size=(3, 200, 5)).astype(np.float32)
    session(x[:, :40], state=state)
    with monkeypatch.context() as patch:
        for transfer in ("upload", "download"):
            patch.setattr(Device, transfer, None)
        before = vulkan.memory_usage().allocations
        fork = state.copy()
        assert vulkan.memory_usage().allocations == before + 1
        for start in range(40, 200, 40):
            session(x[:, start : start + 40], state=fork)
    for index in range(12):
        np.testing.assert_array_equal(fork[str(index)], x + index)
        np.testing.assert_array_equal(state[str(index)], x[:, :40] + index)


def test_a_quantized_graph_holds_its_weights_and_scales_once_for_all_programs():
    from xgraph import vulkan

    random, b = np.random.default_rng(0), xg.Builder()
    weights = random.standard_normal((512, 256), np.float32)
    graph = b.output("y", b.input("x", ("rows", 256)).fully_connected(weights)).build()
    graph = xg.load(xg.quantize(graph, "int4").to_bytes())
    session, reference = (xg.Session(graph, device=name) for name in ("vulkan", "reference"))
    allocations = set()
    for rows in (9, 3, 1):
        x = random.standard_normal((rows, 256), np.float32)
        assert_close(session(x), reference(x))
        allocations.add(vulkan.memory_usage().allocations)
    assert len(allocations) == 1
    assert kernels(session, {"x": x[:1]}) == ["matvec int4"]


@pytest.mark.parametrize(
    ("form", "bits"), [("int4_zeros", 4.375), ("int8", 8), ("float16", 16), ("bfloat16", 16)]
)
def test_a_decoder_holds_narrow_weights_once(form, bits):
    from xgraph import vulkan

    b = xg.Builder()
    (w, real), past = weights(b, form, (1024, 1024)), b.state("past", ("length", 1024))
    y = b.input("x", ("n", 1024)).fully_connected(w)
    b.update(past, past.concatenate(y))
    before = vulkan.memory_usage().bytes
    session = xg.Session(b.output("y", y.sum()).build(), device="vulkan", precision="float16")
    for rows in 9, 1:
        session(np.ones((rows, 1024), np.float32), state=session.new_state())
    assert 1 <= (vulkan.memory_usage().bytes - before) / (real.size * bits / 8) < 1.5


def test_blocks_with_zero_points_of_their_own():
    random, b = np.random.default_rng(0), xg.Builder()
    stored, zeros = (random.integers(-8, 8, (12, n)) for n in (64, 2))
    quant = xg.Quant(np.full((12, 2), 0.5), zeros, block=32)
    weights = b.constant(stored.astype(ml_dtypes.int4), quant=quant)
    y = b.input("x", (1, 64)).quantize_dynamic(block=32).fully_connected(weights)
    graph, x = b.output("y", y).build(), random.standard_normal((1, 64), np.float32)
    for form in (graph, xg.load(graph.to_bytes())):
        expected = rounded(x) @ (stored - zeros.repeat(32, 1)).T / 2
        assert_close(xg.Session(form, device="vulkan")(x), expected)
