"""Times ResNet-50 from the start of a process, and then its runs, in C and in Python."""

import compileall
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import xgraph as xg
from benchmarks import report
from benchmarks.catalog import MODELS
from benchmarks.engines import OnnxRuntime, Settings, XGraph
from benchmarks.measure import Comparison, Measurement, Workload, relative_error, turns
from benchmarks.models import workload_of
from benchmarks.options import Parser
from benchmarks.paths import CHECKOUT
from benchmarks.prepare import run

_RUNS = 8
_SESSION = "xgraph in Python"


def _commands(workload: Workload, threads: int, folder: Path) -> dict[str, list[object]]:
    """Prepares each engine's files. Its command then lacks only the output and the runs."""
    model, inputs = workload.files[OnnxRuntime], workload.samples[0]
    (x,) = inputs.values()
    x.tofile(raw := folder / "input")
    np.save(array := folder / "input.npy", x)

    graph, library = xg.load(model), xg.get_library_dir()
    xg.compile(graph, program := folder / "model.xgp", threads=threads)
    graph.save(saved := folder / "model.xg")
    source, executable = Path(__file__).with_name("time_program.c"), folder / "time_program"
    linking = f"-L{library}", f"-Wl,-rpath,{library}", "-lxgraph"
    run("cc", "-O2", f"-I{xg.get_include()}", source, *linking, "-o", executable)

    commands: dict[str, list[object]] = {XGraph.name: [executable, program, raw]}
    script = sys.executable, "-m", "benchmarks.time_session"
    for name, engine, path in (_SESSION, XGraph, saved), (OnnxRuntime.name, OnnxRuntime, model):
        engine(path, inputs, Settings(threads, cache=folder)).called(inputs)()
        commands[name] = [*script, engine.name, path, folder / engine.name, threads, array]
    return commands


def compare(workload: Workload, threads: int, rounds: int, folder: Path) -> list[Comparison]:
    commands, output = _commands(workload, threads, folder), folder / "output"
    starts, runs = (
        {name: Measurement(comparable=name != _SESSION) for name in commands} for _ in range(2)
    )
    for name in turns(list(commands), rounds):
        words = [str(word) for word in (*commands[name], output, _RUNS)]
        start = time.perf_counter()
        with subprocess.Popen(words, stdout=subprocess.PIPE, cwd=CHECKOUT) as process:
            assert process.stdout
            process.stdout.readline()
            starts[name].seconds.append(time.perf_counter() - start)
            runs[name].seconds += map(float, process.stdout)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, words)
        error = relative_error([np.fromfile(output, np.float32)], workload.expected)
        starts[name].note_error(error, workload.tolerance)
    return [
        Comparison("from the start to the first result", threads, starts),
        Comparison("a later run", threads, runs),
    ]


def main() -> int:
    arguments = Parser("c_library", __doc__, [XGraph, OnnxRuntime], rounds=9).parse()
    compileall.compile_dir(Path(xg.__file__).parent, quiet=2)
    workload, rows = workload_of(MODELS["resnet50"], [OnnxRuntime], "float32"), []
    for threads in arguments.threads:
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(workload, threads, arguments.rounds, Path(folder))
    report.print_times(workload.name, rows)
    return report.finish(rows, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
