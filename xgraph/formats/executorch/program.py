"""Turns one method of a .pte program, with its delegates, into a graph."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from xgraph import control_flow
from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.formats import aten
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import vulkan_reader, xnnpack_reader, xnnpack_values
from xgraph.formats.executorch.container import Container
from xgraph.formats.executorch.frame import Frame, dtype_named
from xgraph.formats.foreign import Refusals, entry, present, require
from xgraph.formats.narrow_floats import moved
from xgraph.formats.variables import Variables
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import DType
from xgraph.ir.naming import Tag
from xgraph.ir.node import Ints
from xgraph.ir.origin import Origin, inheriting
from xgraph.ops.shape import inverse
from xgraph.value import Value

#: An input's position and one of its axes.
_Axis = tuple[int, int]
#: Instructions, each with its position in the method.
_Code = list[tuple[int, fb.Member]]
_MAX_DYNAMIC_AXES, _MAX_NESTING = 64, 32


def _memory_order(tensor: fb.Table) -> Ints:
    order = tuple(tensor.dim_order)
    require(sorted(order) == list(range(len(tensor.sizes))), f"{order} is not an order of axes")
    return order


def _stored_shape(tensor: fb.Table) -> Ints:
    return tuple(tensor.sizes[axis] for axis in _memory_order(tensor))


def _address(tensor: fb.Table) -> Ints:
    return tuple(vars(tensor.allocation_info).values()) if tensor.allocation_info else ()


def _logical(stored: Value, tensor: fb.Table) -> Value:
    """Undoes a tensor's memory order."""
    return moved(stored, lambda x: x.transpose(inverse(_memory_order(tensor))))


def _in_memory_order(value: Value, tensor: fb.Table) -> Value:
    return moved(value, lambda x: x.transpose(_memory_order(tensor)))


