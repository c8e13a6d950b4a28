"""Every way to run a graph on this machine."""

import functools
import os
from typing import NamedTuple

import pytest
import sampling

import xgraph as xg
from xgraph.cpu import available_isas

VULKAN_REQUIRED = os.environ.get("XGRAPH_REQUIRE_VULKAN") == "1"
if VULKAN_REQUIRED:
    os.environ.setdefault("XGRAPH_VULKAN_VALIDATE", "1")


class Device(NamedTuple):
    name: str
    #: What `Session` takes as `device`: "reference", "cpu" or "vulkan".
    kind: str

    def __call__(self, graph, **options):
        # Not mock.patch.dict, which builds the whole environment anew; see conftest.py.
        with pytest.MonkeyPatch.context() as patch:
            if self.kind == "cpu":
                patch.setenv("XGRAPH_ISA", self.name)
            return xg.Session(graph, device=self.kind, **options)

    def __str__(self):
        return self.name

    @property
    def sampled(self):
        """Software Vulkan compiles for each shape, so long lists are cut short unless asked for."""
        return self.kind == "vulkan" and not sampling.FULL

    def share(self, names, family=lambda name: None):
        """The cases of a long list that this device runs at this commit."""
        if self.sampled:
            return sampling.sample(names, 50)
        # The instruction sets share their source, and few processors use the generic one.
        if self in CPUS[:-1] and not sampling.FULL:
            return sampling.sample(names, 5 if self.name == "generic" else 2, family)
        return list(names)

    def missing(self):
        """Why this device cannot be used, if it cannot."""
        return _vulkan_problem() if self.kind == "vulkan" else None

    def require(self):
        if reason := self.missing():
            (pytest.fail if VULKAN_REQUIRED else pytest.skip)(reason)


@functools.cache
def _vulkan_problem():
    b = xg.Builder()
    try:
        xg.Session(b.output("y", b.input("x", (1,)).relu()).build(), device="vulkan")
    except xg.Error as error:
        return f"no Vulkan: {error}"
    return None


REFERENCE = Device("reference", "reference")
#: AVX-VNNI is AVX2 with another dot for bytes, so tests/cpu/test_avxvnni.py tests only that.
ISAS = [isa for isa in available_isas() if isa != "avxvnni"]
DEVICES = [REFERENCE, *(Device(isa, "cpu") for isa in ISAS), Device("vulkan", "vulkan")]
NATIVE = DEVICES[1:]
CPUS = [device for device in DEVICES if device.kind == "cpu"]
