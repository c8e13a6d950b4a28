"""Turns a `torch.export.ExportedProgram` into a graph."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from xgraph.builder import Builder
from xgraph.compiler.rewrite.simplify import simplify
from xgraph.formats.foreign import require
from xgraph.formats.pytorch.decompositions import decompositions
from xgraph.formats.pytorch.names import source_names
from xgraph.formats.pytorch.sizes import SYMBOLIC, differ, expression_of
from xgraph.formats.pytorch.tensors import dtype_of
from xgraph.formats.pytorch.translator import Translator
from xgraph.formats.variables import Variables
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.origin import Origin, inheriting
from xgraph.value import Value

_HEADING = "cannot import this PyTorch program"
#: PyTorch traces as if no dynamic size were below this.
_SMALL = 2


def read_model(exported: ExportedProgram) -> Graph:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About PyTorch's own use of itself.
        functional = exported.run_decompositions(dict(decompositions()))
    return _Program(functional).graph()


class _Program(Translator):
    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program, self.builder = program, Builder()
        signature = program.graph_signature
        self.variables = Variables(self.builder, list(map(str, signature.user_inputs)))
        self.mutated = {
            spec.target
            for spec in signature.output_specs
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
        }
        self.weights = {**program.state_dict, **program.constants}
        self.shape_env: Any = None

    def graph(self) -> Graph:
        module, inputs = self.program.graph_module, {}
        ports, weights = {}, {}
        placeholders = module.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, self.program.graph_signature.input_specs, strict=True):
            with self.refusals.of("input", spec.target or node.name):
                inputs[node] = self._input(node, spec)
            if spec.kind == InputKind.USER_INPUT:
                ports[node.name] = node
            elif spec.target not in self.mutated:
                weights[spec.target] = node
        self.refusals.check(_HEADING)
        values = self.values(module, list(self._guarded(inputs).values()))
        self.refusals.check(_HEADING)
        for name, result in self._outputs(values):
            self.builder.output(name, values.get(result, result))
            if result in values:
                ports.setdefault(name, result)
        names = source_names(values | inputs, ports, weights)
        return simplify(self.builder.build(), lineage=names)

    def _outputs(self, values: dict[Node, Any]) -> list[tuple[str, Any]]:
        """Updates the states. It gives the program's results, then the inputs that it mutates."""
        names = _output_names(self.program.call_spec.out_spec)
        specs, results, updated = self.program.graph_signature.output_specs, [], []
        for spec, result in zip(specs, self.program.graph.output_node().args[0], strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append((next(names), result))
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                updated.append((f"{spec.target}_updated", result))
            else:
                require(spec.target in self.mutated, "a program for training is not supported")
                self.variables.update(spec.target, values[result])
        return [(name, result) for name, result in results + updated if result is not None]

    def _input(self, node: Node, spec: Any) -> Any:
        example = node.meta.get("val")
        if spec.kind == InputKind.TOKEN:  # It orders side effects, which are refused.
            return None
        if spec.kind != InputKind.USER_INPUT:
            weight = self.weights.get(spec.target)
            require(isinstance(weight, torch.Tensor), "only tensors are supported")
            if not node.users and spec.target not in self.mutated:
                return None
            value = self.constant(weight)
            if spec.target in self.mutated:
                return self.variables.declare(spec.target, spec.target, value)
            return value
        if not isinstance(example, torch.Tensor):
            require(not isinstance(example, SYMBOLIC), "pass a number that changes as a tensor")
            return example  # The export fixed it.
        require(example.dtype != torch.float64, "tensors of type float64 are not supported")
        self.shape_env = example.fake_mode.shape_env
        shape = [
            self.sizes.declare(size, self._name_of(size) or f"{node.name}_dim{axis}")
            for axis, size in enumerate(example.shape)
        ]
        return self.builder.input(node.name, shape, dtype_of(example))

    def _name_of(self, size: int | torch.SymInt) -> str | None:
        """The name of the user's `torch.export.Dim`."""
        names = self.shape_env.source_name_to_debug_name
        for source in self.shape_env.var_to_sources.get(expression_of(size), ()):
            if (name := names.get(source.name, source.name)).isidentifier():
                return name
        return None

    def _conditions(self) -> Iterator[sympy.Basic]:
        """What the export assumed of sizes. As in PyTorch, 0 and 1 pass for any small size."""
        for size, bounds in self.program.range_constraints.items():
            if bounds.lower > _SMALL:
                yield sympy.Ge(size, bounds.lower)
            if bounds.upper < sys.maxsize - 1:
                yield sympy.Le(size, bounds.upper)
        deferred = self.shape_env.deferred_runtime_asserts.get(None, ())
        for guard in (*self.shape_env.guards, *deferred):
            condition = self.shape_env.replace(guard.expr)
            is_about_small = isinstance(condition, sympy.Rel) and any(
                side.is_Integer and 0 <= side <= _SMALL for side in condition.args
            )
            if isinstance(condition, sympy.Eq) or not is_about_small:
                yield condition

    def _guarded(self, inputs: dict[Node, Any]) -> dict[Node, Any]:
        """The inputs, which now fail at sizes for which the exported code may be the wrong one."""
        tensors = ((node, x) for node, x in inputs.items() if isinstance(x, Value))
        dynamic = {node: x for node, x in tensors if not dims.is_static(x.dims)}
        if not dynamic:
            return inputs
        sizes, guarded = self.sizes, dict(inputs)
        conditions = (c for c in self._conditions() if c.free_symbols <= sizes.symbols.keys())
        truths = {sizes.text(condition): sizes.size(condition) for condition in conditions}
        for node, x in dynamic.items():
            for dim, size in zip(x.dims, map(expression_of, node.meta["val"].shape), strict=True):
                truths[f"{dim} == {sizes.text(size)}"] = 1 - differ(dim, sizes.size(size))
        needed = [text for text, truth in truths.items() if truth != 1]
        failures = sum(1 - truth for truth in truths.values())
        with inheriting(Origin("", f"the export needs {', '.join(needed)}", "size check")):
            for node, x in dynamic.items():
                # A slice of the whole input, which starts too late if anything fails.
                start, failures = [failures, *[0] * (x.ndim - 1)], 0
                guarded[node] = x.slice(start, sizes.shape(node.meta["val"]))
        return guarded


def _paths(spec: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys that lead to each leaf of a nest of dicts, tuples and classes."""
    if spec.is_leaf():
        yield path
        return
    keys = getattr(spec.context, "_fields", spec.context)
    if dataclasses.is_dataclass(spec.type) and keys and isinstance(keys[0], list):
        keys = keys[0]
    if not isinstance(keys, list | tuple) or len(keys) != spec.num_children:
        keys = range(spec.num_children)
    for key, child in zip(keys, spec.children(), strict=True):
        yield from _paths(child, (*path, key))


def _output_names(spec: Any) -> Iterator[str]:
    """An output's keys, if it is in a dict or a named tuple, and otherwise its position."""
    for position, path in enumerate(_paths(spec)):
        has_name = any(isinstance(key, str) and key for key in path)
        yield ".".join(map(str, path)) if has_name else f"output{position}"
