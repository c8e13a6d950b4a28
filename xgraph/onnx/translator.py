"""Walks ONNX graphs, subgraphs and functions, and builds each node with its rule."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from onnx.shape_inference import InferenceError

from xgraph.errors import Error
from xgraph.onnx.dynamic_quantization import fuse_dynamic_quantization
from xgraph.onnx.operands import NotConstant, Operand, lift
from xgraph.onnx.operators import EXPANDED
from xgraph.onnx.table import RULES
from xgraph.onnx.tensors import TensorReader
from xgraph.ops.quantization import DEQUANTIZE
from xgraph.rewrite.fold import fold_constant
from xgraph.rewrite.sizes import fold_sizes
from xgraph.value import Value

#: Older opsets broadcast by other rules, and train unless told to test.
OLDEST_OPSET = 7
#: A later version of an operator could mean anything.
NEWEST_OPSET = 29
#: The most nodes that subgraphs and functions may unroll to, in all.
MAX_UNROLLED = 250_000
MAX_NESTING = 32

Attributes = Mapping[str, onnx.AttributeProto]


class Failed:
    """Stands for what a node that was refused would have made."""


class _Blocked(Exception):
    """A node cannot be built, for a reason that is already recorded."""


class _TooLarge(Exception):
    """Ends the whole translation, which a refused node does not."""


@attrs.frozen
class Scope:
    names: ChainMap[str, Operand | Failed]
    opsets: Mapping[str, int]
    #: In a function's body, the attributes of the call.
    attributes: Attributes = attrs.Factory(dict)
    depth: int = 0


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _operator(node: onnx.NodeProto) -> str:
    return f"{domain}.{node.op_type}" if (domain := _domain(node.domain)) else node.op_type


@functools.lru_cache(1024)
def _schema(name: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    if not domain and opset > min(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
        raise Error(f"opset {opset} is newer than xgraph or the installed onnx package knows")
    if not onnx.defs.has(name, domain):
        return None
    try:
        schema = onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        raise Error(f"opset {opset} has no such operator") from None
    old = not domain and opset < OLDEST_OPSET
    if old and schema.since_version != onnx.defs.get_schema(name, OLDEST_OPSET).since_version:
        raise Error(f"opset {opset} is too old; convert the model with onnx.version_converter")
    return schema


class Translator:
    """Goes on past a node that it cannot build, so that one error can list them all."""

    def __init__(self, model: onnx.ModelProto, tensors: TensorReader) -> None:
        #: The places where each problem arose.
        self.problems: dict[str, list[str]] = {}
        #: Values that would have to be constants.
        self.needed: list[Value] = []
        self._tensors = tensors
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._settled: set[Value] = set()
        self._budget = MAX_UNROLLED

    def translate(self, graph: onnx.GraphProto, scope: Scope) -> list[Operand | Failed]:
        """The outputs of the main graph, whose inputs `scope` holds."""
        try:
            return self._graph(graph, scope)
        except _TooLarge as error:
            raise Error(str(error)) from None

    def refuse(self, problem: str, place: str) -> Failed:
        self.problems.setdefault(problem, []).append(place)
        return Failed()

    def _graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Operand | Failed]:
        for tensor in graph.initializer:
            if tensor.name not in scope.names.maps[0]:
                scope.names[tensor.name] = lift(self._tensors.read(tensor))
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            scope.names[name] = self.refuse("sparse tensors are not supported", name)
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], scope: Scope
    ) -> list[Operand | Failed]:
        self._budget -= len(nodes) + 1 if scope.depth else 0
        if self._budget < 0:
            raise _TooLarge(f"loops and functions unroll to more than {MAX_UNROLLED} nodes")
        if scope.depth > MAX_NESTING:
            raise _TooLarge(f"the model's graphs and functions nest more than {MAX_NESTING} deep")
        for node in fuse_dynamic_quantization(nodes):
            results: Sequence[Operand | Failed] = [Failed()] * len(node.output)
            try:
                results = self._node(node, scope)
            except _Blocked:
                pass
            # The others come of lists of the wrong length, sizes of 0 and such in a damaged model.
            except (Error, ArithmeticError, LookupError, TypeError, ValueError) as error:
                cause = error if isinstance(error, Error) else f"the node is malformed ({error})"
                place = node.name or next(iter(node.output), "")
                self.refuse(f"{_operator(node)!r:.80}: {cause}", place)
                if isinstance(error, NotConstant):
                    self.needed.append(error.value)
            for name, result in zip(node.output, results, strict=False):
                again = name and name in scope.names.maps[0]
                scope.names[name] = self.refuse("a value is made twice", name) if again else result
        return [self._lookup(name, scope) for name in outputs]

    def _lookup(self, name: str, scope: Scope) -> Operand | Failed:
        if name and name not in scope.names:
            return self.refuse("a value is used before any node makes it", name)
        return scope.names[name] if name else None

    def _node(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Operand | Failed]:
        operands = [self._lookup(name, scope) for name in node.input]
        attributes = {
            a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.attributes
        }
        results: Sequence[Operand | Failed]
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            results = self._call(function, operands, attributes, scope)
        else:
            results = self._operator(node, operands, attributes, scope)
        if any(node.output[len(results) :]):
            raise Error(f"only the first {len(results)} outputs are supported")
        return [self._settle(x) if isinstance(x, Value) else x for x in results]

    def _operator(
        self,
        node: onnx.NodeProto,
        operands: list[Operand | Failed],
        attributes: Attributes,
        scope: Scope,
    ) -> Sequence[Operand | Failed]:
        domain, rule = _domain(node.domain), RULES.get(_operator(node))
        opset = scope.opsets.get(domain, 1 if domain else 0)
        schema = _schema(node.op_type, domain, opset)
        if not rule and not (schema and _operator(node) in EXPANDED):
            raise Error("this operator is not supported")
        defaults = _defaults(schema, attributes) if schema else {}
        for name, attribute in attributes.items():
            if rule and name not in rule.parameters and not _same(attribute, defaults.get(name)):
                raise Error(f"attribute {name!r:.60} is not supported")
        attributes = {**defaults, **attributes}
        known = _unblocked(operands)
        if rule:
            keywords = {
                k: self._attribute(a, scope) for k, a in attributes.items() if k in rule.parameters
            }
            keywords.setdefault("opset", schema.since_version if schema else opset)
            keywords["outputs"] = max((i + 1 for i, x in enumerate(node.output) if x), default=0)
            if (results := rule(known, keywords)) is not NotImplemented:
                return results
        assert schema is not None
        return self._call(
            _definition(schema, opset, node, known, attributes), operands, attributes, scope
        )

    def _call(
        self,
        function: onnx.FunctionProto,
        operands: list[Operand | Failed],
        attributes: Attributes,
        scope: Scope,
    ) -> list[Operand | Failed]:
        names = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        inner = Scope(
            ChainMap(names),
            {**scope.opsets, **opsets_of(function.opset_import)},
            {**{a.name: a for a in function.attribute_proto}, **attributes},
            scope.depth + 1,
        )
        made = {*function.input, *(name for node in function.node for name in node.output)}
        return self._nodes(function.node, [x if x in made else "" for x in function.output], inner)

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        if attribute.type == attribute.TENSOR:
            return self._tensors.read(attribute.t)
        if attribute.type == attribute.GRAPH:
            return functools.partial(self._subgraph, attribute.g, scope)
        if attribute.type == attribute.STRING:
            return attribute.s.decode()
        if attribute.type == attribute.STRINGS:
            return tuple(text.decode() for text in attribute.strings)
        return onnx.helper.get_attribute_value(attribute)

    def _subgraph(
        self, graph: onnx.GraphProto, scope: Scope, operands: Sequence[Operand]
    ) -> list[Operand]:
        names = dict(zip((value.name for value in graph.input), operands, strict=True))
        inner = attrs.evolve(scope, names=scope.names.new_child(dict(names)), depth=scope.depth + 1)
        return _unblocked(self._graph(graph, inner))

    def _settle(self, result: Value) -> Value:
        """Evaluates a result that no input's contents affect, as later nodes may need it."""
        if result.owner is not None or result.data is not None:
            return result
        replaced: dict[Value, Value] = {}

        def pending(value: Value) -> bool:
            return value.data is None and value not in replaced and value not in self._settled

        stack = [result]
        while stack:
            if waiting := list(filter(pending, stack[-1].inputs)):
                stack += waiting
            elif pending(value := stack.pop()):
                new = value.with_inputs(*(replaced.get(x, x) for x in value.inputs))
                # Quantized weights stay narrow, for the op that will read them.
                folded = None if new.op is DEQUANTIZE else fold_constant(new)
                folded = fold_sizes(new) if folded is None else folded
                replaced[value] = new = new if folded is None else folded
                if new.data is None:
                    self._settled.add(new)
        return replaced.get(result, result)


def _unblocked(operands: list[Operand | Failed]) -> list[Operand]:
    known = [operand for operand in operands if not isinstance(operand, Failed)]
    if len(known) < len(operands):
        raise _Blocked
    return known


def _defaults(schema: onnx.defs.OpSchema, attributes: Attributes) -> dict[str, onnx.AttributeProto]:
    """The operator's default attributes. Checks that it has those given."""
    declared: dict[str, Any] = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared or int(declared[name].type) != attribute.type:
            raise Error(
                f"version {schema.since_version} has no attribute {name!r:.60} of this type"
            )
    return {name: default for name, a in declared.items() if (default := a.default_value).type}


def _same(attribute: onnx.AttributeProto, default: onnx.AttributeProto | None) -> bool:
    value = onnx.helper.get_attribute_value
    return default is not None and value(attribute) == value(default)


def _definition(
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
        call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                latest(schema.context_dependent_function_opset_versions),
                call.SerializeToString(),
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
    element_type = onnx.helper.np_dtype_to_tensor_dtype(operand.dtype)
    return onnx.helper.make_tensor_type_proto(element_type, operand.shape)
