"""The one door between the public ops and `dlops._core`."""

import sys
from typing import Any, NamedTuple

from dlops._core import run
from dlops.errors import InvalidTypeError, InvalidValueError
from dlops.ops.table import Op, Options

Array = Any  # a tensor of any framework that speaks DLPack

# As `stream=`, makes an op return its Call instead of running.
RECORD = object()


class Call(NamedTuple):
    op: Op
    inputs: tuple[Array, ...]
    options: Options
    out: Any


def call(op: Op, inputs: tuple[Array, ...], options: Options, out: Any, stream: Any) -> Any:
    if stream is not None:
        if stream is RECORD:
            return Call(op, inputs, options, out)
        stream = stream_handle(stream)
    elif "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        from dlops.torch.frontend import call_in_graph  # TorchDynamo cannot look inside `run`

        if isinstance(inputs[0], sys.modules["torch"].Tensor):
            return call_in_graph(op.name, inputs, options, out)
    return run(op, inputs, options, out, stream, True)


def stream_handle(stream: Any) -> int:
    """The CUstream or hipStream_t of a torch, CuPy, cuda-python or hip-python stream."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        names = (name for name in ("cuda_stream", "native_handle", "ptr") if hasattr(stream, name))
        handle = next((getattr(stream, name) for name in names), stream)
    if isinstance(handle, bool | float) or not hasattr(handle, "__int__"):
        raise InvalidTypeError(f"stream is {stream!r}; pass a stream object or its raw handle")
    if not 0 <= int(handle) < 1 << 64:
        raise InvalidValueError(f"stream is {stream!r}, which is not a stream's handle")
    return int(handle)
