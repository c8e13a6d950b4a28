"""Sequences whose length or positions only a run knows, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import check, check_some, load, model, normal

import xgraph as xg

NUMBERS = {"zero": 0, "one": 1, "two": 2, "last": -1, "first": [0], "yes": True, "nothing": 0.0}


def looping(step, end, start="s = SequenceEmpty()", inputs=""):
    """A loop over the rows of x, whose step makes the sequence `new` of `old`. It gives `t`."""
    body = f"""{start}  sizes = Shape(x)  n = Gather(sizes, zero)
        t = Loop (n, yes, s) <body = b (int64 i, bool c, seq(float[]) old) =>
            (bool on, seq(float[]) new) {{ on = Identity(c)  row = Gather(x, i)  {step} }}>
        {end}"""
    return model(f"(float[n, m, 2] x{inputs}) => (float y)", body, **NUMBERS)


def either(condition, if_true, if_false, kind="seq(float[])"):
    return f"""If ({condition}) <then_branch = p () => ({kind} a) {{ {if_true} }},
        else_branch = q () => ({kind} b) {{ {if_false} }}>"""


APPEND = "new = SequenceInsert(old, row)"
POSITIVE = "h = Gather<axis = 1>(row, zero)  k = Greater(h, nothing)  r = Compress<axis=0>(row, k)"
RUNS = [[normal(*shape, 2)] for shape in [(5, 3), (1, 1), (40, 2)]]


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 1), (-1, 1), (0, 0), (1, 0)])
def test_a_loop_appends(axis, new_axis):
    end = f"y = ConcatFromSequence <axis = {axis}, new_axis = {new_axis}> (t)"
    check(looping(APPEND, end), *RUNS, [normal(3, 0, 2)])


def test_a_branch_appends_items_of_found_sizes(device):
    insert = f"{POSITIVE}  u = Transpose(r)  a = SequenceInsert(old, u)"
    step = f"skips = Equal(i, one)  new = {either('skips', 'a = Identity(old)', 'SECOND')}"
    step = step.replace("SECOND", insert.replace(" a =", " b ="))
    check_some(looping(step, "y = ConcatFromSequence <axis = 1> (t)"), RUNS, device)


def test_a_step_reads_what_earlier_ones_appended():
    total = either("later", "e = SequenceAt(old, last)  a = Add(e, row)", "b = Neg(row)", "float[]")
    step = f"later = Greater(i, zero)  sum = {total}  new = SequenceInsert(old, sum)"
    proto = looping(step, "y = SequenceAt(t, last)")
    check(proto, *RUNS)
    assert load(proto).outputs[0].shape == ("m", 2)


def test_items_keep_their_order_through_insertions_and_erasures():
    step = f"""{POSITIVE}  half = Div(i, two)  back = Sub(last, half)
        more = SequenceInsert(old, r, half)  most = SequenceInsert(more, row, back)
        new = SequenceErase(most, i)"""
    check(looping(step, "y = ConcatFromSequence <axis = 0> (t)"), *RUNS)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "split", ["(x)", ", keepdims = 0> (x)", ", keepdims = 0> (x, one)", "(x, two)", "(x, sizes)"]
)
def test_a_dynamic_axis_is_split_and_mapped(axis, split):
    split = split if split.startswith(",") else f"> {split}"
    body = f"""s = SplitToSequence <axis = {axis} {split}  part = SequenceAt(s, last)
        t = SequenceMap <body = b (float[] a) => (float[] c) {{ c = CumSum(a, zero) }}> (s)
        y = ConcatFromSequence <axis = {0 if "keep" in split else axis}> (t)
        count = SequenceLength(t)"""
    signature = "(float[n, n, 3] x, int64[k] sizes) => (float y, float part, int64 count)"
    runs = [[normal(sum(sizes), sum(sizes), 3), np.array(sizes)] for sizes in ([2, 0, 3], [1])]
    check(model(signature, body, **NUMBERS), *runs)


def test_a_split_by_ones_gives_parts_of_a_fixed_size():
    body = """n = Shape(x)  ones = ConstantOfShape <value = int64[1] {1}> (n)
        s = SplitToSequence(x, ones)  y = SequenceAt(s, i)"""
    proto = model("(float[n] x, int64 i) => (float y)", body)
    check(proto, [normal(4), np.array(-2)])
    assert load(proto).outputs[0].shape == (1,)


@pytest.mark.parametrize(
    ("step", "end", "position"),
    [
        (APPEND, "y = SequenceAt(t, p)", 5),
        (APPEND, "u = SequenceErase(t, p)  y = SequenceAt(u, zero)", -6),
        (APPEND, "e = SequenceAt(t, zero)  u = SequenceInsert(t, e, p)  y = SequenceAt(u, one)", 6),
        (f"{POSITIVE}  new = SequenceInsert(old, r)", "y = ConcatFromSequence <axis = 1> (t)", 0),
    ],
)
def test_a_run_checks_positions_and_sizes(step, end, position):
    session = xg.Session(load(looping(step, end, inputs=", int64 p")))
    with pytest.raises(xg.Error, match=r"\(\w*Sequence\w*\): .* out of range"):
        session(np.linspace(-1, 1, 30, dtype=np.float32).reshape(5, 3, 2), position)


def test_mixed_ranks_are_refused():
    with pytest.raises(xg.Error, match="need one dtype and rank"):
        load(looping(APPEND, "y = SequenceAt(t, last)", "s = SequenceConstruct(x)"))
