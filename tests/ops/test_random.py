"""Random numbers: their bits, their distributions, and what each run and session draws."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import load, model

import xgraph as xg

COUNT = 200_000


def distance(samples, cdf):
    """Kolmogorov's statistic. Honest samples exceed 2.5 once in 100,000 tries."""
    chances = np.array([cdf(x) for x in np.sort(samples, None).tolist()])
    return abs(chances - (np.arange(chances.size) + 0.5) / chances.size).max() * chances.size**0.5


def normal_cdf(x):
    return math.erfc(-x / math.sqrt(2)) / 2


def noise_graph():
    b = xg.Builder()
    seed, n = b.input("seed", (), np.int64), b.input("x", ("n",)).shape[0]
    return (
        b.output("u", seed.random_uniform((2, n))).output("z", seed.random_normal((n, 2))).build()
    )


def test_devices_agree_on_every_bit(device):
    session, reference = device(noise_graph()), xg.Session(noise_graph(), device="reference")
    for seed, n in (0, 0), (7, 1), (-(1 << 63), 20_001):
        arrays = np.int64(seed), np.zeros(n, np.float32)
        assert [a.tobytes() for a in session(*arrays)] == [a.tobytes() for a in reference(*arrays)]


def test_the_generator_is_splitmix64():
    # Scrambling leaves a seed of 0 as it is. These are the first numbers of that sequence.
    words = 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F
    b = xg.Builder()
    result = xg.Session(b.output("u", b.random_uniform(0, 3)).build())()
    assert result.tolist() == [word % 2**24 / 2**24 for word in words]


def test_distributions():
    session, x = xg.Session(noise_graph()), np.zeros(COUNT // 2, np.float32)
    (uniform, normal), (_, other) = session(np.int64(1), x), session(np.int64(2), x)
    assert distance(uniform, float) < 2.5
    assert distance(normal, normal_cdf) < 2.5
    assert abs((normal**4).mean() - 3) < 0.1
    for a, b in (normal.ravel(), other.ravel()), normal.T, uniform:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.015


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_uniform_numbers_stay_below_one(dtype):
    b = xg.Builder()
    assert xg.Session(b.output("u", b.random_uniform(3, 20_000, dtype)).build())().max() < 1


@pytest.mark.parametrize(
    ("seed", "shape", "dtype", "message"),
    [(0.5, 3, "float32", "not float32"), ([1, 2], 3, "float32", "one integer"),
     (1, -3, "float32", "negative"), (1, 3, "int32", "float type")],
)  # fmt: skip
def test_bad_arguments(seed, shape, dtype, message):
    with pytest.raises(xg.Error, match=message):
        xg.Builder().random_normal(seed, shape, dtype)


DRAWS = model(
    "(float[n] x) => (float a, float b, float c, float d)",
    "a = RandomNormalLike(x)  b = RandomNormalLike(x)"
    "  c = RandomUniformLike<seed = 2.5>(x)  d = RandomNormal<seed = 1.0, shape = [4]>()",
)


def test_onnx_draws_anew_and_repeats_only_with_a_seed(device):
    graph = xg.load(load(DRAWS).to_bytes())
    runs = [
        [session(np.zeros(n, np.float32)) for n in (4, 4, 1)]
        for session in (device(graph), device(graph), xg.Session(graph, device="reference"))
    ]
    unseeded = [array.tobytes() for session in runs for run in session for array in run[:2]]
    assert len(set(unseeded)) == len(unseeded)
    seeded = [[array[:1].tobytes() for run in session for array in run[2:]] for session in runs]
    assert seeded[0] == seeded[1] == seeded[2]
    assert len(set(seeded[0])) == 6


def test_each_step_of_a_loop_draws_anew(device):
    body = "b (int64 i, bool k) => (bool k, float r, float s) { r = RandomNormal<shape = [2]>()"
    body += "  s = RandomNormal<shape = [2], seed = 3.0>() }"
    session = device(
        load(model("(int64 n) => (float y, float z)", f'y, z = Loop<body = {body}>(n, "")'))
    )
    assert len(np.unique([session(np.array(3)) for _ in range(2)])) == 24


def test_threads_share_out_one_sequence():
    graph, x = load(DRAWS), np.zeros(3000, np.float32)
    shared, alone = xg.Session(graph), xg.Session(graph)
    with ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda _: shared(x)[2].tobytes(), range(100)))
    assert sorted(drawn) == sorted(alone(x)[2].tobytes() for _ in drawn)


def run(body, x, outputs="float y"):
    shape = ",".join(map(str, x.shape))
    return xg.Session(load(model(f"(float[{shape}] x) => ({outputs})", body)))(x)


def test_onnx_distributions():
    x = np.full(COUNT // 4, 0.3, np.float32)
    y = run("y = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x)", x)
    assert distance(y, lambda v: normal_cdf((v - 3) / 2)) < 2.5
    y = run("y = RandomUniform<low = -1.0, high = 3.0, shape = [9000], seed = 1.0>()", x)
    assert distance(y, lambda v: (v + 1) / 4) < 2.5
    y = run("y = Bernoulli<dtype = 9, seed = 1.0>(x)", x, "bool y")
    assert y.dtype == bool
    assert abs(y.mean() - 0.3) < 0.01
    logits = np.float32([[-np.inf, 0, math.log(3), -np.inf], [9, 9, -np.inf, 9]])
    y = run("y = Multinomial<sample_size = 30000, seed = 1.0>(x)", logits, "int32 y")
    shares = [np.bincount(row, minlength=4) / 30_000 for row in y]
    np.testing.assert_allclose(shares, [[0, 1 / 4, 3 / 4, 0], [1 / 3, 1 / 3, 0, 1 / 3]], rtol=0.05)


def test_dropout_in_training():
    x = np.full(COUNT, 3, np.float32)
    body = "r = Constant<value = float {0.25}>()  t = Constant<value = bool {1}>()"
    y, kept = run(body + "  y, kept = Dropout(x, r, t)", x, "float y, bool kept")
    np.testing.assert_array_equal(y, kept * 4)
    assert abs(kept.mean() - 0.75) < 0.01
