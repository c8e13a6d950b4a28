"""What a user of the builder sees: names, errors, types, constants and ports."""

import inspect
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from devices import REFERENCE
from sketch import int4

import xgraph as xg
from xgraph.ops import Ops

FILTER, QUANT = np.ones((8, 3, 3, 4), "f"), xg.Quant(0.1)


@pytest.fixture
def v():
    b = xg.Builder()
    return SimpleNamespace(
        b=b,
        x=b.input("x", (2, 6, 8, 4)),
        i=b.input("i", (3,), np.int32),
        q=b.input("q", (2, 6, 8, 4), np.int8, quant=QUANT),
        w=b.constant(FILTER.astype("int8"), quant=QUANT),
    )


X, Q = "float32[2, 6, 8, 4]", "qint8[2, 6, 8, 4]"
#: A mistake, how its error starts, and the remedy that it gives.
MISTAKES = [
    (lambda v: v.x + np.ones(3, "f"), f"add({X}, float32[3])", "reshape so that"),
    (lambda v: np.ones(3, "f") - v.x, f"subtract(float32[3], {X})", "reshape so that"),
    (lambda v: v.b.multiply(v.x, v.i), f"multiply({X}, int32[3])", "astype()"),
    (lambda v: v.x * np.full(4, 0.1), f"multiply({X}, float64[4])", "astype()"),
    (lambda v: v.i + 0.5, "add(int32[3])", "astype()"),
    (lambda v: v.i + 2**40, "add(int32[3])", "astype()"),
    (lambda v: v.i.sqrt(), "sqrt(int32[3])", "astype()"),
    (lambda v: v.x + None, f"add({X})", "expected a value, an array or real numbers, not None"),
    (lambda v: v.x + xg.Builder().input("x", ()), f"add({X}, float32[])", "different builders"),
    (lambda v: v.x.where(1, 2), f"where({X})", "as in c != 0"),
    (lambda v: v.x.clip(2, 1), f"clip({X})", "must not exceed"),
    (
        lambda v: v.x.conv2d(FILTER.transpose(0, 3, 1, 2)),
        f"conv2d({X}, float32[8, 4, 3, 3])",
        "NHWC",
    ),
    (lambda v: v.x.conv2d(FILTER, dilation=4), f"conv2d({X}, float32[8, 3, 3, 4])", "add padding"),
    (lambda v: v.x.conv2d(FILTER, padding="SAME"), f"conv2d({X}", "'same'"),
    (lambda v: v.x.conv2d(FILTER, padding=(1, 1, 1, 1)), f"conv2d({X}", "((top, bottom), (left"),
    (lambda v: v.x.conv2d(FILTER, stride=0), f"conv2d({X}", "positive"),
    (lambda v: v.x.conv2d(FILTER, np.ones(3, "f")), f"conv2d({X}", "bias must be 8"),
    (
        lambda v: v.x.depthwise_conv2d(FILTER),
        f"depthwise_conv2d({X}",
        "[in * multiplier, kh, kw, 1]",
    ),
    (lambda v: v.x.conv_transpose2d(FILTER, padding=9), f"conv_transpose2d({X}", "less padding"),
    (lambda v: v.x.fully_connected(np.ones((4, 5), "f")), f"fully_connected({X}", "[out, in]"),
    (lambda v: v.x @ v.x, f"matmul({X}, {X})", "transpose an operand"),
    (lambda v: v.x.attention(v.x[:, :4], v.x[:, :4]), f"attention({X}", "must divide"),
    (lambda v: v.x.rope(np.ones((3, 4), "f")), f"rope({X}", "a row for each of the 6 tokens"),
    (lambda v: v.x[:, :0].max_pool2d(2, padding=1), "max_pool2d(float32[2, 0, 8, 4])", "no pixels"),
    (lambda v: v.x.group_norm(3), f"group_norm({X})", "equal groups"),
    (lambda v: v.x.reshape(5, 5), f"reshape({X})", "-1 to infer"),
    (lambda v: v.x.reshape(5, -1), f"reshape({X})", "5 does not divide"),
    (lambda v: v.x[:0].reshape(0, -1), "reshape(float32[0, 6, 8, 4])", "give that size"),
    (lambda v: v.x.transpose(0, 1), f"transpose({X})", "each of the 4 axes"),
    (lambda v: v.x.depth_to_space(3), f"depth_to_space({X})", "multiple of 9"),
    (
        lambda v: v.b.concatenate([v.x, v.x.T]),
        f"concatenate({X}, float32[4, 8, 6, 2])",
        "only axis 0",
    ),
    (lambda v: v.x.split(4, 1), f"split({X})", "give indices"),
    (lambda v: v.x.pad(-1), f"pad({X})", "slice to remove"),
    (lambda v: v.x.pad(1, "edge"), f"pad({X})", "mode='edge'"),
    (lambda v: v.x[:, -7], f"index({X})", "index -7 is out of range for axis 1"),
    (lambda v: v.i.astype("u1") < v.b.input("y", "n").shape[0], "less(uint8[3])", "astype()"),
    (lambda v: v.x.sum(4), f"sum({X})", "out of range for rank 4"),
    (lambda v: v.x[2], f"index({X})", "out of range for axis 0 of size 2"),
    (lambda v: v.x.take([9], 1), f"take({X})", "out of range"),
    (lambda v: v.q + v.q, f"add({Q}, {Q})", "quant="),
    (lambda v: v.q.astype("float32"), f"astype({Q})", "dequantize()"),
    (lambda v: v.x.relu(quant=QUANT), f"relu({X})", "call quantize()"),
    (lambda v: v.x.quantize(0.1), f"quantize({X})", "xg.Quant"),
    (lambda v: v.x.quantize(xg.Quant(1, 200)), f"quantize({X})", "-128..127"),
    (lambda v: v.x.quantize_dynamic().conv2d(v.w), f"conv2d({Q}", "quantize_dynamic(axes=3)"),
    (lambda v: v.b.constant(int4([1])), "constant(int4[1])", "quant="),
    (lambda v: v.b.constant(FILTER, quant=0.1), "constant(float32[8, 3, 3, 4])", "xg.Quant"),
    (lambda v: v.b.constant(v.w, quant=QUANT), "constant(qint8[8, 3, 3, 4])", "quantize()"),
    (lambda v: v.b.input("y", (-1, 3)), "input 'y'", "such as 'batch'"),
    (lambda v: v.b.input("y", (None, 3)), "input 'y'", "an integer or a name"),
    (lambda v: v.b.input("y", 3, float), "input 'y'", "float32"),
    (lambda v: v.b.input("x", 3), "input 'x'", "choose another"),
    (lambda v: v.b.input("z", v.b.input("y", "n").pad(1).shape), "input 'z'", "plain name"),
    (lambda v: v.b.output(v.x, "y"), "output", "comes first"),
    (lambda v: xg.Builder().output("y", v.x), "output 'y'", "another builder"),
    (lambda v: v.b.build(), "a graph needs an output", "output(name, value)"),
    (lambda v: v.b.output("y", v.x.reshape("m", -1)).build(), "no input has", "'m'"),
    (lambda v: bool(v.x > 0), "a value has no truth", "where()"),
    (lambda v: np.asarray(v.x), "a value has no contents", "np.stack"),
    (lambda v: xg.Quant(0), "Quant", "positive"),
    (lambda v: xg.Quant([1, 2]), "Quant", "axis= or block="),
    (lambda v: xg.Quant(1, 0.5), "Quant", "integers"),
]


