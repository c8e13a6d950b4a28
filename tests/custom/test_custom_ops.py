"""Users' own kernels, against NumPy."""

import ctypes
import functools
import gc
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from devices import Device

import xgraph as xg
from xgraph.ir.node import CUSTOM_PREFIX, OPS
from xgraph.runtime.programs import ProgramBackend
from xgraph.shadergen import Generator, find_compiler

HERE = Path(__file__).parent
SIGNATURE = "(void **, int64_t *, double *, int64_t, int64_t)"
pytestmark = pytest.mark.skipif(
    not (find_compiler() and shutil.which("cc")), reason="needs cc, and glslang or glslc"
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("custom") / "kernels.so"
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", HERE / "kernels.c", "-o", path], check=True)
    return ctypes.CDLL(path)


@pytest.fixture(autouse=True)
def unregister():
    yield
    forget()


@pytest.fixture(params=["cpu", "vulkan"])
def target(request):
    if request.param == "vulkan":
        Device("vulkan", "vulkan").require()
    return request.param


@pytest.fixture
def define(library):
    def define(name="affine", kernel="affine", **changes):
        arguments = {
            "shape": lambda x, scale, shift: x,
            "reference": lambda x, scale, shift: x * scale + shift,
            "attributes": {"scale": float, "shift": int},
            "cpu": library[kernel],
            "vulkan": spirv(kernel),
        }
        return xg.custom_op(name, **arguments | changes)

    return define


@pytest.fixture
def kept(library):
    return xg.custom_op(
        "kept",
        shape=lambda x, keep: [(x * keep.astype(x.dtype)).sum(-1), (x.shape[:-1], np.int32)],
        reference=lambda x, keep: (x @ (keep != 0), np.full(x.shape[:-1], np.count_nonzero(keep))),
        dtypes=(np.float32, np.int32),
        sizes=lambda x, keep: x.shape[-1],
        cpu=library.kept,
        vulkan=spirv("kept"),
    )


def forget():
    for name in [name for name in OPS if name.startswith(CUSTOM_PREFIX)]:
        del OPS[name]


@functools.cache
def spirv(name):
    return Generator(HERE).spirv(name)


def graph_of(function, *shapes, dtypes=(np.float32, np.int32)):
    b = xg.Builder()
    results = function(*map(b.input, "xz", shapes, dtypes))
    for position, result in enumerate(results if isinstance(results, tuple) else [results]):
        b.output(f"y{position}", result)
    return b.build()


def affine_graph(op, shape=("n",)):
    return graph_of(lambda x: op(x, scale=0.5, shift=-3), shape)


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_kernel_gets_dense_operands_of_any_size(define, target, optimize):
    def compute(x, op, np):
        turned, part = op(x.T[::-1], scale=2, shift=1).T, op(x[:, 1:] + 1, scale=-0.5, shift=0)
        return op(np.concatenate([turned, part], 1).reshape(-1), scale=1, shift=-2)

    op = define()
    graph = graph_of(lambda x: compute(x, op, xg.Builder()), ("n", 5))
    session = xg.Session(graph, device=target, optimize=optimize)
    for rows in 3, 0, 1, 700:
        expected = compute(numbers(rows, 5), lambda x, scale, shift: x * scale + shift, np)
        np.testing.assert_array_equal(session(numbers(rows, 5)), expected)


def test_a_kernel_keeps_its_dtypes_between_narrowed_products(define, target):
    op, weights = define(), numbers(32, 32) / 8

    def compute(x):
        first = op(x.astype(np.float32), scale=0.5, shift=0)
        return op(first @ weights, scale=0.25, shift=1) @ np.eye(32, dtype=np.float32)

    precision = "float16" if target == "vulkan" else "bfloat16"
    graph, x = graph_of(compute, (40, 32), dtypes=[np.float16]), numbers(40, 32)
    result = xg.Session(graph, device=target, precision=precision)(x.astype(np.float16))
    np.testing.assert_allclose(result, x * 0.5 @ weights * 0.25 + 1, rtol=1e-2, atol=1e-2)


def test_several_outputs_come_from_one_call(kept, target):
    graph = graph_of(kept, ("rows", "columns"), ("columns",))
    session, reference = (xg.Session(graph, device=device) for device in (target, "reference"))
    for rows, columns in (2, 0), (0, 3), (70, 9):
        feeds = {"x": numbers(rows, columns), "z": np.arange(columns, dtype=np.int32) % 3}
        for results in session.run(feeds), reference.run(feeds):
            np.testing.assert_array_equal(results["y0"], feeds["x"][:, feeds["z"] > 0].sum(1))
            np.testing.assert_array_equal(results["y1"], [np.sum(feeds["z"] > 0)] * rows)
    assert [step.kernel for step in session.plan(feeds).steps].count("custom_kept") == 1


def test_an_output_may_be_unused_and_an_operand_constant(kept, target):
    graph = graph_of(lambda x: kept(x, [1, 0, 1])[1], (4, 3))
    np.testing.assert_array_equal(xg.Session(graph, device=target)(numbers(4, 3)), [2] * 4)


def test_kernels_run_in_loops_and_branches_and_on_found_sizes(define, target):
    op, other, b = define(), define("other", "negate"), xg.Builder()
    x = b.input("x", ("n",))
    grown = b.while_loop(lambda v: v.sum() < 100, lambda v: op(v, scale=2, shift=1), x[x > 0])
    b.output("y", b.cond(x[0] > 0, lambda: other(grown, scale=0, shift=0), lambda: grown))
    session = xg.Session(b.build(), device=target)
    np.testing.assert_array_equal(session(np.float32([1, -1, 2])), [-63, -95])
    np.testing.assert_array_equal(session(np.float32([-1, 30])), [123])


def test_a_traced_function_may_call_an_op(define):
    op = define()
    graph = xg.trace(lambda x: op(x / 2, scale=4, shift=1) * (x > 0), x=("n",))
    np.testing.assert_array_equal(xg.Session(graph)(np.float32([1, -1, 2])), [3, 0, 5])


def test_the_pool_shares_out_the_items(library):
    op = xg.custom_op(
        "thread_ids",
        shape=lambda x: (x.shape, np.int64),
        reference=lambda x: x.astype(np.int64),
        flops=lambda x: 200_000 * x.size,
        cpu=library.thread_ids,
    )
    session = xg.Session(graph_of(op, (64,)), threads=2)
    assert any(len(set(session(numbers(64)))) == 2 for _ in range(200))


def test_a_dispatch_may_have_several_rows(define, target):
    graph = affine_graph(define(flops=lambda x, **_: 10**12))
    np.testing.assert_array_equal(xg.Session(graph, device=target)(x := numbers(999)), x / 2 - 3)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_shader_may_read_a_texture(dtype, tmp_path):
    Device("vulkan", "vulkan").require()
    rules = {"shape": lambda x: (x.shape[:-1], np.float32), "reference": lambda x: x.sum(-1) * 1.0}
    op = xg.custom_op("texels", **rules, dtypes=dtype, vulkan=spirv(f"texels_{dtype}"))
    graph = graph_of(lambda x: op(x) * op(x + x), (2, "height", 5, 3), dtypes=[dtype])
    for _ in "compiled", "from the cache":
        with xg.Session(graph, device="vulkan", cache=tmp_path / "cache") as session:
            for x in numbers(2, 4, 5, 3), numbers(2, 0, 5, 3), numbers(2, 7, 5, 3):
                np.testing.assert_array_equal(session(x.astype(dtype)), 2 * x.sum(-1) ** 2)
    other = xg.custom_op("other", **rules, dtypes=np.uint8, vulkan=spirv(f"texels_{dtype}"))
    with pytest.raises(xg.Error, match=f"image holds {dtype}, not uint8"):
        other(np.zeros((1, 1, 4), np.uint8))


def test_a_failure_names_its_op_and_does_not_last(define, target):
    first, second = define("first", "negate"), define("second")
    graph = graph_of(lambda x: second(first(x, scale=0, shift=0), scale=1, shift=0), ("n",))
    session = xg.Session(graph, device=target)
    with pytest.raises(xg.Error, match="the kernel of custom_second failed with status -7"):
        session(np.float32([1, -666]))
    np.testing.assert_array_equal(session(np.float32([1, 666])), [-1, -666])


def test_the_tools_take_custom_ops(define, target):
    op = define(flops=lambda x, **_: 2 * x.size)
    graph = affine_graph(op, (50,))
    session = xg.Session(graph, device=target)
    assert xg.bench(graph, device=target, seconds=0.01)[0].seconds > 0
    assert "custom_affine" in str(session.profile({"x": numbers(50)}))
    assert [step.flops for step in session.plan({"x": numbers(50)}).steps] == [100]
    assert not xg.compare(graph, device=target)
    found = xg.compare(affine_graph(define("wrong", "negate"), (50,)), device=target)
    assert found.first.node.startswith("custom_wrong") and found.first.kind == "departs"
    changed = graph_of(lambda x: op(x, scale=0.25, shift=-3), (50,))
    assert not xg.diff(graph, graph) and "scale" in str(xg.diff(graph, changed))


def test_quantizing_leaves_a_custom_op_its_floats(define):
    op, weights = define(), numbers(64, 64) / 9
    graph = graph_of(
        lambda x: op(x.fully_connected(weights), scale=2, shift=0).fully_connected(weights), (4, 64)
    )
    x = numbers(4, 64)
    result = xg.Session(xg.quantize(graph, "int8", calibration=[{"x": x}]))(x)
    expected = 2 * x @ weights.T @ weights.T
    assert np.abs(result - expected).max() < 0.05 * np.abs(expected).max()


@pytest.mark.parametrize("suffix", [".xg", ".xgt"])
def test_files_hold_only_the_name(define, tmp_path, suffix):
    graph, path = affine_graph(define()), tmp_path / f"graph{suffix}"
    graph.save(path)
    pickled = pickle.dumps(xg.Session(graph))
    assert spirv("affine")[:20] not in path.read_bytes()
    forget()
    for load in lambda: xg.load(path), lambda: pickle.loads(pickled):
        with pytest.raises(xg.Error, match="the custom op 'affine' is not registered"):
            load()
    define(reference=lambda *arrays, **_: pytest.fail("loading ran the reference"))
    for session in xg.Session(xg.load(path)), pickle.loads(pickled):
        np.testing.assert_array_equal(session(numbers(4)), numbers(4) / 2 - 3)


def test_a_cache_follows_the_kernel_and_holds_no_address(define, target, tmp_path, monkeypatch):
    path, x = tmp_path / "cache", numbers(6)

    def run(*arguments, **changes):
        graph = affine_graph(define("affine", *arguments, replace=True, **changes))
        with xg.Session(graph, device=target, cache=path) as session:
            return session(x)

    np.testing.assert_array_equal(run(), x / 2 - 3)
    address = OPS["custom_affine"].custom.cpu
    assert address.to_bytes(8, "little") not in path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(ProgramBackend, "_build", lambda *_: pytest.fail("it compiled again"))
        np.testing.assert_array_equal(run(), x / 2 - 3)
    np.testing.assert_array_equal(run("negate"), -x)
    if target == "cpu":
        for shift in 1, 2:
            result = run(sizes=lambda x, shift, scale, by=shift: by, vulkan=None)
            np.testing.assert_array_equal(result, x / 2 + shift)


def test_a_session_keeps_the_kernel_that_it_was_made_with(define):
    old = define()
    session = xg.Session(affine_graph(old))
    define(kernel="negate", replace=True)
    np.testing.assert_array_equal(session(numbers(3)), numbers(3) / 2 - 3)
    with pytest.raises(xg.Error, match="custom_affine has been replaced"):
        affine_graph(old)


def test_a_device_needs_its_kernel(define, target):
    with pytest.raises(xg.Error, match=f"custom_affine has no kernel .* give {target}="):
        xg.Session(affine_graph(define(**{target: None})), device=target)


def test_cffi_functions_outlive_their_library(define, library, tmp_path):
    ffi = pytest.importorskip("cffi").FFI()
    ffi.cdef(f"int32_t affine{SIGNATURE};")
    op = define(cpu=ffi.dlopen(shutil.copy(library._name, str(tmp_path / "copy.so"))).affine)
    del ffi
    gc.collect()
    np.testing.assert_array_equal(xg.Session(affine_graph(op))(numbers(5)), numbers(5) / 2 - 3)


def test_numba_functions_run(define):
    numba = pytest.importorskip("numba")

    @numba.cfunc("int32(CPointer(voidptr), CPointer(int64), CPointer(float64), int64, int64)")
    def affine(tensors, integers, floats, first, end):
        x, y = numba.carray(tensors[0], end, np.float32), numba.carray(tensors[1], end, np.float32)
        for i in range(first, end):
            y[i] = x[i] * floats[0] + integers[0]
        return 0

    session = xg.Session(affine_graph(define(cpu=affine)))
    np.testing.assert_array_equal(session(numbers(5)), numbers(5) / 2 - 3)


BAD = {
    "letter, then": {"name": "a b"},
    "must be a function of the operands": {"shape": (3, 4)},
    "must be a C function": {"cpu": print},
    "is a null pointer": {"cpu": ctypes.CFUNCTYPE(ctypes.c_int32)()},
    r"must take \(tensors": {"cpu": ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int)(abs)},
    "must be the bytes of": {"vulkan": "shader.spv"},
    "is not SPIR-V": {"vulkan": b"#version 450"},
    "cannot be called 'quant'": {"attributes": {"quant": int}},
    "must be int, float or bool": {"attributes": {"mode": str}},
    "it takes attributes": {"attributes": {"scale": float}},
    "must be an integer": {"attributes": {"scale": int, "shift": int}},
    r"kernels take float16, not float32\[n\]": {"dtypes": np.float16},
    "cannot take 1 operands": {"dtypes": [np.float32] * 2},
    "shape= raised TypeError": {"shape": lambda x: x},
    "must give a value, a pair": {"shape": lambda x, **_: x.shape},
    "'m', which no operand has": {"shape": lambda x, **_: (("m",), x.dtype)},
    "at most 10 tensors": {"shape": lambda x, **_: [x] * 10},
    "must not be negative": {"items": lambda x, **_: -1},
    "must be these 40 bytes": {"sizes": lambda x, **_: x.shape},
    r"gives float32\[4\], but the reference gives float32\[3\]": {
        "reference": lambda x, **_: x[1:]
    },
    "but the reference gives bool": {"reference": lambda x, **_: x > 0},
    "read-only": {"reference": lambda x, **_: np.negative(x, out=x)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_definitions_are_refused(define, message):
    with pytest.raises(xg.Error, match=message):
        xg.Session(affine_graph(define(**BAD[message])), device="reference")(numbers(4))


def test_bad_shaders_and_taken_names_are_refused(define):
    for name, message in ("binding", "binding 0"), ("one_row", "rows"), ("double", "Float64"):
        with pytest.raises(xg.Error, match=message):
            define(vulkan=spirv(name))
    for length in range(4, len(spirv("affine"))):
        with pytest.raises(xg.Error, match="damaged"):
            define(vulkan=spirv("affine")[:length])
    define()
    with pytest.raises(xg.Error, match="this name is taken"):
        define()
