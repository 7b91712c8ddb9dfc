"""timm's ResNet, with its BatchNorms folded away and every convolution on dlops."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import dlops

from .trace import Trace

Floats = NDArray[np.float32]

_BATCH_NORM_EPS = 1e-5
_BLOCKS = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
_DOWNSAMPLING = _BLOCKS[2::2]
# Each convolution, and the BatchNorm that follows it.
_NORMS = {
    "conv1": "bn1",
    **{f"{block}.conv{at}": f"{block}.bn{at}" for block in _BLOCKS for at in (1, 2)},
    **{f"{block}.downsample.0": f"{block}.downsample.1" for block in _DOWNSAMPLING},
}


def _max_pool(image: Floats) -> Floats:
    """3x3 with stride 2, on NHWC. The image follows a ReLU, so zeros can pad it."""
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]
    return np.ascontiguousarray(windows.max(axis=(4, 5)))


class ResNet18:
    def __init__(self, state: Mapping[str, Any], device: str, dtype: str) -> None:
        def parameter(name: str) -> Floats:
            if name not in state:
                raise ValueError(f"the weights have no {name}; they must be timm's resnet18")
            return np.asarray(state[name], np.float32)

        self.device, self.dtype, self.trace = device, dtype, Trace()
        self._classifier = parameter("fc.weight"), parameter("fc.bias")
        self._layers = {}
        for conv, norm in _NORMS.items():
            deviation = np.sqrt(parameter(f"{norm}.running_var") + _BATCH_NORM_EPS)
            scale = parameter(f"{norm}.weight") / deviation
            weight = parameter(f"{conv}.weight") * scale[:, None, None, None]
            bias = parameter(f"{norm}.bias") - parameter(f"{norm}.running_mean") * scale
            self._layers[conv] = self._upload(weight.transpose(0, 2, 3, 1)), self._upload(bias)

    def _upload(self, array: Any) -> dlops.Tensor:
        return dlops.asarray(np.ascontiguousarray(array), self.device, dtype=self.dtype)

    def _conv(self, name: str, x: Any, activation: str | None = "relu", **options: Any) -> Any:
        weight, bias = self._layers[name]
        options |= {"layout": "NHWC", "weight_layout": "OHWI", "padding": weight.shape[1] // 2}
        return self.trace.run(name, dlops.conv2d, x, weight, bias, activation=activation, **options)

    def __call__(self, images: Floats) -> Floats:
        """Normalised [N, H, W, 3] images to [N, 1000] logits."""
        x = self._conv("conv1", self._upload(images), stride=2)
        x = self._upload(_max_pool(np.asarray(x, np.float32)))
        for block in _BLOCKS:
            stride, shortcut = 1, x
            if block in _DOWNSAMPLING:
                stride = 2
                shortcut = self._conv(f"{block}.downsample.0", x, activation=None, stride=stride)
            hidden = self._conv(f"{block}.conv1", x, stride=stride)
            x = self._conv(f"{block}.conv2", hidden, residual=shortcut)
        weight, bias = self._classifier
        logits: Floats = np.asarray(x, np.float32).mean(axis=(1, 2)) @ weight.T + bias
        return logits
