"""torch, for the CPU, CUDA and ROCm. Autograd and tracing are in `dlops.torch`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from dlops import _core
from dlops.errors import InvalidTypeError, UnsupportedError
from dlops.frameworks import huge_pages
from dlops.frameworks.base import Adapter, Reading, ScratchAllocator
from dlops.ops.table import Op, Options
from dlops.views import CPU, CUDA, DTYPE_CODES, ROCM, Device, View, name_of_code

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_CAN_BORROW = _core.can_borrow(_EXCHANGE_API)
_is_grad_enabled = torch.is_grad_enabled


def is_tracing() -> bool:
    return _len_torch_dispatch_stack() > 0 or _is_tracing() or _are_functorch_transforms_active()


def is_forward_ad_enabled() -> bool:
    return forward_ad._current_level >= 0


def intercepts() -> bool:
    # Spelled out, because every call pays for this.
    return (
        _is_any_autocast_enabled()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def view_of(tensor: torch.Tensor, address: int = 0, *allocation: int) -> View:
    """From the tensor's attributes. A meta tensor counts as one on the CPU."""
    kind = tensor.device.type
    if kind not in ("cpu", "cuda", "meta"):
        raise UnsupportedError(f"is on {tensor.device}; dlops runs on the CPU, CUDA and ROCm")
    gpu = ROCM if torch.version.hip else CUDA  # ROCm builds call their devices "cuda" too
    device = (gpu, tensor.device.index or 0) if kind == "cuda" else (CPU, 0)
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    dtype = DTYPE_CODES[tensor.dtype]
    return View(address, tuple(tensor.shape), strides, dtype, *device, 0, *allocation)


def _torch_device(device: Device) -> torch.device:
    return torch.device("cpu") if device[0] == CPU else torch.device("cuda", device[1])


def _on_huge_pages(result: torch.Tensor) -> torch.Tensor:
    huge_pages.request(result.data_ptr(), result.nbytes)
    return result


class TorchAdapter(Adapter):
    def __init__(self) -> None:
        self.intercepts = intercepts
        self.written = torch._C._increment_version
        if _CAN_BORROW:
            storage = torch.Tensor.untyped_storage, torch.UntypedStorage.data_ptr
            self.reader = (_EXCHANGE_API, _is_grad_enabled, torch.Tensor.is_neg, *storage)
        self.address = torch.Tensor.data_ptr  # type: ignore[method-assign, assignment]
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):  # builds for the CPU lack it
            self.stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign, assignment]

    def for_type(self, tensor_type: type) -> Adapter:
        return self if tensor_type in PLAIN_TYPES else _SUBCLASS_ADAPTER

    def read(self, tensor: Any, stream: int | None) -> Reading | None:
        # DLPack knows neither of gradients nor of the negative bit.
        if (tensor.requires_grad and _is_grad_enabled()) or tensor.is_neg():
            return None
        try:
            storage = tensor.untyped_storage()
            base = storage.data_ptr()
        except RuntimeError:
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                return None
            raise InvalidTypeError(f"is not strided but {tensor.layout}; make it dense") from None
        if not base and tensor.is_meta:
            return None
        if _CAN_BORROW:
            return _EXCHANGE_API, 0, base, storage.nbytes()
        return view_of(tensor, tensor.data_ptr(), base, storage.nbytes())

    def route(
        self, op: Op, inputs: tuple[Any, ...], options: Options, out: Any, stream: int | None
    ) -> Any:
        from dlops.torch import frontend

        return frontend.call(op, inputs, options, out, stream)

    def allocator(self, view: View) -> Callable[[], Any]:
        dtype, device = getattr(torch, name_of_code(view.dtype)), _torch_device(view.device)
        # empty_like parses the fewest arguments, and so takes half the time of empty_strided.
        template = torch.empty_strided(view.shape, view.element_strides, dtype=dtype, device=device)
        template.untyped_storage().resize_(0)
        if view.device_type == CPU and view.span()[1] >= huge_pages.SMALLEST_BYTES:
            return lambda: _on_huge_pages(torch.empty_like(template))
        return partial(torch.empty_like, template)

    def scratch_allocator(self, device: Device) -> ScratchAllocator:
        # A bare storage, whose __init__ does nothing, takes half the time of a tensor.
        new: Any = torch.UntypedStorage.__new__
        place = _torch_device(device)

        def allocate(size: int) -> tuple[object, int]:
            memory = new(torch.UntypedStorage, size, device=place)
            return memory, memory.data_ptr()

        return allocate

    def borrow(self, op: Op, slot: int, tensor: Any) -> tuple[View, object]:
        plain = tensor.detach().resolve_neg()
        return super().borrow(op, slot, plain)[0], plain

    def outline(self, op: Op, slot: int, tensor: Any) -> View:
        if type(tensor) in PLAIN_TYPES and not tensor.is_meta:
            return super().outline(op, slot, tensor)
        return view_of(tensor)


class _SubclassAdapter(TorchAdapter):
    """A subclass may have no memory, or a meaning of its own, so torch's dispatcher decides."""

    def __init__(self) -> None:
        super().__init__()
        self.reader = None

    def read(self, tensor: Any, stream: int | None) -> None:
        return None


ADAPTER = TorchAdapter()
_SUBCLASS_ADAPTER = _SubclassAdapter()
