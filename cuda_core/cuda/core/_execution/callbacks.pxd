from cuda.core._lifetime.handles cimport CallbackBox, Ref


cdef Ref[CallbackBox] make_callback(object fn, object user_data) except *
