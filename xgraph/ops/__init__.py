"""Every op, as a method of both `Builder` and `Value`."""

from xgraph.ops.arrangement import ArrangementOps
from xgraph.ops.control import ControlOps
from xgraph.ops.convolution import ConvolutionOps
from xgraph.ops.detection import DetectionOps
from xgraph.ops.elementwise import ElementwiseOps
from xgraph.ops.fourier import FourierOps
from xgraph.ops.indexing import IndexingOps
from xgraph.ops.matrix import MatrixOps
from xgraph.ops.normalization import NormalizationOps
from xgraph.ops.pooling import PoolingOps
from xgraph.ops.quantization import QuantizationOps
from xgraph.ops.random import RandomOps
from xgraph.ops.reduction import ReductionOps
from xgraph.ops.resize import ResizeOps
from xgraph.ops.searching import SearchingOps
from xgraph.ops.shape import ShapeOps
from xgraph.ops.sorting import SortingOps
from xgraph.ops.statistics import StatisticsOps
from xgraph.ops.transcendental import TranscendentalOps


class Ops(
    ArrangementOps,
    ControlOps,
    ConvolutionOps,
    DetectionOps,
    ElementwiseOps,
    FourierOps,
    IndexingOps,
    MatrixOps,
    NormalizationOps,
    PoolingOps,
    QuantizationOps,
    RandomOps,
    ReductionOps,
    ResizeOps,
    SearchingOps,
    ShapeOps,
    StatisticsOps,
    TranscendentalOps,
    SortingOps,
):
    __slots__ = ()
