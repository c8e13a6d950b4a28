"""Mutates the standard's test models, then loads and runs them.

python tests/scripts/fuzz_onnx.py --count 1000000
"""

import random
import sys

import fuzz_files
import numpy as np
import onnx
from onnx_models import node_cases

NUMBERS = [0, 1, -1, 2, -2, 3, 7, 64, 1 << 31, (1 << 63) - 1, -(1 << 63)]


def _with_constant_inputs(case, rng):
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    for declared, array in list(zip(proto.graph.input, case.data_sets[0][0], strict=True))[1:]:
        if isinstance(array, np.ndarray | np.number) and array.size < 64 and rng.random() < 0.9:
            array = np.array(array)
            if array.dtype == np.int64 and array.size and rng.random() < 0.2:
                array.flat[rng.randrange(array.size)] = rng.choice(NUMBERS)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
    return proto


def _mutate(proto, rng):
    node = rng.choice(proto.graph.node)
    sizes = [dim for x in proto.graph.input for dim in x.type.tensor_type.shape.dim]
    kind = rng.randrange(7)
    if kind == 0 and sizes:
        rng.choice(sizes).dim_value = rng.choice(NUMBERS[:8])
    elif kind == 1 and sizes:
        rng.choice(sizes).dim_param = rng.choice("nm")
    elif kind == 2 and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.i, attribute.f = rng.choice(NUMBERS), rng.choice([*NUMBERS, np.nan, np.inf])
        place = rng.randrange(len(attribute.ints) + 1)
        attribute.ints[place : place + 1] = rng.sample(NUMBERS, rng.choice([0, 1, 1, 1]))
    elif kind == 3 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
    elif kind == 4:
        node.op_type = rng.choice(node_cases()).model.graph.node[-1].op_type
    elif kind == 5:
        proto.opset_import[0].version = rng.randrange(1, 30)
    elif proto.graph.input:
        rng.choice(proto.graph.input).type.tensor_type.elem_type = rng.choice([1, 2, 6, 7, 9, 10])


def damaged(seed):
    rng = random.Random(seed)
    proto = _with_constant_inputs(rng.choice(node_cases()), rng)
    for _ in range(rng.randrange(3)):
        _mutate(proto, rng)
    data = bytearray(proto.SerializeToString())
    for _ in range(rng.choice([0, 0, 1, 3])):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


if __name__ == "__main__":
    sys.exit(fuzz_files.main(damaged, __doc__))
