import attrs
import pytest
from devices import Device


@pytest.fixture
def gpu():
    """Opens sessions on Vulkan, or skips the test."""
    device = Device("vulkan", "vulkan")
    device.require()
    return device


@pytest.fixture
def pretend(gpu, monkeypatch):
    """`pretend(**facts)` changes what the device reports, and returns its description."""
    from xgraph.vulkan.runtime.device import open_device

    def change(**facts):
        device = open_device()
        monkeypatch.setattr(device, "info", attrs.evolve(device.info, **facts))
        return device.info

    return change
