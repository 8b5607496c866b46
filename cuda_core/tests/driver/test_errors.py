"""A missing or unfit driver, and failing calls."""

import pickle

import pytest

from cuda.core import CUDAError, CUDAOutOfMemoryError, CUDAWarning, NVRTCError
from support import run_script

# Twice, because the first failure must not leave a half-loaded driver behind.
FIRST_USE = """
    from cuda.core import CUDAError, Device
    for attempt in range(2):
        try:
            Device().create_stream()
        except CUDAError as error:
            print(error)
"""


def test_the_exception_hierarchy():
    assert issubclass(CUDAOutOfMemoryError, CUDAError)
    assert issubclass(CUDAOutOfMemoryError, MemoryError)
    assert issubclass(NVRTCError, CUDAError)
    assert issubclass(CUDAWarning, RuntimeWarning)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"driver": "none"}, ["driver", "install"]),
        ({"device_count": 0}, ["CUDA_ERROR_NO_DEVICE", "CUDA_VISIBLE_DEVICES"]),
        ({"driver_version": 12020}, ["12.2", "12.4", "install"]),
        ({"driver_version": 11080}, ["11.8", "12.4", "install"]),
        ({"init_result": "SYSTEM_DRIVER_MISMATCH"}, ["CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"]),
    ],
    ids=["no driver", "no device", "12.2", "11.8", "broken"],
)
def test_an_unfit_machine_gets_one_line_on_what_to_do(machine, words):
    result = run_script(FIRST_USE, **machine)
    first, second = result.stdout.lower().splitlines()
    assert first == second
    assert [word for word in words if word.lower() not in first] == []
    assert result.stderr == ""


@pytest.mark.extension
def test_configuration_and_host_memory_need_no_driver():
    source = """
        import ctypes
        from cuda.core import Buffer, LaunchConfig, MemoryResource

        class HostOnly(MemoryResource):
            is_device_accessible, is_host_accessible, device_id = False, True, -1

            def allocate(self, size, *, stream=None):
                self.memory = ctypes.create_string_buffer(size)
                return Buffer.from_handle(ctypes.addressof(self.memory), size, mr=self)

            def deallocate(self, ptr, size, *, stream=None):
                print("freed", size)

        with HostOnly().allocate(16) as buffer:
            print(buffer.is_host_accessible, LaunchConfig(grid=2, block=3).block)
    """
    result = run_script(source, driver="none")
    assert (result.stdout, result.stderr) == ("True (3, 1, 1)\nfreed 16\n", "")


@pytest.mark.extension
@pytest.mark.parametrize("version", [12040, 12080, 13000])
def test_one_binary_works_on_each_supported_driver(version):
    source = """
        import numpy as np
        from cuda.core import Device, Kernel, LaunchConfig, launch
        from support import FakeDriver, compile_kernel

        device, host = Device(), np.zeros(4, "u1")
        stream = device.create_stream()
        buffer = device.allocate(4, stream=stream)
        kernel = compile_kernel('extern "C" __global__ void one(void*) {}', "one")
        start = stream.record(options={"timing_enabled": True})
        buffer.fill(9, stream=stream)
        launch(stream, LaunchConfig(grid=1, block=1), Kernel.from_handle(kernel.handle), buffer)
        buffer.copy_to(host, stream=stream)
        device.sync()
        properties = [getattr(device.properties, name) for name in dir(device.properties) if name[0] != "_"]
        print(host, start - start, FakeDriver().last_launch.kernel, FakeDriver().take_violations())
    """
    assert run_script(source, driver_version=version).stdout == "[9 9 9 9] 0.0 one []\n"


@pytest.mark.fake
def test_a_failed_call_names_the_status_and_the_next_one_works(stream, fake):
    fake.fail("cuEventRecord", "NOT_SUPPORTED")
    with pytest.raises(CUDAError, match="CUDA_ERROR_NOT_SUPPORTED"):
        stream.record()
    assert stream.record().is_done


@pytest.mark.fake
@pytest.mark.extension
def test_an_error_carries_its_code_and_our_operation(stream, fake):
    fake.fail("cuEventRecord", "NOT_SUPPORTED")
    with pytest.raises(CUDAError, match=r"(?i)record") as error:
        stream.record()
    assert "restart" not in str(error.value)
    copy = pickle.loads(pickle.dumps(error.value))
    assert (copy.code, str(copy)) == (801, str(error.value))
    del error


@pytest.mark.fake
@pytest.mark.extension
def test_a_sticky_error_says_to_restart(stream, fake):
    fake.fail("cuEventRecord", "ILLEGAL_ADDRESS")
    with pytest.raises(CUDAError, match=r"CUDA_ERROR_ILLEGAL_ADDRESS.*earlier work.*restart"):
        stream.record()


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.extension
def test_a_faulting_kernel_raises_at_sync_and_the_process_exits_cleanly():
    source = """
        from cuda.core import CUDAError, Device, LaunchConfig, launch
        from support import compile_kernel

        stream = Device().create_stream()
        kernel = compile_kernel('extern "C" __global__ void stop() { __trap(); }', "stop")
        launch(stream, LaunchConfig(grid=1, block=1), kernel)
        try:
            stream.sync()
        except CUDAError as error:
            print(error)
    """
    result = run_script(source)
    assert "restart" in result.stdout
    assert "Traceback" not in result.stderr
