"""The look-up behind `Program.kernel`."""

cimport cython

from cuda.core._execution.context cimport current_device


@cython.final
cdef class KernelTable:
    """Kernels by their name, their template arguments as they were given, and the device that was current."""

    cdef dict by_name  # A name, then the arguments, then a list of (arguments, device, kernel).

    def __cinit__(self):
        self.by_name = {}

    def find(self, name: object, tuple arguments not None) -> Kernel | None:
        try:
            entries = (<dict>self.by_name[name])[arguments]
        except (KeyError, TypeError):
            return None
        cdef int device = current_device()
        for entry in <list>entries:
            if <int>(<tuple>entry)[1] == device and have_same_types(<tuple>(<tuple>entry)[0], arguments):
                return (<tuple>entry)[2]
        return None

    def add(self, name: str, tuple arguments not None, kernel: Kernel) -> Kernel:
        """Returns the kernel that is now in the table, which another thread may have put there."""
        try:
            hash(arguments)
        except TypeError:  # One of torch's symbolic sizes.
            return kernel
        self.by_name.setdefault(name, {}).setdefault(arguments, []).append((arguments, current_device(), kernel))
        return self.find(name, arguments) or kernel


cdef inline bint have_same_types(tuple first, tuple second) noexcept:
    """1, 1.0 and True are equal keys, but different template arguments."""
    cdef Py_ssize_t index
    for index in range(len(first)):
        if type(first[index]) is not type(second[index]):
            return False
    return True
