"""The enumerations of native/cpu/records.h."""

from xgraph import _native
from xgraph.compiler.records import numbered

KERNELS = numbered(_native.KERNELS) | {"custom": _native.KERNEL_custom}
STORAGES = numbered(_native.STORAGES)
ACTIVATIONS = numbered(_native.ACTIVATIONS)
REDUCTIONS = numbered(_native.REDUCTIONS)
NORMS = numbered(_native.NORMS)
COMBINES = numbered(_native.COMBINES)
ELEMENTS = numbered(_native.ELEMENTS)
FORMATS = numbered(_native.FORMATS)
PLACES = numbered(_native.PLACES)
#: By "width,stride".
STRIP_SHAPES = numbered(_native.STRIP_SHAPES)
