"""Runs ops, and keeps what is needed to say which kernel each one took and how long."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import dlops


@dataclass(frozen=True)
class Step:
    layer: str
    result_shape: tuple[int, ...]
    kernel: str
    seconds: float


@dataclass
class Trace:
    _calls: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    def run(self, layer: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        result = op(*args, **options)
        self._calls[layer] = (op, args, options, result.shape)
        return result

    def steps(self) -> list[Step]:
        """Times each call on its own."""
        return [
            Step(
                layer,
                shape,
                dlops.explain(op, *args, **options).kernel,
                dlops.measure(op, *args, repeats=5, **options),
            )
            for layer, (op, args, options, shape) in self._calls.items()
        ]
