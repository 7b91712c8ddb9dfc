"""A norm that has not run yet, so that the add and the activation after it can join it."""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from dlops.errors import UnsupportedError

ACTIVATIONS: dict[Any, str] = {F.relu: "relu", torch.relu: "relu", F.silu: "silu", F.gelu: "gelu"}
_ADDS = (torch.add, torch.Tensor.add)

# Takes whether it has already run once, the activation, and the residual if it is a BatchNorm.
Norm = Callable[..., torch.Tensor]


class Scope:
    """One call of a module that lets `norms` wait. None of them waits beyond its end."""

    def __init__(self, norms: tuple[Any, ...]) -> None:
        self.norms = norms
        self.made: list[weakref.ref[Deferred]] = []
        # Those that have yet to update running statistics, by the id of the running mean.
        self.owing: dict[int, Deferred] = {}

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = _SCOPE.set(self)
        try:
            result = forward(*args, **kwargs)
        finally:
            _SCOPE.reset(token)
        outliving = [deferred for ref in self.made if (deferred := ref()) is not None]
        for deferred in outliving:
            deferred.value()
        return resolved(result) if outliving else result


_SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


def may_wait(norm: torch.nn.Module) -> bool:
    scope = _SCOPE.get()
    return scope is not None and norm in scope.norms


def defer(norm: Norm, x: torch.Tensor, takes_residual: bool, running_mean: Any = None) -> Any:
    """`running_mean` is given if the norm updates it."""
    scope = _SCOPE.get()
    assert scope is not None
    deferred = Deferred(_Call(norm, x, takes_residual, scope, id(running_mean)))
    if running_mean is not None:
        if (earlier := scope.owing.get(id(running_mean))) is not None:
            earlier.value()  # the order of the updates matters
        scope.owing[id(running_mean)] = deferred
    return deferred


class _Input:
    """A tensor that must stay as it is until the norm reads it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._version = None if tensor.is_inference() else tensor._version

    def unchanged(self) -> torch.Tensor:
        if self._version is not None and self._version != self.tensor._version:
            raise UnsupportedError(
                "the model changed a fused norm's input or residual in place before the norm's "
                "result was used; pass fuse=False to dlops.torch.optimize"
            )
        return self.tensor


class _Call:
    """The norm as the model called it. Each sum with a residual shares it."""

    def __init__(
        self, norm: Norm, x: torch.Tensor, takes_residual: bool, scope: Scope, key: int
    ) -> None:
        self._norm, self._key, self._has_run = norm, key, False
        self.takes_residual = takes_residual
        self.x, self.scope, self.has_gradient = _Input(x), scope, torch.is_grad_enabled()

    def run(self, activation: str | None, residual: _Input | None) -> torch.Tensor:
        if self.has_gradient != torch.is_grad_enabled():
            with torch.set_grad_enabled(self.has_gradient):
                return self.run(activation, residual)
        self.x.unchanged()
        again, self._has_run = self._has_run, True
        if not again:
            self.scope.owing.pop(self._key, None)
        if residual is None:
            return self._norm(again, activation)
        return self._norm(again, activation, residual.unchanged())


class Deferred:
    """It is made only where `fusion` saw an activation consume it. Should the model take another
    path, any other use runs the norm by itself."""

    def __init__(self, call: _Call, residual: _Input | None = None) -> None:
        self._call, self._residual = call, residual
        self._value: torch.Tensor | None = None
        call.scope.made.append(weakref.ref(self))

    def value(self) -> torch.Tensor:
        if self._value is None:
            self._value = self._call.run(None, self._residual)
        return self._value

    def _is_open(self) -> bool:
        """Whether the op that the model calls now can join the norm."""
        return self._value is None and self._call.has_gradient == torch.is_grad_enabled()

    def _takes(self, other: Any) -> bool:
        x = self._call.x.tensor
        fits = isinstance(other, torch.Tensor) and (other.shape, other.dtype) == (x.shape, x.dtype)
        return fits and self._call.takes_residual and self._residual is None and self._is_open()

    def __add__(self, other: Any) -> Any:
        if self._takes(other := resolved(other)):
            return Deferred(self._call, _Input(other))
        return self.value() + other

    __radd__ = __add__

    def __iadd__(self, other: Any) -> Any:
        if self._takes(other := resolved(other)):
            self._residual = _Input(other)
            return self
        return self.value().add_(other)

    def _activated(self, activation: str, in_place: bool) -> torch.Tensor:
        result = self._call.run(activation, self._residual)
        if in_place:
            self._value = result
        return result

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in ACTIVATIONS and args and isinstance(args[0], cls) and args[0]._is_open():
            name = "gelu_tanh" if kwargs.get("approximate") == "tanh" else ACTIVATIONS[function]
            return args[0]._activated(name, kwargs.get("inplace", False))
        if function in _ADDS and len(args) == 2 and not kwargs:
            return args[0] + args[1] if isinstance(args[0], cls) else args[1] + args[0]
        return function(*resolved(args), **resolved(kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)


def resolved(tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return tree
    return tree_map_only(Deferred, Deferred.value, tree)


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.value(), name)(*resolved(args))


# Python looks for operators on the type, not through __getattr__.
_ARITHMETIC = "sub mul truediv floordiv mod pow".split()
_OPERATORS = (
    *(form + name for name in _ARITHMETIC for form in ("", "r", "i")),
    *"matmul rmatmul neg pos abs eq ne gt ge lt le".split(),
    *"getitem setitem len iter contains bool int float".split(),
)
for _name in _OPERATORS:
    setattr(Deferred, f"__{_name}__", _delegate(f"__{_name}__"))
