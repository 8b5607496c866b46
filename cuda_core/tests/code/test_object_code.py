import pickle
import pickletools
from pathlib import Path

import pytest

from compiler.samples import SCALE, TEMPLATE, fatbin, link, newest_arch, program
from cuda.core import ObjectCode
from support import call, compile_cubin, driver, run_script

OVERLOADS = """
namespace a { __global__ void step(int) {} __global__ void only(int) {} }
namespace b { __global__ void step(float) {} }
__global__ void twin(int) {}
__global__ void twin(int, int) {}
__global__ void saxpy(float, const float*, float*) {}
"""


@pytest.fixture
def build(device):
    return lambda source, names=(), **options: program(source, arch=f"sm_{device.arch}", **options).compile(
        "cubin", names
    )


def test_it_cannot_be_constructed_directly():
    with pytest.raises(RuntimeError, match="from_"):
        ObjectCode()


@pytest.mark.keeps("library")
def test_it_loads_lazily_from_bytes_or_a_path(build, tmp_path):
    path, cubin = tmp_path / "mes données.cubin", build(SCALE).code
    from_path = ObjectCode.from_cubin(path, name="mine", symbol_mapping={"alias": b"scale"})
    assert (from_path.code, from_path.name, from_path.symbol_mapping) == (str(path), "mine", {"alias": b"scale"})
    path.write_bytes(cubin)
    assert from_path.get_kernel("alias").num_arguments == 2
    code = ObjectCode.from_cubin(cubin)
    assert code.get_kernel(b"scale").num_arguments == 2
    handle = int(code.handle)
    assert repr(code) == f"<ObjectCode handle={handle:#x} code_type='cubin'>"
    assert int(code.get_module())


@pytest.mark.extension
@pytest.mark.parametrize("loader", ["ltoir", "object", "library"])
def test_code_that_needs_linking_has_no_kernels(loader):
    with pytest.raises(RuntimeError, match=f'"{loader}" code must be linked'):
        getattr(ObjectCode, f"from_{loader}")(b"code").get_kernel("k")


@pytest.mark.extension
def test_ptx_can_be_given_as_text():
    assert ObjectCode.from_ptx(program(SCALE).compile("ptx").code.decode()).kernel_names == ["scale"]


def test_it_pickles_with_its_names(build):
    original = build(TEMPLATE, ["fill<int>"], name="mine")
    code = pickle.loads(pickle.dumps(original))
    assert (code.code, code.code_type, code.name) == (original.code, "cubin", "mine")
    assert code.get_kernel("fill<int>").num_arguments == 2


@pytest.mark.extension
def test_a_pickle_refers_to_the_public_name_alone():
    data = pickle.dumps(program(SCALE).compile(), protocol=2)
    assert [value for code, value, _ in pickletools.genops(data) if code.name == "GLOBAL"] == [
        "cuda.core ObjectCode",
        "_codecs encode",
    ]


@pytest.mark.extension
def test_format_1_pickles_still_open_and_later_ones_say_why_not():
    code = pickle.loads((Path(__file__).parent / "fixtures/object-code-1.pickle").read_bytes())
    assert (code.name, code.kernel_names) == ("golden", ["fill<int>", "made_k", "scale"])
    assert str(code._signature("scale", (4, 8))) == "scale(float, float*)"
    assert str(code._signature("made_k", (8,))) == "made_k(const double*)"
    with pytest.raises(ValueError, match="format 3"):
        code.__setstate__((3,))


@pytest.mark.extension
@pytest.mark.fake
def test_a_kernel_pickled_in_format_1_still_opens_with_its_types(device):
    kernel = pickle.loads((Path(__file__).parent / "fixtures/kernel-1.pickle").read_bytes())
    assert (kernel.name, str(kernel.signature)) == ("scale", "scale(float, float*)")


