"""A pytest plugin for slow builds: `-p thin_tests --one-in 10` runs a tenth of the tests."""

import os
import re

import pytest

# These builds are seldom run in full, so a new sample would blame a commit for an old fault.
os.environ.setdefault("XGRAPH_TEST_SEED", "0")
#: The data decide what these kernels read and write, and they have few cases, so all of them run.
KEPT = re.compile(r"test_op\[(sort|top_k|flatnonzero|non_max_suppression|roi_align)")


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run about 1 test in N")


def family(test):
    """Each file gives at least one test, and so does each family of the op table."""
    file, _, name = test.partition("::")
    return name.split("-")[0] if name.startswith("test_op[") else file


def runs_no_kernels(item):
    return hasattr(item, "callspec") and str(item.callspec.params.get("device")) == "reference"


@pytest.hookimpl(trylast=True)  # After -k has chosen.
def pytest_collection_modifyitems(config, items):
    from sampling import sample  # It reads the seed.

    items[:] = [item for item in items if not runs_no_kernels(item)]
    chosen = set(sample([item.nodeid for item in items], config.getoption("one_in"), family))
    items[:] = [item for item in items if item.nodeid in chosen or KEPT.match(item.name)]
