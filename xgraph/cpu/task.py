"""`Task`: one kernel over a tensor, before it is chained to others and cut into tiles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import attrs

from xgraph.compiler.guards import example
from xgraph.compiler.lower.primitives import Conv, Pool, Primitive
from xgraph.compiler.lower.view import View, coalesce
from xgraph.compiler.records import Code
from xgraph.ir.dims import Dim, Shape


class Reach(NamedTuple):
    """How a kernel reads operand 1, which lets that be a window on another task's output."""

    #: Output rows [a, b) read padded rows [a * step, (b - 1) * step + rows).
    step: int = 1
    rows: int = 1
    top: Dim = 0
    left: Dim = 0
    #: The padded width, if that is more than the operand's.
    width: Dim = 0
    #: The 32 bits that padding repeats.
    fill: int = 0
    #: Whether each output channel reads only that input channel.
    channelwise: bool = False
    #: A pixel takes a multiple of this many elements.
    alignment: int = 1


@attrs.define(eq=False)
class Task:
    kernel: str
    #: (items..., rows, width, channels).
    shape: Shape
    #: The output first. Their last axes line up with the shape's; they share its items or none.
    operands: list[View | None]
    parameters: Code = attrs.Factory(Code)
    #: An estimate for the whole task, on one core.
    cycles: Any = 0
    #: Tiles may start at multiples of this channel; 0 keeps the channels together.
    channel_unit: int = 0
    reach: Reach | None = None
    #: The operands with an element for each pixel, if the kernel treats all pixels alike.
    pixelwise: Shape | None = None
    #: Whether tiles must start at a multiple of `channel_unit`. Others only run faster so.
    has_panels: bool = False
    #: Whether a tile one panel wide is fastest, since its weights then stay in the nearest cache.
    reuses_panels: bool = False
    #: Whether it can write any rows of its output into a window.
    feeds: bool = True
    #: The tallest band that it should get.
    most_rows: int = 1 << 62
    #: What it reads again for every band of rows.
    weight_bytes: Dim = 0
    arithmetic: str = "float32"
    #: What a plan's reader sees, if not the kernel's name.
    label: str = ""
    primitives: list[Primitive] = attrs.Factory(list)
    #: The task that fills this one's window.
    source: Task | None = None
    #: Tasks that write the next channels of the same pixels, in the same stage.
    siblings: tuple[Task, ...] = ()

    @property
    def output(self) -> View:
        assert self.operands[0] is not None
        return self.operands[0]

    @property
    def input(self) -> View:
        assert self.operands[1] is not None
        return self.operands[1]

    @property
    def items(self) -> Dim:
        return math.prod(self.shape[:-3])

    @property
    def is_elementwise(self) -> bool:
        return self.kernel in ("map", "copy", "to_bfloat16", "look_up")

    @property
    def prefers_tall_bands(self) -> bool:
        """A band of a transpose reads short pieces of its input."""
        return self.kernel == "copy" and example(self.input.strides[-1]) > 2

    def chain(self) -> list[Task]:
        """This task, then its source, and so on."""
        tasks = [self]
        while tasks[-1].source is not None:
            tasks.append(tasks[-1].source)
        return tasks


def as_rows(view: View) -> View:
    """[..., rows, channels] as an image that is one pixel wide."""
    shape, strides = view.shape, view.strides
    if len(shape) < 2:
        shape, strides = (1, 1, *shape)[-2:], (0, 0, *strides)[-2:]
    return view.restrided((*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1]))


def as_images(views: list[View], keep_last: int) -> list[View]:
    """Views of one shape, coalesced into images with as many rows as possible to share out."""
    views = coalesce(views, keep_last)
    shape = views[0].shape
    # Kernels loop over rows and width far faster than the executor loops over items.
    if len(shape) < 3 or (len(shape) < 8 and example(shape[-1] * shape[-2]) >= 4096):
        return [as_rows(view) for view in views]
    return views


def nbytes(view: View) -> Dim:
    return view.size * view.dtype.itemsize


def window_reach(layer: Conv | Pool, kernel: Shape) -> Reach:
    rows, columns = ((size - 1) * gap + 1 for size, gap in zip(kernel, layer.dilation, strict=True))
    width = (layer.output.shape[-2] - 1) * layer.stride[1] + columns
    integer = layer.integer if isinstance(layer, Conv) else None
    fill = 0 if integer is None else (integer.zero_point & 255) * 0x01010101
    return Reach(layer.stride[0], rows, layer.padding[0], layer.padding[1], width, fill)


def slide_fields(layer: Conv | Pool, kernel: Shape) -> dict[str, Dim]:
    return {
        f"{name}_{axis}": pair[i]
        for name, pair in (
            ("kernel", kernel),
            ("stride", layer.stride),
            ("dilation", layer.dilation),
        )
        for i, axis in enumerate("yx")
    }
