"""A pytest plugin for slow builds: `-p thin_tests --one-in 10` runs a tenth of the tests."""

import zlib


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run about 1 test in N")


def pytest_collection_modifyitems(config, items):
    # A stride would fall in step with the parameters, and meet one device or dtype only.
    period = config.getoption("one_in")
    items[:] = [item for item in items if zlib.crc32(item.name.encode()) % period == 0]
