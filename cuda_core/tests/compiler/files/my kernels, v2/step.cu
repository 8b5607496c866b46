#include <cstdio>
#include <string>
#include "the step.h"

__global__ void step(float* x) { x[threadIdx.x] += STEP; }
std::string name() { return "step"; }
