"""ONNX's node tests through `xgraph.onnx.backend`: each passes or is refused, and none is wrong."""

import numpy as np
import onnx
import pytest
from devices import CPUS, DEVICES
from onnx_conformance import PASSING, accepted_cases, run_case
from onnx_models import model, normal

import xgraph as xg
from xgraph.formats.onnx import operators
from xgraph.onnx import backend


def test_no_listed_case_is_lost():
    """`python tests/scripts/onnx_node_tests.py` rewrites the list."""
    accepted = {case.name for case in accepted_cases()}
    assert set(PASSING.read_text().split()) - accepted == set()


# These cases are too small to tell one instruction set's kernels from another's.
@pytest.mark.parametrize(
    "device", [d for d in DEVICES if d not in CPUS[:-1]], indirect=True, ids=str
)
def test_every_accepted_case_passes(device, monkeypatch):
    if device.kind == "cpu":
        monkeypatch.setenv("XGRAPH_ISA", device.name)
    failures, cases = [], {case.name: case for case in accepted_cases()}
    for case in map(cases.get, device.share(cases)):
        try:
            run_case(case, device.kind)
        except (AssertionError, xg.Error) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


def test_each_standard_operator_that_is_listed_has_a_passing_case():
    covered = {
        f"{node.domain}.{node.op_type}".lstrip(".")
        for case in accepted_cases()
        for node in case.model.graph.node
    }
    listed = {name for name in operators.supported() if onnx.defs.has(name)}
    # Their cases take or give sequences, which a graph cannot; test_onnx_operators.py has others.
    elsewhere = {name for name in listed if "Sequence" in name or "Optional" in name}
    elsewhere |= {
        name for name in listed if name.startswith(("Random", "Bernoulli", "Multinomial"))
    }
    assert listed - elsewhere - covered == {"MaxRoiPool"}  # The standard has no case for it.


RESHAPE = model("(float[6] x, int64[2] shape) => (float y)", "y = Reshape(x, shape)")


def test_an_input_that_decides_a_shape_may_change_between_runs():
    prepared, x, shape = backend.prepare(RESHAPE), normal(6), np.array([2, 3])
    assert prepared.run([x, shape])["y"].shape == (2, 3)
    shape[:] = 3, 2
    np.testing.assert_array_equal(prepared.run({"shape": shape, "x": x})[0], x.reshape(3, 2))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([normal(6)], "takes 2 inputs"),
        ({"x": normal(6), "size": np.array([2, 3])}, "takes the inputs"),
        ([normal(6), np.array([2.0, 3.0])], "must be int64"),
        ([normal(6), np.array([4, 2])], "6 elements cannot take"),
    ],
)
def test_bad_inputs_are_refused(inputs, message):
    with pytest.raises(xg.Error, match=message):
        backend.prepare(RESHAPE).run(inputs)


def test_the_rest_of_the_interface():
    x = normal(2, 3)
    (y,) = backend.run_node(onnx.helper.make_node("Transpose", ["x"], ["y"]), [x])
    np.testing.assert_array_equal(y, x.T)
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA")
    assert backend.is_compatible(RESHAPE)
    assert not backend.is_compatible(model("(float[2] x) => (float y)", "y = local.Custom(x)"))
