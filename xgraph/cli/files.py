"""The commands that look into graph files, and make new ones."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from xgraph.cli import arrays
from xgraph.cli.options import FILE, json_option, model_argument, sizes_option
from xgraph.errors import Error
from xgraph.formats import SUFFIXES, WRITERS, format_of, load
from xgraph.formats.arrays import fixed_shape, stored_size
from xgraph.formats.text.writer import quant_text, shape_text
from xgraph.graph import Graph, NamedValue, Port
from xgraph.tools import difference, display, quantization
from xgraph.tools.inputs import all_sizes
from xgraph.tools.saving import to_json

_WRITTEN_SUFFIXES = [suffix for suffix, format in SUFFIXES.items() if format in WRITERS]

_destination = click.argument("destination", type=FILE)
_format_option = click.option(
    "--format",
    "format",
    type=click.Choice(list(WRITERS)),
    help=f"Needed unless the destination ends in {', '.join(_WRITTEN_SUFFIXES)}.",
)


def _loaded(model: Path) -> Graph:
    with display.waiting("Loading"):
        return load(model)


@click.command()
@model_argument
@click.option("--text", is_flag=True, help="List every node.")
@click.option("--dot", is_flag=True, help="Print the graph for Graphviz.")
@json_option
def inspect(model: Path, text: bool, dot: bool, as_json: bool) -> None:
    """Describe a graph: its inputs, outputs, ops and weights."""
    if text + dot + as_json > 1:
        raise click.UsageError("choose one of --text, --dot and --json")
    graph = _loaded(model)
    if text or dot:
        click.echo(graph.to_text(brief=True) if text else graph.to_dot(), nl=False)
        return
    ops = Counter(node.op.name for node in graph.nodes).most_common()
    constants = [value for value in graph.values if value.data is not None]
    size = sum(stored_size(fixed_shape(value.dims), value.dtype) for value in constants)
    sides: dict[str, Sequence[NamedValue]] = {"input": graph.inputs, "output": graph.outputs}
    sides |= {"state": graph.states} if graph.states else {}
    if as_json:
        ports = {f"{side}s": list(map(_port_record, ports)) for side, ports in sides.items()}
        counts = {"nodes": len(graph.nodes), "ops": dict(ops), "constants": len(constants)}
        click.echo(to_json({**ports, **counts, "constant_bytes": size}), nl=False)
        return
    rows = [
        (
            side,
            _external_id(p),
            p.name,
            shape_text(p.value),
            (p.quant and quant_text(p.quant, True)) or "",
        )
        for side, members in sides.items()
        for p in members
    ]
    click.echo(display.table(("port", ">id", "name", "type", ""), rows))
    click.echo(f"\n{display.table(('op', '>nodes'), ops)}")
    click.echo(f"\n{len(graph.nodes)} nodes; {len(constants)} constants of {display.size(size)}")


def _external_id(port: NamedValue) -> int | str:
    return port.external_id if isinstance(port, Port) else ""


def _port_record(port: NamedValue) -> dict[str, Any]:
    quant = port.quant and attrs.asdict(port.quant)
    described = {"name": port.name, "external_id": _external_id(port), "dtype": port.dtype.name}
    return described | {"shape": port.shape, "quant": quant}


@click.command()
@model_argument
@_destination
@_format_option
@sizes_option("Fixes a dynamic dimension. If one is given, the others become 1.")
@json_option
def convert(
    model: Path, destination: Path, format: str | None, sizes: dict[str, int], as_json: bool
) -> None:
    """Write a graph in another format."""
    format = format or _format_of(destination)
    with display.waiting("Converting"):
        graph = load(model)
        if sizes:
            fixed = all_sizes(graph, sizes).items()
            graph = graph.specialize(
                {k: n for k, n in fixed if k in sizes or k not in graph.state_dims}
            )
        graph.save(destination, format)
    if as_json:
        click.echo(to_json(_saved(graph, destination, format)), nl=False)


def _format_of(path: Path) -> str:
    if (format := format_of(path)) is None:
        raise click.UsageError(
            f"cannot tell the format of {path.name!r}: end it in .xg, or choose a --format"
        )
    return format


def _saved(graph: Graph, path: Path, format: str) -> dict[str, Any]:
    size = path.stat().st_size
    return {"path": str(path), "format": format, "bytes": size, "nodes": len(graph.nodes)}


@click.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@json_option
def diff(old: Path, new: Path, as_json: bool) -> None:
    """Show how two graphs differ. Exits with 1 if they do."""
    found = difference.diff(_loaded(old), _loaded(new))
    if as_json:
        click.echo(to_json([entry._asdict() for entry in found]), nl=False)
    elif found:
        click.echo("\n".join(map(display.printable, str(found).split("\n"))))
    click.get_current_context().exit(1 if found else 0)


@click.command()
@model_argument
@_destination
@click.option(
    "--scheme",
    type=click.Choice(quantization.SCHEMES),
    default="int8",
    show_default=True,
    help="int8 suits convolutional networks, dynamic-int8 transformers, and int4 language models.",
)
@click.option(
    "-c",
    "--calibration",
    multiple=True,
    type=FILE,
    help="Samples, which int8 needs and int4 can use: an .npy or .npz file, or a folder of them.",
)
@click.option("--exclude", multiple=True, metavar="LAYER", help="A layer to leave as it is.")
@click.option("--report", is_flag=True, help="Show which layers cost the most accuracy.")
@_format_option
@json_option
def quantize(
    model: Path,
    destination: Path,
    scheme: str,
    calibration: list[Path],
    exclude: list[str],
    report: bool,
    format: str | None,
    as_json: bool,
) -> None:
    """Quantize a float graph."""
    format = format or _format_of(destination)
    if not calibration and (report or scheme == "int8"):
        needs = "--report" if report else "int8"
        raise click.UsageError(f"{needs} needs sample inputs; give them with --calibration")
    graph = _loaded(model)
    samples = [
        sample
        for path in itertools.chain.from_iterable(map(_array_files, calibration))
        for sample in arrays.samples_in(graph, str(path))
    ]
    quantized = quantization.quantize(graph, scheme, samples or None, exclude=exclude)
    quantized.save(destination, format)
    errors = quantization.sensitivity(graph, scheme, samples, exclude=exclude) if report else None
    if as_json:
        details = {"scheme": scheme, "sensitivity": errors and attrs.asdict(errors)}
        click.echo(to_json(_saved(quantized, destination, format) | details), nl=False)
    elif errors:
        click.echo(errors)


def _array_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = sorted(path.glob("[!.]*.[nN][pP][yzYZ]"))
    if not found:
        raise Error(f"the folder {str(path)!r} has no .npy or .npz files")
    return found


COMMANDS = inspect, convert, diff, quantize
