// Executable graphs. A launch queues the nodes one after another. As no kernel runs, a condition keeps its default
// value, and a loop runs at most once.
#include "graph.h"

namespace fake {
namespace {

struct Exec : Object {
    static constexpr const char* kind = "executable graph";
    ~Exec() override { destroy(*graph); }
    Ref<Graph> graph;
    Ref<Ticket> last;
};

// Each node after those that it waits for. A cycle's nodes are left out.
std::vector<Node*> in_order(const Graph& graph) {
    std::vector<Node*> order;
    std::map<Node*, size_t> arrived;
    for (auto& [handle, node] : graph.nodes) {
        if (node->before.empty()) order.push_back(node.get());
    }
    for (size_t i = 0; i < order.size(); i++) {
        for (Node* next : order[i]->after) {
            if (++arrived[next] == next->before.size()) order.push_back(next);
        }
    }
    return order;
}

void run(const Graph& graph, const Ref<Stream>& stream) {
    for (Node* node : in_order(graph)) {
        const Action& action = node->action;
        Operation operation = action.operation;
        operation.stream = stream;
        if (!action.enabled) continue;
        if (operation.event) find<Event>(operation.event->handle);
        if (action.params.type == CU_GRAPH_NODE_TYPE_WAIT_EVENT && operation.event->recorded) {
            operation.after = {operation.event->recorded};
        } else if (action.params.type == CU_GRAPH_NODE_TYPE_KERNEL) {
            record_launch(operation.launch, *stream);
            operation.run = [launch = operation.launch] {
                if (!object_at(launch.kernel->handle)) report("a graph ran a kernel that was unloaded");
                for (const std::string& bytes : launch.arguments) {
                    if (bytes.size() != sizeof(CUdeviceptr)) continue;
                    if (was_released(*(CUdeviceptr*)bytes.data())) report("a graph used freed memory");
                }
            };
        }
        auto ticket = enqueue(operation);
        if (action.params.type == CU_GRAPH_NODE_TYPE_EVENT_RECORD) operation.event->recorded = ticket;
        size_t chosen = 0;
        if (action.params.type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
            unsigned value = find<Condition>(action.params.conditional.handle)->value;
            chosen = action.params.conditional.type == CU_GRAPH_COND_TYPE_SWITCH ? value : !value;
        }
        if (chosen < action.bodies.size()) run(*action.bodies[chosen], stream);
    }
    // A launch keeps the user objects until it is done.
    enqueue({Operation::other, stream, [kept = graph.kept] {}});
}

Action& action_in(CUgraphExec exec, CUgraphNode original) {
    for (auto& [handle, node] : find<Exec>(exec)->graph->nodes) {
        if (node->original == find<Node>(original)->handle) return node->action;
    }
    throw Error{CUDA_ERROR_INVALID_VALUE};
}

}  // namespace

FAKE_ENTRY(cuGraphInstantiateWithParams, 12000, CUgraphExec* out, CUgraph handle,
           CUDA_GRAPH_INSTANTIATE_PARAMS* params) {
    current_context();
    auto graph = find<Graph>(handle);
    bool has_cycle = in_order(*graph).size() != graph->nodes.size();
    params->result_out = has_cycle ? CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE : CUDA_GRAPH_INSTANTIATE_SUCCESS;
    require(!has_cycle);
    graph = clone(*graph);
    auto exec = create<Exec>();
    exec->graph = graph;
    put(out, exec->handle);
}

FAKE_ENTRY(cuGraphExecDestroy, 10000, CUgraphExec exec) { destroy(*find<Exec>(exec)); }
FAKE_ENTRY(cuGraphUpload, 11010, CUgraphExec exec, CUstream stream) { find<Exec>(exec), find_stream(stream); }

FAKE_ENTRY(cuGraphLaunch, 10000, CUgraphExec handle, CUstream stream_handle) {
    auto exec = find<Exec>(handle);
    auto stream = find_stream(stream_handle);
    Operation uncapturable{Operation::query_stream, stream}, start{Operation::other, stream};
    intercepted(uncapturable);
    if (exec->last) start.after = {exec->last};
    enqueue(start);
    run(*exec->graph, stream);
    exec->last = stream->last;
}

FAKE_ENTRY(cuGraphExecUpdate, 12000, CUgraphExec handle, CUgraph source, CUgraphExecUpdateResultInfo* info) {
    auto exec = find<Exec>(handle);
    auto old = in_order(*exec->graph), given = in_order(*find<Graph>(source));
    *info = {old.size() == given.size() ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED};
    for (size_t i = 0; !info->result && i < old.size(); i++) {
        if (old[i]->action.params.type != given[i]->action.params.type) {
            info->result = CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
        }
        if (old[i]->before.size() != given[i]->before.size()) {
            info->result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
        }
    }
    require(!info->result, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    auto graph = clone(*find<Graph>(source));
    auto fresh = in_order(*graph);
    for (size_t i = 0; i < old.size(); i++) {
        fresh[i]->original = old[i]->original;
        fresh[i]->action.enabled = old[i]->action.enabled;
    }
    destroy(*std::exchange(exec->graph, graph));
}

FAKE_ENTRY(cuGraphExecNodeSetParams, 12020, CUgraphExec exec, CUgraphNode node, CUgraphNodeParams* params) {
    Action& action = action_in(exec, node);
    require(action.params.type == params->type);
    Action fresh = make_action(*params);
    fresh.enabled = action.enabled;
    fresh.operation.launch.attributes = action.operation.launch.attributes;
    for (auto& body : action.bodies) destroy(*body);
    action = fresh;
}

FAKE_ENTRY(cuGraphNodeSetEnabled, 11060, CUgraphExec exec, CUgraphNode node, unsigned enabled) {
    action_in(exec, node).enabled = enabled;
}

FAKE_ENTRY(cuGraphNodeGetEnabled, 11060, CUgraphExec exec, CUgraphNode node, unsigned* out) {
    put(out, action_in(exec, node).enabled);
}

// No memory is counted, so only the attributes' existence can be tested.
FAKE_ENTRY(cuDeviceGetGraphMemAttribute, 11040, CUdevice, CUgraphMem_attribute, void* out) { put((uint64_t*)out, 0); }
FAKE_ENTRY(cuDeviceSetGraphMemAttribute, 11040, CUdevice device, CUgraphMem_attribute, void*) { check_device(device); }
FAKE_ENTRY(cuDeviceGraphMemTrim, 11040, CUdevice device) { check_device(device); }

#if CUDA_VERSION >= 13010
FAKE_ENTRY(cuGraphExecGetId, 13010, CUgraphExec exec, unsigned* out) { put(out, find<Exec>(exec)->handle); }
#endif

}  // namespace fake
