"""What the ONNX standard says of an operator: its version, its attributes and its definition."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.shape_inference import InferenceError

from xgraph.errors import Error
from xgraph.formats.onnx.operands import Operand
from xgraph.ir import dtypes
from xgraph.value import Value

#: Older opsets broadcast by other rules, and train unless told to test.
OLDEST_OPSET = 7
#: A later version of an operator could mean anything.
NEWEST_OPSET = 29

Attributes = Mapping[str, onnx.AttributeProto]


@functools.lru_cache(1024)
def schema_of(name: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    if not domain and opset > min(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
        raise Error(f"opset {opset} is newer than xgraph or the installed onnx package knows")
    # ONNX Runtime wrote this one in the standard's domain before the standard had it.
    is_early = name == "LayerNormalization" and opset < 17
    if is_early or not onnx.defs.has(name, domain):
        return None
    try:
        schema = onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        raise Error(f"opset {opset} has no such operator") from None
    old = not domain and opset < OLDEST_OPSET
    if old and schema.since_version != onnx.defs.get_schema(name, OLDEST_OPSET).since_version:
        raise Error(f"opset {opset} is too old; convert the model with onnx.version_converter")
    return schema


def defaults_of(schema: onnx.defs.OpSchema, attributes: Attributes) -> Attributes:
    """The operator's default attributes. Checks that it has those given."""
    types, defaults = _declared(schema)
    for name, attribute in attributes.items():
        if types.get(name) != attribute.type:
            raise Error(
                f"version {schema.since_version} has no attribute {name!r:.60} of this type"
            )
    return defaults


@functools.lru_cache(1024)
def _declared(schema: Any) -> tuple[Mapping[str, int], Attributes]:
    """The types of its attributes, and their defaults. The schema copies them for each reader."""
    declared = schema.attributes.items()
    defaults = {name: default for name, a in declared if (default := a.default_value).type}
    return {name: int(a.type) for name, a in declared}, defaults


def is_default(attribute: onnx.AttributeProto, default: onnx.AttributeProto | None) -> bool:
    value = onnx.helper.get_attribute_value
    return default is not None and value(attribute) == value(default)


def standalone(node: onnx.NodeProto, attributes: Attributes) -> onnx.NodeProto:
    """The node with these attributes in place of its own, which may refer to a function's."""
    call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    return call


def definition_of(
    schema: Any, opset: int, node: onnx.NodeProto, operands: list[Operand], attributes: Attributes
) -> onnx.FunctionProto:
    """The function that the standard defines an operator by."""

    def latest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    required = operands[: schema.min_input]
    if not schema.min_input <= len(operands) <= schema.max_input or any(
        x is None for x in required
    ):
        raise Error(f"it takes {schema.min_input} to {schema.max_input} inputs")
    if schema.has_function:
        body = schema.get_function_with_opset_version(latest(schema.function_opset_versions))
    else:
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                latest(schema.context_dependent_function_opset_versions),
                standalone(node, attributes).SerializeToString(),
                [_type_of(operand).SerializeToString() for operand in operands],
            )
        except (InferenceError, RuntimeError) as error:
            raise Error(repr(str(error))[1:-1]) from None
    if not body:
        raise Error("this operator is not supported with these attributes and inputs")
    return onnx.FunctionProto.FromString(body)


def _type_of(operand: Operand) -> onnx.TypeProto:
    if not isinstance(operand, Value | np.ndarray):
        return onnx.TypeProto()
    # A definition for narrow floats would hold its scalars in them.
    narrow = operand.dtype in dtypes.FLOATS
    element_type = onnx.helper.np_dtype_to_tensor_dtype(dtypes.FLOAT32 if narrow else operand.dtype)
    return onnx.helper.make_tensor_type_proto(element_type, operand.shape)