class _Method(Frame):
    TENSOR, INDEX_LISTS = "Tensor", ("IntList", "TensorList", "OptionalTensorList")

    def __init__(self, container: Container, plan: fb.Table, sizes: dict[_Axis, Dim]) -> None:
        """`sizes` replace those that the inputs declare."""
        super().__init__([value.val for value in plan.values], Refusals(), len(container.data))
        self.container, self.plan, self.sizes = container, plan, sizes
        #: What was last written at each address of the memory plan, in its memory order.
        self.memory: dict[Ints, Value] = {}
        self.builder = Builder()
        self.variables = Variables(self.builder, [f"input{i}" for i in range(len(plan.inputs))])
        #: By address, the mutable buffers that are states so far.
        self.buffers: dict[Ints, fb.Table] = {}
        #: By address, the indices of the tensors there. A buffer comes before its views.
        self.residents: dict[Ints, list[int]] = defaultdict(list)
        for index, member in enumerate(self.members):
            if member and member.kind == self.TENSOR and member.value.allocation_info:
                self.residents[_address(member.value)].append(index)

    def declared(self, tensor: fb.Table) -> tuple[Ints, DType]:
        require(not tensor.layout, "sparse tensors are not supported")
        require(not tensor.storage_offset, "a tensor's storage offset must be 0")
        if tensor.scalar_type == "FLOAT64":
            return tensor.sizes, dtypes.FLOAT32
        return tensor.sizes, dtype_named(tensor.scalar_type)

    def is_float64(self, index: int) -> bool:
        kind, tensor = self.member(index)
        return kind == self.TENSOR and tensor.scalar_type == "FLOAT64"

    def contents(self, tensor: fb.Table) -> Value | None:
        if not tensor.allocation_info and (data := self._data(tensor)) is not None:
            constant, extra = self._stored(tensor, data), tensor.extra_tensor_info
            if extra and extra.fully_qualified_name and constant.data is not None:
                constant.tag(Tag(extra.fully_qualified_name))
            return constant
        if not all(tensor.sizes):
            return self._stored(tensor, memoryview(b""))
        if tensor.allocation_info and _address(tensor) not in self.memory and not self.refusals:
            self._declare_buffer(_address(tensor))
        return self._view(tensor)

    def _data(self, tensor: fb.Table) -> memoryview | None:
        """A constant's bytes, or those that a mutable buffer starts with."""
        extra = tensor.extra_tensor_info
        location = extra.location if extra else 0
        require(location in (0, 1), f"the location {location} of a tensor's data is unknown")
        if location == 1:
            name = present(extra.fully_qualified_name, "an external constant's name")
            return self.container.named(name, tensor)
        if not tensor.data_buffer_idx:
            return None
        if not tensor.allocation_info:
            return self.container.constant(tensor.data_buffer_idx)
        table = extra.mutable_data_segments_idx if extra else 0
        return self.container.initial_value(table, tensor.data_buffer_idx)

    def _declare_buffer(self, address: Ints) -> None:
        """Memory that is read before the run writes it holds what the last run left there."""
        tensor = self.tensor(self.residents[address][0])
        data, dtype = self._data(tensor), dtype_named(tensor.scalar_type)
        if data is not None:
            initial = self.constant(data, tensor.scalar_type, _stored_shape(tensor))
        elif address in self._overwritten:
            initial = Value.new_constant(np.zeros((), dtype)).broadcast_to(_stored_shape(tensor))
        else:
            return
        name = tensor.extra_tensor_info and tensor.extra_tensor_info.fully_qualified_name
        name = name or f"state{len(self.buffers)}"
        self.buffers[address] = tensor
        self.memory[address] = self.variables.declare(address, name, initial)

    @functools.cached_property
    def _overwritten(self) -> set[Ints]:
        """The addresses that operators write in place."""
        calls = (call for kind, call in self._instructions() if kind == "KernelCall")
        targets = (call.args[:1] for call in calls if aten.is_in_place(self._operator_name(call)))
        return {_address(self.tensor(index)) for target in targets for index in target}

    def _instructions(self) -> Iterator[fb.Member]:
        instructions = (each for chain in self.plan.chains for each in chain.instructions)
        for position, instruction in enumerate(instructions):
            yield present(instruction.instr_args, f"instruction {position}")

    def _operator_name(self, call: fb.Table) -> str:
        operator = entry(self.plan.operators, call.op_index, "operator")
        return f"{operator.name}.{operator.overload or 'default'}".replace("::", ".")

    def _view(self, tensor: fb.Table) -> Value | None:
        """A reshape of fixed sizes has no instruction: its result just shares an address."""
        base = self.memory.get(_address(tensor))
        if base is None or self.refusals or base.dtype != self.declared(tensor)[1]:
            return None
        view = moved(base, lambda x: x.reshape(_stored_shape(tensor)))
        return self._rearranged(_logical(view, tensor), base, tensor)

    def _stored(self, tensor: fb.Table, data: memoryview) -> Value:
        self.declared(tensor)
        stored = self.constant(data, tensor.scalar_type, _stored_shape(tensor))
        return self._rearranged(_logical(stored, tensor), stored, tensor)

    def _rearranged(self, value: Value, source: Value, tensor: fb.Table) -> Value:
        """`value`, which holds the elements of `source`, with all their float64 digits."""
        is_double = tensor.scalar_type == "FLOAT64"
        return self.float64.result(value, [source], [source] * is_double, is_double)

    def graph(self) -> Graph:
        builder = self.builder
        for position, index in enumerate(self.plan.inputs):
            with self.refusals.of("input", f"input {position}"):
                # An input that is not a tensor was fixed at export.
                if self.member(index).kind == self.TENSOR:
                    tensor = self.tensor(index)
                    shape = [self.sizes.get((position, i), n) for i, n in enumerate(tensor.sizes)]
                    dtype = dtype_named(tensor.scalar_type)
                    self.write(index, builder.input(f"input{position}", shape, dtype))
        self._run(list(enumerate(self._instructions())), depth=0)
        for position, index in enumerate(self.plan.outputs):
            with self.refusals.of("output", f"output {position}"):
                dtype_named(self.tensor(index).scalar_type)
                builder.output(f"output{position}", self.read_tensor(index))
        self.refusals.check("cannot import this ExecuTorch program")
        for address, tensor in self.buffers.items():
            self.variables.update(address, self.memory[address].reshape(_stored_shape(tensor)))
        return builder.build()

    def _run(self, code: _Code, depth: int) -> None:
        """`depth` counts the branches that the code is inside."""
        rest = iter(range(len(code)))
        for offset in rest:
            position, instruction = code[offset]
            name, step = self._step(instruction)
            place = f"instruction {position}"
            with self.refusals.of(name, place), inheriting(Origin("", place, str(name))):
                require(
                    not (depth and aten.is_in_place(str(name))), "a branch cannot write in place"
                )
                if instruction.kind != "JumpFalseCall":
                    step()
                    continue
                branches = self._branches(code, offset)
                for _ in range(sum(map(len, branches)) + 1):
                    next(rest)
                self._cond(instruction.value.cond_value_index, branches, depth + 1)

    def _branches(self, code: _Code, offset: int) -> tuple[_Code, _Code]:
        """`torch.cond` is a jump past one branch, which ends by jumping past the other."""
        start, refusal = code[0][0], "jumps other than those of torch.cond are not supported"
        middle = code[offset][1].value.destination_instruction - start
        require(offset + 1 < middle <= len(code), refusal)
        kind, jump = code[middle - 1][1]
        require(kind == "JumpFalseCall" and self.read(jump.cond_value_index) is False, refusal)
        end = jump.destination_instruction - start
        require(middle <= end <= len(code), refusal)
        return code[offset + 1 : middle - 1], code[middle:end]

    def _cond(self, predicate: int, branches: tuple[_Code, _Code], depth: int) -> None:
        """Each branch ends by moving its results into the same values."""
        require(depth <= _MAX_NESTING, f"branches may be nested {_MAX_NESTING} deep at most")
        moved_to = [{c.move_to for _, (kind, c) in code if kind == "MoveCall"} for code in branches]
        targets = sorted(moved_to[0] & moved_to[1])

        def results_of(code: _Code) -> list[Value]:
            known, memory = dict(self.known), dict(self.memory)
            self.spend(len(known) // 64 + len(code))
            try:
                self._run(code, depth)
                return list(map(self.read_tensor, targets))
            finally:
                self.known = known
                self.memory = {address: self.memory[address] for address in self.buffers} | memory

        truth = self.read(predicate)
        require(isinstance(truth, Value | int | dims.Symbolic), "the predicate must be a bool")
        first, second = (functools.partial(results_of, code) for code in branches)
        results = control_flow.cond(Value.lift(truth).all(), first, second, shapes_may_differ=True)
        for target, result in zip(targets, results, strict=True):
            self.write(target, result)

    def _step(self, instruction: fb.Member) -> tuple[object, Callable[[], None]]:
        """An instruction's name, and what carries it out."""
        kind, call = instruction
        if kind == "KernelCall":
            name = self._operator_name(call)
            return name, lambda: self._kernel(name, call.args)
        if kind == "DelegateCall":
            delegate = entry(self.plan.delegates, call.delegate_index, "delegate")
            return delegate.id, lambda: self._delegate(delegate, call.args)
        if kind == "MoveCall":
            return kind, lambda: self.write(call.move_to, self.read(call.move_from))
        return kind, lambda: require(kind == "FreeCall", "this kind of instruction is unknown")

    def _kernel(self, name: str, args: Ints) -> None:
        """Arguments end with any `out` parameters, and then the result, which repeats them."""
        result = entry(args, len(args) - 1, "argument")
        targets, end = self.spread(result), len(args) - 1
        if aten.is_in_place(name):
            self.call(name, args[:end], args[0])
            # Views that were read earlier must show the new elements.
            sharing = self.residents.get(_address(self.tensor(args[0])), [])
            self.spend(len(sharing) // 64)
            for index in {*sharing} - {args[0]}:
                self.known.pop(index, None)
            self.write(result, self.read(args[0]))
            return
        if end and self.spread(args[end - 1]) == targets:
            end -= 1
        elif args[end - len(targets) : end] == targets:
            end -= len(targets)
        self.call(name, args[:end], result)

    def _delegate(self, delegate: fb.Table, args: Ints) -> None:
        self.spend(1)
        run = {"XnnpackBackend": self._xnnpack, "VulkanBackend": self._vulkan}.get(delegate.id)
        if run is None:
            raise Error("only the XNNPACK and Vulkan delegates are supported")
        run(self.container.payload(present(delegate.processed, "the payload")), args)

    def _xnnpack(self, data: memoryview, args: Ints) -> None:
        """XNNPACK sees each tensor in its memory order."""
        payload, inputs = xnnpack_values.Payload(data, self.container.named), {}
        self.spend(len(payload.graph.xnodes) + len(payload.graph.xvalues))
        for external in payload.externals(xnnpack_values.IS_INPUT):
            index = entry(args, external.external_id, "argument")
            x = self.read_tensor(index)
            inputs[external.external_id] = _in_memory_order(x, self.tensor(index))
        for position, value in xnnpack_reader.run(payload, inputs, self.refusals).items():
            tensor = self.tensor(entry(args, position, "argument"))
            value = (
                _logical(value, tensor) if tensor.sizes else moved(value, lambda x: x.reshape(()))
            )
            self.write(args[position], value)

    def _vulkan(self, data: memoryview, args: Ints) -> None:
        payload = vulkan_reader.Payload(data, self.container.named, self.refusals)
        self.spend(len(payload.graph.chain) + len(payload.graph.values))
        count = len(payload.graph.input_ids)
        expected = count + len(payload.graph.output_ids)
        require(len(args) == expected, f"the payload takes {expected} arguments, not {len(args)}")
        results = payload.run([self.read(index) for index in args[:count]])
        for index, result in zip(args[count:], results, strict=True):
            self.write(index, result)

    def write(self, index: int, result: object) -> None:
        super().write(index, result)
        if not isinstance(result, Value) or self.refusals:
            return
        tensor = self.tensor(index)
        require(
            tensor.shape_dynamism or result.dims == tensor.sizes or not dims.is_static(result.dims),
            f"the result has shape {result.dims}, but the program expects {tensor.sizes}",
        )
        if tensor.allocation_info and all(tensor.sizes):
            value = self.known[index]
            stored = self._rearranged(_in_memory_order(value, tensor), value, tensor)
            self.memory[_address(tensor)] = stored


def _dynamic_axes(method: _Method) -> Iterator[_Axis]:
    """The input axes that may change.

    A program marks whole tensors as dynamic, so these are the axes that it can take shorter.
    """
    peers: dict[tuple[int, int], list[_Axis]] = defaultdict(list)
    for position, index in enumerate(method.plan.inputs):
        kind, tensor = method.member(index)
        if kind == method.TENSOR and tensor.shape_dynamism:
            for axis, bound in enumerate(tensor.sizes):
                peers[axis, bound].append((position, axis))
    count = sum(map(len, peers.values()))
    require(count <= _MAX_DYNAMIC_AXES, f"dynamic inputs may have {_MAX_DYNAMIC_AXES} axes in all")

    def can_shrink(axes: Sequence[_Axis], bound: int) -> bool:
        # A size of 1 would pass by broadcasting, so it is the last resort.
        for size in {bound - 1, max(bound // 2, 2)} if bound > 2 else range(1, bound):
            with contextlib.suppress(Error):
                _Method(method.container, method.plan, dict.fromkeys(axes, size)).graph()
                return True
        return False

    for (_, bound), axes in peers.items():
        # Inputs that share a dimension can only shrink together.
        if can_shrink(axes, bound):
            yield from axes
        elif len(axes) > 1:
            yield from (axis for axis in axes if can_shrink([axis], bound))


def read(container: Container, name: str | None) -> Graph:
    """The method called `name`; by default "forward", or the only one."""
    version = container.root.version
    require(not version, f"the program's schema version must be 0, not {version}")
    plans = {plan.name: plan for plan in container.root.execution_plan}
    if name is None:
        name = next(iter(plans)) if len(plans) == 1 else "forward"
    if name not in plans:
        raise Error(
            f"the program has no method {name!r}, only {list(plans)};"
            " choose one with xgraph.formats.executorch.load(path, method=...)"
        )
    method = _Method(container, plans[name], {})
    graph = method.graph()
    sizes: dict[_Axis, Dim] = {
        (position, axis): dims.named(f"input{position}_dim{axis}")
        for position, axis in _dynamic_axes(method)
    }
    return _Method(container, plans[name], sizes).graph() if sizes else graph
