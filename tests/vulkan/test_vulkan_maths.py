"""Exact points, saturation and long sums, also on a driver that gives only what Vulkan promises."""

import itertools
import math
from array import array

import numpy as np
import pytest
from sketch import evaluate

import xgraph as xg
from xgraph.vulkan.shaders.linker import Linker
from xgraph.vulkan.shaders.modules import Module, Op, instruction

close, equal = np.testing.assert_allclose, np.testing.assert_array_equal
INF, NAN, GREATEST, LEAST = np.inf, np.nan, float(np.finfo("f4").max), 2.0**-126

IMPORT, EXTENDED, MULTIPLY, DIVIDE = 11, 12, 133, 136
EITHER, SELECT, LESS, GREATER = 166, 169, 184, 186
ABS, EXP, LOG, EXP2, LOG2, SQRT, RSQRT, PACK_HALF, UNPACK_HALF = 4, 27, 28, 29, 30, 31, 32, 58, 62
#: The sizes of its last operand for which an instruction's result is bounded.
DOMAINS = {
    (DIVIDE,): (LEAST, 2.0**126),
    **{(EXTENDED, function): (0, 200) for function in (EXP, EXP2)},
    **{(EXTENDED, function): (LEAST, GREATEST) for function in (LOG, LOG2, SQRT, RSQRT)},
}


def degraded(spirv, error):
    """The shader with DOMAINS off by a relative error inside their ranges, and wild outside."""
    words = array("I", spirv)
    instructions = list(Module._split(words))
    first = dict(reversed(instructions))
    real = next(w[1] for opcode, w in instructions if opcode == Op.FLOAT and w[2] == 32)
    boolean, library, ids = first[Op.BOOL][1], first[IMPORT][1], itertools.count(words[3])
    head, body = words[:5], array("I")

    def emit(target, opcode, type, *operands):
        target.extend(instruction(opcode, type, id := next(ids), *operands))
        return id

    def constant(value):
        return emit(head, Op.CONSTANT, real, int(np.float32(value).view("u4")))

    for opcode, w in instructions:
        key = (opcode, w[4]) if opcode == EXTENDED else (opcode,)
        assert key not in [(EXTENDED, PACK_HALF), (EXTENDED, UNPACK_HALF)], "may flush subnormals"
        if key not in DOMAINS or w[1] != real:
            (body if body or opcode == Op.FUNCTION else head).extend(w)
            continue
        near = emit(body, MULTIPLY, real, emit(body, opcode, real, *w[3:]), constant(1 + error))
        size = emit(body, EXTENDED, real, library, ABS, w[-1])
        ends = zip((LESS, GREATER), map(constant, DOMAINS[key]), strict=True)
        outside = emit(body, EITHER, boolean, *[emit(body, op, boolean, size, c) for op, c in ends])
        body.extend(instruction(SELECT, real, w[2], outside, constant(1234.5), near))
    head[3] = next(ids)
    return (head + body).tobytes()


@pytest.fixture(params=[0, 2**-23, -(2**-23)], ids=["as_is", "high", "low"])
def run(request, gpu, pretend, monkeypatch):
    if error := request.param:
        pretend(rounds_float16=False)
        link = Linker.link
        monkeypatch.setattr(Linker, "link", lambda *args: degraded(link(*args), error))
    with np.errstate(all="ignore"):
        yield lambda build, *arrays: evaluate(gpu, build, *arrays)


def floats(*parts):
    return np.concatenate([np.ravel(part) for part in parts]).astype("f4")


def any_size(seed, count=4000):
    random = np.random.default_rng(seed)
    wide = random.choice([-1, 1], count) * 2 ** random.uniform(-126, 127.99, count)
    return floats(random.normal(0, 6, count), wide)


def unary(run, names, x):
    return dict(zip(names, run(lambda x: [getattr(x, name)() for name in names], x), strict=True))


def test_exact_and_saturated_points(run):
    high, low = [20, 89, 200, 1e10, 2e38, GREATEST, INF], [-200, -1e10, -2e38, -GREATEST]
    points = {
        "tanh": {0: 0, 10: 1, -INF: -1} | dict.fromkeys(high, 1) | dict.fromkeys(low, -1),
        "erf": {0: 0, 4: 1, -INF: -1} | dict.fromkeys(high, 1) | dict.fromkeys(low, -1),
        "sigmoid": {-INF: 0} | dict.fromkeys(high, 1) | dict.fromkeys(low, 0),
        "hardsigmoid": {-INF: 0, -3: 0, -1.5: 0.25, 0: 0.5, 1.5: 0.75, 3: 1, INF: 1},
        "exp": {0: 1, -INF: 0} | dict.fromkeys(high[1:], INF) | dict.fromkeys(low, 0),
        "log": {1: 0, 0: -INF, INF: INF, -1: NAN, -INF: NAN},
        "elu": {0: 0, -20: -1, -INF: -1, INF: INF} | dict.fromkeys(low, -1),
        "softplus": {-INF: 0} | {x: x for x in high} | dict.fromkeys(low, 0),
        "sqrt": {0: 0, INF: INF, -1: NAN, -INF: NAN, LEAST: 2**-63},
        "rsqrt": {0: INF, INF: 0, -1: NAN, 1: 1, 4: 0.5, LEAST: 2.0**63},
        "cbrt": {0: 0, INF: INF, -INF: -INF, LEAST: 2**-42},
        "reciprocal": {0: INF, INF: 0, 1: 1, -4: -0.25, 2.0**126: LEAST, LEAST: 2.0**126},
        "sin": {0: 0, INF: NAN},
        "cos": {0: 1, -INF: NAN},
    }
    for name in "silu", "gelu", "approx_gelu", "hardswish":
        points[name] = {0: 0} | {x: x for x in high} | dict.fromkeys(low, 0)
    inputs = list({x for table in points.values() for x in table})
    for name, result in unary(run, points, floats(inputs, NAN)).items():
        actual = [result[inputs.index(x)] for x in points[name]]
        equal(floats(actual, result[-1]), floats(list(points[name].values()), NAN), name)


