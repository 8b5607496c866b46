from cuda.core._driver.handles cimport CallbackBox, Ref


cdef Ref[CallbackBox] make_callback(object fn, object user_data) except *
