"""The convolutions and products that ONNX Runtime's optimizer joins with their neighbours."""

from __future__ import annotations

from typing import Any

from xgraph.formats.binding import Weights
from xgraph.formats.foreign import require
from xgraph.formats.onnx.rules.activations import ACTIVATIONS
from xgraph.formats.onnx.rules.convolution import conv, conv_axes
from xgraph.formats.onnx.rules.matrix import gemm, matmul
from xgraph.formats.onnx.table import choose, rule
from xgraph.ir.node import Floats
from xgraph.value import Value


def _activated(x: Value, name: str, parameters: Floats) -> Value:
    if not name:
        return x
    function, *defaults = choose(ACTIVATIONS, name.lower(), "activation")
    return function(x, *(*parameters, *defaults[len(parameters) :])[: len(defaults)])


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
