// Tensor maps. The encoding is only the address; the arguments of the last one are kept for the tests, as JSON.
#include "fake.h"

namespace fake {
namespace {

auto& last = *new std::string;

template <class T>
void note(const char* name, T value) {
    last += (last.empty() ? "{\"" : ", \"") + std::string(name) + "\": " + std::to_string((long long)value);
}

template <class T>
void note(const char* name, const T* values, unsigned count) {
    last += ", \"" + std::string(name) + "\": [";
    for (unsigned i = 0; i < count; i++) last += (i ? ", " : "") + std::to_string(values[i]);
    last += "]";
}

void set_address(CUtensorMap* map, void* address) {
    require((uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0);
    map->opaque[0] = (uintptr_t)address;
}

#define TENSOR                                                                                           \
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *shape, \
        const cuuint64_t *strides
#define LAYOUT const cuuint32_t *steps, CUtensorMapInterleave interleave
#define ACCESS CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
#define ENCODE() encode(map, type, rank, address, shape, strides, steps, interleave, swizzle, promotion, fill)

void encode(TENSOR, LAYOUT, ACCESS) {
    current_context();
    require(rank >= 1 && rank <= 5);
    *map = {};
    set_address(map, address);
    last.clear();
    note("type", type), note("address", address), note("shape", shape, rank), note("strides", strides, rank - 1);
    note("steps", steps, rank), note("interleave", interleave), note("swizzle", swizzle);
    note("promotion", promotion), note("fill", fill);
}

}  // namespace

FAKE_ENTRY(cuTensorMapEncodeTiled, 12000, TENSOR, const cuuint32_t* box, LAYOUT, ACCESS) {
    ENCODE();
    note("box", box, rank);
}

FAKE_ENTRY(cuTensorMapEncodeIm2col, 12000, TENSOR, const int* lower, const int* upper, cuuint32_t channels,
           cuuint32_t pixels, LAYOUT, ACCESS) {
    ENCODE();
    note("lower", lower, rank - 2), note("upper", upper, rank - 2), note("channels", channels), note("pixels", pixels);
}

FAKE_ENTRY(cuTensorMapEncodeIm2colWide, 12080, TENSOR, int lower, int upper, cuuint32_t channels, cuuint32_t pixels,
           LAYOUT, CUtensorMapIm2ColWideMode mode, ACCESS) {
    ENCODE();
    note("lower", lower), note("upper", upper), note("channels", channels), note("pixels", pixels), note("mode", mode);
}

FAKE_ENTRY(cuTensorMapReplaceAddress, 12000, CUtensorMap* map, void* address) {
    current_context();
    set_address(map, address);
}

FAKE_EXPORT const char* fake_last_tensor_map() {
    Locked lock;
    return keep_for_caller(last + "}");
}

}  // namespace fake
