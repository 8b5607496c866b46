"""The structure of cubins and fatbins.

They are checked before CUDA sees them: the driver takes no length, so it would read past a truncated image.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from cuda.core._code import elf, ptx, source_text

_ELF, _FATBIN, _FATBIN_WRAPPER = b"\x7fELF", b"\x50\xed\x55\xba", b"\xb1\x43\x62\x46"
_CUDA_EXECUTABLE = struct.pack("<HH", 2, 190)  # The ELF type and machine.
_ELF_HEADER = struct.Struct("<4xBB26xQQ6xHHHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SEGMENT = struct.Struct("<8xQ16xQ16x")
_SYMBOL = struct.Struct("<IBBH16x")
_FATBIN_HEADER = struct.Struct("<6xHQ")
_FATBIN_ENTRY = struct.Struct("<4xIQ")
_FATBIN_TARGET = struct.Struct("<H26xI8xQ")  # The kind of an entry, its architecture and its flags.
_NEW_SECTION = struct.Struct("<II16xQQ8xQ8x")  # Name, kind, offset, size and alignment, and no flags.
_PROGBITS = 1
_FUNCTION, _CUDA_ENTRY, _EXTENDED = 2, 0x10, 0xFFFF
_FIRST_RESERVED_INDEX = 0xFF00


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


def prepare(data: bytes, code_type: str) -> bytes:
    """Return an image that is safe to load or link, or raise `ValueError` with what is wrong."""
    if not data.lstrip(b"\0"):
        causes = '. A compile with link_time_optimization yields only "ltoir", and one for compute_XX no "cubin"'
        raise ValueError(f"it is empty{causes if code_type in ('cubin', 'ptx') else ''}")
    if data.startswith(_ELF):
        elf.check(data)
    elif data.startswith(_FATBIN):
        for part in parts(data):
            if is_cubin(part):
                elf.check(part)
    elif data.startswith(_FATBIN_WRAPPER):
        raise ValueError("it is a fatbin wrapper, which only points to the code")
    elif code_type == "ptx":
        data = ptx.to_image(source_text.decode(data, "it"))
        if b".version" not in data:
            raise ValueError("it is not PTX, which starts with a .version directive")
    return data


def is_cubin(data: bytes) -> bool:
    return data.startswith(_ELF + b"\2")


def is_fatbin(data: bytes) -> bool:
    return data.startswith(_FATBIN)


def is_executable(image: bytes) -> bool:
    """Whether a prepared image is a cubin that has already been linked."""
    return image.startswith(_ELF) and image[16:20] == _CUDA_EXECUTABLE


def kernel_symbols(image: bytes) -> list[str] | None:
    """List the kernels of a prepared image. Return None for a fatbin whose cubins are compressed, or disagree."""
    if is_fatbin(image):
        lists = [kernel_symbols(part) for part in parts(image) if is_cubin(part)]
        return lists[0] if len({frozenset(each or ()) for each in lists}) == 1 else None
    if not image.startswith(_ELF):
        return list(ptx.parameter_kinds(image)) if ptx.version(image[:65536]) else None
    elf.check(image)
    (rows, names), symbols, name_bytes = elf.symbols(image) or (b"", b""), [], 0
    for start, info, other, section_index in _SYMBOL.iter_unpack(rows):
        if info & 0xF == _FUNCTION and other & _CUDA_ENTRY and section_index:
            symbols.append(source_text.from_c_string(names[start : names.index(0, start)]))
            # Names may share their bytes, so a small file could yield an enormous list.
            if (name_bytes := name_bytes + len(symbols[-1])) > len(image):
                raise ValueError("it is corrupt: its kernels' names are longer than the file")
    return symbols


def section_contents(cubin: bytes) -> bytes:
    """Return the bytes between the ELF header and the section table, which `with_section` leaves as they are."""
    return cubin[_ELF_HEADER.size : _ELF_HEADER.unpack_from(cubin)[3]]


def with_section(cubin: bytes, name: bytes, data: bytes) -> bytes:
    """Add a section that is not loaded.

    It goes before the section table, behind a longer copy of the section names. No other section moves or changes
    its number, and the segment table stays last, as some loaders take its end for the size of the file.
    """
    sections = _sections(cubin)
    _, _, _, at, _, segments, *_ = _ELF_HEADER.unpack_from(cubin)
    index, end = _names_index(cubin, sections), at + len(sections) * _SECTION.size
    old_names = sections[index]
    names = cubin[old_names.offset : old_names.offset + old_names.size] + name + b"\0"
    added = names + data + bytes(-len(names + data) % 8)
    row = _NEW_SECTION.pack(old_names.size, _PROGBITS, at + len(names), len(data), 1)
    result = bytearray(cubin[:at] + added + cubin[at:end] + row + cubin[end:])
    table = at + len(added)

    def follow(position: int) -> int:
        """Correct the file offset that is stored at `position`, if it points past the section table."""
        offset = struct.unpack_from("<Q", result, position)[0]
        offset += (offset >= end) * (len(added) + len(row))
        struct.pack_into("<Q", result, position, offset)
        return int(offset)

    segments_at = follow(32)
    for number in range(segments):
        follow(segments_at + number * _SEGMENT.size + 8)
    for number in range(1, len(sections)):
        follow(table + number * _SECTION.size + 24)
    struct.pack_into("<Q", result, 40, table)
    struct.pack_into("<QQ", result, table + index * _SECTION.size + 24, at, len(names))
    return _counted(result, len(sections) + 1)


def without_last_section(cubin: bytes) -> bytes:
    """Drop the last row of the section table. Its bytes stay in the file, unused."""
    return _counted(bytearray(cubin), len(_sections(cubin)) - 1)


def _counted(cubin: bytearray, count: int) -> bytes:
    """Store the number of sections, in section 0 if it was there or is too large for the header."""
    _, _, _, table, _, _, _, old_count, _ = _ELF_HEADER.unpack_from(cubin)
    is_extended = not old_count or count >= _FIRST_RESERVED_INDEX
    struct.pack_into("<H", cubin, 60, 0 if is_extended else count)
    if is_extended:
        struct.pack_into("<Q", cubin, table + 32, count)
    return bytes(cubin)


def added_section(cubin: bytes, name: bytes) -> tuple[bytes, bytes] | None:
    """Return the data that `with_section` added, and the `section_contents` that it was added to."""
    sections = _sections(cubin)
    names, last = sections[_names_index(cubin, sections)], sections[-1]
    if last.kind != _PROGBITS or not cubin.startswith(name + b"\0", names.offset + last.name):
        return None
    return cubin[last.offset : last.offset + last.size], cubin[_ELF_HEADER.size : names.offset]


def _names_index(cubin: bytes, sections: list[_Section]) -> int:
    index: int = _ELF_HEADER.unpack_from(cubin)[-1]
    return sections[0].link if index == _EXTENDED else index


def _need(data: bytes, offset: int, size: int, what: str) -> bytes:
    """Return `data`, or raise `ValueError` if it ends before `what` does."""
    if offset + size > len(data):
        raise elf.truncated(data, offset, size, what)
    return data


def _sections(data: bytes) -> list[_Section]:
    """Return the sections of an ELF file, after checking that everything it points to lies inside it."""
    start, count = elf.check(data)
    return list(map(_Section._make, _SECTION.iter_unpack(data[start : start + count * _SECTION.size])))


def parts(data: bytes) -> Iterator[bytes]:
    """Yield the images of a fatbin as they are stored, which may be compressed."""
    return (image for _, image in _entries(data))


def architectures(fatbin: bytes) -> list[str]:
    """Name what a prepared fatbin has code for, such as "sm_90a", or "compute_80" for PTX."""
    names = []
    for header, _ in _entries(fatbin):
        if len(header) >= _FATBIN_TARGET.size:
            kind, number, flags = _FATBIN_TARGET.unpack_from(header)
            suffix = "a" if flags & 1 << 20 else "f" if flags & 1 << 21 else ""
            names.append(f"{ {1: 'compute', 2: 'sm'}.get(kind, 'lto') }_{number}{suffix}")
    return names


def cubin_arch(cubin: bytes) -> str | None:
    """The architecture that a cubin was assembled for, such as "sm_90a". A host's object file has none."""
    if cubin[18:20] != _CUDA_EXECUTABLE[2:]:
        return None
    if cubin[8] < 8:  # Up to this version of the format, the flags hold the number and a bit for the "a".
        return f"sm_{cubin[48]}{'a' if cubin[49] & 8 else ''}"
    return found[1].decode() if (found := re.search(rb"-arch (sm_\d+[af]?) ", cubin)) else None


def has_own_instructions(cubin: bytes) -> bool:
    return (cubin_arch(cubin) or "").endswith("a")


def _entries(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the header and the image of each entry of a fatbin."""
    position, size = _FATBIN_HEADER.unpack_from(_need(data, 0, _FATBIN_HEADER.size, "the fatbin header"))
    end = position + size
    data = _need(data, position, size, "the fatbin")[:end]
    if position < _FATBIN_HEADER.size:
        raise ValueError("it is corrupt: the fatbin's images start inside its header")
    while position < end:
        header, payload = _FATBIN_ENTRY.unpack_from(_need(data, position, _FATBIN_ENTRY.size, "an image"), position)
        if header < _FATBIN_ENTRY.size:
            raise ValueError(f"it is corrupt: the image at byte {position} has no header")
        _need(data, position, header + payload, "an image")
        position += header + payload
        yield data[position - payload - header : position - payload], data[position - payload : position]
