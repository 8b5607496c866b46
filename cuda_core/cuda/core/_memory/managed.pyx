"""Managed memory: advice, prefetching and discarding."""

cimport cython
from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, require_driver
from cuda.core._execution.context cimport any_context
from cuda.core._execution.stream cimport begin_outside_capture
from cuda.core._lifetime.handles cimport MemoryRef, Placement, RelaxedScope, Submission, locate
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._memory.buffer cimport Buffer
from cuda.core._memory.location_struct cimport location_struct
from cuda.core._memory.resources.pool cimport PoolResource

from cuda.core._driver.runtime import driver_version
from cuda.core._execution.device import Device
from cuda.core._execution.host import Host
from cuda.core._memory.batches import batch_of, one_for_each
from cuda.core._memory.locations import DEVICE, HOST, driver_location
from cuda.core._memory.resources.pool_settings import LiveSet

cdef object ANY_HOST = Host()
cdef const char* READING = "Reading managed memory's advice"


cdef class ManagedBuffer(Buffer):
    """A buffer whose pages migrate between the host and devices. Advice applies to whole pages."""

    cdef bint is_checked  # Its memory has been found to be managed.

    def prefetch(self, location: Device | Host, *, stream: IsStreamType) -> None:
        """Move the pages to `location`, in stream order."""
        migrate(stream, [self], [driver_location(location)], False, "ManagedBuffer.prefetch")

    def discard(self, *, stream: IsStreamType) -> None:
        """Give up the contents, so that they need not be moved. It needs CUDA 13."""
        migrate(stream, [self], [], True, "ManagedBuffer.discard")

    def discard_prefetch(self, location: Device | Host, *, stream: IsStreamType) -> None:
        """Give up the contents, and make the pages ready at `location`. It needs CUDA 13."""
        migrate(stream, [self], [driver_location(location)], True, "ManagedBuffer.discard_prefetch")

    @property
    def read_mostly(self) -> bool:
        """Whether each reader keeps its own copy, which makes writing slow."""
        cdef RelaxedScope scope
        cdef MemoryRef _pinned = begin_reading(self, scope)
        return query(self, cu.CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY) != 0

    @read_mostly.setter
    def read_mostly(self, value: bool) -> None:
        advise(self, cu.CU_MEM_ADVISE_SET_READ_MOSTLY if value else cu.CU_MEM_ADVISE_UNSET_READ_MOSTLY, ANY_HOST)

    @property
    def preferred_location(self) -> Device | Host | None:
        """Where the pages should stay, if anywhere."""
        return query_location(
            self, cu.CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE, cu.CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID
        )

    @preferred_location.setter
    def preferred_location(self, value: Device | Host | None) -> None:
        if value is None:
            advise(self, cu.CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, ANY_HOST)
        else:
            advise(self, cu.CU_MEM_ADVISE_SET_PREFERRED_LOCATION, value)

    @property
    def last_prefetch_location(self) -> Device | Host | None:
        """Where the latest prefetch was to, if every page agrees. That prefetch may not have finished."""
        return query_location(
            self,
            cu.CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE,
            cu.CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID,
        )

    @property
    def accessed_by(self) -> AccessedBySet:
        """The locations that keep the pages mapped wherever they are, as a set that can be changed."""
        self.pin()
        return AccessedBySet(self)

    @accessed_by.setter
    def accessed_by(self, locations: Iterable[Device | Host]) -> None:
        self.pin()
        wanted, present = {number_of(accessor(location)) for location in locations}, accessors_of(self)
        for number in wanted:
            if number not in present:
                advise(self, cu.CU_MEM_ADVISE_SET_ACCESSED_BY, location_of(number))
        for number in present:
            if number not in wanted:
                advise(self, cu.CU_MEM_ADVISE_UNSET_ACCESSED_BY, location_of(number))


@cython.embedsignature(False)
class AccessedBySet(LiveSet[Device | Host]):
    """The devices, and possibly `Host()`, that keep a managed buffer's pages mapped."""

    def __init__(self, buffer: ManagedBuffer) -> None:
        self._buffer = buffer

    def __iter__(self) -> Iterator[Device | Host]:
        return iter([location_of(number) for number in accessors_of(self._buffer)])

    def __len__(self) -> int:
        return len(accessors_of(self._buffer))

    def __contains__(self, location: object) -> bool:
        return number_of(location) in accessors_of(self._buffer)

    def add(self, location: Device | Host) -> None:
        """Keep the pages mapped for `location`."""
        advise(self._buffer, cu.CU_MEM_ADVISE_SET_ACCESSED_BY, accessor(location))

    def discard(self, location: Device | Host) -> None:
        """Stop keeping the pages mapped for `location`, if they are."""
        if location in self:
            advise(self._buffer, cu.CU_MEM_ADVISE_UNSET_ACCESSED_BY, location)


def prefetch_batch(
    stream: IsStreamType, buffers: Sequence[Buffer], locations: Device | Host | Sequence[Device | Host]
) -> None:
    """Move managed buffers to one location, or each to its own."""
    batch = batch_of(buffers, "buffers")
    migrate(stream, batch, destinations_for(locations, batch), False, "prefetch_batch")


def discard_batch(stream: IsStreamType, buffers: Sequence[Buffer]) -> None:
    """Give up the contents of managed buffers. It needs CUDA 13."""
    migrate(stream, batch_of(buffers, "buffers"), [], True, "discard_batch")


def discard_prefetch_batch(
    stream: IsStreamType, buffers: Sequence[Buffer], locations: Device | Host | Sequence[Device | Host]
) -> None:
    """Give up the contents of managed buffers, and make their pages ready at `locations`. It needs CUDA 13."""
    batch = batch_of(buffers, "buffers")
    migrate(stream, batch, destinations_for(locations, batch), True, "discard_prefetch_batch")


cdef list accessors_of(Buffer buffer):
    """Ordinals of devices, and -1 for the host."""
    cdef int count
    cdef vector[int] numbers
    cdef RelaxedScope scope
    cdef MemoryRef _pinned = begin_reading(buffer, scope)
    check(driver.cuDeviceGetCount(&count), "Counting devices")
    numbers.assign(count + 1, -2)
    query_into(buffer, cu.CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, numbers.data(), numbers.size())
    return [number for number in numbers if number >= -1]


cdef object number_of(object location):
    """As `accessors_of` gives it, or None for what cannot be among them."""
    return location.device_id if isinstance(location, Device) else -1 if location is ANY_HOST else None


cdef object location_of(int number):
    return ANY_HOST if number == -1 else Device(number)


cdef list destinations_for(object locations, list batch):
    return [driver_location(location) for location in one_for_each(locations, batch, "locations")]


cdef object accessor(object location):
    if driver_location(location)[0] not in (DEVICE, HOST):
        raise ValueError(f"accessed_by holds devices and Host(), not a NUMA node such as {location}.")
    return location


cdef MemoryRef pin_managed(object buffer) except *:
    cdef Placement placement
    if not isinstance(buffer, Buffer):
        raise TypeError(f"Expected a Buffer, not {type(buffer).__name__}")
    cdef MemoryRef box = (<Buffer>buffer).pin()
    if isinstance(buffer, ManagedBuffer) and (<ManagedBuffer>buffer).is_checked:
        return box
    resource = (<Buffer>buffer).memory_resource
    if isinstance(resource, PoolResource) and (<PoolResource>resource)._buffer_type is ManagedBuffer:
        return box
    check(locate((<Buffer>buffer).address, placement), "Locating a buffer")
    if (<Buffer>buffer).nbytes and not placement.is_managed:
        raise ValueError(f"{buffer} is not managed memory: allocate it from a ManagedMemoryResource.")
    if isinstance(buffer, ManagedBuffer):
        (<ManagedBuffer>buffer).is_checked = True
    return box


