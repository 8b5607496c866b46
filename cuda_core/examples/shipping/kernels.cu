#include <cuda_fp16.h>

#include <cuda_core/array>

template <class T>
__global__ void leaky_relu(cuda_core::Array<const T, 1> x, cuda_core::Array<T, 1> y, float slope) {
    long long i = blockIdx.x * 256ll + threadIdx.x;
    if (i < x.size()) y(i) = float(x(i)) * (float(x(i)) < 0 ? slope : 1);
}
