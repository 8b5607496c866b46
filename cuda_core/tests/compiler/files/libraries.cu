#include <thrust/execution_policy.h>
#include <thrust/reverse.h>

#include <cub/cub.cuh>

__global__ void reversed_sums(float* x) {
    __shared__ cub::BlockScan<float, 4>::TempStorage scratch;
    cub::BlockScan<float, 4>(scratch).InclusiveSum(x[threadIdx.x], x[threadIdx.x]);
    __syncthreads();
    if (threadIdx.x == 0) thrust::reverse(thrust::seq, x, x + 4);
}
