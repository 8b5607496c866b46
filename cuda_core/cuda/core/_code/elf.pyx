"""The bounds check of an ELF file. It is compiled because in Python it takes longer than the driver's loading."""

from libc.stdint cimport uint16_t, uint32_t, uint64_t
from libc.string cimport memchr, memcpy


cdef extern from "<elf.h>":
    enum: EI_CLASS, EI_DATA, ELFCLASS64, ELFDATA2LSB, SHN_XINDEX, SHT_LOPROC, SHT_NOBITS, SHT_STRTAB, SHT_SYMTAB

    ctypedef struct Elf64_Ehdr:
        unsigned char[16] e_ident
        uint64_t e_phoff, e_shoff
        uint16_t e_phentsize, e_phnum, e_shentsize, e_shnum, e_shstrndx

    ctypedef struct Elf64_Phdr:
        uint64_t p_offset, p_filesz

    ctypedef struct Elf64_Shdr:
        uint32_t sh_name, sh_type, sh_link
        uint64_t sh_offset, sh_size

    ctypedef struct Elf64_Sym:
        uint32_t st_name


cdef struct Table:  # The rows of the section table, all of which lie inside the file.
    uint64_t offset, count


def check(bytes data not None) -> tuple[int, int]:
    """Raise `ValueError` unless all that the file points to lies inside it. Return its section table's offset and
    number of rows."""
    cdef Elf64_Ehdr header
    cdef Elf64_Phdr segment
    cdef Elf64_Shdr first, section
    cdef uint64_t index
    cdef uint32_t last_name = 0
    cdef Table table = read_table(data, &header, &first)
    if not fits(data, header.e_phoff, header.e_phnum * sizeof(segment)):
        raise truncated(data, header.e_phoff, header.e_phnum * sizeof(segment), "the segment table")
    for index in range(header.e_phnum):
        read(data, header.e_phoff + index * sizeof(segment), &segment, sizeof(segment), "the segment table")
        if not fits(data, segment.p_offset, segment.p_filesz):
            raise truncated(data, segment.p_offset, segment.p_filesz, "a segment")
    for index in range(1, table.count):
        section = section_at(data, table, index)
        # CUDA's own kinds for shared and zeroed memory have a size but no bytes in the file.
        if section.sh_type == SHT_NOBITS or section.sh_type > SHT_LOPROC:
            section.sh_size = 0
        if not fits(data, section.sh_offset, section.sh_size):
            raise truncated(data, section.sh_offset, section.sh_size, f"section {index}")
        last_name = max(last_name, section.sh_name)
    if first.sh_type:  # Its bounds have not been checked, so it must not be taken for a table.
        raise ValueError("it is corrupt: its symbol table is malformed")
    check_names(data, table, first.sh_link if header.e_shstrndx == SHN_XINDEX else header.e_shstrndx, last_name)
    check_symbols(data, table)
    return table.offset, table.count


def symbols(bytes data not None) -> tuple[bytes, bytes] | None:
    """Return the rows of the symbol table of a checked file and the table of their names, if it has one."""
    cdef Elf64_Ehdr header
    cdef Elf64_Shdr first, rows, names
    cdef Table table = read_table(data, &header, &first)
    cdef uint64_t index
    for index in range(1, table.count):
        rows = section_at(data, table, index)
        if rows.sh_type == SHT_SYMTAB and rows.sh_link < table.count:
            names = section_at(data, table, rows.sh_link)
            return contents(data, rows), contents(data, names)
    return None


cdef bytes contents(bytes data, Elf64_Shdr section):
    if not fits(data, section.sh_offset, section.sh_size):
        raise truncated(data, section.sh_offset, section.sh_size, "a section")
    return (<const char*>data + section.sh_offset)[:section.sh_size]


cdef Table read_table(bytes data, Elf64_Ehdr* header, Elf64_Shdr* first) except *:
    """Read the header, and section 0, which keeps the numbers that are too large for the header."""
    read(data, 0, header, sizeof(Elf64_Ehdr), "the ELF header")
    if (
        header.e_ident[EI_CLASS] != ELFCLASS64
        or header.e_ident[EI_DATA] != ELFDATA2LSB
        or header.e_shentsize != sizeof(Elf64_Shdr)
        or (header.e_phnum and header.e_phentsize != sizeof(Elf64_Phdr))
    ):
        raise ValueError("it is not a 64-bit little-endian ELF file")
    read(data, header.e_shoff, first, sizeof(Elf64_Shdr), "the section table")
    cdef Table table = Table(header.e_shoff, header.e_shnum or first.sh_size)
    if table.count > (len(data) - table.offset) // sizeof(Elf64_Shdr):
        raise truncated(data, table.offset, <object>table.count * sizeof(Elf64_Shdr), "the section table")
    return table


cdef int check_symbols(bytes data, Table table) except -1:
    cdef Elf64_Shdr section
    cdef Elf64_Sym symbol
    cdef uint64_t index, row
    cdef uint32_t last_name = 0
    cdef bint is_found = False
    for index in range(1, table.count):
        section = section_at(data, table, index)
        if section.sh_type != SHT_SYMTAB:
            continue
        if is_found or section.sh_size % sizeof(symbol):
            raise ValueError("it is corrupt: its symbol table is malformed")
        is_found = True
        for row in range(section.sh_size // sizeof(symbol)):
            read(data, section.sh_offset + row * sizeof(symbol), &symbol, sizeof(symbol), "a symbol")
            last_name = max(last_name, symbol.st_name)
        check_names(data, table, section.sh_link, last_name)
    return 0


cdef int check_names(bytes data, Table table, uint64_t index, uint32_t last_name) except -1:
    """The name that starts last, and so every name, must end inside the string table that is section `index`."""
    if index >= table.count or section_at(data, table, index).sh_type != SHT_STRTAB:
        raise ValueError("it is corrupt: a table of names is missing")
    cdef Elf64_Shdr strings = section_at(data, table, index)
    cdef const char* start = <const char*>data + strings.sh_offset
    if last_name >= strings.sh_size or not memchr(start + last_name, 0, strings.sh_size - last_name):
        raise ValueError("it is corrupt: a name lies outside its table")
    return 0


cdef inline Elf64_Shdr section_at(bytes data, Table table, uint64_t index) noexcept:
    """`index` must be less than `table.count`."""
    cdef Elf64_Shdr section
    memcpy(&section, <const char*>data + table.offset + index * sizeof(section), sizeof(section))
    return section


cdef inline int read(bytes data, uint64_t offset, void* target, size_t size, str what) except -1:
    if not fits(data, offset, size):
        raise truncated(data, offset, size, what)
    memcpy(target, <const char*>data + offset, size)
    return 0


cdef inline bint fits(bytes data, uint64_t offset, uint64_t size) except -1:
    return offset <= <uint64_t>len(data) and size <= len(data) - offset


def truncated(data: bytes, offset: int, size: int, what: str) -> ValueError:
    return ValueError(f"it is truncated or corrupt: {what} ends at byte {offset + size}, but there are {len(data)}")
