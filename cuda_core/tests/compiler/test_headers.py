import codecs
import os

import pytest

from compiler.samples import ARCH, STORE, program, stored_value
from cuda.core import Program

pytestmark = pytest.mark.extension

SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: text.encode("latin-1"),
    "final nul": lambda text: text.encode() + b"\0",
}


def test_cudas_headers_need_no_include_path():
    headers = "cuda_fp16.h cuda_bf16.h cuda_runtime.h cooperative_groups.h mma.h cuda/std/array"
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    source += "__global__ void k(__half* x) { *x = cooperative_groups::this_thread_block().size(); }"
    assert program(source).compile().kernel_names == ["k"]


def test_standard_headers_work():
    from cuda.core._compiler.std_headers import STD_HEADERS

    source = (
        "".join(f"#include <{name}>\n" for name in STD_HEADERS)
        + """
        struct Pair { int32_t a; std::uint8_t b; };
        static_assert(offsetof(Pair, b) == 4 && sizeof(uintptr_t) == 8 && INT_MAX == INT32_MAX, "");
        static_assert(FLT_MAX == std::numeric_limits<float>::max(), "");
        static_assert(DBL_MIN == std::numeric_limits<double>::min(), "");
        static_assert(FLT_EPSILON == std::numeric_limits<float>::epsilon() && std::is_same<std::size_t, size_t>(), "");
        static_assert(INFINITY > DBL_MAX && M_PI > 3.1415 && M_PI < 3.1416, "");
        static_assert(sizeof(CUtensorMap) == 128 && alignof(CUtensorMap) == 128 && CUDA_VERSION >= 12000, "");
        #define VALUE std::get<1>(std::make_tuple(1, std::min(7, 9))) * sizeof(std::sqrt(1.0f))
    """
    )
    assert stored_value(program(source + STORE).compile("ptx")) == 28


def test_using_namespace_std_leaves_math_unambiguous():
    source = (
        "#include <cmath>\n#include <cstdint>\nusing namespace std;\n#define VALUE uint8_t(sizeof(sqrt(abs(-81.0))))\n"
    )
    assert stored_value(program(source + STORE).compile("ptx")) == 8


@pytest.mark.parametrize("name", ["cuda_fp16.h", "stdint.h"])
def test_the_users_include_path_comes_first(name, tmp_path):
    (tmp_path / name).write_text("#define VALUE 5\n")
    assert stored_value(program(f"#include <{name}>\n{STORE}", include_path=tmp_path).compile("ptx")) == 5


def test_headers_in_memory_include_their_neighbours():
    headers = {"lib/a.h": '\ufeff#include "b.h"\r\n', "lib/b.h": "#include <stdint.h>\n#define VALUE INT8_MAX"}
    assert stored_value(program(f"#include <lib/a.h>\n{STORE}", headers=headers).compile("ptx")) == 127


def test_a_missing_header_says_where_it_was_looked_for(tmp_path):
    from cuda.core import NVRTCError

    with pytest.raises(NVRTCError, match=f"(?s)absent.h.*looked for in {tmp_path}"):
        program('#include "absent.h"', include_path=tmp_path).compile()


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("__global__ void k(half* x) {}", "half needs #include <cuda_fp16.h>."),
        ("__global__ void k(float* x) { *x = -INFINITY; }", "INFINITY needs #include <math.h>."),
        ("__global__ void k(uint32_t n) {}", "uint32_t needs #include <stdint.h>."),
        ("__global__ void k(const __grid_constant__ CUtensorMap m) {}", "CUtensorMap needs #include <cuda.h>."),
        ("#include <cfloat>\n__global__ void k(float* x, int half) { *x = FLT_MAX + half, absent; }", '"k.cu".'),
        ("__device__ float a = std::numeric_limits<float>::max();", "numeric_limits needs #include <limits>."),
        ("__global__ void k(float* x) { *x = std::exp(*x); }", "std::exp needs #include <cmath>."),
        ("#include <torch/extension.h>", "Give only the kernels here, and launch them from Python."),
        ("#include <iostream>", "Give only the kernels here, and launch them from Python."),
        ("kernels/softmax.cu", "use Program.from_file."),
        ('/* é\n */ auto a = "é";\nint\xa0b;', "Line 3 has '\\xa0': no-break space."),
        ("__device__ int a = \\ \n 1;", "Line 1 has '\\\\ ': a space after its final backslash."),
    ],
)
def test_an_error_ends_with_its_cause_where_the_log_hides_that(source, hint):
    from cuda.core import NVRTCError

    with pytest.raises(NVRTCError) as error:
        program(source, name="k.cu").compile()
    assert str(error.value).endswith(hint)


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_compile_alike_however_they_were_saved(form, tmp_path):
    folder = tmp_path / "mes données"
    (folder / "lib").mkdir(parents=True)
    files = {
        "noyau é.cu": f'// größe\n#include "lib/a.h"\n{STORE}',
        "lib/a.h": '// ÿ\n#pragma once\n#include "math.h"\n#define VALUE (BASE + \\\n 2)\n',
        "lib/math.h": "/* é */\n#define BASE 40\n",
    }
    for name, text in files.items():
        (folder / name).write_bytes(SAVED_AS[form](text))
    code = Program.from_file(folder / "noyau é.cu", options={"arch": ARCH}).compile("ptx")
    assert code.code == program(STORE, define_macro="VALUE=42").compile("ptx").code
    assert code.name == str(folder / "noyau é.cu")


