"""Which keys a query sees."""

import numpy as np
import pytest
from sketch import Sketch, evaluate, graph_of

import xgraph as xg
from xgraph.pytest_plugin import Golden


def operands(queries, keys, channels=8):
    t = Sketch(0)
    return t.data((1, 4, queries, 8)), t.data((1, 2, keys, 8)), t.data((1, 2, keys, channels))


def query_by_query(query, key, value, seen):
    result = np.zeros((*query.shape[:3], value.shape[3]))
    for head, row in np.ndindex(query.shape[1:3]):
        keys, values = (x[0, head // 2, seen[row]].astype(np.float64) for x in (key, value))
        weights = np.exp(keys @ query[0, head, row] / 8**0.5)
        result[0, head, row] = (weights / weights.sum()) @ values
    return result


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (3, 70), (70, 3), (150, 60)])
@pytest.mark.parametrize("causal", ["start", "end"])
def test_alignment(device, causal, queries, keys):
    arrays = operands(queries, keys)
    seen = np.tri(queries, keys, keys - queries if causal == "end" else 0, bool)
    result = evaluate(device, lambda q, k, v: q.attention(k, v, causal=causal), *arrays)
    np.testing.assert_allclose(result, query_by_query(*arrays, seen), atol=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("queries", "keys"), [(1, 600), (60, 70), (70, 60)])
@pytest.mark.parametrize("causal", [False, "end"])
def test_what_is_hidden_has_no_effect(device, causal, queries, keys):
    query, key, value = arrays = operands(queries, keys, 70)
    mask = Sketch(1).data((queries, keys)) > 0
    mask[0, [2, 9, -5, -3]] = mask[1:2] = False
    key[0, 0, 2, 0], key[0, 0, -5, 1] = np.nan, np.nan
    value[0, 1, 9, 69], value[0, 1, -3, 0] = np.nan, np.inf
    seen = mask & np.tri(queries, keys, keys - queries if causal else keys, bool)
    result = evaluate(device, lambda q, k, v: q.attention(k, v, mask, causal=causal), *arrays)
    np.testing.assert_allclose(result, query_by_query(query, key, value, seen), atol=1e-5)


def window_of(queries, keys, causal, window):
    last = np.arange(queries)[:, None] + (keys - queries if causal == "end" else 0)
    return (np.arange(keys) <= last) & (np.arange(keys) > last - window)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [(1, 700, 300), (3, 70, 1), (150, 200, 20), (150, 64, 9), (5, 1, 2), (9, 9, 2**30)],
)
@pytest.mark.parametrize("causal", ["start", "end"])
def test_a_window_hides_earlier_keys(device, causal, queries, keys, window):
    query, key, value = operands(queries, keys)
    key[0, 0, 0, 0], value[0, 1, 0, 0] = np.nan, np.inf
    mask = Sketch(1).data((queries, keys)) > -1
    seen = mask & window_of(queries, keys, causal, window)

    def attend(q, k, v):
        return q.attention(k, v, mask, causal=causal, window=window)

    result = evaluate(device, attend, query, key, value)
    np.testing.assert_allclose(result, query_by_query(query, key, value, seen), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 3}, "needs causal"),
        ({"window": 0, "causal": "end"}, "at least 1, not 0"),
        ({"window": 2**31, "causal": "end"}, "from 1 to"),
        ({"window": 2.5, "causal": "end"}, "must be an integer"),
    ],
)
def test_a_bad_window_is_refused(settings, message):
    with pytest.raises(xg.Error, match=message):
        graph_of(lambda q, k, v: q.attention(k, v, **settings), *operands(1, 5))


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_cache_of_any_length_is_read_in_place(device, dtype, window):
    b = xg.Builder()
    query = b.input("q", (1, 4, "n", 8))
    key, value = (b.input(name, (1, 2, "m", 8), dtype) for name in "kv")
    session = device(
        b.output("y", query.attention(key, value, causal="end", window=window)).build()
    )
    for queries, keys in (2, 127), (3, 1023), (1, 513), (1, 1024), (30, 600):
        query, *cache = operands(queries, keys)
        arrays = query, *(x.astype(dtype) for x in cache)
        seen = window_of(queries, keys, "end", window or keys)
        np.testing.assert_allclose(session(*arrays), query_by_query(*arrays, seen), atol=1e-5)
    if device.kind != "reference":
        steps = session.plan(dict(zip("qkv", arrays, strict=True))).steps
        assert all("attention" in step.kernel for step in steps)


def test_only_a_float32_query_takes_other_floats():
    query, key, value = operands(1, 5)
    with pytest.raises(xg.Error, match="float16 and float32 differ"):
        graph_of(lambda q, k, v: q.attention(k, v), query.astype("float16"), key, value)


def test_true_is_refused_for_sizes_that_differ():
    with pytest.raises(xg.Error, match="as many queries as keys, not 1 and 5"):
        graph_of(lambda q, k, v: q.attention(k, v, causal=True), *operands(1, 5))
    with pytest.raises(xg.Error, match="'start' or 'end', not 'last'"):
        graph_of(lambda q, k, v: q.attention(k, v, causal="last"), *operands(1, 5))


def dynamic(causal, keys="m"):
    b = xg.Builder()
    query = b.input("q", (1, 4, "n", 8))
    key, value = (b.input(name, (1, 2, keys, 8)) for name in "kv")
    return b.output("y", query.attention(key, value, causal=causal)).build()


@pytest.mark.parametrize("format", ["xgraph", "text"])
def test_true_is_checked_on_the_run(device, format):
    session = device(xg.load(dynamic(True).to_bytes(format)))
    arrays = operands(5, 5)
    expected = query_by_query(*arrays, np.tri(5, dtype=bool))
    np.testing.assert_allclose(session(*arrays), expected, atol=1e-5)
    with pytest.raises(xg.Error, match="as many queries as keys"):
        session(*operands(1, 5))


@pytest.mark.parametrize("keys", ["n", "m"])
def test_a_golden_text_that_says_true_still_passes(tmp_path, keys):
    text = dynamic("start", keys).to_bytes("text")
    old = text.replace(b"causal='start', softmax='hiding', window=0", b"causal=True")
    assert old != text and xg.load(old) == dynamic("start", keys)
    (tmp_path / "test.xgt").write_bytes(old)
    Golden(tmp_path, "test", update=False)(dynamic(True, keys), format="text")
