"""Inputs from .npy and .npz files, and outputs to them."""

from __future__ import annotations

import contextlib
import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from xgraph.errors import Error
from xgraph.formats.storage import user_path, write_file
from xgraph.graph import Graph, Port
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.tools.inputs import random_inputs

_DAMAGE = EOFError, ValueError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error


def inputs_for(
    graph: Graph, sources: Sequence[str], sizes: Mapping[str, int], seed: int = 0
) -> dict[str, Array]:
    if not sources:
        return random_inputs(graph, sizes, seed=seed)
    if sizes.keys() - graph.state_dims:
        raise Error("the input files fix every size; leave out --dim")
    return read_inputs(graph, sources)


def read_inputs(graph: Graph, sources: Sequence[str]) -> dict[str, Array]:
    """Arrays without an input's name go to the remaining inputs in order."""
    names = [port.name for port in graph.inputs]
    named: dict[str, Array] = {}
    unnamed: list[Array] = []
    ignored: list[str] = []
    for source in sources:
        given = max((n for n in names if source.startswith(f"{n}=")), key=len, default=None)
        path = source if given is None else source[len(given) + 1 :]
        if given is None and "=" in path and not user_path(path).exists():
            raise Error(f"{source!r} is neither a file nor NAME=FILE; the inputs are {names}")
        with _opened(user_path(path)) as arrays:
            if given is not None and given not in arrays and len(arrays) != 1:
                raise Error(f"{path!r} holds {list(arrays)}, but no {given!r}")
            for key in [given] if given is not None and given in arrays else arrays:
                if (name := given or key) in named:
                    raise Error(f"input {name!r} is given twice")
                if name in names:
                    named[name] = arrays[key]
                elif len(arrays) == 1 or key.startswith("arr_"):  # As NumPy calls unnamed arrays.
                    unnamed.append(arrays[key])
                else:
                    ignored.append(key)
    remaining = [name for name in names if name not in named]
    if len(unnamed) != len(remaining):
        found, rest = len(named) + len(unnamed), f", and {ignored}" * bool(ignored)
        raise Error(f"the graph takes the inputs {names}, but the files give {found} of them{rest}")
    named |= zip(remaining, unnamed, strict=True)
    return {port.name: _as_input(port, np.asarray(named[port.name])) for port in graph.inputs}


def _as_input(port: Port, array: Array) -> Array:
    """NumPy saves 64 bits by default. The session refuses an array that really needs them."""
    if array.dtype == "V2":  # The format has no name for bfloat16, and holds two raw bytes.
        array = array.view(dtypes.BFLOAT16)
    exact = None if port.quant or array.dtype == port.dtype else dtypes.exactly(array, port.dtype)
    return array if exact is None else exact


def samples_in(graph: Graph, source: str) -> Iterator[dict[str, Array]]:
    """The inputs in one file, which may stack several samples along a first axis."""
    arrays = read_inputs(graph, [source])
    pieces = [_samples_of(port, arrays[port.name]) for port in graph.inputs]
    if len(set(map(len, pieces))) > 1:
        raise Error(f"the inputs in {source!r} have different numbers of samples")
    for sample in zip(*pieces, strict=True):
        yield {port.name: array for port, array in zip(graph.inputs, sample, strict=True)}


def _samples_of(port: Port, array: Array) -> list[Array]:
    if array.ndim == len(port.shape) + 1:
        return list(array)
    batch = port.shape[0] if port.shape else None
    if isinstance(batch, int) and array.ndim and len(array) > batch > 0 == len(array) % batch:
        return np.split(array, len(array) // batch)
    return [array]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Array]]:
    """The arrays in a file. Those of an .npz are read only if they are used."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            yield {"arr_0": loaded} if isinstance(loaded, np.ndarray) else loaded
    except OSError as error:
        raise Error(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except _DAMAGE:
        raise Error(f"{str(path)!r} is damaged, or is no .npy or .npz file of numbers") from None


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Writes .npy if the name says so, and otherwise .npz. bfloat16 becomes float32."""
    contents = io.BytesIO()
    arrays = {
        name: array.astype(np.float32) if array.dtype == dtypes.BFLOAT16 else array
        for name, array in outputs.items()
    }
    if path.suffix.lower() != ".npy":
        # `np.savez` would take an output called "file" for its own argument.
        with zipfile.ZipFile(contents, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(arrays) == 1:
        np.save(contents, next(iter(arrays.values())))
    else:
        raise Error(f"an .npy file holds one array, but there are {len(arrays)} outputs; use .npz")
    write_file(path, [contents.getvalue()])
