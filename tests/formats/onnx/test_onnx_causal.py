"""The causal masks that exporters write become `causal=`, and keep ONNX Runtime's results."""

import numpy as np
import pytest
from onnx_models import check, load, model, normal

import xgraph as xg

SIZES = """
    qs = Shape(q)  n = Gather(qs, two)  ps = Shape(pk)  past = Gather(ps, two)  total = Add(n, past)
    square = Shape <start = 2, end = 3> (q)  before = Shape <start = 2, end = 3> (pk)
    wide = Add(square, before)  matrix = Concat <axis = 0> (square, wide)
    k = Concat <axis = 2> (pk, nk)  v = Concat <axis = 2> (pv, nv)
    kt = Transpose <perm = [0, 1, 3, 2]> (k)  products = MatMul(q, kt)
    columns = Range(zero, total, one)  places = Range(past, total, one)
    rows = Unsqueeze(places, last)  padding = Unsqueeze(real, middle)
"""
#: Each makes `mask`, or else `scores`.
MASKS = {
    "is_causal": """ones = Expand(unit, matrix)  lower = Trilu <upper = 0> (ones, past)
        later = Equal(lower, nought)  mask = Where(later, fill, nought)""",
    "from the first key": """full = Expand(fill, matrix)  mask = Trilu(full, one)""",
    "ranges and padding": """seen = LessOrEqual(columns, rows)  both = And(seen, padding)
        mask = Where(both, nought, fill)""",
    "masked_fill": """later = Greater(columns, rows)  hidden = Not(padding)
        either = Or(later, hidden)  scores = Where(either, fill, products)""",
    "zeros for the past": """own = Range(zero, n, one)  next = Add(own, one)
        ends = Unsqueeze(next, last)  seen = Less(own, ends)  new = Where(seen, nought, fill)
        left = Concat <axis = 0> (square, before)  old = Expand(nought, left)
        joined = Concat <axis = 1> (old, new)  mask = Where(padding, joined, fill)""",
    "assigned in place": """full = Expand(lowest, matrix)  upper = Trilu(full, one)
        later = Greater(columns, rows)  factor = Cast <to = 1> (later)  causal = Mul(upper, factor)
        own = Range(zero, n, one)  down = Unsqueeze(own, last)
        i = Expand(down, matrix)  j = Expand(columns, matrix)
        i1 = Unsqueeze(i, last)  j1 = Unsqueeze(j, last)  index = Concat <axis = 2> (i1, j1)
        assigned = ScatterND(upper, index, causal)  counted = Cast <to = 1> (padding)
        sum = Add(assigned, counted)  hidden = Equal(sum, nought)
        mask = Where(hidden, lowest, assigned)""",
}
LOWEST = np.finfo(np.float32).min


def exported(mask, fill, clears_nan=False):
    scores = mask if "scores" in mask else f"{mask}  scores = Add(products, mask)"
    weights = (
        "nan = IsNaN(soft)  w = Where(nan, nought, soft)" if clears_nan else "w = Identity(soft)"
    )
    return model(
        """(float[b, 2, n, 8] q, float[b, 2, n, 8] nk, float[b, 2, n, 8] nv, float[b, 2, p, 8] pk,
        float[b, 2, p, 8] pv, bool[b, t] given) => (float y)""",
        f"""{SIZES}  real = Gather <axis = 1> (given, columns)
        {scores}  soft = Softmax(scores)  {weights}  y = MatMul(w, v)""",
        zero=0,
        one=1,
        two=2,
        last=[-1],
        middle=[1, 2],
        nought=0.0,
        unit=1.0,
        fill=np.float32(fill),
        lowest=LOWEST,
    )


def arrays(tokens, past):
    """The last sequence is padded on the left, so that its first queries see only padding."""
    real = np.arange(tokens + past) >= np.array([[0], [0], [past + tokens // 2]])
    counts = tokens, tokens, tokens, past, past
    return [*(normal(3, 2, n, 8, seed=i) for i, n in enumerate(counts)), real]


def spoiled(position, number):
    operands = arrays(6, 2)
    operands[position][:2, 0, 3, 5] = number
    return operands


SPOILED = [spoiled(position, x) for position in (1, 2) for x in (np.nan, np.inf, -np.inf)]


@pytest.mark.parametrize("clears_nan", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
@pytest.mark.parametrize("name", MASKS)
def test_each_form_of_mask(name, fill, clears_nan):
    proto = exported(MASKS[name], fill, clears_nan)
    (node,) = (node for node in load(proto).nodes if node.op.name == "attention")
    assert node.attrs["causal"] == ("start" if name == "from the first key" else "end")
    check(proto, arrays(5, 3), arrays(1, 4), arrays(4, 0), arrays(0, 2), *SPOILED)


@pytest.mark.parametrize(
    ("name", "fill", "clears_nan"),
    [
        ("ranges and padding", LOWEST, True),
        ("masked_fill", -np.inf, False),
        ("from the first key", -np.inf, False),
    ],
)
def test_later_keys_on_every_device(name, fill, clears_nan, device):
    check(
        exported(MASKS[name], fill, clears_nan), arrays(6, 2), arrays(1, 4), *SPOILED, device=device
    )


def test_fixed_sizes():
    graph = load(exported(MASKS["is_causal"], -np.inf)).specialize(b=3, n=6, p=2, t=8)
    for operands in SPOILED:
        wanted = xg.Session(graph, device="reference")(*operands)
        np.testing.assert_allclose(xg.Session(graph)(*operands), wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["is_causal", "assigned in place"])
def test_memory_does_not_grow_with_the_square(name):
    session = xg.Session(load(exported(MASKS[name], LOWEST)))
    names = [port.name for port in session.graph.inputs]
    operands = [x[:1] for x in arrays(20_000, 1)]
    assert session.plan(dict(zip(names, operands, strict=True))).arena_size < 20 << 20


def test_a_mask_that_leaves_later_keys_some_weight_stays():
    proto = exported(MASKS["ranges and padding"], -5.0)
    assert all(node.attrs.get("causal", "none") == "none" for node in load(proto).nodes)
    check(proto, arrays(5, 3))


def test_indices_that_count_through_a_tensor_take_no_gather():
    proto = model(
        "(float[b, n] x) => (float y)",
        """s = Shape(x)  bs = Gather(s, zero)  n = Gather(s, one)  i = Range(zero, bs, one)
        j = Range(zero, n, one)  down = Unsqueeze(i, ends)  across = Unsqueeze(j, last)
        grid = Add(down, across)  shape = Shape(grid)  i1 = Expand(down, shape)
        j1 = Expand(across, shape)  index = Concat <axis = -1> (i1, j1)  y = GatherND(x, index)""",
        zero=0,
        one=1,
        last=[-1],
        ends=[1, 2, 3],
    )
    assert "take" not in check(proto, [normal(2, 3)], [normal(1, 1)])


def test_a_decoding_step_reads_the_cache_only_to_attend():
    session = xg.Session(load(exported(MASKS["ranges and padding"], LOWEST)))
    names = [port.name for port in session.graph.inputs]
    steps = session.plan(dict(zip(names, arrays(1, 9), strict=True))).steps
    assert not any("reduce" in step.kernel for step in steps)
