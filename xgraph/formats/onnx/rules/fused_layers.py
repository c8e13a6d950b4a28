"""The convolutions and products that ONNX Runtime's optimizer joins with their neighbours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xgraph.formats.binding import Weights
from xgraph.formats.foreign import require
from xgraph.formats.onnx.rules import elementwise
from xgraph.formats.onnx.rules.convolution import conv, conv_axes
from xgraph.formats.onnx.rules.matrix import gemm, matmul
from xgraph.formats.onnx.table import choose, rule
from xgraph.ir.node import Floats
from xgraph.value import Value

#: The count of each activation's parameters, and the function of x and them.
_ACTIVATIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "": (0, lambda x: x),
    "Celu": (1, lambda x, alpha: elementwise.celu(x, alpha=alpha)),
    "Clip": (2, lambda x, low, high: elementwise.clip(x, min=low, max=high)),
    "Elu": (1, Value.elu),
    "HardSigmoid": (2, lambda x, alpha, beta: elementwise.hard_sigmoid(x, alpha=alpha, beta=beta)),
    "HardSwish": (0, Value.hardswish),
    "LeakyRelu": (1, Value.leaky_relu),
    "ParametricSoftplus": (2, lambda x, alpha, beta: (x * beta).softplus() * alpha),
    "Relu": (0, Value.relu),
    "ScaledTanh": (2, lambda x, alpha, beta: (x * beta).tanh() * alpha),
    "Selu": (2, lambda x, alpha, gamma: elementwise.selu(x, alpha=alpha, gamma=gamma)),
    "Sigmoid": (0, Value.sigmoid),
    "Softplus": (0, Value.softplus),
    "Softsign": (0, elementwise.softsign),
    "Tanh": (0, Value.tanh),
    "ThresholdedRelu": (1, lambda x, alpha: (x > alpha).where(x, 0)),
}


def _activated(x: Value, name: str, parameters: Floats) -> Value:
    count, function = choose(_ACTIVATIONS, name, "activation")
    require(len(parameters) >= count, f"the activation {name} needs {count} parameters")
    return function(x, *parameters[:count])


@rule("com.microsoft.FusedConv", also=[conv_axes])
def fused_conv(
    x: Value,
    filter: Weights,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    group: int = 1,
    **window: Any,
) -> Value:
    y = conv(x, filter, bias, group=group, **window)
    return _activated(y if residual is None else y + residual, activation, activation_params)


@rule("com.microsoft.FusedGemm", also=[gemm])
def fused_gemm(
    a: Value,
    b: Weights,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Value:
    parameters = activation_alpha, activation_gamma if activation == "Selu" else activation_beta
    given = tuple(number for number in parameters if number is not None)
    return _activated(gemm(a, b, c, **product), activation, given)


def _arranged(x: Value, rows_first: bool, transposed: bool) -> Value:
    """With `rows_first`, the batch axes lie between the two axes of the matrices."""
    require(x.ndim > 2 or not rows_first, "transBatchA and transBatchB need a rank of 3 or more")
    x = x.moveaxis(0, -2) if rows_first else x
    return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x


@rule("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Weights,
    *,
    alpha: float = 1,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    product = matmul(_arranged(a, transBatchA, transA), _arranged(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha
