"""NumPy's functions on values and in traced functions, against NumPy itself."""

import numpy as np
import pytest

import xgraph as xg
from xgraph.numpy_api.functions import FUNCTIONS
from xgraph.numpy_api.promotion import held
from xgraph.numpy_api.ufuncs import UFUNCS

RNG = np.random.default_rng(0)
SPECIAL = [0, -0.0, 1e-7, -1e-7, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, 30]
ARRAYS = {
    "x": RNG.standard_normal((5, 4), np.float32),
    "y": RNG.standard_normal((4, 3), np.float32),
    "v": RNG.standard_normal(4, np.float32),
    "t": RNG.standard_normal((5, 4, 4), np.float32),
    "i": RNG.integers(-3, 9, (5, 4), np.int32),
    "k": np.array([2, 0, 3, 2]),
    "m": RNG.random((5, 4)) < 0.5,
}
SHAPES = {"x": ("n", 4), "t": ("n", 4, 4), "i": ("n", 4), "m": ("n", 4)}

#: Each line is an expression in NumPy. Together they reach every function.
EXPRESSIONS = """
    np.any(m, 0), np.all(i, axis=1, keepdims=True), np.count_nonzero(i, axis=0), np.ptp(x, 1)
    np.sum(x), np.sum(m, 0), np.sum(i, dtype=np.int32), np.prod(i, 1), np.mean(i, (0, 1))
    np.max(x, 0), np.min(i), np.amax(m, 1), np.amin(x, 1), np.argmax(x), np.argmin(i, 1)
    np.var(x + 1000, 0), np.std(x, axis=1, ddof=1, keepdims=True), np.var(i), np.cumsum(i, 0)
    np.average(x, 1, v * v), np.average(x), np.median(x, 0), np.median(t, (0, 2), keepdims=True)
    [np.linalg.norm(x, o, 1) for o in (None, 0, 1, 2, 3, np.inf, -np.inf)], np.linalg.norm(t)
    [np.linalg.norm(t, o, (2, 1), True) for o in ("fro", 1, -1, np.inf, -np.inf)]
    np.sort(x, 0), np.argsort(i, kind="stable"), np.unique(i, return_counts=True), np.unique(k)
    np.nonzero(m), np.flatnonzero(i), np.compress(k > 0, x, 1), np.where(m), np.bincount(k)
    np.bincount(k, v, minlength=6), np.where(m, x, 0), np.where(i, 1, 0.5), np.where(m, i, x)
    np.select([x > 1, m], [i, x], -1), np.clip(x, -0.5, v), np.clip(i, 0, None), np.clip(i, 0.5, 2)
    np.round(x * 100), np.round(x, 2), np.around(x * 100, -1), np.round(i * 5, -1), np.round(i)
    np.nan_to_num(np.log(x)), np.nan_to_num(np.divide(x, m), posinf=7), np.isclose(x, x + i * 1e-5)
    np.astype(x * 3, np.int32), np.copy(x), np.reshape(x, (2, -1)), np.ravel(t), np.transpose(t)
    np.transpose(t, (1, 0, 2)), np.swapaxes(t, 0, 1), np.moveaxis(t, (0, 1), (2, 0))
    np.squeeze(np.expand_dims(v, (0, 2)), 0), np.atleast_1d(np.sum(x)), np.atleast_2d(v)
    np.broadcast_to(v, (2, 4)), np.broadcast_arrays(v, x), np.meshgrid(v, k[:2]), np.tile(x, 2)
    np.flip(x), np.fliplr(x), np.flipud(x), np.roll(x, 3), np.roll(t, (-1, 9), (0, 2))
    np.repeat(x, 2), np.repeat(x, 3, 0), np.repeat(x, [1, 0, 2, 3], 1), np.repeat(v, k)
    np.concatenate([x, i]), np.concatenate((x, v), None), np.stack([m, i], -1), np.vstack([v, x])
    np.hstack([v, 1.5, k]), np.hstack([x, i]), np.column_stack([v, y]), np.split(x, [1, 3], 1)
    np.pad(x, 1), np.pad(i, ((0, 1), (2, 0)), constant_values=5), np.pad(v, 2, "reflect")
    np.take(x, k, 1), np.take_along_axis(x, np.argsort(x, 1), 1), t[k, :, k], t[k[:, None], k]
    np.tril(x), np.triu(t, 1), np.tril(i, -1), np.triu(v), np.diagonal(t, -1, 2, 0), np.trace(x, 1)
    np.diag(v, 1), np.diag(v, -2), np.diag(x), np.diff(x, 2, 0), np.diff(m)
    np.dot(x, y), np.dot(v, t), np.dot(2, x), np.dot(i, k), np.inner(x, t), np.outer(v, i)
    np.tensordot(t, x, 0)[0], np.tensordot(t, y, 1), np.tensordot(t, x, ([0, 2], [0, 1]))
    np.einsum("ij,jk", x, y), np.einsum("nii->ni", t), np.einsum("...j,...j->...", x, x)
    np.einsum("ni,nij,jk,k", x, t, y, v[:3]), np.einsum("i,j", v, k), np.einsum("ij->", x)
    np.convolve(v, y[:, 0]), np.convolve(np.ravel(x), v, "same"), np.convolve(k, [1, 2], "valid")
    np.lib.stride_tricks.sliding_window_view(x, (2, 3)), np.shape(v)[0] + np.ndim(x) + v
    np.zeros_like(x), np.ones_like(i), np.full_like(i, 2.5), np.empty_like(x).sum(0) * 0 > 1
    np.zeros((3, 2), like=x), np.ones(2, int, like=x), np.full(2, 1.5, like=x)
    np.eye(x.shape[0], 3, 1, like=x), np.arange(4, like=x), np.empty(0, like=x)
    np.arange(0.5, 3, like=x), np.add.reduce(x), np.maximum.reduce(x, 1), np.add.accumulate(x)
    np.subtract.outer(v, x), np.exp(i), np.multiply(x, m), np.add(m, m), np.add(i, 1, dtype=float)
    np.matmul(i, k), np.vecdot(x, v), np.maximum(np.linspace(0, 1, 4), x), np.floor(i), len(v) * v
    np.size(v) * v, np.tri(x.shape[0], 3, -1, like=x), np.allclose(x, x), np.sinc(x), np.sinc(i)
    np.cumprod(x, 0), np.cumprod(i, 1), np.cumprod(v), np.multiply.accumulate(x, 1)
    np.maximum.accumulate(x), np.minimum.accumulate(np.log(t), 2), np.maximum.accumulate(m)
    np.quantile(x, [0, 0.3, 1], 0), np.percentile(i, 95), np.percentile(t, [[5]], 1, keepdims=True)
    np.median(np.log(x), 1), np.partition(x, 0, 0)[0], np.argpartition(x, 3)[:, 3], np.argwhere(m)
    np.searchsorted(np.sort(k), i), np.searchsorted(np.sort(np.log(v)), np.log(x), "right")
    np.digitize(x, [-1, 0, 1]), np.digitize(i, [5, 2, 0], True), np.isin(i, k), np.isin(m, [True])
    np.isin(k, i, invert=True), np.interp(x, [-1, 0, 1], v[:3]), np.interp(i, [0, 3], [1, 2], 7, 8)
    np.histogram(x), np.histogram(i, [0, 2, 3]), np.histogram(x, 4, (-1, 1), weights=x)
    np.unravel_index(np.argmax(t), t.shape), np.unravel_index(k, (2, 2)), np.polyval([1, 2, 3], x)
    np.nansum(np.log(x), 0), np.nanprod(np.log(x)), np.nanmean(np.log(x), 1), np.nanmax(i)
    np.nanvar(np.log(x), 1, ddof=1), np.nanstd(np.log(x)), np.nanmin(np.log(x), 1, keepdims=True)
    np.cov(x), np.cov(x, rowvar=False, ddof=0), np.cov(v), np.corrcoef(v, k), np.corrcoef(x.T)
    np.gradient(x), np.gradient(i, 0.5, axis=0), np.gradient(t, 2, 3, axis=(2, 0))
    np.trapezoid(x), np.trapezoid(i, dx=0.5, axis=0), np.trapezoid(x, v), np.trapezoid(x, i, axis=0)
    np.cross(y, v[:3]), np.linalg.cross(y.T, y.T[::-1], axis=0), np.rot90(x)
    np.array_split(x, 3), np.array_split(v, [1]), np.hsplit(x, 2), np.vsplit(y, [1])
    np.dstack([v, k]), np.append(x, 1), np.append(x, i, 1), np.dstack([x, i])
    np.rot90(t, -1, (2, 0)), np.diff(x, prepend=0), np.diff(i, 2, 0, append=x)
    np.sum(x, 0, where=m), np.prod(i, where=m), np.mean(x, 1, where=m), np.mean(i, where=k > 0)
""".strip().splitlines()


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for part in tree for leaf in leaves(part)]
    return [tree]


def assert_same(results, expected, **tolerance):
    for actual, wanted in zip(leaves(results), map(np.asarray, leaves(expected)), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, held(wanted.dtype))
        np.testing.assert_allclose(actual, wanted, **(tolerance or {"rtol": 1e-4, "atol": 1e-5}))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["fixed", "dynamic", "traced"])
@pytest.mark.parametrize("line", EXPRESSIONS, ids=lambda line: line.split("(")[0].strip(" ["))
def test_function(line, kind):
    def function(**arrays):
        return leaves(eval(line.strip(), {"np": np, **arrays}))

    if kind == "traced":
        graph = xg.trace(
            function, **{n: (SHAPES.get(n, a.shape), a.dtype) for n, a in ARRAYS.items()}
        )
    else:
        b, shapes = xg.Builder(), SHAPES if kind == "dynamic" else {}
        values = {n: b.input(n, shapes.get(n, a.shape), a.dtype) for n, a in ARRAYS.items()}
        # Only a traced function's operators promote.
        line = line.replace("i * 1e-5", "np.multiply(i, 1e-5)")
        for position, result in enumerate(function(**values)):
            b.output(f"y{position}", result)
        graph = b.build()
    device = "reference" if kind == "fixed" else "cpu"
    assert_same(xg.Session(graph, device=device)(*ARRAYS.values()), function(**ARRAYS))


