"""The rules for ONNX's operators, by topic. Importing them fills `table.RULES`."""

from xgraph.formats.onnx.rules import (  # noqa: F401
    attention,
    block_quantized_gather,
    control,
    convolution,
    elementwise,
    grouped_attention,
    indexing,
    matrix,
    normalization,
    pooling,
    quantization,
    quantized_ops,
    recurrent,
    reduction,
    resize,
    rotary,
    sampling,
    shape,
)
