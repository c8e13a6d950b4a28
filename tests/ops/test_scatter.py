"""`x.at[...]` against NumPy's assignment and `ufunc.at`, bit for bit."""

import random

import ml_dtypes
import numpy as np
import pytest
from devices import CPUS

import xgraph as xg

UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
METHODS = ["set", *UFUNCS]
DTYPES = ["float32", "float16", ml_dtypes.bfloat16, "int64", "int32", "int8", "uint8", "bool"]


def expected(x, key, updates, method):
    result = x.copy()
    if method == "set":
        places = np.arange(x.size).reshape(x.shape)[key]
        for place, update in np.broadcast(places, np.arange(updates.size).reshape(updates.shape)):
            result.flat[place] = updates.flat[update]
    else:
        places = np.asarray(np.arange(x.size).reshape(x.shape)[key])
        spread = np.broadcast_to(updates, places.shape)
        with np.errstate(all="ignore"):
            UFUNCS[method].at(result.reshape(-1), places.ravel(), spread.ravel())
    return result


def numbers(rng, shape, dtype):
    if np.dtype(dtype).kind in "iub":
        return np.asarray(rng.integers(*(0, 2) if dtype == "bool" else (-200, 200), shape)).astype(
            dtype
        )
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def random_key(pick, rng, shape):
    index_shape = pick([(), (1,), (7,), (2, 3)])
    slices = [slice(None)] * 3 + [slice(1, None), slice(None, None, -2), slice(-3, -1), slice(2, 2)]
    key = []
    for size in shape:
        own_shape = pick([index_shape, index_shape, index_shape[1:]])
        array = np.asarray(rng.integers(-size, size, own_shape, pick(["int32", "int64"])))
        key += [None] * pick([0, 0, 0, 0, 0, 1]) + [
            pick([pick(slices), pick(slices), array, array, -1])
        ]
    whole = [i for i, k in enumerate(key) if isinstance(k, slice) and k == slice(None)]
    if whole and pick([True, False]):
        key[pick(whole)] = ...
    return tuple(key)


@pytest.mark.parametrize("seed", range(12))
def test_random_keys(device, seed):
    pick, rng, b = random.Random(seed).choice, np.random.default_rng(seed), xg.Builder()
    arrays, wanted = {}, {}

    def fed(array, dynamic=False):
        name = f"x{len(arrays)}"
        arrays[name] = array
        shape = [f"{name}_{i}" if dynamic else size for i, size in enumerate(array.shape)]
        return b.input(name, shape, array.dtype)

    for case in range(2 if device.sampled else 10):
        shape, dtype = [pick([1, 3, 4, 19]) for _ in range(pick(range(5)))], pick(DTYPES)
        method = pick(["set", "max", "min"] if dtype == "bool" else METHODS)
        x, key = numbers(rng, shape, dtype), random_key(pick, rng, shape)
        chosen = x[key].shape
        updates = numbers(rng, pick([chosen, chosen, chosen[1:], ()]), dtype)
        value = fed(x, dynamic=not updates.ndim)
        live = tuple(fed(k) if isinstance(k, np.ndarray) and pick([0, 1, 1]) else k for k in key)
        b.output(f"get{case}", value[live])
        b.output(f"{method}{case}", getattr(value.at[live], method)(fed(updates)))
        wanted |= {f"get{case}": x[key], f"{method}{case}": expected(x, key, updates, method)}
    results = device(b.build()).run(arrays)
    for name, array in wanted.items():
        assert results[name].shape == array.shape, name
        assert results[name].tobytes() == array.tobytes(), name


