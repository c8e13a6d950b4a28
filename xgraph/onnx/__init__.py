"""`load` imports an ONNX model with options; `backend` is ONNX's standard interface."""

from xgraph.formats.onnx.importer import load

__all__ = ["load"]
