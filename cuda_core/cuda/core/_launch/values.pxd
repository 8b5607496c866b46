from cuda.core._launch.packer cimport Argument, Packer


cdef Packer value_packer(type cls)
cdef str record_difference(object record, Argument* argument)
