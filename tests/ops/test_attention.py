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