@pytest.mark.parametrize("method", METHODS)
def test_many_duplicates_apply_in_order(device, method):
    b, rng = xg.Builder(), np.random.default_rng(0)
    x, indices = b.input("x", ("rows", 3)), b.input("i", ("n",), np.int32)
    result = getattr(x.at[indices], method)(b.input("v", ("n", 3)))
    session = device(b.output("y", result).build())
    for rows, count in [
        (5, 0),
        (5, 1),
        (4, 6),
        (9, 7),
        (300, 700),
        (2, 70_000 * (method == "add")),
    ]:
        x, indices = numbers(rng, (rows, 3), "float32"), rng.integers(-rows, rows, count, np.int32)
        updates = numbers(rng, (count, 3), "float32") / 8 + (method == "multiply")
        wanted = expected(x, indices, updates, method)
        np.testing.assert_array_equal(session(x, indices, updates), wanted)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_threads_change_no_bit(threads):
    b, rng = xg.Builder(), np.random.default_rng(0)
    x, updates = numbers(rng, (6, 10, 500), "float32"), numbers(rng, (6, 200, 500), "float32")
    indices = rng.integers(0, 10, 200)
    result = b.input("x", x.shape).at[:, b.input("i", (200,), "int64")].add(updates)
    session = CPUS[-1](b.output("y", result).build(), threads=threads)
    wanted = expected(x, (slice(None), indices), updates, "add")
    np.testing.assert_array_equal(session(x, indices), wanted)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_nan_wins_a_maximum_or_a_minimum(device, dtype):
    b = xg.Builder()
    places, updates = b.input("x", (3,), dtype).at[[0, 0, 1, 2]], b.input("v", (4,), dtype)
    graph = b.output("max", places.max(updates)).output("min", places.min(updates)).build()
    most, least = device(graph)(np.array([1, np.nan, 1], dtype), np.array([np.nan, 2, 2, 2], dtype))
    np.testing.assert_array_equal(most.astype("f"), [np.nan, np.nan, 2])
    np.testing.assert_array_equal(least.astype("f"), [np.nan, np.nan, 1])


@pytest.mark.parametrize("count", [1, 20])
def test_an_index_out_of_range_is_an_error(device, count):
    b = xg.Builder()
    rows, columns = (b.input(name, (count,), np.int64) for name in "ij")
    session = device(b.output("y", b.input("x", (3, 4)).at[rows, columns].set(1)).build())
    x, zeros = np.zeros((3, 4), "f"), np.zeros(count, np.int64)
    for row, column, named in [
        (3, 0, "index 3 .* size 3"),
        (0, 4, "index 4 .* size 4"),
        (1, -5, "index -5 .* size 4"),
        (1 << 32, 0, "index 4294967296 .* size 3"),
    ]:
        with pytest.raises(xg.Error, match="out of range" if device.kind == "vulkan" else named):
            session(np.append(zeros[1:], row), np.append(zeros[1:], column), x)
    assert session(zeros - 3, zeros + 3, x)[0].tolist() == [0, 0, 0, 1]


def test_updates_take_a_quantized_values_parameters(device):
    b = xg.Builder()
    x = b.input("x", (4,), np.uint8, quant=xg.Quant(0.5, 10))
    result = x.at[b.input("i", (2,), np.int32)].max(b.input("v", (2,))).at[0].set(-1.0)
    session = device(b.output("y", result).build())
    arrays = np.full(4, 12, np.uint8), np.array([3, 1], np.int32), np.array([4, -3], "f")
    assert session(*arrays).tolist() == [8, 12, 12, 18]


def copies(graph, device):
    steps = device(graph).plan(xg.random_inputs(graph)).steps
    return sum("copy" in step.kernel for step in steps)


def test_the_last_reader_writes_in_place(native_device):
    b = xg.Builder()
    x, index = b.input("x", (64, 8)).exp(), b.input("i", (), np.int32)
    first = x.at[index].set(b.input("v", (8,)))
    second = first.reshape(8, 64).at[:, index].add(1)
    assert copies(b.output("y", second.sum(0)).build(), native_device) == 0
    assert copies(b.output("w", second.max() + x.max()).build(), native_device) == 0
    assert copies(b.output("z", x.flip(0) * second.reshape(64, 8)).build(), native_device) == 1


