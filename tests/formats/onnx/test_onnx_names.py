"""An imported model's names mean what they mean to ONNX Runtime, in the model's own layout."""

import copy

import numpy as np
import onnx
import pytest
from onnx_models import load, model, normal, oracle, weights

import xgraph as xg


def _classifier():
    return model(
        "(float[n, 3, 8, 6] x) => (float y, float features)",
        """
        ["/stem/Conv"] stem = Conv<pads=[1, 1, 1, 1]>(x, w0, b0)
        ["/stem/Relu"] active = Relu(stem)
        inner = Conv<pads=[1, 1, 1, 1], group=4>(active, w1)
        features = Add(inner, active)
        pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(features)
        flat = Flatten(pooled)
        ["/head/Gemm"] hidden = Gemm<transB=1>(flat, w2, b2)
        product = MatMul(hidden, w3)
        y = Softmax(product)
        """,
        w0=weights(4, 3, 3, 3),
        b0=normal(4),
        w1=weights(4, 1, 3, 3),
        w2=weights(5, 48),
        b2=normal(5),
        w3=weights(5, 7),
    )


def _tangle():
    """Values that rewrites merge, fold or read past."""
    return model(
        "(float[1, 2, 4, 4] x) => (float y, float z)",
        """
        a = Tanh(x)
        twin = Tanh(x)
        same = Identity(a)
        padded = Pad(same, pads)
        narrow = Conv(padded, w)
        other = Conv<pads=[1, 1, 1, 1]>(twin, w)
        scaled = Mul(other, gain)
        wide = AveragePool<kernel_shape=[3, 3]>(padded)
        p = Add(wide, c0)
        q = Add(wide, c1)
        gained = Mul(q, gain)
        s = Sum(narrow, scaled, a, p, gained)
        last = Transpose<perm=[0, 2, 3, 1]>(s)
        rows = Reshape(last, shape)
        mixed = MatMul(rows, tied)
        flipped = Transpose(tied)
        y = MatMul(mixed, flipped)
        z = Neg(s)
        """,
        pads=[0, 0, 1, 1, 0, 0, 1, 1],
        shape=[16, 2],
        w=weights(2, 2, 3, 3),
        gain=normal(2, 1, 1),
        c0=normal(2, 1, 1, seed=1),
        c1=normal(2, 1, 1, seed=1),
        tied=weights(2, 3),
    )


def _tensors(proto):
    made = [name for node in proto.graph.node for name in node.output]
    return made + [tensor.name for tensor in proto.graph.initializer]


def _contents(proto, name, x):
    probe = copy.deepcopy(proto)
    probe.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    return oracle(probe, x)[-1]


def _with_constant(proto, name, array):
    edited = copy.deepcopy(proto)
    for node in edited.graph.node:
        node.output[:] = ["unused" if text == name else text for text in node.output]
    for tensor in edited.graph.initializer:
        tensor.name = "unused" if tensor.name == name else tensor.name
    edited.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return edited


def _run(graph, *arrays):
    results = xg.Session(graph, device="reference")(*arrays)
    return results if isinstance(results, tuple) else [results]


def _assert_close(actual, expected):
    for result, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4, strict=True)


@pytest.mark.parametrize("format", [None, "xgraph", "text"])
@pytest.mark.parametrize(
    ("make", "shape", "required"),
    [
        (_classifier, (2, 3, 8, 6), _tensors(_classifier())),
        (_tangle, (1, 2, 4, 4), ["s", "rows", "mixed", "tied", "flipped", "narrow"]),
    ],
)
def test_each_name_is_right_or_refused(make, shape, required, format):
    proto, x, replaced = make(), normal(*shape), []
    graph = load(proto)
    if format:
        graph, original = xg.load(graph.to_bytes(format)), graph
        assert graph == original
    for name in filter(graph.__contains__, _tensors(proto)):
        old = _contents(proto, name, x)
        _assert_close(_run(graph.extract(["x"], [name]), x), [old])
        new = normal(*old.shape, seed=2)
        try:
            changed = graph.replace({name: new})
        except xg.Error as error:
            assert "can only be read" in str(error)
            continue
        expected = oracle(_with_constant(proto, name, new), x)
        _assert_close(_run(changed, x), expected)
        _assert_close(_run(graph.extract(["x", name]), x, new), expected)
        replaced.append(name)
    assert set(required) <= set(replaced)


