"""The kernels for copies that the driver cannot do, and the choice between them."""

import math
import struct
from typing import NamedTuple

from cuda.core._views.copy_plan import Axis, Walk

THREADS = 256
_TILE_CELLS = 1024
_GATHER_WORDS = 4
# Words to a side of a transposed cell, by word size: small words move several at a time to fill the memory bus.
_CELL_SIDES = {1: 4, 2: 4, 4: 2, 8: 1, 16: 1}

_COMMON = """
struct Axis { unsigned long long extent, reciprocal; long long dst, src; };
struct Plan { long long dst_offset, src_offset; unsigned long long count; Axis axes[RANK]; };
template <int Bytes> struct Word;
template <> struct Word<1> { typedef unsigned char type; };
template <> struct Word<2> { typedef unsigned short type; };
template <> struct Word<4> { typedef unsigned type; };
template <> struct Word<8> { typedef unsigned long long type; };
template <> struct Word<16> { typedef uint4 type; };
typedef Word<WORD_BYTES>::type word;
typedef Word<INDEX_BYTES>::type index_t;

// Takes the position along `axis` out of the flat index. The reciprocal is exact only for 32-bit indices.
__device__ inline index_t split(index_t& index, const Axis& axis) {
    index_t rest = INDEX_BYTES == 4 ? __umul64hi(index, axis.reciprocal) : index / axis.extent;
    index_t position = index - rest * (index_t)axis.extent;
    index = rest;
    return position;
}

// Adds the offsets of a flat index over the axes from `First` on.
template <int First> __device__ inline void locate(const Plan& plan, index_t index, long long& dst, long long& src) {
    #pragma unroll
    for (int i = First; i < RANK; ++i) {
        index_t position = i == RANK - 1 ? index : split(index, plan.axes[i]);
        dst += (long long)position * plan.axes[i].dst;
        src += (long long)position * plan.axes[i].src;
    }
}
"""

# Each thread issues all its loads before its first store, so that they are in flight together.
_GATHER = """
extern "C" __global__ void __launch_bounds__(THREADS) strided_copy(Plan plan, char* dst, Source src) {
    index_t first = (index_t)blockIdx.x * (THREADS * WORDS) + threadIdx.x;
    word values[WORDS];
    long long targets[WORDS];
    #pragma unroll
    for (int i = 0; i < WORDS; ++i) {
        long long source = plan.src_offset;
        targets[i] = plan.dst_offset;
        locate<0>(plan, first + i * THREADS, targets[i], source);
        if (first + i * THREADS < (index_t)plan.count) values[i] = *(const word*)(&src[0] + source);
    }
    #pragma unroll
    for (int i = 0; i < WORDS; ++i)
        if (first + i * THREADS < (index_t)plan.count) *(word*)(dst + targets[i]) = values[i];
}
"""

_FROM_MEMORY = "typedef const char* Source;"

# To fill is to gather from one element, which is passed by value.
_FROM_VALUE = """
struct alignas(16) Source {
    char bytes[ELEMENT_BYTES];
    __device__ const char& operator[](int i) const { return bytes[i]; }
};
"""

# Axis 0 (x) is the destination's fastest and axis 1 (y) the source's; both count cells of SIDE by SIDE words.
# A block reads a tile along y and writes it along x. Cells are transposed in registers, the tile in shared memory.
_TRANSPOSE = """
typedef Word<WORD_BYTES * SIDE>::type line;
union Line { line whole; word words[SIDE]; };
constexpr int CELLS = TILE_X * TILE_Y / THREADS;
constexpr int PADDING = TILE_Y < 32 ? 32 / TILE_Y : 1;  // Spreads a warp's writes over the banks.

extern "C" __global__ void __launch_bounds__(THREADS) strided_copy(Plan plan, char* dst, const char* src) {
    __shared__ line tile[SIDE][TILE_Y][TILE_X + PADDING];
    const Axis &ax = plan.axes[0], &ay = plan.axes[1];
    unsigned tiles_x = (ax.extent + TILE_X - 1) / TILE_X, tiles_y = (ay.extent + TILE_Y - 1) / TILE_Y;
    index_t x0 = (index_t)(blockIdx.x % tiles_x) * TILE_X, y0 = (index_t)(blockIdx.x / tiles_x % tiles_y) * TILE_Y;
    index_t width = (index_t)ax.extent - x0, height = (index_t)ay.extent - y0;
    long long target = plan.dst_offset + ((long long)x0 * ax.dst + (long long)y0 * ay.dst) * SIDE;
    long long source = plan.src_offset + ((long long)x0 * ax.src + (long long)y0 * ay.src) * SIDE;
    locate<2>(plan, blockIdx.x / tiles_x / tiles_y, target, source);

    Line cells[CELLS][SIDE] = {};
    #pragma unroll
    for (int c = 0; c < CELLS; ++c) {
        unsigned x = (threadIdx.x + c * THREADS) / TILE_Y, y = (threadIdx.x + c * THREADS) % TILE_Y;
        #pragma unroll
        for (int i = 0; i < SIDE; ++i)
            if (x < width && y < height)
                cells[c][i].whole = *(const line*)(src + source + (x * SIDE + i) * ax.src + y * SIDE * ay.src);
    }
    #pragma unroll
    for (int c = 0; c < CELLS; ++c) {
        unsigned x = (threadIdx.x + c * THREADS) / TILE_Y, y = (threadIdx.x + c * THREADS) % TILE_Y;
        #pragma unroll
        for (int j = 0; j < SIDE; ++j) {
            Line turned;
            #pragma unroll
            for (int i = 0; i < SIDE; ++i) turned.words[i] = cells[c][i].words[j];
            tile[j][y][x] = turned.whole;
        }
    }
    __syncthreads();
    #pragma unroll
    for (int c = 0; c < CELLS; ++c) {
        unsigned x = (threadIdx.x + c * THREADS) % TILE_X, y = (threadIdx.x + c * THREADS) / TILE_X;
        #pragma unroll
        for (int j = 0; j < SIDE; ++j)
            if (x < width && y < height)
                *(line*)(dst + target + x * SIDE * ax.dst + (y * SIDE + j) * ay.dst) = tile[j][y][x];
    }
}
"""


