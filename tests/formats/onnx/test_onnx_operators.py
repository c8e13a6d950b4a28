"""Attributes, opsets and dynamic sizes that the standard's cases omit, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import check, load, model, normal, oracle, weights

import xgraph as xg


def one_node(operator, x, *constants, opset=21, outputs=("float",), dynamic=(), **attributes):
    """A model that applies one operator to an input like x, and then to constants."""
    shape = ", ".join(f"n{i}" if i in dynamic else str(n) for i, n in enumerate(x.shape))
    named = {f"c{i}": c for i, c in enumerate(constants) if c is not None}
    results = [f"y{i}" for i in range(len(outputs))]
    declared = ", ".join(map(" ".join, zip(outputs, results, strict=True)))
    dtype = "float" if x.dtype == np.float32 else x.dtype
    proto = model(f"({dtype}[{shape}] x) => ({declared})", "y = Identity(x)", opset, **named)
    inputs = ["x", *(f"c{i}" * (c is not None) for i, c in enumerate(constants))]
    proto.graph.node[0].CopyFrom(onnx.helper.make_node(operator, inputs, results, **attributes))
    return proto


def check_node(operator, x, *constants, **options):
    return check(one_node(operator, x, *constants, **options), [x])


def image(rank, channels=4):
    return normal(2, channels, *(7, 6, 9)[:rank])


def window(rank, seed):
    rng = np.random.default_rng(seed)
    options = {"strides": rng.integers(1, 4, rank).tolist()}
    if seed % 3:
        options["pads"] = rng.integers(0, 2, 2 * rank).tolist()
        options["dilations"] = rng.integers(1, 3, rank).tolist()
    else:
        options["auto_pad"] = ["SAME_UPPER", "SAME_LOWER", "VALID"][seed // 3 % 3]
        options["strides"] = rng.integers(1, 3, rank).tolist()
    return rng.integers(2, 4, rank).tolist(), options


WINDOWS = pytest.mark.parametrize(("rank", "seed"), list(itertools.product([1, 2, 3], range(9))))


@WINDOWS
def test_convolutions(rank, seed):
    kernel, options = window(rank, seed)
    group, dynamic = 1 + seed % 2, (0, *range(2, 2 + rank)) * (seed % 4 < 2)
    options |= {"group": group, "dynamic": dynamic}
    check_node("Conv", image(rank), weights(6, 4 // group, *kernel), normal(6), **options)
    extra = [stride - 1 for stride in options["strides"]] if "pads" in options else None
    filter, bias = weights(4, 3, *kernel), normal(3 * group)
    check_node("ConvTranspose", image(rank), filter, bias, output_padding=extra, **options)


@WINDOWS
def test_pooling(rank, seed):
    kernel, options = window(rank, seed)
    options |= {"kernel_shape": kernel, "ceil_mode": seed % 2 * ("pads" in options)}
    check_node("AveragePool", image(rank), dynamic=(0, 2), **options)
    check_node("LpPool", image(rank), p=3, **options)
    check_node(
        "MaxPool", image(rank), outputs=("float", "int64"), storage_order=seed // 5, **options
    )
    check_node("AveragePool", image(rank), count_include_pad=1, **options | {"dilations": None})


@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), (33, 0)])
def test_indices_name_the_first_of_equal_maxima_at_any_size(device, kernel, padding):
    x = np.sign(normal(2, 2, 36, 35))
    options = {"kernel_shape": [kernel] * 2, "strides": [2, 1], "pads": [padding] * 4}
    proto = one_node("MaxPool", x, outputs=("float", "int64"), dynamic=(0, 2, 3), **options)
    check(proto, [x], [x[1:, :, 2:, 1:].copy()], device=device)


def test_max_pool_in_ceil_mode_drops_a_window_of_padding_alone(device):
    options = {"kernel_shape": [3, 3], "strides": [3, 3], "pads": [1] * 4, "ceil_mode": 1}
    x = normal(1, 2, 6, 5)
    y = device(load(one_node("MaxPool", x, **options)))(x)
    assert y.shape == (1, 2, 3, 2)
    assert np.isfinite(y).all()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize(mode, coordinates):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    check_node("Resize", image(2), None, [1, 1, 1.7, 0.6], **options)
    check_node("Resize", image(2), None, None, [2, 4, 3, 13], **options)
    if mode != "cubic":
        check_node("Resize", image(3), None, [1, 1, 2.0, 0.7, 1.3], **options)
    check_node("Resize", image(2), None, [1, 1, 1.5, 0.6], dynamic=(2, 3), **options)


BOUNDS = [-(2**63), -9, -3, -1, 0, 1, 2, 6, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_dynamic_axis(step):
    # Going backward, ONNX Runtime reads the largest end as the smallest, unlike the standard.
    for start, end in itertools.product(BOUNDS, BOUNDS if step > 0 else BOUNDS[:-1]):
        proto = one_node("Slice", normal(1), [start], [end], [0], [step], dynamic=[0])
        check(proto, *([normal(size)] for size in (0, 1, 2, 5)))


@pytest.mark.parametrize("size", [1, 3, 4, 5, 9])
def test_a_computed_index_that_turns_negative_counts_from_the_end(size):
    body = "n = Shape(x) start = Sub(n, five) y = Slice(x, start, n)"
    check(model("(float[n] x) => (float y)", body, five=[5]), [normal(size)])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("iji,j->i", [(3, 2, 3), (2,)]),
        ("ba", [(2, 3)]),
        ("ab,cd->ad", [(2, 3), (4, 5)]),
    ],
)
def test_einsum(equation, shapes):
    check_node("Einsum", *(normal(*shape) for shape in shapes), equation=equation)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "gates", "options"),
    [
        ("RNN", 1, {"clip": 0.5}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers(operator, gates, options, direction):
    n, lengths = 1 + (direction == "bidirectional"), np.array([4, 2, 3], np.int32)
    operands = [weights(n, gates * 5, 2), weights(n, gates * 5, 5), normal(n, gates * 10), lengths]
    operands += [normal(n, 3, 5), normal(n, 3, 5, seed=1), normal(n, 15)][: 3 if gates == 4 else 1]
    options = {**options, "outputs": ["float"] * (2 + (gates == 4)), "direction": direction}
    check_node(operator, normal(4, 3, 2), *operands, hidden_size=5, dynamic=[1], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding, align_corners):
    options = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
    check_node("GridSample", image(2), normal(2, 5, 3, 2), dynamic=(2, 3), **options)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_grid_sample_far_outside_a_plain_image(mode, padding):
    text = f"""<ir_version: 9, opset_import: ["": 20]>
    g (float[1, 1, 64, 64] x, float[1, 1, 5, 2] grid) => (float[1, 1, 1, 5] y) {{
        y = GridSample<mode = "{mode}", padding_mode = "{padding}">(x, grid)
    }}"""
    graph = xg.load(onnx.parser.parse_model(text).SerializeToString())
    grid = np.float32([[[[far, 0] for far in (-9999, 1e6, 1e7, 1e9, -3.4e38)]]])
    np.testing.assert_allclose(xg.Session(graph)(np.ones((1, 1, 64, 64), "f"), grid), 1, 1e-6)


@pytest.mark.parametrize(
    "name",
    ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1", "Log1p"],
)
def test_composed_functions_are_accurate_at_every_magnitude(device, name):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 121), np.linspace(0, 1.5, 61), [89, np.inf]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    x = x[abs(x) < 1.5] if name == "Tan" else x
    with np.errstate(all="ignore"):
        wanted = getattr(np, name.lower())(x.astype(np.float64)).astype(np.float32)
    actual = device(load(one_node(name, x, opset=29)))(x)
    np.testing.assert_allclose(actual, wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("operator", "constants", "options"),
    [
        ("Softmax", [], {"opset": 11}),
        ("Softmax", [], {"opset": 13, "axis": 1}),
        ("LogSoftmax", [], {"opset": 11, "axis": 2}),
        ("Hardmax", [], {"opset": 11}),
        ("Clip", [], {"opset": 7, "min": -0.5}),
        ("Clip", [1.0, -1.0], {}),
        ("SimplifiedLayerNormalization", [normal(6)], {"opset": 14, "epsilon": 0.1}),
        ("BiasGelu", [normal(6)], {"domain": "com.microsoft"}),
        ("FastGelu", [normal(6)], {"domain": "com.microsoft"}),
        ("QuickGelu", [], {"domain": "com.microsoft", "alpha": 1.5}),
        ("Pad", [], {"opset": 7, "pads": [0, 0, 1, 2, 0, 1, 0, 3], "value": 2.0}),
        ("Pad", [[0, 0, -1, 2, 0, 0, 2, -3]], {"mode": "edge"}),
        ("Slice", [], {"opset": 9, "starts": [1], "ends": [-1], "axes": [2]}),
        ("Upsample", [[1, 1, 2.0, 3.0]], {"opset": 9}),
        ("Resize", [[1, 1, 2.0, 1.5]], {"opset": 10, "mode": "linear"}),
        ("ReduceMean", [], {"opset": 11, "axes": [0, -1], "keepdims": 0}),
        ("TopK", [[3]], {"axis": 2, "largest": 0, "outputs": ("float", "int64"), "dynamic": [2]}),
        ("LRN", [], {"size": 3, "alpha": 0.3}),
        ("DepthToSpace", [], {"blocksize": 2, "mode": "CRD", "dynamic": (0, 2, 3)}),
        ("GroupNormalization", [normal(4), normal(4, seed=1)], {"num_groups": 2}),
        ("ScatterND", [[[1, -1], [0, 2]], normal(2, 7, 6)], {"dynamic": [1]}),
    ],
)
def test_meaning_follows_the_opset_and_the_attributes(operator, constants, options):
    check_node(operator, image(2), *constants, **options)


def test_clip_attributes_that_cross_give_the_maximum():
    graph = load(one_node("Clip", normal(3), opset=7, min=1.0, max=-1.0))
    assert xg.Session(graph)(normal(3)).tolist() == [-1] * 3


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("count", "k"), [(4, 4), (30_000, 5), (50, 40)])
def test_top_k_keeps_the_order_of_ties_and_takes_few_from_any_length(count, k, largest):
    x = (normal(3, count) * 9).round()
    x[1], x[2, 1:] = -np.inf, np.inf
    check_node("TopK", x, [k], largest=largest, outputs=("float", "int64"))


def test_a_part_of_a_split_counts_without_a_name():
    proto, x = model("(float[6] x) => (float b)", "a, b, c = Split(x)", opset=13), normal(6)
    proto.graph.node[0].output[2] = ""
    np.testing.assert_array_equal(xg.Session(load(proto))(x), x[2:4])


def test_an_optional_is_resolved_on_import():
    body = "maybe = Optional(x) there = OptionalHasElement(maybe) y = OptionalGetElement(maybe)"
    check(model("(float[3] x) => (float y, bool there)", body), [normal(3)])


def test_gemm_honours_alpha_and_beta():
    check_node("Gemm", normal(4, 3), normal(4, 5), normal(3, 1), alpha=10.0, beta=-2.0, transA=1)


def test_integer_division_rounds_toward_zero(device):
    x = np.array([7, -7, 7, -7, 2**62 + 1])
    y = device(load(one_node("Div", x, [2, 2, -2, -2, 1], outputs=["int64"])))(x)
    assert y.tolist() == [3, -3, -3, 3, 2**62 + 1]


def test_a_float64_constant_may_be_cast():
    body = "c = Cast <to = 1> (wide) y = Mul(x, c)"
    check(model("(float[3] x) => (float y)", body, wide=np.array([0.1])), [normal(3)])


def test_sequences_loops_and_functions_are_unrolled():
    proto = model(
        "(float[n, 6] x) => (float y, float steps, int64 count)",
        """
        parts = SplitToSequence <axis = 1> (x, two)
        fewer = SequenceErase(parts, zero)
        first = SequenceAt(parts, zero)
        last, steps = Loop <body = body (int64 i, bool go, float[n, 2] h) => (bool on, float[n, 2] new, float[n, 2] kept) {
            on = Identity(go)
            part = SequenceAt(fewer, i)
            new = local.Leaky <slope = 0.5> (h, part)
            kept = local.Leaky(h, part)
        }> (two, yes, first)
        more = SequenceInsert(fewer, last, zero)
        count = SequenceLength(more)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (more)
        """,  # noqa: E501
        functions="""
        <domain: "local", opset_import: ["": 18]>
        Leaky <slope: float = 0.25> (a, b) => (c) {
            total = Add(a, b)
            c = LeakyRelu <alpha: float = @slope> (total)
        }""",
        zero=0,
        two=2,
        yes=True,
    )
    x = normal(3, 6)
    y, steps, count = xg.Session(load(proto), device="reference")(x)
    first = x[:, :2] + x[:, 2:4]
    second = np.where(first < 0, first / 2, first) + x[:, 4:]
    np.testing.assert_allclose(y, [np.where(second < 0, second / 2, second), x[:, 2:4], x[:, 4:]])
    np.testing.assert_allclose(steps, [np.where(s < 0, s / 4, s) for s in (first, second)])
    assert count == 3


def test_inputs_and_outputs_keep_their_names_order_and_dtypes(device):
    proto = model(
        '(int32["batch size", ?] z, float[?] "a/b", float[2] c) => (float c, float "a/b", int32 y)',
        "y = Neg(z)",
        c=[1.0, 2.0],
    )
    graph = load(proto)
    ports = [(port.name, port.shape, port.dtype) for port in graph.inputs]
    assert ports == [("z", ("batch size", "z_1"), np.int32), ("a/b", ("a/b_0",), np.float32)]
    arrays = np.ones((2, 3), np.int32), normal(4)
    results = device(graph).run({"a/b": arrays[1], "z": arrays[0]})
    assert list(results) == ["c", "a/b", "y"]
    for actual, wanted in zip(results.values(), oracle(proto, *arrays), strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_at_nan(mode, padding):
    grid = np.float32([[np.nan, 0.1], [0.1, np.nan], [np.nan, np.nan], [0.3, 0.1]])
    grid[3, 0] = np.inf if padding == "reflection" else 0.3
    grid = np.broadcast_to(grid, (2, 1, 4, 2))
    check_node("GridSample", image(2), grid, mode=mode, padding_mode=padding, align_corners=1)


@pytest.mark.parametrize("dynamic", [(), (1,)])
def test_the_mean_of_nothing(dynamic, device):
    empty = normal(2, 0)
    runs = [[empty], [normal(2, 3)]][: 1 + len(dynamic)]
    check(one_node("ReduceMean", empty, [1], dynamic=dynamic), *runs, device=device)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_col2im(rank):
    options = {"strides": [2, 1, 3][:rank], "dilations": [1, 2, 1][:rank], "pads": [1, 0] * rank}
    shape, block = [7, 6, 5][:rank], [3, 2, 2][:rank]
    padded = np.add(shape, np.reshape(options["pads"], (2, rank)).sum(0))
    counts = (padded - np.subtract(block, 1) * options["dilations"] - 1) // options["strides"] + 1
    x = normal(2, 3 * np.prod(block), np.prod(counts))
    proto = one_node("Col2Im", x, shape, block, dynamic=(0,), **options)
    # ONNX Runtime is not the oracle, since it misplaces the blocks of a batch of volumes.
    (wanted,) = ReferenceEvaluator(proto).run(None, {"x": x}) if rank > 1 else oracle(proto, x)
    np.testing.assert_allclose(xg.Session(load(proto))(x), wanted, atol=1e-5)


def test_deform_conv(device):
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 1, 1], "opset": 22}
    constants = weights(6, 2, 3, 2), normal(2, 24, 4, 6) * 3, normal(6), normal(2, 12, 4, 6)
    x = image(2)
    proto = one_node(
        "DeformConv", x, *constants, dynamic=(2, 3), group=2, offset_group=2, **options
    )
    check(proto, [x], device=device)


def test_max_roi_pool(device):
    regions = np.float32([[0, 0, 0, 11, 13], [1, 3, 5, 4, 5], [1, -6, 2, 30, 9], [0, 40, 0, 50, 9]])
    x = image(2)
    options = {"pooled_shape": [3, 2], "spatial_scale": 0.5, "dynamic": (2, 3)}
    check(one_node("MaxRoiPool", x, regions, **options), [x], device=device)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_determinants(size):
    x = normal(4, size, size)
    x[1, :, 0], x[2] = 0, np.eye(size)[::-1]
    check_node("Det", x, dynamic=(0,))


def test_a_function_over_a_sequence():
    body = """s = SplitToSequence(x)
        t = SequenceMap <body = b (float[1, n] a, float[2, n] all) => (float[2, n] c)
        { c = Mul(a, all) }> (s, x)  y = ConcatFromSequence <axis = 0> (t)"""
    check(model("(float[2, n] x) => (float y)", body), [normal(2, 3)])