def test_a_node_stands_for_its_result_and_shows_in_plans():
    graph = load(_classifier())
    assert graph["/stem/Relu"].shape[1:] == (4, 8, 6)
    np.testing.assert_array_equal(graph["w0"].data, weights(4, 3, 3, 3))
    profile = xg.Session(xg.load(graph.to_bytes())).profile({"x": normal(1, 3, 8, 6)})
    assert "/stem/Conv" in str(profile) and {"stem", "head"} <= profile.by_scope().keys()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            '["/b/Conv"] y = Conv(a, w1)',
            r"'/b/Conv' \(Conv\) with .*: Conv\(float32\[1, 4, 1, 5\], float32\[6, 4, 3, 3\]\):"
            " the window's height 3 exceeds",
        ),
        (
            'm = MaxPool<kernel_shape=[1, 1], strides=[1, 2]>(a) ["join"] y = Concat<axis=1>(a, m)',
            r"'join' \(Concat\) .*\(float32\[1, 4, 1, 5\], float32\[1, 4, 1, 3\]\): sizes 5 and 3"
            " differ on axis 3; only axis 1",
        ),
    ],
)
def test_sizes_are_refused_in_the_models_terms(body, message):
    signature = "(float[1, 2, h, w] x) => (float y)"
    proto = model(
        signature, f"a = Conv(x, w0) {body}", w0=weights(4, 2, 3, 3), w1=weights(6, 4, 3, 3)
    )
    with pytest.raises(xg.Error, match=message):
        xg.Session(load(proto))(normal(1, 2, 3, 7))


def test_names_reach_around_a_loop():
    proto = model(
        "(float[3] x, int64 count) => (float y)",
        """
        start = Neg(x)
        last = Loop(count, , start) <body = step (int64 i, bool go, float[3] v)
            => (bool more, float[3] next) { more = Identity(go) next = Mul(v, gain) }>
        y = Abs(last)
        """,
        gain=normal(3),
    )
    graph, x, count = load(proto), normal(3, seed=1), np.array(3)
    _assert_close(_run(graph.extract(["start", "count"], ["last"]), x, count), [x * normal(3) ** 3])
    _assert_close(_run(graph.replace({"gain": x}), x, count), [x**4])


def test_a_cut_through_dynamic_image_sizes_names_them():
    proto = model(
        "(float[1, 2, h, w] x) => (float y)",
        """
        half = Conv<strides=[2, 2]>(x, w0)
        quarter = Conv<strides=[2, 2]>(half, w0)
        y = Flatten<axis=2>(quarter)
        """,
        w0=weights(2, 2, 3, 3),
    )
    head = load(proto).extract(["half"])
    assert head.inputs[0].shape == (1, 2, "half_2", "half_3")
    for x in normal(1, 2, 11, 16), normal(1, 2, 20, 9):
        _assert_close([xg.Session(head)(_contents(proto, "half", x))], oracle(proto, x))


def test_the_modules_that_pytorch_lists_are_scopes():
    source = model("(float[2, 3] x) => (float y)", "a = Exp(x)\nb = Sin(a)\ny = Tanh(b)")
    lists = "['', 'blocks', 'blocks.0', 'exp']", "['', 'sin']", "no list"
    for node, paths in zip(source.graph.node, lists, strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=paths)
    assert [node.origin.scope for node in load(source).nodes] == ["blocks/0", "", ""]
