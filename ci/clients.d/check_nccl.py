"""nccl4py with one rank, whose all-reduce must copy its input."""

import cupy
import nccl.core as nccl
import numpy as np
import pytest
import torch

from cuda.core import Buffer, Device, LegacyPinnedMemoryResource
from cuda.core.utils import StridedMemoryView

VALUES = np.arange(1, 1025, dtype="f4")


@pytest.fixture(scope="module")
def stream():
    Device(0).set_current()
    return Device(0).create_stream()


@pytest.fixture(scope="module")
def communicator(stream):
    communicator = nccl.Communicator.init(nranks=1, rank=0, unique_id=nccl.get_unique_id())
    assert communicator.device == Device(0)
    yield communicator
    communicator.destroy()


@pytest.mark.parametrize("as_views", [False, True])
def test_buffers(communicator, stream, as_views):
    send, receive = buffers = [nccl.mem_alloc(VALUES.nbytes) for _ in range(2)]
    assert isinstance(send, Buffer)
    staging = LegacyPinnedMemoryResource().allocate(VALUES.nbytes)
    host = np.from_dlpack(staging).view("f4")
    host[:] = VALUES
    send.copy_from(staging, stream=stream)
    receive.fill(0, stream=stream)
    stream.sync()
    host[:] = 0
    if as_views:
        buffers = [StridedMemoryView.from_buffer(buffer, VALUES.shape, dtype=VALUES.dtype) for buffer in buffers]
    communicator.allreduce(*buffers, nccl.SUM, stream=stream)
    receive.copy_to(staging, stream=stream)
    stream.sync()
    np.testing.assert_array_equal(host, VALUES)
    nccl.mem_free(send)
    nccl.mem_free(receive)


@pytest.mark.parametrize("library", [cupy, torch], ids=["cupy", "torch"])
def test_arrays_in_memory_from_nccl(communicator, stream, library):
    send, receive = (getattr(nccl, library.__name__).empty(VALUES.shape, dtype=library.float32) for _ in range(2))
    cupy.asarray(send).set(VALUES)
    receive[:] = 0
    Device().sync()
    communicator.allreduce(send, receive, nccl.SUM, stream=stream)
    stream.sync()
    assert receive.tolist() == VALUES.tolist()
