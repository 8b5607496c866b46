"""The driver's batched copy, which is also the only copy that takes options."""

from libc.string cimport memset

from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._memory.host_span cimport HintedCopier
from cuda.core._memory.location_struct cimport location_struct
from cuda.core._memory.pageable cimport explain_refusal, least_staged_size, stage

from cuda.core._driver.runtime import driver_version
from cuda.core._memory.locations import driver_location
from cuda.core._memory.options import CopyOptions
from cuda.core._support.options import as_options


cdef class Hinted(HintedCopier):
    cdef bint copy(self, Submission& work, Span* target, Span* source, object options, const char* operation) except -1:
        cdef CopyList copies
        check(work.stop_pending(), "Sending a batch")
        add(copies, work, target, source, options, True, operation)
        return submit(copies, handle_of(work), work.is_capturing, operation)


HINTED: object = Hinted()


cdef int add(
    CopyList& batch, Submission& work, Span* target, Span* source, object options, bint is_new, const char* operation
) except -1:
    """Add a copy with the `options` of the one before unless `is_new`. A large pageable copy is made at once."""
    cdef cu.CUmemcpyAttributes attributes = attributes_of(options) if is_new else batch.latest
    cdef size_t size = source.size
    batch.is_changed = is_new or batch.is_changed
    batch.latest = attributes
    if (target.is_pageable or source.is_pageable) and size >= least_staged_size:
        size *= not stage(work, target.address, source.address, size, operation)
    if not size:
        return 0
    if batch.is_changed:
        batch.is_changed = False
        batch.starts.push_back(batch.sizes.size())
        batch.attributes.push_back(attributes)
    batch.targets.push_back(target.address)
    batch.sources.push_back(source.address)
    batch.sizes.push_back(size)
    return 0


cdef cu.CUmemcpyAttributes attributes_of(object options) except *:
    cdef cu.CUmemcpyAttributes attributes
    memset(&attributes, 0, sizeof(attributes))
    attributes.srcAccessOrder = cu.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    if options is None:
        return attributes
    options = as_options(CopyOptions, options)
    if options.src_access_order == "during_api_call":
        attributes.srcAccessOrder = cu.CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL
    elif options.src_access_order == "any":
        attributes.srcAccessOrder = cu.CU_MEMCPY_SRC_ACCESS_ORDER_ANY
    if options.src_location_hint is not None:
        attributes.srcLocHint = location_struct(driver_location(options.src_location_hint, "src_location_hint"))
    if options.dst_location_hint is not None:
        attributes.dstLocHint = location_struct(driver_location(options.dst_location_hint, "dst_location_hint"))
    if options.overlap_mode != "default":
        attributes.flags = cu.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
    return attributes


cdef bint submit(CopyList& batch, cu.CUstream stream, bint is_capturing, const char* operation) except -1:
    """Queue the batch. Returns whether a source that had to be read during the call is still to be read."""
    cdef size_t i, count = batch.sizes.size()
    cdef bint reads_now = False
    # The driver's batch refuses the legacy stream and cannot be captured.
    if count and <size_t>stream != 1 and not is_capturing and driver_version() >= 13000:
        status = driver.cuMemcpyBatchAsync(
            batch.targets.data(), batch.sources.data(), batch.sizes.data(), count,
            batch.attributes.data(), batch.starts.data(), batch.starts.size(), stream,
        )
        return check_copies(status, batch, operation)
    for i in range(batch.attributes.size()):
        reads_now |= batch.attributes[i].srcAccessOrder == cu.CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL
    if reads_now and is_capturing:
        raise TypeError("A captured copy runs with its graph, so its src_access_order cannot be 'during_api_call'.")
    for i in range(count):
        check_copies(driver.cuMemcpyAsync(batch.targets[i], batch.sources[i], batch.sizes[i], stream), batch, operation)
    return reads_now


cdef int check_copies(cu.CUresult status, CopyList& batch, const char* operation) except -1:
    cdef size_t i
    for i in range(batch.sizes.size() if status != cu.CUDA_SUCCESS else 0):
        explain_refusal(status, batch.targets[i], batch.sizes[i], operation)
        explain_refusal(status, batch.sources[i], batch.sizes[i], operation)
    return check(status, operation)
