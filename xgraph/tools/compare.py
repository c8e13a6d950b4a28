"""`compare`: finds the node at which a run goes wrong."""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from xgraph import reference
from xgraph.compiler.specialize import sizes_of, specialize
from xgraph.errors import Error
from xgraph.formats.text.labels import Label, in_full, labels
from xgraph.formats.text.writer import line_names
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.quant import DYNAMIC
from xgraph.runtime.session import Session
from xgraph.runtime.state import State
from xgraph.tools import display
from xgraph.tools.inputs import random_inputs, starting_state
from xgraph.tools.probe import Probe, output_error
from xgraph.tools.spoilers import non_finite_count, spoilers
from xgraph.tools.straight_run import straight_run
from xgraph.value import Value

#: By the narrowest float that takes part.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
#: Rounding to 8 bits turns the last bit of a float into a whole step, and later nodes spread it.
_QUANTIZED_DRIFT = 5e-2
_NON_FINITE = "turns non-finite"
_FLOAT16_MAX = float(np.finfo(np.float16).max)


@attrs.frozen
class Finding:
    """A node that `compare` found to be wrong, or to make a NaN or an infinity."""

    #: As "op:line" in the graph's text form.
    node: str
    #: "departs", "departs when fused" or "turns non-finite".
    kind: str
    error: float
    tolerance: float
    #: Whether its NaNs or infinities are a cause of those in the outputs.
    spoils_outputs: bool = False
    #: The largest operand, if precision="float16" cannot hold it.
    overflow: float | None = None

    def __str__(self) -> str:
        return in_full(self.node, f" {self.kind}{self._reason()}")

    def _reason(self) -> str:
        if self.kind == _NON_FINITE:
            effect = "and that spoils" if self.spoils_outputs else "but that does not spoil"
            return f", as it does in the reference, {effect} the outputs"
        if self.overflow is not None:
            return f": an operand reaches {self.overflow:.3g}, which overflows precision='float16'"
        if self.error == math.inf:
            return ": its NaNs or infinities are not the reference's"
        return f": error {self.error:.1e} is above {self.tolerance:g}"


@attrs.frozen(repr=False)
class Comparison:
    """What `compare` found. Like a `diff`, it is falsy if that is nothing."""

    device: str
    #: What explains the outputs comes first. Otherwise they are in the order of the graph.
    findings: tuple[Finding, ...]
    #: Each node's own error, given the operands that the device computed.
    errors: dict[str, float]
    #: Each output's error when the graph runs whole. It is NaN or infinite if the output has NaNs.
    outputs: dict[str, float]
    #: For each output that has NaNs or infinities: how many, and its count of elements.
    non_finite: dict[str, tuple[int, int]] = attrs.Factory(dict)

    @property
    def first(self) -> Finding | None:
        """The finding that best explains the outputs, if there is any."""
        return self.findings[0] if self.findings else None

    def record(self) -> dict[str, Any]:
        findings = [
            attrs.asdict(x) | (x.node.record() if isinstance(x.node, Label) else {})
            for x in self.findings
        ]
        return attrs.asdict(self) | {"findings": findings}

    def __bool__(self) -> bool:
        return bool(self.findings)

    def __repr__(self) -> str:
        verdict = str(self.first or f"all {len(self.errors)} nodes agree with the reference")
        more = f" (and {len(self.findings) - 1} more)" * (len(self.findings) > 1)
        notes = {x: "{} of {} are not finite".format(*n) for x, n in self.non_finite.items()}
        rows = [(name, f"{error:.1e}", notes.get(name, "")) for name, error in self.outputs.items()]
        outputs = display.table(("output", ">error", ""), rows)
        return f"{display.printable(self.device)}: {verdict}{more}\n{outputs}"


