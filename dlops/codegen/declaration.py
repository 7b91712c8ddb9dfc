"""Reads the kernel sets that a user declares, as TOML or as the same data in Python."""

import codecs
import dataclasses
import difflib
import itertools
import math
import re
import tomllib
import typing
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

from ..errors import InvalidValueError
from ..kernelsets import Config, KernelSet, Target, shipped
from ..kernelsets.declare import ALL_DTYPES, SHORT_DTYPE
from .fatbin import parse_targets

MAX_FILE_BYTES = 1 << 20
MAX_CONFIGS = 1024  # of one declaration
MAX_FILE_CONFIGS = 4096
MAX_KNOB = 1 << 16
SETTINGS = ("algorithm", "dtypes", "targets", "skip_impossible")
_DTYPE_SPELLINGS = {
    spelling: name
    for name, short in SHORT_DTYPE.items()
    for spelling in (name, short, short.replace("f", "fp") if short[0] == "f" else short)
}


@dataclasses.dataclass(frozen=True)
class Declared:
    kernel_set: KernelSet  # of one family
    targets: tuple[Target, ...]


def algorithms() -> dict[str, type[Config]]:
    """The shipped algorithms that have knobs, by the name that a declaration uses."""
    kinds = {type(config) for kernel_set in shipped() for config in kernel_set.configs}
    return dict(sorted((_name_of(kind), kind) for kind in kinds if dataclasses.fields(kind)))


def read_toml(path: Path) -> list[Any]:
    """The file's [[kernel_set]] tables."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidValueError(f"{path} is not a file of at most 1 MiB; name a TOML file")
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # No name or value depends on its case, and only a comment can hold anything but ASCII.
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").lower()
    try:
        document = tomllib.loads(re.sub(r"\r+\n?", "\n", text).replace("\xa0", " "))
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{path} is not valid TOML: {error}") from None
    if list(document) != ["kernel_set"] or not document["kernel_set"]:
        raise InvalidValueError(
            f"{path} holds {list(document)}; put each declaration under a [[kernel_set]] line"
        )
    tables = _listed(document["kernel_set"])
    if sum(map(_combinations, tables)) > MAX_FILE_CONFIGS:
        raise InvalidValueError(
            f"{path} has over {MAX_FILE_CONFIGS} combinations of knobs; declare fewer"
        )
    return tables


def _combinations(table: Any) -> int:
    knobs = table.items() if isinstance(table, Mapping) else ()
    return math.prod(len(_listed(values)) for key, values in knobs if key not in SETTINGS)


def from_table(
    table: Any, targets: Sequence[Target] | None, default: Sequence[Target]
) -> list[Declared]:
    """Every combination of the table's knobs, checked without a compiler.

    Args:
        targets: Overrides the table's own.
        default: Serves if neither names any.
    """
    if not isinstance(table, Mapping):
        raise InvalidValueError(f"a kernel set is {table!r}; declare it as a table of knobs")
    given = {str(key).lower().replace("-", "_"): value for key, value in table.items()}
    kinds = algorithms()
    kind = kinds[_one_of("algorithm", given.get("algorithm"), kinds)]
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key in given:
        _one_of("a key", key, [*SETTINGS, *fields])
    for name, field in fields.items():
        if name not in given and field.default is dataclasses.MISSING:
            raise InvalidValueError(f"{_name_of(kind)} needs the knob {name}; add it")

    types = typing.get_type_hints(kind)
    sweep = {
        name: [_knob(name, value, types[name]) for value in _values(name, given[name])]
        for name in fields
        if name in given
    }
    if (count := math.prod(map(len, sweep.values()))) > MAX_CONFIGS:
        raise InvalidValueError(f"the knobs have {count} combinations; keep to {MAX_CONFIGS}")
    configs = [
        kind(**dict(zip(sweep, row, strict=True))) for row in itertools.product(*sweep.values())
    ]
    dtypes = [
        _DTYPE_SPELLINGS[_one_of("dtypes", value, _DTYPE_SPELLINGS)]
        for value in _values("dtypes", given.get("dtypes", ALL_DTYPES))
    ]
    if targets is None and "targets" in given:
        targets = parse_targets(",".join(map(str, _values("targets", given["targets"]))), "targets")
    skip = bool(_knob("skip_impossible", given.get("skip_impossible", False), bool))
    return from_configs(configs, dtypes, default if targets is None else targets, skip)


def from_configs(
    configs: Iterable[Config], dtypes: Iterable[str], targets: Sequence[Target], skip: bool = False
) -> list[Declared]:
    """One set for each config, type and family, so that a wider sweep reuses the cache."""
    if not targets:
        raise InvalidValueError("there is no GPU here; name the targets, such as gfx1201")
    declared, reasons = [], []
    for config, dtype, family in itertools.product(
        dict.fromkeys(configs),
        dict.fromkeys(dtypes),
        dict.fromkeys(target.family for target in targets),
    ):
        kernel_set = KernelSet("declared", (config,), (family,), (dtype,), tagged=True)
        objections = _family_objection(kernel_set) or kernel_set.objections()
        reasons += objections
        if not objections:
            declared.append(Declared(kernel_set, tuple(t for t in targets if t.family == family)))
    if reasons and not (skip and declared):
        more = f"\nand {len(reasons) - 5} more" if len(reasons) > 5 else ""
        raise InvalidValueError("the kernel set is impossible: " + "\n".join(reasons[:5]) + more)
    return declared


def _family_objection(kernel_set: KernelSet) -> list[str]:
    """An algorithm is written for the families that it ships for."""
    kind, (family,) = type(kernel_set.configs[0]), kernel_set.families
    families = {f.name for s in shipped() if kind in map(type, s.configs) for f in s.families}
    if not families or family.name in families:
        return []
    return [f"{_name_of(kind)} runs on {', '.join(sorted(families))}, not on {family.name}"]


def _name_of(kind: type[Config]) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__.removesuffix("Config")).lower()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _values(name: str, value: Any) -> list[Any]:
    if not (values := _listed(value)):
        raise InvalidValueError(f"{name} is an empty list; give it a value")
    return values


def _one_of(what: str, value: Any, choices: Iterable[str]) -> str:
    word, known = str(value).strip().lower(), list(choices)
    if word not in known:
        near = "".join(f" (perhaps {m}?)" for m in difflib.get_close_matches(word[:80], known, 1))
        raise InvalidValueError(f"{what} is {value!r}{near}; use one of {', '.join(known)}")
    return word


def _knob(name: str, value: Any, kind: type) -> int:
    if issubclass(kind, IntEnum):
        members = {member.name.lower(): member for member in kind}
        return members[_one_of(name, getattr(value, "name", value), members)]
    if kind is bool:
        if not isinstance(value, int) or value not in (0, 1):
            raise InvalidValueError(f"{name} is {value!r}; use true or false")
        return bool(value)
    if type(value) is not int or not 0 <= value <= MAX_KNOB:
        raise InvalidValueError(f"{name} is {value!r}; use a whole number from 0 to {MAX_KNOB}")
    return value
