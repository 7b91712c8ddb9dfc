"""`torch.compile(model, backend="dlops")`. The package's entry point names `backend`."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition

from dlops.errors import InvalidValueError
from dlops.graph.precision import TF32
from dlops.torch.dropin.aten import check_precision
from dlops.torch.dropin.convs import has_tf32
from dlops.torch.dropin.plans import require_torch

from . import backward, spelling, training
from .aten import MATMULS
from .constants import fold
from .nodes import aten, base_of, mutates, op_of, outputs, value
from .partition import Policy, partition
from .scalars import move_scalars
from .tidy import tidy

Boxed = Callable[[list[Any]], Any]

_LONG_SUMS = dict.fromkeys((*MATMULS, aten.sum), "torch's is faster in a backward pass")


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Any:
    """The options are `freeze`, which takes parameters and buffers as constants where no gradient
    is wanted, and `precision`."""
    require_torch("torch.compile")
    given = dict(options or {})
    compiler = _Compiler(bool(given.pop("freeze", False)), given.pop("precision", None))
    check_precision("torch.compile", compiler.precision)
    if given:
        unknown = ", ".join(map(repr, given))
        raise InvalidValueError(
            f"torch.compile: options has {unknown}; use 'freeze' and 'precision'"
        )
    spelling.respell(module)
    return aot_autograd(
        inference_compiler=compiler.inference,
        partition_fn=compiler.part,
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        keep_inference_input_mutations=True,
    )(module, inputs)


def precision_for(graph: fx.Graph, precision: str | None) -> tuple[str | None, dict[Any, str]]:
    """The programs' precision, and the ops that must then stay with torch."""
    if precision is not None:
        return precision, {}
    convs = (node for node in graph.nodes if op_of(node) in (aten.convolution,))
    wide = any(value(node).is_cuda and value(node).dtype == torch.float32 for node in convs)
    if not (wide and has_tf32()):
        return None, {}
    if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32":
        return TF32, {}
    return TF32, dict.fromkeys(MATMULS, "torch allows TF32 in convolutions, but not here")


@dataclass
class _Compiler:
    """For one graph of TorchDynamo's."""

    freeze: bool
    precision: str | None
    settled: tuple[str | None, dict[Any, str]] = (None, {})  # from `precision_for`
    user_outputs: int = 0  # of a forward pass; its others are saved for the backward pass

    def _rewrite(self, module: fx.GraphModule) -> None:
        self.settled = precision_for(module.graph, self.precision)
        tidy(module.graph)
        training.rewrite(module.graph)
        module.recompile()

    def _policy(self, visible: Sequence[Any]) -> Policy:
        precision, left = self.settled
        return Policy({*visible}, False, left, precision)

    def inference(self, module: fx.GraphModule, _: Any) -> Boxed:
        self._rewrite(module)
        training.update_in_place(module.graph)
        frozen = _unwritten_weights(module.graph) if self.freeze else []
        return _runner(module, self._policy(outputs(module.graph)), frozen)

    def part(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        self._rewrite(joint)
        self.user_outputs = options["num_fwd_outputs"]
        return default_partition(joint, inputs, **options)

    def forward(self, module: fx.GraphModule, _: Any) -> Boxed:
        training.update_in_place(module.graph)
        return _runner(module, self._policy(outputs(module.graph)[: self.user_outputs]), [])

    def backward(self, module: fx.GraphModule, _: Any) -> Boxed:
        graph, (precision, left) = module.graph, self.settled
        backward.claim(graph)
        policy = backward.BackwardPolicy(
            {*outputs(graph)}, True, left | _LONG_SUMS, precision, backward.cuts(graph)
        )
        return _runner(module, policy, [])


def _unwritten_weights(graph: fx.Graph) -> list[int]:
    """The places of parameters and buffers among the inputs."""
    placeholders = graph.find_nodes(op="placeholder")
    writers = (node for node in graph.nodes if mutates(node) or node.kwargs.get("in_place"))
    touched = [*outputs(graph), *(each for node in writers for each in node.all_input_nodes)]
    written = {base_of(node) for node in touched if isinstance(node, fx.Node)}
    static = torch._guards.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
    return [
        index
        for index in static
        if placeholders[index] not in written
        and isinstance(value(placeholders[index]), torch.Tensor)
    ]


def _runner(module: fx.GraphModule, policy: Policy, frozen: Sequence[int]) -> Boxed:
    """TorchDynamo runs one graph for all the models of a class, so each set of frozen weights has
    programs of its own, for as long as those tensors live."""
    move_scalars(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    functions: dict[tuple[int, ...], tuple[Boxed, list[Any]]] = {}
    pick: Any = operator.itemgetter(*frozen, *frozen[:1]) if frozen else lambda _: ()

    def run(inputs: list[Any]) -> Any:
        key = (*map(id, pick(inputs)),)
        if key not in functions:
            given = {placeholders[index]: inputs[index].detach() for index in frozen}
            forget = partial(functions.pop, key)
            watches = [weakref.ref(inputs[index], forget) for index in frozen]
            functions[key] = partition(module.graph, fold(module, given), policy), watches
        return functions[key][0](inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
