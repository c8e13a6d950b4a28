"""Reads the text form. Python's parser makes each line's syntax tree, which is only looked at."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.formats import arrays, replay
from xgraph.formats.replay import TensorType
from xgraph.formats.text import builder_calls
from xgraph.formats.text.digests import Digest, Digests
from xgraph.formats.text.literals import FLOAT64, Misplaced, parse_array, parse_number, short_digest
from xgraph.formats.text.writer import END, HEADER
from xgraph.graph import Graph
from xgraph.ir import dim_text, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.naming import View
from xgraph.ir.node import OPS, check_count
from xgraph.ir.origin import Origin, inheriting
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.control import SIZE
from xgraph.value import Value

_ITEM_KINDS = {"Ints": "int", "Floats": "float", "Shape": "dim"}
#: Version 1 has no last line to mark its end.
_HEADERS = "xgraph 1", HEADER
#: Placeholders for scales take memory, although the text is short.
_MOST_SCALES = 1 << 28
_ArrayParser: TypeAlias = Callable[[str, ast.expr, tuple[int, ...], DType], Array]


def read(data: memoryview, path: Path | None = None) -> Graph:
    return _read(data, _Parser(path, takes_digests=False))


def read_outline(data: memoryview, path: Path | None) -> tuple[Graph, Digests]:
    """The graph, with placeholders for the arrays of which the text has only a digest."""
    parser = _Parser(path, takes_digests=True)
    return _read(data, parser), parser.digests


def _read(data: memoryview, parser: _Parser) -> Graph:
    header, has_ended = "", False
    try:
        lines = re.split(r"\r\n|\r|\n", str(data, "utf-8-sig"))
    except UnicodeDecodeError as error:
        *above, start = (error.object[: error.start].decode() + "?").split("\n")
        raise Error(f"line {len(above) + 1}, column {len(start)}: the text is not UTF-8") from None
    check_count(len(lines) - lines.count(""), "lines")
    for number, line in enumerate(lines, 1):
        code = line.strip()
        if not code or code.startswith("#"):
            continue
        try:
            if not header:
                header = " ".join(code.partition("#")[0].split())
                if header not in _HEADERS:
                    raise Error(f"this xgraph reads the versions {_HEADERS}, not {code[:40]!r}")
            elif has_ended:
                raise Error(f"only comments may follow the line {END!r}")
            elif code.partition("#")[0].rstrip() == END:
                has_ended = True
            else:
                with np.errstate(all="ignore"):
                    parser.line(number, code)
        except (Error, SyntaxError) as error:
            column = len(line) - len(line.lstrip()) + _column(error, code)
            cause = error.msg if isinstance(error, SyntaxError) else error
            raise Error(f"line {number}, column {column}: {cause}") from None
    if header == HEADER and not has_ended:
        raise Error(f"the text is truncated: its last line must be {END!r}")
    return parser.builder.build()


def _column(error: Exception, code: str) -> int:
    if isinstance(error, Misplaced):
        # Syntax trees count UTF-8 bytes, and editors count characters.
        return len(code.encode()[: error.where.col_offset].decode()) + 1
    return max(error.offset or 1, 1) if isinstance(error, SyntaxError) else 1


class _Parser:
    def __init__(self, path: Path | None, takes_digests: bool) -> None:
        self.builder, self.takes_digests = Builder(), takes_digests
        self.file, self.number = str(path or "<text>"), 0
        self.digests: Digests = {}
        #: Those of the value that is being read.
        self.pending: dict[str, Digest] = {}
        self.variables: dict[str, Value] = {}
        #: The constants so far. They are hashed only once a line names one by its digest.
        self.unhashed: list[Array] = []
        self.hashed: dict[tuple[str, tuple[int, ...], DType], Array] = {}

    def line(self, number: int, code: str) -> None:
        self.number = number
        try:
            for statement in ast.parse(code).body:
                self.statement(statement)
        except (RecursionError, MemoryError):
            raise Error("the line nests too deeply") from None
        except ValueError as error:  # A null byte, or an integer with thousands of digits.
            raise Error(str(error)) from None

    def statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.AnnAssign(ast.Name(name), annotation, ast.Call() | ast.BinOp() as tree):
                self.variables[name] = self.node(tree, _type(annotation, self.array))
            case ast.Assign([ast.Name(name)], ast.Call() | ast.BinOp() as tree):
                self.variables[name] = self.node(tree, None)
            case ast.Expr(ast.Call(ast.Name("name"), [ast.Constant(str(name)), value]) as call):
                is_replaceable = _keywords(call, {"replaceable": "bool"}).get("replaceable", True)
                variable, view = _view(value)
                replay.name(self.operand(variable), name, view, bool(is_replaceable))
            case ast.Expr(ast.Call(ast.Name("output"), [ast.Constant(str(name)), value]) as call):
                self.builder.output(name, self.operand(value), external_id=_external_id(call))
            case ast.Expr(ast.Call(ast.Name("update"), [state, value], [])):
                self.builder.update(self.operand(state), self.operand(value))
            case _:
                raise Misplaced(statement, "expected x: type = op(...) or output('name', x)")

    def node(self, tree: ast.expr, stated: TensorType | None) -> Value:
        fields: dict[str, Any] = {}
        match tree:
            case ast.BinOp(call, ast.MatMult(), ast.Call(ast.Name("origin"), []) as origin):
                tree, fields = call, _keywords(origin, dict.fromkeys(Origin._fields[:3], "str"))
        if not isinstance(tree, ast.Call) or not all(type(x) is str for x in fields.values()):
            raise Misplaced(tree, "expected op(...), or op(...) @ origin(scope='name')")
        with inheriting(Origin(**fields, code=self.file, offset=self.number)):
            value = self.value(tree, stated)
        self.digests |= {(value, part): digest for part, digest in self.pending.items()}
        self.pending.clear()
        return value

    def value(self, call: ast.Call, stated: TensorType | None) -> Value:
        try:
            match call, stated:
                case ast.Call(ast.Name("input"), [ast.Constant(str(name))]), TensorType() as kind:
                    quant, id = kind.fixed_quant(), _external_id(call)
                    return self.builder.input(
                        name, kind.shape, kind.dtype, quant=quant, external_id=id
                    )
                case ast.Call(
                    ast.Name("state"), [ast.Constant(str(name))], []
                ), TensorType() as kind:
                    return self.builder.state(
                        name, kind.shape, kind.dtype, quant=kind.fixed_quant()
                    )
                case ast.Call(ast.Name("state")), _:
                    raise Error("expected x: type = state('name')")
                case ast.Call(ast.Name("constant"), [data], []), TensorType() as kind:
                    array = self.constant(data, arrays.fixed_shape(kind.shape), kind.dtype)
                    return Value.new_constant(array, kind.fixed_quant())
                case ast.Call(ast.Name("input" | "constant")), _:
                    raise Error("expected x: type = input('name') or x: type = constant(data)")
                case ast.Call(ast.Name(op)), _:
                    return self.apply(op, call, stated)
                case ast.Call(ast.Attribute(ast.Name() as first, op), rest, keywords), _:
                    plain = ast.Call(call.func, [first, *rest], keywords)
                    return self.apply(op, plain, stated)
            raise Error("expected the name of an op")
        except Misplaced:
            raise
        except Error as error:
            raise Misplaced(call, str(error)) from None

    def apply(self, op: str, call: ast.Call, stated: TensorType | None) -> Value:
        """A core op, or else the builder's op of that name."""
        if op not in OPS:
            if op not in builder_calls.methods():
                raise builder_calls.refusal(op)
            return builder_calls.apply(op, call, self.operand, stated)
        try:
            attributes = _keywords(call, OPS[op].attributes)
            node = replay.apply(op, tuple(map(self.operand, call.args)), attributes, stated)
        except Error as core_error:
            if op not in builder_calls.methods():
                raise
            try:
                return builder_calls.apply(op, call, self.operand, stated)
            except Error as error:
                has_core_form = {x.arg for x in call.keywords} >= OPS[op].attributes.keys()
                raise core_error if has_core_form else error from None
        self.builder._found += [node] * (node.op is SIZE)
        return node

    def constant(self, tree: ast.expr, shape: tuple[int, ...], dtype: DType) -> Array:
        if digest := Digest.parse(tree):
            self.hashed |= {(short_digest(a), a.shape, a.dtype): a for a in self.unhashed}
            self.unhashed.clear()
            if (digest.sha256, shape, dtype) in self.hashed:
                return self.hashed[digest.sha256, shape, dtype]
            return self.array("data", tree, shape, dtype)
        self.unhashed.append(parse_array(tree, shape, dtype))
        return self.unhashed[-1]

    def array(self, part: str, tree: ast.expr, shape: tuple[int, ...], dtype: DType) -> Array:
        if not self.takes_digests or (digest := Digest.parse(tree)) is None:
            return parse_array(tree, shape, dtype)
        if part != "data" and math.prod(shape) > _MOST_SCALES:
            raise Misplaced(tree, f"a digest may stand for at most {_MOST_SCALES:,} scales")
        self.pending[part] = digest
        return np.broadcast_to(np.array(part == "scale").astype(dtype), shape)

    def operand(self, tree: ast.expr) -> Value:
        if not isinstance(tree, ast.Name):
            raise Misplaced(tree, "expected a variable; a constant takes a line of its own")
        if tree.id not in self.variables:
            raise Misplaced(tree, f"no earlier line sets {tree.id!r:.60}")
        return self.variables[tree.id]


