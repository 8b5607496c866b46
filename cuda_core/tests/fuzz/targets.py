"""One fuzzer for each parser. Each makes an input from `rng`, and says whether the parser accepted it.

A fuzzer fails on any exception but the parser's own refusals, and on any answer that breaks the rules stated in it.
"""

import contextlib
import json
import math
import re
import struct
import zlib
from functools import cache
from types import SimpleNamespace

import numpy as np

from arrays.producers import Producer
from compiler.samples import SCALE, TEMPLATE, fatbin, program
from cuda.core import Buffer, CUDAError, Device, DeviceMemoryResource, ObjectCode
from cuda.core._cache import default_cache
from cuda.core._code import images, kernel_facts, mangling, ptx, shapes, signature, source_text, type_record
from cuda.core._compiler.headers import includes
from cuda.core._compiler.probing import kernel_scan
from cuda.core._execution import event
from cuda.core._memory.ipc.descriptors import VirtualMemoryFabricBufferDescriptor
from cuda.core.ops import _results
from cuda.core.utils import StridedMemoryView
from fuzz.mutations import EDGES, altered, overwritten, spliced

TARGETS = {}
BAD_VALUE = (TypeError, ValueError, OverflowError, BufferError)
SOURCE = f"""{SCALE}{TEMPLATE}
namespace outer {{
template <class T, int N> struct Tile {{ T items[N]; typedef T* pointer; }};
template <class T, bool B, class... Rest>
__global__ void mix(Tile<T, 4>, typename Tile<T, 2>::pointer, const T (*)[3], int (*)(T, char), const Rest*...) {{}}
__global__ void plain(const double*, unsigned char, Tile<Tile<short, 1>, 2>* const*) {{}}
}}"""
NAMES = ["fill<int>", "outer::mix<float, true, long, outer::Tile<int, 3>>"]


def target(function):
    TARGETS[function.__name__] = function
    return function


@cache
def compiled(kind):
    return program(SOURCE).compile(kind, NAMES)


@target
def mangled_names(rng):
    symbols = [*compiled("ptx")._kernel_symbols(), "_ZN5probe4typeIFvRVfM1SiPA2_6float4EEEvv"]
    words = [*"NEIJLXPKVrROMFYASTifvb_019", "1a", "S_", "S0_", "S3_", "T_", "T1_", "Dp", "St", "A3_", "JE", "Li1E", "٣"]
    function = mangling.demangle(spliced(rng, rng.choice(symbols), words), rng.random() < 0.2)
    types = function.parameters or []
    assert sum(len(each.spelling) for each in types) <= mangling.MAX_SPELLING
    sizes = [rng.choice([4, 8, 8]) for _ in types]
    if known := signature.describe(function.full_name, sizes, None, function.parameters):
        pairs = zip(known.parameters, sizes, strict=True)
        assert all({"pointer": 8, "float32": 4, "float64": 8}.get(each.kind, size) == size for each, size in pairs)
    return function.parameters is not None


@target
def ptx_parameters(rng):
    """Comments and spacing change nothing, and damaged text yields only names that are in it."""
    text = compiled("ptx").code.decode().rstrip("\0")
    spaces = [" ", "\t", "\n", "/* .entry no(.param .f32 x), */", " // ) .entry no(\n"]
    respaced = re.sub(r"(?m)^(?!//).*", lambda line: re.sub("[ \t]", lambda _: rng.choice(spaces), line[0]), text)
    assert ptx.parameter_kinds(respaced.encode()) == ptx.parameter_kinds(text.encode())
    damaged = spliced(rng, text, [*'()[],"\0é', ".entry ", ".extern ", ".param .f32 ", "/*", "*/", "//", ".version"])
    try:
        symbols = ObjectCode.from_ptx(damaged.encode("latin-1"))._image()
    except CUDAError as error:
        assert error.code == 200
        return False
    assert all(name.encode() in symbols for name in ptx.parameter_kinds(symbols))
    return True


