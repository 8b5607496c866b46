"""A recorded call of an operator, as a recipe for the native handler that XLA calls."""

cimport cython
from cpython.pycapsule cimport PyCapsule_New
from cpython.sequence cimport PySequence_Fast_ITEMS
from libcpp cimport bool
from libcpp.string cimport string
from libcpp.utility cimport move, pair
from libcpp.vector cimport vector

cimport cuda_h as cu

from cuda.core._arrays.dlpack cimport DEVICE_CUDA, DLDevice
from cuda.core._arrays.layout cimport c_order_layout
from cuda.core._arrays.loans cimport TrackedArray
from cuda.core._code.kernel cimport Kernel
from cuda.core._driver.runtime cimport check
from cuda.core._execution.context cimport any_context
from cuda.core._launch.arguments cimport ArgumentBuffer, register_packer
from cuda.core._launch.config cimport NativeConfig
from cuda.core._launch.launch cimport prepare
from cuda.core._launch.packer cimport Argument, Packer, mismatch
from cuda.core._lifetime.handles cimport ResourceRef, Submission
from cuda.core._views.arguments cimport pack_array
from cuda.core.ops._op cimport Operand

import hashlib

from cuda.core.ops._running import code_digest


cdef extern from "ops/xla_handler.hpp" namespace "cuda_core":
    cdef cppclass Step "cuda_core::Recipe::Step":
        cu.CUkernel kernel
        size_t size
        NativeConfig config
        vector[char] bytes
        vector[size_t] offsets
        vector[pair[size_t, size_t]] buffers

    cdef cppclass Recipe:
        string name
        size_t buffer_count
        vector[Step] steps
        ResourceRef uses

    bool has_recipe(const string& digest)
    void add_recipe(const string& digest, Recipe recipe)
    void* handle_xla_call(void* frame)
    void* handle_recordable_xla_call(void* frame)


cdef dict copies_by_digest = {}
cdef size_t STAND_IN_ADDRESS = 1ULL << 40


@cython.final
cdef class OperandPacker(Packer):
    """Checks an operand as a contiguous array. Its address comes first in any parameter, and the handler writes it."""

    cdef int pack(self, object value, Argument* argument) except -1:
        if argument.work.stream.get() != NULL:
            raise mismatch(argument, "an operator's array", "Launch it with op.launch().")
        cdef TrackedArray array = TrackedArray.__new__(TrackedArray)
        array.set_dtype(value.dtype)
        array.layout = c_order_layout(value.shape, value.dtype.itemsize)
        array.address, array.device = STAND_IN_ADDRESS, DLDevice(DEVICE_CUDA, argument.work.context.device)
        return pack_array(array, "array", argument)


register_packer(Operand, OperandPacker())


def handler(bint is_recordable) -> object:
    return PyCapsule_New(<void*>handle_recordable_xla_call if is_recordable else <void*>handle_xla_call, NULL, NULL)


def register(str name, list steps not None, dict buffers not None, size_t buffer_count) -> str:
    """Check and keep a recording's steps, given the number of each operand's buffer. Returns the recipe's digest.

    The digest holds nothing that is particular to this process, so JAX's cache of compiled functions stays valid.
    """
    cdef Recipe recipe
    cdef Submission work
    cdef Step* step
    cdef Kernel kernel
    cdef ArgumentBuffer packed
    cdef list content = [name, buffer_count]
    check(work.begin_node(any_context(b"Tracing an operator")), "Tracing an operator")
    for each in steps:
        if type(each) is Operand and not each.size:
            continue
        recipe.steps.resize(recipe.steps.size() + 1)
        step = &recipe.steps.back()
        if type(each) is Operand:
            step.size = each.size * each.dtype.itemsize
            step.buffers.push_back(pair[size_t, size_t](0, buffers[each]))
            content.append((step.size, buffers[each]))
            continue
        config, kernel, arguments = each
        prepare(&work, config, kernel, PySequence_Fast_ITEMS(arguments), len(arguments), &step.config, &packed)
        step.kernel = kernel.plan.kernel
        step.bytes.assign(packed.bytes, packed.bytes + kernel.plan.size)
        content += code_digest(kernel), repr(config)
        for index, value in enumerate(arguments):
            parameter = kernel.plan.parameters[index]
            step.offsets.push_back(parameter.offset)
            if type(value) is Operand:
                step.buffers.push_back(pair[size_t, size_t](parameter.offset, buffers[value]))
                content.append((buffers[value], value.shape))
            else:
                content.append(packed.bytes[parameter.offset:parameter.offset + parameter.size])
    digest = hashlib.sha256(repr(content).encode()).hexdigest()
    # Two copies of one code have variables of their own, so each gets a number.
    copies = copies_by_digest.setdefault(digest, {})
    digest += f"-{copies.setdefault(tuple([<size_t>known.kernel for known in recipe.steps]), len(copies))}"
    if not has_recipe(digest.encode()):
        recipe.name, recipe.buffer_count = name.encode(), buffer_count
        recipe.uses.reset(work.take().get())
        add_recipe(digest.encode(), move(recipe))
    return digest