class KernelCall(NamedTuple):
    """A launch of `strided_copy(plan, dst, src)` from `source`, with `blocks` blocks of `THREADS` threads."""

    source: str
    blocks: int
    plan: bytes


def choose_kernel(walk: Walk, dst_address: int, src_address: int) -> KernelCall:
    """The kernel that does `walk` between two addresses. Only their low four bits matter."""
    bases = (dst_address + walk.dst_offset, src_address + walk.src_offset)
    word, axes = _in_words(walk, *bases)
    # A broadcast axis is served by the cache, whichever way it is walked.
    nearest = min(axes, key=lambda axis: abs(axis.src) or math.inf)
    if nearest is axes[0] or not axes[0].src:
        return _gather(_FROM_MEMORY, walk, axes, WORD_BYTES=word)

    x, y, batch = axes[0], nearest, [axis for axis in axes[1:] if axis is not nearest]
    side = 1
    if x.dst == y.src == word:
        side = math.gcd(_CELL_SIDES[word], x.extent, y.extent, math.gcd(*bases, x.src, y.dst, *_strides(batch)) // word)
    x, y = x._replace(extent=x.extent // side), y._replace(extent=y.extent // side)
    # The tile is square unless one axis is too short to fill it, as when colour channels become planes.
    short = min(32, 1 << (max(2, min(x.extent, y.extent)) - 1).bit_length())
    tile_x, tile_y = (short, _TILE_CELLS // short) if x.extent < y.extent else (_TILE_CELLS // short, short)
    if side == 1 and word <= 4 and min(x.extent, y.extent) >= 64:  # Small cells need more loads in flight.
        tile_x = tile_y = 64
    blocks = _groups(x.extent, tile_x) * _groups(y.extent, tile_y) * math.prod(axis.extent for axis in batch)
    return _call(_TRANSPOSE, walk, [x, y, *batch], blocks, WORD_BYTES=word, SIDE=side, TILE_X=tile_x, TILE_Y=tile_y)


def choose_fill_kernel(walk: Walk, dst_address: int, itemsize: int) -> KernelCall:
    """The kernel for a `walk` whose source is one element. It takes that by value, padded to a multiple of 16 bytes."""
    word, axes = _in_words(walk, dst_address + walk.dst_offset)
    return _gather(_FROM_VALUE, walk, axes, WORD_BYTES=word, ELEMENT_BYTES=itemsize)


def _in_words(walk: Walk, *bases: int) -> tuple[int, list[Axis]]:
    """The widest word that the copy can move, and its axes with the contiguous run as one of them."""
    word = math.gcd(16, walk.run, *bases, *_strides(walk.axes))
    run = [Axis(walk.run // word, word, word)] if walk.run > word or not walk.axes else []
    return word, [*run, *walk.axes]


def _gather(source: str, walk: Walk, axes: list[Axis], **constants: int) -> KernelCall:
    blocks = _groups(math.prod(axis.extent for axis in axes), THREADS * _GATHER_WORDS)
    return _call(source + _GATHER, walk, axes, blocks, WORDS=_GATHER_WORDS, **constants)


def _strides(axes: tuple[Axis, ...] | list[Axis]) -> list[int]:
    return [stride for axis in axes for stride in (axis.dst, axis.src)]


def _groups(count: int, size: int) -> int:
    return -(-count // size)


def _call(kernel: str, walk: Walk, axes: list[Axis], blocks: int, **constants: int) -> KernelCall:
    count = math.prod(axis.extent for axis in axes)
    constants.update(THREADS=THREADS, RANK=len(axes), INDEX_BYTES=4 if count < 2**31 else 8)
    header = "".join(f"constexpr int {name} = {value};\n" for name, value in constants.items())
    plan = struct.pack("qqQ", walk.dst_offset, walk.src_offset, count)
    for axis in axes:
        # An extent of 1 has no reciprocal in 64 bits, and occurs only where the kernels do not divide.
        plan += struct.pack("QQqq", axis.extent, 2**64 // max(axis.extent, 2) + 1, axis.dst, axis.src)
    return KernelCall(header + _COMMON + kernel, blocks, plan)
