#pragma once
#include <cuda_core/math_constants.h>
