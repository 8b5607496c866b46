import io
import pickle

import pytest

from compiler.samples import SCALE, link, newest_arch, program
from cuda.core import Linker, ObjectCode

pytestmark = pytest.mark.extension
mangling = pytest.importorskip("cuda.core._code.mangling")

PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuComplex.h>
#include <cuda/std/array>
#include <cuda/std/complex>
#include <cuda/std/cstddef>
namespace n {
struct Pair { int a, b; };
enum class Mode : unsigned short {};
struct float3 { short x; float y; };
template <class T> struct complex { T re; int im; };
}
template <class T, int N> struct Array { T items[N]; };
struct Point { float x, y, z; };
struct Nested { float3 a; float b[2][2]; const Point c; };
struct Halves { half a, b, c; };
struct Mixed { float a; int b; };
struct alignas(16) Padded { float x, y, z; };
union Either { float f; int i; };
struct HoldsUnion { union { float f; int i; }; };
struct Bits { int a : 20, b : 20; };
struct FullBits { int a : 16, b : 16; };
struct Greedy { template <class T> __device__ Greedy(T&&) {} int i; };
struct HoldsGreedy { Greedy g; };
struct Built { __device__ Built(float, float) {} int a, b; };
struct Refers { const double& r; };
struct Span { float* data; };
struct Flags { bool a, b; };
struct Incomplete;
"""
# As declared, then as spelt back, kind, scalar, lanes and is_complex.
VALUES = [
    ("bool", "bool", "bool", "bool", 1, False),
    ("char", "char", "integer", None, 0, False),
    ("int", "int", "integer", "int32", 1, False),
    ("size_t", "unsigned long", "integer", "uint64", 1, False),
    ("const short", "short", "integer", "int16", 1, False),
    ("char16_t", "char16_t", "integer", "uint16", 1, False),
    ("unsigned __int128", "unsigned __int128", "integer", "uint128", 1, False),
    ("float", "float", "float32", "float32", 1, False),
    ("double", "double", "float64", "float64", 1, False),
    ("long double", "long double", "float64", None, 0, False),
    ("half", "__half", "float16", "float16", 1, False),
    ("nv_bfloat16", "__nv_bfloat16", "bfloat16", "bfloat16", 1, False),
    ("__nv_fp8x4_e5m2", "__nv_fp8x4_e5m2", "record", "float8_e5m2", 4, False),
    ("n::Mode", "n::Mode", "integer", "uint16", 1, False),
    ("uchar4", "uchar4", "record", "uint8", 4, False),
    ("dim3", "dim3", "record", "uint32", 3, False),
    ("__half2_raw", "__half2_raw", "record", "float16", 2, False),
    ("cuFloatComplex", "float2", "record", "float32", 2, False),
    ("cuda::std::complex<half>", "cuda::std::complex<__half>", "record", "float16", 2, True),
    ("Point", "Point", "record", "float32", 3, False),
    ("Array<n::Pair, 3>", "Array<n::Pair, 3>", "record", "int32", 6, False),
    ("cuda::std::array<double, 5>", "cuda::std::array<double, 5>", "record", "float64", 5, False),
    ("n::float3", "n::float3", "record", None, 0, False),
]
# As declared, then pointee, is_const, scalar, lanes, is_complex, pointee_size and pointee_alignment.
POINTERS = [
    ("const float* __restrict__", "float32", True, "float32", 1, False, 4, 4),
    ("volatile long long*", "int64", False, "int64", 1, False, 8, 8),
    ("int&", "int32", False, "int32", 1, False, 4, 4),
    ("n::Mode*", "uint16", False, "uint16", 1, False, 2, 2),
    ("char*", None, False, None, 0, False, 1, 1),
    ("cuda::std::byte*", None, False, None, 0, False, 1, 1),
    ("const void*", None, True, None, 0, False, 0, 0),
    ("Incomplete*", None, False, None, 0, False, 0, 0),
    ("int (*)(n::Pair)", None, True, None, 0, False, 0, 0),
    ("float* const*", None, True, "uint64", 1, False, 8, 8),
    ("const float**", None, False, "uint64", 1, False, 8, 8),
    ("const double (*)[2][3]", "float64", True, "float64", 6, False, 48, 8),
    ("float4*", "float32", False, "float32", 4, False, 16, 16),
    ("half2*", "float16", False, "float16", 2, False, 4, 4),
    ("__nv_fp8_e4m3*", "float8_e4m3fn", False, "float8_e4m3fn", 1, False, 1, 1),
    ("cuda::std::complex<float>*", "complex64", False, "float32", 2, True, 8, 8),
    ("n::complex<float>*", None, False, None, 0, False, 8, 4),
    ("const Point*", None, True, "float32", 3, False, 12, 4),
    ("Point (*)[2]", None, False, "float32", 6, False, 24, 4),
    ("Nested*", None, False, "float32", 10, False, 40, 4),
    ("Halves*", None, False, "float16", 3, False, 6, 2),
    ("Array<float, 64>*", None, False, "float32", 64, False, 256, 4),
    ("Array<float, 100000>*", None, False, None, 0, False, 400000, 4),
    ("Padded*", None, False, None, 0, False, 16, 16),
    ("Span*", None, False, None, 0, False, 8, 8),
    ("Flags*", None, False, "bool", 2, False, 2, 1),
    ("Refers*", None, False, None, 0, False, 8, 8),
    *((f"{name}*", None, False, None, 0, False, 8, 4) for name in ("Mixed", "Bits", "Built")),
    *((f"{name}*", None, False, None, 0, False, 4, 4) for name in ("Either", "HoldsUnion", "FullBits", "HoldsGreedy")),
]
POINT = "struct P { float x, y, z; };\n"
BY_MACRO = f'{POINT}#define KERNEL(name) extern "C" __global__ void name(P*, float) {{}}\n'


@pytest.fixture
def arch(device):
    return f"sm_{device.arch}"


def parameters(code, name="k"):
    signature = code.get_kernel(name).signature
    assert not signature.is_partial
    return signature.parameters


def knows_points(code, name="k"):
    """Whether all is known of a kernel that takes `(P*, float)`."""
    points, by = parameters(code, name)
    return (points[1:9], by.kind) == (("pointer", None, False, "float32", 3, False, 12, 4), "float32")


MEMBERS = {
    "struct T { float a; int b; };": "0 float32 4 int32",
    "struct T { float a; float2 b; double c; };": "0 float32 8 float32 12 float32 16 float64",
    "struct T { const half* p; n::Mode m; char c; bool b[2]; };": "0 uint64 8 uint16 11 bool 12 bool",
    "struct T { Mixed inner[2]; Either e; short s; };": "0 float32 4 int32 8 float32 12 int32 20 int16",
    "struct T { cuda::std::complex<float> z; int n = 3; };": "8 int32",
    "struct T : Mixed {};": "0 float32 4 int32",
    "using T = Padded;": "0 float32",
    "using T = Array<float, 100>;": "0 float32",
    "struct T { short a; alignas(8) int b; float c; };": "0 int16",
    "\n#pragma pack(1)\nstruct T { int a; double b; };": "0 int32",
    "struct E {}; struct T : E { char c; int n; };": "",
    "struct T { int n; float x; __device__ ~T() {} };": "",
    "using T = Built;": "",
    "using T = Either;": "",
}


@pytest.mark.parametrize("declaration", MEMBERS)
def test_a_structs_members_are_known_where_their_offsets_are_certain(arch, declaration):
    code = program(f"{PRELUDE}{declaration}\n__global__ void k(T*, int, const T*) {{}}", arch=arch).compile()
    found = [" ".join(f"{offset} {name}" for offset, name in each.members) for each in parameters(code)]
    assert found == [MEMBERS[declaration], "", MEMBERS[declaration]]


@pytest.mark.parametrize(
    "source",
    [
        "__device__ void k(int) {{}}\n{}",
        "template <class T> __device__ void k(T) {{}}\n{}",
        "namespace m {{ __device__ void k(int) {{}}\n{} }}",
        "{}\n#define k other",
        "#define bool int\n#define true 1\n{}",
        "#define const\n{}",
    ],
)
def test_neither_a_namesake_nor_a_macro_hides_a_c_kernels_types(arch, source):
    assert knows_points(
        program(POINT + source.format('extern "C" __global__ void k(P*, float) {}'), arch=arch).compile()
    )


@pytest.mark.parametrize("target", ["cubin", "ltoir"])
def test_a_source_that_relies_on_supplied_names_has_its_types(arch, target):
    source = f"{BY_MACRO}__device__ uint count;\nKERNEL(k)"
    code = program(source, arch=arch).compile(target)
    options = {"arch": arch, "link_time_optimization": True}
    assert knows_points(code if target == "cubin" else Linker(code, options=options).link("cubin"))


def test_every_kind_of_parameter_is_known_after_one_run(arch, compiles):
    declared = ", ".join(row[0] for row in [*VALUES, *POINTERS])
    source = f"""{PRELUDE}__global__ void cxx({declared}) {{}}
        extern "C" __global__ void c({declared}) {{}}
        template <int> __global__ void generic({declared}) {{}}"""
    code = program(source, arch=arch, device_int128=True).compile("cubin", ["generic<1>"])
    for name in ("cxx", "c", "generic<1>"):
        found = parameters(code, name)
        assert [(*each[:2], *each[4:7]) for each in found[: len(VALUES)]] == [row[1:] for row in VALUES]
        assert [each[1:9] for each in found[len(VALUES) :]] == [("pointer", *row[1:]) for row in POINTERS]
    assert len(compiles) == 1


def test_the_table_of_cudas_types_agrees_with_the_compiler(arch):
    from cuda.core._code.elements import ELEMENTS
    from cuda.core._compiler import toolkit

    newer = () if toolkit.load("nvrtc").version >= (13, 0) else ("6a", "2a", "e8m0")
    absent = ("std::", "thrust::", "cuda::complex", "char8_t")
    table = {name: each for name, each in ELEMENTS.items() if not name.startswith(absent) and not name.endswith(newer)}
    checks = [
        f'static_assert(sizeof({n}) == {e.size} && alignof({n}) == {e.alignment}, "{n}");' for n, e in table.items()
    ]
    source = f"{PRELUDE}{''.join(checks)} __global__ void k({', '.join(f'{name}*' for name in table)}) {{}}"
    found = parameters(program(source, arch=arch, device_int128=True).compile())
    assert [each[4:7] for each in found] == [(each.scalar, each.lanes, each.is_complex) for each in table.values()]


@pytest.mark.parametrize(
    ("source", "runs"),
    [
        ("__global__ void k(P*, float);\n__global__ void k(P* p, float) { if (p) { p->x = '}'; } }", 1),
        ('extern "C" __global__ void __launch_bounds__((1 + 1) * 32, 2) k(P*, float) {}', 1),
        ('extern "C" {\n__device__ int f() { return 1; }\n__global__ void k(P*, float) {}\n}', 1),
        ('#define NAME k\nextern "C" __global__ void NAME(P*, float) {}', 1),
        ('#if 0\nextern "C" __global__ void no(int) {}\n#endif\nextern "C" __global__\nvoid k(P*, float) {} // \\', 1),
        ('namespace a::b { inline namespace c { extern "C" __global__ void k(P*, float) {} } }', 1),
        ("#define T 1\n#define type 2\n__global__ void k(P*, float) {}", 1),
        ("#define int long long\n__global__ void k(P*, float) {}", 3),
        ('#define K(name) extern "C" __global__ void name(P*, float) {}\nK(k) K(other)', 2),
        ("#include <kernels.h>", 2),
        ("static __global__ void k(P*, float) {}", 2),
        ("namespace { namespace n { __global__ void k(P*, float) {} } }", 2),
        ("enum E { e }; template <E, class> __global__ void k(P*, float) {}\n"
         "template __global__ void k<e, volatile int&>(P*, float);", 2),
        ("struct S { using type = P; }; template <class T> __global__ void k(typename T::type*, float) {}\n"
         "template __global__ void k<S>(P*, float);", 2),
        ("template <int N> __global__ void k(decltype((P*)0 + N), float) {}\n"
         "template __global__ void k<1>(P*, float);", 2),
        ('#define K namespace n { namespace m { extern "C" __global__ void k(P*, float) {} } }\nK', 4),
    ],
)  # fmt: skip
@pytest.mark.parametrize("target", ["cubin", "ltoir"])
def test_a_kernel_has_its_types_however_it_is_declared(source, runs, target, arch, compiles):
    headers = {"kernels.h": 'extern "C" __global__ void k(P*, float) {}'} if "kernels.h" in source else None
    code = program(POINT + source, arch=arch, headers=headers).compile(target)
    if target == "cubin":
        assert len(compiles) == runs
    else:
        code = link(code, arch=arch, link_time_optimization=True)
    compiles.clear()
    assert knows_points(code)
    assert not compiles


def test_overloads_each_have_their_own_types(arch, compiles):
    source = f"{POINT}__global__ void k(P*, float) {{}} __global__ void k(volatile P*, double, int P::*) {{}}"
    code = program(source, arch=arch).compile()
    assert knows_points(code, "_Z1kP1Pf")
    assert [each.pointee_size for each in parameters(code, "_Z1kPV1PdMS_i")] == [12, 0, 0]
    assert len(compiles) == 2


@pytest.mark.parametrize("target", ["cubin", "ltoir"])
def test_usual_kernels_cost_one_run(target, compiles):
    source = f"""{POINT}{SCALE} __global__ void k(P*) {{}}
        struct S {{ using type = P; }};
        template <class T> __global__ void alias(typename T::type*) {{}}
        __device__ int counter;"""
    program(source).compile(target, ["alias<S>", "&counter"])
    assert len(compiles) == 1


def test_a_c_kernel_in_a_namespace_does_not_take_a_namesakes_types(arch):
    source = '#define K namespace n { extern "C" __global__ void k(int*) {} }\nK\n__global__ void k(float*) {}'
    assert parameters(program(source, arch=arch).compile())[0].pointee == "int32"


def test_a_type_in_an_unnamed_namespace_is_not_taken_for_cudas(arch):
    source = "namespace { struct __half2 { short a, b; }; } __global__ void k(__half2*) {}"
    assert parameters(program(source, arch=arch).compile())[0][2:9] == (None, False, "int16", 2, False, 4, 2)


def test_a_macro_for_a_keyword_does_not_mislead(arch):
    source = f"#define float double\n{POINT}__global__ void k(P*) {{}}"
    assert parameters(program(source, arch=arch).compile())[0][4:6] == ("float64", 3)


def test_a_type_with_no_spelling_costs_the_others_nothing(arch):
    source = (
        'struct S { struct { float x, y; } inner; }; extern "C" __global__ void k(decltype(S::inner)*, int*, float) {}'
    )
    signature = program(source, arch=arch).compile().get_kernel("k").signature
    assert str(signature) == "k(<pointer>, int*, float)"
    assert [each[4:6] for each in signature.parameters] == [("float32", 2), ("int32", 1), ("float32", 1)]


def test_a_pointee_that_cannot_be_instantiated_is_left_unmeasured(arch):
    source = f"""{BY_MACRO} template <class T> struct Never {{ typename T::absent member; }};
        extern "C" __global__ void odd(Never<int>*, P*) {{}}
        extern "C" __global__ void odder(P*, const Never<int>*) {{}}
        KERNEL(k)"""
    code = program(source, arch=arch).compile(logs=(logs := io.StringIO()))
    assert [each.pointee_size for name in ("odd", "odder") for each in parameters(code, name)] == [0, 12, 12, 0]
    assert knows_points(code)
    assert not logs.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {"no_cache": True},
        {"std": "c++03"},
        {"std": "c++11"},
        {"std": "c++20"},
        {"debug": True},
        "time",
        "handle",
        "pch",
    ],
)
@pytest.mark.parametrize("declaration", ["KERNEL(k)", 'extern "C" __global__ void k(P*, float) {}'])
def test_no_way_of_compiling_loses_the_types(options, declaration, arch, tmp_path):
    from cuda.core._compiler import toolkit

    source = BY_MACRO + declaration
    if options == "time":
        source += "\n__device__ char when[] = __TIME__;\n#define HEADER <stddef.h>\n#include HEADER"
    if options == "pch":
        if toolkit.load("nvrtc").version < (12, 8):
            pytest.skip("needs precompiled headers")
        options = {"create_pch": str(tmp_path / "k.pch")}
    made = program(source, arch=arch, **(options if isinstance(options, dict) else {}))
    assert options != "handle" or int(made.handle)
    assert knows_points(made.compile())


def test_editing_a_header_after_the_compile_loses_nothing(arch, tmp_path):
    (tmp_path / "k.h").write_text(BY_MACRO)
    code = program("#include <k.h>\nKERNEL(k)", arch=arch, include_path=tmp_path).compile()
    (tmp_path / "k.h").write_text("#error")
    assert knows_points(pickle.loads(pickle.dumps(code)))


@pytest.mark.parametrize(
    "options",
    [{}, {"debug": True}, {"lineinfo": True}, {"relocatable_device_code": True}, {"std": "c++03"}, "newest"],
)
@pytest.mark.parametrize(
    "more",
    [
        "",
        "__device__ void scale(int) {}",
        "#define API static\nAPI __global__ void unused(P*) {}",
        "template <class T> struct Lazy { T a; virtual __device__ void f() {} }; __global__ void lazy(Lazy<P>*) {}",
        "template <class T> struct Warns { char a[sizeof(T(1) << 40)]; }; __global__ void warns(Warns<int>*) {}",
    ],
)
def test_learning_types_changes_neither_the_code_nor_the_log(options, more):
    source = f"""{POINT}{SCALE}namespace n {{ __global__ void k(P* p) {{ int idle; p->x = 1; }} }}
        template <class T> __global__ void fill(T* out) {{ *out = T(); }}
        template __global__ void fill<int>(int*);
        {more}"""
    results, options = [], {"arch": newest_arch()} if options == "newest" else options
    for untouched in (False, True):
        made, logs = program(source, **options), io.StringIO()
        assert not untouched or int(made.handle)  # Which compiles the source alone.
        results.append((made.compile("ptx", ["fill<P>"], logs).code, logs.getvalue()))
    assert results[0] == results[1]


@pytest.mark.parametrize("end", ["{", "{} inline", "{} template <class T>", "{} namespace n {"])
def test_an_error_at_the_end_of_the_source_stays_the_users(end):
    with pytest.raises(Exception, match="expected") as caught:
        program(f'extern "C" __global__ void k(float*) {end}').compile()
    assert "probe" not in str(caught.value)


def test_templates_are_spelt_out(arch):
    source = """
        struct Traits { using Item = const float; };
        template <class T, int N> struct Array { T items[N]; };
        template <class T, int N, class... U> __global__ void pack(const T*, Array<T, N>, U*...) {}
        template <class T> __global__ void alias(typename T::Item*) {}
        template <int N> __global__ void sum(Array<char, N + 1>, float) {}
    """
    code = program(source, arch=arch).compile("cubin", ["pack<float,2,int,Traits>", "alias<Traits>", "&sum<1>"])
    assert [str(code.get_kernel(name).signature) for name in ("pack", "alias", "sum")] == [
        "pack<float, 2, int, Traits>(const float*, Array<float, 2>, int*, Traits*)",
        "alias<Traits>(const float*)",
        "sum<1>(Array<char, 2>, float)",
    ]


def test_a_cubin_from_elsewhere_gives_what_its_names_tell(arch):
    from support import compile_cubin

    source = f"{POINT}__global__ void k(size_t, float3, const double2 (*)[3], P*) {{}}"
    assert [each[1:9] for each in parameters(ObjectCode.from_cubin(compile_cubin(source)))] == [
        ("integer", None, True, "uint64", 1, False, 0, 0),
        ("record", None, True, "float32", 3, False, 0, 0),
        ("pointer", "float64", True, "float64", 6, False, 48, 16),
        ("pointer", None, False, None, 0, False, 0, 0),
    ]


@pytest.mark.parametrize(
    "scope", ["St", "N6thrust20THRUST_200500_900_NS", "N6thrust15_V_300000_SM_90", "N4cuda3std3__4"]
)
def test_each_librarys_complex_is_known_by_name(scope):
    symbol = f"_Z1kP{scope}7complexIdE{'E' * scope.startswith('N')}"
    (pointer,) = ObjectCode.from_cubin(b"unused")._signature(symbol, (8,)).parameters
    assert pointer[2:8] == ("complex128", False, "float64", 2, True, 16)


@pytest.mark.parametrize(
    ("symbol", "sizes"),
    [
        ("_Z1kfPf", (4, 8, 8)),
        ("_Z1kfPf", (8, 8)),
        ("_Z1k5ArrayIdLi1E1C7mutable7alignedE", (8, 8, 8, 8, 8, 8, 8)),
        ("_ZN8__main__1kB2v1B4abcdEfx", (4, 8)),
        ("scale", (4, 8)),
    ],
)
def test_a_name_that_may_lie_is_not_believed(symbol, sizes):
    assert ObjectCode.from_cubin(b"unused")._signature(symbol, sizes) is None


def test_ptx_from_elsewhere_gives_only_what_it_proves():
    text = b""".version 8.0
        // .entry k(.param .f32 a)
        .visible .entry _Z1kifd(.param .f32 a, .param .u32 b, /* , */ .param .b64 c) { ret; }
        .entry k(.param .u64 .ptr .global .align 4 a, .param .align 8 .b8 b[16], .param .f64 c) { ret; }
        .entry bare { ret; }"""
    code = ObjectCode.from_ptx(text)
    assert [each.kind for each in code._signature("_Z1kifd", (4, 4, 8)).parameters] == [
        "float32",
        *["unknown"] * 2,
    ]
    assert str(code._signature("k", (8, 16, 8))) == "k(<pointer>, <16-byte record>, double)"
    assert code._signature("k", (8, 16, 4)) is None
    assert code.kernel_names == ["_Z1kifd", "bare", "k"]


def test_back_references_are_spelt_out():
    parameters = mangling.demangle("_Z1k1PIiiES_IS0_S0_ES_IS1_S1_E").parameters
    assert [each.spelling.count("int") for each in parameters] == [2, 4, 8]


BUILT_IN = "bool, char, signed char, unsigned short, int, unsigned, long, unsigned long long, float, double"


def test_built_in_types_are_learnt_without_measuring_them(compiles, monkeypatch):
    from cuda.core._compiler.probing import type_learning

    forms = ["{}", "{}*", "const {}* __restrict__", "volatile {}*", "const {}* const*"]
    lists = [", ".join(map(form.format, BUILT_IN.split(", ") + ["void"] * ("*" in form))) for form in forms]
    source = "".join(
        f'extern "C" __global__ void k{n}({each}) {{}}\n' for n, each in enumerate([*lists, "void", "size_t n"])
    )
    with monkeypatch.context() as patch:
        patch.delattr(type_learning, "Probe")
        unmeasured = program(source, no_cache=True).compile()
    monkeypatch.setattr(type_learning, "ShortProbe", lambda guesses: type_learning.Probe([], guesses))
    measured = program(source, no_cache=True).compile()
    assert len(compiles) == 2
    assert all(known.answer for known in measured._kernel_facts().values())
    assert unmeasured.code == measured.code


@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("name", ["uint32_t", "int"])
def test_a_typedef_that_looks_built_in_keeps_its_alignment(alignment, name):
    source = f"""
        typedef unsigned __attribute__((aligned({alignment}))) uint32_t;
        {"#define int uint32_t" if name == "int" else ""}
        extern "C" __global__ void k({name}* words) {{}}"""
    (words,) = program(source).compile()._kernel_facts()["k"].answer.parameters
    assert words.pointee_alignment == alignment


def test_a_type_that_only_looks_built_in_is_measured():
    source = 'struct Point { float x, y, z; };\n#define int Point\nextern "C" __global__ void k(int* points) {}'
    (points,) = program(source).compile()._kernel_facts()["k"].answer.parameters
    assert (points.spelling, points.scalar, points.lanes, points.pointee_size) == ("Point*", "float32", 3, 12)
