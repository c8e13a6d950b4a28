"""Operators that draw new random numbers on each run."""

from __future__ import annotations

import numpy as np
import onnx

from xgraph.formats.binding import Labelled
from xgraph.formats.onnx.operands import Operand, plain
from xgraph.formats.onnx.table import rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir import dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import DType
from xgraph.ops.method import check_rank
from xgraph.ops.random import ENTROPY, seed_of_run
from xgraph.value import Value


def _seed(seed: float | None) -> Value:
    if seed is None:
        return Value.apply(ENTROPY)
    return seed_of_run(Value.lift(np.float64(seed).view(np.int64)))


def _dtype(element_type: int) -> DType:
    return graph_dtype(stored_dtype(element_type))


def _type_of(x: Value) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(x.dtype)


@rule("RandomUniform")
def random_uniform(
    *, dtype: int, high: float, low: float, seed: float | None = None, shape: Shape
) -> Value:
    unit = _seed(seed).random_uniform(shape, _dtype(dtype))
    return (unit.widened() * (high - low) + low).astype(unit.dtype)


@rule("RandomNormal")
def random_normal(
    *, dtype: int, mean: float, scale: float, seed: float | None = None, shape: Shape
) -> Value:
    return (_seed(seed).random_normal(shape) * scale + mean).astype(_dtype(dtype))


@rule("RandomUniformLike")
def random_uniform_like(
    x: Labelled, *, dtype: int = 0, high: float, low: float, seed: float | None = None
) -> Value:
    return random_uniform(dtype=dtype or _type_of(x), high=high, low=low, seed=seed, shape=x.dims)


@rule("RandomNormalLike")
def random_normal_like(
    x: Labelled, *, dtype: int = 0, mean: float, scale: float, seed: float | None = None
) -> Value:
    return random_normal(
        dtype=dtype or _type_of(x), mean=mean, scale=scale, seed=seed, shape=x.dims
    )


@rule("Bernoulli")
def bernoulli(chance: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    ones = _seed(seed).random_uniform(chance.dims) < chance
    return ones.astype(_dtype(dtype or _type_of(chance)))


@rule("Multinomial")
def multinomial(logits: Value, *, dtype: int, sample_size: int, seed: float | None = None) -> Value:
    """Each sample is the first class at which the running total passes a uniform number."""
    check_rank(logits, 2, "the input [batch, classes]")
    chances = logits.softmax()[:, None]
    totals = chances.cumsum(-1)
    # A parallel sum may round up at a class that has no chance.
    totals = (chances > 0).where(totals, 0)
    drawn = _seed(seed).random_uniform((logits.dims[0], sample_size, 1))
    passed = totals > drawn * totals.max(-1, keepdims=True)
    return passed.astype(dtypes.INT32).argmax(-1).astype(_dtype(dtype))


@rule("Dropout")
def dropout(
    x: Value,
    ratio: Operand = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    opset: int,
    outputs: int,
) -> tuple[Value, ...]:
    kept = Value.lift(True).broadcast_to(x.dims)
    if training_mode is not None and (training_mode.data is None or training_mode.data.any()):
        chance = training_mode.where(0.5 if ratio is None else plain(ratio), 0.0)
        kept = _seed(seed).random_uniform(x.dims) >= chance
        x = kept.where(x / (1 - chance), 0)
    return (x, kept.astype(dtypes.BOOL if opset >= 10 else x.dtype))[:outputs]
