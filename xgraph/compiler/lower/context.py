"""The state that lowering rules share."""

from __future__ import annotations

from xgraph.compiler.lower.formula import copy_of
from xgraph.compiler.lower.narrow_weights import BlockSize
from xgraph.compiler.lower.primitives import Map, Primitive
from xgraph.compiler.lower.view import View
from xgraph.ir.dims import Shape
from xgraph.value import Value


class Context:
    def __init__(
        self,
        views: dict[Value, View],
        outputs: list[View],
        places: dict[Value, View],
        block_size: BlockSize | None,
    ) -> None:
        self.views, self.places, self.block_size = views, places, block_size
        self.outputs = outputs
        self.primitives: list[Primitive] = []
        #: The scale and zero point of each row of a dynamically quantized value.
        self.row_parameters: dict[Value, View] = {}
        #: The products that read each value that is quantized in blocks.
        self.block_readers: dict[Value, list[Value]] = {}
        #: For those of them that multiply integers, the output of `QuantizeBlocks`.
        self.quantized_blocks: dict[Value, View] = {}
        #: By call and position, the outputs of custom ops that no node has taken yet.
        self.spare_outputs: dict[tuple[object, int], View] = {}
        #: The nodes being lowered.
        self.nodes: tuple[Value, ...] = ()
        #: Whether the back end implements `RoundBlocks`.
        self.rounds_blocks = False

    def emit(self, primitive: Primitive) -> None:
        if primitive.writes()[-1].size:
            primitive.nodes = self.nodes
            self.primitives.append(primitive)

    def view(self, value: Value) -> View:
        if value not in self.views:
            assert value.data is not None
            self.views[value] = View.constant(value.data)
        return self.views[value]

    def target(self, node: Value) -> View:
        """Where to write a node's result. Its rows are dense."""
        return self.places.get(node) or View.temporary(node.dtype, node.dims)

    def dense_target(self, node: Value) -> View:
        view = self.target(node)
        return view if view.is_dense else View.temporary(node.dtype, view.shape)

    def copy(self, source: View, target: View) -> None:
        if not source.same_elements(target):
            self.emit(Map(target, copy_of(source.broadcast(target.shape))))

    def densified(self, view: View) -> View:
        dense = View.temporary(view.dtype, view.shape)
        self.copy(view, dense)
        return dense

    def rows(self, value: Value) -> View:
        """The value, with a dense last axis."""
        if not self.view(value).has_dense_rows:
            self.views[value] = self.densified(self.views[value])
        return self.views[value]

    def reshaped(self, view: View, shape: Shape) -> View:
        """The view in another shape, with a copy if need be."""
        return view.reshape(shape) or View.dense(self.densified(view).buffer, view.dtype, shape)
