"""Imports ONNX models. `xg.load` calls `importer`; `backend` is ONNX's standard interface."""

import importlib.util

from xgraph.errors import Error

if importlib.util.find_spec("onnx") is None:
    raise Error("reading ONNX models needs the onnx package: pip install 'xgraph-sdk[onnx]'")

from xgraph.onnx.importer import load

__all__ = ["load"]
