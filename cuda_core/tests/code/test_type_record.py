"""The types that travel inside compiled code."""

import pickle
import shutil
import struct
import subprocess

import pytest

from compiler.samples import ARCH, fatbin, link, newest_arch, program
from cuda.core import ObjectCode
from support import compile_cubin, run_script

pytestmark = [pytest.mark.extension, pytest.mark.fake, pytest.mark.usefixtures("device")]

SOURCE = """struct P { float x, y, z; };
#define KERNEL(name) extern "C" __global__ void name(P* p, float by) { p->x += by; }
KERNEL(k)
"""
OTHER = 'extern "C" __global__ void k(double*, int) {}'
EXPECTED = (
    ("P*", "pointer", None, False, "float32", 3, False, 12, 4, (), None, None),
    ("float", "float32", None, True, "float32", 1, False, 0, 0, (), None, None),
)


def types(code):
    signature = code.get_kernel("k").signature
    return signature.parameters if signature and not signature.is_partial else None


def relocatable(source=SOURCE):
    return program(source, relocatable_device_code=True).compile()


def linked_elsewhere(*cubins):
    from cuda.bindings import nvjitlink

    handle = nvjitlink.create(1, [f"-arch={ARCH}"])
    for cubin in cubins:
        nvjitlink.add_data(handle, nvjitlink.InputType.CUBIN, cubin, len(cubin), "input")
    nvjitlink.complete(handle)
    nvjitlink.get_linked_cubin(handle, result := bytearray(nvjitlink.get_linked_cubin_size(handle)))
    nvjitlink.destroy(handle)
    return bytes(result)


