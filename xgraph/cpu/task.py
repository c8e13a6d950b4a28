"""`Task`: one kernel over a tensor, before it is chained to others and cut into tiles."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

from xgraph.compiler.guards import example
from xgraph.compiler.lower.primitives import Conv, Pool, Primitive
from xgraph.compiler.lower.view import View, coalesce
from xgraph.compiler.records import Code
from xgraph.cpu import costs
from xgraph.ir.dims import Dim, Shape


class Window(NamedTuple):
    """The rows of operand 1 that a kernel reads. With a source, no others need to exist."""

    #: Output rows [a, b) read padded rows [a * stride, (b - 1) * stride + rows).
    stride: int = 1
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


class Task(NamedTuple):
    kernel: str
    #: (items..., rows, width, channels).
    shape: Shape
    #: The output first. Their last axes line up with the shape's; they share its items or none.
    operands: tuple[View | None, ...]
    parameters: Code = Code()
    #: An estimate for the whole task, on one core.
    cycles: Any = 0
    #: Tiles may start at multiples of this channel; 0 keeps the channels together.
    channel_unit: int = 0
    #: None if operand 1 must be stored whole.
    window: Window | None = None
    #: The operands with an element for each pixel, if the kernel treats all pixels alike.
    pixelwise: tuple[int, ...] = ()
    #: Whether all operands have the task's shape, and any other shape or order of axes would do.
    is_elementwise: bool = False
    #: Whether the output is just the bytes of operand 1.
    is_copy: bool = False
    #: An operand that is only added to the result, so that the output may take its memory.
    residual_position: int | None = None
    #: Whether tiles must start at a multiple of `channel_unit`. Others only run faster so.
    has_panels: bool = False
    #: Whether a tile one panel wide is fastest, since its weights then stay in the nearest cache.
    reuses_panels: bool = False
    #: Whether it can write any rows of its output into a window.
    can_fill_window: bool = True
    #: Whether it changes elements that earlier tasks may have read.
    overwrites: bool = False
    #: The tallest band that it should get.
    most_rows: int = 1 << 62
    #: What it reads again for every band of rows.
    weight_bytes: Dim = 0
    #: The part of `cycles` that each tile of channels spends again.
    shared_cycles: Any = 0
    arithmetic: str = "float32"
    #: What a plan's reader sees, if not the kernel's name.
    label: str = ""
    #: What it computes, for the same reader.
    primitives: tuple[Primitive, ...] = ()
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
    def prefers_tall_bands(self) -> bool:
        """A band of a transpose reads short pieces of its input."""
        return self.is_copy and example(self.input.strides[-1]) > 2

    @property
    def is_tiny(self) -> bool:
        """Whether it gives one pixel, and so soon that a window would only delay it."""
        is_pixel = all(size == 1 for size in self.shape[:-1])
        is_known = isinstance(self.cycles, int | float)
        return is_pixel and is_known and self.cycles < costs.FEWEST_CHAINED_CYCLES

    def chain(self) -> list[Task]:
        """This task, then its source, and so on."""
        tasks = [self]
        while tasks[-1].source is not None:
            tasks.append(tasks[-1].source)
        return tasks

    def stored_views(self) -> list[View]:
        """The operands of this task, its sources and its siblings that are not windows."""
        return [
            view
            for task in (*self.chain(), *self.siblings)
            for position, view in enumerate(task.operands)
            if view is not None
            and (position or task is self or self.siblings)
            and (position != 1 or task.source is None)
        ]


def linked(chain: list[Task]) -> Task:
    """The first task, with the second as its source, and so on."""
    task = chain[-1]
    for reader in chain[-2::-1]:
        task = reader._replace(source=task)
    return task


def with_pixels(stage: Task, pixels: Shape) -> Task | None:
    """The chain over (items..., rows, width), if it treats all pixels alike and strides allow."""
    chain = []
    for task in stage.chain():
        operands = [
            view.reshape((*pixels, view.shape[-1])) if view and position in task.pixelwise else view
            for position, view in enumerate(task.operands)
        ]
        if not task.pixelwise or operands.count(None) > task.operands.count(None):
            return None
        chain.append(task._replace(shape=(*pixels, task.shape[-1]), operands=tuple(operands)))
    return linked(chain)


def in_memory_order(task: Task) -> Task:
    """An elementwise task, whose last axes are the output's densest and, before it, the input's."""
    views = coalesce(cast(tuple[View, ...], task.operands))
    output = views[0]
    order = sorted(range(len(output.shape)), key=lambda axis: -abs(example(output.strides[axis])))
    if len(order) > 1:
        views = coalesce([view.transpose(order) for view in views])
    source, order = views[min(1, len(views) - 1)], list(range(len(views[0].shape)))
    if len(order) > 2 and source.strides[-1] not in (0, 1) and 1 in source.strides:
        order.insert(-1, order.pop(source.strides.index(1)))
        views = [view.transpose(order) for view in views]
    views = as_images(views, keep_last=0)
    return task._replace(shape=views[0].shape, operands=tuple(views))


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
    if len(shape) < 3 or (
        len(shape) < 8 and example(shape[-1] * shape[-2]) >= costs.FEWEST_ITEM_ELEMENTS
    ):
        return [as_rows(view) for view in views]
    return views


def nbytes(view: View) -> Dim:
    return view.size * view.dtype.itemsize


def window_of(layer: Conv | Pool, kernel: Shape) -> Window:
    rows, columns = ((size - 1) * gap + 1 for size, gap in zip(kernel, layer.dilation, strict=True))
    width = (layer.output.shape[-2] - 1) * layer.stride[1] + columns
    integer = layer.integer if isinstance(layer, Conv) else None
    fill = 0 if integer is None else (integer.zero_point & 255) * 0x01010101
    return Window(layer.stride[0], rows, layer.padding[0], layer.padding[1], width, fill)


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
