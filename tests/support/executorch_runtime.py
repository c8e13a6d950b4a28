"""Runs programs and XNNPACK payloads in ExecuTorch. Importing this needs ExecuTorch installed."""

import ml_dtypes
import numpy as np
import torch
from executorch.exir import schema as s
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import scalar_type_enum
from executorch.runtime import Runtime


def _tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def _array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.numpy().copy()


def run_program(data, tensors):
    program = Runtime.get().load_program(data)
    return [_array(tensor) for tensor in program.load_method("forward").execute(tensors)]


def run_payload(payload, graph, arrays):
    """Wraps the payload, with ExecuTorch's own serializer, in a program that only calls it."""
    values, end = [], 0
    for port in graph.inputs + graph.outputs:
        sizes = list(port.shape or (1,))
        tensor = s.Tensor(
            scalar_type=scalar_type_enum(getattr(torch, port.dtype.name)),
            storage_offset=0,
            sizes=sizes,
            dim_order=list(range(len(sizes))),
            requires_grad=False,
            layout=0,
            data_buffer_idx=0,
            allocation_info=s.AllocationDetails(1, end, 0),
            shape_dynamism=s.TensorShapeDynamism.STATIC,
        )
        values.append(s.EValue(tensor))
        end += (int(np.prod(sizes)) * port.dtype.itemsize + 127) // 64 * 64
    args = list(range(len(values)))
    inputs, outputs = args[: len(arrays)], args[len(arrays) :]
    inline = s.BackendDelegateDataReference(s.DataLocation.INLINE, 0)
    plan = s.ExecutionPlan(
        name="forward",
        container_meta_type=s.ContainerMetadata("", ""),
        values=values,
        inputs=inputs,
        outputs=outputs,
        chains=[s.Chain(inputs, outputs, [s.Instruction(s.DelegateCall(0, args))], None)],
        operators=[],
        delegates=[s.BackendDelegate("XnnpackBackend", inline, [])],
        non_const_buffer_sizes=[0, end],
    )
    program = s.Program(
        version=0,
        execution_plan=[plan],
        constant_buffer=[s.Buffer(b"")],
        backend_delegate_data=[s.BackendDelegateInlineData(payload)],
        segments=[],
        constant_segment=s.SubsegmentOffsets(0, []),
    )
    data = bytes(serialize_pte_binary(PTEFile(program), extract_delegate_segments=True))
    results = run_program(data, [_tensor(np.atleast_1d(array)) for array in arrays])
    return [result.reshape(port.shape) for result, port in zip(results, graph.outputs, strict=True)]