def tables_of(elf):
    """The byte ranges of an ELF file's header, segment table and section table."""
    segments_at, sections_at, segments, sections = struct.unpack_from("<32xQQ8xH2xH", elf)
    sections = sections or struct.unpack_from("<32xQ", elf, sections_at)[0]
    return range(64), range(segments_at, segments_at + 56 * segments), range(sections_at, sections_at + 64 * sections)


def check_elf(elf):
    """Whatever a loader would follow lies inside the file."""
    _, segments, sections = tables_of(elf)
    assert max(segments.stop, sections.stop) <= len(elf)
    assert all(sum(struct.unpack_from("<8xQ16xQ", elf, at)) <= len(elf) for at in segments[::56])
    for at in sections[64::64]:
        kind, offset, size = struct.unpack_from("<4xI16xQQ", elf, at)
        assert kind not in (1, 2, 3, 4, 7, 9, 0x70000000) or offset + size <= len(elf)


@target
def cubins(rng):
    elf = compiled("cubin").code
    data = overwritten(rng, elf, tables_of(elf)) if rng.random() < 0.9 else elf[:4] + spliced(rng, elf[4:])
    if not data.startswith(elf[:4]):
        return False
    try:
        ObjectCode.from_cubin(data).kernel_names  # noqa: B018
    except CUDAError as error:
        assert error.code == 200
        return False
    check_elf(data)
    return True


@target
def fatbins(rng):
    elf = compiled("cubin").code
    headers = [range(4, 32), range(80, 144), range(80 + len(elf), 96 + len(elf))]
    data = overwritten(rng, whole := fatbin(elf, elf), headers)[: rng.choice([None] * 9 + [rng.randrange(len(whole))])]
    if not data.startswith(whole[:4]):
        return False
    try:
        images.prepare(data, "fatbin")
    except ValueError:
        return False
    at, size = struct.unpack_from("<6xHQ", data)
    end = at + size
    while at < end:
        header, payload = struct.unpack_from("<4xIQ", data, at)
        at += header + payload
        if data.startswith(elf[:5], at - payload, at):
            check_elf(data[at - payload : at])
    assert at == end <= len(data)
    return True


@target
def cache_entries(rng):
    """Damage is a miss. Past a checksum that was made to match, what is read is what the bytes say."""
    record = {"log": "é", "kinds": {"k": ["word"]}, "headers": [["a.h", [1, 2, 3, 4], None]]}
    entry = default_cache.encode(b"key", record, b"code")
    damaged = rng.choice([spliced(rng, entry), overwritten(rng, entry, [range(16)])])
    assert default_cache.decode(b"key", damaged) == ((record, b"code") if damaged == entry else None)
    text = spliced(rng, json.dumps(record).encode(), [b"[" * 5000, b"1" * 5000, b"\xff", b'"', b"\\u", b" "])
    packed = zlib.compress(text) if rng.random() < 0.7 else spliced(rng, zlib.compress(text))
    size, body = rng.choice([len(packed)] * 40 + EDGES) % 2**32, packed + b"code"
    found = default_cache.decode(
        b"key", entry[:12] + struct.pack("<I", size) + default_cache._checksum(b"key", body) + body
    )
    assert found in (None, found and (json.loads(text), body[size:]))
    return found is not None


@target
def embedded_types(rng):
    """Damage anywhere in the code yields the true types or none."""
    kind = rng.choice(["cubin", "ptx"])
    code = compiled(kind).code
    truth, start = type_record.extract(code), code.index(b"cuda.core types")
    assert truth["scale"].answer
    places = [range(start, len(code)), range(start, start + 64), *(tables_of(code) if kind == "cubin" else ())]
    try:
        image = images.prepare(overwritten(rng, code, places) if rng.random() < 0.8 else spliced(rng, code), kind)
    except ValueError:
        return False
    found = type_record.extract(image)
    assert found in ({}, truth)
    return bool(found)


