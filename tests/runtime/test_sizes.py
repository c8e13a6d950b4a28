"""One session serves many sizes from a few programs."""

import itertools
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices import REFERENCE
from sketch import Sketch

import xgraph as xg
from xgraph.compiler.guards import Guards
from xgraph.compiler.specialize import SizeError, guard
from xgraph.runtime import programs
from xgraph.runtime.ranges import Samples

data = Sketch(0).data


def encoder():
    b = xg.Builder()
    x, mask = b.input("x", ("batch", "n", 32)), b.input("mask", ("batch", "n"))
    x = x + b.constant(data((80, 32)))[: x.shape[1]]
    q, k, v = (x.fully_connected(data((32, 32)) / 6).split_dim(2, (2, 16)) for _ in range(3))
    y = q.swapaxes(1, 2).attention(k.swapaxes(1, 2), v.swapaxes(1, 2), mask[:, None, None])
    return b.output("y", (x + y.swapaxes(1, 2).fuse_dims(2, 2)).layer_norm().mean(1)).build()


def sentences(batch, n):
    return data((batch, n, 32)), data((batch, n))


def cropping_unet():
    b = xg.Builder()
    x, skips = b.input("x", (1, "h", "w", 4)), []
    for _ in range(3):
        skips.append(x := x.conv2d(data((4, 3, 3, 4)) / 6, padding="same").tanh())
        x = x.avg_pool2d(2, padding="same")
    for skip in skips[::-1]:
        x = x.resize_bilinear((2 * x.shape[1], 2 * x.shape[2]))
        x = x[:, : skip.shape[1], : skip.shape[2]] + skip
    return b.output("y", x).build()


def with_past():
    b = xg.Builder()
    keys = b.input("past", ("past", 8)).concatenate(b.input("x", ("n", 8)))
    return b.output(
        "y", (keys * b.input("mask", ("total", 1)).reshape(keys.shape[0], 1)).sum(0)
    ).build()


def assert_right(session, *arrays):
    np.testing.assert_allclose(session(*arrays), REFERENCE(session.graph)(*arrays), atol=2e-5)


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(programs.ProgramBackend, "_build", lambda *_: pytest.fail("it compiled"))


def test_a_few_programs_serve_every_size(native_device):
    session = native_device(encoder())
    sizes = list(itertools.product([2, 3, 5], range(8, 32)))
    for batch, n in random.Random(0).sample(sizes, len(sizes)):
        assert_right(session, *sentences(batch, n))
    assert len(session.backend.programs) <= 2


def test_odd_and_even_sizes_share_a_program(native_device):
    session = native_device(cropping_unet())
    for h, w in zip(range(32, 48), range(63, 47, -1), strict=True):
        assert_right(session, data((1, h, w, 4)))
    assert len(session.backend.programs) == 1


def test_results_do_not_depend_on_the_sizes_that_came_before(native_device):
    graph, inputs = encoder(), [sentences(2, n) for n in (9, 30, 16, 70)]
    first, second = native_device(graph), native_device(graph)
    forwards = [first(*arrays).tobytes() for arrays in inputs]
    assert forwards == [second(*arrays).tobytes() for arrays in inputs[::-1]][::-1]


def test_nothing_compiles_inside_the_given_ranges(native_device, monkeypatch):
    session = native_device(encoder(), sizes={"batch": (1, 2), "n": (6, 20)})
    assert_right(session, *sentences(3, 70))
    forbid_compiling(monkeypatch)
    for batch, n in itertools.product([1, 2], range(6, 21)):
        assert_right(session, *sentences(batch, n))


def test_ranges_cover_sizes_that_a_rule_ties_together(each_isa, monkeypatch):
    ranges = {"past": (0, 4000), "n": (1, 500), "total": (1, 4500)}
    session = xg.Session(with_past(), sizes=ranges)
    forbid_compiling(monkeypatch)
    for past, n in itertools.product([0, 1, 2, 77, 4000], [1, 2, 31, 500]):
        ones = (np.ones(shape, "f") for shape in ((past, 8), (n, 8), (past + n, 1)))
        assert session(*ones).tolist() == [past + n] * 8


