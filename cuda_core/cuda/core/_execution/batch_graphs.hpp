// The cache of graphs for the sequences that batches have sent. It keeps no memory, code or stream alive.
#pragma once

#include "batch.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// If the same kernels have come in this order on this stream before, patches their graph and launches it. Otherwise
// the caller must queue the steps one by one. The stream's context is current.
CUresult launch_as_graph(const Sequence& sequence, const StreamBox& stream, bool& is_launched);

// Drops the graphs that run a kernel of `library`, or with null all of them.
void forget_batch_graphs(const Resource* library);

}  // namespace cuda_core
#pragma GCC visibility pop
