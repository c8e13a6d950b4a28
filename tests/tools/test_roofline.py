"""The roofline's counts and its model. Nothing here is timed."""

import ml_dtypes
import numpy as np
import pytest
from small_models import graph_of, normal

import xgraph as xg
from xgraph.runtime.backend import Backend, Roofline, Step, Touch
from xgraph.tools.roofline import timing

LIMITS = Roofline({"float32": 100, "int8": 400}, ((100, 50), (200, 50), (400, 5), (800, 5)))


def reading(name, size, repeats=1):
    return Step("", (), None, 0, size * repeats, {}, (Touch(name, size),), repeats=repeats)


def steps_of(graph, **options):
    return xg.Session(graph, **options).prepare(xg.random_inputs(graph))[0].steps()


def test_each_step_meets_its_own_limit():
    steps = [Step("", (), None, 3200, 10, {"int8": 800}), reading("w", 100)]
    assert timing(8, steps, LIMITS).roofline_share == pytest.approx((2 + 2) / 8)
    assert [timing(1, [step], LIMITS).bound for step in steps] == ["compute", "memory"]
    assert timing(1, steps[1:], LIMITS, cold=True).peak_gbps == 5e-9


def test_weights_lie_where_the_whole_run_puts_them():
    assert timing(1, [reading(n, 100) for n in range(10)], LIMITS).memory_seconds == 1000 / 5
    assert timing(1, [reading(0, 100)] * 10, LIMITS).memory_seconds == 1000 / 50
    assert timing(1, [reading(0, 100, repeats=10)], LIMITS).memory_seconds == 1000 / 50
    rates = [LIMITS.bandwidth(size) for size in range(2000)]
    assert min(np.diff(rates)) > -0.2 and max(np.diff(rates)) <= 0


def test_int4_is_half_a_byte_and_its_scales(device):
    if device.kind == "reference":
        pytest.skip("the reference unpacks them")
    quant = xg.Quant(np.ones((64, 8)), block=32)
    weights = xg.Value.lift(np.ones((64, 256), ml_dtypes.int4), quant=quant)
    steps = steps_of(graph_of(lambda x: x.fully_connected(weights), (1, 256)), device=device.kind)
    assert sum(step.bytes for step in steps) == 64 * 256 // 2 + 64 * 8 * 2 + 4 * (256 + 64)


def test_small_half_weights_are_widened():
    weights = xg.Value.lift(normal(64, 64).astype(np.float16))
    (step,) = steps_of(graph_of(lambda x: x.fully_connected(weights.astype("float32")), (1, 64)))
    assert step.bytes == 4 * (64 * 64 + 2 * 64)


def test_fast_algorithms_count_what_they_do():
    filters = normal(16, 3, 3, 16)
    (step,) = steps_of(graph_of(lambda x: x.conv2d(filters, padding="same"), (1, 8, 8, 16)))
    assert step.operations["float32"] * 4 == step.flops == 2 * 64 * filters.size
    (step,) = steps_of(graph_of(lambda x: x.attention(x, x, causal=True), (1, 1, 8, 16)))
    assert step.operations["float32"] == 4 * 16 * sum(range(1, 9))


def test_a_device_is_woken_before_it_is_timed(monkeypatch):
    graph, woken = graph_of(lambda x: x + 1, (4,)), []
    monkeypatch.setattr(Backend, "wake", lambda backend: woken.append(backend))
    session = xg.Session(graph)
    session.profile(xg.random_inputs(graph))
    assert woken == [session.backend]
    xg.bench(graph, seconds=0.01)
    assert len(woken) == 2
