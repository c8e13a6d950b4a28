"""The `bench` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from xgraph.cli import arrays
from xgraph.cli.options import (
    FILE,
    Destination,
    chosen,
    input_options,
    json_option,
    list_option,
    session_options,
    tune_seconds_option,
    tuning_budget,
)
from xgraph.formats import load
from xgraph.tools.bench import bench as bench_graphs
from xgraph.tools.gate import ALLOWANCES
from xgraph.tools.peers import LIBRARIES
from xgraph.tools.results import Results
from xgraph.tools.saving import to_json
from xgraph.tools.sweeps import random_sizes


def _forced(context: click.Context, option: click.Parameter, given: Any) -> Any:
    force = {}
    for setting in given:
        key, _, names = setting.rpartition("=")
        if not key or key in force:
            raise click.BadParameter(f"give each one once, as in tile=all, not {setting!r}")
        force[key] = [name.strip() for name in names.split(",")]
    return force or None


@click.command()
@click.argument("models", nargs=-1, required=True, type=FILE)
@input_options(sweep=True)
@click.option(
    "--draws", type=click.IntRange(1), help="How many sizes --dim n=1..512 draws; 16 by default."
)
@click.option("--seed", type=click.IntRange(0), help="The seed for the sizes that --dim draws.")
@session_options(sweep=True)
@list_option("--optimize", click.BOOL, "Whether to fold and fuse, as in on,off.")
@click.option(
    "--force",
    multiple=True,
    callback=_forced,
    metavar="KEY=NAME,...",
    help="Steps' algorithms or tiles, as in algorithm=gemm or tile@conv2d:12=all.",
)
@click.option("--tune", is_flag=True, help="Tune each case, and give its ratio to the default.")
@tune_seconds_option
@click.option("--cache", "tuning_cache", type=FILE, help="Keep the tuned programs in this file.")
@list_option(
    "--versus", click.STRING, "Compare the values of this setting, or the models with 'graph'."
)
@list_option("--against", click.Choice(list(LIBRARIES)), "Compare with onnxruntime or openvino.")
@click.option(
    "--cold", is_flag=True, default=None, help="Empty the processor's caches before each run."
)
@click.option("--seconds", type=float, help="How long to time each case; 0.5 by default.")
@click.option(
    "--save",
    type=Destination(".json", ".csv"),
    multiple=True,
    help="Save the results, as .json or .csv.",
)
@click.option("--plot", type=FILE, help="Draw the sweep or its ratios, as .png, .svg or .pdf.")
@click.option("--roofline", type=FILE, help="Draw the roofline.")
@click.option(
    "--baseline",
    type=FILE,
    help="Saved results. Exit with 1 if a case is slower than there, or not comparable.",
)
@click.option(
    "--tolerance",
    default=0.05,
    show_default=True,
    help="The least relative change from the baseline that counts.",
)
@list_option(
    "--allow",
    click.Choice(ALLOWANCES),
    "What may differ from the baseline: device, graph or missing.",
)
@json_option
def bench(
    models: list[Path],
    save: list[Path],
    plot: Path | None,
    roofline: Path | None,
    baseline: Path | None,
    tolerance: float,
    allow: list[str] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time graphs. Every combination of the settings given as lists runs.

    Saved results (.json) in place of the graphs are shown, drawn or compared without timing.
    """
    if allow and baseline is None:
        raise click.UsageError("--allow needs a --baseline")
    earlier = None if baseline is None else Results.load(baseline)
    results = _results(models, **options)
    if not as_json:
        click.echo(results)
    # A run that fails the gate must not become the baseline, or the next one would pass.
    replacing = [x for x in save if baseline and x.exists() and x.samefile(baseline)]
    for path in save:
        if path not in replacing:
            results.save(path)
    if plot is not None:
        results.plot(plot, y="ratio" if results.ratios else "gflops")
    if roofline is not None:
        results.plot_roofline(roofline)
    changes = None
    if earlier is not None:
        changes = results.compare(earlier, tolerance=tolerance, allow=allow or ())
        click.echo(f"\n{changes}", err=as_json)
        if replacing and changes.passed:
            results.save(replacing[0])
        elif replacing:
            click.echo("The baseline is kept as it was.", err=as_json)
    if as_json:
        click.echo(to_json(results.record() | (changes.record() if changes else {})), nl=False)
    click.get_current_context().exit(1 if changes and not changes.passed else 0)


def _results(
    models: list[Path],
    sources: list[str],
    sizes: dict[str, Any],
    draws: int | None,
    seed: int | None,
    tune: bool,
    tune_seconds: float | None,
    **options: Any,
) -> Results:
    budget = tuning_budget(tune, tune_seconds)
    if tune:
        options["tune"] = [False, budget]
        options["versus"] = list(dict.fromkeys([*(options["versus"] or ()), "tune"]))
    elif options["tuning_cache"]:
        raise click.UsageError("--cache needs --tune")
    drawing, options = chosen({"count": draws, "seed": seed}), chosen(options)
    ranges = {name: size for name, size in sizes.items() if isinstance(size, slice)}
    if drawing and not ranges:
        raise click.UsageError("--draws and --seed need a range of sizes, as in --dim n=1..512")
    if any(path.suffix.lower() == ".json" for path in models):
        if len(models) > 1 or sources or sizes or options:
            raise click.UsageError(
                "saved results stand alone; compare two as in NEW.json --baseline OLD.json"
            )
        return Results.load(models[0])
    sizes |= {name: random_sizes(x.start, x.stop, **drawing) for name, x in ranges.items()}
    inputs = arrays.read_inputs(load(models[0]), sources) if sources else None
    # A model beside itself shows how much of a difference is noise.
    names = (f"{x} ({i + 1})" if x in models[:i] else str(x) for i, x in enumerate(models))
    subjects = dict(zip(names, models, strict=True)) if len(models) > 1 else models[0]
    return bench_graphs(subjects, inputs, sizes=sizes, **options)
