"""What the compiler makes, run with its values checked. No test here names an include path."""

import ctypes
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from compiler.samples import CALLEE, CALLER, SCALE, nvvm_kernel
from cuda import core
from cuda.core import LaunchConfig, Linker, ObjectCode, Program, launch
from support import call, read, write

pytestmark = [pytest.mark.gpu, pytest.mark.extension]

HAND_WRITTEN = """
.version {version}
.target sm_75
.address_size 64
{declaration}
.visible .entry put(.param .u64 out, .param .f32 value) {{
    .reg .u64 %address;
    .reg .f32 %value;
    ld.param.u64 %address, [out];
    ld.param.f32 %value, [value];
    {call}
    st.f32 [%address], %value;
    ret;
}}
"""


def hand_written(version="7.0", declaration="", call=""):
    return HAND_WRITTEN.format(version=version, declaration=declaration, call=call).encode()


TWICE = ".func (.reg .f32 %result) twice(.reg .f32 %x)"
CALLS_TWICE = hand_written(declaration=f".extern {TWICE};", call="call (%value), twice, (%value);")
DEFINES_TWICE = f"""
.version 7.0
.target sm_75
.address_size 64
.visible {TWICE} {{ add.f32 %result, %x, %x; ret; }}
"""


@pytest.fixture
def run(device, stream):
    """Launch one block with a copy of `data` as the first argument, and return what that then holds."""

    def run(kernel, data, *arguments, block=1, **config):
        buffer = device.allocate(data.nbytes, stream=stream)
        write(buffer, data.tobytes(), stream)
        launch(stream, LaunchConfig(grid=1, block=block, **config), kernel, buffer, *arguments)
        return np.frombuffer(read(buffer, stream), data.dtype)

    return run


def test_a_cub_block_reduction_in_half_precision(run):
    source = """
        #include <cuda_fp16.h>
        #include <cub/block/block_reduce.cuh>
        __global__ void total(__half* x, __half offset) {
            using Reduce = cub::BlockReduce<__half, 128>;
            __shared__ Reduce::TempStorage storage;
            __half sum = Reduce(storage).Sum(x[threadIdx.x]);
            if (threadIdx.x == 0) x[0] = sum + offset;
        }
    """
    data = (np.arange(128) % 8).astype("f2")
    assert run(Program(source).compile().get_kernel("total"), data, 1.5, block=128)[0] == 449.5


def code_with_types(route):
    """SCALE in each form of ours that holds a record of types."""
    if route in ("cubin", "ptx", "debug"):
        code = Program(SCALE, options={"debug": route == "debug"}).compile("ptx" if route == "ptx" else "cubin").code
    else:
        code = Program(SCALE, options={"relocatable_device_code": True}).compile()
        code = (Linker(code).link("cubin") if route == "linked" else code).code
    assert b"cuda.core types 1" in code
    return code


@pytest.mark.parametrize("route", ["cubin", "debug", "linked", "relocatable", "ptx"])
@pytest.mark.parametrize("loader", ["module", "library", "file"])
def test_the_driver_runs_code_that_holds_types(route, loader, device, stream, tmp_path):
    from cuda.bindings import driver

    code, link = code_with_types(route), None
    if route == "ptx":  # The driver may be older than NVRTC.
        code = re.sub(rb"\.version \S+", b".version 8.0", code)
    if route == "relocatable":
        link = call(driver.cuLinkCreate, 0, None, None)
        call(driver.cuLinkAddData, link, driver.CUjitInputType.CU_JIT_INPUT_CUBIN, code, len(code), b"k", 0, None, None)
        address, size = driver.cuLinkComplete(link)[1:]
        code = ctypes.string_at(int(address), size)
        call(driver.cuLinkDestroy, link)
    if loader == "library":
        owner, unload = call(driver.cuLibraryLoadData, code, None, None, 0, None, None, 0), driver.cuLibraryUnload
        function = call(driver.cuKernelGetFunction, call(driver.cuLibraryGetKernel, owner, b"scale"))
    else:
        (tmp_path / "code").write_bytes(code)
        load = (driver.cuModuleLoad, bytes(tmp_path / "code")) if loader == "file" else (driver.cuModuleLoadData, code)
        owner, unload = call(*load), driver.cuModuleUnload
        function = call(driver.cuModuleGetFunction, owner, b"scale")
    buffer = device.allocate(4, stream=stream)
    write(buffer, np.float32(3).tobytes(), stream)
    arguments = (2.0, int(buffer.handle)), (ctypes.c_float, ctypes.c_void_p)
    call(driver.cuLaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, stream.handle, arguments, 0)
    assert np.frombuffer(read(buffer, stream), "f4")[0] == 6
    call(unload, owner)


