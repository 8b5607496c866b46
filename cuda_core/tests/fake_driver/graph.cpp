// Graph definitions: nodes, edges and user objects.
#include "graph.h"

#include <algorithm>
#include <fstream>

namespace fake {
namespace {

struct UserHandle : Object {
    static constexpr const char* kind = "user object";
    std::weak_ptr<UserObject> object;
    std::vector<Ref<UserObject>> callers;  // The references that no graph holds.
};

void erase(std::vector<Node*>& nodes, Node* node) {
    auto found = std::find(nodes.rbegin(), nodes.rend(), node);
    require(found != nodes.rend());
    nodes.erase(std::next(found).base());
}

void link(Node* from, Node* to) {
    require(from != to && from->graph == to->graph && !std::count(to->before.begin(), to->before.end(), from));
    from->after.push_back(to);
    to->before.push_back(from);
}

void list(const std::vector<Node*>& nodes, CUgraphNode* out, CUgraphEdgeData* edges, size_t* count) {
    require(count && (!out || *count));
    *count = out ? std::min(*count, nodes.size()) : nodes.size();
    for (size_t i = 0; out && i < *count; i++) {
        out[i] = (CUgraphNode)nodes[i]->handle;
        if (edges) edges[i] = {};
    }
}

Action& action_of(CUgraphNode handle, CUgraphNodeType type) {
    Action& action = find<Node>(handle)->action;
    require(action.params.type == type);
    return action;
}

}  // namespace

UserObject::~UserObject() {
    destroy(*name);
    run_callback([destructor = destructor, data = data] { destructor(data); });
}

Graph::~Graph() {
    for (auto& [handle, node] : nodes) {
        for (auto& body : node->action.bodies) destroy(*body);
        destroy(*node);
    }
}

void check_bodies(const Graph& graph) {
    if (graph.is_freed_body) violation(CUDA_ERROR_UNKNOWN, "a body of this graph was freed: the driver would crash");
    for (auto& [handle, node] : graph.nodes) {
        for (auto& body : node->action.bodies) check_bodies(*body);
    }
}

Action make_action(CUgraphNodeParams& params) {
    Action action{params};
    Operation& operation = action.operation;
    switch (params.type) {
        case CU_GRAPH_NODE_TYPE_KERNEL: {
            auto& k = params.kernel;
            CUlaunchConfig shape{k.gridDimX,  k.gridDimY,  k.gridDimZ,      k.blockDimX,
                                 k.blockDimY, k.blockDimZ, k.sharedMemBytes};
            operation.kind = Operation::kernel;
            operation.launch = prepare_launch(shape, k.func ? k.func : (CUfunction)k.kern, k.kernelParams, k.extra,
                                              k.ctx ? find<Context>(k.ctx) : current_context());
            break;
        }
        case CU_GRAPH_NODE_TYPE_MEMCPY:
            require(params.memcpy.copyParams.WidthInBytes);
            operation = copy_operation(params.memcpy.copyParams, nullptr);
            break;
        case CU_GRAPH_NODE_TYPE_MEMSET: {
            auto& m = params.memset;
            operation = memset_operation({m.dst, m.pitch, m.value, m.elementSize, m.width, m.height}, nullptr);
            break;
        }
        case CU_GRAPH_NODE_TYPE_HOST:
            operation.kind = Operation::host_function;
            operation.host_params = {params.host.fn, params.host.userData};
            break;
        case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
            operation.event = find<Event>(params.eventWait.event);
            break;
        case CU_GRAPH_NODE_TYPE_GRAPH:
            action.bodies = {clone(*find<Graph>(params.graph.graph))};
            break;
        case CU_GRAPH_NODE_TYPE_CONDITIONAL:
            require(try_find<Condition>(params.conditional.handle) && params.conditional.size);
            for (unsigned i = 0; i < params.conditional.size; i++) action.bodies.push_back(create<Graph>(false));
            break;
        case CU_GRAPH_NODE_TYPE_MEM_ALLOC:  // The memory stays for good: frees are not modelled.
            action.access.assign(params.alloc.accessDescs, params.alloc.accessDescs + params.alloc.accessDescCount);
            action.params.alloc.dptr = params.alloc.dptr =
                allocate({0, params.alloc.bytesize, CU_MEMORYTYPE_DEVICE, params.alloc.poolProps.location.id}, false);
            break;
        case CU_GRAPH_NODE_TYPE_MEM_FREE:
            require(range_at(params.free.dptr) && !range_at(params.free.dptr)->allocation);
            break;
        default:
            require(params.type == CU_GRAPH_NODE_TYPE_EMPTY, CUDA_ERROR_NOT_SUPPORTED);
    }
    return action;
}

Node* add_node(Graph& graph, Action action, const std::vector<Node*>& before) {
    for (Node* other : before) require(other->graph == &graph);
    auto node = create<Node>(false);
    node->action = std::move(action);
    node->graph = &graph;
    graph.nodes[node->handle] = node;
    for (Node* other : before) link(other, node.get());
    return node.get();
}

Ref<Graph> clone(const Graph& graph) {
    check_bodies(graph);
    auto copy = create<Graph>(false);
    std::map<Node*, Node*> twins;
    copy->kept = graph.kept;
    for (auto& [handle, node] : graph.nodes) {
        Node* twin = twins[node.get()] = add_node(*copy, node->action, {});
        twin->original = handle;
        for (auto& body : twin->action.bodies) body = clone(*body);
    }
    for (auto& [handle, node] : graph.nodes) {
        for (Node* other : node->before) link(twins[other], twins[node.get()]);
    }
    return copy;
}

FAKE_ENTRY(cuGraphCreate, 10000, CUgraph* out, unsigned) { put(out, create<Graph>()->handle); }

FAKE_ENTRY(cuGraphDestroy, 10000, CUgraph handle) {
    check_bodies(*find<Graph>(handle));
    destroy(*find<Graph>(handle));
}

FAKE_ENTRY(cuGraphAddNode, 12030, CUgraphNode* out, CUgraph graph, const CUgraphNode* before, const CUgraphEdgeData*,
           size_t count, CUgraphNodeParams* params) {
    std::vector<Node*> nodes;
    for (size_t i = 0; i < count; i++) nodes.push_back(find<Node>(before[i]).get());
    Node* node = add_node(*find<Graph>(graph), make_action(*params), nodes);
    for (auto& body : node->action.bodies) node->scratch.push_back((void*)body->handle);
    if (params->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
        node->action.params.conditional.phGraph_out = params->conditional.phGraph_out = (CUgraph*)node->scratch.data();
    }
    put(out, node->handle);
}

FAKE_ENTRY(cuGraphNodeSetParams, 12020, CUgraphNode handle, CUgraphNodeParams* params) {
    Action &action = action_of(handle, params->type), fresh = make_action(*params);
    fresh.operation.launch.attributes = action.operation.launch.attributes;
    for (auto& body : action.bodies) destroy(*body);
    action = fresh;
}

FAKE_ENTRY(cuGraphDestroyNode, 10000, CUgraphNode handle) {
    auto node = find<Node>(handle);
    for (Node* other : node->before) erase(other->after, node.get());
    for (Node* other : node->after) erase(other->before, node.get());
    for (auto& body : node->action.bodies) destroy(*body);
    node->graph->nodes.erase(node->handle);
    destroy(*node);
}

FAKE_ENTRY(cuGraphAddDependencies, 12030, CUgraph, const CUgraphNode* from, const CUgraphNode* to,
           const CUgraphEdgeData*, size_t count) {
    for (size_t i = 0; i < count; i++) link(find<Node>(from[i]).get(), find<Node>(to[i]).get());
}

FAKE_ENTRY(cuGraphRemoveDependencies, 12030, CUgraph, const CUgraphNode* from, const CUgraphNode* to,
           const CUgraphEdgeData*, size_t count) {
    for (size_t i = 0; i < count; i++) {
        erase(find<Node>(from[i])->after, find<Node>(to[i]).get());
        erase(find<Node>(to[i])->before, find<Node>(from[i]).get());
    }
}

FAKE_ENTRY(cuGraphGetNodes, 10000, CUgraph handle, CUgraphNode* out, size_t* count) {
    std::vector<Node*> nodes;
    for (auto& [key, node] : find<Graph>(handle)->nodes) nodes.push_back(node.get());
    list(nodes, out, nullptr, count);
}

FAKE_ENTRY(cuGraphNodeGetDependencies, 12030, CUgraphNode node, CUgraphNode* out, CUgraphEdgeData* edges, size_t* n) {
    list(find<Node>(node)->before, out, edges, n);
}

FAKE_ENTRY(cuGraphNodeGetDependentNodes, 12030, CUgraphNode node, CUgraphNode* out, CUgraphEdgeData* edges, size_t* n) {
    list(find<Node>(node)->after, out, edges, n);
}

FAKE_ENTRY(cuGraphNodeGetType, 10000, CUgraphNode node, CUgraphNodeType* out) {
    put(out, find<Node>(node)->action.params.type);
}

FAKE_ENTRY(cuGraphKernelNodeGetParams, 12000, CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS* out) {
    Launch& launch = action_of(handle, CU_GRAPH_NODE_TYPE_KERNEL).operation.launch;
    auto& pointers = find<Node>(handle)->scratch = {};
    for (std::string& bytes : launch.arguments) pointers.push_back(bytes.data());
    const CUlaunchConfig& c = launch.config;
    *out = {launch.function,
            c.gridDimX,
            c.gridDimY,
            c.gridDimZ,
            c.blockDimX,
            c.blockDimY,
            c.blockDimZ,
            c.sharedMemBytes,
            pointers.data(),
            nullptr,
            (CUkernel)launch.kernel->handle};
}

FAKE_ENTRY(cuGraphKernelNodeGetAttribute, 11000, CUgraphNode node, CUkernelNodeAttrID id, CUkernelNodeAttrValue* out) {
    *out = {};
    for (auto& attribute : action_of(node, CU_GRAPH_NODE_TYPE_KERNEL).operation.launch.attributes) {
        if (attribute.id == id) *out = attribute.value;
    }
}

FAKE_ENTRY(cuGraphKernelNodeSetAttribute, 11000, CUgraphNode node, CUkernelNodeAttrID id,
           const CUkernelNodeAttrValue* value) {
    require(id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    action_of(node, CU_GRAPH_NODE_TYPE_KERNEL).operation.launch.attributes.push_back({id, {}, *value});
}

#define GETTER(name, version, Result, type, expression)        \
    FAKE_ENTRY(name, version, CUgraphNode node, Result* out) { \
        Action& action = action_of(node, type);                \
        *out = (Result)(expression);                           \
    }

GETTER(cuGraphMemcpyNodeGetParams, 10000, CUDA_MEMCPY3D, CU_GRAPH_NODE_TYPE_MEMCPY, action.operation.copy_params)
GETTER(cuGraphMemsetNodeGetParams, 10000, CUDA_MEMSET_NODE_PARAMS, CU_GRAPH_NODE_TYPE_MEMSET,
       action.operation.memset_params)
GETTER(cuGraphHostNodeGetParams, 10000, CUDA_HOST_NODE_PARAMS, CU_GRAPH_NODE_TYPE_HOST, action.operation.host_params)
GETTER(cuGraphChildGraphNodeGetGraph, 10000, CUgraph, CU_GRAPH_NODE_TYPE_GRAPH, action.bodies[0]->handle)
GETTER(cuGraphEventWaitNodeGetEvent, 11010, CUevent, CU_GRAPH_NODE_TYPE_WAIT_EVENT, action.operation.event->handle)
GETTER(cuGraphEventRecordNodeGetEvent, 11010, CUevent, CU_GRAPH_NODE_TYPE_EVENT_RECORD, action.operation.event->handle)
GETTER(cuGraphMemFreeNodeGetParams, 11040, CUdeviceptr, CU_GRAPH_NODE_TYPE_MEM_FREE, action.params.free.dptr)

FAKE_ENTRY(cuGraphMemAllocNodeGetParams, 11040, CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS* out) {
    Action& action = action_of(node, CU_GRAPH_NODE_TYPE_MEM_ALLOC);
    auto& alloc = action.params.alloc;
    *out = {alloc.poolProps, action.access.data(), action.access.size(), alloc.bytesize, alloc.dptr};
}

#if CUDA_VERSION >= 13020
FAKE_ENTRY(cuGraphGetId, 13010, CUgraph graph, unsigned* out) { put(out, find<Graph>(graph)->handle); }
FAKE_ENTRY(cuGraphNodeGetLocalId, 13010, CUgraphNode node, unsigned* out) { put(out, find<Node>(node)->handle); }
FAKE_ENTRY(cuGraphNodeGetToolsId, 13010, CUgraphNode node, unsigned long long* out) {
    put(out, find<Node>(node)->handle);
}
FAKE_ENTRY(cuGraphNodeGetParams, 13020, CUgraphNode node, CUgraphNodeParams* out) {
    *out = find<Node>(node)->action.params;
}
#endif

FAKE_ENTRY(cuGraphConditionalHandleCreate, 12030, CUgraphConditionalHandle* out, CUgraph graph, CUcontext context,
           unsigned value, unsigned) {
    find<Graph>(graph), find<Context>(context);
    auto condition = create<Condition>(false);
    condition->value = value;
    put(out, condition->handle);
}

FAKE_ENTRY(cuGraphDebugDotPrint, 11030, CUgraph graph, const char* path, unsigned flags) {
    std::ofstream file(path);
    require(file.good(), CUDA_ERROR_OPERATING_SYSTEM);
    file << "digraph dot { // flags " << flags << "\n";
    for (auto& [handle, node] : find<Graph>(graph)->nodes) {
        for (Node* other : node->after) file << handle << " -> " << other->handle << ";\n";
    }
    file << "}\n";
}

FAKE_ENTRY(cuUserObjectCreate, 11030, CUuserObject* out, void* data, CUhostFn destructor, unsigned count, unsigned) {
    auto user = create<UserHandle>();
    user->callers.assign(count, Ref<UserObject>(new UserObject{destructor, data, user.get()}));
    user->object = user->callers.at(0);
    put(out, user->handle);
}

FAKE_ENTRY(cuUserObjectRelease, 11030, CUuserObject object, unsigned count) {
    auto user = find<UserHandle>(object);
    require(count <= user->callers.size());
    user->callers.resize(user->callers.size() - count);
}

FAKE_ENTRY(cuGraphRetainUserObject, 11030, CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    auto& kept = find<Graph>(graph)->kept;
    kept.insert(kept.end(), count, find<UserHandle>(object)->object.lock());
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) entry_cuUserObjectRelease_11030(object, count);
}

FAKE_ENTRY(cuGraphReleaseUserObject, 11030, CUgraph graph, CUuserObject object, unsigned count) {
    auto& kept = find<Graph>(graph)->kept;
    while (count--) {
        auto found = std::find(kept.begin(), kept.end(), find<UserHandle>(object)->object.lock());
        require(found != kept.end());
        kept.erase(found);
    }
}

// The older forms, which only NVIDIA's package calls.

#define ADDER(name, version, node_type, fill, ...)                                                                   \
    FAKE_ENTRY(name, version, CUgraphNode* out, CUgraph graph, const CUgraphNode* before, size_t n, ##__VA_ARGS__) { \
        CUgraphNodeParams params{CU_GRAPH_NODE_TYPE_##node_type};                                                    \
        fill;                                                                                                        \
        entry_cuGraphAddNode_12030(out, graph, before, nullptr, n, &params);                                         \
    }
#define COPY(field) memcpy(&params.field, given, sizeof(*given))

ADDER(cuGraphAddEmptyNode, 10000, EMPTY, )
#undef cuGraphAddKernelNode  // cuda.h renames it.
ADDER(cuGraphAddKernelNode, 12000, KERNEL, COPY(kernel), const CUDA_KERNEL_NODE_PARAMS* given)
ADDER(cuGraphAddMemcpyNode, 10000, MEMCPY, COPY(memcpy.copyParams), const CUDA_MEMCPY3D* given, CUcontext)
ADDER(cuGraphAddMemsetNode, 10000, MEMSET, COPY(memset), const CUDA_MEMSET_NODE_PARAMS* given, CUcontext)
ADDER(cuGraphAddHostNode, 10000, HOST, COPY(host), const CUDA_HOST_NODE_PARAMS* given)
ADDER(cuGraphAddChildGraphNode, 10000, GRAPH, params.graph.graph = child, CUgraph child)
ADDER(cuGraphAddEventRecordNode, 11010, EVENT_RECORD, params.eventRecord.event = event, CUevent event)
ADDER(cuGraphAddEventWaitNode, 11010, WAIT_EVENT, params.eventWait.event = event, CUevent event)
ADDER(cuGraphAddMemFreeNode, 11040, MEM_FREE, params.free.dptr = address, CUdeviceptr address)

FAKE_ENTRY(cuGraphAddMemAllocNode, 11040, CUgraphNode* out, CUgraph graph, const CUgraphNode* before, size_t count,
           CUDA_MEM_ALLOC_NODE_PARAMS* given) {
    CUgraphNodeParams params{CU_GRAPH_NODE_TYPE_MEM_ALLOC};
    COPY(alloc);
    entry_cuGraphAddNode_12030(out, graph, before, nullptr, count, &params);
    given->dptr = params.alloc.dptr;
}

FAKE_ENTRY(cuGraphNodeFindInClone, 10000, CUgraphNode* out, CUgraphNode original, CUgraph copy) {
    for (auto& [handle, node] : find<Graph>(copy)->nodes) {
        if (node->original == (uintptr_t)original) return put(out, handle);
    }
    require(false);
}

FAKE_ENTRY(cuGraphGetEdges, 12030, CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* edges,
           size_t* n) {
    std::vector<Node*> sources, targets;
    for (auto& [handle, node] : find<Graph>(graph)->nodes) {
        for (Node* next : node->after) sources.push_back(node.get()), targets.push_back(next);
    }
    list(sources, from, edges, n);
    list(targets, to, edges, n);
}

}  // namespace fake
