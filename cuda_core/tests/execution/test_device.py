import json
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cuda.core import Device, MemoryResource
from support import busy, call, current_context, driver, run_script
from support.build import constants


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def public_names(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def attribute(name):
    return call(driver.cuDeviceGetAttribute, getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), 0)


def test_a_device_is_one_object_a_thread(device):
    assert Device(0) is Device() is Device(device) is Device(np.int64(0)) is device
    assert pickle.loads(pickle.dumps(device)) is device
    other = on_new_thread(Device)
    assert other is not device
    assert other.device_id == int(other) == 0


def test_all_devices_are_listed_in_order():
    devices = Device.get_all_devices()
    assert isinstance(devices, tuple)
    assert [device.device_id for device in devices] == list(range(call(driver.cuDeviceGetCount)))


def test_an_ordinal_out_of_range_is_refused(device):
    for ordinal in (-1, len(Device.get_all_devices())):
        with pytest.raises(ValueError, match=str(ordinal)):
            Device(ordinal)
        with pytest.raises(ValueError, match=str(ordinal)):
            device.can_access_peer(ordinal)
    with pytest.raises(TypeError):
        Device("0")


def test_identity_is_the_drivers(device):
    name = call(driver.cuDeviceGetName, 256, 0).partition(b"\0")[0].decode()
    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    assert device.name == name
    assert repr(device) == f"<Device 0 ({name})>"
    assert device.uuid == str(uuid.UUID(bytes=call(driver.cuDeviceGetUuid, 0).bytes))
    assert device.compute_capability == (major, minor)
    assert (device.compute_capability.major, device.compute_capability.minor) == (major, minor)
    assert device.arch == f"{major}{minor}"


# NVIDIA's package asks the CUDA runtime for it, which does not run over the fake.
@pytest.mark.extension
def test_pci_bus_id_is_the_drivers(device):
    assert device.pci_bus_id == call(driver.cuDeviceGetPCIBusId, 32, 0).partition(b"\0")[0].decode()


@pytest.mark.driver(13000)
@pytest.mark.bindings13
def test_properties_are_the_drivers(device):
    names = public_names(device.properties)
    assert len(names) >= 143
    assert {name: getattr(device.properties, name) for name in names} == {n: attribute(n.upper()) for n in names}


@pytest.mark.driver(13000)
def test_each_property_reads_its_own_attribute():
    """Most attributes are 0 or 1, so a swapped pair could hide. Here no two have the same value, or truth."""
    source = """
        import json
        from cuda.core import Device
        from support import FakeDriver

        fake, names = FakeDriver(), [name for name in dir(Device().properties) if name[0] != "_"]
        values = {}
        for name in names:
            fake.library.fake_reset_attributes()
            fake.set_attribute(name.upper(), 12345, device=1)
            values[name] = getattr(Device(1).properties, name)
        print(json.dumps(values))
    """
    zeros = dict.fromkeys(constants("CU_DEVICE_ATTRIBUTE_"), 0)
    values = json.loads(run_script(source, attributes=zeros).stdout)
    flags = {name for name, value in values.items() if value is True}
    assert {value for name, value in values.items() if name not in flags} == {12345}
    assert {name for name in values if name.startswith("can_") or name.endswith("_supported")} <= flags
    assert {"cluster_launch", "ecc_enabled", "integrated", "managed_memory", "unified_addressing"} <= flags
    assert len(flags) == 55


def test_properties_are_read_only(device):
    assert device.properties is device.properties
    with pytest.raises(AttributeError):
        device.properties.warp_size = 64
    with pytest.raises(RuntimeError):
        type(device.properties)()


def test_set_current_binds_the_primary_context(device):
    def bind():
        before = current_context()
        return before, Device(0).set_current(), current_context()

    primary = int(call(driver.cuDevicePrimaryCtxRetain, 0))
    call(driver.cuDevicePrimaryCtxRelease, 0)
    assert on_new_thread(bind) == (0, None, primary)


def test_sync_waits_for_every_stream(device, stream):
    with busy(stream):
        event = stream.record()
        assert not event.is_done
    device.sync()
    assert event.is_done


@pytest.mark.fake
def test_sync_blocks_while_a_stream_is_held(device, stream, fake):
    def sync():
        Device(0).set_current()
        Device(0).sync()

    with ThreadPoolExecutor(1) as pool:
        with fake.held(stream):
            waiting = pool.submit(sync)
            with pytest.raises(TimeoutError):
                waiting.result(0.1)
        waiting.result()


def test_allocate_uses_the_memory_resource(device, stream):
    class Counting(MemoryResource):
        def allocate(self, size, *, stream):
            sizes.append(size)
            return default.allocate(size, stream=stream)

    sizes, default = [], device.memory_resource
    assert device.allocate(8, stream=stream).memory_resource is default
    device.memory_resource = Counting()
    try:
        assert device.allocate(24, stream=stream).size == 24
    finally:
        device.memory_resource = default
    assert sizes == [24]
    with pytest.raises(TypeError):
        device.memory_resource = 3


@pytest.mark.multi_gpu
def test_the_default_device_follows_the_current_context(device):
    Device(1).set_current()
    assert Device() is Device(1)
    call(driver.cuCtxSetCurrent, device.context.handle)
    assert Device() is device


@pytest.mark.multi_gpu
def test_peer_access_is_the_drivers(device):
    assert device.can_access_peer(device) is True
    assert device.can_access_peer(1) is device.can_access_peer(Device(1))
    assert device.can_access_peer(1) == call(driver.cuDeviceCanAccessPeer, 0, 1)
