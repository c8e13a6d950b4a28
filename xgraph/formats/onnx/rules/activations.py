"""The activations that recurrent and fused layers name in an attribute."""

from __future__ import annotations

import math
from collections.abc import Callable

from xgraph.formats.onnx.rules import elementwise
from xgraph.value import Value

#: By the name in lower case: the function of x and its parameters, and then their defaults.
ACTIVATIONS: dict[str, tuple[Callable[..., Value], *tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, 1, 0),
    "celu": (lambda x, alpha: elementwise.celu(x, alpha=alpha), 1),
    "clip": (lambda x, low, high: elementwise.clip(x, min=low, max=high), -math.inf, math.inf),
    "elu": (Value.elu, 1),
    "hardsigmoid": (lambda x, a, b: elementwise.hard_sigmoid(x, alpha=a, beta=b), 0.2, 0.5),
    "hardswish": (Value.hardswish,),
    "leakyrelu": (Value.leaky_relu, 0.01),
    "parametricsoftplus": (lambda x, alpha, beta: (x * beta).softplus() * alpha, 1, 1),
    "relu": (Value.relu,),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, 1, 1),
    "selu": (lambda x, alpha, gamma: x.elu(alpha) * gamma, 1.6732632, 1.050701),
    "sigmoid": (Value.sigmoid,),
    "softplus": (Value.softplus,),
    "softsign": (elementwise.softsign,),
    "tanh": (Value.tanh,),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).where(x, 0), 1),
}
