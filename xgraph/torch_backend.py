"""The back end of `torch.compile(model, backend="xgraph")`, for inference."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _special_op_to_preserve_cia
from torch._functorch.aot_autograd import make_boxed_func
from torch.export.exported_program import _override_composite_implicit_decomp

from xgraph.errors import Error
from xgraph.formats.pytorch.captured import Captured
from xgraph.formats.pytorch.decompositions import FUSED, decompositions
from xgraph.formats.pytorch.weights import Weights
from xgraph.runtime.session import Session

_OPTIONS = sorted(
    inspect.signature(Session.__init__).parameters.keys() - {"self", "graph", "sizes", "cache"}
)


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of a `Session`. Each `mode` gives the same code."""
    if unknown := [name for name in options or () if name not in _OPTIONS]:
        raise Error(f"the options of the xgraph back end are {_OPTIONS}, not {unknown}")
    for x in example_inputs:
        if isinstance(x, torch.Tensor) and not x.is_cpu:
            raise Error(
                f"xgraph takes tensors on the CPU, not on {x.device};"
                " for a GPU, leave the model there and pass options={'device': 'vulkan'}"
            )
    examples = (node.meta.get("example_value") for node in module.graph.output_node().args[0])
    differentiable = [i for i, x in enumerate(examples) if getattr(x, "requires_grad", False)]
    # With these gone, no operator is traced for training.
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    grad_mode = switches[-1].args[0] if switches else torch.is_grad_enabled()
    was_enabled = torch.is_grad_enabled()
    for node in switches:
        module.graph.erase_node(node)
    module.recompile()

    def runner(functional: torch.fx.GraphModule, _examples: Any) -> Callable[..., Any]:
        results = functional.graph.output_node().args[0]
        if all(result is None for result in results):  # A graph needs an output.
            return make_boxed_func(lambda *_inputs: results)
        return _Runner(functional, options or {})

    compiler = aot_autograd(fw_compiler=runner, decompositions=decompositions())
    whole = dict.fromkeys(FUSED, _special_op_to_preserve_cia)
    with torch.no_grad(), _override_composite_implicit_decomp(whole):
        forward = compiler(module, example_inputs)
    if not (was_enabled or grad_mode or differentiable):
        return forward

    def without_gradients(*inputs: Any) -> list[Any]:
        sources = [x for x in inputs if getattr(x, "requires_grad", False)]
        versions = [(x, x._version) for x in sources if not x.is_leaf]
        with torch.no_grad():
            outputs = list(forward(*inputs))
        with torch.enable_grad():
            # An input that was written in place is a result too, and its history lacks that step.
            for x in (x for x, version in versions if x._version != version):
                x.mul_(_NoGradient.apply([x.new_ones(())], *sources))
            for position in differentiable:
                outputs[position] = _NoGradient.apply([outputs[position]], *sources)
        torch.set_grad_enabled(grad_mode)
        return outputs

    return without_gradients


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Lets a model run outside `torch.no_grad()`, and fails only once a gradient is asked for."""

    @staticmethod
    def forward(_context: Any, result: list[torch.Tensor], *_sources: torch.Tensor) -> torch.Tensor:
        return result[0].detach()

    @staticmethod
    def backward(_context: Any, _gradient: torch.Tensor) -> NoReturn:
        raise Error(
            "the xgraph back end is for inference, and computes no gradients;"
            " train with the module itself, or with another back end"
        )


class _Instance:
    """A session for one set of weights. Modules of one class share the graph, but not this."""

    def __init__(
        self,
        captured: Captured,
        inputs: Sequence[Any],
        constant: list[int],
        options: Mapping[str, Any],
    ) -> None:
        #: The positions of the inputs that the session holds as constants.
        self.constant = constant
        self.weights = Weights([inputs[position] for position in constant])
        graph = captured.graph(dict(zip(constant, self.weights.arrays, strict=True)))
        self.threads = torch.get_num_threads()
        self.session = Session(graph, **{"threads": self.threads, **options})
        self.fed = captured.fed(constant)
        #: The inputs whose change led to this instance, until it has been used again.
        self.just_changed: set[int] = set()

    def changes(self, inputs: Sequence[Any]) -> set[int]:
        changed = self.weights.changes([inputs[position] for position in self.constant])
        return {self.constant[index] for index in changed}


class _Runner:
    """Runs one captured graph. It packs the weights on the first call, and after they change."""

    _boxed_call = True

    def __init__(self, module: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        traced = torch._guards.TracingContext.get().fw_metadata
        self._captured, self._options = Captured(module), options
        self._weights = [
            position
            for position in traced.static_input_indices
            if not traced.input_info[position].mutates_data
        ]
        self._parameters: list[int] | None = None
        #: By the identities of their parameters.
        self._instances: dict[tuple[int, ...], _Instance] = {}

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._parameters is None:
            self._parameters = [
                i for i in self._weights if isinstance(inputs[i], torch.nn.Parameter)
            ]
        key = tuple([id(inputs[position]) for position in self._parameters])
        instance = self._instances.get(key)
        if instance is None:
            instance = self._new_instance(key, inputs, self._weights)
            for position in self._parameters:
                weakref.finalize(inputs[position], _forget, weakref.ref(self), key).atexit = False
        elif (changed := instance.changes(inputs)) or instance.threads != torch.get_num_threads():
            # A buffer that changes on call after call is better fed than packed.
            restless = (changed & instance.just_changed) - {*self._parameters}
            constant = [position for position in instance.constant if position not in restless]
            instance = self._new_instance(key, inputs, constant)
            instance.just_changed = changed
        else:
            instance.just_changed = changed
        return self._captured.run(instance.session, instance.fed, inputs)

    def _new_instance(
        self, key: tuple[int, ...], inputs: list[Any], constant: list[int]
    ) -> _Instance:
        self._instances.pop(key, None)
        instance = self._instances[key] = _Instance(self._captured, inputs, constant, self._options)
        return instance


def _forget(reference: weakref.ref[_Runner], key: tuple[int, ...]) -> None:
    if runner := reference():
        runner._instances.pop(key, None)
