#include "batch_graphs.hpp"

#include <algorithm>
#include <cstring>
#include <list>

namespace cuda_core {
namespace {

using Step = Sequence::Step;

// The most sequences that are remembered, with a graph or not yet. A loop over more than this never sees one again, so
// it builds no graphs only to throw them away.
constexpr size_t most_sequences = 256;

struct Known : Resource {
    ~Known() override { destroy(); }
    void destroy() {
        auto call = [this] {
            if (executable) report(driver.cuGraphExecDestroy(executable), "Destroying a batch's graph");
            return graph ? driver.cuGraphDestroy(graph) : CUDA_SUCCESS;
        };
        if (graph) report(relaxed_in(context, call), "Destroying a batch's graph");
        executable = nullptr, graph = nullptr;
    }

    // Each stream has graphs of its own, because the launches of one graph wait for each other.
    CUstream stream = nullptr;
    ContextRef context;
    uint64_t hash = 0;
    Sequence sequence;  // As the executable has it now.
    bool is_refused = false;
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    std::vector<CUgraphNode> nodes;
};

auto& cache = *new std::list<Ref<Known>>;  // Most recent first. An entry is taken out while it is used.
PythonLock cache_lock;

[[maybe_unused]] const bool is_registered = (flush_cached_graphs = [] { forget_batch_graphs(nullptr); }, true);

uint64_t hash_of(const Sequence& sequence) {
    uint64_t hash = 0;
    for (const Step& step : sequence.steps) hash = (hash + uintptr_t(step.kernel) + step.kind) * 0x9e3779b97f4a7c15;
    return hash;
}

bool is_same_node(const Step& a, const Step& b) {
    return a.kind == b.kind && a.width == b.width && a.kernel == b.kernel && a.library == b.library;
}

// Copies and fills are always patched, since their memory may be another allocation at the same address.
bool is_unchanged(const Sequence& old, const Sequence& now, size_t index) {
    const Step &a = old.steps[index], &b = now.steps[index];
    const auto bytes = now.arguments.begin() + b.first_byte;
    return b.kind == b.launch && std::equal(a.grid, a.grid + 3, b.grid) && std::equal(a.block, a.block + 3, b.block) &&
           a.shared_bytes == b.shared_bytes &&
           std::equal(bytes, bytes + b.byte_count, old.arguments.begin() + a.first_byte);
}

CUgraphNodeParams node_of(const Sequence& sequence, const Step& step, CUcontext context, std::vector<void*>& room) {
    CUgraphNodeParams node;
    std::memset(&node, 0, sizeof(node));
    if (step.kind == step.launch) {
        node.type = CU_GRAPH_NODE_TYPE_KERNEL;
        node.kernel.kern = step.kernel, node.kernel.ctx = context;
        node.kernel.gridDimX = step.grid[0], node.kernel.gridDimY = step.grid[1], node.kernel.gridDimZ = step.grid[2];
        node.kernel.blockDimX = step.block[0], node.kernel.blockDimY = step.block[1];
        node.kernel.blockDimZ = step.block[2], node.kernel.sharedMemBytes = step.shared_bytes;
        node.kernel.kernelParams = sequence.point_to_arguments(step, room);
    } else if (step.kind == step.copy) {
        node.type = CU_GRAPH_NODE_TYPE_MEMCPY;
        node.memcpy.copyCtx = context;
        CUDA_MEMCPY3D& copy = node.memcpy.copyParams;
        copy.dstMemoryType = copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.dstDevice = step.target, copy.srcDevice = step.source;
        copy.WidthInBytes = step.size, copy.Height = copy.Depth = 1;
    } else {
        node.type = CU_GRAPH_NODE_TYPE_MEMSET;
        node.memset = {step.target, 0, step.pattern, step.width, step.size / step.width, 1, context};
    }
    return node;
}

CUresult build(Known& known, const Sequence& sequence) {
    std::vector<void*> room;
    CUDA_GRAPH_INSTANTIATE_PARAMS options = {};
    CUDA_CORE_TRY(driver.cuGraphCreate(&known.graph, 0));
    known.nodes.resize(sequence.steps.size());
    for (size_t i = 0; i < known.nodes.size(); ++i) {
        CUgraphNodeParams node = node_of(sequence, sequence.steps[i], known.context->handle, room);
        const CUgraphNode* previous = i ? &known.nodes[i - 1] : nullptr;
        CUDA_CORE_TRY(driver.cuGraphAddNode(&known.nodes[i], known.graph, previous, nullptr, i > 0, &node));
    }
    return driver.cuGraphInstantiateWithParams(&known.executable, known.graph, &options);
}

CUresult patch(Known& known, const Sequence& sequence) {
    std::vector<void*> room;
    for (size_t i = 0; i < known.nodes.size(); ++i) {
        if (is_unchanged(known.sequence, sequence, i)) continue;
        CUgraphNodeParams node = node_of(sequence, sequence.steps[i], known.context->handle, room);
        CUDA_CORE_TRY(driver.cuGraphExecNodeSetParams(known.executable, known.nodes[i], &node));
    }
    return CUDA_SUCCESS;
}

}  // namespace

CUresult launch_as_graph(const Sequence& sequence, const StreamBox& stream, bool& is_launched) {
    const uint64_t hash = hash_of(sequence);
    std::list<Ref<Known>> taken, evicted;
    {
        std::lock_guard guard(cache_lock);
        const auto found = std::find_if(cache.begin(), cache.end(), [&](const Ref<Known>& known) {
            const auto &old = known->sequence.steps, &now = sequence.steps;
            return known->hash == hash && known->stream == stream.handle &&
                   known->context.get() == stream.context.get() &&
                   std::equal(old.begin(), old.end(), now.begin(), now.end(), is_same_node);
        });
        if (found != cache.end()) taken.splice(taken.end(), cache, found);
    }
    const bool is_new = taken.empty();
    Known& known = *(is_new ? taken.emplace_back(new Known) : taken.front());
    CUresult status = CUDA_SUCCESS;
    if (is_new) {
        known.stream = stream.handle, known.context = stream.context, known.hash = hash;
    } else if (!known.is_refused) {
        RelaxedCapture relaxed;
        relaxed.enter();
        status = without_gil([&] {
            // If the driver will not have these steps in a graph, they still run one by one.
            const bool is_built = known.executable;
            is_launched = (is_built ? patch(known, sequence) : build(known, sequence)) == CUDA_SUCCESS;
            known.is_refused = !is_launched && !is_built;
            return is_launched ? driver.cuGraphLaunch(known.executable, stream.handle) : CUDA_SUCCESS;
        });
        if (!is_launched) known.destroy();
    }
    known.sequence = sequence;
    std::lock_guard guard(cache_lock);
    cache.splice(cache.begin(), taken);
    if (cache.size() > most_sequences) evicted.splice(evicted.end(), cache, std::prev(cache.end()));
    return status;
}

void forget_batch_graphs(const Resource* library) {
    std::list<Ref<Known>> dropped;
    std::lock_guard guard(cache_lock);
    for (auto next = cache.begin(); next != cache.end();) {
        const auto entry = next++;
        const std::vector<Step>& steps = (*entry)->sequence.steps;
        auto runs_it = [&](const Step& step) { return step.library == library; };
        if (!library || std::any_of(steps.begin(), steps.end(), runs_it)) dropped.splice(dropped.end(), cache, entry);
    }
}

}  // namespace cuda_core
