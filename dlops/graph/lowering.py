"""Turns each node into steps of a program."""

from functools import singledispatchmethod
from itertools import pairwise

import numpy as np

from dlops.errors import InvalidValueError, UnsupportedError
from dlops.graph import gradients, layers, movement
from dlops.graph.layout import can_fill, channels_last, reshaped, row_major
from dlops.graph.nodes import Input, Node, Op
from dlops.graph.placement import Placement
from dlops.graph.pointwise import REGISTERS, Expression
from dlops.graph.precision import is_fast
from dlops.graph.sizes import Dim, maximum, product
from dlops.graph.writer import Parameter, Tensor
from dlops.ops.attention import scale_parameter
from dlops.schema.options import ACTIVATIONS, PADDING_MODES, kind_and_slope
from dlops.schema.views import dtype_code

_SHORT_ROW = 2048


def _activation(op: layers.Activated | gradients.NormGradient) -> dict[str, Parameter]:
    kind, slope = kind_and_slope(op.activation)
    return {
        "activation": ACTIVATIONS.index(kind),
        **({"activation_slope": slope} if kind == "leaky_relu" else {}),
    }


def _input_norm(norm: layers.GroupNorm | layers.AxisNorm) -> dict[str, Parameter]:
    options = {f"norm_{name}": value for name, value in _activation(norm).items()}
    if isinstance(norm, layers.AxisNorm):
        options |= {"rms_input": 1, "rms_eps": float(norm.eps), "rms_floor": float(norm.floor)}
    return options


