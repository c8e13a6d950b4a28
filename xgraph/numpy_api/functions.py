"""NumPy's other functions. Each takes NumPy's own parameters, or the leading ones of them."""

from __future__ import annotations

import functools
import inspect
import itertools
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.node import op_error
from xgraph.numpy_api.promotion import as_value, floats, held, promoted
from xgraph.numpy_api.ufuncs import unsupported
from xgraph.ops.control import computed_range
from xgraph.ops.einsum import einsum, exact_matmul
from xgraph.ops.method import axis_of, integer, slice_axis
from xgraph.value import Value

Function = Callable[..., Any]
FUNCTIONS: dict[Function, Function] = {}
_b = Builder()
#: Settings that ask for nothing.
_IDLE = ("out", None), ("device", None), ("order", "C")


def apply_function(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
    if function not in FUNCTIONS:
        raise unsupported(name)
    given = {
        key: x
        for key, x in kwargs.items()
        if (key, x if isinstance(x, str | None) else ...) not in _IDLE
    }
    try:
        inspect.signature(FUNCTIONS[function]).bind(*args, **given)
    except TypeError as error:
        raise Error(f"{name} does not record nodes with these arguments: {error}") from None
    try:
        return FUNCTIONS[function](*args, **given)
    except Error as error:
        raise op_error(name, error, args) from None


def implements(*functions: Function) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _as_method(name: str, convert: Function = as_value) -> Function:
    """For a function whose other parameters are those of the method."""
    method = getattr(Value, name)
    return functools.wraps(method)(lambda x, *args, **kwargs: method(convert(x), *args, **kwargs))


def mean_where(kept: Value, x: Value, axis: Any, keepdims: bool, ddof: float = 0) -> Value:
    count = floats(kept.sum(axis, keepdims=keepdims)) - ddof
    return (count > 0).where(kept.where(x, 0).sum(axis, keepdims=keepdims) / count, np.nan)


def _reduction(name: str, convert: Function = as_value) -> Function:
    def reduce(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
    ) -> Value:
        x = convert(a, dtype)
        if where is True:
            result = getattr(x, name)(axis, keepdims=keepdims)
        elif name == "mean":
            kept = as_value(where, bool).broadcast_to(x.dims)
            result = mean_where(kept, x.widened(), axis, keepdims).astype(x.dtype)
        else:
            terms = as_value(where, bool).where(x, x.operand(int(name == "prod")))
            result = getattr(terms, name)(axis, keepdims=keepdims)
        return result.astype(held(dtype or result.dtype))

    return reduce


def _summable(a: Any, dtype: Any) -> Value:
    value = as_value(a, dtype)
    return value if value.dtype in dtypes.FLOATS else value.astype(dtypes.INT64)


def _ordered(name: str) -> Function:
    """For a function of the elements' order, which bools have too."""

    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
        x = as_value(a)
        result = getattr(x.astype(np.uint8) if x.dtype == bool else x, name)(
            axis, keepdims=keepdims
        )
        return result if name.startswith("arg") else result.astype(x.dtype)

    return reduce


def _spread(name: str) -> Function:
    def spread(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Value:
        return getattr(floats(a, dtype), name)(axis, ddof=ddof, keepdims=keepdims)

    return spread


def _sorting(name: str) -> Function:
    return lambda a, axis=-1, kind=None, *, stable=None: getattr(as_value(a), name)(axis)


def _filled(fill: float) -> Function:
    return lambda a, dtype=None, *, shape=None: _full_like(a, fill, dtype, shape=shape)


def _joining(axis: int, reshaped: Callable[[Value], Value]) -> Function:
    def join(tup: Iterable[Any]) -> Value:
        parts = list(map(reshaped, promoted(*tup)))
        return _b.concatenate(parts, min(axis, parts[0].ndim - 1))

    return join


def _at_least(rank: int) -> Callable[[Any], Value]:
    return lambda x: (value := as_value(x)).expand_dims(range(rank - value.ndim))


_METHODS = """
    any all broadcast_to copy diagonal expand_dims flatnonzero flip nonzero repeat roll squeeze
    swapaxes take take_along_axis tile tril triu
"""
FUNCTIONS |= {getattr(np, name): _as_method(name) for name in _METHODS.split()}
FUNCTIONS |= {getattr(np, name): _ordered(name) for name in ("max", "min", "argmax", "argmin")}
FUNCTIONS |= {
    np.amax: _ordered("max"),
    np.amin: _ordered("min"),
    np.sum: _reduction("sum", _summable),
    np.prod: _reduction("prod", _summable),
    np.mean: _reduction("mean", floats),
    np.var: _spread("var"),
    np.std: _spread("std"),
    np.cumsum: lambda a, axis=None, dtype=None: as_value(_summable(a, dtype).cumsum(axis), dtype),
    np.cumprod: lambda a, axis=None, dtype=None: as_value(_summable(a, dtype).cumprod(axis), dtype),
    np.ptp: lambda a, axis=None, *, keepdims=False: (
        np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)
    ),
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: as_value(a, bool).sum(
        axis, keepdims=keepdims
    ),
    np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: floats(x).norm(
        ord, axis, keepdims=keepdims
    ),
    np.sort: _sorting("sort"),
    np.argsort: _sorting("argsort"),
    np.compress: lambda condition, a, axis=None: as_value(a).compress(condition, axis),
    np.round: _as_method("round"),
    np.around: _as_method("round"),
    np.astype: lambda x, dtype, *, copy=True: as_value(x, dtype),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.reshape: lambda a, shape: as_value(a).reshape(shape),
    np.ravel: lambda a: as_value(a).flatten(),
    np.transpose: lambda a, axes=None: a.transpose() if axes is None else a.transpose(axes),
    np.fliplr: lambda m: m.flip(1),
    np.flipud: lambda m: m.flip(0),
    np.atleast_1d: _at_least(1),
    np.atleast_2d: _at_least(2),
    np.concatenate: lambda arrays, axis=0: _b.concatenate(
        [x.flatten() if axis is None else x for x in promoted(*arrays)], axis or 0
    ),
    np.stack: lambda arrays, axis=0: _b.stack(promoted(*arrays), axis),
    np.vstack: _joining(0, _at_least(2)),
    np.hstack: _joining(1, _at_least(1)),
    np.column_stack: _joining(1, lambda x: x if x.ndim > 1 else x.reshape(-1, 1)),
    np.dstack: _joining(2, lambda x: x if x.ndim > 2 else _at_least(2)(x)[..., None]),
    np.append: lambda arr, values, axis=None: FUNCTIONS[np.concatenate]([arr, values], axis),
    np.split: lambda ary, indices_or_sections, axis=0: ary.split(indices_or_sections, axis),
    np.hsplit: lambda ary, indices_or_sections: ary.split(
        indices_or_sections, min(ary.ndim - 1, 1)
    ),
    np.vsplit: lambda ary, indices_or_sections: ary.split(indices_or_sections),
    np.pad: lambda array, pad_width, mode="constant", *, constant_values=0: as_value(array).pad(
        pad_width, constant_values, mode=mode
    ),
    np.outer: lambda a, b: Value.outer(*promoted(a, b)),
    np.inner: lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
    np.einsum: lambda subscripts, *operands, optimize=True: einsum(subscripts, promoted(*operands)),
    np.trace: lambda a, offset=0, axis1=0, axis2=1: np.sum(a.diagonal(offset, axis1, axis2), -1),
    np.allclose: lambda a, b, rtol=1e-5, atol=1e-8: _isclose(a, b, rtol, atol).all(),
    np.zeros_like: _filled(0),
    np.empty_like: _filled(0),
    np.ones_like: _filled(1),
    np.zeros: lambda shape, dtype=float: _b.zeros(shape, held(dtype)),
    np.empty: lambda shape, dtype=float: _b.zeros(shape, held(dtype)),
    np.ones: lambda shape, dtype=float: _b.ones(shape, held(dtype)),
    np.full: lambda shape, fill_value, dtype=None: as_value(fill_value, dtype).broadcast_to(shape),
    np.tri: lambda N, M=None, k=0, dtype=float: _b.ones(
        (N, N if M is None else M), held(dtype)
    ).tril(k),
    np.eye: lambda N, M=None, k=0, dtype=float: _b.eye(N, M, k, held(dtype)),
}


@implements(np.full_like)
def _full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    fill = as_value(fill_value).astype(held(dtype or a.real_dtype))
    return fill.broadcast_to(a.dims if shape is None else shape)


@implements(np.arange)
def _arange(*bounds: Any, dtype: Any = None) -> Value:
    start, stop, step = (*(0, *bounds)[len(bounds) > 1 :], 1)[:3]
    if all(isinstance(x, int | str) for x in (start, stop, step)):
        return as_value(_b.arange(start, stop, step), dtype)
    return as_value(computed_range(*promoted(start, stop, step)), dtype)


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    chosen = as_value(condition, bool)
    return chosen.nonzero() if x is None and y is None else chosen.where(*promoted(x, y))


@implements(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Value:
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = _where(condition, choice, result)
    return result


@implements(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    x, *_ = promoted(a, *(bound for bound in bounds if bound is not None))
    return x.clip(
        *(n if type(n) in (int, float, type(None)) else as_value(n, x.dtype) for n in bounds)
    )


@implements(np.nan_to_num)
def _nan_to_num(x: Value, *, nan: float = 0, posinf: Any = None, neginf: Any = None) -> Value:
    if x.dtype not in dtypes.FLOATS:
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return x.isnan().where(nan, x.isinf().where((x > 0).where(*map(x.operand, ends)), x))


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Value:
    x, y = map(floats, promoted(a, b))
    return ((abs(x - y) <= atol + rtol * abs(y)) & ~y.isinf()) | (x == y)


@implements(np.moveaxis)
def _moveaxis(a: Value, source: Any, destination: Any) -> Value:
    sources, places = ([axis_of(i, a.ndim) for i in np.ravel(x)] for x in (source, destination))
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return a.transpose(order)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Value, ...]:
    shape = dims.broadcast_shapes(*(x.dims for x in map(as_value, args)))
    return tuple(as_value(x).broadcast_to(shape) for x in args)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Value, ...]:
    grids = (as_value(x).reshape(-1, *[1] * (len(xi) - 1 - i)) for i, x in enumerate(xi))
    is_swapped = indexing == "xy" and len(xi) > 1
    return tuple(x.swapaxes(0, 1) if is_swapped else x for x in _broadcast_arrays(*grids))


@implements(np.array_split)
def _array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    count = indices_or_sections
    if np.ndim(count) or integer(count, "sections") < 1:
        return ary.split(count, axis)
    size = ary.dims[axis_of(axis, ary.ndim)]
    cuts = [size // count * i + dims.minimum(size % count, i) for i in range(count + 1)]
    return [slice_axis(ary, axis, first, end - first) for first, end in itertools.pairwise(cuts)]


@implements(np.rot90)
def _rot90(m: Value, k: int = 1, axes: Sequence[int] = (0, 1)) -> Value:
    for _ in range(k % 4):
        m = m.flip(axes[1]).swapaxes(*axes)
    return m


@implements(np.sinc)
def _sinc(x: Value) -> Value:
    angle = floats(x) * np.pi
    return (angle == 0).where(1, angle.sin() / angle)


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Value:
    x, y = (vectors.moveaxis(axis, -1) for vectors in promoted(a, b))
    if (x.dims[-1], y.dims[-1]) != (3, 3):
        raise Error("the vectors must have 3 elements")
    pairs = (1, 2), (2, 0), (0, 1)
    return _b.stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in pairs], axis)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x = as_value(a)
    if n:
        edge = [1 if i == axis_of(axis, x.ndim) else size for i, size in enumerate(x.dims)]
        parts = promoted(*(part for part in (prepend, x, append) if part is not None))
        x = _b.concatenate([part if part.ndim else part.broadcast_to(edge) for part in parts], axis)
    front = (slice(None),) * axis_of(axis, x.ndim)
    for _ in range(n):
        later, earlier = x[*front, 1:], x[*front, :-1]
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@implements(np.diag)
def _diag(v: Value, k: int = 0) -> Value:
    if v.ndim != 1:
        return v.diagonal(k)
    padded = v.pad([(max(k, 0), max(-k, 0))])
    return _b.eye(padded.dims[0], k=k, dtype=bool).where(padded, v.operand(0))


