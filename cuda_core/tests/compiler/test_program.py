import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import nvjitlink, nvrtc, nvvm

from compiler.samples import ARCH, NVVM_PROLOGUE, SCALE, STORE, TEMPLATE, link, nvvm_kernel, program, stored_value
from cuda.core import LaunchConfig, Program, launch
from support import run_script

UNUSED = 'extern "C" __global__ void k() {\n  int idle;\n}\n'


@pytest.mark.parametrize(("target", "start"), [("cubin", b"\x7fELF"), ("ptx", b"//"), ("ltoir", b"\xedCN\x7f")])
def test_cxx_compiles_to_each_target(target, start):
    source = program(SCALE, name="mine", link_time_optimization=target == "ltoir")
    code = source.compile(target)
    assert (code.code[: len(start)], code.code_type, code.name) == (start, target, "mine")
    assert repr(source) == "<Program backend='NVRTC'>"


@pytest.mark.extension
def test_the_defaults_are_cxx_and_a_cubin_for_the_current_device(device):
    assert Program(SCALE).compile().code == program(SCALE, arch=f"sm_{device.arch}").compile("cubin").code


@pytest.mark.extension
def test_the_ltoir_target_implies_its_option():
    assert link(program(SCALE).compile("ltoir"), link_time_optimization=True).kernel_names == ["scale"]


def test_name_expressions_map_to_symbols():
    code = program(TEMPLATE).compile("cubin", name_expressions=["fill<float>", b"fill<int>"])
    assert code.symbol_mapping == {"fill<float>": b"_Z4fillIfEvPT_S0_", b"fill<int>": b"_Z4fillIiEvPT_S0_"}


def test_an_error_holds_the_status_the_line_and_the_log():
    with pytest.raises(Exception, match="NVRTC_ERROR_COMPILATION") as caught:
        program('extern "C" __global__ void k() {\n  oops;\n}', name="bad.cu").compile("cubin")
    assert caught.typename == "NVRTCError"
    assert 'bad.cu(2): error: identifier "oops" is undefined' in caught.value.args[0]


def test_warnings_reach_the_log_and_silence_does_not():
    writes = []
    logs = type("Logs", (), {"write": staticmethod(writes.append)})()
    program(SCALE).compile("cubin", logs=logs)
    assert writes == []
    program(UNUSED).compile("cubin", logs=logs)
    assert "default_program(2): warning" in writes[0]


@pytest.mark.parametrize(
    ("code", "code_type", "options", "error"),
    [
        (SCALE, "fortran", {}, RuntimeError),
        (SCALE.encode(), "c++", {}, TypeError),
        (b"", "ptx", {}, TypeError),
        (5, "nvvm", {}, TypeError),
        (SCALE, "c++", {"extra_sources": [("a", "b")]}, ValueError),
        pytest.param("int a;\n\0int b;", "c++", {}, ValueError, marks=pytest.mark.extension),
    ],
)
def test_bad_programs_are_refused(code, code_type, options, error):
    with pytest.raises(error):
        program(code, code_type, **options)


def test_a_debugger_can_find_the_source():
    source = program(SCALE, debug=True)
    (path,) = re.findall(r'\.file\s+1 "(.*?)"', source.compile("ptx").code.decode())
    assert Path(path).read_text() == SCALE


def test_bad_targets_are_refused():
    with pytest.raises(ValueError, match="object"):
        program(SCALE).compile("object")


def test_a_closed_program_refuses_to_compile():
    source = program(SCALE)
    assert int(source.handle)
    source.close()
    source.close()
    assert source.is_closed
    assert int(source.handle) == 0
    with pytest.raises(RuntimeError, match="closed"):
        source.compile("cubin")


@pytest.mark.parametrize("read_first", [True, False])
def test_the_handle_shows_the_compile_even_when_it_is_cached(read_first):
    program(SCALE).compile("ptx")
    source = program(SCALE)
    handle = source.handle if read_first else None
    code = source.compile("ptx")
    handle = handle or source.handle
    nvrtc.nvrtcGetPTX(handle, text := bytearray(nvrtc.nvrtcGetPTXSize(handle)[1]))
    assert b".entry scale" in text
    assert code.code.startswith(text.rstrip(b"\0"))


@pytest.mark.extension
def test_a_program_compiles_again_for_other_name_expressions():
    source = program(TEMPLATE)
    assert int(source.handle)
    for name in ("fill<int>", "fill<float>"):
        assert source.compile("cubin", [name]).kernel_names == [name]


