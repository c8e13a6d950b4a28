"""The rules for ONNX's operators, by topic. Importing them fills `table.RULES`."""

from xgraph.formats.onnx.rules import (  # noqa: F401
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
