// What a launch lays out on the stack.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "_driver/driver.hpp"

namespace cuda_core {

// The packed arguments, and the array of pointers to them that the driver takes. Only huge ones use the heap.
class ArgumentBuffer {
public:
    void reserve(size_t count, size_t size) {
        if (count > std::size(inline_pointers_)) pointers = (heap_pointers_ = std::make_unique<void*[]>(count)).get();
        if (size > sizeof(inline_bytes_)) bytes = (heap_bytes_ = std::make_unique<char[]>(size)).get();
    }

    char* bytes = inline_bytes_;
    void** pointers = inline_pointers_;

private:
    alignas(128) char inline_bytes_[4096];
    void* inline_pointers_[128];
    std::unique_ptr<char[]> heap_bytes_;
    std::unique_ptr<void*[]> heap_pointers_;
};

struct NativeConfig : CUlaunchConfig {
    // Appends a zeroed attribute, to be filled in.
    CUlaunchAttributeValue* add(CUlaunchAttributeID id) {
        attrs = storage;
        CUlaunchAttribute& attribute = storage[numAttrs++];
        std::memset(&attribute, 0, sizeof(attribute));
        attribute.id = id;
        return &attribute.value;
    }

    CUlaunchAttribute storage[8];
};

// A 16-bit float with that many fraction bits (10 for half, 7 for bfloat16), rounded once, to nearest even.
inline uint16_t narrow_float(double value, int fraction_bits) {
    const int sign = std::signbit(value) ? 0x8000 : 0, infinity = 0x7fff >> fraction_bits << fraction_bits;
    const int lowest_exponent = 2 - (1 << (14 - fraction_bits));
    if (std::isnan(value)) return sign | infinity | 1 << (fraction_bits - 1);
    if (std::isinf(value)) return sign | infinity;
    const int exponent = value == 0 ? lowest_exponent : std::max(std::ilogb(value), lowest_exponent);
    // The implicit leading bit carries into the exponent field, which also covers subnormals and rounding up.
    const long units = std::lrint(std::ldexp(std::fabs(value), fraction_bits - exponent));
    return sign | std::min<long>((long{exponent - lowest_exponent} << fraction_bits) + units, infinity);
}

}  // namespace cuda_core
