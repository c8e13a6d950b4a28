"""Device tensors and allocation counts."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from small_layer import check_layer, layer, numbers

import xgraph as xg
from xgraph import vulkan

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("storage", ["buffer", "texture"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int8", "uint8"])
def test_round_trip(storage, dtype):
    for shape in (), (0, 3), (2, 3, 5, 7), (3, 2, 8):
        array = numbers(shape, dtype)
        tensor = vulkan.upload(array, storage=storage)
        assert (tensor.shape, tensor.dtype, tensor.storage) == (shape, dtype, storage)
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_other_libraries_arrays_keep_their_dtype():
    array = np.int8([1, 2, 3])
    for given in SimpleNamespace(__dlpack__=array.__dlpack__), memoryview(array):
        np.testing.assert_array_equal(vulkan.upload(given).numpy(), array, strict=True)


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_float32_is_not_narrowed(storage):
    array = np.float32([70000, 1 + 2**-23, -np.inf, np.nan, 3e38])
    np.testing.assert_array_equal(vulkan.upload(array, storage=storage), array)


def test_a_texture_keeps_every_float16():
    halves = np.arange(1 << 16, dtype="u2").view("f2").reshape(128, 128, 4)
    assert vulkan.upload(halves, storage="texture").numpy().tobytes() == halves.tobytes()


def test_any_layout_and_more_than_the_staging_buffer_holds():
    array = np.arange(3 << 20, dtype=">i4").reshape(3, -1).T[::-1]
    np.testing.assert_array_equal(vulkan.upload(array).numpy(), array)


def test_results_stay_on_the_device_from_one_session_to_the_next(gpu):
    b = xg.Builder()
    scale = gpu(b.output("y", b.input("x", (5, 16)) * b.input("factor", ())).build())
    x = numbers((5, 16))
    scaled = scale(vulkan.upload(x), 2.0)
    assert isinstance(scaled, vulkan.Tensor)
    check_layer(gpu(layer())(scaled).numpy(), 2 * x)
    check_layer(gpu(layer())(scale(vulkan.upload(x, storage="texture"), 3.0)), 3 * x)
    np.testing.assert_array_equal(scaled, 2 * x)


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_a_binding_sees_new_values(gpu, storage):
    x, y = (vulkan.zeros(shape, storage=storage) for shape in [(3, 16), (3,)])
    session = gpu(layer())
    run = session.bind({"x": x}, {"y": y})
    for rows in 1, 300:
        x.write(numbers((3, 16)) * rows)
        session(numbers((rows, 16)))  # The second makes the session move its memory.
        run()
        check_layer(y.numpy(), numbers((3, 16)) * rows)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: vulkan.upload(np.zeros(2)), "float64"),
        (lambda: vulkan.upload([1.0], "cpu"), "must be 'vulkan'"),
        (lambda: xg.Session(layer(), device="vulkan:one"), "like 'vulkan:1'"),
        (lambda: vulkan.upload([1.0], storage="image"), "'buffer' or 'texture'"),
        (lambda: vulkan.upload([1], storage="texture"), "not int64"),
        (lambda: vulkan.zeros((1, 1 << 20, 1), storage="texture"), "on an axis"),
        (lambda: vulkan.zeros((-1,)), "shape"),
        (lambda: vulkan.zeros(2).write([1, 2, 3]), r"shape \(3,\)"),
        (lambda: vulkan.zeros(1, "int8").write(np.float32([0.5])), "cannot hold"),
        (lambda: xg.Session(layer())(vulkan.zeros((1, 16))), "device tensor"),
        (lambda: xg.Session(layer(), device="vulkan")(vulkan.zeros((1, 15))), "shape"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(xg.Error, match=cause):
        mistake()


def test_memory_returns_to_its_baseline(gpu):
    gc.collect()
    baseline = vulkan.memory_usage()
    session, x, y = gpu(layer()), numbers((9, 16)), np.zeros(9, np.float32)
    run = session.bind({"x": x}, {"y": y})
    run()
    assert vulkan.memory_usage().allocations > baseline.allocations
    session.close()
    assert vulkan.memory_usage() == baseline
    with pytest.raises(xg.Error, match="closed"):
        run()

    gpu(layer())(vulkan.upload(x, storage="texture"))
    gc.collect()
    assert vulkan.memory_usage() == baseline


def test_new_shapes_upload_and_compile_nothing_more(gpu):
    session = gpu(layer())
    pipelines = session.backend.pipelines
    for rows in range(140, 100, -1):
        check_layer(session(numbers((rows, 16))), numbers((rows, 16)))
        if rows == 135:
            gc.collect()
            usage, compiled = vulkan.memory_usage(), len(pipelines)
    assert vulkan.memory_usage() == usage
    assert len(pipelines) <= compiled + 4


def softmax_twice():
    b = xg.Builder()
    return b.output("y", b.input("x", ("rows", 64)).softmax().softmax()).build()


def test_memory_grows_in_steps_and_a_huge_input_s_is_given_back(gpu):
    session, held = gpu(softmax_twice()), set()
    gc.collect()
    for rows in range(128, 500, 4):
        session(numbers((rows, 64)))
        held.add(vulkan.memory_usage().bytes)
    assert len(held) <= 6
    session(np.zeros((80_000, 64), "f4"))
    assert vulkan.memory_usage().bytes > max(held) + (80 << 20)
    for _ in range(20):
        session(numbers((200, 64)))
    assert vulkan.memory_usage().bytes <= max(held)


def test_ranges_reserve_the_memory_of_their_largest_sizes(gpu):
    session = gpu(softmax_twice(), sizes={"rows": (600, 2000)})
    gc.collect()
    reserved = vulkan.memory_usage()
    for rows in 600, 2000, 1111:
        np.testing.assert_allclose(session(numbers((rows, 64))).sum(1), 1, 1e-5)
    assert vulkan.memory_usage() == reserved


def test_intermediates_share_the_arena(gpu):
    b = xg.Builder()
    x = b.input("x", (64, 64))
    for _ in range(20):
        x = x.softmax()
    executable, *_ = gpu(b.output("y", x).build()).prepare({"x": numbers((64, 64))})
    assert executable.arena_size == 2 * 64 * 64 * 4
