"""The causal video VAEs of Wan 2.1 and 2.2, and those of Qwen-Image, which have their designs."""

import math
from dataclasses import dataclass

import numpy as np

from dlops.graph import Graph, Node, build, compound
from dlops.graph.layers import AxisNorm
from dlops.vae.checkpoint import Shape
from dlops.vae.layers import Filters, Layers, attention, channels, moments

_LEAST_LENGTH = 1e-12  # of a pixel, in torch's `normalize`
_POINT, _IN_TIME, _CUBE = (1, 1, 1), (3, 1, 1), (3, 3, 3)
_PATCHED_CHANNELS = 12  # Wan 2.2's: 2x2 pixels of three colours
_LEAST_GROUP = 32  # channels that fill a matrix tile
_DOWN_BLOCKS = ("conv1", "resample.1", "resnets.0.conv1")  # a layer of each kind


@dataclass(frozen=True)
class Wan(Layers):
    """A clip's first frame meets only zeros in time, and is never resampled in time. So the graph
    for a single frame is that of an image model."""

    is_still: bool

    def decoder(self) -> Graph:
        z = self._input("z", self._filters("post_quant_conv", None, None, _POINT))
        x = self._conv("decoder.conv_in", self._conv("post_quant_conv", z, _POINT))
        x = self._middle("decoder.mid_block", x)
        for block in self.numbered("decoder.up_blocks", "resnets.0.conv1"):
            before, x = x, self._resnets(block, x)
            if self.has(f"{block}.upsamplers.0.resample.1"):
                x = self._upsample(f"{block}.upsamplers.0", x)
            elif self.has(f"{block}.upsampler.resample.1"):
                x = self._upsample(f"{block}.upsampler", x)
                cell = (1 + self.has(f"{block}.upsampler.time_conv"), 2, 2)
                x = build.apply("add", x, self._spread(block, before, channels(x), cell))
        last = self._filters("decoder.conv_out", channels(x), None, _CUBE)
        patch = self._patch(len(last.bias))
        # A patch's channels run down its columns, and `depth_to_space` takes them along its rows.
        order = np.arange(len(last.bias)).reshape(-1, patch, patch).swapaxes(1, 2).reshape(-1)
        last = Filters(last.weight[order], last.bias[order])
        x = compound.clamp(self._causal(last, self._norm("decoder.norm_out", x)), -1, 1)
        return self._graph(z, 1, build.depth_to_space(x, (1, patch, patch)) if patch > 1 else x)

    def encoder(self) -> Graph:
        weight, bias = self._filters("encoder.conv_in", None, None, _CUBE)
        patch, (width, _, frames) = self._patch(weight.shape[1]), weight.shape[:3]
        # Filters over patches are larger filters over pixels, a patch apart.
        weight = weight.reshape(width, -1, patch, patch, frames, 3, 3)
        weight = weight.transpose(0, 1, 4, 5, 3, 6, 2)
        first = Filters(weight.reshape(width, -1, frames, 3 * patch, 3 * patch), bias)
        clip = self._input("x", first)
        x = first(clip, stride=(1, patch, patch), padding=[(frames - 1, 0), patch, patch])
        halvings = 0
        for block in self.numbered("encoder.down_blocks", *_DOWN_BLOCKS):
            halvings += self.has(f"{block}.time_conv") + self.has(f"{block}.downsampler.time_conv")
            x = self._down_block(block, x)
        x = self._middle("encoder.mid_block", x)
        x = self._conv("encoder.conv_out", self._norm("encoder.norm_out", x))
        return self._graph(clip, 2**halvings, *moments(self._conv("quant_conv", x, _POINT), self))

    def _graph(self, x: Node, later_frames: int, *outputs: Node) -> Graph:
        enough = (x.shape[2] - 1 - later_frames, f"there are at least {1 + later_frames} frames")
        return Graph((x,), outputs, conditions=() if self.is_still else (enough,))

    def _input(self, label: str, first: Filters) -> Node:
        frames = 1 if self.is_still else "frames"
        shape = ("batch", first.weight.shape[1], frames, "height", "width")
        return build.placeholder(label, shape, self.dtype)

    def _patch(self, width: int) -> int:
        is_patched = self.checkpoint.is_residual and width == _PATCHED_CHANNELS
        patch = self.checkpoint.config.get("patch_size", 1 + is_patched) or 1
        if not isinstance(patch, int) or patch < 1 or width % patch**2:
            self.checkpoint.refuse(f"patch_size is {patch!r}, which {width} channels do not hold")
        return patch

    def _filters(self, name: str, inputs: int | None, width: int | None, taps: Shape) -> Filters:
        stored = [taps] if self.checkpoint.has_time else [taps[1:], (1, *taps[1:])]
        weight, bias = self.filters(name, inputs, width, *stored)
        weight = weight.reshape(*weight.shape[:2], -1, *taps[1:])
        if self.is_still:  # copied, so that the other taps can be freed
            weight = np.ascontiguousarray(weight[:, :, -1:])
        return Filters(weight, bias)

    def _causal(self, filters: Filters, x: Node) -> Node:
        frames, height, width = filters.weight.shape[2:]
        return filters(x, padding=[(frames - 1, 0), height // 2, width // 2])

    def _conv(self, name: str, x: Node, taps: Shape = _CUBE, width: int | None = None) -> Node:
        return self._causal(self._filters(name, channels(x), width, taps), x)

    def _norm(self, name: str, x: Node, activation: str | None = "silu") -> Node:
        gamma = self.vector(f"{name}.gamma", x, _POINT if activation else _POINT[1:])
        floor = _LEAST_LENGTH**2 / channels(x)
        return AxisNorm(0.0, 1, False, floor, activation=activation)(x, gamma)

    def _resnet(self, name: str, x: Node) -> Node:
        y = self._conv(f"{name}.conv1", self._norm(f"{name}.norm1", x))
        y = self._conv(f"{name}.conv2", self._norm(f"{name}.norm2", y), width=channels(y))
        if channels(x) != channels(y):
            x = self._conv(f"{name}.conv_shortcut", x, _POINT, channels(y))
        return build.apply("add", y, x)

    def _resnets(self, block: str, x: Node) -> Node:
        for name in self.numbered(f"{block}.resnets", "conv1"):
            x = self._resnet(name, x)
        return x

    def _attention(self, name: str, x: Node) -> Node:
        linears = self.linear(f"{name}.to_qkv", x, 3) + self.linear(f"{name}.proj", x)
        return build.apply("add", attention(self._norm(f"{name}.norm", x, None), linears), x)

    def _middle(self, block: str, x: Node) -> Node:
        x = self._attention(f"{block}.attentions.0", self._resnet(f"{block}.resnets.0", x))
        return self._resnet(f"{block}.resnets.1", x)

    def _upsample(self, name: str, x: Node) -> Node:
        """In time, each frame but the first becomes two: one from each half of the filters."""
        if self.has(f"{name}.time_conv"):
            halves = self._filters(f"{name}.time_conv", channels(x), 2 * channels(x), _IN_TIME)
            if not self.is_still:
                order = np.arange(2 * channels(x)).reshape(2, -1).T.reshape(-1)
                pairs = Filters(halves.weight[order], halves.bias[order])
                later = self._causal(pairs, build.narrow(x, 2, 1, x.shape[2] - 1))
                x = _after_first_frame(x, build.depth_to_space(later, (2, 1, 1)))
        filters = self.filters(f"{name}.resample.1", channels(x), None, (3, 3))
        return filters(build.upsample(x, (1, 2, 2)), padding=(0, 1, 1))

    def _downsample(self, name: str, x: Node) -> Node:
        filters = self.filters(f"{name}.resample.1", channels(x), None, (3, 3))
        x = filters(x, stride=(1, 2, 2), padding=[0, (0, 1), (0, 1)])
        if self.has(f"{name}.time_conv"):
            halve = self._filters(f"{name}.time_conv", channels(x), channels(x), _IN_TIME)
            if not self.is_still:
                x = _after_first_frame(x, halve(x, stride=(2, 1, 1)))
        return x

    def _down_block(self, block: str, x: Node) -> Node:
        """Wan 2.1 lists single layers, and Wan 2.2 whole levels with a shortcut around each."""
        if self.has(f"{block}.conv1"):
            return self._resnet(block, x)
        if self.has(f"{block}.resample.1"):
            return self._downsample(block, x)
        y, cell = self._resnets(block, x), _POINT
        if self.has(f"{block}.downsampler.resample.1"):
            y = self._downsample(f"{block}.downsampler", y)
            cell = (1 + self.has(f"{block}.downsampler.time_conv"), 2, 2)
        return build.apply("add", y, self._averaged(block, x, channels(y), cell))

    def _ratio(self, block: str, more: int, fewer: int) -> int:
        if more % fewer:
            self.checkpoint.refuse(
                f"the shortcut of {block} cannot pair {more} values with {fewer}"
            )
        return more // fewer

    def _spread(self, block: str, x: Node, width: int, cell: Shape) -> Node:
        """Repeats each channel, and lays the copies out over cells, in `width` channels."""
        batch, count, *space = x.shape
        copies = self._ratio(block, width * math.prod(cell), channels(x))
        x = build.reshape(x, (batch, count, 1, *space))
        x = build.broadcast_to(x, (batch, count, copies, *space))
        x = build.reshape(x, (batch, width, *cell, *space))
        if self.is_still:
            x, cell = build.narrow(x, 2, cell[0] - 1, 1), (1, *cell[1:])
        grown = (size * factor for size, factor in zip(space, cell, strict=True))
        x = build.reshape(build.permute(x, build.shuffle_axes(3)), (batch, width, *grown))
        return build.narrow(x, 2, cell[0] - 1, x.shape[2] - cell[0] + 1)

    def _averaged(self, block: str, x: Node, width: int, cell: Shape) -> Node:
        """The means of equal runs of a cell's values, channel after channel, as a convolution."""
        run = self._ratio(block, channels(x) * math.prod(cell), width)
        if run == 1 and cell == _POINT:
            return x
        most = math.gcd(channels(x), width)
        fitting = (n for n in range(most // _LEAST_GROUP, 1, -1) if most % n == 0)
        groups = next(fitting, 1)
        means = np.eye(width // groups, dtype=np.float32).repeat(run, 1) / run
        weight = np.tile(means, (groups, 1)).reshape(width, -1, *cell)
        weight = weight[:, :, -1:] if self.is_still else weight
        padding = [(weight.shape[2] - 1, 0), (0, 0), (0, 0)]
        filters = build.constant(weight, x.dtype)
        return build.conv(x, filters, stride=weight.shape[2:], padding=padding, groups=groups)


def _after_first_frame(x: Node, later: Node) -> Node:
    return build.concat([build.narrow(x, 2, 0, 1), later], 2)
