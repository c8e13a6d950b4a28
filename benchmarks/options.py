"""The command-line options that every benchmark takes."""

import argparse
import importlib.util
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks.engines import Column

log = logging.getLogger("benchmarks")


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def natural_number(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


class Parser(argparse.ArgumentParser):
    def __init__(
        self,
        command: str,
        description: str | None,
        engines: Sequence[type[Column]],
        rounds: int,
        threads: Sequence[int] = (1, 2),
    ) -> None:
        super().__init__(f"python -m benchmarks.{command}", description=description)
        self._engines = {engine.name: engine for engine in engines}
        self.add_argument(
            "--engines",
            nargs="+",
            choices=self._engines,
            default=list(self._engines),
            metavar="NAME",
            help=f"{', '.join(self._engines)} (default: all)",
        )
        self.add_argument(
            "--threads",
            nargs="+",
            type=positive_integer,
            default=list(threads),
            metavar="N",
            help=f"thread counts (default: {' '.join(map(str, threads))})",
        )
        self.add_argument(
            "--rounds",
            type=positive_integer,
            default=rounds,
            metavar="N",
            help=f"turns that each engine takes at each row (default: {rounds})",
        )
        self.add_argument("--json", type=Path, metavar="FILE", help="also save every timing here")

    def add_isa(self) -> None:
        self.add_argument(
            "--isa",
            choices=["avx2"],
            default="avx2" if os.environ.get("XGRAPH_ISA") == "avx2" else None,
            help="cap the instruction set of the engines that allow it: xgraph and openvino",
        )

    def add_seed(self) -> None:
        self.add_argument("--seed", type=natural_number, default=0, help="of the requests")

    def require(self, engines: Sequence[type[Column]]) -> None:
        for engine in engines:
            package = engine.module.partition(".")[0]
            if not engine.in_torch_environment and importlib.util.find_spec(package) is None:
                self.error(
                    f"{engine.name} is missing: pip install . -r benchmarks/requirements.txt"
                )

    def parse(self, *, require_engines: bool = True) -> argparse.Namespace:
        """Also checks what would otherwise fail late, and starts the progress log."""
        arguments = self.parse_args()
        if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
            self.error(f"--json: {arguments.json} is not a file in an existing folder")
        arguments.engines = [self._engines[name] for name in dict.fromkeys(arguments.engines)]
        if require_engines:
            self.require(arguments.engines)
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False  # ONNX Runtime's quantizer gives the root logger a handler too.
        return arguments
