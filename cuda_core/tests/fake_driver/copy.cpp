// Copies and memsets. They really move bytes, in stream order.
#include "fake.h"

namespace fake {

Pitched (*array_storage)(CUarray) = nullptr;

namespace {

// One end of a copy.
struct Side {
    CUdeviceptr start;
    size_t pitch, height;

    char* row(size_t y, size_t z) const { return (char*)start + (z * height + y) * pitch; }
};

// Memory that is unknown to the driver is taken to be pageable, if it `may_be_pageable`.
void check_span(CUdeviceptr start, size_t size, bool may_be_pageable) {
    if (was_released(start)) violation(CUDA_ERROR_INVALID_VALUE, "the memory is freed");
    require(range_at(start) || (may_be_pageable && start >= 4096));
    // A virtual allocation may span several ranges.
    for (CUdeviceptr at = start; range_at(start) && at - start < size;) {
        Range* range = range_at(at);
        require(range);
        at = range->base + range->size;
    }
}

bool still_there(CUdeviceptr address) {
    if (was_released(address)) report("queued work used memory that was freed before it ran");
    return !was_released(address);
}

Side side_of(const CUDA_MEMCPY3D& copy, bool source) {
#define PICK(field) (source ? copy.src##field : copy.dst##field)
    CUmemorytype type = PICK(MemoryType);
    Pitched memory{type == CU_MEMORYTYPE_HOST ? (CUdeviceptr)PICK(Host) : PICK(Device), PICK(Pitch), PICK(Height)};
    require(type >= CU_MEMORYTYPE_HOST && type <= CU_MEMORYTYPE_UNIFIED);
    if (type == CU_MEMORYTYPE_ARRAY) {
        require(array_storage, CUDA_ERROR_INVALID_HANDLE);
        memory = array_storage(PICK(Array));
    }
    require((copy.Height == 1 && copy.Depth == 1) || memory.pitch >= PICK(XInBytes) + copy.WidthInBytes);
    require(copy.Depth == 1 || memory.height >= PICK(Y) + copy.Height);
    size_t offset = (PICK(Z) * memory.height + PICK(Y)) * memory.pitch + PICK(XInBytes);
#undef PICK
    Side side{memory.base + offset, memory.pitch, memory.height};
    size_t span = side.row(copy.Height - 1, copy.Depth - 1) - side.row(0, 0) + copy.WidthInBytes;
    check_span(side.start, span, type != CU_MEMORYTYPE_DEVICE);
    return side;
}

bool is_empty(const CUDA_MEMCPY3D& copy) { return !copy.WidthInBytes || !copy.Height || !copy.Depth; }

void move_rows(const Side& to, const Side& from, const CUDA_MEMCPY3D& copy) {
    for (size_t z = 0; z < copy.Depth; z++) {
        for (size_t y = 0; y < copy.Height; y++) memmove(to.row(y, z), from.row(y, z), copy.WidthInBytes);
    }
}

Ref<Stream> stream_in_context(CUstream handle) {
    current_context();
    return find_stream(handle);
}

// As in the driver, a pageable source is staged at once, and a pageable destination makes the call wait.
void submit_copy(Operation operation, bool blocking) {
    const CUDA_MEMCPY3D copy = operation.copy_params;
    if (is_empty(copy) || intercepted(operation)) return;
    Side to = side_of(copy, false), from = side_of(copy, true);
    blocking |= !range_at(to.start);
    if (!blocking && !range_at(from.start)) {
        auto bytes = std::make_shared<std::string>(copy.WidthInBytes * copy.Height * copy.Depth, '\0');
        Side staged{(CUdeviceptr)bytes->data(), copy.WidthInBytes, copy.Height};
        move_rows(staged, from, copy);
        operation.run = [to, staged, copy, bytes] {
            if (still_there(to.start)) move_rows(to, staged, copy);
        };
    }
    auto ticket = enqueue(operation);
    if (blocking) wait_for(ticket);
}

void copy_1d(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream, bool blocking = false) {
    submit_copy(copy_operation(to, from, size, stream_in_context(stream)), blocking);
}

void copy_3d(const CUDA_MEMCPY3D* copy, CUstream stream, bool blocking = false) {
    require(copy);
    submit_copy(copy_operation(*copy, stream_in_context(stream)), blocking);
}

void copy_2d(const CUDA_MEMCPY2D* flat, CUstream stream, bool blocking = false) {
    require(flat);
    CUDA_MEMCPY3D copy{};
#define BOTH(field) copy.src##field = flat->src##field, copy.dst##field = flat->dst##field
    BOTH(XInBytes), BOTH(Y), BOTH(MemoryType), BOTH(Host), BOTH(Device), BOTH(Array), BOTH(Pitch);
#undef BOTH
    copy.WidthInBytes = flat->WidthInBytes;
    copy.Height = flat->Height;
    copy.Depth = 1;
    copy_3d(&copy, stream, blocking);
}

template <class T>
void fill(CUdeviceptr to, size_t pitch, T value, size_t width, size_t height, CUstream handle) {
    auto stream = stream_in_context(handle);
    if (width && height) submit(memset_operation({to, pitch, value, sizeof(T), width, height}, stream));
}

}  // namespace

Operation copy_operation(const CUDA_MEMCPY3D& copy, const Ref<Stream>& stream) {
    Operation operation{Operation::copy, stream};
    operation.copy_params = copy;
    if (is_empty(copy)) return operation;
    operation.run = [to = side_of(copy, false), from = side_of(copy, true), copy] {
        if (still_there(to.start) && still_there(from.start)) move_rows(to, from, copy);
    };
    return operation;
}

Operation copy_operation(CUdeviceptr to, CUdeviceptr from, size_t size, const Ref<Stream>& stream) {
    auto type_at = [](CUdeviceptr address) { return range_at(address) ? range_at(address)->type : CU_MEMORYTYPE_HOST; };
    CUDA_MEMCPY3D copy{};
    copy.srcMemoryType = type_at(from);
    copy.dstMemoryType = type_at(to);
    copy.srcHost = (void*)(copy.srcDevice = from);
    copy.dstHost = (void*)(copy.dstDevice = to);
    copy.WidthInBytes = size;
    copy.Height = copy.Depth = 1;
    return copy_operation(copy, stream);
}

Operation memset_operation(const CUDA_MEMSET_NODE_PARAMS& set, const Ref<Stream>& stream) {
    size_t item = set.elementSize;
    require((item == 1 || item == 2 || item == 4) && set.dst % item == 0 && set.width && set.height);
    require(set.height == 1 || (set.pitch >= set.width * item && set.pitch % item == 0));
    check_span(set.dst, (set.height - 1) * set.pitch + set.width * item, false);
    Operation operation{Operation::memset, stream};
    operation.memset_params = set;
    operation.run = [set, item] {
        for (size_t y = 0; y < set.height && still_there(set.dst); y++) {
            char* row = (char*)set.dst + y * set.pitch;
            size_t size = set.width * item;
            memcpy(row, &set.value, item);
            for (size_t done = item; done < size; done *= 2) memcpy(row + done, row, std::min(done, size - done));
        }
    };
    return operation;
}

using Pointer = CUdeviceptr;

FAKE_ENTRY(cuMemcpy, 4000, Pointer to, Pointer from, size_t size) { copy_1d(to, from, size, nullptr, true); }
FAKE_ENTRY(cuMemcpyDtoD, 3020, Pointer to, Pointer from, size_t size) { copy_1d(to, from, size, nullptr); }
FAKE_ENTRY(cuMemcpyDtoH, 3020, void* to, Pointer from, size_t size) { copy_1d((Pointer)to, from, size, nullptr, true); }

FAKE_ENTRY(cuMemcpyHtoD, 3020, Pointer to, const void* from, size_t size) {
    copy_1d(to, (Pointer)from, size, nullptr, true);
}

FAKE_ENTRY(cuMemcpyAsync, 4000, Pointer to, Pointer from, size_t size, CUstream stream) {
    copy_1d(to, from, size, stream);
}

FAKE_ENTRY(cuMemcpyDtoDAsync, 3020, Pointer to, Pointer from, size_t size, CUstream stream) {
    copy_1d(to, from, size, stream);
}

FAKE_ENTRY(cuMemcpyDtoHAsync, 3020, void* to, Pointer from, size_t size, CUstream stream) {
    copy_1d((Pointer)to, from, size, stream);
}

FAKE_ENTRY(cuMemcpyHtoDAsync, 3020, Pointer to, const void* from, size_t size, CUstream stream) {
    copy_1d(to, (Pointer)from, size, stream);
}

FAKE_ENTRY(cuMemcpyPeerAsync, 4000, Pointer to, CUcontext, Pointer from, CUcontext, size_t size, CUstream stream) {
    copy_1d(to, from, size, stream);
}

FAKE_ENTRY(cuMemcpy2D, 3020, const CUDA_MEMCPY2D* copy) { copy_2d(copy, nullptr, true); }
FAKE_ENTRY(cuMemcpy3D, 3020, const CUDA_MEMCPY3D* copy) { copy_3d(copy, nullptr, true); }
FAKE_ENTRY(cuMemcpy2DAsync, 3020, const CUDA_MEMCPY2D* copy, CUstream stream) { copy_2d(copy, stream); }
FAKE_ENTRY(cuMemcpy3DAsync, 3020, const CUDA_MEMCPY3D* copy, CUstream stream) { copy_3d(copy, stream); }

#define MEMSETS(bits, T)                                                                                            \
    FAKE_ENTRY(cuMemsetD##bits, 3020, Pointer to, T value, size_t count) { fill(to, 0, value, count, 1, nullptr); } \
    FAKE_ENTRY(cuMemsetD##bits##Async, 3020, Pointer to, T value, size_t count, CUstream stream) {                  \
        fill(to, 0, value, count, 1, stream);                                                                       \
    }                                                                                                               \
    FAKE_ENTRY(cuMemsetD2D##bits##Async, 3020, Pointer to, size_t pitch, T value, size_t width, size_t height,      \
               CUstream stream) {                                                                                   \
        fill(to, pitch, value, width, height, stream);                                                              \
    }

MEMSETS(8, unsigned char)
MEMSETS(16, unsigned short)
MEMSETS(32, unsigned)

}  // namespace fake
