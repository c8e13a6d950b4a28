"""A model gives the same with dynamic sizes, with fixed ones, and in ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx_models import check, load, model, normal, oracle, weights
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import xgraph as xg

CONSTANTS = {
    **{name: [number] for number, name in enumerate(["zero", "one", "two", "three"])},
    **{"minus": [-1], "back": [-2], "end": [2**63 - 1], "begin": [-(2**63)]},
    **{"half": [0.5], "most": [0.7], "more": [1.3], "unit": [1.0], "seven": [7.0]},
    "ones": [1.0, 1.0],
    "wide": np.array([0.7]),
}
#: x is [n, 2], and `other` is [k].
PRELUDE = """
    n = Shape <end = 1> (x)  k = Shape(other)  nf = Cast <to = 1> (n)  kf = Cast <to = 1> (k)
    image = Unsqueeze(x, axes)  nk = Neg(k)  less = Sub(n, one)  gap = Sub(n, k)
"""
AS_SIZE = "size = Cast <to = 7> (f)  y = ConstantOfShape(size)"
RANGE = "a = Squeeze({}, zero)  b = Squeeze({}, zero)  c = Squeeze({}, zero)  y = Range(a, b, c)"
BY_SCALE = "s = Concat <axis = 0> (ones, f, unit)  y = Resize <{}> (image, , s)"
MODELS = {
    **{
        f"slice {start}:{stop}:{step}": f"y = Slice(x, {start}, {stop}, zero, {step})"
        for start, stop, step in [
            *[("nk", "end", "one"), ("zero", "nk", "one"), ("gap", "k", "two")],
            *[("one", "end", "two"), ("minus", "end", "one"), ("zero", "minus", "one")],
            *[("nk", "begin", "minus"), ("k", "gap", "back"), ("less", "nk", "minus")],
        ]
    },
    "range": RANGE.format("zero", "gap", "one"),
    "range down": RANGE.format("n", "k", "back"),
    "range by a size": "step = Add(k, one)" + RANGE.format("zero", "n", "step"),
    "range of floats": RANGE.format("half", "nf", "most"),
    "reshape to another's size": "s = Concat <axis = 0> (k, minus)  y = Reshape(x, s)",
    "reshape to one less": "s = Concat <axis = 0> (less, minus)  y = Reshape(x, s)",
    "reshape to a difference": "s = Concat <axis = 0> (gap, two)  y = Reshape(x, s)",
    "expand": "keep = Equal(less, minus)  s = Where(keep, one, less)  y = Expand(seven, s)",
    "logic": "a = Less(n, k)  b = GreaterOrEqual(gap, two)  c = Or(a, b)  d = Not(c)"
    " s = Where(d, n, k)  y = ConstantOfShape(s)",
    "quotient": "d = Sub(k, three)  q = Div(gap, d)  s = Abs(q)  y = ConstantOfShape(s)",
    "remainder": "q = Mod <fmod = 1> (gap, three)  s = Add(q, two)  y = ConstantOfShape(s)",
    "product": "f = Mul(nf, most)" + AS_SIZE,
    "root": "r = Sqrt(nf)  f = Ceil(r)" + AS_SIZE,
    "power": "r = Pow(nf, half)  f = Mul(r, r)" + AS_SIZE,
    "rounding": "r = Mul(nf, half)  f = Round(r)" + AS_SIZE,
    "limits": "r = Mul(nf, more)  m = Min(r, kf)  f = Max(m, more)" + AS_SIZE,
    "ratio": "d = Add(kf, unit)  r = Div(nf, d)  f = Mul(r, d)" + AS_SIZE,
    "float64": "d = Cast <to = 11> (n)  f = Mul(d, wide)" + AS_SIZE,
    "float64 to float32": "d = Cast <to = 11> (gap)  r = Div(d, wide)  y = Cast <to = 1> (r)",
    "mean": "both = Concat <axis = 0> (nf, kf)  f = ReduceMean(both)" + AS_SIZE,
    "through float16": "f = Cast <to = 10> (n)" + AS_SIZE,
    "infinite": "r = Div(unit, kf)  c = Greater(r, most)  y = Where(c, x, half)",
    "resize within a box": "m = Add(k, two)  s = Concat <axis = 0> (m, m)  y = Resize"
    ' <axes = [2, 3], keep_aspect_ratio_policy = "not_smaller"> (image, , , s)',
    "maximum": "y = ReduceMax(x, zero)",
    "minimum": "y = ReduceMin(x)",
    "running sum": "a = Squeeze(zero, zero)  y = CumSum <exclusive = 1, reverse = 1> (x, a)",
    "pad": "s = Concat <axis = 0> (k, zero, nk, one)  y = Pad(x, s)",
    "tile": "s = Concat <axis = 0> (k, one)  y = Tile(x, s)",
    "top": "y, places = TopK <axis = 0> (x, two)",
    "scatter into a shape": "s = Shape(x)  i = Unsqueeze(zero, one)  u = ScatterND(s, i, k)"
    + "  y = ConstantOfShape(u)",
    "scatter": RANGE.format("zero", "k", "one").replace("y =", "r =")
    + "i = Unsqueeze(r, one)  u = Slice(x, zero, k)  v = Neg(u)  y = ScatterND(x, i, v)",
    "one hot": "i = Cast <to = 7> (other)  d = Add(n, one)  v = Concat <axis = 0> (half, seven)"
    " y = OneHot(i, d, v)",
    "resize by a constant": "f = Add(seven, most)" + BY_SCALE.format('mode = "nearest"'),
    **{
        f"resize by a computed scale, {mode}": "f = Div(kf, nf)" + BY_SCALE.format(mode)
        for mode in [
            'mode = "nearest", coordinate_transformation_mode = "asymmetric",'
            ' nearest_mode = "floor"',
            'mode = "nearest"',
            'mode = "linear"',
            'mode = "cubic", coordinate_transformation_mode = "align_corners"',
            'mode = "linear", antialias = 1',
        ]
    },
    "resize to a size": "s = Concat <axis = 0> (one, one, k, two)  y = Resize(image, , , s)",
}
FAILURES = ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException


def assert_same(actual, wanted, sizes):
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), sizes
    np.testing.assert_allclose(actual, wanted, 1e-5, 1e-5, err_msg=str(sizes))


@pytest.mark.parametrize("name", MODELS)
def test_dynamic_and_fixed_sizes_give_what_onnx_runtime_gives(name):
    def with_sizes(n, k):
        result = "int64" if name.startswith("range") and "floats" not in name else "float"
        signature = f"(float[{n}, 2] x, float[{k}] other) => ({result} y)"
        return model(
            signature, f"{PRELUDE} {MODELS[name]}".replace(")", ") "), axes=[0, 1], **CONSTANTS
        )

    proto = with_sizes("n", "k")
    dynamic = xg.Session(xg.load(load(proto).to_bytes()), threads=1)
    drawn = np.random.default_rng(len(name)).integers(0, 50, (3, 2)).tolist()
    compared = 0
    for n, k in [*itertools.product(range(3), repeat=2), (10, 10), *drawn]:
        arrays = normal(n, 2), np.zeros(k, np.float32)
        try:
            (wanted,) = oracle(proto, *arrays)
        except FAILURES:
            continue
        compared += 1
        assert_same(dynamic(*arrays), wanted, (n, k))
        assert_same(xg.Session(load(with_sizes(n, k)), device="reference")(*arrays), wanted, (n, k))
    assert compared >= 3


def ramp(width):
    return np.arange(width, dtype=np.float32).reshape(1, 1, 1, width)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("axis", [0, 3])
def test_nearest_resizing_breaks_ties_as_onnx_runtime_does(rounding, coordinates, axis):
    options = f'coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    proto = model(
        "(float[a, 1, 1, b] x, float[c, 1, 1, d] like) => (float y)",
        f"size = Shape(like)  y = Resize <{options}> (x, , , size)",
    )
    pairs = [(62, 224), (14, 46), (26, 22), (13, 1), (14, 17), (30, 58), (3, 123), (20, 6)]
    check(proto, *([ramp(n).swapaxes(axis, 3) for n in pair] for pair in pairs), tolerance=0)


@pytest.mark.parametrize(("scale", "opset"), [(2.2, 18), (224 / 706, 18), (0.7, 18), (0.6, 10)])
def test_a_scale_gives_the_size_and_the_pixels_that_float32_gives(device, scale, opset):
    body = "y = Resize(x, scales)" if opset < 11 else "y = Resize(x, , scales)"
    proto = model("(float[1, 1, 1, w] x) => (float y)", body, opset, scales=[1, 1, 1, scale])
    check(proto, [ramp(10)], [ramp(16)], [ramp(706)], device=device, tolerance=0)


@pytest.mark.parametrize(
    "steps",
    [
        "a = Mul(nf, half)  f = Add(a, a)",
        "a = Mul(nf, seven)  f = Div(a, seven)",
        "a = Add(nf, half)  f = Floor(a)",
        "m = Mul(n, k)  a = Cast <to = 1> (m)  f = Div(a, kf)",
    ],
)
def test_exact_float_arithmetic_keeps_a_size_the_same(steps):
    signature = "(float[n, 2] x, float[k] other) => (float y)"
    graph = load(model(signature, f"{PRELUDE} {steps} {AS_SIZE}", axes=[0, 1], **CONSTANTS))
    assert graph.outputs[0].shape == ("n",)


def test_the_parts_of_an_axis_add_up_to_it():
    body = "a = Slice(x, two, end)  b = Slice(x, zero, two)  y = Concat <axis = 0> (a, b)"
    assert load(model("(float[n] x) => (float y)", body, **CONSTANTS)).outputs[0].shape == ("n",)


def test_a_rank_may_depend_on_a_last_element():
    body = "last = Slice(x, minus, end)  y = Squeeze(last)"
    proto = model("(float[n, 2] x) => (float y)", body, **CONSTANTS)
    check(proto, [normal(1, 2)], [normal(4, 2)])
    with pytest.raises(xg.Error, match="out of range"):
        xg.Session(load(proto))(normal(0, 2))


def test_a_long_chain_of_arithmetic_on_a_size():
    steps = " ".join(f"g{i} = Mul(f{i}, more)  f{i + 1} = Div(g{i}, more)" for i in range(300))
    body = f"n = Shape(x)  f0 = Cast <to = 1> (n)  {steps}  f = Identity(f300)  {AS_SIZE}"
    check(
        model("(float[n] x) => (float y)", body, **CONSTANTS), *([normal(n)] for n in (7, 13, 50))
    )


def test_a_deep_network_that_crops_by_computed_sizes():
    layer = """
        c{0} = Conv(x{0}, w)  t{0} = Tanh(c{0})  n{0} = Shape <start = 2> (t{0})  b{0} = Neg(n{0})
        r{0} = Slice(x{0}, b{0}, end, two)  x{1} = Add(t{0}, r{0})"""
    body = " ".join(layer.format(i, i + 1) for i in range(40))
    proto = model("(float[1, 2, t] x0) => (float x40)", body, w=weights(2, 2, 2), **CONSTANTS)
    check(proto, [normal(1, 2, 41)], [normal(1, 2, 77)], tolerance=1e-4)


SQUEEZES = {
    "without axes": "a = Unsqueeze(x, zero)  y = Squeeze(a)",
    "in a branch": """s = Shape(x)  n = Gather(s, zero)  c = Equal(n, one)
        y = If (c) <then_branch = t () => (float a) { a = Squeeze(x, zero) },
        else_branch = e () => (float b) { b = Identity(x) }>""",
}


@pytest.mark.parametrize("name", SQUEEZES)
def test_a_size_that_would_be_squeezed_is_taken_not_to_be_one(name, device):
    proto = model("(float[n, 3] x) => (float y)", SQUEEZES[name], zero=[0], one=[1])
    check(proto, [normal(4, 3)], [normal(0, 3)], device=device)
    session = device(xg.load(load(proto).to_text()))
    assert session(normal(2, 3)).shape == (2, 3)
    with pytest.raises(xg.Error, match=r"'n' = 1.*would squeeze its axis"):
        session(normal(1, 3))


def test_a_size_is_taken_to_be_one_if_the_model_needs_it_squeezed(device):
    body = SQUEEZES["in a branch"] + "  z = Transpose <perm = [1, 0]> (y)"
    proto = model("(float[n, 2, 3] x) => (float z)", body, zero=[0], one=[1])
    check(proto, [normal(1, 2, 3)], device=device)
    for count in 0, 2:
        with pytest.raises(xg.Error, match=f"'n' = {count}"):
            device(load(proto))(normal(count, 2, 3))