def golden(name):
    code = pickle.loads((Path(__file__).parent / f"fixtures/{name}.pickle").read_bytes())
    code = pickle.loads(pickle.dumps(code))
    if code.code_type != "ltoir":
        return code
    if pytest.importorskip("cuda.bindings.nvjitlink").version() < (13, 5):
        pytest.skip("nvJitLink cannot read LTO IR from a newer compiler")
    return link(code, link_time_optimization=True)


@pytest.mark.extension
@pytest.mark.fake
def test_format_1_lto_code_has_its_types_once_linked(device):
    code = golden("lto-1")
    assert [each.kind for each in code.get_kernel("made_k").signature.parameters] == ["float32", "pointer"]
    assert str(code.get_kernel("plain").signature) == "plain(P, float)"


@pytest.mark.extension
@pytest.mark.fake
@pytest.mark.parametrize("name", ["object-code-2", "lto-2"])
def test_format_2_pickles_open_with_their_types(name, device):
    points, by = golden(name).get_kernel("move").signature.parameters
    assert (points[:9], by.kind) == (("P*", "pointer", None, False, "float32", 3, False, 12, 4), "float32")


@pytest.mark.extension
def test_a_kernel_pickles_to_a_process_that_has_no_current_context(build):
    from cuda.core import Kernel

    kernel = build(TEMPLATE, ["fill<int>"]).get_kernel("fill<int>")
    script = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).signature)"
    assert run_script(script, pickle.dumps(kernel).hex()).stdout == "fill<int>(int*, int)\n"
    image = compile_cubin('extern "C" __global__ void k() {}')
    bare = call(driver.cuLibraryGetKernel, library := call(driver.cuLibraryLoadData, image, [], [], 0, [], [], 0), b"k")
    with pytest.raises(TypeError, match="bare handle"):
        pickle.dumps(Kernel.from_handle(bare))
    call(driver.cuLibraryUnload, library)


@pytest.mark.extension
def test_kernels_are_found_by_their_plain_names(build):
    code = build(OVERLOADS + TEMPLATE, ["fill<unsigned>"])
    assert code.kernel_names == ["_Z4twini", "_Z4twinii", "a::only", "a::step", "b::step", "fill<unsigned>", "saxpy"]
    assert len({int(code.get_kernel(name).handle) for name in code.kernel_names}) == 7
    for name, same in [("only", "a::only"), ("::saxpy", "saxpy"), ("fill", "fill< unsigned >")]:
        assert int(code.get_kernel(name).handle) == int(code.get_kernel(same).handle)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("saxpi", "Nearest: saxpy"),
        ("step", r"(?s)could mean 2 kernels.*b::step\(float\)"),
        ("twin", r"_Z4twinii: twin\(int, int\)"),
        ("fill<int>", "name_expressions"),
    ],
)
def test_a_name_that_finds_no_single_kernel_lists_candidates(name, advice, build):
    from cuda.core import CUDAError

    with pytest.raises(CUDAError, match=advice) as caught:
        build(OVERLOADS + TEMPLATE).get_kernel(name)
    assert caught.value.code == 500


@pytest.mark.extension
def test_variables_are_found_by_their_cxx_names(build):
    from cuda.core import CUDAError

    code = build("__device__ int counter; namespace a { __constant__ double table[4]; }")
    assert (code.get_global("counter").size, code.get_global("a::table").size) == (4, 32)
    with pytest.raises(CUDAError, match="no device variable named 'tabel'"):
        code.get_global("tabel")


@pytest.mark.extension
def test_unusable_code_says_why(device):
    from cuda.core import CUDAError

    with pytest.raises(CUDAError, match=r"FILE_NOT_FOUND.*absent\.cubin"):
        ObjectCode.from_cubin("absent.cubin").get_kernel("k")
    with pytest.raises(CUDAError, match=r"empty.*link_time_optimization"):
        program(SCALE, link_time_optimization=True).compile("cubin").get_kernel("scale")


