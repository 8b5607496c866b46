import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from arrays.producers import (
    CUDA,
    CUDA_HOST,
    CUDA_MANAGED,
    CudaInterface,
    Producer,
    exchange_type,
    stand_in,
    torch_stand_in,
)
from cuda.core.utils import StridedMemoryView, args_viewable_as_strided_memory
from support import busy, import_library, run_script

extension = pytest.mark.extension
DATA = np.arange(12, dtype="f4")
ADDRESS = DATA.ctypes.data
MATRIX = DATA.reshape(3, 4)


def view_of(array):
    return StridedMemoryView.from_any_interface(array, -1)


def in_bytes(data, **fields):
    return SimpleNamespace(__array_interface__={"version": 3, "typestr": "|u1", "data": data, **fields})


@pytest.mark.parametrize("read", [view_of, StridedMemoryView.from_array_interface])
@pytest.mark.parametrize("array", [MATRIX, MATRIX.T, MATRIX[::-1, 1::2], MATRIX[1, 2, ...], MATRIX[:0]])
def test_numpy_arrays_are_viewed_in_place(read, array):
    view = read(array)
    assert (view.ptr, view.shape, view.size, view.dtype) == (array.ctypes.data, array.shape, array.size, array.dtype)
    assert (view.device_id, view.is_device_accessible, view.readonly) == (-1, False, False)
    assert view.exporting_obj is array
    np.testing.assert_array_equal(np.from_dlpack(view), array, strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f8", "c8", "c16"])
def test_dtypes_make_a_round_trip(dtype):
    view = view_of(np.ones(2, dtype))
    assert view.dtype == np.from_dlpack(view).dtype == dtype


@extension
@pytest.mark.parametrize(
    ("name", "code", "bits"), [("bfloat16", 4, 16), ("float8_e4m3fn", 10, 8), ("float8_e5m2", 12, 8)]
)
def test_narrow_floats_make_a_round_trip(name, code, bits):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), name))
    assert view_of(Producer(ADDRESS, (2,), dtype=(code, bits, 1))).dtype == dtype
    values = np.array([1.5, -2], dtype)
    again = view_of(SimpleNamespace(__dlpack__=view_of(values).__dlpack__, __dlpack_device__=lambda: (1, 0)))
    assert again.to_numpy(stream=None).tolist() == [1.5, -2]


@extension
def test_narrow_floats_need_ml_dtypes_only_for_their_dtype():
    script = """
        import sys; sys.modules["ml_dtypes"] = None
        import pytest
        from cuda.core.utils import StridedMemoryView
        from arrays.producers import Producer
        view = StridedMemoryView.from_dlpack(Producer(64, (2,), dtype=(4, 16, 1)), -1)
        view.__dlpack__()
        print(view)
        pytest.raises(NotImplementedError, lambda: view.dtype).match("ml_dtypes")
    """
    assert "dtype=bfloat16" in run_script(script, driver="none").stdout


@extension
@pytest.mark.parametrize("dtype", [np.dtype("u1,f8", align=True), np.dtype([("v", "f4", 3)]), ">i4", "M8[s]", "S3"])
def test_dtypes_that_dlpack_lacks_come_through_the_array_interface(dtype):
    array = np.zeros(3, dtype)
    assert view_of(array).dtype == dtype
    assert view_of(SimpleNamespace(__array_interface__=array.__array_interface__)).dtype == dtype
    with pytest.raises(BufferError, match="cannot describe"):
        view_of(array).__dlpack__()


@extension
@pytest.mark.numpy21
def test_memory_in_a_scalar_or_a_buffer_object_is_kept():
    scalar = view_of(np.float64(2.5))
    text = view_of(in_bytes(b"abc", shape=(2,), offset=1))
    assert [np.zeros(()) for _ in range(9)][-1] == 0  # These would take the scalar's memory, had it been freed.
    assert np.from_dlpack(scalar) == 2.5
    assert (np.from_dlpack(text).tobytes(), text.readonly) == (b"bc", True)


@pytest.mark.parametrize("version", [None, (1, 0), (1, 99)])
def test_byte_offset_is_added_and_null_strides_mean_c_order(version):
    view = view_of(Producer(ADDRESS, (2, 3), byte_offset=8, version=version))
    assert (view.ptr, view.strides) == (ADDRESS + 8, None)
    assert np.from_dlpack(view).tolist() == [[2, 3, 4], [5, 6, 7]]