cdef int advise(Buffer buffer, cu.CUmem_advise advice, object location) except -1:
    cdef MemoryRef _pinned = pin_managed(buffer)
    cdef cu.CUmemLocation target = location_struct(driver_location(location))
    cdef RelaxedScope scope
    check(scope.enter(any_context("Advising on managed memory")), "Advising on managed memory")
    if buffer.nbytes:
        check(driver.cuMemAdvise(buffer.address, buffer.nbytes, advice, target), "Advising on managed memory")
    return 0


cdef MemoryRef begin_reading(Buffer buffer, RelaxedScope& scope) except *:
    """`query` needs both the scope and the reference that this returns."""
    cdef MemoryRef box = pin_managed(buffer)
    check(scope.enter(any_context(READING)), READING)
    return box


cdef int query_into(Buffer buffer, cu.CUmem_range_attribute attribute, int* values, size_t count) except -1:
    """For an empty buffer, `values` stay as they are."""
    if buffer.nbytes:
        check(driver.cuMemRangeGetAttribute(values, 4 * count, attribute, buffer.address, buffer.nbytes), READING)
    return 0


cdef int query(Buffer buffer, cu.CUmem_range_attribute attribute) except? -1:
    cdef int value = 0
    query_into(buffer, attribute, &value, 1)
    return value


cdef object query_location(Buffer buffer, cu.CUmem_range_attribute kind, cu.CUmem_range_attribute number):
    cdef RelaxedScope scope
    cdef MemoryRef _pinned = begin_reading(buffer, scope)
    cdef int where = query(buffer, kind)
    if where == cu.CU_MEM_LOCATION_TYPE_DEVICE:
        return Device(query(buffer, number))
    if where == cu.CU_MEM_LOCATION_TYPE_HOST_NUMA:
        return Host(query(buffer, number))
    return ANY_HOST if where else None


cdef int migrate(object stream, list buffers, list destinations, bint discards, const char* operation) except -1:
    """Discard the buffers, prefetch them to `destinations`, or both."""
    cdef vector[cu.CUdeviceptr] addresses
    cdef vector[size_t] sizes, indices
    cdef vector[cu.CUmemLocation] targets
    cdef Submission work
    cdef size_t i
    cdef cu.CUresult status = cu.CUDA_SUCCESS
    cdef bint has_batches = driver_version() >= 13000
    if discards and not has_batches:
        require_driver(13000, operation.decode())
    begin_outside_capture(work, stream, operation)
    for i, buffer in enumerate(buffers):
        work.use(pin_managed(buffer))
        if (<Buffer>buffer).nbytes:
            indices.push_back(sizes.size())
            addresses.push_back((<Buffer>buffer).address)
            sizes.push_back((<Buffer>buffer).nbytes)
            if destinations:
                targets.push_back(location_struct(destinations[i]))
    cdef size_t count = sizes.size()
    # The driver's batched calls refuse the legacy stream, so there we prefetch one by one. A discard only allows the
    # driver to lose the data, so it is correct to skip it.
    if not count or <size_t>work.handle == 1 or not has_batches or (count == 1 and not discards):
        for i in range(targets.size()):
            check(driver.cuMemPrefetchAsync(addresses[i], sizes[i], targets[i], 0, handle_of(work)), operation)
    elif not destinations:
        status = driver.cuMemDiscardBatchAsync(addresses.data(), sizes.data(), count, 0, handle_of(work))
    elif discards:
        status = driver.cuMemDiscardAndPrefetchBatchAsync(
            addresses.data(), sizes.data(), count, targets.data(), indices.data(), count, 0, handle_of(work)
        )
    else:
        status = driver.cuMemPrefetchBatchAsync(
            addresses.data(), sizes.data(), count, targets.data(), indices.data(), count, 0, handle_of(work)
        )
    check(status, operation)
    return check(work.finish(), operation)
