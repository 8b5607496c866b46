import codecs
import io
import os
import shutil
import subprocess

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
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32-be": lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32-be"),
    "utf-32 unmarked": lambda text: text.encode("utf-32-le"),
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
    from cuda.core._compiler.headers.std_headers import FOLDER

    source = (
        "".join(f"#include <{name}>\n" for name in sorted(os.listdir(FOLDER)) if name != "cuda_core")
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
        ("__global__ void k(float* x) { *x = -INFINITY + FLT_MAX; }", "FLT_MAX needs #include <float.h>."),
        ("__global__ void k(uint32_t n) {}", "uint32_t needs #include <stdint.h>."),
        ("__global__ void k(const __grid_constant__ CUtensorMap m) {}", "CUtensorMap needs #include <cuda.h>."),
        ("#include <cfloat>\n__global__ void k(float* x, int half) { *x = FLT_MAX + half, absent; }", '"k.cu".'),
        ("__device__ float a = std::numeric_limits<float>::max();", "numeric_limits needs #include <limits>."),
        ("#include <unistd.h>", "is for host code, which only nvcc compiles."),
        ("#include <sys/time.h>", "is for host code, which only nvcc compiles."),
        ("#include <complex>", "Kernels have <cuda/std/complex>, whose names are in cuda::std."),
        ('#include "mine.h"', "Add yours with include_path or headers."),
        ("int a\udcd7b;", "Line 1 has the byte b'\\xd7' outside a literal. Save it as UTF-8."),
        ("#include <torch/extension.h>", "is for host code, which only nvcc compiles."),
        ("#include <iostream>", "is for host code, which only nvcc compiles."),
        ("kernels/softmax.cu", "use Program.from_file."),
        ('/* é\n */ auto a = "é";\nint\xa0b;', "Line 3 has '\\xa0': no-break space."),
        ("__device__ int a = \\ \n 1;", "Line 1 has '\\\\ ': a space after its final backslash."),
    ],
)
def test_an_error_ends_with_its_cause_where_the_log_hides_that(source, hint):
    from cuda.core import NVRTCError

    with pytest.raises(NVRTCError) as error:
        program(source, name="k.cu", compiler="nvrtc" if source.startswith("#include") else None).compile()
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


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("curand_kernel.h", 'pip install "cuda-toolkit[curand]=='),
        ("cublas_v2.h", "cuda-toolkit[cublas] wheel, is for host code"),
        ("cusolverDn.h", "cuda-toolkit[cusolver] wheel, is for host code"),
        ("cuda_fp16.h", "this package's cu1"),
    ],
)
def test_a_missing_header_of_cudas_is_traced_to_its_wheel(name, advice, monkeypatch):
    from cuda.core import NVRTCError
    from cuda.core._compiler import toolkit

    bare = toolkit.load("nvrtc")._replace(include_dirs=())
    monkeypatch.setattr(toolkit, "load", lambda _: bare)
    with pytest.raises(NVRTCError) as error:
        program(f"#include <{name}>", no_cache=True, compiler="nvrtc").compile()
    assert advice in str(error.value)
    assert ("extra" in str(error.value)) == (name == "cuda_fp16.h")


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Write a file below an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, text, form="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(SAVED_AS[form](text))

    return write


@pytest.mark.parametrize("form", ["byte-order mark", "utf-16", "cr", "latin-1"])
@pytest.mark.parametrize("route", ["<a.h>", '"lib/../lib/a.h"', '"link/a.h"', '"alias.h"', '"lib/b.h"'])
def test_pragma_once_holds_across_routes_however_the_header_was_saved(form, route, save):
    save("lib/a.h", "// é\n#pragma once\nenum { VALUE = 3 };\n", form)
    save("lib/b.h", '#include "a.h"')
    os.symlink("lib", "link")
    os.symlink("lib/a.h", "alias.h")
    source = f'#include "lib/a.h"\n#include {route}\n{STORE}'
    assert stored_value(program(source, include_path="lib").compile("ptx")) == 3