@pytest.mark.extension
def test_eight_threads_are_inside_the_compiler_at_once(cache_folder, monkeypatch):
    barrier, real = threading.Barrier(8), nvrtc.nvrtcCompileProgram
    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", lambda *arguments: (barrier.wait(60), real(*arguments))[1])
    with ThreadPoolExecutor(8) as pool:
        codes = pool.map(lambda n: program(STORE, define_macro=f"VALUE={n}").compile("ptx"), range(1, 9))
        assert [stored_value(code) for code in codes] == list(range(1, 9))


@pytest.mark.extension
def test_compiling_releases_the_gil():
    # With so long a switch interval, the main thread runs again only when the other lets go of the GIL.
    script = """
        import sys, threading, time
        from cuda.bindings import nvrtc
        from cuda.core import Program

        inside, seen, real = False, False, nvrtc.nvrtcCompileProgram
        def spy(*arguments):
            global inside
            inside = True
            result = real(*arguments)
            inside = False
            return result
        nvrtc.nvrtcCompileProgram = spy
        sys.setswitchinterval(1000)
        source = Program("#include <cuda_fp16.h>", options={"arch": "sm_90", "no_cache": True})
        thread = threading.Thread(target=source.compile)
        thread.start()
        while thread.is_alive():
            seen |= inside
            time.sleep(0.001)
        assert seen
    """
    run_script(script)


@pytest.mark.extension
def test_closing_under_a_compile_lets_it_finish(cache_folder, monkeypatch):
    source, real = program(STORE, define_macro="VALUE=3"), nvrtc.nvrtcCompileProgram
    assert int(source.handle)
    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", lambda *arguments: (source.close(), real(*arguments))[1])
    assert stored_value(source.compile("ptx")) == 3


@pytest.mark.extension
@pytest.mark.toolkit(12, 5)
def test_ptx_newer_than_the_driver_warns_with_both_versions():
    major, minor = nvrtc.nvrtcVersion()[1:]
    script = 'from cuda.core import Program; Program("", options={"arch": "sm_90"}).compile("ptx")'
    assert f"NVRTC {major}.{minor} will not load in this driver (CUDA 12.4)" in (
        run_script(script, driver_version=12040).stderr
    )


@pytest.mark.extension
def test_a_missing_compiler_says_what_to_install():
    script = """
        import sys
        sys.modules["cuda.bindings.nvrtc"] = None
        from cuda.core import Program
        Program("", options={"arch": "sm_90", "no_cache": True}).compile()
    """
    assert "libnvrtc is not available: install" in run_script(script, check=False).stderr


def test_ptx_compiles_to_a_cubin():
    text = program(SCALE).compile("ptx").code.decode()
    source, logs = program(text, "ptx", name="again", ptxas_options="-v", max_register_count=32), io.StringIO()
    code = source.compile("cubin", logs=logs)
    assert (source.backend, code.code[:4], code.name) == ("nvJitLink", b"\x7fELF", "again")


def test_bad_ptx_raises_the_linkers_error_with_the_log():
    with pytest.raises(nvjitlink.nvJitLinkError, match="line 4"):
        program(".version 8.0\n.target sm_90\n.address_size 64\nnonsense", "ptx").compile("cubin")


@pytest.mark.extension
@pytest.mark.toolkit(12, 9)
def test_ptx_or_nvvm_with_an_unresolved_external_is_a_link_error_that_names_it():
    nvvm_source = program(nvvm_kernel("elsewhere"), "nvvm")
    for source in (nvvm_source, program(nvvm_source.compile("ptx").code.decode(), "ptx")):
        with pytest.raises(nvjitlink.nvJitLinkError, match="Undefined reference to 'elsewhere'"):
            source.compile()


@pytest.mark.extension
def test_what_a_newer_compiler_makes_by_default_loads_without_a_warning():
    script = """
        from cuda.core import Program
        code = Program("__global__ void k(float*) {}").compile()
        print(code.code_type, code.get_kernel("k").signature)
    """
    result = run_script(script, driver_version=max(12040, 1000 * nvrtc.nvrtcVersion()[1]))
    assert (result.stdout, result.stderr) == ("cubin k(float*)\n", "")


@pytest.mark.extension
def test_a_cache_folders_name_never_becomes_source(tmp_path, monkeypatch):
    for name in ('a"b', "a\\", "a\n#error injected\n"):
        monkeypatch.setenv("CUDA_CORE_CACHE_DIR", str(tmp_path / name))
        assert program(SCALE, debug=True).compile().kernel_names == ["scale"]


@pytest.mark.extension
def test_options_that_cannot_affect_ptx_are_named():
    with pytest.warns(UserWarning, match="use_fast_math is ignored"):
        program("", "ptx", use_fast_math=True)


