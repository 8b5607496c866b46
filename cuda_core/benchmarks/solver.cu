// Conjugate gradients for a tridiagonal system, in one block a kernel. Scalars stay on the device.
constexpr int N = 1024;
constexpr double DIAGONAL = 2.01;

extern "C" __global__ void start(double* x, double* r, double* p) {
    x[threadIdx.x] = 0;
    r[threadIdx.x] = p[threadIdx.x] = 1;
}

extern "C" __global__ void multiply(const double* p, double* q) {
    int i = threadIdx.x;
    q[i] = DIAGONAL * p[i] - (i ? p[i - 1] : 0) - (i + 1 < N ? p[i + 1] : 0);
}

extern "C" __global__ void dot(const double* a, const double* b, double* result) {
    __shared__ double sums[32];
    double sum = a[threadIdx.x] * b[threadIdx.x];
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = sums[threadIdx.x];
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x == 0) *result = sum;
}

extern "C" __global__ void advance(double* x, double* r, const double* p, const double* q, const double* rr,
                                   const double* pq) {
    x[threadIdx.x] += *rr / *pq * p[threadIdx.x];
    r[threadIdx.x] -= *rr / *pq * q[threadIdx.x];
}

extern "C" __global__ void turn(double* p, const double* r, const double* next_rr, const double* rr) {
    p[threadIdx.x] = r[threadIdx.x] + *next_rr / *rr * p[threadIdx.x];
}
