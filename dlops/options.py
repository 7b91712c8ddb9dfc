"""Turns an op's options into the fields of its parameter struct.

Only the spelling is checked here. Whether the values make sense is for libdlops to say.
"""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlops.errors import InvalidTypeError, InvalidValueError
from dlops.views import FLOAT_TYPES, dtype_code, dtype_name

Fields = dict[str, Any]  # an int, a float, a str or a tuple of ints; None is left at the default

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
PaddingMode = str | Sequence[str]

ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
PADDING_MODES = ("zeros", "reflect", "replicate")
MAX_RANK = 6
MAX_SPATIAL_RANK = 3
MAX_TEXT = 256


def integer(name: str, value: Any, bits: int = 64) -> int:
    try:
        result = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}") from None
    if abs(result) >= 1 << (bits - 1):
        raise InvalidValueError(f"{name} is {result}, which does not fit {bits} bits")
    return result


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise InvalidValueError(f"{name} is too large for a float; pass a smaller one") from None


def flag(name: str, value: Any) -> int:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InvalidTypeError(f"{name} must be True or False, not {value!r}")
    return int(value)


def text(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise InvalidTypeError(f"{name} must be a string or None, not {value!r}")
    if value is not None and len(value) > MAX_TEXT:
        raise InvalidValueError(f"{name} has {len(value)} characters; the limit is {MAX_TEXT}")
    if value is not None and not (value.isascii() and value.isprintable()):
        raise InvalidValueError(f"{name} is {value!r}; it must be printable ASCII")
    return value


def activation(name: str, value: Any) -> int:
    return _choice(name, value, ACTIVATIONS)


def dtype(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if dtype_name(value) not in FLOAT_TYPES:
        raise InvalidTypeError(f"{name} is {dtype_name(value)}; pass float32 or x's own type")
    return dtype_code(dtype_name(value))


def integers(name: str, value: Any) -> tuple[int, ...]:
    if not _is_sequence(value):
        raise InvalidTypeError(f"{name} must be a sequence of integers, not {value!r}")
    return tuple(integer(name, item) for item in value)


def shape(name: str, value: Any) -> tuple[int, ...]:
    sizes = integers(name, value)
    if len(sizes) > MAX_RANK:
        raise InvalidValueError(f"{name} is {sizes}; dlops takes at most {MAX_RANK} axes")
    return sizes


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    return tuple(integer(name, item) for item in _each_axis(name, value, rank))


def padding(value: Any, mode: Any, rank: int) -> Fields:
    word = value.lower() if isinstance(value, str) else None
    if word not in (None, "same", "valid"):
        raise InvalidValueError(f"padding is {value!r}; the words are 'same' and 'valid'")
    hint = ", with a (before, after) pair inside a list, as in [(1, 2)]" if rank == 1 else ""
    pairs = [_pair(item) for item in _each_axis("padding", 0 if word else value, rank, hint)]
    modes = _each_axis("padding_mode", mode, rank)
    return {
        "before": tuple(before for before, _ in pairs),
        "after": tuple(after for _, after in pairs),
        "padding_mode": tuple(_choice("padding_mode", item, PADDING_MODES) for item in modes),
        "same": int(word == "same"),
    }


def conv_rank(weight_ndim: int, weight_layout: Any) -> int:
    """A convolution's spatial axes. The weight tells, because the input may lack a batch axis."""
    layout = text("weight_layout", weight_layout) or ""
    rank = weight_ndim - 2 - ("G" in layout.upper())
    if not 1 <= rank <= MAX_SPATIAL_RANK:
        raise InvalidValueError(
            f"weight has {weight_ndim} axes, so {max(rank, 0)} spatial ones in the layout "
            f"{layout or 'OI...'}; a convolution has 1, 2 or 3"
        )
    return rank


def image_rank(ndim: int, layout: Any) -> int:
    layout = text("layout", layout)
    rank = ndim - 2 if layout is None else sum(letter not in "NCGK" for letter in layout.upper())
    return min(max(rank, 0), MAX_SPATIAL_RANK)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def _each_axis(name: str, value: Any, rank: int, hint: str = "") -> list[Any]:
    if not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise InvalidValueError(
            f"{name} is {value!r}, but there are {rank} spatial axes; "
            f"pass one value, or one for each axis{hint}"
        )
    return list(value)


def _pair(value: Any) -> tuple[int, ...]:
    pair = integers("padding", value) if _is_sequence(value) else (integer("padding", value),) * 2
    if len(pair) != 2:
        raise InvalidValueError(f"padding holds {value!r}; a pair is (before, after)")
    return pair


def _choice(name: str, value: Any, choices: Sequence[str | None]) -> int:
    key = value.lower() if isinstance(value, str) else value
    if not isinstance(key, str | None) or key not in choices:
        raise InvalidValueError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")
    return choices.index(key)
