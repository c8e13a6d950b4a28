"""Writes graphs as ONNX models.

Each rule turns a node into an equal value, made of ONNX's operators or of simpler core ops.
`layout` applies those that need channels first, and `writer` applies the rest as it goes.
"""

from xgraph.formats.onnx.export.files import save, to_bytes

__all__ = ["save", "to_bytes"]
