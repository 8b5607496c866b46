from cuda.core._views.view cimport StridedMemoryView


cdef class DeviceArray(StridedMemoryView):
    pass


cdef DeviceArray new_array(object device, object shape, size_t itemsize, object stream)
