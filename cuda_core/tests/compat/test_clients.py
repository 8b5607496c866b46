"""What numba-cuda, nvmath-python, nccl4py and nvshmem4py do with cuda.core. ci/clients runs the real ones."""

import ctypes
import gc
import importlib
import pickle
import struct
import sys
import warnings
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import nvrtc, runtime

import cuda.core
from cuda.core import (
    Buffer,
    CUDAError,
    CUDAOutOfMemoryError,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    Linker,
    LinkerOptions,
    MemoryResource,
    NVRTCError,
    ObjectCode,
    Program,
    ProgramOptions,
    launch,
)
from cuda.core._utils import cuda_utils
from cuda.core._utils.cuda_utils import handle_return
from cuda.core.utils import StridedMemoryView
from support import FakeDriver, call, compile_cubin, current_context, driver, run_script

ONE_THREAD = LaunchConfig(grid=1, block=1)


class RawResource(MemoryResource):
    """Like nccl4py's and nvshmem4py's, it never calls its base's `__init__`."""

    is_device_accessible, is_host_accessible, device_id = True, False, 0

    def __init__(self, error=None):
        self.freed, self.error = [], error

    def allocate(self, size, *, stream=None):
        return Buffer.from_handle(ptr=call(driver.cuMemAlloc, size), size=size, mr=self)

    def deallocate(self, ptr, size, *, stream=None):
        call(driver.cuMemFree, int(ptr))
        self.freed.append((int(ptr), size))
        if self.error:
            raise self.error("the library has shut down")


def test_the_version_is_three_plain_numbers():
    assert [int(part) for part in cuda.core.__version__.split(".")] == [1, 3, 1]


def test_importing_everything_brings_no_modules():
    namespace = {}
    exec("from cuda.core import *", namespace)
    assert "Device" in namespace
    assert [name for name, value in namespace.items() if isinstance(value, ModuleType)] == []


def test_private_paths_give_the_public_objects():
    assert (cuda_utils.CUDAError, cuda_utils.NVRTCError) == (CUDAError, NVRTCError)
    assert importlib.import_module("cuda.core._memoryview").StridedMemoryView is StridedMemoryView
    assert importlib.import_module("cuda.core._dlpack").__name__ == "cuda.core._dlpack"


@pytest.mark.parametrize("success", [driver.CUresult(0), runtime.cudaError_t(0), nvrtc.nvrtcResult(0)], ids=repr)
@pytest.mark.parametrize(("values", "expected"), [((), None), ((0,), 0), (((),), ()), ((1, 2), (1, 2))])
def test_handle_return_gives_what_follows_the_status(success, values, expected):
    assert handle_return((success, *values)) == expected


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (driver.CUresult.CUDA_ERROR_INVALID_VALUE, CUDAError),
        (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, CUDAOutOfMemoryError),
        (runtime.cudaError_t.cudaErrorInvalidValue, CUDAError),
        (nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION, NVRTCError),
    ],
    ids=repr,
)
def test_handle_return_raises_with_the_name_of_the_status(status, error):
    with pytest.raises(error, match=status.name) as caught:
        handle_return((status, None))
    assert caught.type is error


def test_handle_return_adds_a_programs_log():
    program = handle_return(nvrtc.nvrtcCreateProgram(b"misspelt x;", b"bad.cu", 0, [], []))
    with pytest.raises(NVRTCError, match="misspelt"):
        handle_return(nvrtc.nvrtcCompileProgram(program, 0, []), handle=program)
    handle_return(nvrtc.nvrtcDestroyProgram(program))


def test_handle_return_refuses_a_bare_number():
    with pytest.raises(RuntimeError):
        handle_return((0, 5))


def test_a_views_layout_tells_byte_strides_and_contiguity():
    array = np.zeros((4, 6), "f4")
    for each, strides, flags in [
        (array.T, (4, 24), (False, True, True)),
        (array[:, ::2], (24, 8), (False, False, False)),
    ]:
        layout = StridedMemoryView.from_any_interface(each, stream_ptr=-1)._layout
        assert layout.strides_in_bytes == strides
        assert (layout.is_contiguous_c, layout.is_contiguous_f, layout.is_contiguous_any) == flags


@pytest.mark.parametrize("dtype", ["f2", "c16", "?", "M8[s]", "m8[D]", "S3", "U2", [("a", "i1"), ("b", "f8")]], ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3)], ids=str)
def test_a_host_array_is_mirrored_over_a_buffer(device, stream, dtype, shape):
    array = np.zeros(shape, dtype).T
    host = StridedMemoryView.from_array_interface(array)
    if array.nbytes:
        buffer = device.allocate(array.nbytes, stream=stream)
    else:
        buffer = Buffer.from_handle(ptr=0, size=0, mr=device.memory_resource)
    view = StridedMemoryView.from_buffer(buffer, shape=host.shape, strides=host.strides, dtype=host.dtype)
    assert (view.ptr, view.shape, view.size) == (int(buffer.handle), array.shape, array.size)
    assert view.dtype.itemsize == array.itemsize


