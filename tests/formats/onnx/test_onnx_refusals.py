"""One error lists all that a model lacks support for, with only the hints that help."""

import onnx
import pytest
from onnx_models import load, model

import xgraph as xg


def refusal(*arguments, **options):
    with pytest.raises(xg.Error) as raised:
        load(model(*arguments, **options))
    return [line.strip() for line in str(raised.value).splitlines()[1:]]


def test_settings_and_dtypes_after_a_refused_node():
    lines = refusal(
        "(float[n, 3, 8, 8] x) => (float y, uint32 z)",
        """a = local.Custom(x)  b = Relu(a)  c = Gelu <approximate = "fast"> (b)  s = Shape(c)
        d = Pad <mode = "mirror"> (c, pads)  e = Reshape(d, s)  z = Cast <to = 12> (e)
        f = Conv(e, a)  wide = Cast <to = 11> (f)  g = Exp(wide)  y = Cast <to = 1> (g)""",
        opset=20,
        pads=[0] * 8,
    )
    assert [line.partition(":")[0] for line in lines] == [
        "local.Custom ('a')",
        "Gelu ('c')",
        "Pad ('d')",
        "Cast ('z')",
        "Exp ('g')",
        "output ('z')",
    ]


BRANCHES = """y = If (c) <then_branch = t () => (float a) { a = local.First(x) },
    else_branch = e () => (float b) { b = local.Wrapper(x) }>"""
WRAPPER = '<domain: "local", opset_import: ["local": 1]> Wrapper (p) => (q) { q = local.Second(p) }'


@pytest.mark.parametrize("condition", ["Identity(given)", "local.Custom(given)"])
def test_both_branches_and_the_functions_in_them(condition):
    signature = "(float[2] x, bool given) => (float y)"
    text = "\n".join(refusal(signature, f"c = {condition}  {BRANCHES}", functions=WRAPPER))
    assert "local.First ('a')" in text and "local.Second ('q')" in text


def test_a_branch_that_is_never_taken_is_not_listed():
    lines = refusal("(float[2] x) => (float y)", BRANCHES, functions=WRAPPER, c=True)
    assert lines == ["local.First ('a'): this operator is not supported"]


def test_the_body_of_a_loop_that_is_not_reached():
    body = """n = local.Count(x)
        y = Loop <body = b (int64 i, bool c, float[2] h) => (bool c, float g)
        { g = local.Step(h) }> (n, , x)"""
    assert [line.split()[0] for line in refusal("(float[2] x) => (float y)", body)] == [
        "local.Count",
        "local.Step",
    ]


@pytest.mark.parametrize(
    ("body", "is_hinted"),
    [
        ("y = local.Custom(x)", False),
        ("y = Transpose <perm = [0, 1, 2]> (x)", False),
        ("n = Shape(x)  axes = Sign(n)  y = Unsqueeze(x, axes)", True),
    ],
)
def test_sizes_are_suggested_only_if_they_help(body, is_hinted):
    assert ("sizes=" in refusal("(float[n] x) => (float y)", body, zero=0)[-1]) == is_hinted


def test_a_layout_for_one_processor_says_how_to_save_again():
    proto = model("(float[1, 8, 2, 2] x) => (float y)", "y = com.microsoft.nchwc.ReorderInput(x)")
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft.nchwc", 1))
    with pytest.raises(xg.Error, match=r"save the model again with .* ORT_ENABLE_EXTENDED"):
        load(proto)