#: Each reads, in some way, elements that its scatter writes over. `put` sets x[key].
HAZARDS = {
    "view": lambda x, put: put(x, 1, 7) + x[::-1],
    "fused": lambda x, put: x * 2 * put(x, 1, 7),
    "shift": lambda x, put: put(x, np.s_[1:], x[:-1]),
    "chained": lambda x, put: (x[:, :1] * 3 + 1) * put(x, 1, 7),
    "summed": lambda x, put: (lambda square, y: square.sum(1) + y[:, 0])(x * x, put(x, 1, 7)),
    "product": lambda x, put: (lambda y, z: y @ z.T)(x + 1, put(x, 1, 7)),
    "sliced": lambda x, put: put(x, 1, 7) - x[1],
    "widened": lambda x, put: (lambda h: put(h, 1, 7).astype("f") @ h.astype("f").T)(x.astype("e")),
    "twice": lambda x, put: put(x, 1, 7) - put(x, 2, 5),
    "reshaped": lambda x, put: put(x.reshape(-1), np.s_[::3], 7).reshape(x.shape) * x,
}


@pytest.mark.parametrize("name", HAZARDS)
def test_old_elements_are_read_before_they_change(native_device, name):
    b, array = xg.Builder(), np.arange(6 * 32, dtype="f").reshape(6, 32) % 11
    result = HAZARDS[name](b.input("x", array.shape) + 1, lambda x, key, v: x.at[key].set(v))
    wanted = HAZARDS[name](array + 1, lambda x, key, v: expected(x, key, np.asarray(v), "set"))
    np.testing.assert_array_equal(native_device(b.output("y", result).build())(array), wanted)


def ring_graph(read):
    """Writes its input at the next place of a ring. `read(old, new, position)` is the output."""
    b = xg.Builder()
    ring, position = b.state("ring", (5, 64)), b.state("position", (), np.int32)
    new = ring.at[position].set(b.input("x", (64,))).at[-1, :2].add(1)
    b.update(ring, new)
    b.update(position, (position + 1) % 5)
    return b.output("y", read(ring, new, position)).build()


#: What is read of a ring, and how many copies of all of it that takes.
RING_READS = {
    "new": (lambda old, new, position: new.sum(0), 0),
    "oldest": (lambda old, new, position: new.sum(0) - old[position], 0),
    "slice": (lambda old, new, position: new.sum(0) * old[0], 0),
    "fused": (lambda old, new, position: new - old * 2, 0),
    "both": (lambda old, new, position: new - old, 2),
    "old": (lambda old, new, position: old, 3),
}


@pytest.mark.parametrize("name", RING_READS)
def test_a_state_is_updated_in_place(device, name):
    read, most_copies = RING_READS[name]
    session, rng = device(ring_graph(read)), np.random.default_rng(0)
    state, old = session.new_state(), np.zeros((5, 64), "f")
    for step in range(8):
        x, new = rng.integers(-9, 9, 64).astype("f"), old.copy()
        new[step % 5] = x
        new[-1, :2] += 1
        np.testing.assert_array_equal(session(x, state=state), read(old, new, step % 5))
        old = new
    np.testing.assert_array_equal(state["ring"], old)
    steps = session.plan({"x": x}).steps
    assert sum("copy" in step.kernel and step.bytes > old.nbytes for step in steps) <= most_copies


def tangled_graph(seed):
    """Scatters into two states, whose values of every age are read in many ways."""
    pick, b = random.Random(seed).choice, xg.Builder()
    x, index = b.input("x", (4, 16)), b.input("i", (), np.int32)
    states = [b.state(name, (4, 16)) for name in "pq"]
    latest, values = list(states), [x, *states]
    steps = [
        lambda u, v: u + v,
        lambda u, v: u - v[index],
        lambda u, v: u[::-1],
        lambda u, v: u.maximum(v[1]),
        lambda u, v: (u - v).sum(0, keepdims=True) + x,
        lambda u, v: u.concatenate(v).at[index].add(1)[1::2],
        lambda u, v: u.at[:, index].set(v[:, 0]),
        lambda u, v: (u % 3) @ (v.T % 3) @ x % 7,
    ]
    writes = [
        lambda u, v: u.at[index].set(v[0]),
        lambda u, v: u.at[1:].add(v[:-1]),
        lambda u, v: u.reshape(16, 4).at[index].max(v[2, :4]).reshape(4, 16),
    ]
    for _ in range(pick(range(3, 12))):
        if (which := pick([0, 1, None, None])) is None:
            values.append(pick(steps)(pick(values), pick(values)))
        else:
            latest[which] = pick(writes)(latest[which], pick(values))
            values.append(latest[which])
    for state, update in zip(states, latest, strict=True):
        b.update(state, pick([update, update, update, pick(values)]))
    return b.output("y", pick(values) + values[-1]).output("z", pick(values)).build()


