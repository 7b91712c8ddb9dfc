"""torch's functional convs and norms on dlops, and the mode that puts them in torch's place."""

from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import dlops
from dlops.torch import layers
from dlops.torch.deferred import Deferred, resolved
from dlops.torch.layers import channels_last, per_axis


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
        image = self._image(input, weight)
        return layers.conv(image, weight, bias, stride, padding, dilation, groups)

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
            stride=per_axis(stride),
            padding=per_axis(padding),
            output_padding=per_axis(output_padding),
            groups=groups,
            dilation=per_axis(dilation),
        )

    def group_norm(
        self, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        return layers.group_norm(input, num_groups, weight, bias, eps, self.defers)

    def layer_norm(
        self,
        input: Any,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Any:
        return layers.layer_norm(input, normalized_shape, weight, bias, eps)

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
        tensors = input, running_mean, running_var, weight, bias
        return layers.batch_norm(*tensors, training, momentum, eps, self.defers)

    def _image(self, x: Any, weight: Any) -> Any:
        return channels_last(x) if self.to_channels_last and x.ndim == weight.ndim else x


_REPLACEMENTS: dict[Any, Any] = {
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), Redirect.conv),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), Redirect.conv_transpose
    ),
    F.group_norm: Redirect.group_norm,
    F.layer_norm: Redirect.layer_norm,
    F.batch_norm: Redirect.batch_norm,
}
