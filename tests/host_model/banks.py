"""Counts the LDS bank conflicts of lds_load, lds_store, ldmatrix and cp.async.

The hardware serves an instruction's lanes in phases. Within a phase, a bank takes one cycle for
each different word that it is asked for.
"""

import contextlib
import ctypes
import functools
from collections import Counter
from dataclasses import dataclass, field

from . import machine

BANK_BYTES = 4
# The phases of a 128-bit read, in groups of four lanes of a half-wave. These were measured by
# others on CDNA. Nothing is published for RDNA, which is taken to be like CDNA3.
_WIDE_READ_QUADS = {32: ((0, 5), (1, 4), (2, 7), (3, 6)), 64: ((0, 3, 5, 6), (1, 2, 4, 7))}
_Observer = ctypes.CFUNCTYPE(
    None, ctypes.c_bool, ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.c_int
)


@dataclass
class LdsCounts:
    """Both are keyed by ("read" or "write", the bytes of a lane)."""

    instructions: Counter = field(default_factory=Counter)
    conflicts: Counter = field(default_factory=Counter)  # cycles beyond one a phase


@functools.cache
def _banks_and_phases(family, is_write, size):
    banks = 64 if family.name == "cdna4" and not is_write and size >= 8 else 32
    if family.vendor == "amd" and size == 16 and not is_write:
        return banks, [
            [half + 4 * quad + lane for quad in quads for lane in range(4)]
            for half in range(0, family.wave_size, 32)
            for quads in _WIDE_READ_QUADS[banks]
        ]
    lanes = banks * BANK_BYTES // max(size, BANK_BYTES)
    return banks, [range(first, first + lanes) for first in range(0, family.wave_size, lanes)]


@functools.cache
def conflicts_of(family, is_write, size, offsets):
    """The extra cycles of one instruction. `offsets` holds -1 for an idle lane."""
    banks, phases = _banks_and_phases(family, is_write, size)
    extra = 0
    for phase in phases:
        starts = [offsets[lane] for lane in phase if offsets[lane] >= 0]
        words = {(start + byte) // BANK_BYTES for start in starts for byte in range(0, size, 4)}
        extra += max(Counter(word % banks for word in words).values(), default=1) - 1
    return extra


@contextlib.contextmanager
def lds_counts(family):
    """Gives the LdsCounts of the launches within it, by the rules of `family`."""
    counts = LdsCounts()

    @_Observer
    def observe(is_write, size, offsets, wave_size):
        kind = ("write" if is_write else "read", size)
        counts.instructions[kind] += 1
        counts.conflicts[kind] += conflicts_of(family, is_write, size, tuple(offsets[:wave_size]))

    machine.library().dlops_model_observe_lds(observe)
    try:
        yield counts
    finally:
        machine.library().dlops_model_observe_lds(None)
