"""Input far past each limit in docs/limits.md is refused in little memory, and input at the limit is read."""

import pytest

from support import run_script

pytestmark = pytest.mark.extension

SET_UP = """
import itertools, os, struct, sys, zlib
from types import SimpleNamespace
import pytest
from compiler.samples import SCALE, fatbin, program
from cuda.core import CUDAError, ObjectCode
from cuda.core._cache import default_cache
from cuda.core._code import images, mangling, ptx, type_record
from cuda.core._compiler.headers import includes
from cuda.core._compiler.probing import kernel_scan
from cuda.core.utils import StridedMemoryView
from arrays.producers import Producer
from support import cap_memory

os.chdir(sys.argv[1])
cubin = program(SCALE).compile().code
cap_memory(256 << 20)
"""


@pytest.fixture
def capped(tmp_path):
    def run(script):
        environment = {"CUDA_CORE_CACHE_DIR": str(tmp_path / "cache")}
        run_script(f"{SET_UP}if True:{script}", str(tmp_path), driver="none", env=environment)

    return run


def test_symbols_and_ptx(capped):
    capped(r"""
        def parameters(symbol):
            return mangling.demangle(symbol).parameters

        assert len(parameters("_Z1k" + "Pf" * 2000)) == 2000
        assert parameters("_Z1k" + "P" * 47 + "i") and not parameters("_Z1k" + "P" * 48 + "i")
        digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
        doubling = "_Z1k1PIiiE" + "".join(f"S_IS{n}_S{n}_E" for n in digits)
        repeating = "_Z1k8000" + "a" * 8000 + "1PI" + "S_" * 4000 + "E"
        for symbol in (doubling, repeating, "_Z1k" + "P" * 16_000 + "i", "_Z1k" + "1aI" * 5000, "_Z1k" + "i" * 10**7):
            assert parameters(symbol) is None

        def entry(count):
            return b".entry k(" + b".param .f32 a,\n" * count + b".param .f32 z) {}"

        assert len(ptx.parameter_kinds(entry(32_764))["k"]) == 32_765
        assert ptx.parameter_kinds(entry(300_000)) == {}
        for piece in (b".entry k(", b".entry ", b".extern ", b"/*", b'"', b"\n \t"):
            assert ptx.version(text := piece * 10**5) is None and len(ptx.parameter_kinds(text)) <= 1
    """)


def test_images(capped):
    capped(r"""
        def changed(data, at, layout, *values):
            data = bytearray(data)
            struct.pack_into(layout, data, at, *values)
            return bytes(data)

        table = struct.unpack_from("<Q", cubin, 40)[0]
        for data in (
            changed(cubin, 56, "<H", 0xFFFF),
            changed(changed(cubin, 60, "<H", 0), table + 32, "<Q", 2**63),
            changed(cubin, table + 64 + 32, "<Q", 2**64 - 1),
            changed(fatbin(cubin), 8, "<Q", 2**64 - 1),
            changed(fatbin(cubin), 20, "<IQ", 0, 0),
        ):
            with pytest.raises(CUDAError, match="corrupt"):
                ObjectCode.from_cubin(data).kernel_names
        assert images.prepare(many := fatbin(*[cubin] * 1000), "fatbin") == many

        # 40,000 kernels whose names are all the same million bytes.
        names = b"\0" + b"k" * 10**6 + b"\0"
        symbols = struct.pack("<IBBH16x", 1, 2, 0x10, 1) * 40_000
        rows = [(0, 0, 0, 0), (3, 256, len(names), 0), (2, 256 + len(names), len(symbols), 1)]
        header = cubin[:32] + struct.pack("<QQ4x6H", 0, 64, 64, 56, 0, 64, 3, 1)
        data = header + b"".join(struct.pack("<4xI16xQQI20x", *row) for row in rows) + names + symbols
        with pytest.raises(CUDAError, match="names are longer than the file"):
            ObjectCode.from_cubin(data).kernel_names
    """)