@pytest.mark.parametrize("block", [14, 64])
def test_samples_of_ranges_find_the_multiples_that_a_rule_wants(block):
    b = xg.Builder()
    graph = b.output("y", b.input("x", ("n", "h", "w", 1)).space_to_depth(block)).build()
    samples, valid = Samples({"n": (1, 8), "h": (1, 1000), "w": (1, 1000)}), set()
    for sizes in samples:
        guards = Guards(sizes)
        try:
            with guards.deciding():
                guard(graph, guards)
        except SizeError:
            samples.drop_invalid(guards)
        else:
            same = (samples.points % block == 0)[:, 1:].all(axis=1)
            valid |= set(map(tuple, samples.points[same].tolist()))
            samples.drop(same)
    assert valid >= set(itertools.product([1, 8], *[[block, 2 * block, 1000 // block * block]] * 2))


def test_ranges_travel_with_a_pickled_session(monkeypatch):
    copy = pickle.loads(pickle.dumps(xg.Session(encoder(), sizes={"n": 12})))
    forbid_compiling(monkeypatch)
    assert_right(copy, *sentences(8, 12))


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [
        ([("n", 3)], "must be a dict"),
        ({"m": (1, 2)}, "no dynamic dimension 'm'"),
        ({"n": (3, 2)}, "least, greatest"),
        ({"n": (1, 2, 3)}, "least, greatest"),
        ({"n": (-1, 2)}, "least, greatest"),
        ({"n": (1, 2.5)}, "integer"),
        ({"n": (100, 200)}, "takes no sizes.*'n' = 200"),
    ],
)
def test_bad_ranges_are_refused(sizes, problem):
    with pytest.raises(xg.Error, match=problem):
        xg.Session(encoder(), sizes=sizes)


def test_a_broken_rule_names_the_input_the_node_and_the_rule(device):
    session = device(encoder())
    assert_right(session, *sentences(2, 80))
    with pytest.raises(xg.Error, match=r"node add:\d+ .*'n' = 81 \(from input 'x'\).*broadcast"):
        session(*sentences(2, 81))
    assert_right(session, *sentences(2, 79))


def test_a_padded_image_without_pixels_is_convolved(device):
    b = xg.Builder()
    padded = b.input("x", (1, "h", 3, 2)).pad([(0, 0), (1, 1), (0, 0), (0, 0)])
    graph = b.output("y", padded.conv2d(data((1, 2, 3, 2)), np.float32([7]))).build()
    assert device(graph)(data((1, 0, 3, 2))).tolist() == [[[[7]]]]


def test_a_compilation_does_not_hold_up_sizes_that_are_ready(native_device, monkeypatch):
    session, ready = native_device(encoder()), sentences(2, 20)
    expected, build = session(*ready), programs.ProgramBackend._build
    started, answered = threading.Event(), threading.Event()

    def slow_build(*arguments):
        started.set()
        assert answered.wait(20)
        return build(*arguments)

    monkeypatch.setattr(programs.ProgramBackend, "_build", slow_build)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(assert_right, session, *sentences(1, 1))
        assert started.wait(20)
        # Lists take the path through Python.
        for arrays in ready, [array.tolist() for array in ready]:
            np.testing.assert_array_equal(session(*arrays), expected)
        answered.set()
        other.result()


def test_the_last_row_is_one_row_in_a_program():
    b = xg.Builder()
    graph = b.output("y", b.input("x", ("n", 8))[-1:].exp()).build()
    with (guards := Guards({"n": 5})).deciding():
        assert guard(graph, guards).outputs[0].value.dims == (1, 8)
    assert xg.Session(graph)(np.ones((0, 8), np.float32)).shape == (0, 8)


def test_threads_share_programs_at_different_sizes(native_device):
    session = native_device(encoder())
    inputs = [sentences(1 + n % 3, n) for n in range(8, 32)]
    expected = [native_device(session.graph)(*inputs[0])]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda arrays: session(*arrays), inputs * 4))
    expected += [session(*arrays) for arrays in inputs[1:]]
    assert [y.tobytes() for y in results] == [y.tobytes() for y in expected] * 4


def test_programs_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr("xgraph.runtime.program_set.MAX_PROGRAMS", 3)
    session = xg.Session(encoder())
    step = session.bind(
        dict(zip(["x", "mask"], sentences(2, 2), strict=True)), {"y": data((2, 32))}
    )
    for batch, n in itertools.product([0, 1, 2], [1, 2, 40]):
        assert_right(session, *sentences(batch, n))
    assert len(session.backend.programs) == 3
    step()


def test_plans_show_the_sizes_of_the_run(native_device):
    session = native_device(encoder())
    few, many = (
        session.plan(dict(zip(["x", "mask"], sentences(2, n), strict=True))) for n in (20, 30)
    )
    assert "float32[2, 30, 32]" in [step.result for step in many.steps]
    assert 2 * many.steps[1].flops == 3 * few.steps[1].flops > 0
    assert many.arena_size > few.arena_size
