"""Learns from sample inputs what numbers the values of a graph take."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from xgraph import reference
from xgraph.compiler.specialize import sizes_of
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.quant import Quant
from xgraph.runtime import feeds
from xgraph.tools.display import tracked
from xgraph.tools.inputs import all_sizes, random_inputs, starting_state
from xgraph.tools.probe import Probe
from xgraph.tools.quantization.weights import SMALLEST_SCALE
from xgraph.value import Value

Samples: TypeAlias = Iterable[Mapping[str, Any]]
#: From a sample, each value that is watched, with its contents.
_Watch: TypeAlias = Callable[[Mapping[str, Any]], Iterable[tuple[Value, Array]]]

#: A histogram's bins are the leading bits of a float32, so it needs no range in advance.
_SHIFT = 18
_BINS = 1 << (32 - _SHIFT)
#: The parts of each end of the observed range that are tried.
_TRIALS = np.linspace(1, 0.3, 36)
#: Of activations, held at once.
_MOST_ELEMENTS = 1 << 27
#: Many short texts, since a model's last layers may see only the last token of each.
_RANDOM_TEXTS, _RANDOM_TOKENS = 16, 32


class Statistics:
    """Of one value, over every sample. Ranges include zero."""

    def __init__(self, by_channel: bool) -> None:
        self._by_channel = by_channel
        self._histogram = np.zeros(_BINS, np.int64)
        self._lows = self._highs = self._sums = self._squares = np.zeros(1)
        self._rows = 0

    def add(self, array: Array) -> None:
        if not array.size:
            return
        numbers = array.astype(np.float32, copy=False).reshape(-1)
        rows = numbers.reshape(-1, array.shape[-1] if self._by_channel else 1)
        self._lows = np.minimum(self._lows, rows.min(0))
        self._highs = np.maximum(self._highs, rows.max(0))
        if not np.isfinite([self._lows, self._highs]).all():
            raise Error("a value that must be quantized is NaN or infinite")
        self._histogram += np.bincount(numbers.view(np.uint32) >> _SHIFT, minlength=_BINS)
        self._sums = self._sums + rows.sum(0, np.float64)
        self._squares = self._squares + np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        self._rows += len(rows)

    @property
    def is_empty(self) -> bool:
        return not self._rows

    @property
    def channel_means(self) -> Array:
        return self._sums / max(self._rows, 1)

    @property
    def channel_mean_squares(self) -> Array:
        return self._squares / max(self._rows, 1)

    def quant(self) -> Quant:
        """The int8 parameters with the least squared error, of rounding and clipping together."""
        bins = np.flatnonzero(self._histogram).astype(np.uint32)
        middles = (bins << _SHIFT | 1 << (_SHIFT - 1)).view(np.float32).astype(np.float64)
        lows, highs = self._lows.min() * _TRIALS, self._highs.max() * _TRIALS
        counts, numbers = self._histogram[bins], np.clip(middles, lows[0], highs[0])
        below = np.square(np.maximum(lows[:, None] - numbers, 0)) @ counts
        above = np.square(np.maximum(numbers - highs[:, None], 0)) @ counts
        # Zero is exact, and ReLU makes many.
        inexact = counts[bins << (_SHIFT + 1) != 0].sum()
        rounding = np.square((highs - lows[:, None]) / 255) / 12 * inexact
        low, high = np.unravel_index((rounding + below[:, None] + above).argmin(), rounding.shape)
        return _spanning(lows[low], highs[high])

    def evened(self, strength: float) -> tuple[Array, Quant] | None:
        """Gains that shrink the widest channels, and the result's parameters; None if that would
        not halve the range. With a `strength` of 1, none stays wider than the median channel.
        """
        spans = self._highs - self._lows
        if not spans.any():
            return None
        median = np.median(spans[spans > 0])
        gains = ((median / np.maximum(spans, median)) ** strength).astype(np.float32)
        low, high = (self._lows * gains).min(), (self._highs * gains).max()
        halves = 2 * (high - low) < self._highs.max() - self._lows.min()
        return (gains, _spanning(low, high)) if halves else None


def _spanning(low: float, high: float) -> Quant:
    scale = max((high - low) / 255, float(SMALLEST_SCALE)) if high > low else 1
    return Quant(scale, round(-low / scale) - 128)


def observe(
    graph: Graph, values: Mapping[Value, bool], samples: Samples, progress: bool
) -> dict[Value, Statistics]:
    """Runs each sample once. `values` says of each value whether to tell its channels apart."""
    statistics, count = {value: Statistics(flag) for value, flag in values.items()}, 0
    with _watching(graph, values) as watch:
        for count, sample in enumerate(tracked(samples, "Calibrating", progress), 1):
            try:
                for value, array in watch(sample):
                    statistics[value].add(array)
            except Error as error:
                raise Error(f"calibration sample {count}: {error}") from None
    if not count:
        raise Error("there are no calibration samples; an iterator can be used only once")
    if values and all(seen.is_empty for seen in statistics.values()):
        raise Error("the calibration samples are empty arrays")
    if graph.has_control and any(seen.is_empty for seen in statistics.values()):
        raise Error(
            "no calibration sample reaches some layers of a branch or a loop; add samples that do,"
            " or exclude those layers"
        )
    return statistics


@contextlib.contextmanager
def _watching(graph: Graph, values: Collection[Value]) -> Iterator[_Watch]:
    """Only the reference shows the values inside a loop, at each of its steps."""

    def traced(sample: Mapping[str, Any]) -> Iterator[tuple[Value, Any]]:
        arrays = _arrays(graph, sample)
        if state := starting_state(graph):
            arrays += state.arrays(sizes_of(graph, [array.shape for array in arrays]))
        return (pair for pair in reference.trace(graph, arrays) if pair[0] in values)

    if graph.has_control:
        yield traced
        return
    with Probe(graph, values) as probe:
        yield lambda sample: (
            pair for part in _parts(graph, values, sample) for pair in probe.read(part).items()
        )


def _arrays(graph: Graph, sample: Mapping[str, Any]) -> list[Any]:
    return list(map(feeds.converted, graph.inputs, feeds.by_name(graph.inputs, sample, "input")))


def observe_random_tokens(
    graph: Graph, values: Mapping[Value, bool], progress: bool
) -> dict[Value, Statistics]:
    """Which channels of a language model are large hardly depends on the text, so any will do.

    It learns nothing of a graph that reads arrays of floats, or that refuses such inputs. A loop
    might never end on them.
    """
    tokens = [port for port in graph.inputs if port.dtype in (dtypes.INT32, dtypes.INT64)]
    if not (values and tokens) or graph.has_control:
        return {}
    # One text at a time, with nothing before it.
    sizes = {dim: 0 for port in graph.inputs for dim in port.shape}
    sizes |= {dim: 1 for port in graph.inputs for dim in port.shape[:1]}
    sizes |= {dim: _RANDOM_TOKENS for port in tokens for dim in port.shape[-1:]}
    named = {str(dim): size for dim, size in sizes.items() if isinstance(dim, str)}
    others = [port for port in graph.inputs if port not in tokens]
    if any(dims.evaluate(port.value.element_count, named) > 1 for port in others):
        return {}
    try:
        texts = [random_inputs(graph, named, seed=seed) for seed in range(_RANDOM_TEXTS)]
        for text in texts:
            # Masks then hide nothing.
            text |= {port.name: np.maximum(text[port.name], 1) for port in tokens}
        return observe(graph, values, texts, progress)
    except Error:
        return {}


def _parts(graph: Graph, watched: Iterable[Value], sample: Mapping[str, Any]) -> Samples:
    """The sample, cut along its dynamic first dimension if its activations would fill memory."""
    ports, arrays = graph.inputs, _arrays(graph, sample)
    sizes = all_sizes(graph, sizes_of(graph, [array.shape for array in arrays]))
    batch = next((p.shape[0] for p in ports if p.shape and isinstance(p.shape[0], str)), None)
    if not isinstance(batch, str) or any(batch in port.shape[1:] for port in ports):
        return [sample]
    elements = sum(dims.evaluate(value.element_count, sizes) for value in watched)
    count = max(min(dims.ceil_divide(elements, _MOST_ELEMENTS), sizes[batch]), 1)
    columns = [
        np.array_split(array, count) if port.shape[:1] == (batch,) else [array] * count
        for port, array in zip(ports, arrays, strict=True)
    ]
    names = [port.name for port in ports]
    return [dict(zip(names, part, strict=True)) for part in zip(*columns, strict=True)]


def checked(samples: Samples | None, what: str) -> Samples:
    """Refuses what cannot be an iterable of input dicts, without consuming it."""
    if not isinstance(samples, Iterable) or isinstance(samples, Mapping | str | np.ndarray):
        raise Error(
            f"{what} must be an iterable of input dicts, such as [{{name: array}}, ...],"
            f" not {type(samples).__name__}"
        )
    return samples
