"""Files with host code, fatbins, a GPU's own instructions, and kernels that launch kernels."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from cuda.core import CUDAError, LaunchConfig, Linker, NVRTCError, ObjectCode, Program, launch
from support import run_script, start_script

pytestmark = pytest.mark.extension
FILES, FOUR, ARCH = Path(__file__).parent / "files", LaunchConfig(grid=1, block=4), {"arch": "sm_90"}
HOST = "#include <vector>\n"
SCALE = "template <class T> __global__ void scale(T* x, T by) { x[threadIdx.x] *= by; }\n"
PLAIN = 'struct P { float x, y; };\nextern "C" __global__ void move(P* p, float by) { p[threadIdx.x].y += by; }\n'
WGMMA = """
// A warp group multiplies a 64 x 16 tile of ones by a 16 x 8 tile of twos.
__global__ void product(float* out) {
    __shared__ __align__(128) unsigned short a[64 * 16], b[8 * 16];
    for (int i = threadIdx.x; i < 64 * 16; i += 128) a[i] = 0x3c00;
    b[threadIdx.x] = 0x4000;
    asm volatile("fence.proxy.async;");
    __syncthreads();
    auto tile = [](void* p) { return __cvta_generic_to_shared(p) >> 4 | 8ull << 16 | 16ull << 32; };
    float d[4] = {};
    asm volatile("wgmma.fence.sync.aligned;"
                 "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile(a)), "l"(tile(b)) : "memory");
    for (int k = 0; k < 4; ++k) out[4 * threadIdx.x + k] = d[k];
}
"""
FAMILY = """
__global__ void child(float* x, float by) { x[threadIdx.x] += by; }
__global__ void parent(float* x) { child<<<1, 2>>>(x + 2 * threadIdx.x, threadIdx.x + 1); }
"""


@pytest.fixture
def nvcc(monkeypatch):
    """The command line of each run."""
    from cuda.core._support import tools

    if not tools.find("nvcc"):
        pytest.skip("needs nvcc")
    commands, run = [], tools.run
    monkeypatch.setattr(tools, "run", lambda command, *rest: commands.append(command) or run(command, *rest))
    return commands


def spellings(code, name):
    (answer,) = (known.answer for symbol, known in code._kernel_facts().items() if name in symbol)
    return [(each.spelling, each.scalar, each.lanes) for each in answer.parameters]


CASES = {
    "tutorial.cu": ("affine", "affine(float*, Scale, int)", (np.array((2, 1), "f4,i4")[()], 3), [3, 5, 7, 4]),
    "dispatch.cu": ("add_square<float, 3>", "add_square<float, 3>(float*)", (), [10, 18, 28, 40]),
    "libraries.cu": ("reversed_sums", "reversed_sums(float*)", (), [10, 6, 3, 1]),
    "my kernels, v2/step.cu": ("step", "step(float*)", (), [6, 7, 8, 9]),
}


@pytest.mark.parametrize("path", CASES)
def test_a_file_compiles_as_it_is_with_its_types(nvcc, device, path):
    signature = Program.from_file(FILES / path).compile().get_kernel(CASES[path][0]).signature
    assert (str(signature), signature.is_partial) == (CASES[path][1], False)
    assert path != "tutorial.cu" or signature.parameters[1].members == ((0, "float32"), (4, "int32"))


@pytest.mark.gpu
@pytest.mark.parametrize("path", CASES)
def test_its_kernels_give_the_right_values(nvcc, device, stream, path):
    name, _, arguments, expected = CASES[path]
    x = device.to_device(np.array([1, 2, 3, 4], "f4"), stream=stream)
    launch(stream, FOUR, Program.from_file(FILES / path).kernel(name), x, *arguments)
    assert x.to_numpy().tolist() == expected


@pytest.mark.gpu
def test_an_array_and_a_template_on_demand(nvcc, device, stream):
    source = "#include <cuda_core/array>\ntemplate <class T> __global__ void k(cuda_core::Array<T,1> x){\n x(2) = 7;}"
    kernel, x = Program(HOST + source).kernel("k", np.float16), device.zeros(6, "f2", stream=stream)
    launch(stream, FOUR, kernel, x[::2])
    assert x.to_numpy().tolist() == [0, 0, 0, 0, 7, 0]
    launch(stream, FOUR, kernel, x[:2])
    with pytest.raises(IndexError, match="index 2 at line 4 of default_program"):
        stream.sync()


@pytest.mark.parametrize("compiler", [None, "nvcc"])
def test_the_cache_serves_until_a_header_changes(nvcc, tmp_path, compiler):
    folder = shutil.copytree(FILES / "my kernels, v2", tmp_path / "a b")

    def step():
        code = Program.from_file(folder / "step.cu", options=ARCH | {"compiler": compiler}).compile("ptx").code
        return next(value for value, bits in {5: b"0f40A00000", 6: b"0f40C00000"}.items() if bits in code)

    assert (step(), step(), len(nvcc)) == (5, 5, 1)
    (folder / "the step.h").write_text("#define STEP 6\n")
    assert (step(), step(), len(nvcc)) == (6, 6, 2)


def test_options_headers_and_names_reach_nvcc_as_text(nvcc, tmp_path):
    (awkward := tmp_path / "$(touch hit), `x` 'y'").mkdir()
    (awkward / "found.h").write_text("typedef short Found;\n#warning seen\n")
    source = '#include <found.h>\n#include "a/given.h"\n__device__ char text[] = TEXT;\n'
    source += "template <class T> __global__ void k(Given<T>, Found) { static_assert(sizeof text == 16 && ON); }"
    options = ARCH | {
        "compiler": "nvcc",
        "include_path": awkward,
        "name": 'my "file".cu',
        "fma": False,
        "no_cache": True,
    }
    options |= {"define_macro": [("TEXT", '"$(touch hit), \'"'), "ON"], "extra_flags": ["-D", "OTHER=;"]}
    options |= {"headers": {"a/given.h": "template <class T> struct Given { T a, b; };"}}
    log = type("Log", (list,), {"write": list.append})()
    code = Program(source, options=options).compile("cubin", ["k<int>", "&text"], log)
    assert spellings(code, "1k") == [("Given<int>", "int32", 2), ("short", "int16", 1)]
    assert code.kernel_names == ["k<int>"] and code.symbol_mapping["&text"] == b"text"
    assert f"{awkward}/found.h" in log[0] and "--fmad=false" in nvcc[0]
    assert not [word for command in nvcc for word in command if set(word) & set("$`'\";")]
    with pytest.raises(ValueError, match="through a shell"):
        Program(source, options=options | {"extra_flags": "--std=$(id)"}).compile()


def test_a_hit_needs_the_same_nvcc_and_its_settings(nvcc, monkeypatch):
    for value in (1111, 2222):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-DVALUE={value}")
        code = Program(HOST + "__global__ void k(int* x) { *x = VALUE; }", options=ARCH).compile("ptx").code
        assert b"%d" % value in code


@pytest.mark.parametrize("head", ["", HOST])
def test_a_64_bit_dtype_is_the_compilers_own_int64_t(nvcc, device, head):
    source = "#include <cstdint>\n#include <type_traits>\ntemplate <class S, class U> __global__ void k() {"
    source += "static_assert(std::is_same<S, int64_t>::value && std::is_same<U, uint64_t>::value); }"
    assert Program(head + source).kernel("k", np.int64, np.uint64).num_arguments == 0


@pytest.mark.toolkit(13, 0)
def test_lto_code_from_nvcc_links(nvcc):
    options = ARCH | {"link_time_optimization": True}
    code = Program(HOST + PLAIN, options=options).compile("ltoir")
    assert spellings(Linker(code, options=options).link("cubin"), "move")[0] == ("P*", "float32", 2)


def test_a_mistake_is_reported_once_by_the_compiler_that_can_read_the_file(nvcc):
    for source in ("__global__ void k() { oops; }", '#include "missing.h"'):
        with pytest.raises(NVRTCError, match="NVRTC_ERROR_COMPILATION"):
            Program(source, options=ARCH).compile()
    with pytest.raises(NVRTCError, match="only nvcc compiles"):
        Program(HOST, options=ARCH | {"compiler": "nvrtc"}).compile()
    assert not nvcc
    with pytest.raises(NVRTCError, match=r'with nvcc:\s+mine.cu\(2\): error: identifier "oops"') as caught:
        Program(HOST + "__global__ void k() { oops; }", options=ARCH | {"name": "mine.cu"}).compile()
    assert len(nvcc) == 1 and caught.value.__context__ is None


def test_what_is_missing_is_named(nvcc, monkeypatch, tmp_path):
    program = Program(HOST, options=ARCH | {"no_cache": True})
    monkeypatch.setenv("NVCC_CCBIN", "no-such-compiler")
    with pytest.raises(NVRTCError, match="host compiler no-such-compiler, which was not found: install it"):
        program.compile()
    (newer := tmp_path / "g++").write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=99 "$@"\n')
    newer.chmod(0o755)
    monkeypatch.setenv("NVCC_CCBIN", str(newer))
    with pytest.raises(RuntimeError, match=r"^nvcc rejects .*g\+\+ \(.*install one that it takes"):
        program.compile()
    monkeypatch.setattr("cuda.core._support.tools.find", lambda name: None)
    with pytest.raises(NVRTCError, match="nvcc was not found: install this package's nvcc extra"):
        program.compile()


def test_ctrl_c_ends_nvcc_and_removes_its_folder(nvcc, tmp_path):
    def working_there():
        folders = []
        for link in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                folders.append(os.readlink(link / "cwd"))
        return [folder for folder in folders if folder.startswith(f"{tmp_path}/cuda-core-nvcc")]

    script = f"""
        from cuda.core import Program
        Program.from_file({str(FILES / "libraries.cu")!r}, options=dict(arch="sm_90", compiler="nvcc", no_cache=True)).compile()
    """  # noqa: E501
    with start_script(script, env={"TMPDIR": str(tmp_path)}) as child:
        while len(working_there()) < 2:
            assert child.poll() is None
            time.sleep(0.02)
        child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]
    time.sleep(0.3)
    assert not working_there() and not list(tmp_path.glob("cuda-core-nvcc*"))


@pytest.fixture
def fatbin(tmp_path):
    """Made by the command line, with no driver."""
    (source := tmp_path / "kernels.cu").write_text(SCALE + PLAIN)
    arguments = ["compile", str(source), "--arch", "sm_80,sm_86,sm_90", "-k", "scale<float>", "-o", f"{source}.fatbin"]
    script = f"from cuda.core._cli.commands import main\nraise SystemExit(main({arguments!r}))"
    output = run_script(script, driver="none").stdout
    assert "fatbin for sm_80, sm_86, sm_90, compute_90" in output and "move(P*, float)" in output
    return f"{source}.fatbin"


USE_FATBIN = """
import sys, numpy as np
from cuda.core import Device, LaunchConfig, ObjectCode, launch
code, stream, four = ObjectCode.from_fatbin(sys.argv[1]), Device().create_stream(), LaunchConfig(grid=1, block=4)
x = Device().to_device(np.ones((4, 2), "f4"), stream=stream)
launch(stream, four, code.get_kernel("move"), x, 2)
launch(stream, four, code.get_kernel("scale<float>"), x, 2)
try:
    launch(stream, four, code.get_kernel("move"), x.view(dtype="i4"), 2)
except TypeError:
    print("refused", x.to_numpy().ravel().tolist())
assert not [name for name in ("nvrtc", "nvJitLink", "libnvvm") if name in open("/proc/self/maps").read()]
"""


def test_a_fatbin_is_checked_with_no_compiler(fatbin):
    assert run_script(USE_FATBIN, fatbin).stdout.startswith("refused")


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_fatbin_runs(fatbin):
    assert run_script(USE_FATBIN, fatbin).stdout.strip() == f"refused {[2.0, 6.0] * 2 + [1.0, 3.0] * 2}"


@pytest.mark.toolkit(12, 9)
def test_a_fatbin_for_other_gpus_names_what_it_has(device):
    code = Program(PLAIN, options={"arch": ["sm_100a", "sm_120a"]}).compile("fatbin")
    assert pickle.loads(pickle.dumps(code)).kernel_names == ["move"]
    with pytest.raises(CUDAError, match=f"has code for sm_100a, sm_120a, but this GPU is sm_{device.arch}"):
        code.get_kernel("move").num_arguments  # noqa: B018
    assert str(Program(SCALE, options={"arch": ["sm_80", "sm_90"]}).kernel("scale", "int").signature).endswith("int)")
    with pytest.raises(TypeError, match="fatbin"):
        Program(PLAIN, options={"arch": ["sm_80", "sm_90"]}).compile("cubin")
    with pytest.raises(ValueError, match="list of architectures"):
        Program(PLAIN, options={"arch": ["90"]}).compile()


@pytest.fixture
def hopper(device):
    if device.arch != "90":
        pytest.skip("needs compute capability 9.0")


@pytest.mark.toolkit(12, 9)
def test_own_instructions_need_no_arch_but_respect_one(hopper):
    assert Program(WGMMA).compile().kernel_names == ["product"]
    assert b"sm_90a" in Program("#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n#endif").compile("ptx").code
    assert b"sm_90a" not in Program(PLAIN).compile("ptx").code
    assert "parent" in Program(WGMMA + FAMILY).compile().kernel_names
    with pytest.raises(NVRTCError, match="wgmma"):
        Program(WGMMA, options=ARCH).compile()


@pytest.mark.gpu
def test_wgmma_runs(hopper, device, stream):
    out = device.zeros(512, "f4", stream=stream)
    launch(stream, LaunchConfig(grid=1, block=128), Program(WGMMA).kernel("product"), out)
    assert out.to_numpy().tolist() == [32] * 512


@pytest.mark.parametrize(("gpu", "kind"), [("98", "cubin"), ("990", "ptx")])
def test_a_gpu_newer_than_the_compiler_gets_the_newest_code_that_runs_there(monkeypatch, gpu, kind):
    monkeypatch.setattr("cuda.core._compiler.flags.Device", lambda: type("Newer", (), {"arch": gpu}))
    code = Program(PLAIN).compile()
    assert (code.code_type, code.kernel_names) == (kind, ["move"])


@pytest.mark.parametrize("head", ["", HOST])
@pytest.mark.toolkit(12, 9)
def test_the_device_runtime_is_linked(request, head):
    if head:
        request.getfixturevalue("nvcc")
    code = Program(head + FAMILY, options=ARCH).compile()
    assert code.kernel_names == ["child", "parent"] and code.code[16] == 2  # A finished ELF file.
    part = Program(head + FAMILY, options=ARCH | {"relocatable_device_code": True}).compile()
    assert Linker(part, options=ARCH).link("cubin").kernel_names == ["child", "parent"]


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "source",
    [FAMILY, HOST + FAMILY, HOST + FAMILY.replace("__global__", "static __global__")],
    ids=["nvrtc", "nvcc", "static"],
)
def test_a_kernel_launches_kernels(source):
    # In a process of its own, since such a kernel gives every later green context two more multiprocessors.
    script = """
        import sys
        from cuda.core import Device, LaunchConfig, Program, launch
        stream = Device().create_stream()
        x = Device().zeros(4, "f4", stream=stream)
        launch(stream, LaunchConfig(grid=1, block=2), Program(sys.argv[1]).kernel("parent"), x)
        print(x.to_numpy().tolist())
    """
    assert run_script(script, source).stdout.strip() == "[1.0, 1.0, 2.0, 2.0]"


def test_disassemble(monkeypatch):
    from cuda.core._support import tools

    if not tools.find("nvdisasm"):
        pytest.skip("needs nvdisasm")
    program = Program(PLAIN, options={"arch": ["sm_80", "sm_90"], "lineinfo": True})
    text = ObjectCode.from_fatbin(program.compile().code).disassemble()
    assert text.count("FADD") == 2 and "line 2" in text
    with pytest.raises(ValueError, match='to "cubin"'):
        Program(PLAIN, options=ARCH).compile("ptx").disassemble()
    monkeypatch.setattr(tools, "find", lambda name: None)
    with pytest.raises(RuntimeError, match="pip install nvidia-cuda-nvdisasm"):
        program.compile().disassemble()


def test_the_example_package_builds_and_then_needs_no_compiler(tmp_path, device):
    folder = shutil.copytree(Path(__file__).parents[2] / "examples/shipping", tmp_path / "shipping")
    subprocess.run([sys.executable, "build_kernels.py"], cwd=folder, check=True)
    script = f"""
        import sys
        sys.path.insert(0, {str(folder)!r})
        import numpy as np, shipped_kernels
        from cuda.core import Device
        x = Device().to_device(np.array([-2, 0, 3], "f4"), stream=Device().default_stream)
        print(shipped_kernels.leaky_relu(x, 0.5).to_numpy().tolist(), "nvrtc" in open("/proc/self/maps").read())
        print(hasattr(__import__("ctypes").CDLL("libcuda.so.1"), "fake_ledger"))
    """
    result, is_fake = run_script(script).stdout.splitlines()
    assert result.endswith("False") and (is_fake == "True" or result.startswith("[-1.0, 0.0, 3.0]"))
