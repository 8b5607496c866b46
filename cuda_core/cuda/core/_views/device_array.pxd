from cuda.core._views.view cimport StridedMemoryView


cdef class DeviceArray(StridedMemoryView):
    pass