def test_marked_headers_of_one_name_stay_apart_and_keep_their_names_and_lines(save):
    save("config.h", "#pragma once\nenum { TOP = 1 };\n", "byte-order mark")
    for folder, number in (("a", 20), ("b", 300)):
        save(f"{folder}/config.h", f"#pragma once\nenum {{ {folder} = {number} }};\n#warning here\n", "utf-16")
        save(f"{folder}/lib.h", f'#pragma once\n#include "config.h"\nstruct In_{folder} {{}};')
    includes = "".join(f'#include "{name}"\n' for name in ("config.h", "a/lib.h", "b/lib.h", "b/../a/lib.h"))
    logs = io.StringIO()
    assert stored_value(program(f"{includes}#define VALUE TOP + a + b\n{STORE}").compile("ptx", logs=logs)) == 321
    assert [line.split(":")[0] for line in logs.getvalue().splitlines() if "directive" in line] == [
        "a/config.h(3)",
        "b/config.h(3)",
    ]


def test_a_marked_header_is_found_only_from_where_the_file_is(save):
    save("v.h", "#define BASE 1", "byte-order mark")
    save("lib/a.h", '#if __has_include("v.h")\n#define VALUE 0\n#else\n#define VALUE BASE + 1\n#endif')
    assert stored_value(program(f'#include "lib/a.h"\n{STORE}', pre_include="v.h").compile("ptx")) == 2


def test_a_marked_header_that_a_macro_names_is_explained(save):
    from cuda.core import NVRTCError

    save("v.h", "#define VALUE 1", "byte-order mark")
    with pytest.raises(NVRTCError, match="has a byte-order mark"):
        program('#define NAME "v.h"\n#include NAME').compile()


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("is_header", [False, True])
def test_bytes_that_are_not_utf_8_reach_the_compiler_unchanged(mark, is_header, tmp_path):
    text = mark + b'// \xe9\xff\n__device__ char text[] = "\xc3\xa9\xff1" R"x(\xe9\xff)x";\n'
    (tmp_path / "v.h").write_bytes(text)
    (tmp_path / "k.cu").write_bytes(b'#include "v.h"' if is_header else text)
    code = Program.from_file(tmp_path / "k.cu", options={"arch": ARCH}).compile("ptx").code
    assert b"{195, 169, 255, 49, 233, 255" in code


def test_from_file_follows_a_link_before_it_goes_up(save):
    save("real/inner/unused.h", "")
    save("real/k.cu", f"#define VALUE 1\n{STORE}")
    save("k.cu", f"#define VALUE 2\n{STORE}")
    os.symlink("real/inner", "link")
    assert stored_value(Program.from_file("link/../k.cu", options={"arch": ARCH}).compile("ptx")) == 1


@pytest.mark.parametrize(
    ("own", "standard", "use"),
    [
        ("math.h", "cmath", "std::isnan(M_PI)"),
        ("math.h", "math.h", "M_E"),
        ("stdint.h", "cstdint", "std::uint8_t(1)"),
        ("limits.h", "limits.h", "SHRT_MAX"),
        ("array", "array", "std::array<int, 2>{}"),
    ],
)
def test_a_projects_header_may_share_its_name_with_a_standard_one(own, standard, use, save):
    save(f"lib/{own}", "#define VALUE 4")
    save("lib/lib.h", f'#include "{own}"')
    source = f'#include "lib/lib.h"\n#include <{standard}>\n__device__ int size = sizeof({use});\n{STORE}'
    assert stored_value(program(source).compile("ptx")) == 4


def test_cmath_does_not_need_the_name_math_h(save):
    save("lib/math.h", "#error unrelated")
    source = f"#include <cmath>\n#define VALUE sizeof(std::sqrt(M_PI))\n{STORE}"
    assert stored_value(program(source, include_path="lib").compile("ptx")) == 8


def test_algorithm_and_numeric_work():
    source = """#include <algorithm>\n#include <numeric>
    __device__ int sum() { int x[4]; std::iota(x, x + 4, 1); return std::accumulate(x, x + 4, std::max(5, 6)); }
    #define VALUE sum()\n"""
    assert stored_value(program(source + STORE).compile("ptx")) == 16


UNASKED = """
struct Pair { char a; uint b; };
static_assert(offsetof(Pair, b) == 4 && uint(-1) == UINT_MAX && ulong(-1) == ULONG_MAX && ushort(-1) == USHRT_MAX, "");
static_assert(INT_MIN == -2147483648LL && LLONG_MAX == 0x7fffffffffffffff && SCHAR_MIN == -128 && CHAR_BIT == 8, "");
static_assert(sizeof(int64_t) + sizeof(int8_t) + sizeof(ssize_t) + sizeof(std::size_t) == 25 && int8_t(-1) < 0, "");
static_assert(INFINITY > 1e308 && M_PI > 3.14159 && M_PI < 3.1416 && sizeof(NAN) == 4 && RAND_MAX == INT_MAX, "");
extern "C" __global__ void k(uint* n, float* x) { *x = *n ? std::exp(*x) : -HUGE_VALF; }
"""


