"""Reads the parts of a GPU code object that say what its kernels need."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_NT_AMDGPU_METADATA = 32


@dataclass(frozen=True)
class _Section:
    address: int
    data: bytes


class Elf:
    """A 64-bit little-endian ELF file, as the build embeds them."""

    def __init__(self, image: bytes) -> None:
        (table,) = struct.unpack_from("<Q", image, 0x28)
        entry_size, count, names_index = struct.unpack_from("<HHH", image, 0x3A)
        headers = [
            struct.unpack_from("<I12xQQQ", image, table + index * entry_size)
            for index in range(count)
        ]
        self._sections = [_Section(address, image[at : at + n]) for _, address, at, n in headers]
        names = self._sections[names_index].data
        self._index = {_text_at(names, header[0]): index for index, header in enumerate(headers)}

    def section(self, name: str) -> bytes:
        return self._sections[self._index[name]].data

    def symbols(self) -> Iterator[tuple[str, bytes]]:
        """Each symbol's name and contents, in the table's order."""
        names = self.section(".strtab")
        for name, index, address, size in struct.iter_unpack("<I2xHQQ", self.section(".symtab")):
            section = self._sections[index if index < len(self._sections) else 0]
            start = address - section.address
            yield _text_at(names, name), section.data[start : start + size]

    def amd_metadata(self) -> dict[str, Any]:
        """The note that the HIP runtime launches by: `amdhsa.target`, `amdhsa.kernels`."""
        notes, at = self.section(".note"), 0
        while True:
            name_size, size, kind = struct.unpack_from("<III", notes, at)
            at += 12 + name_size + -name_size % 4
            if kind == _NT_AMDGPU_METADATA:
                return dict(_MessagePack(notes[at : at + size]).value())
            at += size + -size % 4

    def nvidia_attribute(self, attribute: int) -> dict[str, int]:
        """One of the numbers that `.nv.info` holds for each function."""
        names = [name for name, _ in self.symbols()]
        records, at, found = self.section(".nv.info"), 0, {}
        while at < len(records):
            form, kind, size = struct.unpack_from("<BBH", records, at)
            if kind == attribute:
                symbol, value = struct.unpack_from("<II", records, at + 4)
                found[names[symbol]] = value
            at += 4 + (size if form == 4 else 0)  # only this form has a payload
        return found


def _text_at(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()


class _MessagePack:
    """The subset that LLVM writes, so that dlops needs no package for it."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def _take(self, count: int) -> bytes:
        self._at += count
        return self._data[self._at - count : self._at]

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size), "big")

    def value(self) -> Any:
        tag = self._number(1)
        if tag < 0x80:
            return tag
        if tag in (0xC2, 0xC3):
            return tag == 0xC3
        if 0xCC <= tag <= 0xCF:
            return self._number(1 << (tag - 0xCC))
        if 0xA0 <= tag <= 0xBF or 0xD9 <= tag <= 0xDB:
            return self._take(
                tag - 0xA0 if tag < 0xC0 else self._number(1 << (tag - 0xD9))
            ).decode()
        if tag >= 0xA0 and not 0xDC <= tag <= 0xDF:
            raise ValueError(f"the code object's metadata has the unknown tag {tag:#x}")
        count = tag % 16 if tag < 0xA0 else self._number(4 if tag % 2 else 2)
        if tag < 0x90 or tag >= 0xDE:
            return {self.value(): self.value() for _ in range(count)}
        return [self.value() for _ in range(count)]
