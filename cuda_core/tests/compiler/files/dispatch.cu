// Only the host's code says which instances there are.
#include <stdexcept>

constexpr int square(int x) { return x * x; }

namespace {
template <class T, int N>
__global__ void add_square(T* x) {
    x[threadIdx.x] += square(N + threadIdx.x);
}
}  // namespace

void add_square_of(int n, float* x, cudaStream_t stream) {
    switch (n) {
        case 2:
            return add_square<float, 2><<<1, 4, 0, stream>>>(x);
        case 3:
            return add_square<float, 3><<<1, 4, 0, stream>>>(x);
    }
    throw std::invalid_argument("n");
}
