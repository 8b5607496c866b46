# The handle on which a submission's driver call is made.

cimport cuda_h as cu

from cuda.core._driver.runtime cimport check
from cuda.core._lifetime.handles cimport Submission


cdef inline cu.CUstream handle_of(Submission& work) except? NULL:
    """Ask for it just before the call, since any Python code that runs after this may change the context."""
    check(work.enter_again(), "Returning to a stream's context")
    return work.handle