def compare(
    graph: Graph,
    inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    state: State | None = None,
    **options: Any,
) -> Comparison:
    """Checks every node on a device against the reference, on `inputs` or on random ones.

    `options` are those of `Session`, such as `device`. `tolerance` bounds a node's relative error
    by norm, and by default suits its precision. Plain integers must be equal, and quantized ones
    within one step. The run starts from a copy of `state`, or else from a new one.
    """
    if tolerance is not None and not tolerance >= 0:
        raise Error(f"compare: the tolerance must not be negative, but is {tolerance}")
    with Session(graph, **options) as session:
        given = random_inputs(graph) if inputs is None else inputs
        state = starting_state(graph) if state is None else copy.copy(state)
        arrays = [
            np.asarray(x) for x in session.prepare(given, state=state)[1][: len(graph.inputs)]
        ]
        if state is not None:
            arrays += state.arrays(sizes_of(graph, [array.shape for array in arrays]))
        results, device = [*session.run(given, state=state).values()], session.backend.description
        results += state.values() if state else ()
    plain = graph.without_state()
    if plain.has_control:
        fixed, run, known = plain, straight_run(plain, arrays), labels(graph)
        names = {x: known[run.origins[x]] for x in run.graph.values if x in run.origins}
        check = _Check(run.graph, run.inputs, names, tolerance, options)
    else:
        fixed = specialize(plain, sizes_of(plain, [array.shape for array in arrays]))
        names = dict(zip(line_names(fixed), labels(graph).values(), strict=True))
        check = _Check(fixed, arrays, names, tolerance, options)
    errors, findings = check.each_node()
    expected = reference.run(fixed, arrays)
    outputs, non_finite, departs = {}, {}, False
    for port, result, wanted in zip(fixed.outputs, results, expected, strict=True):
        error = output_error(port.value, result, wanted)
        outputs[port.name], departs = (
            _shown(error, port.value, result),
            departs or error > check.drift,
        )
        if count := non_finite_count(port.value, result):
            non_finite[port.name] = count, result.size
    if departs and all(finding.kind == _NON_FINITE for finding in findings):
        findings += check.when_fused()
    if not non_finite and all(port.value.dtype in dtypes.FLOATS for port in fixed.outputs):
        # In a straight run, every node is an output.
        findings = [attrs.evolve(x, spoils_outputs=False) for x in findings]

    def rank(finding: Finding) -> int:
        if finding.kind == _NON_FINITE:
            return 1 if finding.spoils_outputs else 3
        return 0 if departs else 2

    findings.sort(key=lambda finding: (rank(finding), not finding.spoils_outputs))
    return Comparison(device, tuple(findings), errors, outputs, non_finite)


