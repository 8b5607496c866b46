"""What correct programs for NVIDIA's package rely on in unusual states, and what other machines do differently."""

import ctypes
import struct

import numpy as np
import pytest

from arrays.producers import ExchangeAPI
from cuda import core
from cuda.core import Buffer, Kernel, LaunchConfig, Linker, ObjectCode, Program, launch
from cuda.core.utils import StridedMemoryView
from support import compile_cubin, run_script


def code_of(name):
    return ObjectCode.from_cubin(compile_cubin(f'extern "C" __global__ void {name}(float*) {{}}'))


@pytest.mark.extension
def test_a_tensor_map_reads_bytes_as_any_type(device, stream):
    view = StridedMemoryView.from_buffer(device.allocate(4096, stream=stream), (16, 256), dtype=np.dtype("i1"))
    assert "FLOAT32" in repr(view.as_tensor_map((4, 16), data_type=np.float32))
    assert StridedMemoryView.from_any_interface(view.exporting_obj, -1).as_tensor_map((16,), data_type=np.float32)


@pytest.mark.gpu
def test_a_kernel_that_mod_does_not_hold_gives_one_warning(device):
    kernel = code_of("first").get_kernel("first")
    (other := code_of("second")).get_kernel("second")  # NVIDIA's package looks only at code that is loaded.
    with pytest.warns(UserWarning) as caught:
        Kernel.from_handle(int(kernel.handle), other)
    assert len(caught) == 1


def test_a_buffer_that_nobody_can_access_has_no_dlpack_device(device):
    class Nowhere(core.MemoryResource):
        is_device_accessible = is_host_accessible = False
        device_id = 0

        def allocate(self, size, *, stream=None):
            return Buffer.from_handle(0, size, self)

        def deallocate(self, ptr, size, *, stream=None):
            pass

    for method in (Buffer.__dlpack__, Buffer.__dlpack_device__):
        with pytest.raises(BufferError):
            method(Nowhere().allocate(4))


def test_a_foreign_kind_of_device_is_refused_before_it_is_asked():
    class Vulkan:
        def __dlpack_device__(self):
            return 7, 0

        def __dlpack__(self, **_):
            pytest.fail("It was asked.")

    with pytest.raises(BufferError):
        StridedMemoryView.from_dlpack(Vulkan(), -1)


@pytest.mark.extension
def test_the_exchange_api_refuses_null_pointers():
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
        StridedMemoryView.__dlpack_c_exchange_api__, b"dlpack_exchange_api"
    )
    for name, *_ in ExchangeAPI._fields_[2:]:
        entry = ctypes.c_void_p.from_address(address + getattr(ExchangeAPI, name).offset).value
        with pytest.raises(RuntimeError, match="null pointer"):
            ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(entry)(None, None, None, None)


@pytest.mark.extension
def test_a_dense_layout_in_c_order_keeps_its_unwritten_strides():
    layout = core.utils.StridedLayout((2, 3), None, 4)
    assert [layout.to_dense(order).strides for order in "KCF"] == [None, None, (1, 2)]


def test_a_dict_is_no_cache_and_which_backend_is_a_class_method(device):
    with pytest.raises(TypeError, match="ProgramCacheResource"):
        Program("", "c++").compile("cubin", cache={})
    assert Linker.which_backend.__self__ is Linker


@pytest.mark.fake
@pytest.mark.extension
def test_an_imported_event_has_its_descriptor_but_no_device_or_context():
    script = """
        from cuda.core import Device, Event
        own = Device().create_event({"ipc_enabled": True})
        imported = Event.from_ipc_descriptor(own.ipc_descriptor)
        assert imported.ipc_descriptor is own.ipc_descriptor
        print(imported.device, imported.context)
    """
    assert run_script(script).stdout.split() == ["None", "None"]


@pytest.mark.extension
def test_a_green_contexts_stream_is_wrapped_by_a_driver_that_refuses_the_first_call():
    script = """
        from cuda.bindings import driver
        from cuda.core import Device, Stream
        from support import call
        (share,), _ = Device().resources.sm.split({"count": 16})
        green = Device().create_context({"resources": [share]})
        own = green.create_stream()
        raw = call(driver.cuGreenCtxStreamCreate, call(driver.cuStreamGetGreenCtx, own.handle), 1, 0)
        assert Stream.from_handle(int(raw)).context == green
    """
    run_script(script, driver_version=12080)


@pytest.mark.fake
@pytest.mark.extension
def test_memory_pinned_in_place_is_passed_by_the_devices_address(device, stream, fake):
    fake.set_attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM", 0)
    values, kernel = np.zeros(8, "f4"), code_of("first").get_kernel("first")
    with device.pin(values):
        for value in [values[1:], Buffer.from_handle(values.ctypes.data + 4, 28)] * 2:
            launch(stream, LaunchConfig(grid=1, block=1), kernel, value)
            assert fake.last_launch.arguments == [struct.pack("Q", values.ctypes.data + 4 + (1 << 48))]


@pytest.mark.extension
def test_system_says_what_to_install():
    script = """
        import cuda.bindings
        cuda.bindings.__version__ = "13.0.3"
        from cuda.core.experimental import Device
        print(Device.__name__)
        from cuda.core.experimental import system
    """
    result = run_script(script, check=False)
    assert result.stdout == "Device\n" and 'pip install "cuda-bindings>=13.3.1,<14"' in result.stderr
