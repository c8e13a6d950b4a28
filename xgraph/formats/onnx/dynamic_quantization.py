"""Finds the five nodes that ONNX Runtime's dynamic quantizer writes for each layer.

    q, scale, zero = DynamicQuantizeLinear(x)
    y = Mul(Cast(MatMulInteger(q, w, zero, w_zero)), Mul(scale, w_scale))

xgraph keeps the parameters of `quantize_dynamic` inside the value, so this has to be matched
before the nodes are built. ConvInteger takes the place of MatMulInteger in the same way.
MatMulIntegerToFloat and QAttention stand for the last four nodes, and are matched likewise.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx

_FUSED = {
    "MatMulInteger": ("com.microsoft", "DynamicQuantizeMatMul"),
    "ConvInteger": ("xgraph", "DynamicQuantizeConv"),
}
#: What each becomes, where its input's scale may be, and where the zero point is.
_ABSORBING = {
    "MatMulIntegerToFloat": (_FUSED["MatMulInteger"], (2, 3), 4),
    "QAttention": (("xgraph", "DynamicQuantizeAttention"), (3,), 6),
}


def fuse_dynamic_quantization(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """The nodes, with each such last Mul as one node. Those that it leaves unread do no harm."""
    if not any(node.op_type == "DynamicQuantizeLinear" for node in nodes):
        return nodes
    makers = {name: node for node in nodes for name in node.output}

    def maker(name: str, *operators: str) -> onnx.NodeProto | None:
        node = makers.get(name)
        usable = node and node.op_type in operators and not node.domain and node.input
        return node if usable else None

    def fused(node: onnx.NodeProto, sums: str, scales: str) -> onnx.NodeProto | None:
        cast, unit = maker(sums, "Cast"), maker(scales, "Mul")
        to_float = cast and any(
            a.name == "to" and a.i == onnx.TensorProto.FLOAT for a in cast.attribute
        )
        product = cast and to_float and maker(cast.input[0], *_FUSED)
        quantize = product and maker(product.input[0], "DynamicQuantizeLinear")
        if not (unit and product and quantize):
            return None
        q, weights, zero, weights_zero = [*product.input, "", "", ""][:4]
        for scale, weights_scale in _both_ways(unit):
            if list(quantize.output) == [q, scale, zero]:
                inputs = [quantize.input[0], weights, weights_scale, weights_zero]
                return _like(product, *_FUSED[product.op_type], inputs, node.output)
        return None

    def absorbing(node: onnx.NodeProto) -> onnx.NodeProto:
        """The node with the DynamicQuantizeLinear inside, if one gives all three of its inputs."""
        (domain, operator), scales, zero = _ABSORBING[node.op_type]
        quantize = maker(node.input[0], "DynamicQuantizeLinear") if len(node.input) > zero else None
        for scale in scales:
            if quantize and list(quantize.output) == [node.input[i] for i in (0, scale, zero)]:
                others = [x for i, x in enumerate(node.input) if i not in (0, scale, zero)]
                return _like(node, domain, operator, [quantize.input[0], *others], node.output)
        return node

    def replacement(node: onnx.NodeProto) -> onnx.NodeProto:
        if node.domain == "com.microsoft" and node.op_type in _ABSORBING:
            return absorbing(node)
        options = _both_ways(node) if node.op_type == "Mul" and not node.domain else []
        return next(filter(None, (fused(node, *names) for names in options)), node)

    return list(map(replacement, nodes))


def _like(
    node: onnx.NodeProto, domain: str, operator: str, inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.NodeProto:
    """Another operator, with the node's name and attributes."""
    return onnx.NodeProto(
        name=node.name,
        domain=domain,
        op_type=operator,
        input=inputs,
        output=outputs,
        attribute=node.attribute,
    )


def _both_ways(node: onnx.NodeProto) -> list[list[str]]:
    return [node.input[:], node.input[::-1]] if len(node.input) == 2 else []
