"""Kernel sets, declared as data. Each module here lists the ones that ship in `KERNEL_SETS`."""

import importlib
import pkgutil

from .declare import Config, Entry, KernelSet
from .targets import FAMILIES, TARGETS, Family, Target

__all__ = ["FAMILIES", "TARGETS", "Config", "Entry", "Family", "KernelSet", "Target", "shipped"]


def shipped() -> list[KernelSet]:
    """The kernel sets that the library is built with."""
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [
        kernel_set
        for module in sorted(modules)
        for kernel_set in getattr(importlib.import_module(module), "KERNEL_SETS", ())
    ]