@implements(np.dot)
def _dot(a: Any, b: Any) -> Value:
    x, y = promoted(a, b)
    if not x.ndim or not y.ndim:
        return x * y
    return exact_matmul(x, y) if y.ndim <= 2 else _tensordot(x, y, (-1, -2))


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    x, y = promoted(a, b)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.ravel, axes)
    left, right = list(string.ascii_lowercase[: x.ndim]), list(string.ascii_uppercase[: y.ndim])
    for i, j in zip(first, second, strict=True):
        right[axis_of(j, y.ndim)] = left[axis_of(i, x.ndim)]
    kept = "".join(label for label in left + right if (left + right).count(label) == 1)
    return einsum(f"{''.join(left)},{''.join(right)}->{kept}", [x, y])


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    if weights is None:
        return floats(a).mean(axis, keepdims=keepdims)
    x, w = map(floats, promoted(a, weights))
    if w.ndim < x.ndim:
        w = w.reshape(-1, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))
    return (x * w).sum(axis, keepdims=keepdims) / w.broadcast_to(x.dims).sum(
        axis, keepdims=keepdims
    )


@implements(np.unique)
def _unique(
    ar: Value,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    wanted = True, return_index, return_inverse, return_counts
    results = tuple(x for x, flag in zip(ar.unique_all(axis), wanted, strict=True) if flag)
    return results if len(results) > 1 else results[0]


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Value:
    labels = as_value(x, np.int64)
    # A negative label makes the size negative, which is an error.
    largest = labels.pad([(0, 1)], as_value(minlength) - 1).max()
    size = (labels < 0).any().where(-1, largest + 1).as_size()
    terms = Value.lift(1) if weights is None else floats(weights, float)
    return _b.zeros(size, terms.dtype).at[labels].add(terms)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Value:
    x, taps = promoted(a, v)
    x, taps = (taps, x) if dims.less(x.element_count, taps.element_count) else (x, taps)
    reach = taps.element_count - 1
    sides = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in sides:
        raise Error(f"mode must be one of {list(sides)}, not {mode!r:.40}")
    signal = floats(x).pad([sides[mode]]).reshape(1, -1, 1)
    return signal.conv1d(floats(taps).flip().reshape(1, -1, 1)).flatten().astype(x.dtype)


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: Value, window_shape: Any, axis: Any = None) -> Value:
    axes = [axis_of(i, x.ndim) for i in (range(x.ndim) if axis is None else np.ravel(axis))]
    for along, size in zip(axes, dims.as_shape(window_shape), strict=True):
        count = x.dims[along] - size + 1
        x = _b.stack([slice_axis(x, along, start, count) for start in range(size)], -1)
    return x
