"""Exported decoders keep their caches as state, and no run copies one."""

import numpy as np
import pytest
from onnx_attention import HEADS, SHARED, SIZE, call, grouped, step
from onnx_models import check, load, model, normal, oracle

import xgraph as xg
from xgraph.compiler.state import choose_storage

PAIRS = {"pk": "keys", "pv": "values"}
#: Ways to attend over [b, heads, n, SIZE] with grouped heads.
JOINED = """keys = Concat <axis = 2> (pk, k0)  values = Concat <axis = 2> (pv, v) """ + "".join(
    f"""{x}1 = Unsqueeze({x}, two)  {x}2 = Expand({x}1, copies)  {x}3 = Reshape({x}2, merged) """
    for x in ("keys", "values")
)
BODIES = {
    "spelled out": JOINED
    + """turned = Transpose <perm = [0, 1, 3, 2]> (keys3)  scores = MatMul(q, turned)
    weights = Softmax(scores)  y = MatMul(weights, values3)""",
    "Attention": "y, keys, values = Attention <is_causal = 1> (q, k0, v, , pk, pv)",
    "MultiHeadAttention": JOINED
    + """q1 = Transpose <perm = [0, 2, 1, 3]> (q)  q2 = Reshape(q1, flat) """
    + "".join(
        f"{x}4 = Transpose <perm = [0, 2, 1, 3]> ({x}3)  {x}5 = Reshape({x}4, flat) "
        for x in ("keys", "values")
    )
    + call("MultiHeadAttention", ["q2", "keys5", "values5"], "y", num_heads=HEADS),
}