def test_similar_layouts_are_not_confused():
    layouts = [((n, 2), strides, bits) for n in range(1, 40) for strides in (None, (2, 1), (1, n)) for bits in (16, 32)]
    for shape, strides, bits in layouts * 2:
        layout = view_of(Producer(ADDRESS, shape, strides, dtype=(2, bits, 1)))._layout
        assert (layout.shape, layout.strides, layout.itemsize) == (shape, strides, bits // 8)


def test_an_empty_array_may_have_a_null_pointer():
    view = view_of(Producer(0, (0, 3)))
    assert (view.ptr, view.shape, view.size) == (0, (0, 3), 0)


@extension
def test_an_empty_cuda_interface_may_have_a_null_pointer(device):
    view = view_of(CudaInterface(0, (0, 3)))
    assert (view.ptr, view.shape, view.size) == (0, (0, 3), 0)


@pytest.mark.numpy21
def test_the_read_only_flag_is_read_and_passed_on():
    view = view_of(Producer(ADDRESS, (2,), flags=1))
    assert view.readonly
    assert not np.from_dlpack(view).flags.writeable


@extension
@pytest.mark.parametrize("kind", [Producer, exchange_type()])
def test_a_tensor_is_given_back_once_with_its_last_view(kind):
    producer = kind(ADDRESS, (4,))
    part = view_of(producer)[1:]
    array = np.from_dlpack(part)
    del part
    assert len(producer.loans) == 1
    del array
    assert not producer.loans


@extension
@pytest.mark.parametrize(
    ("producer", "error", "words"),
    [
        (Producer(0, (2,)), BufferError, "null"),
        (Producer(0, (2,), byte_offset=8), BufferError, "null"),
        (Producer(ADDRESS, (2,), device=(10, 0)), BufferError, "type 10"),
        (Producer(ADDRESS, (2,), version=(2, 0)), BufferError, "DLPack 2"),
        (Producer(ADDRESS, (2,), dtype=(17, 4, 1)), BufferError, "4 bits"),
        (Producer(ADDRESS, (-2,), version=None), ValueError, "negative"),
        (Producer(ADDRESS, (1,) * 65), ValueError, "65"),
        (Producer(ADDRESS, (2**40, 2**40)), OverflowError, "64-bit"),
        (Producer(ADDRESS, (2,), byte_offset=2**64 - 8), OverflowError, "byte_offset"),
        (Producer(2**64 - 4, (2,)), OverflowError, "64-bit"),
        (Producer(64, (2,), (-17,)), OverflowError, "64-bit"),
    ],
)
def test_a_bad_tensor_is_refused_and_given_back(producer, error, words):
    with pytest.raises(error, match=words):
        view_of(producer)
    gc.collect()
    assert not producer.loans


@extension
@pytest.mark.parametrize(
    ("array", "error", "words"),
    [
        (CudaInterface(0), BufferError, "null"),
        (CudaInterface(None), BufferError, "null"),
        (CudaInterface(64, (2**40, 2**40)), OverflowError, "64-bit"),
        (CudaInterface(64, strides=(6,)), ValueError, "multiples"),
        (CudaInterface(64, strides=(4, 4)), ValueError, "same length"),
        (CudaInterface(64, version=2), BufferError, "version 3"),
        (CudaInterface(64, mask=DATA), BufferError, "Masked"),
        (CudaInterface(64, typestr="|V8", descr=[("a", "<f4")]), ValueError, "descr"),
        (CudaInterface(64, typestr="|V8", descr=[("a", ())]), TypeError, "list of fields"),
        (CudaInterface(64), Exception, "not CUDA memory"),
        (in_bytes(b"abc", shape=(4,)), BufferError, "bytes 0 to 4, but its data has only 3"),
        (in_bytes(b"abc", shape=(2,), offset=2), BufferError, "bytes 2 to 4"),
        (in_bytes(b"abc", shape=(2,), strides=(-1,)), BufferError, "bytes -1 to 1"),
        (SimpleNamespace(__cuda_array_interface__={"version": 3}), BufferError, "lacks 'shape'"),
        (SimpleNamespace(__dlpack__=lambda **_: 5, __dlpack_device__=lambda: (1, 0)), BufferError, "capsule"),
        (np.array([None]), TypeError, "Python objects"),
        ([1, 2], BufferError, "list is not an array"),
    ],
)
def test_a_bad_interface_is_refused_at_construction(array, error, words):
    with pytest.raises(error, match=words):
        view_of(array)


def test_stream_ptr_must_be_given():
    with pytest.raises(BufferError):
        StridedMemoryView.from_dlpack(DATA)


@pytest.mark.parametrize("read", [StridedMemoryView.from_dlpack, StridedMemoryView.from_any_interface])
@pytest.mark.parametrize("kind", [CUDA_HOST, CUDA_MANAGED])
def test_pinned_and_managed_memory_needs_no_stream_ptr(device, read, kind):
    assert read(Producer(ADDRESS, (2,), device=(kind, 0))).ptr == ADDRESS


@extension
def test_producers_get_the_stream_that_the_standard_asks_for(stream):
    host, device = Producer(ADDRESS, (2,)), Producer(ADDRESS, (2,), device=(CUDA, 0))
    for stream_ptr in (-1, 0, 1, 2, np.int64(-1), stream.handle, stream):
        assert StridedMemoryView.from_dlpack(DATA, stream_ptr).ptr == ADDRESS
        StridedMemoryView.from_dlpack(host, stream_ptr)
        StridedMemoryView.from_dlpack(device, stream_ptr)
    assert host.streams == [None] * 7
    assert device.streams == [-1, 1, 1, 2, -1, int(stream.handle), int(stream.handle)]
    with pytest.raises(ValueError, match="-2"):
        StridedMemoryView.from_dlpack(device, -2)


def test_the_cuda_interface_gives_the_device(device, stream):
    buffer = device.allocate(64, stream=stream)
    view = StridedMemoryView.from_cuda_array_interface(CudaInterface(buffer.handle, strides=(8,), readonly=True), -1)
    assert (view.ptr, view.strides, view.device_id, view.readonly) == (buffer.handle, (2,), 0, True)
    assert StridedMemoryView.from_cuda_array_interface(CudaInterface(0, (0,)), -1).size == 0


@extension
@pytest.mark.fake
@pytest.mark.parametrize("route", ["torch", "older torch", "exchange", "cupy", "interface"])
@pytest.mark.unsanitized
@pytest.mark.driver(12050)
def test_a_view_waits_for_its_producer_unless_told_not_to(route, device, stream, monkeypatch):
    library, producer, onward = stand_in(route, monkeypatch), device.create_stream(), device.create_stream()
    library.set_stream(producer)
    buffer = device.allocate(16, stream=stream)
    array = library.make(buffer.handle)
    stream.sync()
    with busy(producer):
        StridedMemoryView.from_any_interface(array, -1).__dlpack__(stream=int(stream.handle))
        stream.sync()
        view = StridedMemoryView.from_any_interface(array, stream.handle)
        assert not stream.is_done
        view[1:].__dlpack__(stream=int(onward.handle))
        assert not onward.is_done
    assert (view.ptr, view.shape, view.dtype, view.device_id) == (buffer.handle, (4,), np.float32, 0)


@extension
def test_every_constructor_takes_a_torch_tensor(monkeypatch):
    tensor = stand_in("torch", monkeypatch).make(ADDRESS)
    assert StridedMemoryView.from_cuda_array_interface(tensor, -1).ptr == ADDRESS
    assert StridedMemoryView.from_array_interface(tensor).exporting_obj is tensor


def test_a_view_of_a_single_capsule_can_be_passed_on(stream):
    capsule = Producer(ADDRESS, (2,), device=(CUDA, 0)).__dlpack__()
    wrapper = type("Wrapper", (), {"__dlpack__": lambda *_, **__: capsule, "__dlpack_device__": lambda _: (CUDA, 0)})()
    view = StridedMemoryView.from_dlpack(wrapper, int(stream.handle))
    assert "dltensor" in repr(view.__dlpack__())


def test_viewing_fresh_arrays_keeps_none_of_them():
    for read in (view_of, StridedMemoryView.from_array_interface):
        array = np.zeros(4)
        gone = weakref.ref(array)
        read(array).__dlpack__()
        del array
        assert gone() is None


@extension
@pytest.mark.fake
@pytest.mark.parametrize("route", ["torch", "older torch", "exchange", "cupy", "interface"])
def test_viewing_fresh_device_arrays_keeps_none_of_them(route, device, stream, monkeypatch):
    library, buffer = stand_in(route, monkeypatch), device.allocate(16, stream=stream)
    for stream_ptr in (-1, stream):
        array = library.make(buffer.handle)
        gone, loans = weakref.ref(array), getattr(array, "loans", [])
        StridedMemoryView.from_any_interface(array, stream_ptr)[1:].__dlpack__(stream=-1)
        del array
        stream.sync()
        assert (gone(), loans) == (None, [])


@extension
def test_reading_imports_no_array_library():
    script = """
        import sys
        from cuda.core.utils import StridedMemoryView
        print(sorted({"numpy", "torch", "cupy", "jax", "ml_dtypes"} & set(sys.modules)))
    """
    assert run_script(script, driver="none").stdout == "[]\n"


def test_the_constructor_is_deprecated():
    with pytest.warns(DeprecationWarning, match="from_") as caught:
        assert StridedMemoryView(DATA, -1).ptr == ADDRESS
    assert len(caught) == 1


def test_the_decorator_hands_over_stand_ins():
    @args_viewable_as_strided_memory((1,))
    def function(first, second, *, third):
        return first, second.view(-1).shape, second.obj is MATRIX, third

    assert function(1, MATRIX, third=3) == (1, (3, 4), True, 3)
    assert function.__name__ == "function"
    with pytest.raises(BufferError):
        function(1, 2, third=3)
    with pytest.raises(IndexError):
        function(1, second=MATRIX, third=3)


@extension
def test_torch_tensors_on_the_host():
    torch = import_library("torch")
    tensor = torch.arange(12.0, requires_grad=True).reshape(3, 4)[1:, ::2]
    view = view_of(tensor)
    assert (view.ptr, view.shape, view.strides, view.dtype) == (tensor.data_ptr(), (2, 2), (4, 2), np.float32)
    assert torch.equal(torch.from_dlpack(view), tensor)
    assert view_of(torch.empty(0, 2)).size == 0
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.complex32):
        assert torch.from_dlpack(view_of(torch.empty(2, dtype=dtype))).dtype == dtype
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    with pytest.raises(BufferError, match="resolve_conj"):
        view_of(numbers.conj())
    for negated in (numbers.conj().imag, numbers.conj().imag[0], numbers.conj().imag[:, None]):
        with pytest.raises(BufferError, match="resolve_neg"):
            view_of(negated)
    for without_memory in (torch.empty(2, device="meta"), torch.eye(2).to_sparse()):
        with pytest.raises((BufferError, RuntimeError)):
            view_of(without_memory)
    before = sys.getrefcount(tensor)
    view_of(tensor)
    assert sys.getrefcount(tensor) == before


