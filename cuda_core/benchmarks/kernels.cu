extern "C" __global__ void empty() {}

extern "C" __global__ void add(const float* a, const float* b, float* c, float scale, int n) {
    int i = threadIdx.x;
    if (i < n) c[i] = a[i] + scale * b[i];
}

extern "C" __global__ void idle(float* x, float value) {}
