"""The commands that use a device."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import attrs
import click
import numpy as np

from xgraph.cli import arrays
from xgraph.cli.benchmarking import bench
from xgraph.cli.options import (
    FILE,
    Destination,
    chosen,
    input_options,
    json_option,
    model_argument,
    session_options,
)
from xgraph.errors import Error
from xgraph.formats import load
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.runtime.session import Session
from xgraph.tools import display
from xgraph.tools.compare import compare as compare_nodes
from xgraph.tools.inputs import starting_state
from xgraph.tools.saving import to_json

_VALUES_SHOWN = 5


@click.command()
@model_argument
@input_options()
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed for random inputs.")
@click.option(
    "-o", "--output", type=Destination(".npz", ".npy"), help="Save the outputs, as .npz or .npy."
)
@session_options()
@click.option(
    "--cache", type=FILE, help="Keep the compiled code in this file, to start sooner next time."
)
@json_option
def run(
    model: Path,
    sources: list[str],
    sizes: dict[str, int],
    seed: int,
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a graph once, and print or save its outputs."""
    with display.waiting("Running"):
        graph = load(model)
        inputs = arrays.inputs_for(graph, sources, sizes, seed)
        with Session(graph, **chosen(options)) as session:
            outputs = session.run(inputs, state=starting_state(graph, sizes))
    if output is not None:
        arrays.write_outputs(output, outputs)
    if as_json:
        records = {
            name: {"dtype": array.dtype.name, "shape": array.shape}
            | ({} if output else {"values": _numbers(array).tolist()})
            for name, array in outputs.items()
        }
        click.echo(to_json({"outputs": records}), nl=False)
    else:
        header = ("output", "type", ">min", ">max", ">mean", "values")
        click.echo(display.table(header, [(name, *_summary(a)) for name, a in outputs.items()]))


def _numbers(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype in dtypes.FLOATS else array


def _summary(array: Array) -> list[str]:
    numbers = _numbers(array).reshape(-1)
    with np.errstate(all="ignore"):
        figures = [f"{f(numbers):.5g}" if numbers.size else "" for f in (np.min, np.max, np.mean)]
    style = ".5g" if array.dtype in dtypes.FLOATS else ""
    first = " ".join(format(number, style) for number in numbers[:_VALUES_SHOWN])
    more = " ..." * (numbers.size > _VALUES_SHOWN)
    return [f"{array.dtype}{list(array.shape)}", *figures, first + more]


@click.command()
@model_argument
@input_options()
@session_options()
@click.option("--top", type=click.IntRange(1), help="Show only this many, the slowest first.")
@click.option("--by-scope", is_flag=True, help="Sum the times by scope.")
@click.option("--depth", type=click.IntRange(1), help="Sum by scope, down to this depth.")
@click.option("--plan", "plan_only", is_flag=True, help="List the steps without running them.")
@click.option("--trace", type=Destination(".json"), help="Save a trace for Perfetto, as .json.")
@json_option
def profile(
    model: Path,
    sources: list[str],
    sizes: dict[str, int],
    top: int | None,
    by_scope: bool,
    depth: int | None,
    plan_only: bool,
    trace: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time each step of a graph."""
    if plan_only and (top or trace or by_scope or depth):
        raise click.UsageError("--plan has no times for --top or --trace, or to sum by scope")
    with display.waiting("Loading"):
        graph = load(model)
        inputs = arrays.inputs_for(graph, sources, sizes)
        session = Session(graph, **chosen(options))
    with session:
        if plan_only:
            plan = session.plan(inputs, state=starting_state(graph, sizes))
            click.echo(plan.to_json().rstrip() if as_json else plan)
            return
        timed = session.profile(inputs, state=starting_state(graph, sizes))
    if by_scope or depth:
        sums = timed.by_scope(depth)
        click.echo(to_json(sums).rstrip() if as_json else sums.table(top))
    else:
        click.echo(timed.to_json().rstrip() if as_json else timed.table(top))
    if trace is not None:
        timed.save_trace(trace)


@click.command()
@model_argument
@input_options()
@session_options()
@click.option("--tolerance", type=float, help="The relative error that a node may have.")
@json_option
def compare(
    model: Path, sources: list[str], sizes: dict[str, int], as_json: bool, **options: Any
) -> None:
    """Find the first node whose result differs from the NumPy reference."""
    with display.waiting("Comparing"):
        graph = load(model)
        inputs = arrays.inputs_for(graph, sources, sizes)
        state = starting_state(graph, sizes)
        found = compare_nodes(graph, inputs, state=state, **chosen(options))
    click.echo(to_json(found.record()).rstrip() if as_json else found)
    click.get_current_context().exit(1 if found else 0)


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the devices that can run a graph."""
    from xgraph import cpu, vulkan

    isas, threads = cpu.available_isas(), cpu.default_threads()
    rows = [("cpu", f"{', '.join(isas)}; {threads} threads")]
    records: list[dict[str, Any]] = [{"isas": isas, "threads": threads}]
    try:
        for info in vulkan.devices():
            state = f"lacks {info.missing}" if info.missing else f"tier {info.tier}"
            rows.append((f"vulkan:{info.index}", f"{info.name}; {info.driver}; {state}"))
            records.append(attrs.asdict(info, filter=lambda field, _: bool(field.repr)))
    except Error as error:
        click.echo(f"no Vulkan: {display.printable(str(error))}", err=True)
    rows.append(("reference", "NumPy"))
    records.append({})
    if as_json:
        pairs = zip(rows, records, strict=True)
        click.echo(to_json([{"device": row[0], **record} for row, record in pairs]), nl=False)
    else:
        click.echo(display.table(("device", "what"), rows))


COMMANDS = run, bench, profile, compare, devices
