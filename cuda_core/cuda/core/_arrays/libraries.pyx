"""The array libraries that have an adapter of their own. None is imported here: each counts once its user has."""

from libc.stdint cimport uintptr_t
from libcpp.vector cimport vector

from cuda.core._arrays.adapter cimport ExchangeAdapter, exchange_api_of
from cuda.core._lifetime.handles cimport is_own_stream, library_hooks

import sys

from cuda.core._arrays.adapter import NumPyAdapter
from cuda.core._arrays.cupy_adapter import CuPyAdapter
from cuda.core._arrays.jax_adapter import JaxAdapter
from cuda.core._arrays.torch_adapter import TorchAdapter

# By module: the name of its array type, its adapter, and a bit of its own if it has a current stream.
cdef dict LIBRARIES = {
    "torch": ("Tensor", TorchAdapter, 1),
    "cupy": ("ndarray", CuPyAdapter, 2),
    "jax": ("Array", JaxAdapter, 0),
    "numpy": ("ndarray", NumPyAdapter, 0),
}
cdef list WITH_STREAMS = [(name, row[2]) for name, row in LIBRARIES.items() if row[2]]
cdef dict by_library = {}  # A module's name, and the module with its adapter.
cdef dict by_type = {}
cdef dict modules = sys.modules


cdef Adapter adapter_for(obj):
    adapter = by_type.get(type(obj))
    if adapter is None:
        if len(by_type) >= 256:  # A program that makes classes in a loop must not have them all kept.
            by_type.clear()
        adapter = by_type[type(obj)] = choose_adapter(type(obj))
    return <Adapter>adapter


cdef Adapter choose_adapter(type kind):
    for name, (array_type, _, _) in LIBRARIES.items():
        if issubclass(kind, getattr(sys.modules.get(name), array_type, ())):
            return adapter_of_library(name)
    cdef ExchangeAdapter adapter = ExchangeAdapter()
    adapter.api = exchange_api_of(kind)
    return adapter if adapter.api else Adapter()


cdef Adapter adapter_of_library(str name):
    cdef Adapter adapter
    module, known = modules[name], by_library.get(name)
    if known is None or known[0] is not module:
        adapter = LIBRARIES[name][1](module)
        adapter.bit = LIBRARIES[name][2]
        known = by_library[name] = module, adapter
    return known[1]


cdef bint is_torch(obj) except -1:
    return type(adapter_for(obj)) is TorchAdapter


cdef list stream_libraries(unsigned bits):
    """The adapters of those libraries in a set that the program has imported and started."""
    cdef list started = []
    cdef Adapter adapter
    for name, bit in WITH_STREAMS:
        if <unsigned>bit & bits and (adapter := adapter_if_imported(name)) is not None and adapter.has_started():
            started.append(adapter)
    return started


cdef Adapter adapter_if_imported(str name):
    if (module := modules.get(name)) is None:
        return None
    if (known := by_library.get(name)) is not None and known[0] is module:
        return known[1]
    # A collection in the middle of a library's import must not find it half made.
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else adapter_of_library(name)


cdef int order_with(Submission* work, unsigned bits, int device) except -1:
    if device != work.context.device or bits & ~work.ordered_libraries:
        for adapter in stream_libraries(bits):
            order_with_library(adapter, device, work)
    return 0


cdef void list_streams(int device, vector[cu.CUstream]* streams) noexcept:
    for adapter in stream_libraries(ALL_LIBRARIES):
        for handle, is_theirs in (<Adapter>adapter).streams_in_use(device):
            # A stream that the library only wraps may have been destroyed while it is still current.
            if is_theirs or is_own_stream(<cu.CUstream><uintptr_t>handle):
                streams.push_back(<cu.CUstream><uintptr_t>handle)


library_hooks.order_with, library_hooks.list_streams = order_with, list_streams
