"""`trace`: the graph of a function that is written with NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from xgraph.builder import Builder
from xgraph.errors import Error, MissingAttribute
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dynamic_size import UnknownSize
from xgraph.numpy_api.functions import apply_function
from xgraph.numpy_api.promotion import as_value
from xgraph.numpy_api.ufuncs import apply_ufunc, unsupported
from xgraph.value import Value

#: NumPy gives these as views of their first argument, always or where strides allow.
_VIEWS = """
    array_split atleast_1d atleast_2d broadcast_arrays broadcast_to diag diagonal expand_dims flip
    fliplr flipud hsplit moveaxis ravel reshape rot90 sliding_window_view split squeeze swapaxes
    transpose vsplit
"""
#: The methods of an array that do what the function does.
_METHODS = """
    all any argmax argmin argpartition argsort astype clip copy cumprod cumsum diagonal dot max mean
    min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var
"""
_COMBINES = {"add": "add", "multiply": "multiply", "maximum": "max", "minimum": "min"}
#: The ufuncs that give a size from sizes.
_SIZE_OPERATORS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
}
#: NumPy's errors where it takes a dynamic size for text, without asking it.
_SIZE_TAKEN_FOR_TEXT = "arange() not supported", "'str' object cannot be interpreted", "dtype('<U"
_NO_NUMBER = (
    "a dynamic size has no number until the graph runs; give like=x to np.arange, np.zeros and"
    " their kin, use np.sqrt for math.sqrt and x.size for np.prod(x.shape), or fix the size"
)

F = TypeVar("F", bound=Callable[..., Any])


def trace(function: Callable[..., Any], /, **inputs: Any) -> Graph:
    """The graph of `function(**inputs)`. Each input is an example array, or a shape of floats.

    A shape may have names, and a pair such as `(("n", 3), np.int64)` gives it a dtype. A dict of
    results names the outputs.
    """
    builder = Builder()
    traced = {name: Traced(builder.input(name, *_form(name, x))) for name, x in inputs.items()}
    try:
        results = _unwrapped(function(**traced))
    except TypeError as error:
        if any(sign in str(error) for sign in _SIZE_TAKEN_FOR_TEXT):
            raise Error(_NO_NUMBER) from error
        raise
    if isinstance(results, tuple | list):
        names = getattr(results, "_fields", None) or (f"output{i}" for i in range(len(results)))
        results = dict(zip(names, results, strict=True))
    for name, result in (results if isinstance(results, dict) else {"output": results}).items():
        if result is None:
            raise Error("trace: the function must return its results")
        builder.output(name, as_value(result))
    return builder.build()


def _form(name: str, given: Any) -> tuple[Any, Any]:
    if isinstance(given, tuple | list):
        has_dtype = len(given) == 2 and isinstance(given[0], tuple | list)
        return (given[0], given[1]) if has_dtype else (given, np.float32)
    array = (
        dtypes.from_python(given) if type(given) in dtypes.PYTHON_TYPES else dtypes.as_array(given)
    )
    if array.dtype not in dtypes.CANONICAL:
        raise Error(f"trace: input {name!r} cannot be {array.dtype}; convert it with astype()")
    return array.shape, array.dtype


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    each = functools.partial(_mapped, function)
    if isinstance(tree, dict):
        return {key: each(item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(map(each, tree))
    if isinstance(tree, slice):
        return slice(each(tree.start), each(tree.stop), each(tree.step))
    return function(tree)


_unwrapped = functools.partial(_mapped, lambda x: x.value if isinstance(x, Traced) else x)


def _wrapped(tree: Any, base: Traced | None = None) -> Any:
    def wrap(x: Any) -> Any:
        if isinstance(x, UnknownSize):
            return TracedSize.of(x.size)
        return Traced(x, base) if isinstance(x, Value) else x

    return _mapped(wrap, tree)


def accepts_traced(function: F) -> F:
    """Lets a function of values take traced arrays, for which it then gives traced arrays."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        traced: list[bool] = []
        _mapped(lambda x: traced.append(isinstance(x, Traced)), args)
        result = function(*_unwrapped(args), **kwargs)
        return _wrapped(result) if any(traced) else result

    return cast(F, call)


def _viewed(function: Any, args: Sequence[Any]) -> Any:
    """The argument of which NumPy's result would be a view."""
    if function is np.einsum and len(args) == 2:
        given, arrow, kept = args[0].partition("->")
        is_summed = set(given) - set(kept) - {" "} if arrow else len(set(given)) < len(given)
        return None if is_summed else args[1]
    return args[0] if args and function.__name__ in _VIEWS.split() else None


def _is_basic(key: Any) -> bool:
    """A computed integer would be a scalar in NumPy, and so gives a view too."""
    if isinstance(key, Value):
        return not key.ndim and key.dtype != bool
    return isinstance(key, int | str | slice | np.integer | None) or key is ...


def _by_ufunc(ufunc: np.ufunc, name: str) -> tuple[Any, Any]:
    """An operator and its reflection, which give a traced number where they cannot give a size."""

    def method(name: str, order: int) -> Any:
        def apply(self: TracedSize, other: Any) -> Any:
            if ufunc in _SIZE_OPERATORS and isinstance(other, Integral | str):
                return getattr(UnknownSize, name)(self, other)
            return ufunc(*(self, other)[::order])

        return apply

    return method(f"__{name}__", 1), method(f"__r{name}__", -1)


