"""`dlops.Tensor`."""

from typing import Any

from dlops.frameworks.base import Adapter, Reading


class TensorAdapter(Adapter):
    def read(self, tensor: Any, stream: int | None) -> Reading:
        return tensor.view  # type: ignore[no-any-return]


ADAPTER = TensorAdapter()
