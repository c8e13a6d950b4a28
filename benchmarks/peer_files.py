"""Writes small graphs in the peers' formats, from lists of nodes in each format's own terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
import ml_dtypes
import numpy as np

from benchmarks.catalog import Arrays

_ONNX_OPSET = 23
_ONNX_IR_VERSION = 11
_TFLITE_FIRST_VERSIONS = {"BROADCAST_TO": 2}


@dataclass(frozen=True)
class Quantized:
    """TFLite weights [out, in] with a scale for each block of a row."""

    values: np.ndarray
    scales: np.ndarray


class Node:
    """An operand is a constant, None if it is omitted, or an index into the graph's inputs
    followed by the results so far, so that -1 is the previous node's result.

    `kind` is ONNX's op type, TFLite's "OPERATOR" or "OPERATOR:OptionsTable", or ncnn's layer
    type followed by its numbered parameters.
    """

    def __init__(self, kind: str, *operands: Any, **attributes: Any) -> None:
        self.kind, self.operands, self.attributes = kind, operands, attributes


def onnx_bytes(nodes: Sequence[Node], inputs: Arrays, output: np.ndarray) -> bytes:
    from onnx import helper, numpy_helper

    values, constants, written = list(inputs), [], []

    def name_of(operand: Any) -> str:
        if operand is None or isinstance(operand, int):
            return "" if operand is None else values[operand]
        constants.append(numpy_helper.from_array(np.asarray(operand), f"c{len(constants)}"))
        return constants[-1].name

    def port(name: str, array: np.ndarray) -> Any:
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, array.shape)

    for node in nodes:
        operands = [name_of(operand) for operand in node.operands]
        values.append(f"v{len(values)}")
        results = [values[-1], *[f"{values[-1]}_indices"] * (node.kind == "TopK")]
        written.append(helper.make_node(node.kind, operands, results, **node.attributes))
    ports = [port(name, array) for name, array in inputs.items()]
    graph = helper.make_graph(written, "graph", ports, [port(values[-1], output)], constants)
    opsets = [helper.make_opsetid("", _ONNX_OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_ONNX_IR_VERSION)
    return model.SerializeToString()


def tflite_bytes(nodes: Sequence[Node], inputs: Arrays, output: np.ndarray) -> bytes:
    """Every result is declared like the output: LiteRT works out the true shapes on loading."""
    from ai_edge_litert import schema_py_generated as schema

    tensors, buffers, operators = [], [schema.BufferT()], []
    codes: dict[str, int] = {}

    def declare(array: np.ndarray, **fields: Any) -> int:
        element = getattr(schema.TensorType, array.dtype.name.upper())
        tensors.append(schema.TensorT(list(array.shape), element, **fields))
        return len(tensors) - 1

    def constant(array: np.ndarray, **fields: Any) -> int:
        data = array.reshape(-1).view(np.uint8)
        buffers.append(
            schema.BufferT(pack_nibbles(data) if array.dtype == ml_dtypes.int4 else data)
        )
        return declare(array, buffer=len(buffers) - 1, **fields)

    def index_of(operand: Any) -> int:
        if operand is None or isinstance(operand, int):
            return -1 if operand is None else values[operand]
        if not isinstance(operand, Quantized):
            return constant(np.asarray(operand))
        blocks = schema.BlockwiseQuantizationT(
            scales=constant(operand.scales),
            zeroPoints=-1,
            blockSize=operand.values.size // operand.scales.size,
        )
        kind = schema.QuantizationDetails.BlockwiseQuantization
        quantization = schema.QuantizationParametersT(detailsType=kind, details=blocks)
        return constant(operand.values, quantization=quantization)

    values = [declare(array, name=name) for name, array in inputs.items()]
    for node in nodes:
        name, _, options = node.kind.partition(":")
        operands = [index_of(operand) for operand in node.operands]
        values.append(declare(output))
        operator = schema.OperatorT(codes.setdefault(name, len(codes)), operands, values[-1:])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**node.attributes)
        operators.append(operator)

    model = schema.ModelT(version=3, buffers=buffers)
    model.subgraphs = [schema.SubGraphT(tensors, values[: len(inputs)], values[-1:], operators)]
    model.operatorCodes = [
        schema.OperatorCodeT(
            builtinCode=getattr(schema.BuiltinOperator, name),
            version=_TFLITE_FIRST_VERSIONS.get(name, 1),
        )
        for name in codes
    ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write_ncnn(node: Node, input_count: int, folder: Path) -> None:
    """One layer, which takes every input. Its operands are its weights, in the file's order."""
    layer, _, parameters = node.kind.partition(" ")
    blobs = [f"in{index}" for index in range(input_count)]
    lines = [
        "7767517",  # The format's magic number.
        f"{input_count + 1} {input_count + 1}",
        *(f"Input {blob} 0 1 {blob}" for blob in blobs),
        f"{layer} layer {input_count} 1 {' '.join(blobs)} out0 {parameters}",
    ]
    folder.mkdir(exist_ok=True)
    (folder / "model.param").write_text("\n".join(lines) + "\n")
    # Filters and matrices begin with a type tag, which is zero for float32. Vectors have none.
    weights = (bytes(4 * (array.ndim > 1)) + array.tobytes() for array in node.operands)
    (folder / "model.bin").write_bytes(b"".join(weights))


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """Two uint8 values a byte along the last axis, the first in the low half."""
    return (values[..., ::2] & 15) | (values[..., 1::2] << 4)
