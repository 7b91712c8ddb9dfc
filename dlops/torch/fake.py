"""Results without data, for FakeTensor and the meta device. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch

from dlops import shapes
from dlops.frameworks.torch import view_of
from dlops.ops.table import Op, Settings
from dlops.prepare import fields_of, infer_results

_GEOMETRY = ("stride", "padding", "dilation", "groups", "layout", "weight_layout")


def results(op: Op, settings: Settings, inputs: Sequence[Any]) -> list[torch.Tensor]:
    _check_if_static(op, settings, inputs)
    first, layout = inputs[0], settings.get("layout")
    if "weight_layout" in settings:
        out = _conv_result(op, settings, first, inputs[1])
        if "stats_groups" not in settings:
            return [out]
        layout = shapes.conv_layouts(first.ndim, inputs[1].ndim, layout, settings["weight_layout"])[
            0
        ]
        return [out, _stats_of(out, settings["stats_groups"], settings["per_frame"], layout)]
    if op.kind == "copy":
        return [torch.empty_like(first)]
    if op.kind == "merge_stats":
        return [first.new_empty(first.shape)]
    if op.kind == "group_norm_stats":
        return [_stats_of(first, settings["num_groups"], settings["per_frame"], layout)]
    shape = shapes.norm(first.shape, padding=settings.get("padding", 0), layout=layout)
    order = shapes.memory_order(first.shape, first.stride(), layout=layout)
    return [
        _empty(op, first, shape, order)
        if name in ("out", "y", "dx", "dresidual")
        else first.new_empty((shapes.channels(first.shape, layout),), dtype=torch.float32)
        for name in op.results[: op.result_count(inputs)]
    ]


def _stats_of(x: torch.Tensor, groups: int, per_frame: bool, layout: str | None) -> torch.Tensor:
    shape = shapes.stats(x.shape, groups, per_frame=per_frame, layout=layout)
    return x.new_empty(shape, dtype=torch.float32)


def _check_if_static(op: Op, settings: Settings, inputs: Sequence[Any]) -> None:
    """Bad input with symbolic sizes is refused later, when the op runs."""
    sizes = [size for x in inputs if x is not None for size in (*x.shape, *x.stride())]
    sizes += [*settings.get("input_shape", ()), *settings.get("weight_shape", ())]
    if not any(isinstance(size, torch.SymInt) for size in sizes):
        views = [None if x is None else view_of(x) for x in inputs]
        infer_results(op, fields_of(op, op.pack(settings), views), views)


def _conv_result(op: Op, settings: Settings, first: Any, second: Any) -> torch.Tensor:
    geometry = {name: settings[name] for name in _GEOMETRY}
    weight_ndim = len(settings.get("weight_shape", second.shape))
    layout, weight_layout = shapes.conv_layouts(
        first.ndim, weight_ndim, settings["layout"], settings["weight_layout"]
    )
    if op.kind == "conv_backward_weight":
        order = shapes.memory_order(
            first.shape, first.stride(), layout=layout, result_layout=weight_layout, weight=True
        )
        dtype = settings["out_dtype"] and getattr(torch, settings["out_dtype"])
        return _empty(op, first, settings["weight_shape"], order, dtype)
    if "upsample" in settings:
        factors = {name: settings.get(name, 1) for name in ("upsample", "depth_to_space")}
        shape = shapes.conv(first.shape, second.shape, **factors, **geometry)
    elif op.kind == "conv_transpose":
        extra = settings["output_padding"]
        shape = shapes.conv_transpose(first.shape, second.shape, output_padding=extra, **geometry)
    else:
        shape = settings["input_shape"]
    return _empty(op, first, shape, shapes.memory_order(first.shape, first.stride(), layout=layout))


def _empty(
    op: Op, like: Any, shape: Sequence[Any], order: Sequence[int], dtype: Any = None
) -> torch.Tensor:
    order = (0, 2, 3, 4, 1) if op.channels_last else order
    return torch.empty_permuted(shape, tuple(order), dtype=dtype or like.dtype, device=like.device)