def test_functions_keep_their_relative_accuracy(run):
    exact = {"exp": np.exp, "log": np.log, "sqrt": np.sqrt, "cbrt": np.cbrt, "tanh": np.tanh}
    exact |= {"rsqrt": lambda x: x**-0.5, "erf": np.vectorize(math.erf)}
    x = floats(any_size(0), np.linspace(-100, 100, 4001), 88.72283)
    results = unary(run, [*exact, "sigmoid"], x)
    for name, function in exact.items():
        close(results[name], floats(function(x.astype("f8"))), 1e-6, 2 * LEAST, err_msg=name)
    assert abs(results["tanh"]).max() == results["sigmoid"].max() == 1


def test_exact_roots(run):
    scales = 2.0 ** np.arange(-42, 35, 4)[:, None]
    sides, edges = floats(np.arange(1, 4097) * scales), floats(np.arange(-256, 257) * scales)
    for result in run(lambda x: [x.sqrt(), x.power(0.5)], sides * sides):
        equal(result, sides)
    equal(run(lambda x: x.cbrt(), edges * edges * edges), edges)


def test_division_over_the_whole_range(run):
    random = np.random.default_rng(0)
    q, y = (
        random.integers(1, 4096, 20_000) * 2.0 ** random.integers(-126, 117, 20_000) for _ in "qy"
    )
    kept = (q * y >= LEAST) & (q * y <= GREATEST)
    equal(run(lambda x, y: x / y, floats((q * y)[kept]), floats(y[kept])), q[kept])

    special = np.meshgrid(*[[0, -0.0, 1, -3, LEAST, 2e38, -GREATEST / 2, INF, -INF, NAN]] * 2)
    x, y = floats(any_size(1), special[0]), floats(any_size(2), special[1])
    quotient, angle = run(lambda x, y: [x / y, x.arctan2(y)], x, y)
    close(quotient, x / y, 1.2e-7, 2 * LEAST)
    equal(
        np.signbit(quotient[x == 0]) | np.isnan(x / y)[x == 0],
        (np.signbit(x / y) | np.isnan(x / y))[x == 0],
    )
    close(angle, np.arctan2(x.astype("f8"), y), 1e-6, 2 * LEAST)


@pytest.mark.parametrize("zero", [-128, 3, 127])
def test_quantization_within_an_ulp_of_each_tie(run, zero):
    random = np.random.default_rng(0)
    scales = np.float32([1 + 2**-23, 1 - 2**-24, 1.5, *10 ** random.uniform(-9, 9, 9)])
    ties = (np.arange(-258, 258) + 0.5).astype("f4") * scales[:, None]
    near = (ties.view("i4")[..., None] + np.int32(range(-2, 3))).view("f4").reshape(len(scales), -1)
    x = np.hstack([near, np.tile(np.float32([NAN, INF, -INF, GREATEST]), (len(scales), 1))])
    found = run(lambda x: [x[i].quantize(xg.Quant(s, zero)) for i, s in enumerate(scales)], x)
    with np.errstate(over="ignore"):
        steps = np.rint(np.nan_to_num(x / scales[:, None]))
    equal(found, np.clip(steps + zero, -128, 127))


def test_powers(run):
    cases = [(2, k, 2.0**k) for k in range(-126, 128)]
    cases += [(-0.5, k, (-0.5) ** k) for k in range(-127, 127)]
    for base, root, k in itertools.product(range(2, 300), (1, 2, 4), range(1, 25)):
        if max(base**root, base**k) < 2**24:
            cases.append((base**root, k / root, base**k))
    cases += [(4.0**k, -0.5, 2.0**-k) for k in range(-60, 60)]
    cases += [(10, k, 10.0**k) for k in range(11)]
    x, y, expected = np.float32(cases).T.copy()
    equal(run(lambda x, y: x.power(y), x, y), expected)

    special = np.meshgrid(*[[0, -0.0, 0.5, -0.5, 1, -1, 2, 3, -3, 2.5, 1e30, INF, -INF, NAN]] * 2)
    x = floats(abs(any_size(3)))
    y = floats(np.random.default_rng(0).uniform(-140, 140, x.size) / np.log2(x), special[1])
    x = floats(x, special[0])
    close(run(lambda x, y: x.power(y), x, y), floats(x.astype("f8") ** y), 1e-6, 2 * LEAST)