def test_tangled_states_agree_with_the_reference(native_device):
    for seed in range(3 if native_device.sampled else 25):
        graph, rng = tangled_graph(seed), np.random.default_rng(seed)
        sessions = xg.Session(graph, device="reference"), native_device(graph, optimize=seed != 7)
        pairs = [(session, session.new_state()) for session in sessions]
        for index in np.arange(3, dtype=np.int32):
            x = rng.integers(0, 5, (4, 16)).astype("f")
            runs = [(session(x, index, state=state), dict(state)) for session, state in pairs]
            np.testing.assert_equal(*runs, err_msg=f"seed {seed}")


def test_attention_reads_a_cache_of_fixed_size_in_place(native_device):
    b, rng = xg.Builder(), np.random.default_rng(0)
    x, positions = b.input("x", (1, 2, "n", 16)), b.input("positions", ("n",), np.int64)
    cache = b.state("cache", (1, 2, 40, 16), np.float16)
    keys = cache.at[:, :, positions].set(x.astype(np.float16))
    b.update(cache, keys)
    graph = b.output("y", x.attention(keys, keys, b.arange(40) <= positions[:, None])).build()
    session, tokens = native_device(graph), numbers(rng, (1, 2, 14, 16), "f")
    state, stored = session.new_state(), tokens.astype("e").astype("d")
    scores = np.exp(tokens @ stored.swapaxes(2, 3) / 4) * np.tri(14)
    wanted = scores / scores.sum(3, keepdims=True) @ stored
    for part in np.split(np.arange(14), [11, 12, 13]):
        result = session(tokens[:, :, part], part, state=state)
        np.testing.assert_allclose(result, wanted[:, :, part], atol=1e-5)
    steps = session.plan({"x": tokens[:, :, :1], "positions": part}).steps
    assert not any("copy" in step.kernel and step.bytes > 2 * 40 * 16 for step in steps)


def test_a_failed_run_never_leaves_a_state_half_written(device):
    b = xg.Builder()
    counts = b.state("counts", (3,))
    new = counts.at[b.input("i", (2,), np.int64)].add(1)
    b.update(counts, new)
    session = device(b.output("y", new.sum()).build())
    state = session.new_state()
    session(np.array([1, 1]), state=state)
    with pytest.raises(xg.Error, match="out of range"):
        session(np.array([0, 3]), state=state)
    if device.kind == "reference":
        assert state["counts"].tolist() == [0, 2, 0]
    else:
        with pytest.raises(xg.Error, match="a run failed"):
            session(np.array([1, 1]), state=state)


@pytest.mark.parametrize(
    ("message", "use"),
    [
        ("cannot broadcast", lambda x: x.at[0].set(np.zeros(5, "f"))),
        ("out of range", lambda x: x.at[3].set(0)),
        ("out of range", lambda x: x.at[:, [4]].add(0)),
        ("the mask.s size", lambda x: x.at[(x > 0)[1:]].set(0)),
        ("must be int32 or int64", lambda x: x.at[x].set(0)),
        ("differ", lambda x: x.at[0].set(x[0].astype(np.int32))),
        ("not bool", lambda x: (x > 0).at[0].add(True)),
        ("dequantize", lambda x: x.quantize(xg.Quant(1)).at[0].add(1)),
        ("takes one index", lambda x: x.at[0][1]),
        ("never changes", lambda x: x.__setitem__(0, 1)),
    ],
)
def test_misuse(message, use):
    with pytest.raises(xg.Error, match=message):
        use(xg.Builder().input("x", (3, 4)))
