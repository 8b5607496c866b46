// A first CUDA program, as a course would write it.
#include <cmath>
#include <iostream>
#include <vector>

#define CHECK(call) \
    if (cudaError_t status = (call)) std::cerr << cudaGetErrorString(status) << std::endl

struct Scale {
    float by;
    int offset;
};

extern "C" __global__ void affine(float* x, Scale scale, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = x[i] * scale.by + scale.offset;
}

int main() {
    std::vector<float> host(1000, 1.0f);
    float* x;
    CHECK(cudaMalloc(&x, host.size() * sizeof(float)));
    CHECK(cudaMemcpy(x, host.data(), host.size() * sizeof(float), cudaMemcpyHostToDevice));
    affine<<<4, 256>>>(x, {2, 1}, host.size());
    CHECK(cudaDeviceSynchronize());
    std::cout << "done" << std::endl;
}
