"""Samples of long lists of cases, which change with each commit so that every case has its turn."""

import os
import subprocess

import xxhash

FULL = os.environ.get("XGRAPH_FULL_TESTS") == "1"


def _commit():
    status, output = subprocess.getstatusoutput("git rev-parse --short=8 HEAD")
    return "0" if status else output


# It goes into the environment, so that parallel workers draw the same sample.
SEED = os.environ["XGRAPH_TEST_SEED"] = os.environ.get("XGRAPH_TEST_SEED") or _commit()


def shuffled(names):
    return sorted(names, key=lambda name: xxhash.xxh64_intdigest(f"{SEED} {name}".encode()))


def sample(names, one_in, family=lambda name: None):
    """One name in `one_in` from each family, rounded up, in the order of `names`."""
    families = {}
    for name in shuffled(names):
        families.setdefault(family(name), []).append(name)
    chosen = {name for members in families.values() for name in members[::one_in]}
    return [name for name in names if name in chosen]