class Lowering(Placement):
    @singledispatchmethod
    def lower(self, op: Op, node: Node) -> Tensor:
        if isinstance(op, Input):
            raise InvalidValueError(f"{op.label} is used, but is not among the graph's inputs")
        raise UnsupportedError(f"a program has no step for {op.name}")

    @lower.register
    def _permute(self, op: movement.Permute, node: Node) -> Tensor:
        return self.writer.permute(self.read(node.x), op.axes)

    @lower.register
    def _reshape(self, op: movement.Reshape, node: Node) -> Tensor:
        order, copies = self.orders[node], reshaped(self.orders[node.x], node) is None
        if not copies or order == row_major(node.rank) or not can_fill(node, order):
            return self.writer.reshape(self.read(node.x), node.shape)
        self.writer.copy(self.read(node.x), self.writer.reshape(self.target(node), node.x.shape))
        return self.target(node)

    @lower.register
    def _broadcast(self, op: movement.Broadcast, node: Node) -> Tensor:
        return self.writer.broadcast(self.read(node.x), node.shape)

    @lower.register
    def _slice(self, op: movement.Slice, node: Node) -> Tensor:
        return self.writer.slice(self.read(node.x), op.axis, op.start, op.count, op.step)

    @lower.register
    def _arrange(self, op: movement.Arrange, node: Node) -> Tensor:
        self.writer.copy(self.read(node.x), self.target(node))
        return self.target(node)

    @lower.register
    def _concat(self, op: movement.Concat, node: Node) -> Tensor:
        out = self.target(node)
        for index, part in enumerate(node.operands):
            if not self.is_at_home(part, node, index):
                self.writer.copy(self.read(part), self.place_within(node, index))
        return out

    @lower.register
    def _joined(self, op: movement.Joined, node: Node) -> Tensor:
        return self.target(node)

    @lower.register
    def _pad(self, op: movement.Pad, node: Node) -> Tensor:
        """Writes the middle, and then grows it by one axis at a time."""
        writer, regions = self.writer, self.regions(op, node)
        if not self.is_at_home(node.x, node, 0):
            writer.copy(self.read(node.x), regions[-1][1])
        for (_, outer), (axis, inner) in reversed([*pairwise(regions)]):
            size, (before, after) = node.x.shape[axis], op.amounts[axis]
            for start, count, is_before in (0, before, True), (before + size, after, False):
                if count == 0:
                    continue
                if op.mode == "constant":
                    source = writer.weight(np.array(op.value), node.dtype, ())
                elif op.mode == "replicate":
                    source = writer.slice(inner, axis, 0 if is_before else size - 1, 1)
                elif op.mode == "circular":
                    source = writer.slice(inner, axis, size - count if is_before else 0, count)
                else:
                    source = writer.slice(inner, axis, count if is_before else size - 2, count, -1)
                border = writer.slice(outer, axis, start, count)
                writer.copy(writer.broadcast(source, border.shape), border)
        return self.target(node)

    @lower.register
    def _upsample(self, op: movement.Upsample, node: Node) -> Tensor:
        writer, pairs = self.writer, [*zip(node.x.shape, op.factors, strict=True)]
        cells = writer.reshape(self.target(node), tuple(n for pair in pairs for n in pair))
        x = writer.reshape(self.read(node.x), tuple(n for size, _ in pairs for n in (size, 1)))
        writer.copy(writer.broadcast(x, cells.shape), cells)
        return self.target(node)

    @lower.register
    def _expression(self, op: Expression, node: Node) -> Tensor:
        out, order = self.target(node), self.orders[node]
        first, *others = (
            self.read(x, order if x.rank == node.rank else None) for x in node.operands
        )
        first = self.writer.broadcast(first, node.shape)
        if [step[1:] for step in op.steps] == [("copy", (REGISTERS[0],))]:
            self.writer.copy(first, out)
        else:
            tensors = dict(zip(REGISTERS, (first, *others), strict=False))
            self.writer.call("elementwise", tensors | {"out": out}, expression=op.text)
        return out

    def precision_of(self, node: Node) -> int:
        """As dlops.h numbers it."""
        return int(
            isinstance(node.op, layers.NormalisedConv) or is_fast(self.precision, node.x.dtype)
        )

    def geometry(
        self, op: layers.Conv | layers.ConvTranspose | gradients.ConvGradient, node: Node
    ) -> dict[str, Parameter]:
        before, after = zip(*op.padding, strict=True)
        window = {"stride": op.stride, "dilation": op.dilation, "before": before, "after": after}
        return {**window, "groups": op.groups, "precision": self.precision_of(node)}

    @lower.register
    def _conv(self, op: layers.Conv, node: Node) -> Tensor:
        order = channels_last(node.rank)
        tensors = self.read_all(node, x=order, weight=order, residual=order, history=order)
        fused = _input_norm(op.norm) if isinstance(op, layers.NormalisedConv) else {}
        if max(op.depth_to_space) > 1:
            fused["depth_to_space"] = op.depth_to_space
        for user in self.graph.users[node]:
            if user is not None and isinstance(user.op, layers.Statistics):
                fused |= {"stats_groups": user.op.num_groups, "eps": float(user.op.eps)}
                tensors["out[1]"] = self.tensors[user] = self.target(user)
                break
        self.writer.call(
            "fused_conv" if fused else "conv",
            tensors,
            padding_mode=[*map(PADDING_MODES.index, op.padding_mode)],
            upsample=op.upsample,
            **_activation(op),
            **self.geometry(op, node),
            **fused,
        )
        return tensors["out"]

    @lower.register
    def _conv_transpose(self, op: layers.ConvTranspose, node: Node) -> Tensor:
        tensors = self.read_all(node, weight=channels_last(node.rank))
        self.writer.call(
            "conv_transpose", tensors, output_padding=op.output_padding, **self.geometry(op, node)
        )
        return tensors["out"]

    @lower.register
    def _data_gradient(self, op: gradients.DataGradient, node: Node) -> Tensor:
        tensors = self.read_all(node, weight=channels_last(node.rank))
        shape: dict[str, Parameter] = {"input_ndim": node.rank, "input_shape": node.shape}
        self.writer.call("conv_backward_data", tensors, **shape, **self.geometry(op, node))
        return self.target(node)

    @lower.register
    def _weight_gradient(self, op: gradients.WeightGradient, node: Node) -> Tensor:
        writer, tensors = self.writer, self.read_all(node)
        options = self.geometry(op, node) if node.rank > 2 else {}
        if node.rank == 2:  # its rows are the pixels of one image
            for role in ("x", "dy"):
                rows = writer.reshape(tensors[role], (1, *tensors[role].shape))
                tensors[role] = writer.permute(rows, (0, 2, 1))
            tensors["out"] = writer.reshape(tensors["out"], (*node.shape, 1))
            options["precision"] = self.precision_of(node)
        if node.dtype != node.x.dtype:
            options["out_dtype"] = dtype_code("float32")
        shape = tensors["out"].shape
        writer.call(
            "conv_backward_weight", tensors, weight_ndim=len(shape), weight_shape=shape, **options
        )
        return self.target(node)

    @lower.register
    def _norm_gradient(self, op: gradients.NormGradient, node: Node) -> Tensor:
        """Writes the results of all nodes that share the call."""
        users = filter(None, self.graph.users[node.x])
        wanted = {vars(n.op)["result"]: n for n in users if gradients.share_a_call(node, n)}
        tensors = {role: self.read(x) for role, x in node.inputs.items()}
        for index in range(3 + ("residual" in node.inputs)):
            if index in wanted:
                result = self.tensors[wanted[index]] = self.target(wanted[index])
            else:
                unread = node.with_options(result=index)
                order = (0,) if unread.rank == 1 else self.orders[node.x]
                result = self.writer.new(unread.shape, unread.dtype, order)
            tensors[f"out[{index}]"] = result
        first, *others = (axis for axis in range(node.x.rank) if axis != op.axis)
        for role, tensor in tensors.items():
            if len(tensor.shape) > 1:
                tensors[role] = self.writer.permute(tensor, (first, op.axis, *others))
        name, options = "layer_norm_backward", {"eps": float(op.eps), **_activation(op)}
        if isinstance(op, gradients.BatchNormGradient):
            name, options["frozen_stats"] = "batch_norm_backward", int(op.frozen_stats)
        elif isinstance(op, gradients.GroupNormGradient):
            name, options["num_groups"] = "group_norm_backward", op.num_groups
        self.writer.call(name, tensors, **options)
        return self.tensors[node]

    @lower.register
    def _matmul(self, op: layers.MatMul, node: Node) -> Tensor:
        rank = node.inputs["weight"].rank
        tensors = self.read_all(node, weight=(*range(rank - 2), rank - 1, rank - 2))
        tensors = {"a": tensors.pop("x"), "b": tensors.pop("weight"), **tensors}
        self.writer.call("matmul", tensors, precision=self.precision_of(node), **_activation(op))
        return self.target(node)

    @lower.register
    def _attention(self, op: layers.Attention, node: Node) -> Tensor:
        options = {"scale": scale_parameter(float(op.scale)), "precision": self.precision_of(node)}
        if op.rounds_scores:
            options["rounds_scores"] = 1
        self.writer.call("attention", self.read_all(node), **options)
        return self.target(node)

    @lower.register
    def _max_pool(self, op: layers.MaxPool, node: Node) -> Tensor:
        return self.pool("max_pool", op, node, dilation=op.dilation)

    @lower.register
    def _avg_pool(self, op: layers.AvgPool, node: Node) -> Tensor:
        return self.pool("avg_pool", op, node, count_padding=int(op.count_padding))

    @lower.register
    def _resize(self, op: layers.Resize, node: Node) -> Tensor:
        scales = {f"scale{axis}": scale for axis, scale in enumerate(op.scale or ())}
        modes = {"mode": int(op.mode == "linear"), "align_corners": int(op.align_corners)}
        self.writer.call("resize", self.read_all(node), size=op.size, **scales, **modes)
        return self.target(node)

    def pool(self, name: str, op: layers.Pool, node: Node, **parameters: Parameter) -> Tensor:
        before, after = zip(*op.padding, strict=True)
        parameters |= {"window": op.window, "stride": op.stride, "before": before, "after": after}
        self.writer.call(name, self.read_all(node), ceil_mode=int(op.ceil_mode), **parameters)
        return self.target(node)

    @lower.register
    def _batch_norm(self, op: layers.BatchNorm, node: Node) -> Tensor:
        self.writer.call("batch_norm", self.read_all(node), eps=float(op.eps), **_activation(op))
        return self.target(node)

    @lower.register
    def _group_norm(self, op: layers.GroupNorm, node: Node) -> Tensor:
        options = {"num_groups": op.num_groups, "eps": float(op.eps), **_activation(op)}
        self.writer.call("group_norm", self.read_all(node), **options)
        return self.target(node)

    @lower.register
    def _statistics(self, op: layers.Statistics, node: Node) -> Tensor:
        options = {"num_groups": op.num_groups, "eps": float(op.eps)}
        self.writer.call("group_norm_stats", self.read_all(node), **options)
        return self.target(node)

    @lower.register
    def _merged_statistics(self, op: layers.MergedStatistics, node: Node) -> Tensor:
        parts = {f"parts[{role}]": self.read(part) for role, part in node.inputs.items()}
        self.writer.call("merge_stats", parts | {"out": self.target(node)}, counts=op.counts)
        return self.target(node)

    def over_axis(self, name: str, node: Node, axis: int, **parameters: Parameter) -> Tensor:
        tensors, others = self.read_all(node), [a for a in range(node.rank) if a != axis]
        for role in ("x", "out"):
            tensors[role] = self.writer.permute(tensors[role], (others[0], axis, *others[1:]))
        self.writer.call(name, tensors, **parameters)
        return self.target(node)

    @lower.register
    def _axis_norm(self, op: layers.AxisNorm, node: Node) -> Tensor:
        name = "layer_norm" if op.centred else "rms_norm"
        floor = {"floor": float(op.floor)} if op.floor else {}
        return self.over_axis(name, node, op.axis, eps=float(op.eps), **floor, **_activation(op))

    @lower.register
    def _softmax(self, op: layers.Softmax, node: Node) -> Tensor:
        return self.over_axis("softmax", node, op.axis, scale=float(op.scale))

    @lower.register
    def _mean(self, op: layers.Mean, node: Node) -> Tensor:
        """The first of the raw moments of [samples, reduced, channels], one group a channel."""
        writer, shape, order = self.writer, node.x.shape, self.orders[node.x]
        reduced = [axis for axis in order if axis in op.axes]
        last = max((order.index(axis) for axis in reduced if shape[axis] != 1), default=len(order))
        outer = [axis for axis in order[:last] if axis not in reduced]
        inner = [axis for axis in order[last:] if axis not in reduced]
        axes = (*outer, *reduced, *inner)
        sizes: list[Dim] = [product(shape[axis] for axis in run) for run in (outer, reduced, inner)]
        layout, samples, groups = "NWC", sizes[0], sizes[2]
        # A launch spends more on a sample than a short row is worth, so such rows become channels.
        if groups == 1 and isinstance(sizes[1], int) and sizes[1] <= _SHORT_ROW and samples != 0:
            layout, samples, groups = "NCW", 1, maximum(samples, 1)
            sizes = [1, *sizes[:2]]
        x = writer.reshape(writer.permute(self.read(node.x), axes), tuple(sizes))
        stats = writer.new((samples, groups, 2), "float32", row_major(3))
        tensors = {"x": x, "out": stats}
        writer.call("group_norm_stats", tensors, layout=layout, num_groups=groups, raw_moments=1)
        if layout == "NCW":
            stats = writer.slice(stats, 1, 0, sizes[1])  # which may be empty
        means = writer.reshape(
            writer.slice(stats, 2, 0, 1), tuple(node.shape[axis] for axis in axes)
        )
        return writer.permute(means, movement.inverse(axes))