class _Check:
    def __init__(
        self,
        graph: Graph,
        arrays: list[Array],
        names: Mapping[Value, str],
        tolerance: float | None,
        options: dict[str, Any],
    ) -> None:
        self.graph, self.names, self.tolerance = graph, names, tolerance
        self.inputs = {port.name: array for port, array in zip(graph.inputs, arrays, strict=True)}
        self.options: dict[str, Any] = options | {"cache": None}
        #: Every value as the device computes it with nothing fused.
        self.unfused: dict[Value, Any] = {p.value: self.inputs[p.name] for p in graph.inputs}
        self.unfused |= self._read([*graph.nodes, graph.outputs[0].value])
        self.drift = self._tolerance(*graph.values)
        if tolerance is None and any(node.quant for node in graph.nodes):
            self.drift = max(self.drift, _QUANTIZED_DRIFT)

    def each_node(self) -> tuple[dict[str, float], list[Finding]]:
        """The reference gets the device's operands, so no node is blamed for an earlier one."""
        errors, findings, contents = {}, {}, self.unfused
        for value, name in self.names.items():
            operands, error = [contents[operand] for operand in value.inputs], 0.0
            if value not in contents:
                contents[value] = reference.evaluate(value, operands)
            elif value.inputs or value.owner is None:
                expected = np.asarray(reference.evaluate(value, operands))
                error = output_error(value, contents[value], expected)
                errors[name] = _shown(error, value, contents[value])
            limit = self._tolerance(value, *value.inputs) if value.dtype in dtypes.FLOATS else 0
            if error > limit:
                findings[value] = self._departure(value, "departs", error, limit)
            elif self._turns_non_finite(value):
                shown = _shown(error, value, contents[value])
                findings[value] = Finding(name, _NON_FINITE, shown, limit)
        suspects = [
            x
            for x, found in findings.items()
            if found.kind == _NON_FINITE or found.error == math.inf
        ]
        causes = spoilers(self.graph, contents, suspects)
        return errors, [attrs.evolve(x, spoils_outputs=v in causes) for v, x in findings.items()]

    def when_fused(self) -> list[Finding]:
        """Reading a value keeps it from being fused, so this cuts the graph short instead."""
        nodes = [node for node in self.graph.nodes if _can_be_output(node)]
        position = {node: index for index, node in enumerate(self.graph.nodes)}
        last_use = {operand: position[node] for node in position for operand in node.inputs}
        last_use |= {port.value: len(position) for port in self.graph.outputs}

        def error_after(last: Value) -> float:
            live = [x for x in position if position[x] <= position[last] < last_use[x]]
            live += [x.inputs[0] for x in live if not _can_be_output(x)]
            return max(
                output_error(x, array, self.unfused[x]) for x, array in self._read(live).items()
            )

        if not nodes or error_after(nodes[-1]) <= self.drift:
            return []
        node = nodes[bisect.bisect(nodes, False, key=lambda x: error_after(x) > self.drift)]
        return [self._departure(node, "departs when fused", error_after(node), self.drift)]

    def _departure(self, node: Value, kind: str, error: float, limit: float) -> Finding:
        finding = Finding(self.names[node], kind, error, limit)
        if error < math.inf or self.options.get("precision") != "float16":
            return finding
        floats = (self.unfused[x] for x in node.inputs if x.dtype in dtypes.FLOATS)
        sizes = (abs(np.asarray(x, np.float32)) for x in floats)
        largest = max((float(x.max(initial=0, where=np.isfinite(x))) for x in sizes), default=0)
        return attrs.evolve(finding, overflow=largest if largest > _FLOAT16_MAX else None)

    def _read(self, values: list[Value]) -> dict[Value, Array]:
        with Probe(self.graph, filter(_can_be_output, values), **self.options) as probe:
            return probe.read(self.inputs)

    def _tolerance(self, *values: Value) -> float:
        if self.tolerance is not None:
            return self.tolerance
        kinds = {self.options.get("precision", "float32"), *(x.dtype.name for x in values)}
        return max(TOLERANCES.get(kind, 0) for kind in kinds)

    def _turns_non_finite(self, value: Value) -> bool:
        """Masks hold infinities on purpose, so those of inputs and constants do not count."""

        def has(test: np.ufunc, *values: Value) -> bool:
            return any(x.dtype in dtypes.FLOATS and test(self.unfused[x]).any() for x in values)

        sources = [x.inputs[0] if x.quant is DYNAMIC else x for x in value.inputs]
        if has(np.isnan, value):
            return not has(np.isnan, *sources)
        if not sources or not has(np.isinf, value):
            return False
        if not value.op.elementwise:
            return not has(np.isinf, *sources)
        # It may overflow beside a mask's infinities.
        made = np.isinf(self.unfused[value])
        for source in sources:
            made = made & np.isfinite(self.unfused[source])
        return bool(made.any())


def _can_be_output(value: Value) -> bool:
    return value.quant is not DYNAMIC and value.dtype != dtypes.INT4


def _shown(error: float, value: Value, actual: Array) -> float:
    """NaNs agree with the reference's, and so do infinities, but that is no small error."""
    count = non_finite_count(value, actual)
    is_spoiled = count and (count == actual.size or np.isnan(actual).any())
    return math.nan if is_spoiled and error < math.inf else error
