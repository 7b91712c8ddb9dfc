"""What dlops needs to know about a framework."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dlops import _core
from dlops.errors import InvalidTypeError
from dlops.ops.table import Op, Options
from dlops.tensor import Tensor
from dlops.views import CPU, Device, View

# Either (capsule, flags, allocation, allocation_bytes), where the capsule holds a DLPack tensor or
# the type's DLPack exchange API; or the items of a View, and then the tensor's own stream, if any.
Reading = tuple[Any, ...]

# Bytes to (owner, address), or to None to use the device's stream-ordered pool this time.
ScratchAllocator = Callable[[int], tuple[object, int] | None]


class Adapter:
    """The defaults suit a tensor on the default stream whose results are a `dlops.Tensor`.

    `dlops._core` calls `intercepts`, `read`, `stream`, `address` and `written` on every op, so a
    subclass keeps them short, or binds them straight to the framework's own functions.
    """

    # Asked of the first argument: whether the call must take `route`, whatever its tensors.
    intercepts: Callable[[], bool] | None = None
    # Told of each tensor of the caller's that an op has written, in a tuple as torch takes it.
    written: Callable[[tuple[Any]], None] | None = None
    # What bindings/python/torch_reader.h needs to read the usual tensors without calling `read`.
    reader: tuple[Any, ...] | None = None
    results_are_row_major = False

    def for_type(self, tensor_type: type) -> "Adapter":
        return self

    def read(self, tensor: Any, stream: int | None) -> Reading | None:
        """Describes a tensor that will be used on `stream`. None sends the call to `route`.

        An error's message lacks its subject, as in "is sparse": the caller adds the argument.
        """
        raise NotImplementedError

    def route(
        self, op: Op, inputs: tuple[Any, ...], options: Options, out: Any, stream: int | None
    ) -> Any:
        """Runs a call through the framework's own machinery: its tracing or its autograd."""
        raise NotImplementedError

    def stream(self, device_id: int) -> int:
        """The handle of the stream that the framework's tensors live on now."""
        return 0

    def allocator(self, view: View) -> Callable[[], Any]:
        """A function that returns a new tensor with the view's shape, strides, type and device."""
        return partial(Tensor.allocate, view)

    def address(self, result: Any) -> int:
        """The first element of what `allocator` made."""
        return result.view.address  # type: ignore[no-any-return]

    def scratch_allocator(self, device: Device) -> ScratchAllocator | None:
        return None

    def borrow(self, op: Op, slot: int, tensor: Any) -> tuple[View, object]:
        """The tensor's memory, and an owner to keep for as long as that is in use."""
        borrowed = _core.read(op, slot, tensor)
        if borrowed is None:
            raise InvalidTypeError(f"{op.name}: {op.slot_name(slot)} is traced, and has no memory")
        return View(*borrowed[0]), borrowed[1]

    def outline(self, op: Op, slot: int, tensor: Any) -> View:
        """A view to plan with. Unlike `borrow`, it serves a tensor that has no memory."""
        return self.borrow(op, slot, tensor)[0]

    def synchronize(self, tensor: Any, view: View) -> None:
        if view.device_type != CPU:
            _core.synchronize(view.device, self.stream(view.device_id))
