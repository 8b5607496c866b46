"""JAX's arrays. They never change, so the only order that they need is to wait until they have been computed."""

cimport cython
from libc.stdint cimport intptr_t, uintptr_t

from cuda.core._arrays.adapter cimport Adapter
from cuda.core._arrays.array cimport UNORDERED, Array


@cython.final
cdef class JaxAdapter(Adapter):
    def __init__(self, jax: Any) -> None:
        self.write_advice = (
            "JAX never sees a change to its arrays. Write to one from Device.to_device() or Device.empty(), "
            "and give that to jax.numpy.from_dlpack()."
        )

    cdef uintptr_t read(self, obj, Array out, intptr_t stream, bint only_dlpack) except? 0:
        cdef uintptr_t named = Adapter.read(self, obj, out, stream, only_dlpack)
        out.read_only = True
        return named

    cdef object stream_argument(self, intptr_t stream):
        # JAX would use -1 as a stream's address. Given None, it waits on the host for the array.
        return None if stream == UNORDERED else stream

    cdef uintptr_t ask_again(self, obj, intptr_t stream) except? 0:
        return 0 if obj.is_deleted() or obj.is_ready() else Adapter.ask_again(self, obj, stream)
