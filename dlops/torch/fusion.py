"""Finds the norms of a module whose result only an activation reads, perhaps after an add.

The trace is only looked at. The module goes on running its own code.
"""

import inspect
import operator
import weakref
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from dlops.torch.deferred import ACTIVATIONS

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
NORMS = (*BATCH_NORMS, nn.GroupNorm)
ITSELF = ""  # the name of a norm that the module computes in its own forward


class _Root(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Any) -> None:
        parameters = inspect.signature(self.module.forward).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        results = self.module.forward(*[x] * len(required))
        # A result that leaves the module has one more reader.
        returned: list[fx.Proxy] = []
        fx.node.map_aggregate(results, lambda y: isinstance(y, fx.Proxy) and returned.append(y))
        x.tracer.create_proxy("call_function", tuple, (returned,), {})


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        # Storing a value makes no node. It shows as a proxy that outlives the trace.
        self.kept: weakref.WeakValueDictionary[fx.Node, fx.Proxy] = weakref.WeakValueDictionary()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        self.kept[node] = proxy = super().proxy(node)
        return proxy

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Looks inside modules without state, so an Identity vanishes and a ReLU is a function."""
        if not (isinstance(m, NORMS) or [*m.children(), *m.parameters(), *m.buffers()]):
            try:
                return m.forward(*args, **kwargs)
            except Exception:  # it branches on its input, and stays one node
                pass
        return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)


def fusions(module: nn.Module) -> dict[str, str]:
    """Each such norm's name in the module, and what joins it. Tracing runs the module's code, so
    pass a copy, and expect any exception."""
    found: dict[str, str | None] = {}
    tracer = _Tracer()
    for node in tracer.trace(_Root(module)).nodes:
        if node.op == "call_function" and node.target in (F.batch_norm, F.group_norm):
            name, takes_residual = ITSELF, node.target is F.batch_norm
        elif node.op == "call_module":
            name = node.target.removeprefix("module.")
            kind = type(module.get_submodule(name))
            if kind not in NORMS:
                continue
            takes_residual = kind in BATCH_NORMS
        else:
            continue
        # A norm that is called twice must qualify both times.
        found[name] = _joined(node, takes_residual, tracer.kept) if found.get(name, True) else None
    return {name: joined for name, joined in found.items() if joined}


def _joined(norm: fx.Node, takes_residual: bool, kept: Container[fx.Node]) -> str | None:
    if len(norm.users) != 1 or norm in kept:
        return None
    (user,) = norm.users
    if user is not norm.next and not _cannot_change_meanwhile(norm):
        return None
    if takes_residual and user.target in (operator.add, torch.add) and not user.kwargs:
        activation = list(user.users) == [user.next] and user not in kept and _activation(user.next)
        return f"add + {activation}" if activation else None
    return _activation(user)


def _cannot_change_meanwhile(norm: fx.Node) -> bool:
    """Whether its input is a fresh tensor that no other op reads, or writes in place."""
    source = norm.all_input_nodes[0]
    return len(source.users) == 1 and source.op == "call_module"


def _activation(node: fx.Node) -> str | None:
    return ACTIVATIONS.get(node.target) if node.op == "call_function" else None
