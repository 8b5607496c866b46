import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest

from arrays.producers import (
    CPU,
    CUDA,
    CudaInterface,
    DLTensor,
    ExchangeAPI,
    SetError,
    Versioned,
    capsule_pointer,
    make_tensor,
)
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView
from support import UNCACHED, busy, call, driver, read, run_script, write

extension = pytest.mark.extension
FLOAT32 = np.dtype("f4")


def is_idle(handle):
    return driver.cuStreamQuery(handle)[0] == driver.CUresult.CUDA_SUCCESS


def exchange_api():
    return ExchangeAPI.from_address(
        capsule_pointer(StridedMemoryView.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    )


def test_a_buffer_exports_its_bytes(device, stream):
    buffer = device.allocate(48, stream=stream)
    assert buffer.__dlpack_device__() == (CUDA, 0)
    capsule = buffer.__dlpack__(max_version=(1, 0))
    tensor = Versioned.from_address(capsule_pointer(capsule, b"dltensor_versioned")).tensor
    assert (tensor.data, tensor.ndim, tensor.shape[0], tensor.code, tensor.bits) == (buffer.handle, 1, 48, 0, 8)
    view = StridedMemoryView.from_dlpack(buffer, -1)
    assert (view.shape, view.strides, view.dtype, view.device_id) == ((48,), (1,), np.int8, 0)
    buffer.close()
    for export in (buffer.__dlpack__, buffer.__dlpack_device__):
        with pytest.raises(RuntimeError):
            export()


def test_a_host_buffer_exports_to_numpy(device):
    array = np.arange(4, dtype="i1")
    assert np.from_dlpack(Buffer.from_handle(array.ctypes.data, 4, owner=array)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("max_version", "name"), [(None, "dltensor"), ((0, 8), "dltensor"), ((2, 0), "dltensor_versioned")]
)
def test_max_version_chooses_the_capsule(max_version, name):
    assert f'"{name}"' in repr(StridedMemoryView.from_dlpack(np.zeros(2), -1).__dlpack__(max_version=max_version))


@pytest.mark.parametrize(
    "keywords", [{"dl_device": (CUDA, 0), "copy": False}, {"dl_device": (7, 0)}, {"max_version": 1}]
)
def test_what_an_export_cannot_do_is_a_buffer_error(keywords):
    with pytest.raises(BufferError):
        StridedMemoryView.from_dlpack(np.zeros(2), -1).__dlpack__(**keywords)


@extension
@pytest.mark.fake
@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("consumer", [None, 1, 2, "other"])
@pytest.mark.unsanitized
def test_an_export_makes_pending_work_visible(consumer, as_view, device, stream):
    home, other = device.create_stream(), device.create_stream()
    consumer = int(other.handle) if consumer == "other" else consumer
    for working in (home, stream):
        buffer = device.allocate(16, stream=home)
        exporter = StridedMemoryView.from_buffer(buffer, (4,), dtype=FLOAT32) if as_view else buffer
        home.sync()
        call(driver.cuCtxSynchronize)
        with busy(working):
            buffer.fill(1, stream=working)
            exporter.__dlpack__(stream=-1)
            assert is_idle(consumer or 1)
            exporter.__dlpack__(stream=consumer)
            assert not is_idle(consumer or 1)


@extension
@pytest.mark.fake
@pytest.mark.parametrize("on_legacy", [False, True])
@pytest.mark.driver(12050)
def test_memory_outlives_a_consumer_and_its_queued_work(on_legacy, device, stream, fake):
    consumer = 1 if on_legacy else int(call(driver.cuStreamCreate, 1))
    buffer = device.allocate(UNCACHED, stream=stream)
    address, capsule = buffer.handle, buffer.__dlpack__(stream=consumer)
    buffer.close()
    stream.sync()
    assert fake.is_live(address)
    with fake.held(consumer):
        call(driver.cuMemsetD8Async, address, 1, 16, consumer)
        if not on_legacy:
            call(driver.cuStreamDestroy, consumer)
        del capsule
        assert fake.is_live(address)
    call(driver.cuCtxSynchronize)
    stream.sync()
    stream.sync()
    assert not fake.is_live(address)


@extension
@pytest.mark.unsanitized
def test_the_cuda_interface_describes_a_view(device, stream):
    view = device.empty((4, 6), "u1,<f4", stream=stream)
    interface = view[::-1, 1].__cuda_array_interface__
    assert interface["data"] == (view.ptr + 95, False)
    assert (interface["shape"], interface["strides"], interface["stream"]) == ((4,), (-30,), 1)
    assert view.__cuda_array_interface__["strides"] is None
    assert view[:0].__cuda_array_interface__["data"][0] == 0
    assert StridedMemoryView.from_any_interface(CudaInterface(0, **interface), -1).dtype == view.dtype
    assert not hasattr(StridedMemoryView.from_dlpack(np.zeros(1), -1), "__cuda_array_interface__")
    with busy(stream):
        assert not is_idle(view.__cuda_array_interface__["stream"])


def test_the_exchange_api_lends_describes_and_adopts():
    array = np.arange(6, dtype="f4").reshape(2, 3).T
    api, view, gone = exchange_api(), StridedMemoryView.from_dlpack(array, -1), weakref.ref(array)
    tensor, managed, result = DLTensor(), ctypes.POINTER(Versioned)(), ctypes.py_object()
    stream = ctypes.c_void_p(5)
    assert api.version[0] == 1
    assert (api.current_stream(CUDA, 0, stream), stream.value) == (0, None)
    assert api.describe(view, tensor) == 0
    assert (tensor.data, tensor.shape[:2], tensor.strides[:2]) == (array.ctypes.data, [3, 2], [1, 3])
    assert api.to_managed(view, managed) == api.from_managed(managed, result) == 0
    adopted = result.value
    ctypes.pythonapi.Py_DecRef(result)
    assert (type(adopted), adopted.ptr, adopted.shape) == (StridedMemoryView, view.ptr, (3, 2))
    with pytest.raises(TypeError):
        api.describe(array, tensor)
    del array, view
    assert gone() is not None
    del adopted
    gc.collect()
    assert gone() is None


@extension
def test_the_exchange_api_allocates(device):
    api, managed, errors = exchange_api(), ctypes.POINTER(Versioned)(), []
    report = SetError(lambda _, kind, message: errors.append(kind))
    for kind in (CPU, CUDA):
        assert api.allocate(make_tensor(0, (2, 5), device=(kind, 0)), managed, None, report) == 0
        tensor = managed[0].tensor
        assert (bool(tensor.data), tensor.device[0], tensor.shape[:2], tensor.strides[:2]) == (
            True,
            kind,
            [2, 5],
            [5, 1],
        )
        thread = threading.Thread(target=managed[0].deleter, args=[managed])  # With neither the GIL nor a context.
        thread.start()
        thread.join()
    assert api.allocate(make_tensor(0, (2,), device=(10, 0)), managed, None, report) == -1
    assert errors == [b"NotImplementedError"]


@extension
def test_a_consumer_may_hold_a_tensor_until_exit():
    script = """
        import numpy as np
        from cuda.core import Device
        from cuda.core.utils import StridedMemoryView
        array = np.from_dlpack(StridedMemoryView.from_dlpack(np.zeros(3), -1)[1:])
        capsule = Device().empty(3, "f4", stream=Device().default_stream).__dlpack__()
    """
    assert run_script(script).stderr == ""


@extension
def test_buffers_copy_to_and_from_device_arrays(device, stream):
    buffer, other = device.allocate(16, stream=stream), device.allocate(16, stream=stream)
    write(other, bytes(range(16)), stream)
    buffer.copy_from(CudaInterface(other.handle), stream=stream)
    assert read(buffer, stream) == bytes(range(16))
    view = device.empty((2, 8), "u1", stream=stream)
    assert buffer.copy_to(view, stream=stream) is view
    assert view.to_numpy(stream=stream).tobytes() == bytes(range(16))
    for array, error, words in [
        (CudaInterface(other.handle, (2,), strides=(8,)), ValueError, "C-contiguous"),
        (CudaInterface(other.handle, readonly=True), ValueError, "read-only"),
        (CudaInterface(other.handle, (3,)), ValueError, "12"),
        ([1], TypeError, "list"),
    ]:
        with pytest.raises(error, match=words):
            buffer.copy_to(array, stream=stream)
