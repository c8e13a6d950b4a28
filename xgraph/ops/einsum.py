"""Einstein sums, as matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOATS
from xgraph.ops.method import check_size

if TYPE_CHECKING:
    from xgraph.value import Value

#: What a dynamic size counts as when the order of the products is chosen.
_LARGE = 256


def exact_matmul(x: Value, y: Value) -> Value:
    """`x @ y`, for plain integers too."""
    if x.real_dtype in FLOATS:
        return x @ y
    if y.ndim == 1:
        return (x * y).sum(-1).astype(x.dtype)
    return (x.expand_dims(-1) * (y if x.ndim == 1 else y.expand_dims(-3))).sum(-2).astype(x.dtype)


class _Term:
    """An operand, with a label for each axis."""

    def __init__(self, value: Value, labels: list[str]) -> None:
        while repeated := next((label for label in labels if labels.count(label) > 1), None):
            first = labels.index(repeated)
            second = labels.index(repeated, first + 1)
            rest = [i for i in range(len(labels)) if i not in (first, second)]
            squares = value.transpose([*rest, first, second]).fuse_dims(len(rest), 2)
            check_size(value.dims[second], size := value.dims[first], f"each axis {repeated!r}")
            value = squares.gather(value.new_range(0, size, size + 1), -1)
            labels = [*(labels[i] for i in rest), repeated]
        self.value, self.labels = value, labels

    def sizes(self, labels: list[str]) -> list[dims.Dim]:
        return [self.value.dims[self.labels.index(label)] for label in labels]

    def only(self, labels: list[str]) -> _Term:
        """Sums over the other labels, and puts these in order."""
        dropped = [i for i, label in enumerate(self.labels) if label not in labels]
        kept = [label for label in self.labels if label in labels]
        wanted = [label for label in labels if label in kept]
        value = self.value.sum(dropped).astype(self.value.dtype) if dropped else self.value
        return _Term(value.transpose([kept.index(label) for label in wanted]), wanted)

    def cost(self, other: _Term, needed: set[str]) -> int:
        """The elements of their contraction, for sizes that are not small."""
        sizes = dict(
            zip(self.labels + other.labels, self.value.dims + other.value.dims, strict=True)
        )
        return math.prod(
            n if isinstance(n, int) else _LARGE for x, n in sizes.items() if x in needed
        )

    def contract(self, other: _Term, needed: set[str]) -> _Term:
        shared = [label for label in self.labels if label in other.labels]
        batch, inner = ([x for x in shared if (x in needed) == kept] for kept in (True, False))
        rows, columns = (
            [x for x in term.labels if x in needed and x not in shared] for term in (self, other)
        )
        if not inner or not (rows or columns):
            return self._multiplied(other, batch + rows + columns, inner)
        depth = dims.broadcast_shapes(tuple(self.sizes(inner)), tuple(other.sizes(inner)))

        def matrices(term: _Term, outer: list[str]) -> Value:
            front, sizes = term.sizes(batch), term.sizes(outer)
            value = term.only(batch + outer + inner).value.broadcast_to([*front, *sizes, *depth])
            return value.reshape(*front, dims.product(sizes), dims.product(depth))

        product = exact_matmul(matrices(self, rows), matrices(other, columns).swapaxes(-1, -2))
        shape = [*product.dims[:-2], *self.sizes(rows), *other.sizes(columns)]
        return _Term(product.reshape(shape), batch + rows + columns)

    def _multiplied(self, other: _Term, kept: list[str], summed: list[str]) -> _Term:
        """For what would be a product of single numbers, or of single rows."""
        order = kept + summed
        x, y = (
            term.only(order).value.expand_dims(
                [i for i, n in enumerate(order) if n not in term.labels]
            )
            for term in (self, other)
        )
        return _Term(x * y, order).only(kept)


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are labelled by number, from the last."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text):
        raise Error(f"{text!r:.60} is not a term of an equation")
    front, ellipsis, back = text.partition("...")
    hidden = rank - len(front + back) if ellipsis else 0
    labels = [*front, *map(str, range(hidden)[::-1]), *back]
    if len(labels) != rank:
        raise Error(f"the term {text!r:.60} does not fit rank {rank}")
    return labels


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise Error(f"the equation has {len(texts)} terms, but there are {len(operands)} operands")
    labels = [_labels(text, x.ndim) for text, x in zip(texts, operands, strict=True)]
    hidden = len({label for term in labels for label in term if label.isdigit()})
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    wanted = _labels(right, len(right.replace("...", "?" * hidden)))
    terms = list(map(_Term, operands, labels))

    def needed(*pair: _Term) -> set[str]:
        return set(wanted).union(*(term.labels for term in terms if term not in pair))

    while len(terms) > 1:
        a, b = min(itertools.combinations(terms, 2), key=lambda p: p[0].cost(p[1], needed(*p)))
        terms = [a.contract(b, needed(a, b)), *(term for term in terms if term not in (a, b))]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(terms[0].labels):
        raise Error(f"the output {right!r:.60} must name axes of the inputs, once each")
    return terms[0].only(wanted).value
