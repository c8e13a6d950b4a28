"""The rules for ONNX's operators, by topic. Importing them fills `xgraph.onnx.table.RULES`."""

from xgraph.onnx.rules import (  # noqa: F401
    control,
    convolution,
    elementwise,
    indexing,
    matrix,
    normalization,
    pooling,
    quantization,
    quantized_ops,
    recurrent,
    reduction,
    resize,
    sampling,
    shape,
)
