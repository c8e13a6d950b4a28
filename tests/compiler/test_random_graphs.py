"""A slice of what `python tests/scripts/fuzz.py` runs."""

import fuzz
import numpy as np
import pytest
from devices import NATIVE, REFERENCE
from random_graphs import generate

pytestmark = pytest.mark.sampled


def trials(count, on_vulkan):
    return [
        (seed, device)
        for device in NATIVE
        for seed in (range(count)[-on_vulkan:] if device.sampled else device.share(range(count)))
    ]


@pytest.mark.parametrize(
    ("seed", "native_device"),
    trials(210, on_vulkan=8),
    indirect=["native_device"],
    ids=str,
)
def test_random_graph(native_device, seed):
    if account := fuzz.report(seed, native_device):
        pytest.fail(account, pytrace=False)


@pytest.mark.parametrize(
    ("seed", "native_device"),
    trials(108, on_vulkan=5),
    indirect=["native_device"],
    ids=str,
)
def test_one_session_takes_many_sizes(native_device, seed):
    if account := fuzz.report(seed, native_device, dynamic=True):
        pytest.fail(account, pytrace=False)


def test_a_wrong_op_is_found_and_the_graph_shrunk_to_it():
    def faulty(graph, **options):
        def session(*arrays):
            results = REFERENCE(graph).run(dict(zip(names, arrays, strict=True)))
            return tuple(
                array * np.float32(1.001) if port.value.op.name == "conv2d" else array
                for port, array in zip(graph.outputs, results.values(), strict=True)
            )

        names = [port.name for port in graph.inputs]
        return session

    def fails(graph, runs):
        return fuzz.failure(faulty, {}, graph, runs)

    trials = (generate(seed) for seed in range(500))
    graph, runs = next(trial for trial in trials if len(trial[0].nodes) > 10 and fails(*trial))
    small, _ = fuzz.shrink(fails, graph, runs)
    assert [node.op.name for node in small.nodes] == ["conv2d"]
