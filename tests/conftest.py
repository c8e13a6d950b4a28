"""Fixtures that every test file may use."""

import gc
import os
import signal
from collections import defaultdict

import numpy as np
import pytest
import sampling
from devices import DEVICES, ISAS, NATIVE


def pytest_configure():
    # Parallel workers and subprocesses inherit these. Idle threads would spin on the others' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Software Vulkan spends far longer optimizing the tests' shaders than running them.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    # Mesa's cache thread reads the environment at any time, and crashes if a new variable moves it.
    # A new value for one that exists is safe.
    os.environ.setdefault("XGRAPH_ISA", "")


def pytest_collection_modifyitems(config, items):
    """Software Vulkan compiles for each case, so a run that names no tests takes one of each."""
    if sampling.FULL or config.args_source == config.ArgsSource.ARGS or config.option.keyword:
        return
    cases = defaultdict(list)
    for item in items:
        if "vulkan" in item.nodeid and not item.get_closest_marker("sampled"):
            cases[item.nodeid.partition("[")[0]].append(item.nodeid)
    left_out = {x for names in cases.values() for x in sampling.shuffled(names)[1:]}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


def pytest_runtest_setup(item):
    for system, call in ("posix", "fork"), ("linux", "sched_getaffinity"):
        if item.get_closest_marker(system) and not hasattr(os, call):
            pytest.skip(f"needs {system}")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"Samples were drawn with XGRAPH_TEST_SEED={sampling.SEED}")


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """Keeps compiled pipelines out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A job started in the background ignores Ctrl-C, which some tests send."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def older_objects_are_not_collected():
    """Passes over the list of tests and over PyTorch would take a tenth of the time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def random():
    """A generator that gives each test the same numbers, whichever tests ran before it."""
    return np.random.default_rng(0)


@pytest.fixture(params=DEVICES, ids=str)
def device(request):
    """`device(graph, **options)` opens a Session on each device in turn; `-k avx2` selects one."""
    request.param.require()
    return request.param


@pytest.fixture(params=NATIVE, ids=str)
def native_device(request):
    """`device` without the reference, for tests that compare against the reference."""
    request.param.require()
    return request.param


@pytest.fixture(params=ISAS)
def each_isa(request, monkeypatch):
    """Makes each instruction set the default in turn, and lets NumPy overflow quietly."""
    monkeypatch.setenv("XGRAPH_ISA", request.param)
    with np.errstate(all="ignore"):
        yield
