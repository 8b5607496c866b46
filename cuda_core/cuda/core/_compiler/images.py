"""Check compiled code before CUDA sees it. The driver takes no length, so it would read past a truncated image."""

import struct
from typing import NamedTuple

from cuda.core._compiler import ptx, source_text

_ELF, _FATBIN, _FATBIN_WRAPPER = b"\x7fELF", b"\x50\xed\x55\xba", b"\xb1\x43\x62\x46"
_ELF_HEADER = struct.Struct("<4xBB26xQQ6xHHHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SEGMENT = struct.Struct("<8xQ16xQ16x")
_SYMBOL = struct.Struct("<IBBH16x")
_FATBIN_HEADER = struct.Struct("<6xHQ")
_FATBIN_ENTRY = struct.Struct("<4xIQ")
_SYMTAB, _STRTAB, _NOBITS, _CUDA_INFO = 2, 3, 8, 0x70000000
_FUNCTION, _CUDA_ENTRY, _EXTENDED = 2, 0x10, 0xFFFF


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


def prepare(data: bytes, code_type: str) -> bytes:
    """Return an image that is safe to load or link, or raise `ValueError` with what is wrong."""
    if not data.strip(b"\0"):
        raise ValueError(
            'it is empty. A compile with link_time_optimization yields only "ltoir", and one for a compute_ '
            'architecture no "cubin"'
        )
    if data.startswith(_ELF):
        _sections(data)
    elif data.startswith(_FATBIN):
        _check_fatbin(data)
    elif data.startswith(_FATBIN_WRAPPER):
        raise ValueError("it is a fatbin wrapper, which only points to the code")
    elif code_type == "ptx":
        return ptx.to_image(source_text.decode(data, "it"))
    return data


def kernel_symbols(image: bytes) -> list[str] | None:
    """List the kernels of a prepared cubin or PTX. Only the driver can choose among a fatbin's images."""
    if not image.startswith(_ELF):
        return list(ptx.parameter_kinds(image)) if ptx.version(image[:65536]) and image[:4] != _FATBIN else None
    symbols, sections = [], _sections(image)
    for table in (section for section in sections if section.kind == _SYMTAB):
        names = sections[table.link]
        for name, info, other, home in _SYMBOL.iter_unpack(image[table.offset : table.offset + table.size]):
            if info & 0xF == _FUNCTION and other & _CUDA_ENTRY and home:
                start = names.offset + name
                symbols.append(source_text.from_c_string(image[start : image.find(0, start)]))
    return symbols


def _need(data: bytes, offset: int, size: int, what: str) -> bytes:
    if offset + size > len(data):
        raise ValueError(f"it is truncated or corrupt: {what} ends at byte {offset + size}, but there are {len(data)}")
    return data


def _sections(data: bytes) -> list[_Section]:
    bits, order, segments_at, sections_at, segment_size, segments, section_size, count, names = _ELF_HEADER.unpack_from(
        _need(data, 0, _ELF_HEADER.size, "the ELF header")
    )
    if (bits, order, section_size) != (2, 1, _SECTION.size) or (segments and segment_size != _SEGMENT.size):
        raise ValueError("it is not a 64-bit little-endian ELF file")
    # Numbers too large for the header are kept in section 0.
    first = _Section(*_SECTION.unpack_from(_need(data, sections_at, _SECTION.size, "the section table"), sections_at))
    count, names = count or first.size, first.link if names == _EXTENDED else names
    _need(data, sections_at, count * _SECTION.size, "the section table")
    _need(data, segments_at, segments * _SEGMENT.size, "the segment table")
    for offset, size in _SEGMENT.iter_unpack(data[segments_at : segments_at + segments * _SEGMENT.size]):
        _need(data, offset, size, "a segment")
    sections = [_Section(*row) for row in _SECTION.iter_unpack(data[sections_at : sections_at + count * _SECTION.size])]
    if names >= count:
        raise ValueError("it is corrupt: the section names are missing")
    for index, section in enumerate(sections[1:], 1):
        # CUDA's own kinds for shared and zeroed memory have a size but no bytes in the file.
        has_bytes = section.kind != _NOBITS and section.kind <= _CUDA_INFO
        _need(data, section.offset, section.size * has_bytes, f"section {index}")
        if section.name >= sections[names].size or (
            section.kind == _SYMTAB and not _symbols_fit(data, section, sections)
        ):
            raise ValueError(f"it is corrupt: section {index} refers to something outside the file")
    return sections


def _symbols_fit(data: bytes, table: _Section, sections: list[_Section]) -> bool:
    if table.size % _SYMBOL.size or table.link >= len(sections) or sections[table.link].kind != _STRTAB:
        return False
    symbols = _SYMBOL.iter_unpack(data[table.offset : table.offset + table.size])
    return all(name < sections[table.link].size for name, *_ in symbols)


def _check_fatbin(data: bytes) -> None:
    position, size = _FATBIN_HEADER.unpack_from(_need(data, 0, _FATBIN_HEADER.size, "the fatbin header"))
    _need(data, position, size, "the fatbin")
    end = position + size
    while position < end:
        header, payload = _FATBIN_ENTRY.unpack_from(_need(data, position, _FATBIN_ENTRY.size, "an image"), position)
        if header < _FATBIN_ENTRY.size:
            raise ValueError(f"it is corrupt: the image at byte {position} has no header")
        _need(data, position, header + payload, "an image")
        position += header + payload
