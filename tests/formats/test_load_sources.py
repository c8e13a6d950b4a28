"""`xg.load` of file objects and of ONNX's own class."""

import gc
import io

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import xgraph as xg

WEIGHTS = np.arange(600, dtype=np.float32)


@pytest.fixture
def model():
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]>'
        "g (float[600] x) => (float[600] y) {y = Add(x, w)}"
    )
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def check(graph):
    np.testing.assert_array_equal(xg.Session(graph)(np.ones(600, np.float32)), WEIGHTS + 1)


def test_a_model_proto_is_neither_changed_nor_followed(model):
    before = model.SerializeToString()
    graph = xg.load(model)
    assert model.SerializeToString() == before
    model.graph.initializer[0].raw_data = bytes(WEIGHTS.nbytes)
    check(graph)


def test_a_file_object_is_read_from_its_position(model):
    file = io.BytesIO(b"skip" + xg.load(model).to_bytes())
    file.seek(4)
    check(xg.load(file))


def test_an_open_file_finds_the_weights_beside_it(model, tmp_path):
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    with open(tmp_path / "m.onnx", "rb") as file:
        check(xg.load(file))
    with pytest.raises(xg.Error, match="closed file"):
        xg.load(file)
    with open(tmp_path / "m.onnx") as file, pytest.raises(xg.Error, match="binary mode"):
        xg.load(file)


@pytest.mark.parametrize("is_on", [True, False])
def test_loading_leaves_the_cycle_collector_as_it_was(is_on):
    b = xg.Builder()
    data = b.output("y", b.input("x", (2,)).relu()).build().to_bytes("onnx")
    (gc.enable if is_on else gc.disable)()
    try:
        xg.load(data)
        assert gc.isenabled() == is_on
        with pytest.raises(xg.Error):
            xg.load(data[:20])
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
