"""A norm that has not run yet, so that the add and the activation after it can join it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

ACTIVATIONS: dict[Any, str] = {F.relu: "relu", torch.relu: "relu", F.silu: "silu", F.gelu: "gelu"}
_ADDS = (torch.add, torch.Tensor.add)

# Takes whether it has already run once, the activation, and the residual if it is a BatchNorm.
Norm = Callable[..., torch.Tensor]


class Deferred:
    """It is made only where `fusion` saw an activation consume it. Should the model take another
    path, any other use runs the norm by itself."""

    def __init__(self, norm: Norm, x: torch.Tensor, takes_residual: bool) -> None:
        self._norm, self._x, self._takes_residual = norm, x, takes_residual
        self._has_run = False
        self._value: torch.Tensor | None = None

    def _run(self, *fused: Any) -> torch.Tensor:
        again, self._has_run = self._has_run, True
        return self._norm(again, *fused)

    def value(self) -> torch.Tensor:
        if self._value is None:
            self._value = self._run()
        return self._value

    def __add__(self, other: Any) -> Any:
        other, x = resolved(other), self._x
        fits = isinstance(other, torch.Tensor) and (other.shape, other.dtype) == (x.shape, x.dtype)
        if not (fits and self._takes_residual and self._value is None):
            return self.value() + other
        return Deferred(lambda again, activation=None: self._run(activation, other), x, False)

    __radd__ = __add__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in ACTIVATIONS and args and isinstance(args[0], cls) and args[0]._value is None:
            is_tanh = kwargs.get("approximate") == "tanh"
            return args[0]._run("gelu_tanh" if is_tanh else ACTIVATIONS[function])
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
for (
    _name
) in "sub rsub mul rmul truediv rtruediv pow matmul neg getitem setitem gt ge lt le".split():
    setattr(Deferred, f"__{_name}__", _delegate(f"__{_name}__"))
