cdef class CodeFields:
    cdef public object _code, _code_type, _name, _symbol_mapping, _record
    cdef public object _prepared, _facts, _library, _lock, _symbols, _signatures
    cdef object __weakref__

    cdef int fill(self, code, code_type, name, symbol_mapping, record) except -1
    cdef CodeFields twin(self)