@pytest.mark.parametrize("top", ["", "#include <stdlib.h>", "#include <cuda_fp16.h>\n#include <cstdint>"])
def test_names_that_nvcc_knows_unasked_are_known(top):
    assert program(top + UNASKED).compile().kernel_names == ["k"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_knows_every_name_that_is_supplied_and_agrees_on_it(tmp_path):
    from cuda.core._compiler.headers import std_headers

    checks = [
        f"static_assert(sizeof({name}) == sizeof({kind}) && ({name})-1 == ({kind})-1);"
        for name, kind in std_headers._TYPES.items()
    ]
    checks += [f"static_assert({name} == {value});" for name, value in std_headers._MACROS.items()]
    source = "\n".join([UNASKED, *checks])
    (tmp_path / "k.cu").write_text(source)
    subprocess.run(["nvcc", "-ptx", "k.cu"], cwd=tmp_path, check=True)
    assert program(source).compile().kernel_names == ["k"]


@pytest.mark.parametrize(
    "own",
    [
        "typedef unsigned long long uint;\n#define VALUE sizeof(uint)",
        "struct ushort { char bytes[8]; };\n#define VALUE sizeof(ushort)",
        "#include <stdlib.h>\nusing uint = double;\n#define VALUE sizeof(uint)",
        "#define INFINITY 8\n#define VALUE INFINITY",
        "#ifndef M_PI\n#define M_PI 8\n#endif\n#define VALUE M_PI",
        "enum { NAN = 8 };\n#define VALUE NAN",
        "constexpr int INT_MAX = 8;\n#define VALUE INT_MAX",
    ],
)
def test_a_sources_own_definition_of_such_a_name_stands_beside_supplied_ones(own):
    logs = io.StringIO()
    code = program(f"{own}\n{STORE}__device__ ulong supplied = CHAR_BIT;").compile("ptx", logs=logs)
    assert (stored_value(code), logs.getvalue()) == (8, "")


def test_such_names_work_in_name_expressions_and_through_the_handle():
    source = "template <class T> __global__ void fill(T* x) { *x = INT_MAX; }"
    assert program(source).compile("cubin", ["fill<uint>"]).kernel_names == ["fill<uint>"]
    with_handle = program(source)
    assert with_handle.handle
    assert with_handle.compile("cubin", ["fill<uint>"]).kernel_names == ["fill<uint>"]


def install(root, version, *headers):
    for name in headers:
        (root / "include" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "include" / name).touch()
    (root / "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {version}\n")
    return root / "include"


def test_headers_of_the_compilers_version_win_over_nearer_ones(tmp_path, monkeypatch):
    from cuda.core._compiler.headers import toolkit_headers

    runtime = "cuda_fp16.h", "cuda_runtime.h"
    wheels = install(tmp_path / "wheels", 11020, *runtime)
    system = install(tmp_path / "system", 11040, *runtime, "crt/mma.h", "cccl/cuda/std/version")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    library = str(tmp_path / "wheels/lib/libnvrtc.so")
    assert toolkit_headers.find(library, (11, 4), None) == (str(system), str(system / "cccl"))
    assert toolkit_headers.find(library, (11, 2), None) == (str(wheels), str(system / "cccl"), str(system))
    assert toolkit_headers.find(library, (10, 2), None) == ()


def test_damaged_bundled_headers_are_unpacked_again(cache_folder):
    from cuda.core._compiler import toolkit
    from cuda.core._compiler.headers import toolkit_headers

    compiler = toolkit.load("nvrtc")
    if compiler.version < (13, 3):
        pytest.skip("needs NVRTC 13.3")
    arguments = toolkit.bindings("nvrtc"), compiler.path, compiler.version
    header = f"{toolkit_headers._unpack_bundled(*arguments)[0]}/cuda_fp16.h"
    size = os.path.getsize(header)
    os.truncate(header, 10)
    toolkit_headers._unpack_bundled(*arguments)
    assert os.path.getsize(header) == size
