"""Packing a kernel's arguments, with one look-up by type for each.

To add a type of argument, subclass `Packer` beside that type and call `register_packer`, as `texture/_objects` does.
"""

from libcpp.utility cimport move

from cuda.core._driver.runtime cimport check
from cuda.core._launch.packer cimport Argument, check_alignment, pack_address, role_of
from cuda.core._launch.scalars cimport pack_float, pack_int
from cuda.core._launch.values cimport value_packer
from cuda.core._lifetime.handles cimport MemoryRef, Placement, locate
from cuda.core._memory.buffer cimport Buffer, why_unreachable

from cuda.core._support import upward

cdef enum:
    MAX_CACHED_TYPES = 1024  # The cache keeps its types alive, and programs can make new ones without end.

cdef dict registered = {}
cdef dict cache = {}


cdef int register_packer(type cls, Packer packer) except -1:
    """Let instances of `cls` and of its subclasses be kernel arguments."""
    registered[cls] = packer
    return 0


cdef Packer find_packer(object value):
    cls = type(value)
    known = [registered[base] for base in cls.__mro__ if base in registered]
    packer = known[0] if known else value_packer(cls)
    if packer is None:
        packer = upward.arguments.array_packer(value)
    if packer is None:
        return Packer()  # Not cached: an instance may have an array interface that its type does not show.
    if len(cache) >= MAX_CACHED_TYPES:
        cache.clear()
    cache[cls] = packer
    return packer


cdef inline int pack_buffer(Buffer buffer, Argument* argument) except -1:
    cdef MemoryRef memory = buffer.slot.pin()
    cdef int device = argument.work.context.device
    cdef Placement placement
    if memory.get() == NULL:
        raise RuntimeError(f"{role_of(argument)} is a Buffer that has been closed.")
    pack_address(argument, buffer.address, "a Buffer")
    if buffer.address & argument.parameter.alignment_mask and buffer.nbytes:
        check_alignment(argument, buffer.address)
    if memory.get().reachable_from.load() != device:
        check(argument.work.enter(), "launch")
        if (reason := why_unreachable(buffer, memory.get(), device, argument.work.is_capturing)) is not None:
            raise ValueError(f"{role_of(argument)} is {reason}")
        if memory.get().reachable_from.load() != device:
            check(locate(buffer.address, placement), "launch")
            pack_address(argument, placement.on_device, "a Buffer")
    argument.work.use(move(memory))
    return 0


cdef int pack_arguments(
    Kernel kernel, PyObject** values, size_t count, Submission* work, ArgumentBuffer* packed
) except -1:
    cdef Argument argument
    cdef size_t index
    if not kernel.plan.is_made.load():
        check(work.enter(), "launch")
        kernel.made_plan()
    cdef size_t wanted = kernel.plan.parameters.size()
    if count != wanted:
        takes = f"{wanted} argument{'' if wanted == 1 else 's'}"
        given = "1 was given." if count == 1 else f"{count} were given."
        if count == 1 and isinstance(<object>values[0], (tuple, list)):
            given += " Unpack the sequence with *."
        raise TypeError(f"{kernel.describe()} takes {takes}, but {given}")
    packed.reserve(count, kernel.plan.size)
    argument.kernel, argument.work = <PyObject*>kernel, work
    for index in range(count):
        value = <object>values[index]
        argument.index, argument.parameter = index, &kernel.plan.parameters[index]
        argument.destination = packed.bytes + argument.parameter.offset
        packed.pointers[index] = argument.destination
        if type(value) is int:
            pack_int(value, &argument)
        elif type(value) is float:
            pack_float(value, &argument)
        elif type(value) is Buffer:
            pack_buffer(<Buffer>value, &argument)
        elif (packer := cache.get(type(value))) is not None:
            (<Packer>packer).pack(value, &argument)
        elif isinstance(value, Buffer):
            pack_buffer(<Buffer>value, &argument)
        else:
            find_packer(value).pack(value, &argument)
    return 0
