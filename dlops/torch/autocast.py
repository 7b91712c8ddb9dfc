"""The casts of a call under `torch.autocast`."""

from typing import Any

import torch

from dlops.ops.table import OPS, Op

CONVS = ("conv", "conv_transpose")
WEIGHT = 1  # the slot of a conv's weight

_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_IN_AUTOCAST_TYPE = (*CONVS, "fused_conv")


def _slots(op: Op) -> list[tuple[int, bool]]:
    """Each input that is cast, and whether the kernels also read it in float32."""
    wide = ["bias", "norm_weight", "norm_bias"]
    narrow = ["residual", "history"]
    if op.kind in _IN_AUTOCAST_TYPE:
        narrow += ["x", "weight"]
    else:
        wide += ["weight"]
    return [(slot, name in wide) for slot, name in enumerate(op.inputs) if name in wide + narrow]


_SLOTS = {op: _slots(op) for op in OPS.values()}


def _autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """None if autocast is off on the tensor's device."""
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type)


def cast(
    op: Op, inputs: tuple[Any, ...], spare_weight: bool = False
) -> tuple[tuple[Any, ...], torch.dtype | None]:
    """Convolutions take autocast's type. A norm keeps that of `x`: it sums in float32 anyway.

    `spare_weight` leaves a conv's weight as it is if it is a float32 leaf. The second result is
    then the type that the caller must cast it to.
    """
    first, weight_dtype = inputs[0], None
    if not isinstance(first, torch.Tensor):
        return inputs, None
    is_conv = op.kind in _IN_AUTOCAST_TYPE
    dtype = _autocast_dtype(first) if is_conv else first.dtype
    if dtype is None:
        return inputs, None
    for slot, may_be_float32 in _SLOTS[op]:
        x = inputs[slot]
        if x is None or not isinstance(x, torch.Tensor) or (given := x.dtype) == dtype:
            continue
        if given == torch.float32 and may_be_float32:
            continue
        if given == torch.float32 and spare_weight and slot == WEIGHT and x.is_leaf:
            weight_dtype = dtype
        elif given in _TYPES and (is_conv or _autocast_dtype(first)):
            inputs = (*inputs[:slot], x.to(dtype=dtype), *inputs[slot + 1 :])
    return inputs, weight_dtype