def decoder(name, kind):
    heads = {"q": HEADS, "k": SHARED, "v": SHARED}
    inputs = [f"{kind}[b, {count}, n, {SIZE}] {x}" for x, count in heads.items()]
    inputs += [f"{kind}[b, {SHARED}, past, {SIZE}] {x}" for x in PAIRS]
    return model(
        f"({', '.join(inputs)}) => ({kind}[] y, {kind}[] keys, {kind}[] values)",
        "k0 = Add(k, k) " + BODIES[name],
        opset=23,
        two=[2],
        copies=[1, 1, HEADS // SHARED, 1, 1],
        merged=[0, HEADS, -1, SIZE],
        flat=[0, 0, -1],
    )


def assert_no_copy(session, inputs, state):
    """Only attention may touch more than a fraction of a cache."""
    cache = state["pk"].nbytes
    names = [port.name for port in session.graph.inputs]
    steps = session.plan(dict(zip(names, inputs, strict=True)), state=state).steps
    large = [step for step in steps if step.bytes >= cache]
    assert large and all(any("attention" in node for node in step.nodes) for step in large)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", BODIES)
def test_a_concatenated_cache(name, dtype):
    graph = load(decoder(name, "float" if dtype is np.float32 else "float16")).with_state(PAIRS)
    assert all(choose_storage(graph, state) == (True, 2, False) for state in graph.states)
    (attention,) = (node for node in graph.nodes if node.op.name == "attention")
    read = [x.inputs[0] if x.op.name == "cast" else x for x in attention.inputs[1:]]
    assert all(x is state.update for x, state in zip(read, graph.states, strict=True))
    assert attention.attrs["causal"] == ("end" if name == "Attention" else "none")

    session, caches = xg.Session(graph), [np.zeros((2, SHARED, 0, SIZE), np.float32)] * 2
    state = session.new_state()
    for tokens in 70, 1, 1:
        new = [normal(2, count, tokens, SIZE, seed=i) for i, count in enumerate((HEADS, 2, 2))]
        new = [x.astype(dtype) for x in new]
        wanted, *caches = oracle(decoder(name, "float"), *(np.float32(x) for x in new), *caches)
        atol = 1e-5 if dtype is np.float32 else 5e-3
        np.testing.assert_allclose(session(*new, state=state), wanted, atol=atol)
    np.testing.assert_array_equal(state["pv"], caches[1])
    assert_no_copy(session, new, state)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_group_query_attention_with_a_padded_batch(dtype, device):
    proto = grouped(do_rotary=1)
    graph = load(grouped(do_rotary=1, kind="float" if dtype is np.float32 else "float16"))
    session = device(graph.with_state(PAIRS))
    state, caches = session.new_state(), [np.zeros((2, SHARED, 0, SIZE), np.float32)] * 2
    for tokens, total in (30, 30), (1, 31), (1, 32), (1, 33):
        x, _, _, mask = step(proto, tokens, total - tokens, total, [total, total - 3])
        x = x.astype(dtype)
        wanted, *caches = oracle(proto, np.float32(x), *caches, mask)
        actual, atol = session(x, mask, state=state), 2e-5 if dtype is np.float32 else 5e-3
        np.testing.assert_allclose(actual[:, :27], wanted[:, :27], atol=atol)
    assert state.sizes == {"b": 2, "past": 33} and state["pk"].dtype == dtype
    np.testing.assert_allclose(state["pk"][:, :, :30], caches[0][:, :, :30], atol=atol)
    if device.kind != "reference":
        assert_no_copy(session, [x, mask], state)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("reader", ["none", "past", "joined", "result"])
def test_a_scatter_after_an_append(reader, optimize):
    b = xg.Builder()
    x, place, past = b.input("x", (2, 3)), b.input("place", (), np.int64), b.state("s", ("n", 3))
    joined = past.concatenate(x)
    result = joined.at[place].add(x[0])
    read = {"none": x, "past": past, "joined": joined, "result": result}[reader]
    graph = b.update(past, result).output("sum", result.sum()).output("read", read).build()
    sessions = xg.Session(graph, optimize=optimize), xg.Session(graph, device="reference")
    states = [session.new_state() for session in sessions]
    for i, place in enumerate([1, 0, -1]):
        arrays = normal(2, 3, seed=i), np.array(place)
        actual, wanted = (s(*arrays, state=t) for s, t in zip(sessions, states, strict=True))
        np.testing.assert_allclose(actual[1], wanted[1], atol=1e-6)
        np.testing.assert_allclose(states[0]["s"], states[1]["s"], atol=1e-6)


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_tensor_scatter_writes_in_place(kind):
    proto = model(
        f"({kind}[b, 2, 50, 4] pk, {kind}[b, 2, n, 4] new, int64[b] at)"
        f" => ({kind}[] keys, {kind}[] y)",
        "keys = TensorScatter(pk, new, at)  y = Neg(new)",
        opset=24,
    )
    graph = load(proto).with_state({"pk": "keys"})
    assert choose_storage(graph, graph.states[0]).overwrites
    session, new = xg.Session(graph), normal(2, 2, 3, 4).astype(graph.inputs[0].dtype)
    state, wanted = session.new_state(), np.zeros((2, 2, 50, 4), new.dtype)
    for starts in np.array([[0, 47], [2, 5]]):
        session(new, starts, state=state)
        wanted = oracle(proto, wanted, new, starts)[0]
    np.testing.assert_array_equal(state["pk"], wanted)
    for starts in np.array([[48, 0], [-1, 0]]):
        with pytest.raises(xg.Error, match="out of range"):
            session(new, starts, state=session.new_state())


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("offset", "causal"), [("past", "end"), ("zero", "start"), ("one", "none")]
)
def test_a_built_mask_becomes_causal(offset, causal, padded):
    proto = model(
        "(float[b, 2, n, 8] q, float[b, 2, p, 8] pk, bool[b, 1, 1, t] real) => (float[] y)",
        f"""k = Concat <axis = 2> (pk, q)
        qs = Shape(q)  n = Gather(qs, two)  ps = Shape(pk)  past = Gather(ps, two)
        total = Add(n, past)  columns = Range(zero, total, one)  tokens = Range(zero, n, one)
        places = Add(tokens, {offset})  rows = Unsqueeze(places, axes)
        seen = LessOrEqual(columns, rows)  picked = Gather <axis = 3> (real, columns)
        both = And(seen, picked)
        y = Attention(q, k, k, {"both" if padded else "seen"})""",
        opset=23,
        zero=0,
        one=1,
        two=2,
        axes=[0, 1, 3],
    )
    (node,) = (node for node in load(proto).nodes if node.op.name == "attention")
    assert (node.attrs["causal"], len(node.inputs)) == (causal, 3 + (padded or causal == "none"))
    for n, past in (3, 4), (1, 2), (4, 0):
        real = (normal(2, 1, 1, n + past) > -0.5) | (np.arange(n + past) == 0)
        check(proto, [normal(2, 2, n, 8), normal(2, 2, past, 8, seed=1), real], device=xg.Session)
