"""GPUs that this machine may not have, from the descriptions that their drivers give."""

import itertools

import pytest

import xgraph as xg
from xgraph.vulkan import discovery
from xgraph.vulkan.kernels import attention, tile_costs
from xgraph.vulkan.kernels.tiling import Tiling

INTEGRATED, DISCRETE, SOFTWARE = 1, 2, 4
MATRICES = {"kind": DISCRETE, "max_threads": 1024, "matrix_m": 16, "matrix_n": 16, "matrix_k": 16}
NVIDIA = MATRICES | {"vendor_id": 0x10DE, "subgroup_size": 32, "max_shared_bytes": 49152}
INTEL = NVIDIA | {"vendor_id": 0x8086, "matrix_m": 8, "max_shared_bytes": 65536}
#: With the most sums that a lane of a matrix product can hold.
OTHERS = {
    "alchemist": (INTEL | {"min_subgroup_size": 8, "matrix_n": 8}, 16),
    "battlemage": (INTEL | {"min_subgroup_size": 16}, 32),
    "unknown": (NVIDIA | {"vendor_id": 1, "subgroup_size": 16}, 32),
}


@pytest.fixture
def install(gpu, monkeypatch):
    """`install(facts, ...)` lists devices that differ from the real one by those facts."""
    real = discovery._vulkan.devices(False)[discovery.device_info("vulkan").loader_index]
    monkeypatch.setattr(discovery, "_devices", discovery._devices.__wrapped__)
    monkeypatch.delenv("XGRAPH_VULKAN_TIER", raising=False)

    def change(*devices):
        monkeypatch.setattr(discovery._vulkan, "devices", lambda _: [real | d for d in devices])
        return discovery.devices()

    return change


def test_a_gpu_that_lacks_a_feature_is_not_replaced_by_software(install):
    old = {"name": "old", "kind": DISCRETE, "missing": "shaderInt64"}
    software = {"name": "software", "kind": SOFTWARE}
    install(software, old)
    b = xg.Builder()
    with pytest.raises(xg.Error, match=r"old lacks shaderInt64; .* 'vulkan:1' \(software\)"):
        xg.Session(b.output("y", b.input("x", (1,))).build(), device="vulkan")
    assert discovery.device_info("vulkan:1").name == "software"
    listed = install(software, old, {"name": "small", "kind": INTEGRATED})
    assert [info.name for info in listed] == ["small", "old", "software"]


def test_nvidia_has_registers_for_everything_that_was_tuned_on_it(install):
    (info,) = install(NVIDIA)
    for (template, kind), (_, shapes) in tile_costs._FITTED.items():
        tuned = [template(kind, *shape) for shape in shapes]
        assert [tile.within_registers(info) for tile in tuned] == tuned
    for depth, width in itertools.product(range(16, 129, 16), repeat=2):
        assert attention._Layout(4, 1, 1, 64, depth, width).registers(info, mask_rows=64) <= 256
        if depth + width <= 128:
            assert attention._Layout(4, 1, 2, 64, depth, width).registers(info, mask_rows=0) <= 256


@pytest.mark.parametrize("name", OTHERS)
def test_tiles_fit_the_registers_of_other_gpus(install, name):
    facts, most_sums = OTHERS[name]
    (info,) = install(facts)
    tiles, plain = (tile_costs.tiles(info, (Tiling, kind)) for kind in ("float16", "float32"))
    assert max(tile.worker_m * tile.worker_n for tile in tiles) == most_sums * info.subgroup_size
    assert max(tile.worker_m * tile.worker_n for tile in plain) <= 32
    assert not attention._Layout(4, 1, 2, 64, 64, 64).fits(info, mask_rows=0)