def test_nvvm_links_libdevice_and_extra_sources():
    wrapper = f"""{NVVM_PROLOGUE}
        declare float @__nv_exp2f(float)
        define float @power(float %x) {{
          %y = call float @__nv_exp2f(float %x)
          ret float %y
        }}"""
    source = program(nvvm_kernel("power"), "nvvm", use_libdevice=True, extra_sources=[("power", wrapper.encode())])
    text = source.compile("ptx").code
    assert source.backend == "NVVM"
    assert b"ex2.approx" in text
    assert b".extern" not in text


def test_nvvm_ltoir_links_with_cxx():
    kernel = program(nvvm_kernel("triple").encode(), "nvvm").compile("ltoir")
    function = program('extern "C" __device__ float triple(float x) { return 3 * x; }', link_time_optimization=True)
    text = link(kernel, function.compile("ltoir"), target="ptx", link_time_optimization=True, ptx=True).code
    assert b"0f40400000" in text


@pytest.mark.extension
def test_nvvm_reads_bitcode(tmp_path):
    from cuda.core._compiler import toolkit
    from cuda.core._compiler.backends.nvvm import _read_libdevice

    if nvrtc.nvrtcVersion()[1] < 13:
        pytest.skip("CUDA 12 takes libdevice, the only bitcode at hand, only as a lazy module")
    path = tmp_path / "library.bc"
    path.write_bytes(_read_libdevice(toolkit.load("nvvm")))
    assert Program.from_file(path, options={"arch": ARCH}).backend == "NVVM"
    source = program(nvvm_kernel("__nv_exp2f"), "nvvm", extra_sources=[("library", path.read_bytes())])
    assert b"ex2.approx" in source.compile("ptx").code


@pytest.mark.extension
def test_nvvm_compiles_to_a_cubin_by_default():
    code = program(nvvm_kernel("__nv_exp2f"), "nvvm", use_libdevice=True).compile()
    assert (code.code_type, code.kernel_names) == ("cubin", ["apply"])


def test_bad_nvvm_raises_its_error_with_the_log():
    with pytest.raises(nvvm.nvvmError, match="expected top-level entity"):
        program("nonsense", "nvvm").compile("ptx")


@pytest.mark.extension
def test_nothing_is_cut_short_at_a_nul():
    with pytest.raises(TypeError, match="arch takes text without NUL"):
        program(SCALE, arch="sm_90\0a").compile()
    with pytest.raises(ValueError, match="NUL"):
        program(SCALE).compile(name_expressions=["scale\0d"])


@pytest.mark.extension
@pytest.mark.parametrize("cache", [True, False, "folder"])
def test_a_cache_that_is_no_cache_is_refused(cache):
    with pytest.raises(TypeError, match=r"ProgramCacheResource.*no_cache"):
        program(SCALE).compile(cache=cache)


@pytest.mark.extension
def test_text_that_is_not_ptx_is_called_that():
    with pytest.raises(Exception, match="is not PTX"):
        program(SCALE, "ptx").compile()


@pytest.mark.extension
def test_empty_nvvm_is_called_that():
    with pytest.raises(Exception, match=r"'k\.ll', which is empty"):
        program("", "nvvm", name="k.ll").compile("ptx")


@pytest.mark.extension
def test_compiling_leaves_the_threads_locale_alone():
    script = """
        import locale
        from cuda.core import Program
        Program("__global__ void k() {}", options={"arch": "sm_90", "no_cache": True}).compile()
        print(locale.getencoding())
    """
    assert run_script(script, env={"LC_ALL": "C.UTF-8"}).stdout.strip() == "UTF-8"


@pytest.mark.extension
@pytest.mark.parametrize("head", ["", "#include <vector>\n"])
def test_a_macro_that_the_source_overrides_is_a_warning(head):
    from cuda.core._support import tools

    if head and not tools.find("nvcc"):
        pytest.skip("needs nvcc")
    source = head + "#define TILE 32\n#define OWN 1\n#define OWN 2\n__global__ void k() {}"
    with pytest.warns(UserWarning, match="defines TILE again"):
        program(source, define_macro=[("TILE", 64), "OTHER"]).compile()


@pytest.mark.gpu
@pytest.mark.extension
def test_a_kernel_leads_to_the_variables_that_it_sees(device, stream):
    kernel = Program("__constant__ int c; template <class T> __global__ void k(T* x) { *x = c; }").kernel("k", "int")
    kernel.object_code.get_global("c").fill(np.int32(7), stream=stream)
    launch(stream, LaunchConfig(grid=1, block=1), kernel, x := device.zeros(1, "i4", stream=stream))
    assert x.to_numpy().tolist() == [7]
