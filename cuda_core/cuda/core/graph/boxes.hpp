// The native side of graphs: definitions, captures, executables and their allocations.
#pragma once

#include <algorithm>

#include "_driver/submission.hpp"

namespace cuda_core {

struct CaptureState {
    CUresult read(const StreamBox& stream) {
        ContextScope scope;
        CUDA_CORE_TRY(scope.insist(stream.context));
        CaptureTurn turn(CaptureTurn::use);
        CUstream handle = stream.reachable_handle();
        return driver.cuStreamGetCaptureInfo(handle, &status, &id, &graph, &tips, &edges, &count);
    }

    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    const CUgraphNode* tips = nullptr;  // What the next captured node will depend on.
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
};

inline bool is_actively_capturing(const StreamBox& stream) {
    CaptureState state;
    return !state.read(stream) && state.status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

class Capture;

// An outermost graph, which owns its children and the bodies of its conditionals.
struct GraphBox : Resource {
    enum Health {
        sound,
        abandoned,  // Intact, but a capture into it was given up halfway.
        damaged,    // The driver has freed a body and still points to it. Any further use could crash.
        gone,       // The driver has freed it.
    };

    explicit GraphBox(CUgraph handle) : handle(handle) {}
    ~GraphBox() override {
        if (health >= damaged) return;
        RelaxedCapture relaxed;
        relaxed.enter();
        report(driver.cuGraphDestroy(handle), "Destroying a graph");
    }

    void worsen(Health to) { health = std::max(health.load(), to); }

    // The captures into it that have not ended, oldest first.
    std::vector<Ref<Capture>> open_captures();
    bool is_usable();

    CUresult end_capture(const StreamRef& stream, bool is_body) {
        if (health >= damaged) {
            stream->retain();  // Ending its capture could crash the driver, and destroying it would end that.
            has_lost_streams = true;
            return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        }
        ContextScope scope;
        CaptureTurn turn(CaptureTurn::end);
        CUgraph captured;
        CUresult status = scope.insist(stream->context);
        if (!status) status = driver.cuStreamEndCapture(stream->handle, &captured);
        if (status) worsen(is_body ? damaged : gone);
        note_capture(stream->context->device, -1);
        return status;
    }

    const CUgraph handle;
    std::atomic<Health> health{sound};
    std::atomic<bool> has_lost_streams{false};
    SpinLock lock;
    std::vector<Capture*> captures;
    std::vector<StreamRef> stalled;  // Invalidated bodies, which end after every other capture.
};

// One stream capture, into a new graph or into the body of a conditional. Dropping it ends it.
class Capture : public Resource {
public:
    Capture(StreamRef stream, CUstreamCaptureMode mode) : stream(std::move(stream)), mode_(mode) {}
    ~Capture() override { end(!is_body_); }
    bool ready() override { return !is_open || can_end_here(); }

    // With a `body`, `root` is the graph that it is part of.
    CUresult begin(GraphBox* root, CUgraph body) {
        ContextScope scope;
        CaptureState state;
        CaptureStart start;
        CUDA_CORE_TRY(scope.enter(stream->context));
        CUDA_CORE_TRY(body ? driver.cuStreamBeginCaptureToGraph(stream->handle, body, nullptr, nullptr, 0, mode_)
                           : driver.cuStreamBeginCapture(stream->handle, mode_));
        if (CUresult failure = state.read(*stream)) {
            if (!driver.cuStreamEndCapture(stream->handle, &state.graph) && !body) driver.cuGraphDestroy(state.graph);
            return failure;
        }
        graph = body ? root : new GraphBox(state.graph);
        uses = collect_capture(state.id);
        is_body_ = body;
        is_open = true;
        note_capture(stream->context->device, 1);
        std::lock_guard guard(graph->lock);
        graph->captures.push_back(this);
        return CUDA_SUCCESS;
    }

    bool can_end_here() const {
        bool is_bound = mode_ != CU_STREAM_CAPTURE_MODE_RELAXED || stream->kind == StreamBox::per_thread;
        return !is_bound || thread_ == std::this_thread::get_id();
    }

    // Succeeds only if the graph is sound afterwards. If it is not, the outermost capture ends the others too.
    CUresult end(bool abandon) {
        if (!may_call_driver()) return driver.cuStreamEndCapture.admit();
        if (!is_open.exchange(false)) return CUDA_SUCCESS;
        std::vector<Ref<Capture>> others = graph->open_captures();
        const bool is_invalidated = !is_actively_capturing(*stream);
        const bool is_unjoined = !is_invalidated && graph->health < GraphBox::damaged && join_forks();
        if (abandon || is_invalidated || is_unjoined || !graph->is_usable()) graph->worsen(GraphBox::abandoned);
        for (auto other = others.rbegin(); graph->health && !is_body_ && other != others.rend(); ++other) {
            if ((*other)->can_end_here()) (*other)->end(true);
        }
        // Ending an invalidated body frees it under its parent, and the driver crashes when the parent's capture ends.
        const bool must_stall = is_body_ && is_invalidated;
        CUresult status = must_stall ? CUDA_SUCCESS : graph->end_capture(stream, is_body_);
        std::vector<StreamRef> stalled;
        {
            std::lock_guard guard(graph->lock);
            graph->captures.erase(std::find(graph->captures.begin(), graph->captures.end(), this));
            if (must_stall) graph->stalled.push_back(stream);
            if (graph->captures.empty()) stalled.swap(graph->stalled);
        }
        for (const StreamRef& body : stalled) graph->end_capture(body, true);
        if (is_unjoined) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
        return status || !graph->health ? status : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }

    void add_fork(StreamRef fork) {
        std::lock_guard guard(graph->lock);
        forks_.push_back(std::move(fork));
    }

    // The caller holds `fork`, so its last reference is not dropped under the lock.
    void remove_fork(const StreamRef& fork) {
        std::lock_guard guard(graph->lock);
        auto is_it = [&](const StreamRef& known) { return known.get() == fork.get(); };
        forks_.erase(std::remove_if(forks_.begin(), forks_.end(), is_it), forks_.end());
    }

    const StreamRef stream;
    Ref<Resource> uses;
    Ref<GraphBox> graph;
    std::atomic<bool> is_open{false};

private:
    // The driver frees the graph of a capture that ends unjoined, so join first. Returns whether any work was adrift.
    bool join_forks() {
        std::vector<StreamRef> forks;
        {
            std::lock_guard guard(graph->lock);
            forks.swap(forks_);
        }
        bool is_adrift = false;
        for (const StreamRef& fork : forks) {
            CaptureState own, other;
            if (own.read(*stream) || other.read(*fork) || other.status != CU_STREAM_CAPTURE_STATUS_ACTIVE) continue;
            is_adrift |= std::any_of(other.tips, other.tips + other.count, [&](CUgraphNode tip) {
                size_t followers = 0;
                driver.cuGraphNodeGetDependentNodes(tip, nullptr, nullptr, &followers);
                return !followers && std::find(own.tips, own.tips + own.count, tip) == own.tips + own.count;
            });
            stream->wait(*fork);
        }
        return is_adrift;
    }

    const CUstreamCaptureMode mode_;
    const std::thread::id thread_ = std::this_thread::get_id();
    std::vector<StreamRef> forks_;
    bool is_body_ = false;
};

inline std::vector<Ref<Capture>> GraphBox::open_captures() {
    std::vector<Ref<Capture>> open;
    std::lock_guard guard(lock);
    for (Capture* capture : captures) {
        if (capture->is_open && capture->try_retain()) open.push_back(Ref<Capture>::adopt(capture));
    }
    return open;
}

inline bool GraphBox::is_usable() {
    auto is_active = [](const Ref<Capture>& capture) { return is_actively_capturing(*capture->stream); };
    std::vector<Ref<Capture>> open = open_captures();
    return !health && std::all_of(open.begin(), open.end(), is_active);
}

struct ExecBox : Resource {
    ExecBox(CUgraphExec handle, ContextRef context) : handle(handle), context(std::move(context)) {}
    ~ExecBox() override {
        report(relaxed_in(context, [this] { return driver.cuGraphExecDestroy(handle); }), "Destroying a graph");
    }

    void use_in(Submission& work) {
        MemoryRef memory = ticket.pin();
        // The first stream becomes the ticket's home, where a use costs one comparison.
        bool is_first = !memory->is_home(*work.stream) && work.stream->kind == StreamBox::owned && !memory->home();
        if (is_first) memory->move_home(work.stream);
        work.use(std::move(memory));
    }

    const CUgraphExec handle;
    const ContextRef context;
    // Stands for all that the nodes use. Each launch uses it as it would memory, so that it outlasts the launch.
    Slot<MemoryBox> ticket;
};

// Frees a graph's allocation when the program lets go of it. `memory` cannot: the graph itself keeps that.
struct GraphAllocation : Resource {
    explicit GraphAllocation(MemoryRef memory) : memory(std::move(memory)) {}
    ~GraphAllocation() override {
        StreamRef home = memory->home();
        memory->lend(*home);
        // Outside a capture this fails if the graph has not run or has freed it, and then there is nothing to free.
        auto free = [&] { return driver.cuMemFreeAsync(memory->address, home->reachable_handle()); };
        const CUresult status = relaxed_in(home->context, free);
        if (status && is_actively_capturing(*home)) report(status, "Capturing a buffer's free");
    }

    const MemoryRef memory;
};

}  // namespace cuda_core
