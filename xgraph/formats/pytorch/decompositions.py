"""Which operators PyTorch is asked to spell out in others: those that have no rule here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._decomp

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
    return {
        operator: function
        for operator, function in table.items()
        if operator in _WITHOUT_RULE or not aten.has_rule(str(operator))
    }