def test_every_float16(run):
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    equal(run(lambda x: x.astype("f4"), halves), halves.astype("f4"))
    equal(run(lambda x: x.astype("f2"), halves.astype("f4")), halves)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("length", [40, 20_001])
def test_a_softmax_gives_hidden_scores_no_weight(run, length):
    x = np.random.default_rng(0).standard_normal((4, length), "f4")
    x[0, ::2], x[1, :-3], x[2, 1::3], x[3] = -INF, -GREATEST, -1e9, -INF
    weights, logarithms = run(lambda x: [x.softmax(), x.log_softmax()], x)
    close(weights, softmax(x.astype("f8")), 1e-5)
    close(np.exp(logarithms), softmax(x.astype("f8")), 1e-5)


@pytest.mark.parametrize("length", [771, 20_001])
def test_norms_with_an_outlier_or_a_large_mean(run, length):
    x = np.random.default_rng(0).standard_normal((6, length), "f4")
    x[0, 0], x[1, -1], x[2], x[3], x[4], x[5] = 3e4, -1e12, x[2] + 1e6, 0.1, 1.234e10, 0
    centered = x - x.mean(1, "f8", keepdims=True)
    results = run(lambda x: [x.layer_norm(), x.rms_norm(eps=1e-5)], x)
    for result, rows in zip(results, (centered, x.astype("f8")), strict=True):
        expected = rows / np.sqrt((rows * rows).mean(1, keepdims=True) + 1e-5)
        error, size = (np.linalg.norm(y[:, 1:-1], axis=1) for y in (result - expected, expected))
        assert (error <= 2e-6 * size).all()


@pytest.mark.parametrize(("length", "eps"), [(37, 0), (37, 1e-5), (20_001, 1e-5)])
def test_norms_of_finite_rows_of_any_size(run, length, eps):
    sizes = np.array([1e-33, 1e-20, 1e-9, 1, 1e10, 1e18, 1e19, 1e30, 3e38])[:, None]
    x = (np.random.default_rng(0).uniform(-0.5, 1, (9, length)) * sizes).astype("f4")
    x = np.concatenate([x, np.full((1, length), GREATEST, "f4")]).astype("f8")
    results = run(lambda x: [x.layer_norm(eps=eps), x.rms_norm(eps=eps)], x.astype("f4"))
    for result, rows in zip(results, (x - x.mean(1, keepdims=True), x), strict=True):
        expected = rows / np.sqrt((rows * rows).mean(1, keepdims=True) + eps)
        size = np.maximum(abs(expected).max(1, keepdims=True), LEAST)
        close(result / size, expected / size, atol=2e-6)


# Equal terms round the same way each time, which is the worst case for a running sum.
TERMS, TENTH = 1 << 21, float(np.float32(0.1))
LONG_SUMS = {
    "sum": (lambda x: x.sum(), TERMS * TENTH),
    "columns": (lambda x: x.reshape(-1, 512).mean(0), TENTH),
    "cumsum": (lambda x: x.cumsum(0), np.arange(1, TERMS + 1) * TENTH),
    "pool": (lambda x: x.reshape(1, 1024, -1, 1).avg_pool2d((1024, 2048)), TENTH),
    "dot": (lambda x: x @ x, TERMS * TENTH**2),
    "product": (lambda x: x.reshape(8, -1) @ x.reshape(-1, 8), TERMS / 8 * TENTH**2),
    "rms_norm": (lambda x: x.rms_norm(eps=0), 1),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_sums_of_millions_of_terms(gpu, pretend, name):
    pretend(cores=1, max_threads=128)
    build, expected = LONG_SUMS[name]
    close(evaluate(gpu, build, np.full(TERMS, TENTH, "f4")), expected, 5e-6)


def test_a_softmax_of_millions_of_rising_scores(gpu, pretend):
    pretend(max_threads=128)
    x = np.linspace(0, 3, TERMS, dtype="f4")
    close(evaluate(gpu, lambda x: x.softmax(), x), softmax(x.astype("f8")), 2e-6)


def test_attention_with_extreme_masks(run):
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 1, 600, 8), "f4")
    mask = np.zeros((3, 600), "f4")
    mask[0, :400], mask[1, 100:], mask[2, :-1] = -INF, -GREATEST, -1e9
    result = run(lambda q, k, v: q.attention(k, v, mask, scale=1), query[:, :, :3], key, value)
    scores = query[:, :, :3].astype("f8") @ key.swapaxes(2, 3) + mask
    close(result, softmax(scores) @ value, atol=1e-5)
