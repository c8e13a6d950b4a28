"""Variant lists: YAML files that say with which parameters each template is expanded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from xgraph.shadergen.template import ShaderError

_DEFAULTS = "parameter_names_with_default_values"
_FORALL = "generate_variant_forall"


class Table(dict[Any, Any]):
    """A YAML map that knows where it, and each of its keys, was written."""

    def __init__(self, mark: yaml.Mark) -> None:
        self.path, self.line = mark.name, mark.line + 1
        self.lines: dict[Any, int] = {}

    def error(self, cause: str, key: Any = None) -> ShaderError:
        return ShaderError(self.path, self.lines.get(key, self.line), cause)

    def need(self, key: Any, kind: type) -> Any:
        if not isinstance(self.get(key), kind):
            noun = "map" if kind is Table else "string" if kind is str else "list"
            raise self.error(f"{key} must be a {noun}", key)
        return self[key]

    def tables(self, key: Any) -> list[Table]:
        if not all(isinstance(entry, Table) for entry in self.need(key, list)):
            raise self.error(f"each entry of {key} must be a map", key)
        return list(self[key])


class _Loader(yaml.SafeLoader):
    def table(self, node: yaml.MappingNode) -> Table:
        table = Table(node.start_mark)
        for key, _ in node.value:
            repeated = str(key.value) in table.lines
            table.lines[str(key.value)] = key.start_mark.line + 1
            if repeated:
                raise table.error(f"key {key.value} is repeated", str(key.value))
        table.update(self.construct_mapping(node, deep=True))
        return table

    def items(self, node: yaml.SequenceNode) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.table)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.items)


def read(path: Path) -> Table | None:
    """A file's entries by template name, or None if it is empty."""
    try:
        with path.open("rb") as file:
            document = yaml.load(file, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise ShaderError(path, line, str(error.problem)) from None
    except (yaml.YAMLError, OSError) as error:
        raise ShaderError(path, None, str(error)) from None
    if document is not None and not isinstance(document, Table):
        raise ShaderError(path, 1, "expected a map from template names to their variants")
    return document


class _Choice(NamedTuple):
    suffix: str
    values: dict[str, Any]


def variants(entry: Table, executorch: bool) -> Iterator[dict[str, Any]]:
    """The parameters of each shader that a template's entry asks for."""
    defaults = entry.need(_DEFAULTS, Table)
    known = {"NAME", _FORALL, *defaults}
    if executorch and entry.get(_FORALL):
        known.update(entry.need(_FORALL, Table))
    for variant in entry.tables("shader_variants"):
        base = variant.need("NAME", str)
        for key in variant:
            if key not in known:
                raise variant.error(f"variant {base} sets {key}, which has no default", key)
        owner = variant if _FORALL in variant else entry
        forall = owner.need(_FORALL, Table) if owner.get(_FORALL) else {}
        axes = [_choices(forall, key, executorch) for key in forall if key not in variant]
        for choices in itertools.product(*axes):
            parameters = {**defaults, **variant}
            parameters.pop(_FORALL, None)
            for choice in choices:
                parameters.update(choice.values)
            parameters["NAME"] = "_".join([base, *(c.suffix for c in choices if c.suffix)])
            if executorch and forall:
                parameters["VARIANT_NAME"] = base
            yield parameters


def _choices(forall: Any, key: str, executorch: bool) -> list[_Choice]:
    if executorch and str(key).rstrip("0123456789") == "combination":
        return list(_combinations(forall.need(key, Table)))
    choices = []
    for entry in forall.tables(key):
        if executorch and "RANGE" in entry:
            ends = entry.need("RANGE", list)
            if list(map(type, ends)) != [int, int]:
                raise entry.error("RANGE must be two integers", "RANGE")
            prefix = f"{entry['SUFFIX']}_" if entry.get("SUFFIX") else ""
            choices += [_Choice(f"{prefix}{i}", {key: i}) for i in range(ends[0], ends[1] + 1)]
            continue
        if "VALUE" not in entry:
            raise entry.error(f"each entry of {key} needs a VALUE")
        if executorch and entry["VALUE"] in ("int", "uint"):
            raise entry.error(f"write {entry['VALUE']}32, not {entry['VALUE']}", "VALUE")
        suffix = entry.get("SUFFIX", entry["VALUE"])
        if not executorch and not isinstance(suffix, str):
            raise entry.error(f"{key} = {entry['VALUE']} needs a SUFFIX that is a string")
        choices.append(_Choice(str(suffix), {key: entry["VALUE"]}))
    return choices


def _combinations(table: Table) -> Iterator[_Choice]:
    names = table.need("parameter_names", list)
    for combo in table.tables("combos"):
        values = combo.need("parameter_values", list)
        if len(values) != len(names):
            raise combo.error(f"expected one value for each of {names}", "parameter_values")
        suffix = combo.get("suffix", "_".join(str(value) for value in values if value != ""))
        yield _Choice(str(suffix), dict(zip(names, values, strict=True)))
