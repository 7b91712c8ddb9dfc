"""torch's functional convs and norms on dlops, and the modes that put them in torch's place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import dlops
from dlops.torch.deferred import Deferred, resolved

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(x: torch.Tensor) -> torch.Tensor:
    if x.ndim not in _CHANNELS_LAST or x.stride(1) == 1:
        return x
    return x.contiguous(memory_format=_CHANNELS_LAST[x.ndim])


def _per_axis(value: Any) -> Any:
    """torch lets a sequence of one stand for every axis."""
    return value[0] if isinstance(value, (tuple, list)) and len(value) == 1 else value


class Redirect(TorchFunctionMode):
    """The methods have the signatures of the functions that they replace."""

    def __init__(self, to_channels_last: bool, defers: bool) -> None:
        super().__init__()
        self.to_channels_last, self.defers = to_channels_last, defers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement = _REPLACEMENTS.get(func)
        if replacement is None:
            return func(*args, **(kwargs or {}))
        if Deferred in types:
            args, kwargs = resolved((args, kwargs))
        return replacement(self, *args, **(kwargs or {}))

    def conv(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        return dlops.conv(
            self._image(input, weight),
            weight,
            bias,
            stride=_per_axis(stride),
            padding=_per_axis(padding),
            dilation=_per_axis(dilation),
            groups=groups,
        )

    def conv_transpose(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        return dlops.conv_transpose(
            self._image(input, weight),
            weight,
            bias,
            stride=_per_axis(stride),
            padding=_per_axis(padding),
            output_padding=_per_axis(output_padding),
            groups=groups,
            dilation=_per_axis(dilation),
        )

    def group_norm(
        self, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        def norm(again: bool = False, **fused: Any) -> Any:
            return dlops.group_norm(input, num_groups, weight, bias, eps=eps, **fused)

        return Deferred(norm, input, takes_residual=False) if self.defers else norm()

    def batch_norm(
        self,
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        def norm(again: bool = False, **fused: Any) -> Any:
            if not training:
                moments = running_mean, running_var
                return dlops.batch_norm(input, *moments, weight, bias, eps=eps, **fused)
            if not again:
                fused.update(running_mean=running_mean, running_var=running_var, momentum=momentum)
            return dlops.batch_norm_training(input, weight, bias, eps=eps, **fused)[0]

        return Deferred(norm, input, takes_residual=True) if self.defers else norm()

    def stock_conv(self, module: Any, input: Any) -> Any:
        weight, bias = module.weight, module.bias
        geometry = module.stride, module.padding, module.dilation, module.groups
        return self.conv(input, weight, bias, *geometry)

    def stock_group_norm(self, module: Any, input: Any) -> Any:
        return self.group_norm(input, module.num_groups, module.weight, module.bias, module.eps)

    def stock_batch_norm(self, module: Any, input: Any) -> Any:
        module._check_input_dim(input)
        if module.training:
            module.num_batches_tracked.add_(1)
        tensors = module.running_mean, module.running_var, module.weight, module.bias
        return self.batch_norm(input, *tensors, module.training, module.momentum, module.eps)

    def run(self, forward: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a module's `forward`. torch's own, in their usual form, skip the mode's cost."""
        shortcut, is_usual = _SHORTCUTS.get(forward, (None, None))
        if shortcut and is_usual(module) and len(args) == 1 and type(args[0]) is torch.Tensor:
            return shortcut(self, module, args[0])
        with self:
            return forward(module, *args, **kwargs)

    def _image(self, x: Any, weight: Any) -> Any:
        return channels_last(x) if self.to_channels_last and x.ndim == weight.ndim else x


_REPLACEMENTS: dict[Any, Any] = {
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), Redirect.conv),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), Redirect.conv_transpose
    ),
    F.group_norm: Redirect.group_norm,
    F.batch_norm: Redirect.batch_norm,
}


def _is_usual_conv(module: Any) -> bool:
    stock = (nn.Conv1d._conv_forward, nn.Conv2d._conv_forward, nn.Conv3d._conv_forward)
    return module.padding_mode == "zeros" and type(module)._conv_forward in stock


def _is_usual_batch_norm(module: Any) -> bool:
    return bool(module.track_running_stats and module.momentum is not None) and (
        module._buffers.get("num_batches_tracked") is not None
    )


_SHORTCUTS: dict[Any, tuple[Any, Any]] = {
    **dict.fromkeys(
        (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward),
        (Redirect.stock_conv, _is_usual_conv),
    ),
    nn.GroupNorm.forward: (Redirect.stock_group_norm, lambda module: True),
    nn.BatchNorm2d.forward: (Redirect.stock_batch_norm, _is_usual_batch_norm),  # of every rank
}


class ViewAsReshape(TorchFunctionMode):
    """For code that flattens with `view`, which a channels-last tensor refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = torch.Tensor.reshape  # which is the same view wherever there is one
        return func(*args, **(kwargs or {}))
