"""Copies in batches, and copies with options."""

from libc.string cimport memset
from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._lifetime.handles cimport Submission
from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.waiting cimport wait_for
from cuda.core._execution.stream cimport begin_on
from cuda.core._memory.buffer cimport Span, read_span
from cuda.core._memory.location cimport as_location

from cuda.core._driver.runtime import driver_version
from cuda.core._memory.batches import batch_of, one_for_each
from cuda.core._memory.options import CopyOptions
from cuda.core._memory.places import place_of
from cuda.core._support.options import as_options


cdef cppclass Batch:
    vector[cu.CUdeviceptr] targets, sources
    vector[size_t] sizes
    vector[cu.CUmemcpyAttributes] attributes
    vector[size_t] starts  # For each entry of `attributes`, the first copy that it applies to.


def copy_batch(
    stream: IsStreamType,
    srcs: Sequence[Buffer],
    dsts: Sequence[Buffer],
    *,
    options: CopyOptions | Sequence[CopyOptions] | None = None,
) -> None:
    """Copy each source to its destination, with one set of options or one for each.

    The copies run in any order, so none may write what another reads or writes. Host arrays can stand for buffers, and
    the call then returns when the batch has finished.
    """
    cdef Submission work
    cdef Batch batch
    cdef Span source, target
    cdef bint is_pageable = False
    sources, targets = batch_of(srcs, "srcs"), batch_of(dsts, "dsts")
    if len(sources) != len(targets):
        raise ValueError(f"copy_batch: srcs has {len(sources)} buffers, but dsts has {len(targets)}.")
    begin_on(work, stream, "copy_batch")
    previous = None
    for i, chosen in enumerate(one_for_each(options, sources, "options")):
        read_span(sources[i], work, False, &source)
        read_span(targets[i], work, True, &target)
        if source.size != target.size:
            raise ValueError(f"copy_batch: srcs[{i}] has {source.size} bytes, but dsts[{i}] has {target.size}.")
        if source.size:
            add(batch, target.address, source.address, source.size, chosen, chosen is not previous)
            is_pageable |= source.is_pageable or target.is_pageable
            previous = chosen
    cdef bint must_wait = submit(batch, work.handle, work.is_capturing, "copy_batch")
    check(work.finish(), "copy_batch")
    if must_wait or (is_pageable and not work.is_capturing):
        wait_for(work.stream.get(), "copy_batch")


def copy_one(target: int, source: int, size: int, options: object, size_t stream, is_capturing: bool) -> bool:
    """Queue a copy with options in the current context. Returns whether the caller must wait for the stream."""
    cdef Batch batch
    if size:
        add(batch, target, source, size, options, True)
    return submit(batch, <cu.CUstream>stream, is_capturing, "A copy with options")


cdef int add(Batch& batch, size_t target, size_t source, size_t size, object options, bint is_new) except -1:
    if is_new or batch.starts.empty():
        batch.starts.push_back(batch.sizes.size())
        batch.attributes.push_back(attributes_of(options))
    batch.targets.push_back(target)
    batch.sources.push_back(source)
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
        attributes.srcLocHint = as_location(place_of(options.src_location_hint, "src_location_hint"))
    if options.dst_location_hint is not None:
        attributes.dstLocHint = as_location(place_of(options.dst_location_hint, "dst_location_hint"))
    if options.overlap_mode != "default":
        attributes.flags = cu.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
    return attributes


cdef bint submit(Batch& batch, cu.CUstream stream, bint is_capturing, const char* operation) except -1:
    """Queue the batch. Returns whether a source that had to be read during the call is still to be read."""
    cdef size_t i, count = batch.sizes.size()
    cdef bint reads_now = False
    # The driver's batch refuses the legacy stream and cannot be captured.
    if count and <size_t>stream != 1 and not is_capturing and driver_version() >= 13000:
        return check(
            driver.cuMemcpyBatchAsync(
                batch.targets.data(), batch.sources.data(), batch.sizes.data(), count,
                batch.attributes.data(), batch.starts.data(), batch.starts.size(), stream,
            ),
            operation,
        )
    for i in range(batch.attributes.size()):
        reads_now |= batch.attributes[i].srcAccessOrder == cu.CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL
    if reads_now and is_capturing:
        raise TypeError("A captured copy runs with its graph, so its src_access_order cannot be 'during_api_call'.")
    for i in range(count):
        check(driver.cuMemcpyAsync(batch.targets[i], batch.sources[i], batch.sizes[i], stream), operation)
    return reads_now