def test_records_of_types(capped):
    capped(r"""
        def record(body):
            return b"cuda.core types 1 %s %s" % (type_record._digest(b"", body), body)

        assert list(type_record.decode(record(b'{"k":[["word"],null]' + b" " * (15 << 20) + b"}"))) == ["k"]
        assert type_record.decode(record(b'{"k":[["word"],null]' + b" " * (17 << 20) + b"}")) == {}
        assert type_record.decode(record(b'{"k":' + b"[" * 10**6 + b"}")) == {}
        assert type_record.embed(cubin, {"k" * (17 << 20): type_record.KernelFacts(("word",))}) == cubin
    """)


def test_cache_entries(capped):
    capped(r"""
        def entry(pieces):
            packer = zlib.compressobj(1)
            packed = b"".join([*map(packer.compress, pieces), packer.flush()])
            return struct.pack("<8sII32s", b"CUCACHE\0", 2, len(packed), default_cache._checksum(b"k", packed)) + packed

        assert default_cache.decode(b"k", entry([b"1", *[b" " * 2**20] * 8])) == (1, b"")
        assert default_cache.decode(b"k", entry([b"1", *[b" " * 2**20] * 300])) is None
        assert default_cache.decode(b"k", entry([b"[" * 10**6])) is None

        for folder, _, names in os.walk("cache/programs/entries"):
            for name in names:
                os.truncate(f"{folder}/{name}", 1 << 30)
        default_cache._open_levels.cache_clear()
        assert program(SCALE).compile().code == cubin
    """)


def test_sources_and_headers(capped):
    capped(r"""
        def is_cached(source, folders=()):
            scan = includes.Scan({}, folders, ())
            scan.follow("k.cu", source, (), beside_includer=True)
            return scan.is_trackable

        with open("huge.h", "w") as file:
            file.truncate(1 << 30)
        assert not is_cached('#include "huge.h"') and not is_cached('#include "/dev/zero"')
        assert is_cached(f"#include <{'a' * 200}/{'b' * 200}>") and not is_cached(f"#include <{'a' * 10**6}>")
        many, folders = "".join(f"#include <{n}.h>\n" for n in range(1000)), [f"none{n}" for n in range(200)]
        assert is_cached(many, folders[:20]) and not is_cached(many, folders)
        for piece in ("/*", 'R"(', '"\\', "//\\\n", "include <", "# ", "__a__(", "_", '"C" __global__ ', "*/ ",
                      "namespace a {", "__global__ {"):
            text = '"C" __DATE__ ' + piece * 20_000
            assert not is_cached(text) and kernel_scan.guess_kernels(text).kernels == []
    """)


def test_arrays(capped):
    capped(r"""
        def view(**fields):
            interface = {"version": 3, "shape": (1,), "typestr": "|u1", "data": (64, False)} | fields
            return StridedMemoryView.from_array_interface(SimpleNamespace(__array_interface__=interface))

        assert view(shape=(1,) * 64).size == 1
        for fields in ({"shape": (1,) * 65}, {"shape": itertools.repeat(1)}, {"strides": range(2**62)}):
            with pytest.raises(ValueError, match="0 to 64 axes"):
                view(**fields)
        producer = Producer(64, (1,))
        producer.tensor.ndim = 2**31 - 1
        with pytest.raises(ValueError, match="0 to 64 axes"):
            StridedMemoryView.from_dlpack(producer, -1)

        wide = [(f"f{n}", "|u1") for n in range(16_384)]
        assert len(view(typestr="|V16384", descr=wide).dtype) == 16_384
        doubling, loop = [("a", "|u1")], []
        for _ in range(30):
            doubling = [("a", doubling), ("b", doubling)]
        loop.append(("a", loop))
        for descr in ([*wide, ("last", "|u1")], doubling, loop):
            with pytest.raises(ValueError, match="up to 16384 fields, nested up to 32 deep"):
                view(typestr="|V8", descr=descr)
        for fields in ({"typestr": "u1," * 10**7}, {"typestr": "|V8", "descr": [("a", "u1," * 10**7)]}):
            with pytest.raises(TypeError, match="short str"):
                view(**fields)
    """)