ROUTES = {
    "compiled": lambda: program(SOURCE).compile(),
    "assembled": lambda: program(program(SOURCE).compile("ptx").code.decode(), "ptx").compile(),
    "linked from bytes": lambda: link(ObjectCode.from_cubin(relocatable().code), relocatable("__global__ void j() {}")),
    "linked from PTX": lambda: link(ObjectCode.from_ptx(program(SOURCE).compile("ptx").code)),
    "linked from a pickle": lambda: link(
        pickle.loads(pickle.dumps(program(SOURCE).compile("ltoir"))), link_time_optimization=True
    ),
    "linked twice": lambda: link(
        ObjectCode.from_ptx(
            link(program(SOURCE).compile("ltoir"), target="ptx", link_time_optimization=True, ptx=True).code
        )
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_cubins_bytes_hold_its_types(route):
    cubin = ROUTES[route]().code
    assert types(ObjectCode.from_cubin(cubin)) == EXPECTED
    assert cubin.count(b"cuda.core types") == 1


def test_a_file_is_read_without_the_compiler(tmp_path):
    (tmp_path / "k.cubin").write_bytes(program(SOURCE).compile().code)
    script = """
        import sys
        from cuda.core import ObjectCode
        print(ObjectCode.from_cubin(sys.argv[1]).get_kernel("k").signature)
        assert "libnvrtc" not in open("/proc/self/maps").read()
        assert not [name for name in sys.modules if name.startswith(("cuda.core._compiler", "cuda.core._cache"))]
    """
    assert run_script(script, str(tmp_path / "k.cubin"), driver="fake").stdout == "k(P*, float)\n"


def test_ptx_keeps_its_types_as_text_but_not_through_an_edit():
    text = program(SOURCE, name="é.cu", lineinfo=True).compile("ptx").code.decode().rstrip("\0")
    assert types(link(ObjectCode.from_ptx(text.replace("\n", "\r\n")))) == EXPECTED
    assert types(link(ObjectCode.from_ptx(text.replace("add.f32", "sub.f32")))) is None


@pytest.mark.parametrize("target", ["cubin", "ptx", "ltoir"])
def test_a_hit_in_the_users_cache_has_its_types(target, tmp_path, compiles, monkeypatch):
    from cuda.core.utils import FileStreamProgramCache

    monkeypatch.setenv("CUDA_CORE_CACHE", "0")
    with FileStreamProgramCache(tmp_path / "mine") as cache:
        first = program(SOURCE).compile(target, cache=cache)
        compiles.clear()
        hit = program(SOURCE).compile(target, cache=cache)
    assert (hit.code, compiles) == (first.code, [])
    assert types(hit if target == "cubin" else link(hit, link_time_optimization=target == "ltoir")) == EXPECTED


def test_the_bytes_are_the_same_each_time():
    assert program(SOURCE, no_cache=True).compile().code == program(SOURCE, no_cache=True).compile().code


def test_a_fatbin_has_the_types_that_its_cubins_agree_on():
    ours = program(SOURCE).compile().code
    assert ObjectCode.from_fatbin(fatbin(ours, ours))._signature("k", (8, 4)).parameters == EXPECTED
    for rival in (program(OTHER).compile().code, compile_cubin(OTHER)):
        assert ObjectCode.from_fatbin(fatbin(ours, rival))._signature("k", (8, 4)) is None


def test_nvfatbin_packs_a_cubin_with_its_types():
    nvfatbin = pytest.importorskip("cuda.bindings.nvfatbin")
    cubin, handle = program(SOURCE).compile().code, nvfatbin.create(["-compress=false"], 1)
    nvfatbin.add_cubin(handle, cubin, len(cubin), "90", "k")
    nvfatbin.get(handle, packed := bytearray(nvfatbin.size(handle)))
    nvfatbin.destroy(handle)
    assert ObjectCode.from_fatbin(packed)._signature("k", (8, 4)).parameters == EXPECTED


def test_a_damaged_or_newer_record_says_nothing():
    cubin = program(SOURCE).compile().code
    for old, new in [(b'"float32",3', b'"float64",3'), (b"types 1 ", b"types 2 "), (b".nv.info", b".nv.INFO")]:
        assert old in cubin
        assert ObjectCode.from_cubin(cubin.replace(old, new))._signature("k", (8, 4)) is None


def test_types_do_not_pass_to_another_kernel_of_the_same_name():
    from cuda.bindings import nvjitlink

    if nvjitlink.version() < (13, 0):
        pytest.skip("nvJitLink 12.4 lets nothing replace a weak kernel")
    weak = relocatable(SOURCE.replace("__global__", "__global__ __attribute__((weak))"))
    assert types(link(weak)) == EXPECTED
    foreign = linked_elsewhere(weak.code, relocatable(OTHER).code)
    assert types(ObjectCode.from_cubin(foreign)) is None
    assert types(link(weak, relocatable(OTHER))) is None
    with pytest.warns(RuntimeWarning, match="leaves out"):
        code = link(program(SOURCE).compile(), relocatable(OTHER))
    assert str(code.get_kernel("k").signature) == "k(double*, int)"


@pytest.mark.parametrize("is_extended", [False, True])
def test_a_section_is_added_under_either_numbering(is_extended):
    from cuda.core._code import images

    cubin = bytearray(compile_cubin(OTHER))
    table, count, names = struct.unpack_from("<40xQ12xHH", cubin)
    if is_extended and count:
        struct.pack_into("<HH", cubin, 60, 0, 0xFFFF)
        struct.pack_into("<QI", cubin, table + 32, count, names)
    grown = images.with_section(bytes(cubin), b".mine", b"data")
    assert images.added_section(grown, b".mine") == (b"data", images.section_contents(cubin))
    assert images.kernel_symbols(grown) == ["k"]
    segments_at, segments = struct.unpack_from("<32xQ16xH", grown)
    assert segments_at + 56 * segments == len(grown)
    assert struct.unpack_from("<I4xQ", grown, segments_at) == (6, segments_at)  # The segment of the table itself.


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "newest"])
@pytest.mark.parametrize("tool", [["cuobjdump", "-sass"], ["cuobjdump", "-elf"], ["nvdisasm"]], ids=" ".join)
def test_nvidias_tools_read_the_cubin(tool, arch, tmp_path):
    if not shutil.which(tool[0]):
        pytest.skip(f"needs {tool[0]}")
    arch = newest_arch() if arch == "newest" else arch
    (tmp_path / "k.cubin").write_bytes(program(SOURCE, arch=arch).compile().code)
    done = subprocess.run([*tool, tmp_path / "k.cubin"], capture_output=True, text=True, check=True)
    assert "error" not in done.stderr
    assert (".cuda_core.types" if "-elf" in tool else "FADD") in done.stdout
