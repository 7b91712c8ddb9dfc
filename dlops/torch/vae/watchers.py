"""What keeps a module from being traced. A clip's every call asks, so the loops run in C."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, contains, methodcaller
from typing import Any

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .unchanged import identity

_values = methodcaller("values")


def _members(modules: Sequence[nn.Module], name: str) -> Iterator[object]:
    return chain.from_iterable(map(_values, filter(None, map(attrgetter(name), modules))))


def modules_of(root: nn.Module) -> list[nn.Module]:
    """`root.modules()`, in another order."""
    found: dict[int, Any] = {}
    level: list[Any] = [root]
    while level:
        found.update(zip(map(identity, level), level, strict=True))
        children = _members(level, "_modules")
        level = [x for x in children if x is not None and identity(x) not in found]
    return [*found.values()]


def having(modules: Sequence[nn.Module], name: str) -> Iterator[nn.Module]:
    """Those with an attribute of their own."""
    return compress(modules, map(contains, map(vars, modules), repeat(name)))


def watcher(modules: Sequence[nn.Module]) -> str | None:
    """What must see these modules' calls with real tensors."""
    hooks = chain(_members(modules, "_forward_pre_hooks"), _members(modules, "_forward_hooks"))
    if not all(isinstance(hook, WeightNorm | SpectralNorm) for hook in hooks):
        return "a hook watches a layer"
    if any(vars(x).keys() & {"_hf_hook", "_diffusers_hook"} for x in having(modules, "forward")):
        return "a layer has a hook of accelerate's or diffusers'"
    calls = map(methodcaller("get", "_compiled_call_impl"), map(vars, modules))
    homes = (kind.__module__ for kind in {*map(type, calls)} - {type(None)})
    compiled = torch.jit.ScriptModule, torch._dynamo.OptimizedModule
    if any(not home.startswith("dlops.") for home in homes) or any(
        issubclass(kind, compiled) for kind in {*map(type, modules)}
    ):
        return "a layer is compiled"
    return None
