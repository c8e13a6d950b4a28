"""Parses a model while its large tensors stay where they are.

Protobuf copies every byte that it parses. So this walks the wire format first, and replaces the
bytes of each large tensor with their position, in the way that ONNX refers to external data.
"""

from __future__ import annotations

import onnx
from google.protobuf.message import DecodeError

from xgraph.errors import Error

#: The `location` of data that lies in the model's own bytes. No file can have this name.
IN_MODEL = "\0"

_LARGE = 4096
_MAX_DEPTH = 100
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
#: For each message on the way to a tensor, the fields that lead on, and the messages in them.
_PATHS: dict[str, dict[int, str]] = {
    "model": {onnx.ModelProto.GRAPH_FIELD_NUMBER: "graph"},
    "graph": {
        onnx.GraphProto.NODE_FIELD_NUMBER: "node",
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER: "tensor",
    },
    "node": {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: "attribute"},
    "attribute": {
        onnx.AttributeProto.T_FIELD_NUMBER: "tensor",
        onnx.AttributeProto.G_FIELD_NUMBER: "graph",
    },
    "tensor": {},
}


def parse_model(data: memoryview) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(_without_large_tensors(data, 0, len(data), "model", 0))
    except DecodeError as error:
        raise Error(f"the ONNX model is damaged or cut short: {error}") from None


def _without_large_tensors(data: memoryview, start: int, end: int, kind: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise DecodeError("its messages nest too deeply")
    parts: list[bytes | memoryview] = []
    position = copied = start
    while position < end:
        field_start = position
        tag, position = _read_varint(data, position, end)
        field, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            _, position = _read_varint(data, position, end)
            continue
        if wire_type == _DELIMITED:
            length, position = _read_varint(data, position, end)
        elif not (length := _FIXED_WIDTHS.get(wire_type, 0)):
            raise DecodeError(f"byte {field_start} does not start a field")
        payload, position = position, position + length
        if position > end:
            raise DecodeError(f"the field at byte {field_start} runs past the end")
        if length < _LARGE:
            continue
        if kind == "tensor" and field == _RAW_DATA:
            replacement = _reference(payload, length)
        elif field in _PATHS[kind]:
            inner = _without_large_tensors(data, payload, position, _PATHS[kind][field], depth + 1)
            replacement = _varint(tag) + _varint(len(inner)) + inner
        else:
            continue
        parts += [data[copied:field_start], replacement]
        copied = position
    return b"".join([*parts, data[copied:end]])


def _reference(offset: int, length: int) -> bytes:
    # No data_location: an explicit default later in the tensor would override it.
    tensor = onnx.TensorProto()
    for key, value in ("location", IN_MODEL), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _read_varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    number = 0
    for position in range(start, min(start + 10, end)):
        number |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return number, position + 1
    raise DecodeError(f"the number at byte {start} has no end")


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
