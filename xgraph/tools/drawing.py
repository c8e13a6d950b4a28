"""Draws a graph with Graphviz."""

from __future__ import annotations

import shutil
import subprocess

from xgraph.formats.text.labels import Label, labels
from xgraph.formats.text.writer import setting_text
from xgraph.graph import Graph
from xgraph.ir.attributes import settings
from xgraph.tools.display import printable
from xgraph.value import Value

#: Beyond these, a notebook shows no picture: the layout would hold it up.
_MOST_NODES, _MOST_SECONDS = 1000, 10
_WIDTH = 60
_COLORS = {"port": "#d9e8fb", "product": "#fde3c8", "other": "#f2f2f2"}


def to_dot(graph: Graph) -> str:
    """A box for each port, state and node. Constants are listed in the nodes that read them."""
    names = labels(graph)
    lines = [
        "digraph xgraph {",
        '  node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=10]',
    ]

    def box(identifier: str, kind: str, *label: str) -> None:
        text = "\\n".join(map(_escaped, label))
        lines.append(f'  "{identifier}" [label="{text}", fillcolor="{_COLORS[kind]}"]')

    for source in *graph.inputs, *graph.states:
        box(names[source.value], "port", source.name, source.value.signature)
    for node in graph.nodes:
        kind = "product" if node.op.is_product else "other"
        label = names[node]
        known = filter(None, (label.name or label.scope, label.operator, label.short_place))
        box(label, kind, label, *known, *_details(node, names), f"-> {node.signature}")
        sources = [operand for operand in node.inputs if operand.data is None]
        lines += [f'  "{names[x]}" -> "{names[node]}"' for x in sources]
    for port in graph.outputs:
        box(f"output:{port.external_id}", "port", port.name, port.value.signature)
        if port.value.data is None:
            lines.append(f'  "{names[port.value]}" -> "output:{port.external_id}"')
    for state in graph.states:
        if state.update.data is None:
            edge = f'"{names[state.update]}" -> "{names[state.value]}"'
            lines.append(f"  {edge} [style=dashed, constraint=false]")
    return "\n".join([*lines, "}\n"])


def mimebundle(graph: Graph) -> dict[str, str]:
    """What a notebook shows: a picture, or else a line that says why there is none."""
    program = shutil.which("dot")
    if program is None:
        reason = "Install Graphviz to see it drawn; to_text(brief=True) lists it."
    elif len(graph.nodes) > _MOST_NODES:
        reason = "It is too large to draw here; see to_dot() and to_text(brief=True)."
    else:
        try:
            picture = subprocess.run(
                [program, "-Tsvg"],
                input=to_dot(graph),
                capture_output=True,
                encoding="utf-8",
                timeout=_MOST_SECONDS,
                check=True,
            )
            return {"text/plain": repr(graph), "image/svg+xml": picture.stdout}
        except (OSError, subprocess.SubprocessError) as error:
            reason = f"Graphviz could not draw it: {error}"
    return {"text/plain": f"{graph!r}\n{reason}"}


def _details(node: Value, names: dict[Value, Label]) -> list[str]:
    constants = [
        str(x.data.reshape(-1)[0]) if x.data.size == 1 and not x.quant else x.signature
        for x in node.inputs
        if x.data is not None
    ]
    rows = [", ".join(constants)] if constants else []
    rows += [names[x].name for x in node.inputs if x.data is not None and names[x].name]
    return rows + [f"{name}={setting_text(*rest)}" for name, *rest in settings(node)]


def _escaped(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities even in a plain label."""
    text = printable(text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}...")
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
