"""Missing drivers, failing drivers, fork and exit, each in a process of its own."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import xgraph as xg

PRELUDE = """
import os, numpy as np, xgraph as xg
from xgraph import vulkan
b = xg.Builder()
graph = b.output("y", b.input("x", (3,)) * np.float32([1, 2, 3])).build()
x = np.ones(3, np.float32)
def works(device):
    assert xg.Session(graph, device=device)(x).tolist() == [1, 2, 3]
def refusal(action):
    try:
        action()
    except xg.Error as error:
        print(error)
"""


def run(script, **variables):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def failing_loader(gpu, tmp_path):
    """The variables that put failing_loader.c between xgraph and the real loader."""
    maps = Path("/proc/self/maps")
    if not shutil.which("cc") or not maps.exists():
        pytest.skip("needs Linux and a C compiler")
    real = re.search(r"/\S*/libvulkan\.so\S*", maps.read_text())[0]
    source, library = Path(__file__).with_name("failing_loader.c"), tmp_path / "libvulkan.so.1"
    options = ["-shared", "-fPIC", f'-DREAL_LOADER="{real}"', "-ldl"]
    subprocess.run(["cc", source, *options, "-o", library], check=True)
    folders = [str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def test_without_a_driver_the_cpu_still_works(tmp_path):
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    script = "refusal(lambda: works('vulkan')); works('cpu')"
    assert re.match("Vulkan: .*(no driver|no device|not installed)", run(script, **nowhere))


def test_driver_failures_become_errors_and_leak_nothing(failing_loader):
    script = """
        def failing(function, action):
            os.environ["FAIL"] = function
            refusal(action)
            del os.environ["FAIL"]

        failing("vkCreateDevice", lambda: works("vulkan"))
        works("cpu")
        baseline = vulkan.memory_usage()
        failing("vkAllocateMemory", lambda: works("vulkan"))
        failing("vkCreateComputePipelines", lambda: works("vulkan"))
        assert vulkan.memory_usage() == baseline
        session, tensor = xg.Session(graph, device="vulkan"), vulkan.upload(x)
        failing("vkQueueSubmit", lambda: session(x))
        refusal(lambda: session(x))
        refusal(tensor.numpy)
        works("vulkan")
    """
    assert run(script, **failing_loader).splitlines() == [
        "Vulkan: the driver failed while creating the device",
        "Vulkan: out of device memory while allocating 256 bytes",
        "Vulkan: out of host memory while compiling a shader",
        "Vulkan: the device was lost while running",
        "Vulkan: the device was lost",
        "Vulkan: the device was lost",
    ]


def test_inputs_are_staged_where_the_host_cannot_reach_the_device(failing_loader):
    script = """
        import ctypes
        b = xg.Builder()
        rounded = b.input("x", ("n", 3)).T.quantize(xg.Quant(0.5), np.int8).dequantize()
        session = xg.Session(b.output("y", rounded + b.input("z", ("n",))).build(), device="vulkan")
        x = np.arange(30, dtype=np.float32).reshape(10, 3)
        session.plan({"x": x, "z": x[:, 0]})
        os.environ.update(FAIL="vkMapMemory", ONCE="1")
        for z in x[:, 0], x[:, 1]:
            np.testing.assert_array_equal(session(x + 0.1, z), x.T + z)
        assert not ctypes.CDLL(None).getenv(b"FAIL")
    """
    run(script, **failing_loader)


def test_fork_and_exit_with_a_live_session(gpu):
    script = """
        session, tensor = xg.Session(graph, device="vulkan"), vulkan.upload(x, storage="texture")
        session(x)
        if not (child := os.fork()):
            refusal(lambda: session(x))
            refusal(lambda: works("vulkan"))
            works("cpu")
            raise SystemExit
        assert os.waitpid(child, 0)[1] == 0
        assert session(tensor).numpy().tolist() == [1, 2, 3]
    """
    assert run(script).count("do not survive fork") == 2


def test_a_device_that_does_not_exist(gpu):
    b = xg.Builder()
    with pytest.raises(xg.Error, match="no device 99; this machine has vulkan:0"):
        xg.Session(b.output("y", b.input("x", (1,))).build(), device="vulkan:99")