@target
def type_records(rng):
    """Past a checksum that was made to match, a record is refused or else describes its kernels."""
    body = json.loads(json.dumps(type_record.extract(compiled("cubin").code)))
    text = json.dumps(altered(rng, body), default=repr, skipkeys=True).encode() if rng.random() < 0.7 else None
    text = text or spliced(rng, json.dumps(body).encode(), [b"[" * 5000, b"9" * 30, b"-", b"\xff", b"null"])
    facts = type_record.decode(b"cuda.core types 1 %s %s" % (type_record._digest(b"", text), text))
    for symbol in kernel_facts.merge([facts, facts]):
        if known := kernel_facts.signature(facts, symbol, (4, 8)):
            assert str(known) and all(each.kind in signature.KINDS and each.lanes >= 0 for each in known.parameters)
    return bool(facts)


@cache
def shared():
    device = Device(0)
    device.set_current()
    pool = DeviceMemoryResource(device, {"ipc_enabled": True})
    return SimpleNamespace(pool=pool, buffer=pool.allocate(256, stream=device.default_stream))


@target
def ipc_descriptors(rng):
    """An imported buffer lies inside the one that was exported, and sizes add up."""
    pool, whole, kind = shared().pool, shared().buffer, rng.choice(["buffer", "buffer", "event", "fabric"])
    rebuild, fields = {
        "buffer": whole[64:128].ipc_descriptor,
        "event": event.Event._describe(bytes(64), False),
        "fabric": VirtualMemoryFabricBufferDescriptor.from_handles([bytes(64)] * 2, [4096, 8192], size=5000),
    }[kind].__reduce__()
    try:
        descriptor = rebuild(*altered(rng, fields))
        if kind == "buffer":
            with Buffer.from_ipc_descriptor(pool, descriptor, stream=Device().default_stream) as part:
                assert not part.size or 0 <= int(part.handle) - int(whole.handle) <= whole.size - part.size
        elif kind == "event":
            assert len(descriptor.__reduce__()[1][0]) == 64
        else:
            assert [len(handle) for handle in descriptor.handles] == [64] * len(descriptor.sizes)
            assert 0 <= descriptor.size <= sum(descriptor.sizes) < 2**64
    except (*BAD_VALUE, CUDAError):
        return False
    return True


def check_view(view):
    """Return the range of a view's addresses, which must not wrap around."""
    itemsize, shape = view._layout.itemsize, view.shape
    assert itemsize > 0 and len(shape) <= 64 and min(shape, default=0) >= 0
    assert view.size == math.prod(shape) and view.size * itemsize < 2**63
    if not view.size:
        return range(0)
    strides = view.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    reaches = [(extent - 1) * stride * itemsize for extent, stride in zip(shape, strides, strict=True)]
    low, high = (view.ptr + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    assert view.ptr and 0 <= low <= high <= 2**64 - itemsize
    return range(low, high + itemsize)


@target
def array_interfaces(rng):
    """A view of a buffer object stays inside it."""
    dtype = np.dtype(rng.choice(["<f4", ">i2", "M8[s]", [("a", "i4"), ("b", [("c", "f2", (2,))])]]))
    interface = np.empty((4, 6), dtype)[::-1, ::2].__array_interface__
    name, memory = rng.choice(["__array_interface__", "__cuda_array_interface__"]), np.zeros(192, "u1")
    if name == "__cuda_array_interface__":
        interface |= {"data": (int(shared().buffer.handle) + 160, False), "stream": None, "mask": None}
    else:
        interface |= rng.choice([{"data": (1 << 40, True)}, {"data": memory, "offset": 18 * dtype.itemsize}])
    interface = altered(rng, interface)
    try:
        view = StridedMemoryView.from_any_interface(SimpleNamespace(**{name: interface}), -1)
    except (*BAD_VALUE, CUDAError):
        return False
    span = check_view(view)
    assert view.shape == tuple(interface["shape"]) and not view.dtype.hasobject
    if span and interface.get("data") is memory:
        assert 0 <= span.start - memory.ctypes.data <= memory.size - (span.stop - span.start)
    return True


@target
def dlpack_tensors(rng):
    """The tensor is given back once, whether or not it was accepted."""

    def number(*usual):
        return rng.choice(usual) if rng.random() < 0.9 else rng.choice(EDGES) * rng.choice([1, -1])

    shape = [number(0, 1, 2, 2, 5, 5) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 64, 65]))]
    producer = Producer(
        number(1 << 40),
        shape,
        rng.choice([None, [number(-3, 0, 1, 8) for _ in shape]]),
        dtype=(number(0, 1, 2, 4, 5), number(8, 16, 32, 64), number(1)),
        device=(number(1, 2, 3, 13), number(0)),
        byte_offset=number(0, 16),
        version=rng.choice([None, (number(1), number(0))]),
        flags=number(0, 1),
    )
    view = None
    with contextlib.suppress(*BAD_VALUE):
        view = StridedMemoryView.from_dlpack(producer, -1)
    if is_accepted := view is not None:
        if check_view(view):
            assert view.ptr == producer.tensor.data + producer.tensor.byte_offset
        assert repr(view) and len(producer.loans) == 1
    del view
    assert producer.loans == []
    return is_accepted


