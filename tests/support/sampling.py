"""Samples of long lists of cases, which change with each commit so that every case has its turn."""

import os
import subprocess

import xxhash

FULL = os.environ.get("XGRAPH_FULL_TESTS") == "1"
# It goes into the environment, so that parallel workers draw the same sample.
SEED = os.environ.setdefault(
    "XGRAPH_TEST_SEED", subprocess.getoutput("git rev-parse --short=8 HEAD 2>/dev/null") or "0"
)


def sample(names, one_in, family=lambda name: None):
    """One name in `one_in` from each family, rounded up, in the order of `names`."""
    families = {}
    for name in sorted(names, key=lambda name: xxhash.xxh64_intdigest(f"{SEED} {name}".encode())):
        families.setdefault(family(name), []).append(name)
    chosen = {name for members in families.values() for name in members[::one_in]}
    return [name for name in names if name in chosen]
