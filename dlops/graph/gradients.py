"""The ops of a backward pass. A parameter's gradient is a long sum, and stays in float32."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from dlops import reference
from dlops.graph.layers import Layer, Pairs, PerAxis
from dlops.graph.nodes import Array, Arrays, Inputs, Node, Resolve
from dlops.graph.sizes import Shape
from dlops.schema import options

DX, DWEIGHT, DBIAS, DRESIDUAL = range(4)  # a norm's gradients, in the order of its backward op


@dataclass(frozen=True)
class ConvGradient(Layer):
    stride: PerAxis
    padding: Pairs
    dilation: PerAxis
    groups: int
    extents: Shape  # of the result

    def shape(self, inputs: Inputs) -> Shape:
        first, second = inputs.values()
        if not first.rank == second.rank == len(self.extents) == len(self.stride) + 2:
            self.refuse(f"{first}, {second} and the stride {self.stride} differ in their axes")
        if first.dtype != second.dtype:
            self.refuse(f"{first} and {second} differ in their types; convert one")
        return self.extents

    @property
    def geometry(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("stride", "padding", "dilation", "groups")}


@dataclass(frozen=True)
class DataGradient(ConvGradient):
    """`dlops.conv_backward_data`."""

    roles: ClassVar[tuple[str, ...]] = ("dy", "weight")

    def evaluate(self, arrays: Arrays, at: Resolve) -> Array:
        shape = [*map(at, self.extents)]
        return reference.conv_backward_data(arrays["dy"], arrays["weight"], shape, **self.geometry)


@dataclass(frozen=True)
class WeightGradient(ConvGradient):
    """`dlops.conv_backward_weight`, or without spatial axes that of a linear layer."""

    roles: ClassVar[tuple[str, ...]] = ("x", "dy")
    dtype: str = "float32"

    def result_type(self, inputs: Inputs) -> str:
        return self.dtype

    def evaluate(self, arrays: Arrays, at: Resolve) -> Array:
        x, dy, shape = arrays["x"], arrays["dy"], [*map(at, self.extents)]
        if x.ndim == 2:
            return np.asarray(dy.T @ x)
        return reference.conv_backward_weight(x, dy, shape, **self.geometry)


@dataclass(frozen=True)
class ChannelSum(Layer):
    """Over all other axes: the gradient of a bias. A rule spells it out if no layer takes it."""

    axis: int

    def result_type(self, inputs: Inputs) -> str:
        return "float32"

    def shape(self, inputs: Inputs) -> Shape:
        return (inputs["x"].shape[self.axis],)

    def others(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis != self.axis)

    def evaluate(self, arrays: Arrays, at: Resolve) -> Array:
        return np.asarray(arrays["x"].sum(self.others(arrays["x"].ndim)))


@dataclass(frozen=True, kw_only=True)
class NormGradient(Layer):
    """One result of a norm's backward op. Nodes that differ only in `result` share one call."""

    roles: ClassVar[tuple[str, ...]] = ("x", "dy", "weight", "bias")
    eps: float
    activation: options.Activation = None
    axis: int = 1  # of the channels
    result: int = DX

    @property
    def is_vector(self) -> bool:
        return self.result in (DWEIGHT, DBIAS)

    @property
    def takes_wide_dy(self) -> bool:
        return False

    def result_type(self, inputs: Inputs) -> str:
        return "float32" if self.is_vector else inputs["x"].dtype

    def shape(self, inputs: Inputs) -> Shape:
        x = inputs["x"]
        self.require_rank(x, 2)
        self.require(inputs, "dy", x.shape, wide=self.takes_wide_dy and "residual" not in inputs)
        self.require(inputs, "residual", x.shape)
        for role in ("weight", "bias", "mean", "rstd"):
            self.require(inputs, role, (x.shape[self.axis],), wide=True)
        return (x.shape[self.axis],) if self.is_vector else x.shape

    def all_results(self, **arguments: Any) -> tuple[Array, ...]:
        raise NotImplementedError

    def evaluate(self, arrays: Arrays, at: Resolve) -> Array:
        given = {role: x.swapaxes(1, self.axis) if x.ndim > 1 else x for role, x in arrays.items()}
        found = self.all_results(**given, eps=self.eps, activation=self.activation)[self.result]
        return found if self.is_vector else found.swapaxes(1, self.axis)


@dataclass(frozen=True, kw_only=True)
class BatchNormGradient(NormGradient):
    roles: ClassVar[tuple[str, ...]] = (*NormGradient.roles, "mean", "rstd", "residual")
    frozen_stats: bool = False

    @property
    def takes_wide_dy(self) -> bool:
        return self.frozen_stats and self.activation is None

    def all_results(self, **arguments: Any) -> tuple[Array, ...]:
        return reference.batch_norm_backward(**arguments, frozen_stats=self.frozen_stats)


@dataclass(frozen=True, kw_only=True)
class GroupNormGradient(NormGradient):
    num_groups: int

    def all_results(self, **arguments: Any) -> tuple[Array, ...]:
        return reference.group_norm_backward(**arguments, num_groups=self.num_groups)


@dataclass(frozen=True, kw_only=True)
class LayerNormGradient(NormGradient):
    def all_results(self, **arguments: Any) -> tuple[Array, ...]:
        return reference.layer_norm_backward(**arguments)


def share_a_call(first: Node, second: Node) -> bool:
    if not (isinstance(first.op, NormGradient) and isinstance(second.op, NormGradient)):
        return False
    return first.inputs == second.inputs and first.op == replace(second.op, result=first.op.result)
