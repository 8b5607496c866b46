// What graphics.cpp needs of texture.cpp.
#pragma once

#include "fake.h"

namespace fake {

struct Array : Object {
    static constexpr const char* kind = "array";
    CUDA_ARRAY3D_DESCRIPTOR shape;
    CUdeviceptr storage;
};

Ref<Array> create_array(const CUDA_ARRAY3D_DESCRIPTOR& shape, bool counted);
void destroy_array(const Array& array);

}  // namespace fake
