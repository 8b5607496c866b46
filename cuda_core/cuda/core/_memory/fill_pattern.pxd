# The values that the driver can fill memory with, for buffers, arrays and graph nodes alike.

from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

from cuda_h cimport driver

from cuda.core._driver.runtime cimport check
from cuda.core._execution.batch cimport BatchBox, may_wait_in_batch
from cuda.core._lifetime.handles cimport Submission
from cuda.core._lifetime.queueing cimport handle_of
from cuda.core._memory.host_span cimport host_span


cdef inline size_t read_pattern(object value, uint32_t* bits) except 0:
    """Store the bits of an int, a NumPy scalar or bytes, and return their width: 1, 2 or 4 bytes."""
    bits[0] = 0
    if isinstance(value, int):
        if not 0 <= value < 256:
            raise OverflowError(f"An int fills bytes, so it must be from 0 to 255, not {value}. Try np.int32.")
        bits[0] = value
        return 1
    span = host_span(value, False)
    if span is None:
        raise TypeError(f"value must be an int, a NumPy scalar or bytes, not {type(value).__name__}")
    if span.view.len not in (1, 2, 4):
        raise ValueError(f"The fill pattern must have 1, 2 or 4 bytes, not {span.view.len}.")
    memcpy(bits, span.view.buf, span.view.len)
    return span.view.len


cdef inline int queue_fill(
    Submission& work, size_t start, size_t size, uint32_t bits, size_t width, const char* operation
) except -1:
    if not size:
        return 0
    if work.pending != NULL and may_wait_in_batch(work, start, start, operation):
        return check((<BatchBox*>work.pending).add_fill(work, start, size, bits, width), "Sending a batch")
    if width == 1:
        return check(driver.cuMemsetD8Async(start, <uint8_t>bits, size, handle_of(work)), operation)
    if width == 2:
        return check(driver.cuMemsetD16Async(start, <uint16_t>bits, size // 2, handle_of(work)), operation)
    return check(driver.cuMemsetD32Async(start, bits, size // 4, handle_of(work)), operation)
