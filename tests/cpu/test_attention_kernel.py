"""The paths through the CPU's attention kernel that small cases do not reach."""

import numpy as np
import pytest
from devices import CPUS, REFERENCE
from sketch import Sketch, graph_of

import xgraph as xg

pytestmark = pytest.mark.parametrize("cpu", CPUS, ids=str)


def check(device, function, *arrays, **options):
    graph = graph_of(function, *arrays)
    actual = device(graph, **options)(*arrays)
    np.testing.assert_allclose(actual, REFERENCE(graph)(*arrays), 2e-5, 2e-5, equal_nan=False)


def heads(queries, keys, depth=16, width=16):
    t = Sketch(0)
    return t.data((1, 6, queries, depth)), t.data((1, 2, keys, depth)), t.data((1, 2, keys, width))


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("queries", [1, 9])
class TestWithFewOrManyRows:
    def test_heads_wider_than_the_scratch(self, cpu, queries, threads):
        query, *cache = heads(queries, 270, 1100, 530)
        cache = (x.astype("float16") for x in cache)
        check(cpu, lambda q, k, v: q.attention(k, v), query, *cache, threads=threads)

    def test_scores_that_keep_rising(self, cpu, queries, threads):
        slope = np.linspace(-90, 0, 4500, dtype=np.float32)
        arrays = heads(queries, 4500)
        check(cpu, lambda q, k, v: q.attention(k, v, slope), *arrays, threads=threads)

    def test_a_mask_that_hides_whole_rounds_and_parts(self, cpu, queries, threads):
        _, key, value = arrays = heads(queries, 900)
        mask = np.zeros((6, 1, 900), bool)
        mask[1:, :, 300:333] = mask[4, :, -1] = True
        key[:, :, :300] = value[:, :, 333:-1] = np.nan
        check(cpu, lambda q, k, v: q.attention(k, v, mask), *arrays, threads=threads)

    def test_values_whose_sum_overflows(self, cpu, queries, threads):
        query, key, value = heads(queries, 700)
        large = np.float32(2e38) + value * np.float32(1e37)
        check(cpu, lambda q, k, v: q.attention(k, v), query, key, large, threads=threads)

    def test_the_mean_of_many_equal_values(self, cpu, queries, threads):
        query, key = np.zeros((1, 1, 3 * queries, 1), "f"), np.zeros((1, 1, 1 << 18, 1), "f")
        graph = graph_of(lambda q, k: q.attention(k, k + 0.1), query, key)
        np.testing.assert_allclose(cpu(graph, threads=threads)(query, key), 0.1, rtol=2e-6)


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("queries", [6, 11, 27])
def test_a_few_rows_after_whole_vectors(cpu, queries, threads):
    arrays = *heads(queries, 300), Sketch(1).data((6, queries, 300))
    check(cpu, lambda q, k, v, m: q.attention(k, v, m, causal="end"), *arrays, threads=threads)


@pytest.mark.parametrize("window", [None, 300])
def test_one_program_serves_every_cache_and_ignores_its_capacity(cpu, window):
    b = xg.Builder()
    query, used = b.input("q", (1, 6, "n", 16)), b.input("used", ("m",))
    key, value = (b.input(name, (1, 2, "capacity", 16), "float16") for name in "kv")
    key, value = (x.slice((0, 0, 0, 0), (1, 2, used.shape[0], 16)) for x in (key, value))
    graph = b.output("y", query.attention(key, value, causal="end", window=window)).build()
    session, reference = cpu(graph, threads=4), REFERENCE(graph)
    for queries, keys in (2, 3), (3, 255), (2, 256), (2, 777), (70, 1001), (400, 400):
        query, *cache = heads(queries, 2000)
        roomy, tight = (
            (query, np.zeros(keys, "f"), *(x[:, :, :capacity].astype("float16") for x in cache))
            for capacity in (2000, keys + 1)
        )
        np.testing.assert_allclose(session(*tight), reference(*tight), atol=1e-5)
        np.testing.assert_array_equal(session(*roomy), session(*tight))
    assert len(session.backend.programs) == 1