@pytest.mark.parametrize(("mistake", "start", "remedy"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_names_the_op_the_shapes_and_the_remedy(v, mistake, start, remedy):
    with pytest.raises(xg.Error) as caught:
        mistake(v)
    assert str(caught.value).startswith(start)
    assert remedy in str(caught.value)


def test_a_refused_declaration_leaves_nothing_behind(v):
    for declare in lambda: v.b.input("y", -1, external_id=7), lambda: v.b.output("y", None):
        with pytest.raises(xg.Error):
            declare()
    graph = v.b.output("y", v.b.input("y", 1, external_id=7)).build()
    assert [port.name for port in graph.inputs + graph.outputs] == ["x", "i", "q", "y", "y"]


@pytest.mark.parametrize(
    ("mistake", "limit"),
    [
        (lambda v: v.b.input("y", (1,) * 9), "limit of 8"),
        (lambda v: v.x.expand_dims(range(5)), "limit of 8"),
        (lambda v: v.b.input("y", (2**20, 2**20, 2)), r"2\^40"),
        (lambda v: v.b.input("y", (0, 2**70)), r"2\^40"),
        (lambda v: v.x.reshape((-1,) + (2**31,) * 500_000), "limit of 8"),
        (lambda v: v.x.tile(2**38), r"2\^40"),
        (lambda v: v.x.pad(2**20), r"2\^40"),
        (lambda v: v.x.resize_nearest(2**20), r"2\^40"),
        (lambda v: v.b.arange(2**50), r"2\^40"),
        (lambda v: v.b.constant(np.broadcast_to(np.float32(1), 2**41)), r"2\^40"),
        (lambda v: v.x.max_pool2d(2**31), "two positive integers"),
        (lambda v: v.b.input("y", (), external_id=2**32), "outside"),
    ],
)
def test_limits(v, mistake, limit):
    with pytest.raises(xg.Error, match=limit):
        mistake(v)


def test_an_integer_sum_that_could_overflow_is_refused(v):
    x = v.b.input("long", (1, 140_000), np.int8, quant=QUANT)
    small, large = (v.b.constant(np.full((2, 140_000), n, "int8"), quant=QUANT) for n in (3, 127))
    assert x.fully_connected(small).shape == (1, 2)
    with pytest.raises(xg.Error, match="could overflow 32 bits"):
        x.fully_connected(large)


#: XNNPACK's nodes and operators. After a colon, our method where it goes by NumPy's name.
XNNPACK = """
convolution_2d deconvolution_2d depthwise_convolution_2d fully_connected fully_connected_sparse
batch_matrix_multiply average_pooling_2d max_pooling_2d argmax_pooling_2d unpooling_2d softmax rope
concatenate even_split copy static_reshape:reshape static_expand_dims:expand_dims fuse_dims
split_dim static_broadcast:broadcast_to static_transpose:transpose static_slice:slice
static_constant_pad:pad static_resize_bilinear_2d:resize_bilinear_2d depth_to_space
space_to_depth_2d:space_to_depth global_average_pooling_2d global_average_pooling_1d:mean
global_sum_pooling_1d:sum global_sum_pooling_2d:sum static_mean:mean
abs approxgelu bankers_rounding:rint ceiling:ceil clamp convert cosine:cos elu exp floor gelu
hardswish leaky_relu log negate reciprocal_square_root sigmoid sine:sin square_root:sqrt square tanh
bitwise_not count_leading_zeros cube_root:cbrt popcount sign
add subtract multiply divide maximum minimum copysign squared_difference prelu modulus atan2 pow
bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic
sum sum_squared mean mean_squared max min
"""
METHODS = [name for name in dir(Ops) if not name.startswith("_")]


def test_every_xnnpack_op_exists():
    assert {entry.split(":")[-1] for entry in XNNPACK.split()} <= set(METHODS)


def test_every_op_is_one_documented_method_of_builders_and_values(v):
    for name in METHODS:
        on_builder, on_value = getattr(v.b, name), getattr(v.x, name)
        assert on_builder.__wrapped__ is on_value.__func__
        assert on_builder.__doc__ and on_builder.__doc__ == on_value.__doc__
        parameters = list(inspect.signature(on_builder).parameters)
        assert parameters[1:] == list(inspect.signature(on_value).parameters)


def test_three_spellings_make_one_graph():
    def graph(add):
        b = xg.Builder()
        return b.output("y", add(b, b.input("x", 3), 2)).build()

    assert graph(lambda b, x, y: b.add(x, y)) == graph(lambda b, x, y: x.add(y))
    assert graph(lambda b, x, y: b.add(x, y)) == graph(lambda b, x, y: x + y)


TYPED_PROGRAM = """
from typing import assert_type
import numpy as np
import xgraph as xg

b = xg.Builder()
x = b.input("x", ("batch", 8, 8, 3))
w = np.ones((4, 3, 3, 3), np.float32)
assert_type(x.conv2d(w, stride=2, padding="same").relu().mean(axis=(1, 2)).softmax(), xg.Value)
assert_type(b.add(x, 1) + 2 * x @ x.T[..., 0] > b.tanh(w), xg.Value)
assert_type(b.concatenate([x, x], 1).reshape(x.shape[0], -1).split(2, 1), list[xg.Value])
assert_type(b.output("y", x).build(), xg.Graph)
assert_type(x.sum(1).mean().softmax().argmax().log1p(), xg.Value)
assert_type(np.ones(3, np.float32) * x, xg.Value)
assert_type(xg.Session(b.build()).profile({}), xg.Profile)
x.conv2d(w, strides=2)  # type: ignore[call-arg]
x.conv2d(w, padding=1.5)  # type: ignore[arg-type]
b.add(x)  # type: ignore[call-arg]
x.softmax(axis="last")  # type: ignore[arg-type]
x.rleu()  # type: ignore[attr-defined]
"""


def test_type_checkers_see_every_op(tmp_path):
    """With --strict, an `ignore` that hides no error is itself one."""
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", program]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_shapes_follow_dynamic_dimensions():
    x = xg.Builder().input("x", ("n", "h", "w", 4))
    n, h, w, _ = x.shape
    assert x.conv2d(FILTER, stride=2, padding="same").shape == (n, (h + 1) // 2, (w + 1) // 2, 8)
    assert x.reshape("n", -1).shape == ("n", 4 * h * w)
    assert x.concatenate(x, axis=1).pad(1).shape == (n + 2, 2 * h + 2, w + 2, 6)


def test_numbers_and_exact_arrays_take_the_other_operands_dtype(v):
    half = v.x.astype(np.float16)
    assert (half * 0.1 + np.float64(1)).dtype == v.b.where(half > 0, 0, half).dtype == np.float16
    assert (v.i + np.arange(3)).dtype == np.int32
    assert (v.x + np.arange(4) + np.ones(4)).dtype == v.b.stack([1, 0.5]).dtype == np.float32


def test_constants_are_snapshots():
    b = xg.Builder()
    x, array, scale = b.input("x", 3), np.ones(3, "f"), np.ones(3, "f")
    quantized = b.constant(np.ones(3, "int8"), quant=xg.Quant(scale, axis=0))
    b.output("y", x * array + b.constant(array[::-1]) + quantized.dequantize())
    array[:] = scale[:] = 9
    graph = b.build()
    assert REFERENCE(graph)(np.full(3, 2, "f")).tolist() == [4, 4, 4]
    with pytest.raises(ValueError, match="read-only"):
        quantized.data[0] = 0
    assert array.flags.writeable


def test_a_graph_is_immutable_and_its_builder_stays_usable(v):
    first = v.b.output("a", v.x.relu()).build()
    v.x.exp()
    second = v.b.output("b", v.x.tanh()).build()
    assert [[n.op.name for n in g.nodes] for g in (first, second)] == [["clamp"], ["clamp", "tanh"]]
    for owner, name in (first, "outputs"), (v.x, "shape"), (QUANT, "scale"):
        with pytest.raises(AttributeError):
            setattr(owner, name, ())


def test_external_ids_count_inputs_then_outputs_around_the_given_ones():
    b = xg.Builder()
    x, y = b.input("x", (), external_id=2), b.input("y", ())
    b.output("sum", x + y).output("difference", x - y, external_id=1)
    z = b.input("z", ())
    graph = b.build()
    assert [(p.name, p.external_id) for p in graph.inputs] == [("y", 0), ("x", 2), ("z", 3)]
    assert [(p.name, p.external_id) for p in graph.outputs] == [("difference", 1), ("sum", 4)]
    assert REFERENCE(graph)(*np.float32([1, 10, 0])) == (9, 11)
    with pytest.raises(xg.Error, match="external id 2 is taken"):
        b.output("z", z, external_id=2)


def test_tensors_describe_each_value():
    b = xg.Builder()
    tensors = b.output("y", b.input("x", ("n", 2)) + np.ones(2, "f")).build().tensors
    described = [(t.dims, t.external_id, t.is_input, t.is_output, t.data is None) for t in tensors]
    assert described == [
        (("n", 2), 0, True, False, True),
        ((2,), None, False, False, False),
        (("n", 2), 1, False, True, True),
    ]
