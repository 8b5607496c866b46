/* The driver's types. The build reads this file too, to declare them to Cython. */
#ifndef CUDA_CORE_CUDA_API_H
#define CUDA_CORE_CUDA_API_H

#include <cudaTypedefs.h>

/* cudaGLTypedefs.h would need the OpenGL headers, only for two names of `unsigned int`. */
typedef CUresult (*PFN_cuGraphicsGLRegisterBuffer_v3000)(CUgraphicsResource*, unsigned int, unsigned int);
typedef CUresult (*PFN_cuGraphicsGLRegisterImage_v3000)(CUgraphicsResource*, unsigned int, unsigned int, unsigned int);

#endif