@pytest.mark.parametrize("route", ["cubin", "linked"])
def test_cupy_runs_code_that_holds_types(route, device, tmp_path):
    cupy = pytest.importorskip("cupy")
    (tmp_path / "k.cubin").write_bytes(code_with_types(route))
    x = cupy.full(1, 3, "f4")
    cupy.RawModule(path=str(tmp_path / "k.cubin")).get_function("scale")((1,), (1,), (np.float32(2), x))
    assert x.get()[0] == 6


def test_an_int_reaches_a_float_parameter_by_value_after_a_trip_through_bytes(run):
    cubin = Program('extern "C" __global__ void put(float* out, float value) { *out = value; }').compile().code
    assert run(ObjectCode.from_cubin(cubin).get_kernel("put"), np.zeros(1, "f4"), 2)[0] == 2


def test_a_template_linked_by_lto_is_fetched_by_its_name(run):
    parts = Program(CALLER).compile("ltoir", ["apply<float>"]), Program(CALLEE).compile("ltoir")
    code = pickle.loads(pickle.dumps(Linker(*parts, options={"link_time_optimization": True}).link("cubin")))
    for name in ("apply<float>", "apply", "apply_c"):
        assert run(code.get_kernel(name), np.zeros(1, "f4"), 2.5)[0] == 5
    assert run(pickle.loads(pickle.dumps(code.get_kernel("apply_c"))), np.zeros(1, "f4"), 2.5)[0] == 5


def test_an_nvvm_kernel_calls_libdevice(run):
    code = Program(nvvm_kernel("__nv_exp2f"), "nvvm", {"use_libdevice": True}).compile()
    assert run(code.get_kernel("apply"), np.zeros(1, "f4"), 3.0)[0] == pytest.approx(8)


def test_a_constant_table_is_filled_and_a_counter_read(run, stream):
    source = """
        namespace tables { __constant__ float weights[4]; }
        __device__ int calls;
        __global__ void weigh(float* x) { x[threadIdx.x] *= tables::weights[threadIdx.x]; atomicAdd(&calls, 1); }
    """
    code = Program(source).compile()
    write(code.get_global("tables::weights"), np.array([1, 2, 3, 4], "f4").tobytes(), stream)
    assert list(run(code.get_kernel("weigh"), np.full(4, 10, "f4"), block=4)) == [10, 20, 30, 40]
    assert np.frombuffer(read(code.get_global("calls"), stream), "i4")[0] == 4
    # A cache hit has variables of its own.
    assert np.frombuffer(read(Program(source).compile().get_global("calls"), stream), "i4")[0] == 0


def test_200_kb_of_dynamic_shared_memory(run, device):
    source = """
        __global__ void reverse(int* x, int n) {
            extern __shared__ int tile[];
            for (int i = threadIdx.x; i < n; i += blockDim.x) tile[i] = x[i];
            __syncthreads();
            for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = tile[n - 1 - i];
        }
    """
    data = np.arange(200 * 256, dtype="i4")
    if device.properties.max_shared_memory_per_block_optin < data.nbytes:
        pytest.skip("the device has less shared memory")
    result = run(Program(source).compile().get_kernel("reverse"), data, len(data), block=256, shmem_size=data.nbytes)
    np.testing.assert_array_equal(result, data[::-1])


