from cpython.object cimport PyObject

from cuda.core._launch.arguments cimport ArgumentBuffer
from cuda.core._launch.config cimport NativeConfig
from cuda.core._lifetime.handles cimport Submission


cdef int prepare(
    Submission* work,
    object config,
    object kernel,
    PyObject** values,
    size_t count,
    NativeConfig* native,
    ArgumentBuffer* packed,
) except -1
cdef int submit(
    object stream, object config, object kernel, PyObject** values, size_t count, bint has_graph_pools
) except -1
