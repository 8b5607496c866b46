"""What must come out of nvcc as it does out of NVRTC. A run takes most of a second, so each checks several things."""

import contextlib
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import pytest

from cuda.core import Linker, NVRTCError, Program
from support import start_script

# NVIDIA's package must be able to collect this file.
images, mangling, tools = (
    pytest.importorskip(f"cuda.core.{name}") for name in ("_code.images", "_code.mangling", "_support.tools")
)

pytestmark = pytest.mark.extension
needs_nvcc = pytest.mark.skipif(not tools.find("nvcc"), reason="needs nvcc")
ARCH, NVCC = {"arch": "sm_90"}, {"arch": "sm_90", "compiler": "nvcc"}
KERNEL = "__global__ void k(int* x) { *x = VALUE; }\n"
FAMILY = "__global__ void child() {}\n__global__ void parent() { child<<<1, 1>>>(); }\n"
FEATURE = "__global__ void k(int* x) {\n#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n*x = 7001;\n#endif\n}\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def values(program):
    return [int(value) for value in re.findall(rb"[ \t](7\d\d\d);", program.compile("ptx").code)]


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr("cuda.core._compiler.flags.Device", lambda: type("Hopper", (), {"arch": "90"}))


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_each_include_finds_the_users_header(tmp_path, monkeypatch, compiler):
    includes = ["../common/up.h", "source.cu", "outer.h", "./inner.h", "wide.h", "lib.h", "../through_path.h"]
    files = {
        "src/main.cu": "".join(f'#include "{name}"\n' for name in includes)
        + "__global__ void k(int* x) { *x = 7000 + UP + SOURCE + GIVEN + NEAR + WIDE + LIB + THROUGH; }",
        "common/up.h": "#define UP 1",
        "src/source.cu": "#define SOURCE 2",
        "src/outer.h": '#include "inner.h"',
        "src/inner.h": '#pragma once\n#include "given.h"\n#include "near.h"\nstruct Once {};',
        "src/given.h": "#error hidden by headers=",
        "src/near.h": "#define NEAR 8",
        "src/wide.h": "#define WIDE 16\n".encode("utf-16"),
        "deep/lib/lib.h": '#include "config.h"',
        "deep/more/config.h": "#define LIB 32",
        "src/config.h": "#error not beside lib.h",
        "deep/through_path.h": "#define THROUGH 64",
    }
    write(folder := tmp_path / 'a "b"', files)
    write(tmp_path, dict.fromkeys(["temporary/common/up.h", "temporary/through_path.h"], "#error not the user's"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    options = ARCH | {"compiler": compiler, "headers": {"given.h": "#define GIVEN 4"}}
    options |= {"include_path": [folder / "deep/lib", folder / "deep/more"]}
    assert values(Program.from_file(folder / "src/main.cu", options=options)) == [7127]


@needs_nvcc
@pytest.mark.toolkit(13, 0)
def test_macros_and_reports_and_line_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header = "#include <string>\n__global__ void k(T* x) { assert(x[1]); x[0] = N; }"
    write(tmp_path, {"a b/k.cuh": header})
    options = NVCC | {"define_macro": ["NDEBUG", "_GLIBCXX_USE_CXX11_ABI=0", "T=int", "N=7001"], "name": "mine.cu"}
    options |= {"lineinfo": True, "include_path": "a b", "time": "my times.csv", "fdevice_time_trace": "trace"}
    source = "#include <k.cuh>\n__global__ void other(int* x) { *x = 0; }"
    ptx = Program(source, options=options).compile("ptx").code.decode()
    assert "7001" in ptx and "__assertfail" not in ptx
    files = re.findall(r'\.file\s+\d+ "(.*?)"', ptx)
    assert {f"{tmp_path}/a b/k.cuh", f"{tmp_path}/mine.cu"} <= set(files)
    assert [path for path in files if not os.path.exists(path)] == [f"{tmp_path}/mine.cu"]
    assert "cicc" in Path("my times.csv").read_text() and "traceEvents" in Path("trace.json").read_text()


@needs_nvcc
def test_a_new_header_in_any_searched_folder_is_seen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CPATH", "first")
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", "third:fourth")
    program = Program("#include <value.h>\n" + KERNEL, options=NVCC | {"extra_flags": "-isystem=second"})
    for value, folder in enumerate(["fourth", "third", "second", "first"], 7001):
        write(tmp_path, {f"{folder}/value.h": f"#define VALUE {value}"})
        assert values(program) == [value]


def test_a_header_can_ask_for_the_gpus_own_instructions(hopper, tmp_path):
    write(tmp_path, {"k.cuh": FEATURE})
    for options in {"include_path": tmp_path}, {"headers": {"k.cuh": FEATURE}}:
        assert values(Program('#include "k.cuh"', options=options)) == [7001]
    by_macro = {"include_path": tmp_path, "define_macro": ("HEADER", '"k.cuh"')}
    assert values(Program("#include HEADER", options=by_macro)) == [7001]
    write(tmp_path, {"first.h": '#define A "second.h"\n#include A', "second.h": '#define B "k.cuh"\n#include B'})
    assert values(Program('#include "first.h"', options={"include_path": tmp_path})) == [7001]


@needs_nvcc
def test_a_neighbour_never_replaces_a_given_header_in_silence(tmp_path):
    write(tmp_path, {"outer.h": '#include "given.h"', "given.h": "#define VALUE 7001"})
    options = NVCC | {"include_path": tmp_path, "headers": {"given.h": "#define VALUE 7002"}}
    program = Program(f'#define OUTER "outer.h"\n#include OUTER\n{KERNEL}', options=options)
    with pytest.raises(NVRTCError, match=r"given\.h in place of headers\['given\.h'\]"):
        program.compile("ptx")
    (tmp_path / "given.h").unlink()
    assert values(program) == [7002]


@pytest.mark.toolkit(12, 9)
def test_a_fatbin_holds_no_ptx_that_launches_kernels(hopper):
    assert images.architectures(Program(FAMILY).compile("fatbin").code) == ["sm_90"]
    with pytest.raises(ValueError, match="launch kernels: replace compute_90"):
        Program(FAMILY, options={"arch": ["compute_90"]}).compile()


def test_a_fatbin_holds_only_code_that_can_run(hopper):
    for source in FEATURE, '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }':
        assert images.architectures(Program(source).compile("fatbin").code) == ["sm_90a"]
    assert images.architectures(Program("__global__ void k() {}").compile("fatbin").code) == ["sm_90", "compute_90"]
    with pytest.raises(ValueError, match="leave out link_time_optimization"):
        Program(FEATURE, options={"arch": ["sm_90"], "link_time_optimization": True}).compile()


@needs_nvcc
@pytest.mark.toolkit(13, 0)
def test_hidden_kernels_keep_their_names_and_types_in_relocatable_code(device):
    source = """
        struct P { float x, y; };
        static __constant__ float table[4];
        static __global__ void fixed(P* p) { p->x = table[1]; }
        namespace { __global__ void unnamed(P*) {} }
        namespace n { extern "C" __global__ void plain(P*, double) {} __global__ void plain(int) {} }
        template <class F> __global__ void each(F f, const float* x, int n) { f(n); }
        int main() { fixed<<<1, 1>>>(0); unnamed<<<1, 1>>>(0); each<<<1, 1>>>([] __device__ (int) {}, nullptr, 1); }
    """
    part = Program(source, options={"relocatable_device_code": True, "compiler": "nvcc"}).compile("ptx", ["&table"])
    code = Linker(part).link("cubin")
    signatures = {name: code.get_kernel(name).signature for name in ("fixed", "unnamed", "plain", "each")}
    assert [signatures[name].parameters[0].lanes for name in ("fixed", "unnamed", "plain")] == [2, 2, 2]
    assert [each.spelling for each in signatures["each"].parameters[1:]] == ["const float*", "int"]
    assert part.symbol_mapping["&table"] + b"[16]" in part.code


@pytest.mark.parametrize(
    ("symbol", "parameters"),
    [
        ("_Z4eachIZN1L3runEvEUliE_EvT_P1Pi", ["L::run()::{lambda(int)#1}", "P*", "int"]),
        ("_Z4eachIZ4mainE5LocalEvT_PS0_", ["main()::Local", "main()::Local*"]),
        # S1_ and S2_ were first T and T* of go<float>, but here they are those of the kernel.
        (
            "_Z4eachIZ2goIfEvPT_EUliE0_EvS1_S2_",
            ["go<float>(float*)::{lambda(int)#2}", "go<float>(float*)::{lambda(int)#2}*"],
        ),
        (
            "_Z4eachIZZ4mainENKUlvE_clEvEUliE_EvT_P1PS4_",
            ["main()::{lambda()#1}::operator()()::{lambda(int)#1}", "P*", "P*"],
        ),
    ],
)
def test_a_symbol_with_a_local_type_gives_all_its_types(symbol, parameters):
    assert [each.spelling for each in mangling.demangle(symbol).parameters] == parameters


@needs_nvcc
def test_a_fatbin_takes_a_name_in_an_unnamed_namespace():
    source = "namespace { template <class T> __global__ void k(T*) {} }"
    code = Program(source, options=NVCC | {"arch": ["sm_90"]}).compile("fatbin", ["k<int>"])
    assert [code.symbol_mapping["k<int>"] in part for part in images.parts(code.code)] == [True, True]


@needs_nvcc
def test_a_host_variable_goes_to_nvcc_even_after_the_handle_was_read():
    program = Program("#include <stdio.h>\nFILE* file;\n__global__ void k() {}", options=ARCH)
    assert program.handle and program.compile().kernel_names == ["k"]


def test_options_that_cannot_work_name_those_that_do():
    for flag, hint in {"-O3": 'compiler="nvcc"', "-gencode=arch=compute_80,code=sm_80": "in arch"}.items():
        with pytest.raises(NVRTCError, match=hint):
            Program(FAMILY, options=ARCH | {"extra_flags": flag}).compile()
    for compiler in "nvrtc", "nvcc":
        with pytest.raises(ValueError, match=r'use compile\("ptx"\)'):
            Program(FAMILY, options={"arch": "compute_90", "compiler": compiler}).compile()


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_a_missing_array_header_and_a_kernel_that_is_no_template_are_named(compiler):
    options = ARCH | {"compiler": compiler}
    with pytest.raises(NVRTCError, match="needs #include <cuda_core/array>"):
        Program("__global__ void k(cuda_core::Array<float, 1> x) {}", options=options).compile()
    program = Program("__global__ void k(int*) {}\ntemplate <int N> __global__ void t() {}", options=options)
    with pytest.raises(NVRTCError, match="k is not a template"):
        program.compile("ptx", ["k<64>"])
    if compiler == "nvrtc":
        with pytest.raises(NVRTCError, match="k is not a template"):
            program.compile("ptx", ["k<float>"])
        for name in "t<(k == 1.0)>", "unknown<int>":
            with pytest.raises(NVRTCError) as caught:
                program.compile("ptx", [name])
            assert "is not a template" not in str(caught.value)


@needs_nvcc
@pytest.mark.parametrize("kernel", ["__global__ void k(A<float> x)", "template <class T> __global__ void k(A<T> x)"])
def test_a_launch_that_passes_a_pointer_for_an_array_gets_advice(kernel):
    source = "#include <cuda_core/array>\n" + re.sub(r"A<(\w+)>", r"cuda_core::Array<\1, 1>", kernel)
    with pytest.raises(NVRTCError, match=r"Delete this kernel's <<<\.\.\.>>> launches"):
        Program(source + " {}\nvoid run(float* x) { k<<<1, 1>>>(x); }", options=ARCH).compile()


@needs_nvcc
def test_nvcc_and_its_folder_do_not_outlive_a_killed_process(tmp_path):
    def working_there():
        names = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "cwd").startswith(f"{tmp_path}/cuda-core-nvcc"):
                    names[int(process.name)] = (process / "comm").read_text().strip()
        return names

    # A host compiler that never ends holds nvcc at its first step.
    (slow := tmp_path / "g++").write_text("#!/bin/sh\nexec sleep 60\n")
    slow.chmod(0o755)
    script = f"from cuda.core import Program\nProgram('', options={NVCC}).compile()"
    with start_script(
        script, env={"TMPDIR": str(tmp_path), "NVCC_CCBIN": str(slow), "PATH": f"{tmp_path}:/bin"}
    ) as child:
        while "sleep" not in working_there().values():
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.02)
        time.sleep(0.1)
        child.kill()
    deadline = time.monotonic() + 10
    while list(tmp_path.glob("cuda-core-nvcc*")) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in (left := working_there()):
        os.kill(process, signal.SIGKILL)
    assert not left and not list(tmp_path.glob("cuda-core-nvcc*"))


@needs_nvcc
def test_a_literal_that_names_a_header_stays_as_it_is(tmp_path):
    source = "template <int N> constexpr int size_of_include(const char (&)[N]) { return N; }\n"
    source += 'static_assert(size_of_include("a.h") == 4 && FOUND);'
    write(tmp_path, {"a.h": "#define FOUND 1", "k.cu": f'#if __has_include("a.h")\n# include"a.h"\n#endif\n{source}'})
    assert Program.from_file(tmp_path / "k.cu", options=NVCC).compile("ptx").code
