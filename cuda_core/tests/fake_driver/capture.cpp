// Stream capture. Capture modes restrict only the thread that ends a capture.
#include <algorithm>
#include <thread>

#include "graph.h"

namespace fake {
namespace {

struct Capture : Object {
    static constexpr const char* kind = "capture";
    Ref<Graph> graph;
    Ref<Stream> origin;
    CUstreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    bool is_body = false, is_invalidated = false;
};

// A place in a capture: where a stream is, or where an event was recorded.
struct Position {
    Ref<Capture> capture;
    std::vector<CUgraphNode> tips;
    std::vector<CUgraphEdgeData> edges;
};

auto& positions = *new std::map<uintptr_t, Position>;

Position* position_of(const Ref<Object>& object) {
    auto found = object ? positions.find(object->handle) : positions.end();
    return found == positions.end() ? nullptr : &found->second;
}

[[noreturn]] void invalidate(Position& position, CUresult code = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
    position.capture->is_invalidated = true;
    throw Error{code};
}

Action action_for(Operation& operation, Position& position) {
    Action action{{}, operation};
    action.operation.stream = nullptr;
    CUgraphNodeParams& params = action.params;
    switch (operation.kind) {
        case Operation::kernel:
            params.type = CU_GRAPH_NODE_TYPE_KERNEL;
            return action;
        case Operation::copy:
            params.type = CU_GRAPH_NODE_TYPE_MEMCPY;
            return action;
        case Operation::memset:
            params.type = CU_GRAPH_NODE_TYPE_MEMSET;
            return action;
        case Operation::host_function:
            params.type = CU_GRAPH_NODE_TYPE_HOST;
            return action;
        case Operation::allocate:
            params.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC;
            params.alloc.poolProps = operation.pool->props;
            params.alloc.bytesize = operation.size;
            action = make_action(params);
            operation.address = action.params.alloc.dptr;
            return action;
        case Operation::free:
            params.type = CU_GRAPH_NODE_TYPE_MEM_FREE;
            params.free.dptr = operation.address;
            return make_action(params);
        default:
            invalidate(position);
    }
}

bool capture_operation(Operation& operation) {
    Position *stream = position_of(operation.stream), *event = position_of(operation.event);
    if (operation.kind == Operation::synchronize_context) {
        for (auto& [handle, position] : positions) {
            if (position.capture->origin->context == operation.context) invalidate(position);
        }
    } else if (operation.kind == Operation::destroy_stream && stream) {
        if (stream->capture->origin == operation.stream) violation(CUDA_ERROR_ILLEGAL_STATE, "it is capturing");
        return false;
    } else if (operation.kind == Operation::record_event && !stream) {
        positions.erase(operation.event->handle);
    } else if (!operation.stream && event) {
        invalidate(*event, CUDA_ERROR_CAPTURED_EVENT);
    } else if (operation.kind == Operation::wait_event && event && !stream) {
        stream = &(positions[operation.stream->handle] = {event->capture});
    }
    if (!stream) return false;
    require(!stream->capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    auto& tips = stream->tips;
    if (operation.kind == Operation::record_event) {
        positions[operation.event->handle] = *stream;
    } else if (operation.kind == Operation::wait_event) {
        if (!event) invalidate(*stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        if (event->capture != stream->capture) invalidate(*stream, CUDA_ERROR_STREAM_CAPTURE_MERGE);
        for (CUgraphNode tip : event->tips) {
            if (!std::count(tips.begin(), tips.end(), tip)) tips.push_back(tip);
        }
    } else {
        std::vector<Node*> before;
        for (CUgraphNode tip : tips) before.push_back(find<Node>(tip).get());
        tips = {(CUgraphNode)add_node(*stream->capture->graph, action_for(operation, *stream), before)->handle};
    }
    return true;
}

const bool hooked = stream_hook = capture_operation;

void begin(CUstream handle, CUgraph body, CUstreamCaptureMode mode) {
    auto stream = find_stream(handle);
    require(stream->alias != 1, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!position_of(stream), CUDA_ERROR_ILLEGAL_STATE);
    auto graph = body ? find<Graph>(body) : create<Graph>();
    auto capture = create<Capture>();
    capture->graph = graph, capture->origin = stream, capture->mode = mode, capture->is_body = body;
    positions[stream->handle] = {capture};
}

}  // namespace

FAKE_ENTRY(cuStreamBeginCapture, 10010, CUstream stream, CUstreamCaptureMode mode) { begin(stream, nullptr, mode); }

FAKE_ENTRY(cuStreamBeginCaptureToGraph, 12030, CUstream stream, CUgraph graph, const CUgraphNode*,
           const CUgraphEdgeData*, size_t count, CUstreamCaptureMode mode) {
    require(graph && !count);
    begin(stream, graph, mode);
}

FAKE_ENTRY(cuStreamEndCapture, 10000, CUstream handle, CUgraph* out) {
    auto stream = find_stream(handle);
    require(position_of(stream), CUDA_ERROR_ILLEGAL_STATE);
    Position end = *position_of(stream);
    Capture& capture = *end.capture;
    require(capture.origin == stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    require(capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture.thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    check_bodies(*find<Graph>(capture.graph->handle));
    CUresult failure = capture.is_invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
    for (auto entry = positions.begin(); entry != positions.end();) {
        bool is_part = entry->second.capture == end.capture;
        for (CUgraphNode tip : is_part && !failure ? entry->second.tips : std::vector<CUgraphNode>()) {
            bool is_joined = !find<Node>(tip)->after.empty() || std::count(end.tips.begin(), end.tips.end(), tip);
            if (!is_joined) failure = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
        }
        entry = is_part ? positions.erase(entry) : std::next(entry);
    }
    destroy(capture);
    capture.graph->is_freed_body = failure && capture.is_body;
    if (failure) destroy(*capture.graph);
    put_optional(out, failure ? 0 : capture.graph->handle);
    require(!failure, failure);
}

FAKE_REPLACE(cuStreamGetCaptureInfo, 12030, CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
             CUgraph* graph, const CUgraphNode** tips, const CUgraphEdgeData** edges, size_t* count) {
    FAKE_BODY(cuStreamIsCapturing, 10000)(stream, status);
    Position* position = position_of(find_stream(stream));
    if (!position) return;
    bool is_invalidated = position->capture->is_invalidated;
    *status = is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    put_optional(id, position->capture->handle);
    put_optional(graph, position->capture->graph->handle);
    put_optional(tips, position->tips.data());
    position->edges.resize(position->tips.size());
    put_optional(edges, position->edges.data());
    put_optional(count, position->tips.size());
}

FAKE_REPLACE(cuStreamIsCapturing, 10000, CUstream stream, CUstreamCaptureStatus* status) {
    replacement_cuStreamGetCaptureInfo_12030(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

FAKE_ENTRY(cuStreamUpdateCaptureDependencies, 12030, CUstream stream, CUgraphNode* nodes, const CUgraphEdgeData*,
           size_t count, unsigned flags) {
    Position* position = position_of(find_stream(stream));
    require(position, CUDA_ERROR_ILLEGAL_STATE);
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) position->tips.clear();
    position->tips.insert(position->tips.end(), nodes, nodes + count);
}

}  // namespace fake