class TracedSize(UnknownSize):
    """A traced array's dynamic size. It also works as a number, as in `1 / n` and `np.sqrt(n)`."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        if any(isinstance(x, Traced) for x in (*inputs, *options.get("out", ()))):
            return NotImplemented
        is_whole = all(isinstance(x, Integral | str) for x in inputs)
        if is_whole and ufunc in _SIZE_OPERATORS and method == "__call__":
            return _SIZE_OPERATORS[ufunc](*(x if isinstance(x, str) else int(x) for x in inputs))
        return _wrapped(apply_ufunc(ufunc, method, *inputs, **options))

    def __index__(self) -> NoReturn:
        raise Error(_NO_NUMBER)

    __int__ = __float__ = __index__
    __add__, __radd__ = _by_ufunc(np.add, "add")
    __sub__, __rsub__ = _by_ufunc(np.subtract, "sub")
    __mul__, __rmul__ = _by_ufunc(np.multiply, "mul")
    __floordiv__, __rfloordiv__ = _by_ufunc(np.floor_divide, "floordiv")
    __mod__, __rmod__ = _by_ufunc(np.remainder, "mod")
    __truediv__, __rtruediv__ = _by_ufunc(np.divide, "truediv")
    __pow__, __rpow__ = _by_ufunc(np.power, "pow")


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array in a traced function. Unlike a value, it promotes and can be written."""

    def __init__(self, value: Value, base: Traced | None = None, key: Any = None) -> None:
        """A slice has a `key` into its base. Any other view holds only until its base changes."""
        self._value, self._base, self._key = value, base, key
        self._seen = None if base is None else base.value

    @property
    def value(self) -> Value:
        if self._base is not None and (latest := self._base.value) is not self._seen:
            if self._key is None:
                raise Error("an array was written after a view of it was made; copy() the view")
            self._value, self._seen = latest[self._key], latest
        return self._value

    def _write(self, value: Value) -> None:
        if self._base is None:
            self._value = value
        elif self._key is None:
            raise Error("only a slice can write through to its array; copy() this view first")
        else:
            self._base[self._key] = value

    def __getitem__(self, key: Any) -> Traced:
        keys = _unwrapped(key if isinstance(key, tuple) else (key,))
        part = self.value[keys]
        return Traced(part, self, keys) if all(map(_is_basic, keys)) and part.ndim else Traced(part)

    def __setitem__(self, key: Any, given: Any) -> None:
        old, key = self.value, _unwrapped(key)
        new = as_value(_unwrapped(given)).astype(old.dtype)
        is_mask = isinstance(key, Value) and key.dtype == bool and key.ndim == old.ndim
        self._write(key.where(new, old) if is_mask and not new.ndim else old.at[key].set(new))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" and isinstance(target := inputs[0], Traced):
            if ufunc.__name__ not in _COMBINES:
                raise unsupported(f"np.{ufunc.__name__}.at")
            old, key, updates = _unwrapped(inputs)
            combine = getattr(old.at[key], _COMBINES[ufunc.__name__])
            return target._write(combine(as_value(updates, old.dtype)))
        (out, *_) = options.get("out", [None])
        if not isinstance(out, Traced):
            return _wrapped(apply_ufunc(ufunc, method, *_unwrapped(inputs), **_unwrapped(options)))
        del options["out"]
        chosen = options.pop("where", True) if method == "__call__" else True
        result = apply_ufunc(ufunc, method, *_unwrapped(inputs), **_unwrapped(options))
        if chosen is not True:
            result = apply_function(np.where, (_unwrapped(chosen), result, out.value), {})
        if not out.ndim:  # In NumPy it would be a scalar, which += does not change.
            return Traced(result)
        if not np.can_cast(result.dtype, out.dtype, "same_kind"):
            raise Error(f"np.{ufunc.__name__} cannot write {result.dtype} into {out.dtype}")
        out._write(result.astype(out.dtype).broadcast_to(out.value.dims))
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.fill_diagonal:
            return self._fill_diagonal(*args[1:], **kwargs)
        result = apply_function(function, _unwrapped(args), _unwrapped(kwargs))
        if function is np.astype and not kwargs.get("copy", True) and result is args[0].value:
            return args[0]
        base = _viewed(function, args)
        return _wrapped(result, base if isinstance(base, Traced) else None)

    def _fill_diagonal(self, val: Any) -> None:
        if self.ndim != 2:
            raise Error(f"np.fill_diagonal takes a matrix, not {self.value.signature}")
        places = Value.new_range(0, dims.minimum(*self.value.dims), 1)
        self[places, places] = val

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return self.ravel(*args, **kwargs).copy()

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(cast(Any, self), shape[0] if len(shape) == 1 else shape, **kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self._write(_unwrapped(np.sort(cast(Any, self), *args, **kwargs)))

    def __getattr__(self, name: str) -> Any:
        """The methods of an array, and then those of a value, such as `softmax`."""
        if name in _METHODS.split():
            return functools.partial(getattr(np, name), self)
        if name.startswith("_") or name == "at" or not hasattr(Value, name):
            raise MissingAttribute(
                f"a traced array has no {name!r}; docs/numpy.md lists what records nodes"
            )
        if not callable(found := getattr(self.value, name)):
            return _wrapped(found, self)
        base = self if name in _VIEWS.split() else None
        return lambda *args, **kwargs: _wrapped(
            found(*_unwrapped(args), **_unwrapped(kwargs)), base
        )

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.value.signature}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            "a traced array has no contents until the graph runs, so it cannot steer Python's if,"
            " become a number or go into a plain array; use np.where, np.stack or np.zeros_like"
        )

    __array__ = __bool__ = __float__ = __int__ = _refuse
