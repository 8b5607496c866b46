// Graphs: what graph.cpp (nodes), capture.cpp and graph_exec.cpp share.
#pragma once

#include "fake.h"

namespace fake {

struct Graph;

// The caller's destructor runs when the last holder lets go.
struct UserObject {
    ~UserObject();
    CUhostFn destructor;
    void* data;
    Object* name;
};

// What a node does. Executables copy it.
struct Action {
    CUgraphNodeParams params{};
    Operation operation;
    std::vector<Ref<Graph>> bodies;
    std::vector<CUmemAccessDesc> access;
    bool enabled = true;
};

struct Node : Object {
    static constexpr const char* kind = "graph node";
    Action action;
    Graph* graph = nullptr;
    uintptr_t original = 0;  // In a clone, the node that it was made from.
    std::vector<Node*> before, after;
    std::vector<void*> scratch;  // Arrays handed to the caller.
};

struct Graph : Object {
    static constexpr const char* kind = "graph";
    ~Graph() override;
    std::map<uintptr_t, Ref<Node>> nodes;
    std::vector<Ref<UserObject>> kept;
    bool is_freed_body = false;
};

struct Condition : Object {
    static constexpr const char* kind = "condition";
    unsigned value = 0;
};

Action make_action(CUgraphNodeParams& params);
Node* add_node(Graph& graph, Action action, const std::vector<Node*>& before);
Ref<Graph> clone(const Graph& graph);
// The real driver crashes on a graph one of whose bodies it has freed.
void check_bodies(const Graph& graph);

}  // namespace fake
