"""Whether all that a survey found is still as it was.

Every call asks this before its first launch, about thousands of values. So each loop runs in C.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

import torch

Place = tuple[Any, Any]  # a holder and a key

facts = attrgetter("__class__", "dtype", "device", "shape", "requires_grad")
# As `id`, which calls every audit hook. filelock has one, and that takes twenty times as long.
identity = object.__hash__
_PLAIN = (dict, OrderedDict, list, set)


def are_same(values: Iterable[Any], others: Iterable[Any]) -> bool:
    """As far as both go."""
    return all(map(is_, values, others))


class Places:
    def __init__(self, places: Sequence[Place]) -> None:
        self._holders, self._keys = [place[0] for place in places], [place[1] for place in places]

    def values(self) -> list[Any]:
        return [*map(getitem, self._holders, self._keys)]


class Unchanged:
    """It holds no tensor, so that a replaced one is freed. Those are known by identity."""

    def __init__(
        self,
        containers: Sequence[Any],
        classes: Iterable[type],
        named: Places,
        leaves: Places,
        arrays: Sequence[Any],
    ) -> None:
        self._named, self._leaves, self._arrays = named, leaves, arrays
        self._empty = [each for each in containers if type(each) in _PLAIN and not each]
        filled = [each for each in containers if type(each) not in _PLAIN or each]
        self._sized = [*filled, *map(vars, classes)]
        views = [dict.values(each) if isinstance(each, dict) else each for each in filled]
        self._with_tensors = [view for view in views if any(map(_is_tensor, view))]
        self._without = [view for view in views if not any(map(_is_tensor, view))]
        self._values = [*chain.from_iterable(self._without)]
        # An identity stands for a value only while that lives.
        self._kept = [value for value in self._by_id() if not _is_tensor(value)]
        self._has_generators = not all(map(_is_tensor, leaves.values()))
        self._state = self._read()

    def __bool__(self) -> bool:
        try:
            return (
                not any(self._empty)
                and self._read() == self._state
                and are_same(chain.from_iterable(self._without), self._values)
            )
        except (LookupError, AttributeError, RuntimeError):  # one has gone, or is of a new kind
            return False

    def _by_id(self) -> Iterable[Any]:
        return chain(chain.from_iterable(self._with_tensors), self._named.values())

    def _read(self) -> list[Any]:
        tensors = self._leaves.values()
        if self._has_generators:
            tensors = [x for x in tensors if type(x) is not torch.Generator]
        return [
            [*map(len, self._sized)],
            [*map(identity, self._by_id())],
            [*map(facts, tensors)],
            [*map(torch.Tensor.stride, tensors)],
            [array.tobytes() for array in self._arrays],
        ]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)
