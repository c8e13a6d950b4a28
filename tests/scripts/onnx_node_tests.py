"""Rewrites the list of ONNX's node tests that pass, and prints the names that it loses."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from onnx_conformance import PASSING, accepted_cases

if __name__ == "__main__":
    names = {case.name for case in accepted_cases()}
    listed = {word for word in PASSING.read_text().split() if word.startswith("test_")}
    for name in sorted(listed - names):
        print("lost:", name)
    PASSING.write_text("".join(f"{name}\n" for name in sorted(names)))
    print(f"{len(names)} cases are listed, of which {len(names - listed)} are new")