@target
def shaped_types(rng):
    """A damaged name yields a shape only if the launch path can write it within the parameter."""
    symbol = (
        "_Z1kN4cuda3std3__46mdspanIKfNS1_7extentsIiJLm3ELm18446744073709551615EEEENS1_13layout_strideE"
        "NS1_16default_accessorIS3_EEEENS1_4spanIdLm4EEEN9cuda_core5ArrayIfLi2EEE"
    )
    words = ["Lm0E", "Lin1E", "Li99E", "Lm18446744073709551615E", "12layout_right", "S3_", *"JEInhfi"]
    found = []
    for cpp in mangling.demangle(spliced(rng, symbol, words)).parameters or []:
        found += [(size, shaped.shape) for size in range(8, 72, 8) if (shaped := shapes.read(cpp, size))]
    assert all(
        shape.has_size(size) and len(shape.extents) <= 64 and min(shape.extents, default=0) >= -1
        for size, shape in found
    )
    return bool(found)


@target
def tuning_files(rng):
    row = {"status": "ok", "digest": "0f", "milliseconds": 1.5, "note": ""}
    text = json.dumps({"format": "cuda.core tuning", "version": 1, "entries": {"name": {"[('N', 1)]": row}}})
    entries = _results.read_file(spliced(rng, text, [*'{}[]",:-1e', "null", "NaN", "true", " "]).encode())
    timed = [row for entry in (entries or {}).values() for row in entry.values() if row["status"] == "ok"]
    assert all(0 <= row["milliseconds"] < math.inf for row in timed)
    return entries is not None


@target
def source_files(rng):
    """A header that is plainly included is found, whatever precedes it."""
    words = [
        "/*",
        "*/",
        "//",
        '"',
        "'",
        'R"x(',
        ')x"',
        "\\\n",
        "\r",
        "\ufeff",
        "\0",
        "#include ",
        "<",
        "__global__",
        "(",
    ]
    data = spliced(rng, f'// é\n#include "a.h"\n{SOURCE}', words).encode(rng.choice(["utf-8", "utf-16", "utf-32"]))
    try:
        text = source_text.decode(spliced(rng, data) if rng.random() < 0.2 else data, "k.cu")
    except ValueError:
        return False
    assert "\r" not in text and len(source_text.without_comments(text)) == len(text)
    assert all(name.isidentifier() or not name.isascii() for name, _ in kernel_scan.guess_kernels(text).kernels)
    assert ("", "<last.h>") in includes._parse(f"{text}\n\n#include <last.h>\n")[0]
    return True