def test_stream_ptr_may_be_a_custream(device, stream):
    buffer = device.allocate(16, stream=stream)
    interface = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (int(buffer.handle), False)}
    array = SimpleNamespace(__cuda_array_interface__=interface)
    assert StridedMemoryView.from_cuda_array_interface(array, stream_ptr=stream.handle).ptr == int(buffer.handle)


def test_a_streams_address_may_be_an_enum(device):
    class DefaultStream:
        def __cuda_stream__(self):
            return 0, driver.CUstream_flags.CU_STREAM_DEFAULT

    wrapper = device.create_stream(DefaultStream())
    wrapper.sync()
    assert int(wrapper.handle) in (0, driver.CU_STREAM_LEGACY)


def test_a_client_may_unload_a_library_itself():
    script = """
        import gc, warnings
        from cuda.core import Device, ObjectCode
        from support import call, compile_cubin, driver
        warnings.simplefilter("error")
        Device().set_current()
        cubin = compile_cubin('extern "C" __global__ void k(int) {}')
        first = ObjectCode.from_cubin(cubin)
        first.get_kernel("k")
        call(driver.cuLibraryUnload, first.handle)
        second = ObjectCode.from_cubin(cubin)
        second.handle  # The driver may give it the handle that the first had.
        del first
        gc.collect()
        print(second.get_kernel("k").num_arguments)
    """
    result = run_script(script)
    assert result.stdout == "1\n"
    assert not hasattr(cuda.core, "implementation") or result.stderr == ""


def test_loaded_code_pickles(device):
    code = ObjectCode.from_cubin(compile_cubin('extern "C" __global__ void k(int, int) {}'), name="cached")
    code.get_kernel("k")
    again = pickle.loads(pickle.dumps(code))
    assert (again.code, again.name, again.get_kernel("k").num_arguments) == (code.code, "cached", 2)


def test_contexts_may_be_pushed_and_popped_after_set_current(device):
    primary = device.context.handle
    call(driver.cuCtxPushCurrent, primary)
    stream = device.create_stream()
    device.allocate(8, stream=stream).close()
    stream.sync()
    assert int(call(driver.cuCtxPopCurrent)) == current_context() == int(primary)


# Each name spells other parameters than the kernel has, in number or in size.
@pytest.mark.parametrize(
    "symbol", ["_ZN8__main__1kB2v1E5ArrayIfLi1E1CEfb", "_ZN8__main__1kB2v1Effffff", "_ZN8__main__1kB2v1EPf9complex64"]
)
def test_a_mangled_name_need_not_describe_the_parameters(device, stream, symbol):
    source = f"""extern "C" __global__ void {symbol}(void*, long size, float* out, float x, unsigned short y, bool z) {{
        out[0] = size, out[1] = x, out[2] = y, out[3] = z;
    }}"""
    arch = f"sm_{device.arch}"
    cubin = Program(source, "c++", ProgramOptions(arch=arch, relocatable_device_code=True)).compile("cubin").code
    kernel = Linker(ObjectCode.from_cubin(cubin), options=LinkerOptions(arch=arch)).link("cubin").get_kernel(symbol)
    out = LegacyPinnedMemoryResource().allocate(16)
    launch(stream, ONE_THREAD, kernel, 0, 7, int(out.handle), ctypes.c_float(2.5), ctypes.c_uint16(9), True)
    stream.sync()
    if FakeDriver.is_loaded():
        assert b"".join(FakeDriver().last_launch.arguments) == struct.pack("=QqQfH?", 0, 7, out.handle, 2.5, 9, True)
    else:
        assert np.from_dlpack(out).view("f4").tolist() == [7, 2.5, 9, 1]


@pytest.mark.parametrize(("body", "writes"), [("", 0), ("int unused;", 1)])
def test_a_log_needs_only_write_and_is_not_written_empty(body, writes):
    class Log:
        def __init__(self):
            self.texts = []

        def write(self, text):
            self.texts.append(text)

    for _ in ("compiled", "cached"):
        log = Log()
        Program(f"__global__ void k() {{ {body} }}", "c++", ProgramOptions(arch="sm_80")).compile("ptx", logs=log)
        assert len(log.texts) == writes
        assert all("unused" in text for text in log.texts)


def test_a_buffer_returns_to_the_very_resource_that_made_it(device):
    resource = RawResource()
    buffer = resource.allocate(64)
    address = int(buffer.handle)
    assert buffer.memory_resource is resource
    buffer.close()
    assert resource.freed == [(address, 64)]


@pytest.mark.extension
def test_a_deallocate_that_raises_during_collection_only_warns(device, monkeypatch):
    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    resource = RawResource(RuntimeError)
    cycle = [resource.allocate(64)]
    cycle.append(cycle)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del cycle
        gc.collect()
    assert (len(resource.freed), unraisable) == (1, [])
    assert [(each.category, "shut down" in str(each.message)) for each in caught] == [(cuda.core.CUDAWarning, True)]
