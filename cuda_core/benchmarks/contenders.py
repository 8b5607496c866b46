"""The objects that each contender's statements use. Each is made on first use, so a failure costs only its rows."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property as fixture
from functools import reduce
from importlib import import_module
from itertools import cycle
from pathlib import Path
from runpy import run_path

import numpy as np
from rows import NORMED
from solver import CoreSolver, CuPySolver

KERNELS = (Path(__file__).parent / "kernels.cu").read_text()
SIDE = 8192  # A float32 square of 256 MiB.
EDITED_SOURCE = """
#include <cuda_fp16.h>
#include <cooperative_groups.h>
extern "C" __global__ void scale(__half* x) {
    auto block = cooperative_groups::this_thread_block();
    x[block.thread_rank()] *= __float2half(%d.0f);
    block.sync();
}"""

INDEXING = (Path(__file__).parent / "indexing.cu").read_text()
TEMPLATES = """
#include <cuda/std/mdspan>
#include <cuda_core/array>
template <class T> using Array = cuda_core::Array<T, 1>;
template <class T> using mdspan = cuda::std::mdspan<T, cuda::std::dextents<int, 1>>;
template <template <class> class A> __global__ void add(A<const float> a, A<const float> b, A<float> c, float scale) {
    c[threadIdx.x] = a[threadIdx.x] + scale * b[threadIdx.x];
}
template <class T, int BLOCK> __global__ void scale(T* x) { x[BLOCK * blockIdx.x + threadIdx.x] *= 2; }"""
HEAVY = """
#include <cub/block/block_radix_sort.cuh>
template <int ITEMS> __global__ void sort(float (*rows)[ITEMS]) {
    __shared__ typename cub::BlockRadixSort<float, 128, ITEMS>::TempStorage scratch;
    cub::BlockRadixSort<float, 128, ITEMS>(scratch).Sort(rows[threadIdx.x]);
}"""


def three(make):
    return fixture(make), fixture(make), fixture(make)


def imported(module, name):
    return fixture(lambda _: getattr(import_module(module), name))


def header_folders():
    from cuda.pathfinder import find_nvidia_header_directory

    return [folder for name in ("cudart", "cccl") if (folder := find_nvidia_header_directory(name))]


class Contender:
    scale, n = 2.0, 256
    source = EDITED_SOURCE % 1
    TemporaryDirectory = imported("tempfile", "TemporaryDirectory")
    ta, tb, tc = three(lambda self: self.torch.zeros(1024, device="cuda"))
    host_large = fixture(lambda self: np.ones(256 << 20, "u1"))
    host_medium = fixture(lambda self: np.ones(16 << 20, "u1"))
    host_small = fixture(lambda self: np.ones(4096, "u1"))
    large = fixture(lambda self: self.upload(self.host_large))
    medium = fixture(lambda self: self.upload(self.host_medium))
    small = fixture(lambda self: self.upload(self.host_small))
    values, turns = tuple(map(float, range(200))), cycle((1, -1))  # Each batch changes every launch's value.
    ca, cb, cc = three(lambda self: self.cupy.zeros(1024, "f4"))

    @fixture
    def normed(self):
        """By their shape, rows to normalise and their weights."""
        how = {"device": "cuda", "dtype": self.torch.bfloat16}
        return {shape: (self.torch.randn(shape, **how), self.torch.randn(shape[1], **how)) for shape in NORMED}

    # Each library works on a non-blocking stream, as the floor does.
    @fixture
    def torch(self):
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())
        return torch

    @fixture
    def cupy(self):
        import cupy

        self._cupy_stream = cupy.cuda.Stream(non_blocking=True)
        self._cupy_stream.use()
        return cupy


class Ours(Contender):
    is_ours = True
    launch = imported("cuda.core", "launch")
    LaunchConfig = imported("cuda.core", "LaunchConfig")
    ObjectCode = imported("cuda.core", "ObjectCode")
    Program = imported("cuda.core", "Program")
    Stream = imported("cuda.core", "Stream")
    GraphDefinition = imported("cuda.core.graph", "GraphDefinition")
    StridedMemoryView = imported("cuda.core.utils", "StridedMemoryView")
    stream = fixture(lambda self: self.device.create_stream())
    torch_stream = fixture(lambda self: self.Stream.from_handle(self.torch.cuda.current_stream().cuda_stream))
    cupy_stream = fixture(lambda self: self.Stream.from_handle(self.cupy.cuda.get_current_stream().ptr))
    event = fixture(lambda self: self.device.create_event())
    config = fixture(lambda self: self.LaunchConfig(grid=1, block=256))
    code = fixture(lambda self: self.compile(KERNELS))
    empty = fixture(lambda self: self.code.get_kernel("empty"))
    add = fixture(lambda self: self.code.get_kernel("add"))
    idle = fixture(lambda self: self.code.get_kernel("idle"))
    a, b, c = three(lambda self: self.device.allocate(4096, stream=self.stream))
    da, db, dc = three(lambda self: self.device.empty(1024, "f4", stream=self.stream))
    matrix = fixture(lambda self: self.square((SIDE, 1)))
    transposed = fixture(lambda self: self.square((1, SIDE)))
    solver = fixture(CoreSolver)
    Cache = imported("cuda.core.utils", "FileStreamProgramCache")
    ja = fixture(lambda self: import_module("jax.numpy").zeros(256, "f4"))
    rms_norm = fixture(lambda self: run_path(str(Path(__file__).parents[1] / "examples/rms_norm.py"))["rms_norm"])
    float32 = np.dtype("f4")
    templates = fixture(lambda self: self.Program(TEMPLATES))
    shaped = fixture(lambda self: {kind: self.templates.kernel("add", kind) for kind in ("Array", "mdspan")})

    def __init__(self):
        import cuda.core

        if hasattr(cuda.core, "implementation") != self.is_ours:
            raise ImportError(f"the wrong cuda.core was imported, from {list(cuda.core.__path__)}")
        self.device = cuda.core.Device(0)
        self.device.set_current()

    @fixture
    def compile(self):
        program = self.Program
        return lambda source: program(source).compile()

    @fixture
    def graph(self):
        builder = self.device.create_graph_builder().begin_building()
        self.launch(builder, self.config, self.empty)
        return builder.end_building().complete()

    @fixture
    def wide(self):
        """By its number of parameters, a kernel and its arguments."""
        sources = {n: f'extern "C" __global__ void wide({", ".join(["float*"] * n)}) {{}}' for n in (20, 200)}
        return {n: (self.compile(source).get_kernel("wide"), *[self.a] * n) for n, source in sources.items()}

    @fixture
    def libraries(self):
        """By its number of kernels, a cubin whose kernels have the C++ names k0, k1 and so on."""
        sources = {n: "".join(f"__global__ void k{i}(int*) {{}}\n" for i in range(n)) for n in (100, 1000)}
        return {n: self.compile(source).code for n, source in sources.items()}

    @fixture
    def indexing(self):
        """By a kernel's name and its kind of parameter, the arguments of its launch."""
        launches = {}
        for name, side, inputs in (("copy", SIDE, 1), ("stencil", SIDE, 1), ("product", 2048, 2)):
            arrays = [self.device.zeros((side, side), "f4", stream=self.stream) for _ in range(inputs + 1)]
            config = self.LaunchConfig.for_elements((side, side), (32, 32 if name == "product" else 8))
            for way in ("pointers", "unchecked", "checked"):
                program = self.Program(INDEXING, options={"check_bounds": way == "checked"})
                kernel = program.kernel(name, "Pointer" if way == "pointers" else "Array")
                given = [np.array((x.ptr, side), "u8,i8")[()] for x in arrays] if way == "pointers" else arrays
                launches[name, way] = config, kernel, *given, side
        return launches

    @fixture
    def operator(self):
        from cuda.core import ops

        program = self.Program(KERNELS)

        @ops.operator
        def add(op, a, b, scale: float):
            c = op.empty(a.shape, a.dtype)
            op.launch(program.kernel("add"), a, b, c, scale, 256, grid=1, block=256)
            return c

        return add

    @fixture
    def by_hand(self):
        torch, launch, config, kernel, wrap = self.torch, self.launch, self.config, self.add, self.Stream.from_handle

        @torch.library.custom_op("benchmark::add", mutates_args=(), device_types="cuda")
        def add(a: torch.Tensor, b: torch.Tensor, scale: float) -> torch.Tensor:
            c = torch.empty_like(a)
            launch(wrap(torch.cuda.current_stream().cuda_stream), config, kernel, a, b, c, scale, 256)
            return c

        return add

    @fixture
    def jax_chains(self):
        """A hundred launches in a row as a compiled function, through a Python callback and through two operators."""
        import jax
        from jax.experimental.buffer_callback import buffer_callback

        from cuda.core import ops

        def callback(context, *buffers):
            c, a, b = (each.__cuda_array_interface__["data"][0] for each in buffers)
            self.launch(self.Stream.from_handle(context.stream), self.config, self.add, a, b, c, 0.0, 256)

        @ops.operator
        def checked(op, a, b):
            c = op.empty(a.shape, a.dtype)
            op.launch(self.shaped["Array"], a, b, c, 0.0, grid=1, block=256)
            return c

        through_python = buffer_callback(callback, jax.ShapeDtypeStruct((256,), "f4"))
        steps = through_python, lambda a, b: self.operator(a, b, 0.0), checked
        return [jax.jit(lambda x, step=step: reduce(step, [x] * 101)) for step in steps]

    def variants_on_threads(self):
        program = self.Program(HEAVY, options={"no_cache": True})
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda items: program.kernel("sort", items), range(1, 9)))

    def variants_in_workers(self):
        self.Program(HEAVY, options={"no_cache": True}).kernels("sort", range(1, 9))

    def upload(self, array):
        return self.device.to_device(array, stream=self.stream)

    def new_stream(self):
        return self.device.create_stream()

    def enter_thread(self):
        self.device.set_current()

    def square(self, strides):
        buffer = self.device.allocate(4 * SIDE * SIDE, stream=self.stream)
        return self.StridedMemoryView.from_buffer(buffer, (SIDE, SIDE), strides, dtype=np.dtype("f4"))