def _view(tree: ast.expr) -> tuple[ast.expr, View]:
    """The variable and the steps of x.transpose([1, 0]).reshape([6])."""
    match tree:
        case ast.Call(ast.Attribute(operand, "transpose" | "reshape" as kind), [items], []):
            variable, view = _view(operand)
            step = kind, _setting(items, "Ints" if kind == "transpose" else "Shape")
            return variable, (*view, step)
    return tree, ()


def _external_id(call: ast.Call) -> int | None:
    return _keywords(call, {"id": "int"}).get("id")


def _keywords(call: ast.Call, kinds: dict[str, str]) -> dict[str, Any]:
    settings = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg not in kinds or keyword.arg in settings:
            raise Misplaced(keyword, f"expected each of the attributes {list(kinds)} only once")
        settings[keyword.arg] = _setting(keyword.value, kinds[keyword.arg])
    return settings


def _setting(tree: ast.expr, kind: str) -> Any:
    match kind, tree:
        case "int" | "float", _:
            return parse_number(tree, FLOAT64 if kind == "float" else dtypes.INT64).item()
        case "dim", _:
            return _dim(tree)
        # Which of the two it must be is checked once older forms have been upgraded.
        case "bool" | "str", ast.Constant(bool(setting) | str(setting)):
            return setting
        case _, ast.List(items) | ast.Tuple(items) if kind in _ITEM_KINDS:
            return tuple(_setting(item, _ITEM_KINDS[kind]) for item in items)
    raise Misplaced(tree, f"expected a {'list' if kind in _ITEM_KINDS else kind}")