@pytest.mark.extension
def test_a_truncated_cubin_never_reaches_the_driver():
    script = """
        from cuda.core import CUDAError, ObjectCode, Program
        cubin = Program("__global__ void k() {}").compile().code
        for size in range(4, len(cubin), 7):
            try:
                ObjectCode.from_cubin(cubin[:size]).get_kernel("k")
            except CUDAError as error:
                assert "truncated" in str(error) and error.code == 200, error
            else:
                raise SystemExit(f"{size} bytes loaded")
        ObjectCode.from_cubin(cubin).get_kernel("k")
    """
    run_script(script)


@pytest.mark.extension
def test_a_truncated_fatbin_is_refused():
    from cuda.core._code.images import prepare

    whole = fatbin(program(SCALE).compile().code)
    assert prepare(whole, "fatbin") == whole
    for damaged in [*(whole[:size] for size in range(4, len(whole), 5)), whole[:20] + bytes(12) + whole[32:]]:
        with pytest.raises(ValueError, match="corrupt"):
            prepare(damaged, "fatbin")
    with pytest.raises(ValueError, match="truncated"):
        prepare(fatbin(program(SCALE).compile().code[:-8]), "fatbin")


@pytest.mark.extension
@pytest.mark.parametrize(
    "arch", ["sm_75", "sm_90", *(pytest.param(f"sm_{n}", marks=pytest.mark.toolkit(12, 8)) for n in (100, 120))]
)
@pytest.mark.parametrize("options", [{}, {"relocatable_device_code": True, "debug": True}])
def test_large_memory_that_takes_no_room_in_the_file_passes_the_bounds_check(arch, options):
    source = """
        __device__ char zeros[1 << 24];
        __shared__ char outer[20000];
        __global__ void k(int i) {
            __shared__ char inner[20000];
            inner[i] = outer[i] = 1;
            zeros[i] = inner[0] + outer[0];
        }
    """
    assert program(source, arch=arch, **options).compile().kernel_names == ["k"]


@pytest.mark.extension
def test_asking_for_a_kernel_again_parses_nothing(device, monkeypatch):
    code = program("namespace n { __global__ void k(float* x) {} }").compile()
    first = code.get_kernel("k")
    assert str(first.signature) == "n::k(float*)"
    for name in ("images.kernel_symbols", "kernel_facts.signature"):
        monkeypatch.delattr(f"cuda.core._code.{name}")
    assert (code.get_kernel("k"), code.get_kernel("k").signature) == (first, first.signature)


@pytest.mark.extension
def test_a_name_that_is_not_utf_8_is_not_found(device):
    from cuda.core import CUDAError

    code = program(SCALE).compile()
    for find in (code.get_kernel, code.get_global):
        with pytest.raises(CUDAError, match="NOT_FOUND"):
            find(b"\xff")


@pytest.mark.extension
@pytest.mark.fake
def test_after_one_cpp_name_no_look_up_fails_in_the_driver(build, fake):
    code = build(OVERLOADS + 'extern "C" __global__ void only() {}')
    code.get_kernel("saxpy")
    fake.clear_calls()
    symbols = [code.get_kernel(name).name for name in ("a::step", "b::step", "only", "a::only")]
    assert symbols == ["_ZN1a4stepEi", "_ZN1b4stepEf", "only", "_ZN1a4onlyEi"]
    assert fake.calls().count("cuLibraryGetKernel") == 4


@pytest.mark.extension
@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "newest"])
def test_a_cubin_that_prints_names_those_functions_among_its_symbols(arch):
    from cuda.core._code import elf

    source = '__global__ void k(int x) { printf("%d", x); assert(x); }'
    _, names = elf.symbols(program(source, arch=newest_arch() if arch == "newest" else arch).compile().code)
    assert {b"vprintf", b"__assertfail"} <= set(names.split(b"\0"))


@pytest.mark.extension
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_pickles_it(protocol):
    code = pickle.loads(pickle.dumps(ObjectCode.from_ltoir(b"code", name="n"), protocol))
    code.symbol_mapping["a"] = "b"
    assert (code.code, code.code_type, code.name, code.symbol_mapping) == (b"code", "ltoir", "n", {})
