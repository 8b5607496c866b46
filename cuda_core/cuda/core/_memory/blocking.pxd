# The one rule for when a copy blocks its caller.
#
# `blocking` is the caller's own choice. Where that is None, a copy waits if it must be finished before the caller
# goes on, as when it reads or writes pageable host memory. A captured copy runs with its graph, so it never waits.

from cuda.core._driver.runtime cimport check
from cuda.core._execution.batch cimport Batch
from cuda.core._lifetime.handles cimport Submission
from cuda.core._lifetime.waiting cimport wait_for


cdef inline int check_can_block(Submission& work, object blocking, const char* operation) except -1:
    """Call this before the copy is queued, so that a refusal leaves the capture as it was."""
    if work.is_capturing and blocking:
        raise RuntimeError(f"{operation.decode()}: a captured copy runs with its graph, so it cannot be blocking.")
    return 0


cdef inline int check_for_batch(object stream, bint is_pageable, object blocking, const char* operation) except -1:
    if type(stream) is Batch and (is_pageable or blocking):
        what = "has pageable host memory at one end" if is_pageable else "is blocking"
        raise TypeError(f"{operation.decode()}: a batch takes only device copies, and this {what}. Pass its stream.")
    return 0


cdef inline int finish_copy(Submission& work, object blocking, bint waits_by_default, const char* operation) except -1:
    """End a submission whose copies have been queued, and wait for them if the rule says so."""
    if work.is_capturing or work.pending != NULL or not (waits_by_default if blocking is None else blocking):
        return check(work.finish(), operation)
    check(work.finish_before_wait(), operation)
    return wait_for(&work, operation)
