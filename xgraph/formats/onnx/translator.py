"""Walks ONNX graphs, subgraphs and functions, and builds each node with its rule."""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import attrs
import onnx

from xgraph.compiler.rewrite.fold import fold_constant, scalar
from xgraph.compiler.rewrite.sizes import Known, fold_sizes
from xgraph.errors import Error
from xgraph.formats.foreign import Refusals
from xgraph.formats.onnx.dynamic_quantization import fuse_dynamic_quantization
from xgraph.formats.onnx.float64 import apply_in_float64, is_float64
from xgraph.formats.onnx.node_lists import in_dependency_order, reaching_arithmetic, reads_of
from xgraph.formats.onnx.operands import Alike, FixedSizes, NotConstant, Operand, lift
from xgraph.formats.onnx.operators import EXPANDED
from xgraph.formats.onnx.probing import MALFORMED, Blocked, Failed, probe
from xgraph.formats.onnx.standard import (
    Attributes,
    defaults_of,
    definition_of,
    is_default,
    schema_of,
    standalone,
)
from xgraph.formats.onnx.table import RULES, apply, takes_tensor
from xgraph.formats.onnx.tensors import TensorReader
from xgraph.formats.source_names import SourceNames
from xgraph.ir.dtypes import FLOATS, DType
from xgraph.ir.node import recording
from xgraph.ir.origin import INHERITED, Origin, inheriting
from xgraph.ops.control import SIZE
from xgraph.ops.quantization import DEQUANTIZE
from xgraph.value import Value

#: The most nodes that subgraphs and functions may unroll to, in all.
MAX_UNROLLED = 250_000
MAX_NESTING = 32


_NCHWC = (
    "ONNX Runtime saved it in the layout of one processor; save the model again with"
    " graph_optimization_level = ORT_ENABLE_EXTENDED"
)


class _TooLarge(Exception):
    """Ends the whole translation, which a refused node does not."""


@attrs.frozen
class Scope:
    names: ChainMap[str, Operand | Failed]
    opsets: Mapping[str, int]
    #: In a function's body, the attributes of the call.
    attributes: Attributes = attrs.Factory(dict)
    depth: int = 0
    #: The names of the values that are computed with.
    computed_with: Container[str] = ()


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _module_of(node: onnx.NodeProto) -> str:
    """PyTorch's exporter lists the paths of the modules around a node, and then the node."""
    lists = (x.value for x in node.metadata_props if x.key == "pkg.torch.onnx.name_scopes")
    paths: list[str] = re.findall(r"'([^']*)'", str(next(lists, "")))
    return paths[-2].replace(".", "/") if len(paths) > 1 else ""


def _name_of(node: onnx.NodeProto) -> str:
    return f"{domain}.{node.op_type}" if (domain := _domain(node.domain)) else node.op_type