def _dim(tree: ast.expr) -> Dim:
    try:
        return dim_text.from_syntax(tree)
    except Error as error:
        raise Misplaced(tree, str(error)) from None


def _type(tree: ast.expr, array: _ArrayParser) -> TensorType:
    match tree:
        case ast.BinOp(ast.Name() | ast.Subscript() as plain, ast.MatMult(), quant):
            stated = _type(plain, array)
            return stated._replace(quant=_quant(quant, stated, array))
        case ast.Name(name):
            sizes = []
        case ast.Subscript(ast.Name(name), index):
            sizes = index.elts if isinstance(index, ast.Tuple) else [index]
        case _:
            raise Misplaced(tree, "expected a type, such as float32[batch, 3]")
    if name not in dtypes.BY_NAME:
        raise Misplaced(tree, f"expected one of the dtypes {', '.join(dtypes.BY_NAME)}")
    return TensorType.checked(dtypes.BY_NAME[name], tuple(map(_dim, sizes)))


def _quant(tree: ast.expr, stated: TensorType, array: _ArrayParser) -> Quant:
    match tree:
        case ast.Name("dynamic"):
            return DYNAMIC
        case ast.Call(ast.Name("quant"), [scales, *rest]) if len(rest) < 2:
            where = _keywords(tree, {"axis": "int", "block": "int"})
            axis, block = where.get("axis"), where.get("block")
            shape = arrays.fixed_shape(replay.scales_shape(stated.shape, axis, block))
            zero_points = array("zero point", rest[0], shape, dtypes.INT32) if rest else 0
            return Quant(array("scale", scales, shape, dtypes.FLOAT32), zero_points, axis, block)
    raise Misplaced(tree, "expected quant(scale, zero_point) or dynamic")