class Nvidia(Ours):
    is_ours = False
    scale, n = np.float32(2), np.int32(256)

    @fixture
    def compile(self):
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(arch=f"sm_{self.device.arch}", include_path=header_folders())
        return lambda source: Program(source, "c++", options).compile("cubin")


class CuPy(Contender):
    scale, n = np.float32(2), np.int32(256)
    empty = fixture(lambda self: self.cupy.RawKernel(KERNELS, "empty"))
    add = fixture(lambda self: self.cupy.RawKernel(KERNELS, "add"))
    event = fixture(lambda self: self.cupy.cuda.Event(disable_timing=True))
    matrix = fixture(lambda self: self.cupy.empty((SIDE, SIDE), "f4"))
    transposed = fixture(lambda self: self.cupy.empty((SIDE, SIDE), "f4").T)
    solver = fixture(lambda self: CuPySolver(self.cupy))
    stream = fixture(lambda self: self.new_stream())

    def upload(self, array):
        return self.cupy.asarray(array)

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def enter_thread(self):
        self.cupy.cuda.runtime.setDevice(0)

    @fixture
    def compile(self):
        module = self.cupy.RawModule
        return lambda source: module(code=source, options=("-std=c++17",)).compile()


class Torch(Contender):
    device = fixture(lambda self: self.torch.device("cuda", 0))
    matrix = fixture(lambda self: self.torch.empty(SIDE, SIDE, device="cuda"))
    transposed = fixture(lambda self: self.torch.empty(SIDE, SIDE, device="cuda").T)

    def rms_norm(self, x, w, epsilon):
        return self.torch.nn.functional.rms_norm(x, w.shape, w, epsilon)

    def upload(self, array):
        return self.torch.from_numpy(array).to(self.device)


class Triton(Contender):
    add = imported("triton_kernel", "add")
    rms_norm = imported("triton_kernel", "rms_norm")


class Numba(Contender):
    stream = fixture(lambda self: self.cuda.stream())
    a, b, c = three(lambda self: self.cuda.to_device(np.zeros(1024, "f4"), stream=self.stream))

    def __init__(self):
        np.row_stack = np.vstack  # numba-cuda 0.30 looks for this name, which NumPy 2.5 dropped.
        from numba import cuda

        if "numba_cuda" not in cuda.__file__:
            raise ImportError(f"numba.cuda is not numba-cuda's, but {cuda.__file__}")

        def add(a, b, c, scale, n):
            i = cuda.threadIdx.x
            if i < n:
                c[i] = a[i] + scale * b[i]

        self.cuda, self.add = cuda, cuda.jit(add)


CONTENDERS = {"ours": Ours, "nvidia": Nvidia, "cupy": CuPy, "torch": Torch, "triton": Triton, "numba": Numba}
