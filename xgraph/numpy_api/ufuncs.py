"""NumPy's elementwise functions, and their methods such as `reduce`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dtypes
from xgraph.numpy_api.promotion import as_value, held, kind_of
from xgraph.ops.einsum import exact_matmul
from xgraph.value import Value

_SAME_NAME = """
    add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor cbrt
    ceil copysign cos cosh divide equal erf exp exp2 expm1 floor floor_divide fmod greater
    greater_equal hypot invert isinf isnan left_shift less less_equal log log10 log1p log2
    logical_and logical_not logical_or logical_xor maximum minimum multiply negative not_equal power
    remainder right_shift rint sign sin sinh sqrt square subtract tan tanh
"""


def _logaddexp(x: Value, y: Value) -> Value:
    # Equal infinities have no difference.
    return x.maximum(y) + (x == y).where(0, -abs(x - y)).softplus()


def _unless_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.isnan().where(y, y.isnan().where(x, choose(x, y)))


#: By name, so that SciPy's are found too.
UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Value, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("absolute", "fabs"), Value.abs),
    **dict.fromkeys(("positive", "conjugate"), Value.__pos__),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "divmod": lambda x, y: (x // y, x % y),
    "expit": Value.sigmoid,
    "float_power": Value.power,
    "fmax": _unless_nan(Value.maximum),
    "fmin": _unless_nan(Value.minimum),
    "heaviside": lambda x, y: (x == 0).where(y, x.sign().maximum(0)),
    "isfinite": lambda x: ~(x.isnan() | x.isinf()),
    "logaddexp": _logaddexp,
    "matmul": exact_matmul,
    "reciprocal": Value.reciprocal,
    "signbit": lambda x: x.operand(1).copysign(x) < 0,
    "trunc": lambda x: abs(x).floor().copysign(x),
    "vecdot": lambda x, y: (x * y).sum(-1),
}
#: What these mean for bools, and for integers.
_OF_BOOLS = {
    **dict.fromkeys(("add", "maximum", "fmax"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin"), "bitwise_and"),
    "absolute": "positive",
}
_OF_INTEGERS = dict.fromkeys(("floor", "ceil", "trunc"), "positive")
_REDUCTIONS = {
    "add": np.sum,
    "multiply": np.prod,
    "maximum": np.max,
    "minimum": np.min,
    "logical_and": np.all,
    "logical_or": np.any,
}
_ACCUMULATIONS = {"add": np.cumsum, "multiply": np.cumprod}


def unsupported(name: str) -> Error:
    return Error(f"xgraph has no {name}; docs/numpy.md lists the functions that record nodes")


def apply_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = ufunc.__name__
    if method == "reduce" and name in _REDUCTIONS:
        return _REDUCTIONS[name](*inputs, **{"axis": 0, **options})  # type: ignore[operator]
    if method == "accumulate" and name in _ACCUMULATIONS:
        return _ACCUMULATIONS[name](*inputs, **{"axis": 0, **options})  # type: ignore[operator]
    if method == "accumulate" and name in ("maximum", "minimum") and options.keys() <= {"axis"}:
        x = as_value(inputs[0])
        return (x.cummax if name == "maximum" else x.cummin)(options.get("axis", 0))
    if method not in ("__call__", "outer") or name not in UFUNCS:
        raise unsupported(f"np.{name}" + f".{method}" * (method != "__call__"))
    dtype = options.pop("dtype", None)
    if "out" in options:
        raise Error(
            f"np.{name} cannot write a value into an array, as out= and += would; write"
            " total = total + x, or in a traced function start from np.zeros_like(x)"
        )
    if options:
        raise unsupported(f"{min(options)}= for np.{name}")
    kinds = *map(kind_of, inputs), *[None] * ufunc.nout
    fixed = {"signature": (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)} if dtype else {}
    try:
        types = ufunc.resolve_dtypes(kinds, **fixed)  # type: ignore[arg-type]
    except TypeError as error:
        raise Error(f"np.{name}: {error}") from None
    operands = [as_value(x, kind) for x, kind in zip(inputs, types, strict=False)]
    if method == "outer":
        operands[0] = operands[0].reshape(*operands[0].dims, *[1] * operands[1].ndim)
    if (first := held(types[0])) not in dtypes.FLOATS:
        name = {**_OF_INTEGERS, **(_OF_BOOLS if first == dtypes.BOOL else {})}.get(name, name)
    return UFUNCS[name](*operands)
