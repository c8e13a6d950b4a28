"""External data, files that change, damaged models and what cannot be imported."""

import gc
import tracemalloc

import numpy as np
import onnx
import pytest
from fuzz_onnx import damaged, fuzz_files
from onnx_models import load, model, normal, oracle, weights

import xgraph as xg
import xgraph.onnx
from xgraph.formats import storage

X, WEIGHTS = normal(2, 256), weights(256, 512)


def dense(matrix=WEIGHTS):
    return model("(float[n, 256] x) => (float y)", "y = MatMul(x, w)", w=matrix)


def assert_right(session, x=X):
    np.testing.assert_allclose(session(x), x @ WEIGHTS, atol=1e-5)


def save_with_data(folder, location="weights.bin"):
    """Saves the weights as weights.bin, in a model that looks for them at `location`."""
    folder.mkdir(parents=True, exist_ok=True)
    proto = dense()
    (tensor,) = proto.graph.initializer
    (folder / "weights.bin").write_bytes(b"pad" + tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location, 3, WEIGHTS.nbytes)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_large_weights_are_not_copied():
    data = dense().SerializeToString()
    xg.load(data)
    tracemalloc.start()
    graph = xg.load(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < WEIGHTS.nbytes / 4
    assert np.shares_memory(graph.nodes[0].inputs[1].data, np.frombuffer(data, np.uint8))


def test_the_loaded_bytes_may_be_dropped_or_changed(device):
    data = bytearray(dense().SerializeToString())
    graph = xg.load(data)
    data[:] = bytes(len(data))
    del data
    gc.collect()
    assert_right(device(graph))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("external", [False, True])
def test_the_file_may_be_saved_over_in_place(device, tmp_path, monkeypatch, mapped, external):
    monkeypatch.setattr(storage, "COPY_FROM_SIZE", 1 if mapped else 1 << 30)
    path = save_with_data(tmp_path)
    if not external:
        onnx.save(dense(), path)
    graph = xg.load(path)
    earlier = device(graph)
    onnx.save(dense(WEIGHTS[:, :1]), path)
    (tmp_path / "weights.bin").write_bytes(b"")
    assert_right(earlier, normal(7, 256))
    assert_right(device(graph))


@pytest.mark.parametrize("one_file", [False, True])
def test_external_data_as_onnx_saves_it_under_any_name(tmp_path, monkeypatch, one_file):
    path = tmp_path / "mes mod\u00e8les" / "\u6a21\u578b v2.onnx"
    path.parent.mkdir()
    options = {"all_tensors_to_one_file": one_file, "location": f"{path.name}.data"}
    onnx.save(dense(), path, save_as_external_data=True, **options)
    assert path.stat().st_size < WEIGHTS.nbytes
    monkeypatch.chdir(path.parent)
    for spelling in path, path.name:
        assert_right(xg.Session(xg.load(spelling)))


def test_external_data_in_the_hugging_face_layout(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    save_with_data(blobs, "model.onnx_data")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/model.onnx")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/weights.bin")
    assert_right(xg.Session(xg.load(snapshot / "model.onnx")))


@pytest.mark.parametrize("location", ["../weights.bin", "absolute", "link.bin", "up/weights.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    save_with_data(tmp_path)
    outside = tmp_path / "weights.bin"
    path = save_with_data(tmp_path / "inner", str(outside) if location == "absolute" else location)
    (tmp_path / "inner" / "link.bin").symlink_to(outside)
    (tmp_path / "inner" / "up").symlink_to(tmp_path)
    with pytest.raises(xg.Error, match="outside the model's folder"):
        xg.load(path)


def test_external_data_that_is_missing_short_or_unreachable(tmp_path):
    path = save_with_data(tmp_path)
    with pytest.raises(xg.Error, match="load the model by its path"):
        xg.load(path.read_bytes())
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(xg.Error, match="not within the 100"):
        xg.load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(xg.Error, match=r"cannot find its data 'weights\.bin'"):
        xg.load(path)


def test_a_model_that_is_cut_anywhere_is_refused():
    proto = dense(WEIGHTS[:, :5])
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for end in [*range(100), *range(100, len(data) - 100, 97), *range(len(data) - 100, len(data))]:
        with pytest.raises(xg.Error):
            xg.load(data[:end])


@pytest.mark.parametrize("dims", [[256, 513], [1 << 62, 1 << 62], [-256, -512], [1 << 39]])
def test_a_tensor_whose_shape_does_not_match_its_bytes(dims):
    proto = dense()
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(xg.Error, match="tensor 'w'"):
        load(proto)


def test_one_error_lists_everything_that_is_unsupported():
    proto = model(
        "(float[4] x, double[4] wide, int64[1] shape) => (float y)",
        """
        a = local.Other(x)
        b = local.Other(a)
        c = local.Custom(b)
        d = Add <alpha = 10.0> (c, x)
        e = Unsqueeze(x, shape)
        y = Sum(d, e)
        """,
    )
    with pytest.raises(xg.Error) as raised:
        load(proto)
    assert str(raised.value).splitlines()[1:] == [
        "  input ('wide'): float64 tensors are not supported",
        "  local.Other ('a', 'b'): this operator is not supported",
        "  local.Custom ('c'): this operator is not supported",
        "  Add ('d'): version 14 has no attribute 'alpha' of this type",
        "  Unsqueeze ('e'): axes must be known before the model runs",
        "What must be known depends on the inputs 'shape'.",
    ]


def test_sizes_can_be_fixed_for_the_operators_that_need_that(tmp_path):
    proto = model("(float[batch, side, ?] x) => (float y)", "y = Det(x)", 22)
    onnx.save(proto, path := tmp_path / "net.onnx")
    with pytest.raises(xg.Error, match=r"\['batch', 'side', 'x_2'\] with xgraph\.onnx\.load"):
        xg.load(path)
    with pytest.raises(xg.Error, match="there is no 'width'"):
        xgraph.onnx.load(path, sizes={"side": 4, "width": 5})
    graph, x = xgraph.onnx.load(path, sizes={"side": 4, "x_2": 4}), normal(3, 4, 4)
    assert graph.inputs[0].shape == ("batch", 4, 4)
    np.testing.assert_allclose(xg.Session(graph)(x), np.linalg.det(x), atol=1e-4)


def test_sizes_that_share_a_name_can_be_untied(tmp_path):
    proto = model("(float[n, 2] a, float[n, 2] b) => (float y)", "y = Concat <axis = 0> (a, b)")
    onnx.save(proto, path := tmp_path / "net.onnx")
    arrays = normal(3, 2), normal(1, 2)
    with pytest.raises(xg.Error, match="'n'"):
        xg.Session(xg.load(path))(*arrays)
    graph = xgraph.onnx.load(path, shapes={"b": ("m", 2)})
    np.testing.assert_array_equal(xg.Session(graph)(*arrays), oracle(proto, *arrays)[0])
    for shapes, message in ({"c": ["m"]}, "there is no 'c'"), ({"b": ["m"]}, "has rank 2, not 1"):
        with pytest.raises(xg.Error, match=message):
            xgraph.onnx.load(path, shapes=shapes)


@pytest.mark.parametrize("seed", range(4))
def test_nodes_may_come_in_any_order(seed):
    body = """
        a = Neg(x) b = Relu(a) c = Add(a, b) yes = Constant <value = bool {1}> ()
        d = If <then_branch = t () => (float[3] r) { r = Mul(s, c) s = Abs(b) },
                else_branch = e () => (float[3] a) {}> (yes)
        y = Sub(d, x)"""
    proto, x = model("(float[3] x) => (float y)", body), normal(3)
    order = np.random.default_rng(seed).permutation(len(proto.graph.node))
    nodes = [onnx.NodeProto.FromString(proto.graph.node[i].SerializeToString()) for i in order]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    b = np.maximum(-x, 0)
    np.testing.assert_allclose(xg.Session(load(proto))(x), b * (b - x) - x, rtol=1e-6)


def test_one_value_may_be_several_outputs():
    proto = model("(float[3] x) => (float y, float y, float y_)", "y = Neg(x) y_ = Abs(x)")
    x = normal(3)
    results = xg.Session(load(proto)).run({"x": x})
    assert list(results) == ["y", "y__", "y_"]
    np.testing.assert_array_equal(list(results.values()), [-x, -x, abs(x)])


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Add <alpha = 10.0> (x, x)", 14, "no attribute 'alpha'"),
        ("y = com.microsoft.Gelu <alpha = 10.0> (x)", 14, "attribute 'alpha' is not supported"),
        ("y = LeakyRelu <alpha = 1> (x)", 14, "no attribute 'alpha' of this type"),
        ("y = Add <broadcast = 1> (x, x)", 6, "too old"),
        ("y = Relu(x)", 99, "opset 99 is newer"),
        ("y = Gelu(x)", 14, "opset 14 has no such operator"),
        ('y = Gelu <approximate = "fast"> (x)', 20, "approximate 'fast' is not supported"),
        ("y = Relu(x, x)", 14, "at most 1 inputs"),
        ("y, z = Relu(x)", 14, "only the first 1 outputs"),
        ("y = Add(x, z) z = Relu(y)", 14, "used before any node makes it"),
        ("y = Relu(x) y = Neg(x)", 14, "made twice"),
    ],
)
def test_refusals_name_the_cause(body, opset, message):
    with pytest.raises(xg.Error, match=message):
        load(model("(float[n] x) => (float y)", body, opset))


def test_endless_expansion_is_refused():
    recursive = '<domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }'
    with pytest.raises(xg.Error, match="nest more than"):
        load(model("(float[1] x) => (float y)", "y = local.F(x)", functions=recursive))


def test_a_constant_that_keeps_doubling_is_not_computed():
    body = " ".join(f"c{i + 1} = Concat <axis = 0> (c{i}, c{i})" for i in range(36))
    graph = load(model("() => (bool c36)", body, c0=[True]))
    assert graph.outputs[0].shape == (1 << 36,)
    assert sum(value.data.size for value in graph.values if value.data is not None) <= 1 << 24


def test_a_deep_chain_needs_no_recursion():
    body = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(3000))
    graph = load(model("(float[2] x0) => (float x3000)", body))
    assert xg.Session(graph)(np.ones(2, np.float32)).tolist() == [1, 1]


def test_a_mutated_model_gives_a_result_or_an_error():
    assert {fuzz_files.exercise(damaged(seed)) for seed in range(500)} >= {"ran", "refused"}
