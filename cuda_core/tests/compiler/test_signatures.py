import io
import pickle

import pytest

from compiler.samples import SCALE, link, program
from cuda.core import ObjectCode

pytestmark = pytest.mark.extension
mangling = pytest.importorskip("cuda.core._compiler.mangling")

PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda/std/complex>
namespace n { struct Pair { int a, b; using Item = const float; }; enum class Mode : char {}; }
template <class T, int N> struct Array { T items[N]; };
"""
# As declared, size, as spelt back, kind, pointee, is_const.
PARAMETERS = [
    ("bool", 1, "bool", "bool", None, True),
    ("size_t", 8, "unsigned long", "integer", None, True),
    ("const short", 2, "short", "integer", None, True),
    ("float", 4, "float", "float32", None, True),
    ("double", 8, "double", "float64", None, True),
    ("half", 2, "__half", "float16", None, True),
    ("nv_bfloat16", 2, "__nv_bfloat16", "bfloat16", None, True),
    ("n::Mode", 1, "n::Mode", "integer", None, True),
    ("n::Pair", 8, "n::Pair", "record", None, True),
    ("Array<n::Pair, 3>", 24, "Array<n::Pair, 3>", "record", None, True),
    ("const float* __restrict__", 8, "const float*", "pointer", "float32", True),
    ("volatile long long*", 8, "long long*", "pointer", "int64", False),
    ("unsigned char*", 8, "unsigned char*", "pointer", "uint8", False),
    ("char*", 8, "char*", "pointer", None, False),
    ("const void*", 8, "const void*", "pointer", None, True),
    ("float4*", 8, "float4*", "pointer", None, False),
    ("const n::Pair*", 8, "const n::Pair*", "pointer", None, True),
    ("float* const*", 8, "float* const*", "pointer", None, True),
    ("const double (*)[2][3]", 8, "const double (*)[2][3]", "pointer", "float64", True),
    ("half*", 8, "__half*", "pointer", "float16", False),
    ("__nv_fp8_e4m3*", 8, "__nv_fp8_e4m3*", "pointer", "float8_e4m3fn", False),
    ("cuda::std::complex<float>*", 8, "cuda::std::complex<float>*", "pointer", "complex64", False),
    ("const cuda::std::complex<double>*", 8, "const cuda::std::complex<double>*", "pointer", "complex128", True),
    ("int (*)(n::Pair)", 8, "int (*)(n::Pair)", "pointer", None, False),
]
BY_MACRO = '#define KERNEL(name, T) extern "C" __global__ void name##_k(T value, const T* in) {}\n'


def symbol_of(code, name):
    from cuda.core._compiler import kernel_names

    return kernel_names.resolve(name, code._kernel_symbols(), code._lowered())


def spelt(code, name, sizes, pointees=False):
    signature = code._signature(symbol_of(code, name), sizes, pointees)
    return signature and str(signature)


def test_every_kind_of_parameter_is_known_after_one_pass(compiles):
    declared = ", ".join(row[0] for row in PARAMETERS)
    source = f'{PRELUDE}__global__ void cxx({declared}) {{}}\nextern "C" __global__ void c({declared}) {{}}'
    code = program(source).compile()
    for name in ("cxx", "c"):
        signature = code._signature(symbol_of(code, name), tuple(row[1] for row in PARAMETERS), False)
        assert [tuple(parameter) for parameter in signature.parameters] == [row[2:] for row in PARAMETERS]
        assert (signature.name, signature.is_partial) == (name, False)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "source",
    [
        'extern "C" __global__ void __launch_bounds__((1 + 1) * 32, 2) k(float*) {}',
        'extern "C" {\n__device__ int f() { return 1; }\n__global__ void k(float*) {}\n}',
        '#define NAME k\nextern "C" __global__ void NAME(float*) {}',
        '#if 0\nextern "C" __global__ void gone(int) {}\n#endif\nextern "C" __global__\nvoid k(float*) {} // end \\',
    ],
)
def test_usual_declarations_need_no_second_pass(source, compiles):
    assert spelt(program(source).compile(), "k", (8,), pointees=True) == "k(float*)"
    assert len(compiles) == 1


@pytest.mark.parametrize("options", [{}, {"debug": True}, {"relocatable_device_code": True}, {"std": "c++03"}])
@pytest.mark.parametrize("overload", ["", "__device__ void scale(int) {}"])
def test_learning_types_changes_neither_the_code_nor_the_log(options, overload):
    results = []
    for untouched in (False, True):
        source, logs = program(f"{SCALE}{overload}__global__ void k() {{ int idle; }}", **options), io.StringIO()
        assert not untouched or int(source.handle)
        results.append((source.compile("ptx", logs=logs).code, logs.getvalue()))
    assert results[0] == results[1]


def test_an_error_at_the_end_of_the_source_does_not_mention_the_probe():
    with pytest.raises(Exception, match="expected") as caught:
        program('extern "C" __global__ void k(float*) {').compile()
    assert "probe" not in str(caught.value)


def test_kernels_made_by_macros_get_one_second_pass_when_pointees_matter(compiles):
    source = f"{BY_MACRO}KERNEL(a, float) KERNEL(b, int)"
    code = program(source).compile()
    partial = code._signature("a_k", (4, 8), False)
    assert ([parameter.kind for parameter in partial.parameters], partial.is_partial) == (["float32", "word"], True)
    assert len(compiles) == 1
    for again in (pickle.loads(pickle.dumps(code)), code, program(source).compile()):
        assert spelt(again, "a_k", (4, 8), pointees=True) == "a_k(float, const float*)"
        assert spelt(again, "b_k", (4, 8), pointees=True) == "b_k(int, const int*)"
    assert len(compiles) == 2


def test_a_half_or_lto_brings_the_second_pass_forward():
    source = f"#include <cuda_fp16.h>\n{BY_MACRO}KERNEL(a, half) KERNEL(b, float)"
    assert spelt(program(source).compile(), "a_k", (2, 8)) == "a_k(__half, const __half*)"
    linked = link(program(source).compile("ltoir"), link_time_optimization=True)
    assert spelt(linked, "b_k", (4, 8)) == "b_k(float, const float*)"


def test_a_header_edited_since_the_compile_teaches_nothing(tmp_path):
    (tmp_path / "t.h").write_text("typedef int T;")
    code = program(f"#include <t.h>\n{BY_MACRO}KERNEL(a, T)", include_path=tmp_path).compile()
    (tmp_path / "t.h").write_text("typedef unsigned T;")
    assert code._signature("a_k", (4, 8), True).is_partial


def test_a_c_kernel_in_a_namespace_does_not_take_a_namesakes_types():
    code = program('namespace n { extern "C" __global__ void k(int*) {} }\n__global__ void k(float*) {}').compile()
    assert code._signature("k", (8,), True).parameters[0].pointee is None


def test_templates_are_spelt_out():
    source = """
        struct Traits { using Item = const float; };
        template <class T, int N> struct Array { T items[N]; };
        template <class T, int N, class... U> __global__ void pack(const T*, Array<T, N>, U*...) {}
        template <class T> __global__ void alias(typename T::Item*) {}
        template <int N> __global__ void sum(Array<char, N + 1>, float) {}
    """
    code = program(source).compile("cubin", ["pack<float,2,int,Traits>", "alias<Traits>", "&sum<1>"])
    expected = "pack<float, 2, int, Traits>(const float*, Array<float, 2>, int*, Traits*)"
    assert spelt(code, "pack", (8, 8, 8, 8)) == expected
    assert code._signature(symbol_of(code, "alias"), (8,), False).parameters[0].is_const
    assert spelt(code, "alias", (8,), pointees=True) == "alias<Traits>(const float*)"
    assert spelt(code, "sum", (2, 4)) == "sum<1>(Array<char, 2>, float)"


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
    assert ObjectCode.from_cubin(b"unused")._signature(symbol, sizes, True) is None


def test_ptx_from_elsewhere_gives_only_what_it_proves():
    text = b""".version 8.0
        // .entry k(.param .f32 a)
        .visible .entry _Z1kifd(.param .f32 a, .param .u32 b, /* , */ .param .b64 c) { ret; }
        .entry k(.param .u64 .ptr .global .align 4 a, .param .align 8 .b8 b[16], .param .f64 c) { ret; }
        .entry bare { ret; }"""
    code = ObjectCode.from_ptx(text)
    assert [each.kind for each in code._signature("_Z1kifd", (4, 4, 8), True).parameters] == [
        "float32",
        *["unknown"] * 2,
    ]
    assert str(code._signature("k", (8, 16, 8), True)) == "k(<pointer>, <16-byte record>, double)"
    assert code._signature("k", (8, 16, 4), True) is None
    assert code.kernel_names == ["_Z1kifd", "bare", "k"]


def test_back_references_are_spelt_out():
    parameters = mangling.demangle("_Z1k1PIiiES_IS0_S0_ES_IS1_S1_E").parameters
    assert [each.spelling.count("int") for each in parameters] == [2, 4, 8]
