"""Raises the `num_batches_tracked` of all of a model's BatchNorms in one launch."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from dlops.frameworks.torch import is_tracing

# By id. None unless `gathering` is running.
_PENDING: ContextVar[dict[int, torch.Tensor] | None] = ContextVar("counters", default=None)


def increment(counter: torch.Tensor) -> None:
    pending = None if torch.compiler.is_compiling() or is_tracing() else _PENDING.get()
    # One launch cannot add to a tensor twice.
    if pending is None or id(counter) in pending or type(counter) is not torch.Tensor:
        counter.add_(1)
    else:
        pending[id(counter)] = counter


def gathering(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `forward`. The increments within it happen when the outermost such call ends."""
    if _PENDING.get() is not None:
        return forward(*args, **kwargs)
    pending: dict[int, torch.Tensor] = {}
    token = _PENDING.set(pending)
    try:
        return forward(*args, **kwargs)
    finally:
        _PENDING.reset(token)
        if pending:
            torch._foreach_add_(list(pending.values()), 1)
