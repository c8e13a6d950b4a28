"""Which operators PyTorch is asked to spell out in others: those that have no rule here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._decomp
import torch.nn.functional as F

from xgraph.formats import aten

_ATEN = torch.ops.aten

#: PyTorch would spell these out before any back end saw them.
FUSED = (
    _ATEN.linear.default,
    _ATEN.rms_norm.default,
    _ATEN.scaled_dot_product_attention.default,
    _ATEN.max_pool2d.default,
    _ATEN.upsample_nearest2d.vec,
    _ATEN.upsample_bilinear2d.vec,
    _ATEN.upsample_bicubic2d.vec,
    _ATEN._upsample_bilinear2d_aa.vec,
    _ATEN._upsample_bicubic2d_aa.vec,
)

#: Overloads that the rules of their operators do not cover.
_WITHOUT_RULE = (
    _ATEN.repeat_interleave.self_int,
    _ATEN.repeat_interleave.self_Tensor,
    _ATEN.where.default,
    _ATEN.upsample_nearest2d.default,
    _ATEN.upsample_bilinear2d.default,
    _ATEN.upsample_bicubic2d.default,
)

#: The decompositions of these write in place, which the graphs here must not.
_NOT_FUNCTIONAL = (_ATEN.complex, _ATEN.polar, _ATEN._batch_norm_with_update)


def _encoder_layer(
    x: torch.Tensor,
    _channels: int,
    heads: int,
    *parameters: Any,
) -> torch.Tensor:
    """The one kernel that `nn.TransformerEncoderLayer` calls for inference."""
    qkv, merge, (uses_gelu, norm_first, eps) = parameters[:2], parameters[2:4], parameters[4:7]
    norms, widen, narrow = (parameters[7:9], parameters[9:11]), parameters[11:13], parameters[13:15]
    mask, mask_type = (*parameters[15:], None, None)[:2]
    if mask is not None:
        # Any number but 0 hides a key. Type 1 has a row for each sample.
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(x: torch.Tensor) -> torch.Tensor:
        parts = (
            y.unflatten(-1, (heads, -1)).transpose(1, 2) for y in F.linear(x, *qkv).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(*parts, mask)
        return F.linear(mixed.transpose(1, 2).flatten(2), *merge)

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *widen)), *narrow)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, x.shape[-1:], *norm, eps))
        else:
            x = F.layer_norm(x + block(x), x.shape[-1:], *norm, eps)
    return x


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    further = {
        operator: function
        for operator, function in torch._decomp.decomposition_table.items()
        if isinstance(operator, torch._ops.OpOverload)
        and operator.namespace == "aten"
        and not operator._schema.is_mutable
        and operator.overloadpacket not in _NOT_FUNCTIONAL
        # These are refused, and better under their own names.
        and torch.Tag.nondeterministic_seeded not in operator.tags
    }
    table = further | torch.export.default_decompositions().materialize()
    table[_ATEN._transformer_encoder_layer_fwd.default] = _encoder_layer
    return {
        operator: function
        for operator, function in table.items()
        if operator in _WITHOUT_RULE or not aten.has_rule(str(operator))
    }
