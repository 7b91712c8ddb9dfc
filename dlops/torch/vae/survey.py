"""All that some Python code could read: arguments, attributes, methods, globals and closures.

Two surveys with one `fingerprint` list their objects in the same order, and differ only in their
tensors' values. So a trace that was made under one holds under the other.
"""

import enum
import functools
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from dlops.torch.compiler.nodes import order_of

from .unchanged import Place, Places, Unchanged, facts, identity

# On a tensor that a program wrote in its own order: the strides that torch would have given it.
NOMINAL_STRIDES = "_dlops_strides"

_ATOMS = frozenset(
    (
        *(type(None), bool, int, str, bytes, range, type(Ellipsis)),
        *(torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout),
    )
)
LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "dlops"}
# Of a module's own bookkeeping, what a forward pass reads.
_READ = ("training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_UNREAD = frozenset(vars(nn.Module())).difference(_READ) | {"_compiled_call_impl"}
_OURS = frozenset((NOMINAL_STRIDES,))
_MOST_VALUES = 200_000
_ABSENT = object()


class UntraceableError(Exception):
    """The module must run as Python. The message is the reason."""


class Survey:
    def __init__(self, root: Any) -> None:
        self.objects: list[Any] = []  # all but atoms and tensors
        self.containers: list[Any] = []  # those that the code may fill
        self._slots: list[Place] = []  # no tensor is held, so a replaced one is freed
        self._entries: dict[tuple[int, str], Place] = {}  # of globals, classes and closures
        self._arrays: list[Any] = []
        self._places: dict[int, int] = {}
        self._tokens: list[object] = []
        self._classes: dict[type, int] = {}  # with how many of the names were looked up
        self._names = dict.fromkeys(("forward", "__call__", "__getattr__", "__getitem__"))
        self._waiting: deque[tuple[Any, Any]] = deque([((root,), 0)])
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            self._look_up_methods()
        self.fingerprint = (*self._tokens,)
        self._leaves = Places(self._slots)
        del self._tokens, self._places, self._slots

    def leaves(self) -> list[Any]:
        """The tensors and generators that are there now."""
        return self._leaves.values()

    def named_values(self) -> list[Any]:
        """The globals, class attributes and closure variables."""
        return [where.get(name) for where, name in self._entries.values()]

    def from_now_on(self) -> Unchanged:
        """True for as long as all that was found stays as it is."""
        named = Places([*self._entries.values()])
        return Unchanged(self.containers, self._classes, named, self._leaves, self._arrays)

    def _visit(self, holder: Any, key: Any) -> None:
        value, note = holder[key], self._tokens.append
        kind = type(value)
        if kind in _ATOMS or isinstance(value, enum.Enum):
            return note((kind, value))
        if isinstance(value, float | complex | np.generic | slice):
            return note((kind, repr(value)))  # which tells -0.0 from 0.0, and equals a NaN's
        if isinstance(value, tuple):
            note((kind, len(value)))
            return self._waiting.extend((value, index) for index in range(len(value)))
        if identity(value) in self._places:
            return note(self._places[identity(value)])
        if (place := len(self._tokens)) > _MOST_VALUES:
            raise UntraceableError(f"its code can reach over {_MOST_VALUES} values")
        self._places[identity(value)] = place
        if isinstance(value, torch.Tensor | torch.Generator):
            self._slots.append((holder, key))
            own = getattr(value, "__dict__", None)
            return note((_describe(value), own is None or self._open_container(own, _OURS)))
        self.objects.append(value)
        return note(self._open(value))

    def _open(self, value: Any) -> object:
        """Queues what the object holds, and returns the rest of its description."""
        kind = type(value)
        if isinstance(value, FunctionType):
            return self._open_function(value) if _is_followed(value) else _Same(value)
        if isinstance(value, ModuleType) or value is sys.modules:  # reading them may import more
            return _Same(value)
        if isinstance(value, type):
            self._add_class(value)
            return value
        if isinstance(value, np.ndarray):
            self._arrays.append(value)
            return value.shape, value.dtype, value.tobytes()
        if parts := _parts(value):
            self._waiting.append((parts, 0))
            return kind
        contents = (
            self._open_container(value) if isinstance(value, dict | list | set | deque) else ()
        )
        is_plain = isinstance(value, nn.Module) or kind.__name__ == "SimpleNamespace"
        if hasattr(value, "__dict__") and (is_plain or _is_followed(kind)):
            self._add_class(kind)
            skipped = _UNREAD if isinstance(value, nn.Module) else frozenset()
            return kind, contents, self._open_container(vars(value), skipped)
        if _is_followed(kind):
            self._add_class(kind)
            for name in getattr(kind, "__slots__", ()):
                self._add_entry(_Attributes(value), name)  # type: ignore[arg-type]
        return (kind, contents) if contents else _Same(value)

    def _open_container(self, value: Any, skipped: frozenset[str] = frozenset()) -> object:
        self.containers.append(value)
        if isinstance(value, dict):
            stored = value if type(value) in (dict, OrderedDict) else _Stored(value)
            keys = [key for key in stored if key not in skipped] if skipped else [*stored]
            self._waiting.extend((stored, key) for key in keys)
            return (len(keys), *(_Same(k) if isinstance(k, torch.Tensor) else k for k in keys))
        items = [*value] if isinstance(value, set) else value
        self._waiting.extend((items, index) for index in range(len(items)))
        return (len(items),)

    def _open_function(self, function: FunctionType) -> object:
        names = _names(function.__code__)
        self._names.update(dict.fromkeys(names))
        cells = function.__closure__ or ()
        self._entries |= {(id(cell), ""): (_Attributes(cell), "cell_contents") for cell in cells}
        own = function.__defaults__, function.__kwdefaults__, *map(_content, cells)
        self._waiting.append(((own,), 0))
        spaces, seen = [function.__globals__], {id(function.__globals__)}
        spaces += [vars(value) for value in own if isinstance(value, ModuleType)]
        while spaces:
            space = spaces.pop()
            for name in filter(space.__contains__, names):
                value = self._add_entry(space, name)
                if isinstance(value, ModuleType) and id(vars(value)) not in seen:
                    seen.add(id(vars(value)))
                    spaces.append(vars(value))
        return function.__code__

    def _add_entry(self, where: Mapping[str, Any], name: str) -> Any:
        self._entries[id(where), name] = where, name
        self._waiting.append(((value := where.get(name),), 0))
        return value

    def _add_class(self, kind: type) -> None:
        for base in filter(_is_followed, kind.__mro__):
            self._classes.setdefault(base, 0)

    def _look_up_methods(self) -> None:
        names = [*self._names]
        for kind, done in self._classes.items():
            own, self._classes[kind] = vars(kind), len(names)
            for name in filter(own.__contains__, names[done:]):
                self._tokens.append(name)
                self._add_entry(own, name)


def is_same(value: Any, other: Any) -> bool:
    """Code may store an equal number anew, as psutil does when it is asked for the free memory."""
    return value is other or (type(value) is type(other) in _ATOMS and value == other)


class _Same:
    """Equal for one and the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class _Stored:
    """What a subclass of dict holds. Its own methods may make up items, or fail."""

    def __init__(self, owner: dict[Any, Any]) -> None:
        self.owner = owner
        self.base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict

    def __iter__(self) -> Iterator[Any]:
        yield from self.base.__iter__(self.owner)

    def __getitem__(self, key: Any) -> Any:
        return dict.get(self.owner, key)


class _Attributes:
    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def get(self, name: str) -> Any:
        try:
            return getattr(self.owner, name, _ABSENT)
        except ValueError:  # an empty cell
            return _ABSENT

    __getitem__ = get


def _describe(leaf: torch.Tensor | torch.Generator) -> object:
    if isinstance(leaf, torch.Generator):
        return leaf.device
    if type(leaf) not in (torch.Tensor, nn.Parameter):
        raise UntraceableError("a tensor is of a subclass")
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized or leaf.is_neg():
        raise UntraceableError("a tensor is not plain, strided memory")
    return *facts(leaf), _layout(leaf.shape, leaf.stride()), getattr(leaf, NOMINAL_STRIDES, None)


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> object:
    """Which axes lie next to which, so that a frame is the same in a clip of any length."""
    x = torch.empty_strided(shape, strides, device="meta")
    if x.is_contiguous():
        return strides
    order = order_of(x)
    spans = [*(strides[axis] * shape[axis] for axis in order[1:]), 1]
    return order, *(
        (strides[a] == span, strides[a] == 0) for a, span in zip(order, spans, strict=True)
    )


def _parts(value: Any) -> tuple[Any] | None:
    """What one of Python's wrappers of a function is made of."""
    if isinstance(value, MethodType):
        return ((value.__func__, value.__self__),)
    if isinstance(value, functools.partial):
        return ((value.func, value.args, value.keywords),)
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    return (value.fget,) if isinstance(value, property) else None


def _is_followed(code: FunctionType | type) -> bool:
    """Whether it is a model's code. torch's layers count, since programs patch them."""
    is_function = isinstance(code, FunctionType)
    home = str(code.__globals__.get("__name__") if is_function else code.__module__)  # type: ignore[union-attr]
    if home.startswith("torch.nn."):
        return home != "torch.nn.modules.module"
    if home.partition(".")[0] not in LIBRARIES:
        return True
    inner = getattr(code, "__wrapped__", None)  # by a decorator, such as no_grad
    return is_function and isinstance(inner, FunctionType) and _is_followed(inner)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return (*dict.fromkeys(chain(code.co_names, *inner)),)