@pytest.mark.parametrize(
    "declaration",
    [
        "__global__ void put(float* out, float value)",
        'extern "C" __global__ void put(float* out, float value)',
        'extern "C" __global__ void put(float* out, __half value)',
        '#define KERNEL extern "C" __global__ void\nKERNEL put(float* out, float value)',
        '#define KERNEL extern "C" __global__ void\nKERNEL put(float* out, __half value)',
    ],
)
def test_a_python_float_arrives_by_value(declaration, run):
    kernel = Program(f"#include <cuda_fp16.h>\n{declaration} {{ *out = value; }}").compile().get_kernel("put")
    assert run(kernel, np.zeros(1, "f4"), 2.5)[0] == 2.5


@pytest.mark.parametrize("saved", [lambda t: t, lambda t: t + b"\0", lambda t: f"// é{t.decode()}".encode("utf-16")])
def test_ptx_loads_however_it_was_saved(saved, run):
    assert run(ObjectCode.from_ptx(saved(hand_written())).get_kernel("put"), np.zeros(1, "f4"), 2.5)[0] == 2.5


def test_ptx_newer_than_the_driver_names_both_versions(device):
    with pytest.raises(core.CUDAError, match=r"PTX 99\.0, too new for this driver \(CUDA \d+\.\d\)"):
        ObjectCode.from_ptx(hand_written("99.0")).get_kernel("put")


def test_ptx_with_an_unresolved_external_is_a_link_error(device):
    text = hand_written(declaration=".extern .func elsewhere_f();", call="call elsewhere_f, ();")
    with pytest.raises(core.CUDAError, match=r"(?s)elsewhere_f.*link the parts"):
        ObjectCode.from_ptx(text).get_kernel("put")


def test_a_cubin_for_another_architecture_says_so(device):
    code = Program(SCALE, options={"arch": "sm_80" if device.arch == "75" else "sm_75"}).compile()
    with pytest.raises(core.CUDAError, match="another architecture"):
        code.get_kernel("scale")


@pytest.fixture
def without_nvjitlink(device, monkeypatch):
    monkeypatch.setattr("cuda.core._compiler.backends.link_backends.has_nvjitlink", lambda: False)
    assert Linker.which_backend() == "driver"


@pytest.mark.parametrize("options", [{}, {"max_register_count": 32, "lineinfo": True}, {"debug": True}])
def test_the_drivers_linker_compiles_ptx(options, without_nvjitlink, run):
    program = Program(hand_written().decode(), "ptx", options)
    code = program.compile()
    assert (program.backend, code.code[:4]) == ("driver", b"\x7fELF")
    assert run(code.get_kernel("put"), np.zeros(1, "f4"), 2.5)[0] == 2.5


def test_the_drivers_linker_joins_ptx_on_a_thread_without_a_context(without_nvjitlink, run):
    parts = ObjectCode.from_ptx(CALLS_TWICE), ObjectCode.from_ptx(DEFINES_TWICE)
    with ThreadPoolExecutor(1) as pool:
        linker = pool.submit(Linker, *parts, options={"verbose": True}).result()
        code = pool.submit(linker.link, "cubin").result()
    linker.close()
    assert run(code.get_kernel("put"), np.zeros(1, "f4"), 2.5)[0] == 5
    assert "put" in linker.get_info_log()


def test_the_drivers_linker_joins_cubins(without_nvjitlink, run):
    parts = [Program(text, options={"relocatable_device_code": True}).compile() for text in (CALLER, CALLEE)]
    assert run(Linker(*parts).link("cubin").get_kernel("apply_c"), np.zeros(1, "f4"), 2.5)[0] == 5


def test_the_drivers_linker_reports_errors_with_its_log(without_nvjitlink):
    with pytest.raises(core.CUDAError, match="twice"):
        Linker(ObjectCode.from_ptx(CALLS_TWICE)).link("cubin")
    with pytest.raises(core.CUDAError, match="nonsense"):
        Program(hand_written(call="nonsense %value;").decode(), "ptx").compile()
