"""The dispatch of a user's shader."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xgraph.compiler.lower.primitives import Custom
from xgraph.custom.spirv import PUSH_SIZES
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.vulkan.dispatch import PUSH_WORDS, STATUS, Dispatch, Image, Shader, Target
from xgraph.vulkan.kernels.texture import conversion
from xgraph.vulkan.shaders.kernel import check_size


def custom(target: Target, primitive: Custom) -> Iterator[Dispatch]:
    name, shader, launch, info = (
        primitive.op.name,
        primitive.op.vulkan,
        primitive.launch,
        target.info,
    )
    assert shader is not None
    if shader.threads > info.max_threads:
        raise Error(f"{name} has {shader.threads} invocations, but the limit is {info.max_threads}")
    if shader.uses_float16 and not info.rounds_float16:
        raise Error(f"{name} computes in float16, which xgraph does not enable on {info.name}")
    if sum(PUSH_SIZES[kind] for kind, _ in shader.pushed) > 4 * PUSH_WORDS:
        raise Error(f"{name} has more than {4 * PUSH_WORDS} bytes of push constants")
    for view in (*primitive.reads(), *primitive.writes()):
        check_size(view.size)
    check_size(launch.items)
    if any(number < -(1 << 31) or number >= 1 << 31 for number in launch.integers):
        raise Error(f"{name}: an integer does not fit a shader's 32 bits")
    reads, writes = ([x.buffer for x in views] for views in (primitive.reads(), primitive.writes()))
    addressed = [*reads, *writes]
    if shader.image_dtype:
        # A texture's extent is fixed, so each of its shapes has a program.
        image = Image.of(primitive.inputs[0].fixed_shape, primitive.inputs[0].dtype)
        yield conversion(info, "to", image, addressed.pop(0))
        reads[0] = image
    with np.errstate(over="ignore"):
        floats = np.array(launch.floats, np.float32).view(np.int32).tolist()
    yield Dispatch(
        name,
        "float32",
        Shader(shader.spirv, whole_subgroups=False),
        dims.ceil_divide(launch.items, shader.threads),
        [*addressed, STATUS.buffer, launch.items, *launch.integers, *floats],
        set(reads),
        set(writes),
        reporter=name,
    )
