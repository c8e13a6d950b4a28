"""Holds a device's results to what docs/numerics.md promises."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from xgraph import reference
from xgraph.compiler.specialize import sizes_of, specialize
from xgraph.ir import dtypes
from xgraph.ir.quant import DYNAMIC
from xgraph.ops.matrix import sums_integers
from xgraph.ops.quantization import real_values

ONE_OP, WHOLE_MODEL = 1e-5, 1e-4
#: Test data is near 1 in size. A result of a few elements may cancel to far less, which makes its
#: relative error meaningless, so no norm counts as less than this.
SMALLEST_NORM = 0.25


class Expected(NamedTuple):
    value: object
    array: np.ndarray
    #: For a quantized result that need not be exact: the stored numbers before they are rounded.
    unrounded: np.ndarray | None


def is_rounded(value):
    """Whether a value is quantized from floats, so that a near tie may go either way."""
    if not value.inputs or not value.quant or value.quant is DYNAMIC:
        return False
    if value.op.is_product:
        return not sums_integers(*value.inputs[:2]) or value.inputs[0].quant is DYNAMIC
    return not value.op.only_moves_data


def expect(graph, arrays, known=None, disturb=None):
    """What the reference gives for each output.

    `known` holds a device's outputs. Later nodes then start from those, so that a rounding that
    fairly went the other way is not held against them. `disturb` alters each float32 result.
    """
    graph = specialize(graph, sizes_of(graph, [array.shape for array in arrays]))
    outputs = [port.value for port in graph.outputs]
    adopted = dict(zip(outputs, known, strict=True)) if known else {}
    live = {port.value: array for port, array in zip(graph.inputs, arrays, strict=True)}
    expected, unrounded = dict.fromkeys(outputs), {}
    for value in graph.values:
        operands = [live[operand] for operand in value.inputs]
        result = live[value] if value in live else reference.evaluate(value, operands)
        if value.op.only_moves_data:
            if value.inputs[0] in unrounded:
                moved = unrounded[value.inputs[0]], *operands[1:]
                unrounded[value] = value.op.reference(*moved, **value.attrs)
        elif is_rounded(value):
            unrounded[value] = _unrounded(value, operands)
        elif disturb and operands and value.dtype == np.float32:
            result = disturb(result)
        if value in expected:
            expected[value] = Expected(value, np.asarray(result), unrounded.get(value))
        if value in adopted and adopted[value].shape == value.shape:
            result = adopted[value]
            unrounded.pop(value, None)
        live[value] = result
    return [expected[value] for value in outputs]


def _unrounded(value, operands):
    with np.errstate(all="ignore"):
        real = value.op.reference(*map(real_values, value.inputs, operands), **value.attrs)
    scale, zero_point = value.quant.spread(value.shape)
    stored = np.where(np.isnan(real), 0, real) / scale.astype(np.float64)
    return np.clip(stored + zero_point, *dtypes.integer_range(value.dtype))


def describe(value):
    settings = [f"{key}={item}" for key, item in value.attrs.items()]
    operands = ", ".join([operand.signature for operand in value.inputs] + settings)
    return f"{value.op.name}({operands}) -> {value.signature}"


def departure(actual, expected, tolerance=ONE_OP, pointwise=False):
    """How `actual` breaks the promises, in words; None if it keeps them."""
    wanted = expected.array
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return f"got {actual.dtype}{list(actual.shape)}"
    if expected.unrounded is not None:
        wanted = expected.unrounded
        return _mismatch(abs(actual - wanted) > 0.5 + 256 * tolerance, actual, wanted)
    if wanted.dtype not in dtypes.FLOATS:
        return _mismatch(
            actual.view(f"u{actual.itemsize}") != wanted.view(f"u{actual.itemsize}"), actual, wanted
        )

    rounding = 0 if wanted.dtype == np.float32 else float(ml_dtypes.finfo(wanted.dtype).eps)
    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    alike = (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))
    if problem := _mismatch(np.where(finite, ~np.isfinite(actual), ~alike), actual, wanted):
        return problem
    size = abs(np.where(finite, wanted, 0))
    # A narrow float may lie one step away, where the float32 behind it was near a tie.
    error = np.maximum(
        abs(np.where(finite, actual, 0) - np.where(finite, wanted, 0)) - rounding * size, 0
    )
    # One bad element must not hide in a large tensor's norm.
    scale = size if pointwise else 10 * size.max(initial=0)
    if problem := _mismatch(error > tolerance * np.maximum(scale, SMALLEST_NORM), actual, wanted):
        return problem
    relative = np.linalg.norm(error) / max(np.linalg.norm(size), SMALLEST_NORM)
    return f"relative error {relative:.3g} is above {tolerance:g}" if relative > tolerance else None


def _mismatch(wrong, actual, wanted):
    places = [tuple(place) for place in np.argwhere(wrong)[[0, -1]].tolist()] if wrong.any() else []
    examples = "; ".join(f"at {place}, {actual[place]} for {wanted[place]}" for place in places)
    return f"{wrong.sum()} of {wrong.size} elements are wrong: {examples}" if places else None


def results_of(session, arrays):
    results = session(*arrays)
    return list(results) if isinstance(results, tuple) else [results]


def assert_kept(results, expectations, tolerance=ONE_OP, pointwise=False):
    __tracebackhide__ = True
    problems = [
        f"output {index}, {describe(expected.value)}: {problem}"
        for index, (actual, expected) in enumerate(zip(results, expectations, strict=True))
        if (problem := departure(actual, expected, tolerance, pointwise))
    ]
    if problems:
        raise AssertionError(
            "\n".join([*problems[:3], f"({len(problems)} of {len(results)} outputs)"])
        )


def check(device, graph, arrays, tolerance=ONE_OP, **options):
    """Runs the graph on a device, and compares with the reference."""
    assert_kept(results_of(device(graph, **options), arrays), expect(graph, arrays), tolerance)
