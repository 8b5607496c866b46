"""Array producers written with ctypes from the protocols' specifications, to give the readers any input."""

import ctypes
import math
import sys
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_void_p, py_object
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
FLOAT32 = (2, 32, 1)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


Deleter = CFUNCTYPE(None, c_void_p)
SetError = CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("manager", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class ExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("older", c_void_p),
        ("allocate", ctypes.PYFUNCTYPE(c_int, POINTER(DLTensor), POINTER(POINTER(Versioned)), c_void_p, SetError)),
        ("to_managed", ctypes.PYFUNCTYPE(c_int, py_object, POINTER(POINTER(Versioned)))),
        ("from_managed", ctypes.PYFUNCTYPE(c_int, POINTER(Versioned), POINTER(py_object))),
        ("describe", ctypes.PYFUNCTYPE(c_int, py_object, POINTER(DLTensor))),
        ("current_stream", ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))),
    )


new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
# A consumer may call a deleter after the producer has died, so the C structures are never freed.
_forever = []


def _integers(values):
    return None if values is None else (c_int64 * len(values))(*values)


def make_tensor(address, shape, strides=None, *, dtype=FLOAT32, device=(CPU, 0), byte_offset=0):
    return DLTensor(address, device, len(shape), *dtype, _integers(shape), _integers(strides), byte_offset)


class Producer:
    """Exports any DLTensor. It records the streams that it is given, and counts the tensors that are out on loan."""

    def __init__(self, *arguments, version=(1, 0), flags=0, **keywords):
        self.tensor, self.version, self.flags = make_tensor(*arguments, **keywords), version, flags
        self.streams, self.loans = [], []

    def lend(self):
        loans = self.loans
        loans.append(None)
        deleter = Deleter(lambda _: loans.pop())
        if self.version:
            _forever.append(Versioned(self.version, None, deleter, self.flags, self.tensor))
        else:
            _forever.append(Legacy(self.tensor, None, deleter))
        return _forever[-1]

    def __dlpack_device__(self):
        return tuple(self.tensor.device)

    def __dlpack__(self, *, stream=None, **keywords):
        if keywords and not self.version:
            raise TypeError("unexpected keyword argument")
        self.streams.append(stream)
        return new_capsule(byref(self.lend()), b"dltensor_versioned" if self.version else b"dltensor", None)


def exchange_type():
    """A Producer subclass with the C exchange API. Its `stream` attribute is the library's current stream."""

    def store(value):
        def function(*arguments):
            arguments[-1][0] = value(arguments[0])
            return 0

        return function

    types = dict(ExchangeAPI._fields_)
    table = ExchangeAPI(
        version=(1, 3),
        to_managed=types["to_managed"](store(lambda array: ctypes.pointer(array.lend()))),
        describe=types["describe"](store(lambda array: array.tensor)),
        current_stream=types["current_stream"](store(lambda _: Tensor.stream)),
    )
    _forever.append(table)

    class Tensor(Producer):
        __dlpack_c_exchange_api__ = new_capsule(byref(table), b"dlpack_exchange_api", None)
        stream = 0

        def is_neg(self):
            return False

    return Tensor


class CudaInterface:
    def __init__(self, address, shape=(4,), typestr="<f4", *, readonly=False, **more):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": typestr,
            "data": (address, readonly),
            **more,
        }


class Storage:
    """Stands for torch's, and by default holds every address."""

    def __init__(self):
        self.address, self.size = 0, 2**63

    def data_ptr(self):
        return self.address

    def nbytes(self):
        return self.size


def torch_stand_in():
    """A module whose tensors have the C exchange API, a storage and a version."""

    def increment_version(tensors):
        for tensor in tensors:
            tensor.version_counter += 1

    Tensor = exchange_type()
    Tensor.version_counter, Tensor.is_pinned = 0, lambda self: hasattr(self, "pinned")
    Tensor.untyped_storage = lambda self: vars(self).setdefault("storage", Storage())
    autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=increment_version))
    cuda = SimpleNamespace(is_initialized=lambda: True, graph=None)
    cuda.current_stream = lambda index: SimpleNamespace(
        cuda_stream=Tensor.stream, stream_id=Tensor.stream, device_index=index
    )
    return SimpleNamespace(Tensor=Tensor, autograd=autograd, cuda=cuda, strided=None, _C=None)


def older_torch_stand_in():
    """The same without the C exchange API, so that a tensor is read through its attributes."""
    torch = torch_stand_in()
    Tensor, kinds = torch.Tensor, {0: "int", 1: "uint", 2: "float"}
    vars(torch).update({name: name for kind in kinds.values() for name in (f"{kind}{8 << n}" for n in range(4))})
    Tensor.__dlpack_c_exchange_api__, Tensor.layout = None, torch.strided
    Tensor.device = property(lambda self: SimpleNamespace(type="cuda", index=self.tensor.device[1]))
    Tensor.dtype = property(lambda self: f"{kinds[self.tensor.code]}{self.tensor.bits}")
    Tensor.shape = property(lambda self: self.tensor.shape[: self.tensor.ndim])
    Tensor.stride = lambda self: self.tensor.strides[: self.tensor.ndim]
    Tensor.data_ptr = lambda self: self.tensor.data or 0
    return torch


def stand_in(library, monkeypatch):
    """`make(address, shape, strides, dtype, device)` for arrays that take `library`'s route, and `set_stream`."""
    codes = {"i": 0, "u": 1, "f": 2}
    state = exchange_type() if library == "exchange" else SimpleNamespace(stream=0)
    if library in ("torch", "older torch"):
        torch = torch_stand_in() if library == "torch" else older_torch_stand_in()
        monkeypatch.setitem(sys.modules, "torch", torch)
        state = torch.Tensor

    MemoryPointer = make_dataclass("MemoryPointer", ["ptr", "device_id"], slots=True, weakref_slot=True)
    fields = ["data", "dtype", "_shape", "_strides", "_c_contiguous"]
    namespace = {"__dlpack__": None, "nbytes": property(lambda self: math.prod(self._shape) * self.dtype.itemsize)}
    ndarray = make_dataclass("ndarray", fields, namespace=namespace, slots=True, weakref_slot=True)

    if library == "cupy":
        cuda = SimpleNamespace(
            MemoryPointer=MemoryPointer,
            ExternalStream=SimpleNamespace,
            get_current_stream=lambda _: SimpleNamespace(ptr=state.stream),
        )
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=ndarray, __version__="14.0.0", cuda=cuda))

    def make(address, shape=(4,), strides=(1,), dtype="f4", device=0):
        dtype = np.dtype(dtype)
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        if library == "interface":
            return CudaInterface(address, shape, dtype.str, strides=in_bytes, stream=state.stream or 1)
        if library == "cupy":
            is_dense = as_strided(np.empty(0, dtype), shape, in_bytes).flags.c_contiguous
            return ndarray(MemoryPointer(address, device), dtype, list(shape), list(in_bytes), is_dense)
        return state(address, shape, strides, dtype=(codes[dtype.kind], 8 * dtype.itemsize, 1), device=(CUDA, device))

    return SimpleNamespace(make=make, set_stream=lambda stream: setattr(state, "stream", int(stream.handle)))
