"""Threads, caches and tiles on made-up processors, as each system describes them."""

import struct

import numpy as np
import pytest
from program_bytes import recorded_programs
from small_models import cnn

import xgraph as xg
from xgraph import _native, system
from xgraph.cpu import cores

#: For each kind of cluster: how many, cores in each, threads in a core, KiB of L2, and what it is.
PROCESSORS = {
    "Core i7-12700": [(8, 1, 2, 1280, "P"), (1, 4, 1, 2048, "E")],
    "Core Ultra 7 155H": [(6, 1, 2, 2048, "P"), (2, 4, 1, 2048, "E"), (1, 2, 1, 2048, "low-power")],
    "Intel N100": [(1, 4, 1, 2048, 1024)],
    "Ryzen 7700": [(8, 1, 2, 1024, 1024)],
    "RK3588": [(4, 1, 1, 128, 397), (4, 1, 1, 512, 1024)],
}


def numbered(name):
    """For each cluster: the processors of each core, its L2, and what it is."""
    numbers = iter(range(64))
    for count, size, threads, l2, kind in PROCESSORS[name]:
        for _ in range(count):
            yield [[next(numbers) for _ in range(threads)] for _ in range(size)], l2, kind


def on_linux(name, root):
    files, efficient = {}, []
    for own, l2, kind in numbered(name):
        shared = [processor for core in own for processor in core]
        efficient += shared * (kind in ("E", "low-power"))
        for core in own:
            for place in (f"system/cpu/cpu{processor}" for processor in core):
                files[f"{place}/topology/thread_siblings_list"] = ",".join(map(str, core))
                files[f"{place}/cache/index2/shared_cpu_list"] = f"{shared[0]}-{shared[-1]}"
                files[f"{place}/cache/index2/size"] = f"{l2}K"
                files[f"{place}/cpu_capacity"] = kind if isinstance(kind, int) else 1024
                files[f"{place}/cache/index3/size"] = "" if kind == "low-power" else "24576K"
    files["system/cpu/online"] = f"0-{shared[-1]}"
    files["cpu_atom/cpus"] = ",".join(map(str, efficient))
    for path, text in files.items():
        if text:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(f"{text}\n")
    return system._linux_clusters(root)


@pytest.fixture
def use(monkeypatch):
    def use(clusters, allowed=None):
        allowed = allowed or {processor for x in clusters for processor in x.processors}
        monkeypatch.setattr(cores, "_clusters", lambda: clusters)
        monkeypatch.setattr(system, "allowed", lambda processors: processors & allowed)
        monkeypatch.setattr(system, "processor_quota", lambda: 64)
        monkeypatch.setattr(_native, "processor_count", lambda: len(allowed))

    return use


def shares(threads):
    return cores.l2_size(threads) >> 10, cores.are_uneven(threads)


@pytest.mark.parametrize(
    ("name", "default", "by_threads"),
    [
        ("Core i7-12700", 20, {8: (1280, False), 9: (1280, True), 20: (512, True)}),
        ("Core Ultra 7 155H", 20, {6: (2048, False), 10: (1024, True), 20: (512, True)}),
        ("Intel N100", 4, {1: (2048, False), 2: (1024, False), 4: (512, False)}),
        ("Ryzen 7700", 16, {8: (1024, False), 16: (512, False), 99: (512, False)}),
        ("RK3588", 4, {4: (512, False), 8: (128, True)}),
    ],
)
def test_linux(use, tmp_path, name, default, by_threads):
    use(on_linux(name, tmp_path))
    assert cores.default_threads() == default
    assert {threads: shares(threads) for threads in by_threads} == by_threads


def test_a_process_that_is_kept_to_slow_cores_uses_them_with_the_same_programs(use, tmp_path):
    use(on_linux("RK3588", tmp_path), {0, 1, 2})
    assert (cores.default_threads(), shares(3)) == (3, (512, False))


def test_a_system_that_says_nothing(use, tmp_path):
    use(system._linux_clusters(tmp_path), {0, 1, 2})
    assert (cores.default_threads(), shares(3)) == (3, (512, False))


@pytest.mark.parametrize("name", ["Core i7-12700", "Intel N100", "Ryzen 7700"])
def test_windows_agrees_with_linux(tmp_path, name):
    def record(processors, relation, level=0, size=0):
        mask = sum(1 << processor for processor in processors)
        return struct.pack("<QIIBBHIII", mask, relation, 0, level, 8, 64, size, 0, 0)

    records = record(range(20), 2, 3, 24 << 20)
    for own, l2, _ in numbered(name):
        records += b"".join(record(core, 0) + record(core, 2, 1, 32 << 10) for core in own)
        records += record([processor for core in own for processor in core], 2, 2, l2 << 10)
    expected = [x._replace(speed=min(x.speed, 1)) for x in on_linux(name, tmp_path)]
    assert system._windows_clusters(records) == expected


def test_macos(use, monkeypatch):
    answers = {"hw.nperflevels": struct.pack("=I", 2)}
    levels = (b"Performance\0", 8, 8, 4, 12 << 20), (b"Efficiency\0", 4, 4, 4, 4 << 20)
    for level, (name, *numbers) in enumerate(levels):
        keys = "name", "logicalcpu", "physicalcpu", "cpusperl2", "l2cachesize"
        values = name, *(struct.pack("=I", number) for number in numbers)
        answers |= {f"hw.perflevel{level}.{k}": x for k, x in zip(keys, values, strict=True)}
    monkeypatch.setattr(system, "_sysctl", lambda name: answers.get(name, b""))
    use(system._apple_clusters())
    assert (cores.default_threads(), shares(8), shares(12)) == (8, (2048, False), (1024, True))


@pytest.mark.parametrize(("threads", "l2", "pixels"), [(4, 1280, 96), (12, 512, 24)])
def test_programs_are_tiled_for_their_threads(use, tmp_path, threads, l2, pixels):
    use(on_linux("Core i7-12700", tmp_path))
    graph = cnn()
    inputs = xg.random_inputs(graph, {"batch": 9})
    with recorded_programs() as programs:
        actual = xg.Session(graph, threads=threads).run(inputs)["y"]
    fields = {field.name: programs[-1].read(field) for field in programs[-1].fields()}
    assert (fields["l2_size"], fields["tile_pixels"]) == (l2 << 10, pixels)
    expected = xg.Session(graph, device="reference").run(inputs)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
