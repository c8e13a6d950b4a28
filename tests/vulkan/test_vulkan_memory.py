"""Device tensors, allocation counts and the cache file."""

import gc

import numpy as np
import pytest

import xgraph as xg
from xgraph import vulkan

pytestmark = pytest.mark.usefixtures("gpu")

WEIGHTS = np.random.default_rng(0).standard_normal((8, 16), np.float32)


def numbers(shape, dtype=np.float32):
    return (np.random.default_rng(1).standard_normal(shape) * 40).astype(np.int32).astype(dtype)


def layer(rows="rows", weights=WEIGHTS):
    b = xg.Builder()
    return b.output("y", b.input("x", (rows, 16)).fully_connected(weights).relu().sum(1)).build()


def check_layer(result, x):
    np.testing.assert_allclose(result, np.maximum(x @ WEIGHTS.T, 0).sum(1), 1e-5, 1e-4)


@pytest.mark.parametrize("storage", ["buffer", "texture"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int8", "uint8"])
def test_round_trip(storage, dtype):
    for shape in (), (0, 3), (2, 3, 5, 7), (3, 2, 8):
        array = numbers(shape, dtype)
        tensor = vulkan.upload(array, storage=storage)
        assert (tensor.shape, tensor.dtype, tensor.storage) == (shape, dtype, storage)
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_float32_is_not_narrowed(storage):
    array = np.float32([70000, 1 + 2**-23, -np.inf, np.nan, 3e38])
    np.testing.assert_array_equal(vulkan.upload(array, storage=storage), array)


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
    pipelines = session.backend._workspace.pipelines._compiled
    for rows in range(140, 100, -1):
        check_layer(session(numbers((rows, 16))), numbers((rows, 16)))
        if rows == 135:
            gc.collect()
            usage, compiled = vulkan.memory_usage(), len(pipelines)
    assert vulkan.memory_usage() == usage
    assert len(pipelines) <= compiled + 4


def test_intermediates_share_the_arena(gpu):
    b = xg.Builder()
    x = b.input("x", (64, 64))
    for _ in range(20):
        x = x.softmax()
    executable, *_ = gpu(b.output("y", x).build()).prepare({"x": numbers((64, 64))})
    assert executable.arena_size == 2 * 64 * 64 * 4


def test_a_cache_file_is_filled_then_only_read(gpu, tmp_path):
    path, x = tmp_path / "new" / "cache", numbers((6, 16))
    first = gpu(layer(6), cache=path)
    written = path.stat()
    assert gpu(layer(6), cache=path)(x).tobytes() == first(x).tobytes()
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert list(path.parent.iterdir()) == [path]


def flipped(contents, position):
    return contents[:position] + bytes([contents[position] ^ 4]) + contents[position:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda c: b"",
        lambda c: c[:-1],
        lambda c: flipped(c, 0),
        lambda c: flipped(c, 49),
        lambda c: flipped(c, -1),
    ],
    ids=["empty", "cut", "magic", "count", "data"],
)
def test_a_damaged_cache_is_rebuilt(gpu, tmp_path, damage):
    path, x = tmp_path / "cache", numbers((6, 16))
    expected = gpu(layer(6), cache=path)(x)
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert gpu(layer(6), cache=path)(x).tobytes() == expected.tobytes()
    assert path.read_bytes() != damaged


@pytest.mark.parametrize("other", ["device", "version", "graph"])
def test_a_stale_cache_is_rebuilt(gpu, pretend, monkeypatch, tmp_path, other):
    path, x = tmp_path / "cache", numbers((6, 16))
    gpu(layer(7 if other == "graph" else 6), cache=path)
    stale = path.read_bytes()
    if other == "device":
        pretend(identity="another")
    elif other == "version":
        monkeypatch.setattr(xg, "__version__", "0")
    check_layer(gpu(layer(6), cache=path)(x), x)
    assert path.read_bytes() != stale


def test_a_cache_that_cannot_be_written_is_passed_over(gpu, tmp_path):
    (tmp_path / "file").touch()
    for path in tmp_path, tmp_path / "file" / "cache":
        check_layer(gpu(layer(6), cache=path)(numbers((6, 16))), numbers((6, 16)))


def test_the_default_cache_stays_within_its_size(gpu, monkeypatch, tmp_path):
    from xgraph.vulkan import pipelines

    monkeypatch.setattr(pipelines.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(pipelines, "_BARE_HEADER_BYTES", 0)  # Lavapipe has nothing to store.
    gpu(layer(6))
    (first,) = tmp_path.rglob("*.pipelines")
    monkeypatch.setattr(pipelines, "_FOLDER_BYTES", first.stat().st_size * 3 // 2)
    gpu(layer(7))
    (second,) = tmp_path.rglob("*.pipelines")
    assert second != first


def test_a_cache_path_never_overwrites_another_kind_of_file(gpu, tmp_path):
    layer(6).save(path := tmp_path / "model.xg")
    with pytest.raises(xg.Error, match="not a cache"):
        gpu(layer(6), cache=path)
    assert xg.load(path) == layer(6)
