"""Imports and exports ONNX models. `xgraph.onnx` has the public names."""

import importlib.util

from xgraph.errors import Error

if importlib.util.find_spec("onnx") is None:
    raise Error("ONNX models need the onnx package: pip install 'xgraph-sdk[onnx]'")
