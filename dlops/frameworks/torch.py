"""torch, for the CPU, CUDA and ROCm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dlops import _core
from dlops.errors import InvalidTypeError, UnsupportedError
from dlops.frameworks.base import Adapter, Reading, ScratchAllocator
from dlops.ops.table import Op, Options
from dlops.views import CPU, CUDA, DTYPE_CODES, ROCM, Device, View, name_of_code

_GPU = ROCM if torch.version.hip else CUDA  # ROCm builds call their devices "cuda" too
_EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_CAN_BORROW = _core.can_borrow(_EXCHANGE_API)
_is_grad_enabled = torch.is_grad_enabled


def _device(device: Device) -> torch.device:
    return torch.device("cpu") if device[0] == CPU else torch.device("cuda", device[1])


def _view(tensor: torch.Tensor, address: int, *allocation: int) -> View:
    kind = tensor.device.type
    if kind not in ("cpu", "cuda", "meta"):
        raise UnsupportedError(f"is on {tensor.device}; dlops runs on the CPU, CUDA and ROCm")
    device = (_GPU, tensor.device.index or 0) if kind == "cuda" else (CPU, 0)
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    dtype = DTYPE_CODES[tensor.dtype]
    return View(address, tuple(tensor.shape), strides, dtype, *device, 0, *allocation)


class TorchAdapter(Adapter):
    written = staticmethod(torch.autograd.graph.increment_version)

    def __init__(self) -> None:
        self.address = torch.Tensor.data_ptr  # type: ignore[method-assign, assignment]
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):  # builds for the CPU lack it
            self.stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign, assignment]

    def read(self, tensor: Any, stream: int | None) -> Reading | None:
        # DLPack knows neither of gradients nor of the negative bit.
        if (tensor.requires_grad and _is_grad_enabled()) or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        if _CAN_BORROW:
            return _EXCHANGE_API, 0, storage.data_ptr(), storage.nbytes()
        return _view(tensor, tensor.data_ptr(), storage.data_ptr(), storage.nbytes())

    def route(
        self, op: Op, inputs: tuple[Any, ...], options: Options, out: Any, stream: int | None
    ) -> Any:
        raise InvalidTypeError(f"{op.name}: a tensor needs a gradient or is negated; detach it")

    def allocator(self, view: View) -> Callable[[], Any]:
        dtype, device = getattr(torch, name_of_code(view.dtype)), _device(view.device)
        strides = view.element_strides
        return partial(torch.empty_strided, view.shape, strides, dtype=dtype, device=device)

    def scratch_allocator(self, device: Device) -> ScratchAllocator:
        empty = partial(torch.empty, dtype=torch.uint8, device=_device(device))

        def allocate(size: int) -> tuple[object, int]:
            memory = empty(size)
            return memory, memory.data_ptr()

        return allocate


ADAPTER = TorchAdapter()
