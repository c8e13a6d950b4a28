"""ONNX Runtime's operators for the first layer of BERT: three tables, summed and normalized."""

from __future__ import annotations

from xgraph.formats.binding import Weights
from xgraph.formats.foreign import present, require
from xgraph.formats.onnx.operands import Operand, constant, plain
from xgraph.formats.onnx.rules.quantization import quantized_weights
from xgraph.formats.onnx.table import rule
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.ops.method import check_rank
from xgraph.value import Value


def _real(rows: Value) -> Value:
    return rows.dequantize() if rows.quant else plain(rows)


@rule("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Weights | None = None,
    places: Weights | None = None,
    segments: Weights | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """The second result is each sequence's length, whatever `mask_index_type` says."""
    check_rank(ids, 2, "input_ids")
    require((segment_ids is None) == (segments is None), "segment_ids and their table go together")
    position_ids = Value.new_range(0, ids.dims[1], 1) if position_ids is None else position_ids
    total = _real(present(words, "word_embedding").gather(ids))
    total += _real(present(places, "position_embedding").gather(position_ids))
    if segments is not None and segment_ids is not None:
        total += _real(segments.gather(segment_ids))
    total = total.reshape(*ids.dims, total.dims[-1])
    counted = Value.lift(False).broadcast_to(ids.dims) if mask is None else mask == 1
    lengths = counted.astype(dtypes.INT32).sum(1).astype(dtypes.INT32)
    return total.layer_norm(present(gamma, "gamma"), beta, eps=epsilon), lengths, total


@rule("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Array | None = None,
    places: Array | None = None,
    segments: Array | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    mask: Value | None = None,
    *parameters: Operand,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    """`parameters` are the scales of the five arrays, and then their zero points."""
    require(len(parameters) == 10, "it takes 18 inputs")

    def quantized(i: int, stored: Array | None) -> Value | None:
        if stored is None:
            return None
        pair = (constant(present(x, "a scale or a zero point")) for x in parameters[i::5])
        return quantized_weights(stored, *pair)  # type: ignore[arg-type]

    *tables, weight, bias = map(quantized, range(5), (words, places, segments, gamma, beta))
    affine = (_real(present(x, "gamma or beta")) for x in (weight, bias))
    operands = [segment_ids, *tables, *affine, mask]
    return embed_layer_norm(ids, *operands, epsilon=epsilon)[:2]