@pytest.mark.parametrize("form", SAVED_AS)
def test_ptx_files_compile_alike_however_they_were_saved(form, tmp_path):
    text = program(STORE, define_macro="VALUE=1").compile("ptx").code.decode().rstrip("\0")
    (tmp_path / "k.ptx").write_bytes(SAVED_AS[form](f"// größe\n{text}"))
    code = Program.from_file(tmp_path / "k.ptx", options={"arch": ARCH}).compile()
    assert code.code == program(text, "ptx").compile().code


def test_from_file_finds_neighbours_under_another_name_and_leaves_the_options_alone(tmp_path):
    from cuda.core import ProgramOptions

    (tmp_path / "k.cu").write_text(f'#include "v.h"\n{STORE}')
    (tmp_path / "v.h").write_text("#define VALUE 8")
    options = ProgramOptions(name="mine", arch=ARCH)
    code = Program.from_file(tmp_path / "k.cu", options=options).compile("ptx")
    assert (stored_value(code), code.name, options.include_path) == (8, "mine", None)


def test_a_binary_file_is_refused_by_name(tmp_path):
    (tmp_path / "k.cu").write_bytes(program("").compile().code)
    with pytest.raises(ValueError, match=r"k\.cu"):
        Program.from_file(tmp_path / "k.cu", options={"arch": ARCH})


def install(root, version, *headers):
    for name in headers:
        (root / "include" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "include" / name).touch()
    (root / "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {version}\n")
    return root / "include"


def test_headers_of_the_compilers_version_win_over_nearer_ones(tmp_path, monkeypatch):
    from cuda.core._compiler import toolkit_headers

    runtime = "cuda_fp16.h", "cuda_runtime.h"
    wheels = install(tmp_path / "wheels", 11020, *runtime)
    system = install(tmp_path / "system", 11040, *runtime, "crt/mma.h", "cccl/cuda/std/version")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    library = str(tmp_path / "wheels/lib/libnvrtc.so")
    assert toolkit_headers.find(library, (11, 4), None) == (str(system), str(system / "cccl"))
    assert toolkit_headers.find(library, (11, 2), None) == (str(wheels), str(system / "cccl"), str(system))
    assert toolkit_headers.find(library, (10, 2), None) == ()


def test_damaged_bundled_headers_are_unpacked_again(cache_folder):
    from cuda.core._compiler import toolkit, toolkit_headers

    compiler = toolkit.load("nvrtc")
    if compiler.version < (13, 3):
        pytest.skip("needs NVRTC 13.3")
    arguments = toolkit.bindings("nvrtc"), compiler.path, compiler.version
    header = f"{toolkit_headers._unpack_bundled(*arguments)[0]}/cuda_fp16.h"
    size = os.path.getsize(header)
    os.truncate(header, 10)
    toolkit_headers._unpack_bundled(*arguments)
    assert os.path.getsize(header) == size
