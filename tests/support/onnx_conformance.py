"""Runs ONNX's node tests through `xgraph.onnx.backend`."""

import functools
import re
from pathlib import Path

import onnx
from onnx.backend.test.runner import Runner
from onnx_models import node_cases

import xgraph as xg
from xgraph.onnx import backend

#: The names of the cases that pass. `tests/scripts/onnx_node_tests.py` writes it.
PASSING = Path(__file__).parents[1] / "formats/onnx/passing_node_tests.txt"
#: These expect the very numbers of NumPy's generator. tests/ops/test_random.py stands in for them.
_DRAWS = re.compile("test_(bernoulli|random|training_dropout(?!_zero_ratio))")


def run_case(case, device):
    prepared = backend.prepare(case.model, device)
    # Where a transform is 0, the expected value is another algorithm's rounding error.
    atol = 1e-5 if case.name.startswith("test_dft") else case.atol
    for inputs, outputs in case.data_sets:
        wanted = [
            onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in outputs
        ]
        Runner.assert_similar_outputs(wanted, prepared.run(inputs), case.rtol, atol)


@functools.cache
def accepted_cases():
    def accepted(case):
        if _DRAWS.match(case.name):
            return False
        try:
            backend.run_model(case.model, case.data_sets[0][0], "reference")
        except xg.Error:
            return False
        return True

    return list(filter(accepted, node_cases()))
