"""Exports one model to one engine's format. Runs in the PyTorch environment.

python -m benchmarks.export MODEL DESTINATION
"""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import networks
from benchmarks.architectures import SWEEP
from benchmarks.catalog import DYNAMIC_MODELS, MODELS, Model, Prompt

Tensors = dict[str, torch.Tensor]


def export_onnx(module: torch.nn.Module, inputs: Tensors, path: Path) -> None:
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        external_data=False,
    )


def export_dynamic_onnx(module: torch.nn.Module, inputs: Tensors, path: Path, model: Model) -> None:
    outputs, shapes = ["output"], tuple(model.dynamic_axes[name] for name in inputs)
    if isinstance(model.inputs, Prompt):
        outputs += [n.replace("past_key_values", "present") for n in model.inputs.past_names()]
        shapes = (shapes,)  # The decoder takes all its inputs as one starred argument.
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=shapes,
        external_data=False,
    )


def trace_onnx(module: torch.nn.Module, inputs: Tensors, path: Path, model: Model) -> None:
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes=model.dynamic_axes,
        opset_version=20,
        dynamo=False,
    )


def export_executorch(module: torch.nn.Module, inputs: Tensors, path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils.configs import get_transform_passes
    from executorch.exir import to_edge_transform_and_lower

    program = to_edge_transform_and_lower(
        torch.export.export(module, tuple(inputs.values())),
        transform_passes=get_transform_passes(),
        partitioner=[XnnpackPartitioner()],
    )
    path.write_bytes(program.to_executorch().buffer)


def export_ncnn(module: torch.nn.Module, inputs: Tensors, path: Path) -> None:
    """ncnn keeps a model in two files, so `path` becomes a folder."""
    import pnnx

    traced = path.with_suffix(".pt")
    torch.jit.trace(module, tuple(inputs.values()), check_trace=False).save(traced)
    shapes = ",".join(
        f"[{','.join(map(str, tensor.shape))}]{'f32' if tensor.is_floating_point() else 'i64'}"
        for tensor in inputs.values()
    )
    path.mkdir()
    arguments = [
        f"inputshape={shapes}",
        f"ncnnparam={path / 'model.param'}",
        f"ncnnbin={path / 'model.bin'}",
        "fp16=0",  # By default pnnx rounds the weights to float16.
    ]
    subprocess.run([pnnx.EXEC_PATH, traced, *arguments], cwd=path.parent, check=True)


EXPORTERS = {".onnx": export_onnx, ".pte": export_executorch, ".ncnn": export_ncnn}


def main(model_name: str, destination: Path) -> None:
    model = (MODELS | DYNAMIC_MODELS | SWEEP)[model_name]
    assert model.network is not None
    inputs = {name: torch.from_numpy(array) for name, array in model.inputs.sample().items()}
    module = networks.build(model.network, tuple(inputs.values()))
    if isinstance(module, networks.TextEncoder) and destination.suffix != ".onnx":
        # Neither ncnn nor XNNPACK has the operators that expand the mask. The timed input has no
        # padding, so they get the same result from slightly less work.
        module.applies_mask = False
    if model.traced:
        trace_onnx(module, inputs, destination, model)
    elif model.dynamic_axes:
        export_dynamic_onnx(module, inputs, destination, model)
    else:
        EXPORTERS[destination.suffix](module, inputs, destination)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
