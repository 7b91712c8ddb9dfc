"""The casts of a call under `torch.autocast`."""

from typing import Any

import torch

from dlops.ops.table import OPS, Op

CONVS = ("conv", "conv_transpose")
WEIGHT = 1  # the slot of a conv's weight

_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_SLOTS = {
    op: [
        slot
        for slot, name in enumerate(op.inputs)
        if op.kind in CONVS or name in ("weight", "bias", "residual", "history")
    ]
    for op in OPS.values()
}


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
    dtype = _autocast_dtype(first) if op.kind in CONVS else first.dtype
    if dtype is None:
        return inputs, None
    may_be_float32 = ("bias",) if op.kind in CONVS else ("weight", "bias")
    for slot in _SLOTS[op]:
        x = inputs[slot]
        if x is None or not isinstance(x, torch.Tensor) or (given := x.dtype) == dtype:
            continue
        if given == torch.float32 and op.inputs[slot] in may_be_float32:
            continue  # the kernels read it in float32
        if given == torch.float32 and spare_weight and slot == WEIGHT and x.is_leaf:
            weight_dtype = dtype
        elif given in _TYPES and (op.kind in CONVS or _autocast_dtype(first)):
            inputs = (*inputs[:slot], x.to(dtype=dtype), *inputs[slot + 1 :])
    return inputs, weight_dtype
