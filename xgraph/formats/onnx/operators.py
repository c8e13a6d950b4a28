"""Which ONNX operators can be imported."""

from xgraph.formats.onnx import rules  # noqa: F401  (fills the table)
from xgraph.formats.onnx.table import RULES

#: Operators without a rule, which are built from the functions that the standard defines them by.
EXPANDED = frozenset(
    {
        "AffineGrid",
        "BlackmanWindow",
        "CausalConvWithState",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "LogCumSumExp",
        "MeanVarianceNormalization",
        "Mish",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "RotaryEmbedding",
        "Shrink",
        "SoftmaxCrossEntropyLoss",
        "SwiGLU",
        "ThresholdedRelu",
        "Unpack",
        "ai.onnx.preview.FlexAttention",
    }
)


def supported() -> list[str]:
    """Their names. Outside ONNX's own domain, a name is "domain.Operator"."""
    return sorted(name for name in {*RULES, *EXPANDED} if not name.startswith("xgraph."))
