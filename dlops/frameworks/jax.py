"""JAX. A call that starts with its array runs inside XLA: see `dlops.jax`."""

from typing import Any

import jax

from dlops.frameworks.base import Adapter, Reading
from dlops.frameworks.foreign import export
from dlops.jax import ffi, frontend
from dlops.ops.table import Op, Options
from dlops.views import READ_ONLY, View


class JaxAdapter(Adapter):
    results_are_row_major = True

    def __init__(self) -> None:
        self.intercepts = lambda: True

    def read(self, tensor: Any, stream: int | None) -> Reading | None:
        if isinstance(tensor, jax.core.Tracer):
            return None
        return export(tensor, stream), READ_ONLY, 0, 0  # JAX's own export omits the flag

    def route(
        self, op: Op, inputs: tuple[Any, ...], options: Options, out: Any, stream: int | None
    ) -> Any:
        return frontend.call(op, inputs, options, out, stream)

    def outline(self, op: Op, slot: int, tensor: Any) -> View:
        return ffi.outline(op, slot, tensor, ffi.dlpack_device(ffi.device_of(tensor)))


ADAPTER = JaxAdapter()
