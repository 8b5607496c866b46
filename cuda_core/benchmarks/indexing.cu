// Three kernels, each for Arrays and for the pointer arithmetic that one would write by hand.
#include <cuda_core/array>

template <class T>
using Array = cuda_core::Array<T, 2>;

template <class T>
struct Pointer {
    T* data;
    long long pitch;
    __device__ T& operator()(int i, int j) const { return data[i * int(pitch) + j]; }
};

template <template <class> class A>
__global__ void copy(A<const float> x, A<float> y, int n) {
    int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && j < n) y(i, j) = x(i, j);
}

template <template <class> class A>
__global__ void stencil(A<const float> x, A<float> y, int n) {
    int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < 1 || j < 1 || i >= n - 1 || j >= n - 1) return;
    y(i, j) = x(i - 1, j) + x(i + 1, j) + x(i, j - 1) + x(i, j + 1) - 4 * x(i, j);
}

template <template <class> class A>
__global__ void product(A<const float> a, A<const float> b, A<float> c, int n) {
    __shared__ float left[32][32], right[32][32];
    int x = threadIdx.x, y = threadIdx.y, i = blockIdx.y * 32 + y, j = blockIdx.x * 32 + x;
    float sum = 0;
    for (int start = 0; start < n; start += 32) {
        left[y][x] = a(i, start + x), right[y][x] = b(start + y, j);
        __syncthreads();
        for (int k = 0; k < 32; ++k) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c(i, j) = sum;
}