@extension
@pytest.mark.parametrize(
    ("shape", "strides"),
    [((), ()), ((2, 3, 4), (12, 4, 1)), ((2, 1, 4), (4, 7, 1)), ((3, 2), (1, 3)), ((0, 3), (3, 1))],
)
def test_cupys_route_keeps_the_strides_and_each_dtype(shape, strides, monkeypatch):
    library = stand_in("cupy", monkeypatch)
    for dtype in ("f4", "i2", "f4", "u8"):
        view = StridedMemoryView.from_dlpack(library.make(ADDRESS, shape, strides, dtype), -1)
        assert (view.ptr, view.shape, view.strides, view.dtype) == (ADDRESS, shape, strides, dtype)
        assert view._layout.itemsize == view.dtype.itemsize


@extension
def test_a_cupy_with_other_internals_is_read_by_its_public_names(monkeypatch):
    class ndarray(SimpleNamespace):
        __dlpack__ = None

    cuda = SimpleNamespace(MemoryPointer=SimpleNamespace, get_current_stream=lambda _: SimpleNamespace(ptr=0))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=ndarray, __version__="99.0", cuda=cuda))
    data, flags = SimpleNamespace(ptr=ADDRESS, device_id=0), SimpleNamespace(c_contiguous=False)
    view = StridedMemoryView.from_dlpack(
        ndarray(data=data, flags=flags, dtype=np.dtype("f4"), shape=(2, 3), strides=(4, 8)), -1
    )
    assert (view.ptr, view.shape, view.strides) == (ADDRESS, (2, 3), (1, 2))


@extension
@pytest.mark.parametrize(("dtype", "flag"), [((5, 64, 1), "conj"), ((2, 32, 1), "neg")])
def test_a_torch_tensor_whose_values_are_not_in_its_memory_is_refused(dtype, flag, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch := torch_stand_in())
    tensor = torch.Tensor(ADDRESS, (2,), (2,), dtype=dtype)
    setattr(tensor, f"is_{flag}", lambda: True)
    with pytest.raises(BufferError, match=f"resolve_{flag}"):
        view_of(tensor)


@extension
def test_an_arrays_own_dtype_is_kept_when_its_typestr_has_been_met():
    for dtype in (np.dtype("f4"), np.dtype("f4"), np.dtype("f4", metadata={"unit": "m"}), np.dtype("f4")):
        assert StridedMemoryView.from_array_interface(np.zeros(2, dtype)).dtype.metadata == dtype.metadata
