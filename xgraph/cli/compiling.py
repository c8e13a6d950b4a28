"""The command that compiles a graph for the C library."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import click

from xgraph.cli.options import (
    Destination,
    chosen,
    json_option,
    model_argument,
    session_options,
    sizes_option,
    tune_seconds_option,
    tuning_budget,
)
from xgraph.deploy import compiler
from xgraph.formats import load
from xgraph.tools import display
from xgraph.tools.saving import to_json


@click.command()
@model_argument
@click.argument("destination", type=Destination(".xgp"))
@sizes_option("A size, or a range as in batch=1..8. Each dynamic dimension needs one.", ranges=True)
@click.option(
    "--most-found",
    type=click.IntRange(0),
    metavar="SIZE",
    help="Bounds the sizes that a run finds, such as a mask's count or a loop's steps.",
)
@session_options()
@click.option("--tune", is_flag=True, help="Time each step's alternatives, and keep the fastest.")
@tune_seconds_option
@json_option
def compile(
    model: Path, destination: Path, sizes: dict[str, Any], as_json: bool, **options: Any
) -> None:
    """Write a program that the C library runs without Python."""
    ranges = {x: (y.start, y.stop) if isinstance(y, slice) else y for x, y in sizes.items()}
    options["tune"] = tuning_budget(options["tune"], options.pop("tune_seconds"))
    # The tuner has a bar of its own, and a spinner's thread would disturb its timings.
    with contextlib.nullcontext() if options["tune"] else display.waiting("Compiling"):
        compiler.compile(load(model), destination, sizes=ranges, **chosen(options))
    if as_json:
        click.echo(
            to_json({"path": str(destination), "bytes": destination.stat().st_size}), nl=False
        )
