"""The ways in which requests are sent to an engine. These run inside its worker."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.catalog import Arrays, decoder_inputs
from benchmarks.engines import Engine, Settings
from benchmarks.measure import relative_error

# Results are compared at about this many points, since a segmenter's would take gigabytes.
_EXCERPT_SIZE = 20_000


class Answer(NamedTuple):
    """The time that a request took, and enough of its result to check it."""

    seconds: float
    shape: tuple[int, ...]
    excerpt: np.ndarray

    @classmethod
    def of(
        cls, call: Callable[[], Any], summarize: Callable[[Any], np.ndarray] = np.asarray
    ) -> "Answer":
        """`summarize` makes one array of the result, after the clock has stopped."""
        start = time.perf_counter()
        output = call()
        seconds = time.perf_counter() - start
        output = summarize(output)
        # An odd step, so that it visits every channel of a power of two.
        step = output.size // _EXCERPT_SIZE | 1
        return cls(seconds, output.shape, output.reshape(-1)[::step].copy())


# Takes the actual excerpt and the expected one.
Metric = Callable[[np.ndarray, np.ndarray], float]


def excerpt_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return relative_error([actual], [expected])


def worst_error(
    actual: Sequence[Answer], expected: Sequence[Answer], metric: Metric = excerpt_error
) -> float:
    errors = [
        metric(a.excerpt, e.excerpt) if a.shape == e.shape else np.inf
        for a, e in zip(actual, expected, strict=True)
    ]
    return float(np.max(errors))  # Unlike Python's max, this keeps a NaN.


# Takes an engine for each of the model's files, and then the requests.
Client = Callable[..., list[Answer]]

_parts: list[Engine]


def load(engine: type[Engine], path: Path, settings: Settings) -> None:
    """A folder holds the parts of one model, which clients get in the order of their names."""
    global _parts
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    _parts = [engine(file, {}, settings) for file in files]


def send(client: Client, requests: Sequence[Arrays]) -> list[Answer]:
    return client(*_parts, requests)


def one_by_one(model: Engine, requests: Sequence[Arrays]) -> list[Answer]:
    return [Answer.of(model.called(inputs)) for inputs in requests]


def repeating(model: Engine, requests: Sequence[Arrays]) -> list[Answer]:
    """Times only the third of three runs in a row, as a benchmark of one shape would."""
    return [one_by_one(model, [inputs] * 3)[-1] for inputs in requests]


def generating(model: Engine, prompts: Sequence[Arrays], *, tokens: int) -> list[Answer]:
    return [Answer.of(partial(_generate, model, prompt, tokens)) for prompt in prompts]


def _generate(model: Engine, inputs: Arrays, tokens: int) -> np.ndarray:
    """Generates greedily, and returns the logits from which each token was chosen."""
    rows = []
    for _ in range(tokens):
        logits, *past = model.all_outputs(inputs)
        rows.append(logits[0, -1].copy())
        step = decoder_inputs(np.array([[rows[-1].argmax()]]), inputs["attention_mask"].shape[1])
        inputs = dict(zip(inputs, [*step.values(), *past], strict=True))
    return np.stack(rows)


def concurrently(model: Engine, requests: Sequence[Arrays], *, callers: int) -> list[Answer]:
    """Gives each request an equal share of the time that all of them took."""
    calls = [model.called(inputs) for inputs in requests]
    start = time.perf_counter()
    answers = list(_pool(callers).map(Answer.of, calls))
    share = (time.perf_counter() - start) / len(requests)
    return [answer._replace(seconds=share) for answer in answers]


_pool = cache(ThreadPoolExecutor)