@pytest.mark.parametrize("scale", [1, 2**56, 0.5])
def test_searches_in_long_tables(scale):
    def search(x, table):
        ordered = np.sort(table)
        return np.isin(x, table), *(np.searchsorted(ordered, x, side) for side in ("left", "right"))

    dtype = np.float32 if scale == 0.5 else np.int64
    x, members = (RNG.integers(-127, 127, (2, 200)) * scale).astype(dtype)
    x[:2] = (np.nan, np.inf) if scale == 0.5 else (-(2**63), 2**63 - 1)
    session = xg.Session(xg.trace(search, x=x, table=(("n",), dtype)))
    for count in 0, 64, 77:
        assert_same(session(x, members[:count]), search(x, members[:count]))
    for table in members[:33], np.r_[members, x[:2]]:
        graph = xg.trace(lambda x, table=table: search(x, table), x=x)
        assert_same(xg.Session(graph)(x), search(x, table))


def test_the_expressions_reach_every_function():
    assert all(f".{function.__name__}(" in "".join(EXPRESSIONS) for function in FUNCTIONS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_every_ufunc(dtype):
    x = np.array(SPECIAL if dtype == np.float32 else [0, 1, 2, 3, 7, 1]).astype(dtype)
    cases = {}
    for name in UFUNCS.keys() & dir(np):
        ufunc = getattr(np, name)
        if not ufunc.signature and f"{np.dtype(dtype).char * ufunc.nin}->" in " ".join(ufunc.types):
            cases[name] = lambda x, ufunc=ufunc: ufunc(*[x, x[:, None]][: ufunc.nin])
    if dtype != np.float32:
        cases.pop("reciprocal", None)  # It is refused for integers.
    for name, function in sorted(cases.items()):
        results = xg.Session(xg.trace(function, x=x))(x)
        try:
            assert_same(results, function(x), rtol=2e-6, atol=0)
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")


def _writes(x):
    out = np.zeros_like(x)
    inner = out[1:-1]
    inner += x[2:] - x[:-2]
    out[0, 0] = x.sum()
    out[out < -1] = 0
    x = x.copy()
    x[:, 1] *= 2
    np.add.at(out, [0, 0, 3], x[:3])
    np.maximum(out, x, out=x)
    total = x.mean()
    before = total
    total += 1
    return {"out": out, "inner": inner, "x": x * (x > 0) / 2, "total": total - before}


def test_a_traced_function_may_write_to_arrays():
    results = xg.Session(xg.trace(_writes, x=("n", 4))).run({"x": ARRAYS["x"]})
    expected = _writes(ARRAYS["x"])
    assert list(results) == list(expected)
    assert_same(list(results.values()), list(expected.values()))


def _aliases(x):
    y = x * 1
    row = y[x[:, 0].argmax()]
    row += 1
    same = y.astype(np.float32, copy=False)
    same *= 2
    y[1].sort()
    y[2, 1:].fill(7)
    np.fill_diagonal(y, -1)
    return y, row, np.divide(1, x, out=np.zeros_like(x), where=x > 0)


def _size_as_number(x):
    n = x.shape[0]
    total = x.sum(0)
    total /= n
    part = x[: np.int64(2) * n // 3]
    return (
        (total, x / (n - 1), n * x, x.sum() / x.size, part, np.where(n > 2, x, 0)),
        (x / np.sqrt(n), x * n**-0.5, 1 / n + x, n / 2 * x, 0.5 * n - x, np.arange(4) * n),
    )


@pytest.mark.parametrize("function", [_aliases, _size_as_number])
def test_a_traced_function_means_what_it_does_in_numpy(function):
    session = xg.Session(xg.trace(lambda x: leaves(function(x)), x=("n", 4)))
    assert_same(session(ARRAYS["x"]), function(ARRAYS["x"]))


@pytest.mark.parametrize(
    "use", [np.arange, np.zeros, np.eye, range, float, lambda n: np.prod((n, 3))]
)
def test_a_size_that_cannot_be_a_number_says_so(use):
    with pytest.raises(xg.Error, match="like=x"):
        xg.trace(lambda x: use(x.shape[0]), x=("n",))


def test_a_traced_function_may_call_a_graph():
    inner = xg.trace(lambda x: (x.sum(1), x > 0), x=("rows", 4))

    def outer(x):
        sums, positive = inner(x * 2)
        return sums[:, None] * positive

    x = ARRAYS["x"]
    assert_same(xg.Session(xg.trace(outer, x=("n", 4)))(x), 2 * x.sum(1)[:, None] * (x > 0))


def _stale(x):
    flat = x.reshape(-1)
    x += 1
    return flat


def _into_array(x):
    total = np.zeros(3)
    total += x
    return total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.linalg.svd, "no np.linalg.svd"),
        (np.spacing, "no np.spacing"),
        (np.subtract.accumulate, "no np.subtract.accumulate"),
        (lambda x: np.sum(x, initial=1), "np.sum .* 'initial'"),
        (lambda x: x if x.sum() > 0 else -x, "np.where"),
        (np.asarray, "no contents"),
        (lambda x: x.reshape(3, 1, order="C").reshape(-1, order="F"), r"np.reshape .* 'order'"),
        (lambda x: x.softmax(dim=0), r"softmax\(float32\[3\]\): .* 'dim'; its parameters .* axis"),
        (lambda x: x.rfft().imag, "no complex dtype"),
        (lambda x: x.tolist(), "no 'tolist'"),
        (lambda x: np.einsum("ii->i", np.outer(x, x)).fill(0), "only a slice"),
        (_stale, "written after a view"),
        (_into_array, "np.zeros_like"),
        (lambda x: None, "must return"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(xg.Error, match=message):
        xg.trace(lambda x: function(x), x=(3,))


def test_inputs_are_examples_or_shapes():
    graph = xg.trace(lambda a, b, c: a[b] * c, a=np.ones(3, np.float16), b=(("n",), int), c=2.0)
    assert [port.value.signature for port in graph.inputs] == [
        "float16[3]",
        "int64[n]",
        "float32[]",
    ]
    with pytest.raises(xg.Error, match="'x' cannot be float64"):
        xg.trace(np.exp, x=np.ones(3))


def test_the_builder_makes_filled_values():
    b = xg.Builder()
    n = b.input("x", ("n",)).shape[0]
    made = b.zeros((n, 2)), b.ones(n, np.int32), b.full((2,), n), b.eye(n, k=-1)
    for position, value in enumerate([*made, b.einsum("ij,kj", made[3], made[3])]):
        b.output(str(position), value)
    eye = np.eye(3, k=-1)
    expected = np.zeros((3, 2)), np.ones(3, np.int32), np.full(2, 3), eye, eye @ eye.T
    assert_same(xg.Session(b.build())(np.ones(3, np.float32)), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint8])
def test_widened_integers_compare_with_constants(dtype, device):
    def function(x):
        wide = x.astype(np.int64)
        tests = np.less, np.less_equal, np.equal
        return [wide, *(test(*pair) for test in tests for pair in ((wide, 2), (2, wide)))]

    x = np.array([np.iinfo(dtype).min, 0, 2, 3, np.iinfo(dtype).max], dtype)
    assert_same(device(xg.trace(function, x=x))(x), function(x))
