#pragma once
// The real header declares the driver's host functions, which NVRTC rejects.
#ifndef CUDA_VERSION
#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)
#endif
typedef unsigned long long CUdeviceptr;
typedef struct __align__(128) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;
