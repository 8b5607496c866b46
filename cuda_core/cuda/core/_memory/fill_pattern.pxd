# The values that the driver can fill memory with, for buffers, arrays and graph nodes alike.

from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

cimport cuda_h as cu
from cuda_h cimport driver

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


cdef inline cu.CUresult queue_fill(size_t start, size_t size, uint32_t bits, size_t width, cu.CUstream stream) noexcept:
    if not size:
        return cu.CUDA_SUCCESS
    if width == 1:
        return driver.cuMemsetD8Async(start, <uint8_t>bits, size, stream)
    if width == 2:
        return driver.cuMemsetD16Async(start, <uint16_t>bits, size // 2, stream)
    return driver.cuMemsetD32Async(start, bits, size // 4, stream)