class Translator:
    """Goes on past a node that it cannot build, so that one error can list them all."""

    def __init__(
        self, model: onnx.ModelProto, tensors: TensorReader, nonempty: bool, squeezes: bool
    ) -> None:
        self.refusals = Refusals()
        #: Values that would have to be constants.
        self.needed: list[Value] = []
        #: The sizes that a run would find. As constants they might let more operators in.
        self.found: list[Value] = []
        #: The float dtypes of the constant scalars that operators read.
        self.scalar_dtypes: set[DType] = set()
        self.fixed_sizes: FixedSizes = {}
        initialized = {tensor.name for tensor in model.graph.initializer}
        ports = *model.graph.input, *model.graph.output
        self._declared = {x.name: shape for x in ports if (shape := x.type.tensor_type.shape.dim)}
        made = (name for node in model.graph.node for name in (*node.input, *node.output))
        self.names = SourceNames(
            (port.name for port in ports if port.name not in initialized), made
        )
        self._tensors = tensors
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._settled: set[Value] = set()
        self._numbers: Known = {}
        self._assumptions = {"nonempty": nonempty, "squeezes": squeezes}
        self._budget = MAX_UNROLLED

    def translate(self, graph: onnx.GraphProto, scope: Scope) -> list[Operand | Failed]:
        """The outputs of the main graph, whose inputs `scope` holds."""
        try:
            with recording() as made:
                outputs = self._graph(graph, scope)
            self.found = [node for node in made if isinstance(node, Value) and node.op is SIZE]
            return outputs
        except _TooLarge as error:
            raise Error(str(error)) from None

    def refuse(self, kind: str, name: str, cause: object) -> Failed:
        self.refusals.add(kind, f"{name!r:.80}", str(cause))
        return Failed()

    def _graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Operand | Failed]:
        for tensor in graph.initializer:
            if tensor.name not in scope.names.maps[0]:
                scope.names[tensor.name] = lift(self._tensors.read(tensor))
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            scope.names[name] = self.refuse("initializer", name, "sparse tensors are not supported")
        for name, operand in () if scope.depth else scope.names.items():
            self.names.define(name, operand, (), name)
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[Operand | Failed]:
        self._budget -= len(nodes) + 1 if scope.depth else 0
        if self._budget < 0:
            raise _TooLarge(f"loops and functions unroll to more than {MAX_UNROLLED} nodes")
        if scope.depth > MAX_NESTING:
            raise _TooLarge(f"the model's graphs and functions nest more than {MAX_NESTING} deep")
        nodes = in_dependency_order(nodes)
        escaping = outputs if scope.depth else ()
        scope = attrs.evolve(scope, computed_with=reaching_arithmetic(nodes, escaping))
        for node in fuse_dynamic_quantization(nodes):
            results: Sequence[Operand | Failed] = [Failed()] * len(node.output)
            try:
                with inheriting(self._origin_of(node, scope)):
                    results = self._node(node, scope)
            except Blocked as blocked:
                results = [*(blocked.guesses or ()), *results]
                self._survey(node, scope)
            except (Error, *MALFORMED) as error:
                cause = error if isinstance(error, Error) else f"the node is malformed ({error})"
                place = node.name or next(iter(node.output), "")
                self.refuse(_name_of(node), place, cause)
                if isinstance(error, NotConstant):
                    self.needed.append(error.value)
                elif node.op_type == "If":  # A known condition would need only one branch.
                    conditions = map(scope.names.get, node.input)
                    self.needed += [x for x in conditions if isinstance(x, Value)]
                self._survey(node, scope)
            for name, result in zip(node.output, results, strict=False):
                if name and name in scope.names.maps[0]:
                    result = self.refuse("value", name, "it is made twice")
                scope.names[name] = result
                if name and not scope.depth:
                    self.names.define(name, result, reads_of(node), name, node.name)
        return [self._lookup(name, scope) for name in outputs]

    def _origin_of(self, node: onnx.NodeProto, scope: Scope) -> Origin:
        """A node without a name goes by its first output, or by the node whose body it is in."""
        outer = INHERITED.get() if scope.depth and not node.name else None
        name = node.name or next(iter(node.output), "")
        return outer or Origin("" if "/" in name else _module_of(node), name, _name_of(node))

    def _survey(self, node: onnx.NodeProto, scope: Scope) -> None:
        """Records what is unsupported in the subgraphs of a node that could not be built."""
        first = scope.names.get(node.input[0]) if node.input else None
        if node.op_type == "If" and isinstance(first, Value) and first.data is not None:
            return  # The branch that it takes has been tried, and the other does not matter.
        for attribute in node.attribute:
            for graph in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                names: dict[str, Operand | Failed] = {x.name: Failed() for x in graph.input}
                inner = attrs.evolve(
                    scope, names=scope.names.new_child(names), depth=scope.depth + 1
                )
                self._graph(graph, inner)

    def _lookup(self, name: str, scope: Scope) -> Operand | Failed:
        if name and name not in scope.names:
            return self.refuse("value", name, "it is used before any node makes it")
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
        domain, rule = _domain(node.domain), RULES.get(_name_of(node))
        opset = scope.opsets.get(domain, 1 if domain else 0)
        schema = schema_of(node.op_type, domain, opset)
        if not rule and not (schema and _name_of(node) in EXPANDED):
            cause = "this operator is not supported"
            raise Error(f"{cause}: {_NCHWC}" if domain == "com.microsoft.nchwc" else cause)
        defaults = defaults_of(schema, attributes) if schema else {}
        if rule and (
            unknown := [
                f"{name!r:.60}"
                for name, attribute in attributes.items()
                if name not in rule.parameters and not is_default(attribute, defaults.get(name))
            ]
        ):
            raise Error(f"attribute {' and '.join(unknown)} is not supported")
        attributes = {**defaults, **attributes}
        is_blocked = any(isinstance(x, Failed) for x in operands)
        scalars = (x for x in operands if isinstance(x, Value) and scalar(x) is not None)
        self.scalar_dtypes.update(x.dtype for x in scalars if x.dtype in FLOATS)
        if rule:
            keywords = {
                k: self._attribute(a, scope) for k, a in attributes.items() if k in rule.parameters
            }
            keywords.setdefault("opset", schema.since_version if schema else opset)
            keywords["outputs"] = _output_count(node)
            keywords["rounds"] = not any(name in scope.computed_with for name in node.output)
            keywords |= self._assumptions
            keywords["fixed"] = {} if is_blocked else self.fixed_sizes
            keywords["alike"] = self._alike(node) if "alike" in rule.parameters else None

            def build(known: list[Operand]) -> Any:
                built = functools.partial(apply, rule, keywords=keywords)
                if not any(is_float64(x) and takes_tensor(rule, i) for i, x in enumerate(known)):
                    return built(known)
                return apply_in_float64(built, known, standalone(node, attributes), scope.opsets)

            if is_blocked and not any(a.HasField("g") for a in attributes.values()):
                raise Blocked(probe(rule, build, operands))
            if (results := build(_unblocked(operands))) is not NotImplemented:
                return results
        assert schema is not None
        known = _unblocked(operands)
        return self._call(
            definition_of(schema, opset, node, known, attributes), operands, attributes, scope
        )

    def _alike(self, node: onnx.NodeProto) -> Alike:
        return {
            (i, j)
            for i, shape in enumerate(map(self._declared.get, node.input))
            for j, name in enumerate(node.output)
            if shape
            and all(dim.dim_param or dim.dim_value > 0 for dim in shape)
            and shape == self._declared.get(name)
        }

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
                folded = fold_sizes(new, self._numbers) if folded is None else folded
                replaced[value] = new = new if folded is None else folded
                if new.data is None:
                    self._settled.add(new)
        return replaced.get(result, result)


def _output_count(node: onnx.NodeProto) -> int:
    """Outputs without a name at the end are left out, but each part of a Split counts."""
    counted = (i + 1 for i, name in enumerate(node.output) if name or node.op_type == "Split")
    return max(counted, default=0)


def _unblocked(operands: list[Operand | Failed]) -> list[Operand]:
    known = [operand for operand in operands if not isinstance(operand, Failed)]
    if len(known) < len(operands):
        raise Blocked
    return known
