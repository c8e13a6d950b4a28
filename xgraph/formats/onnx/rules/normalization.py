"""Softmax and the normalizations."""

from __future__ import annotations

from collections.abc import Callable

from xgraph.formats import composites
from xgraph.formats.composites import per_channel, positions
from xgraph.formats.onnx.table import choose, rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ops.convolution import CONV2D, CONV_TRANSPOSE2D
from xgraph.ops.method import axis_of
from xgraph.ops.shape import RESHAPE
from xgraph.value import Value

#: How many nodes back to look for a convolution.
_NEAR = 12


def along_axis(function: Callable[[Value, int], Value], x: Value, axis: int, opset: int) -> Value:
    if opset >= 13:
        return function(x, axis)
    # Until then, all the axes from `axis` on counted as one.
    first = axis_of(axis, x.ndim)
    return function(x.fuse_dims(first, x.ndim - first), -1).reshape(x.dims)


def _hardmax(x: Value, axis: int) -> Value:
    places = positions(x.dims[axis], x.ndim - 1 - axis_of(axis, x.ndim))
    return (x.argmax(axis, keepdims=True) == places).astype(x.dtype)


def _softmax(name: str, function: Callable[[Value, int], Value]) -> None:
    @rule(name)
    def apply(x: Value, *, axis: int, opset: int) -> Value:
        return along_axis(function, x, axis, opset)


_softmax("Softmax", Value.softmax)
_softmax("LogSoftmax", Value.log_softmax)
_softmax("Hardmax", _hardmax)


@rule("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: bool = False,
) -> tuple[Value, ...]:
    running: tuple[Value, ...] = ()
    if training_mode:
        others = (0, *range(2, x.ndim))
        found = x.mean(others), (x - x.mean(others, keepdims=True)).square().mean(others)
        running = tuple(
            old * momentum + new * (1 - momentum)
            for old, new in zip((mean, variance), found, strict=True)
        )
        mean, variance = found
    return composites.batch_norm(x, scale, bias, mean, variance, epsilon), *running


def _is_all(vector: Value, number: float) -> bool:
    return vector.data is not None and bool((vector.data == number).all())


def _is_convolved(x: Value) -> bool:
    """Whether a signal comes from a convolution, which leaves it with channels last in memory."""
    for _ in range(_NEAR):
        if x.inputs and (x.op.elementwise or x.op.only_moves_data):
            x = x.inputs[0]
    return x.op in (CONV2D, CONV_TRANSPOSE2D)


@rule("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    groups = int(scale.dims[0])
    if x.ndim == 3:
        image = x.inputs[0] if x.op is RESHAPE else x
        is_image = image.ndim > 3 or (image.ndim == 3 and _is_convolved(image))
        channels = image.dims[1] if is_image and image.dims[0] == x.dims[0] else None
        if isinstance(channels, int) and channels % groups == 0:
            # PyTorch exports group normalization so. On the image, it needs no transposes.
            x = composites.group_norm(image, groups, None, None, epsilon).reshape(x.dims)
        else:
            x = x.layer_norm(eps=epsilon)
        x = x if _is_all(scale, 1) else x * per_channel(scale, x)
        return x if _is_all(bias, 0) else x + per_channel(bias, x)
    return composites.group_norm(x, groups, scale, bias, epsilon)


def _check_stash(stash_type: int) -> None:
    """Statistics are computed in float32, so they can be no wider."""
    graph_dtype(stored_dtype(stash_type))


@rule("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
    opset: int,
) -> Value:
    _check_stash(stash_type)
    if opset < 21:  # The scale and the bias had one number for each group.
        spread = num_groups, x.dims[1] // num_groups
        scale, bias = (v.expand_dims(1).broadcast_to(spread).flatten() for v in (scale, bias))
    return composites.group_norm(x, num_groups, scale, bias, epsilon)


def _normalize(
    norm: Callable[..., Value],
    x: Value,
    scale: Value,
    bias: Value | None,
    axis: int,
    epsilon: float,
) -> Value:
    if all(v is None or v.ndim <= x.ndim - axis_of(axis, x.ndim) for v in (scale, bias)):
        return norm(x, scale, bias, eps=epsilon, axis=axis)
    scaled = norm(x, eps=epsilon, axis=axis) * scale
    return scaled if bias is None else scaled + bias


@rule("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Value, ...]:
    _check_stash(stash_type)
    result = _normalize(Value.layer_norm, x, scale, bias, axis, epsilon)
    if outputs < 2:
        return (result,)
    return result, *composites.statistics(x, axis, epsilon)


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    """Only ONNX Runtime's operator has the second result."""
    _check_stash(stash_type)
    mean_square = x.square().mean(range(axis_of(axis, x.ndim), x.ndim), keepdims=True)
    return _normalize(Value.rms_norm, x, scale, None, axis, epsilon), (
        mean_square + epsilon
    ).rsqrt()


def _skip_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    return (x if bias is None else x + bias) + skip.broadcast_to(x.dims)


@rule("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    result = total.layer_norm(gamma, beta, eps=epsilon)
    return result, *composites.statistics(total, -1, epsilon), total


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    factor = (total.square().mean(-1, keepdims=True) + epsilon).rsqrt()
    mean = Value.lift(0.0).broadcast_to(factor.dims)
    return total.rms_norm(gamma, eps=epsilon), mean, factor, total


@rule("LpNormalization")
def lp_normalization(x: Value, *, axis: int, p: int) -> Value:
    total = choose({1: x.abs, 2: x.square}, p, "p")().sum(axis, keepdims=True)
    norm = total if p == 1 else total.sqrt()
    return x / (norm == 0).where(1, norm)


@rule("LRN")
def local_response_norm(x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Value:
    return composites.local_response_norm(x.moveaxis(1, -1), size, alpha, beta, bias).moveaxis(
        -1, 1
    )
