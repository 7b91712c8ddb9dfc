"""For code that flattens with `view`, which a channels-last tensor refuses."""

import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dlops.errors import UnsupportedError


class _Copy:
    """Stands where the model asked for a view, so a write to either tensor outdates the other."""

    def __init__(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        self.source, self._copy = weakref.ref(source), copy
        self._versions = source._version, copy._version

    def outdated(self) -> list[torch.Tensor]:
        if (source := self.source()) is None:
            return []
        is_written = source._version != self._versions[0], self._copy._version != self._versions[1]
        return [x for x, stale in zip((self._copy, source), is_written, strict=True) if stale]


class ViewAsReshape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._copies: list[_Copy] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = func is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype)
        # reshape gives the same view wherever there is one.
        result = (torch.Tensor.reshape if is_view else func)(*args, **(kwargs or {}))
        if self._copies and isinstance(result, torch.Tensor):  # a size may be read at any time
            self.require_current((args, kwargs))
        if is_view and _is_versioned_copy(args[0], result):
            self._copies = [copy for copy in self._copies if copy.source() is not None]
            self._copies.append(_Copy(args[0], result))
        return result

    def require_current(self, tree: Any) -> None:
        for copy in self._copies:
            for outdated in copy.outdated():
                if any(leaf is outdated for leaf in tree_leaves(tree)):
                    raise UnsupportedError(
                        "the model writes through a view that channels-last memory cannot give; "
                        "pass channels_last=False to dlops.torch.optimize"
                    )


def _is_versioned_copy(source: torch.Tensor, result: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or source.is_inference() or result.is_inference():
        return False
    return result._base is None
