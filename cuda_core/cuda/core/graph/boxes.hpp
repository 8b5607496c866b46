// The native side of graphs: definitions, captures, executables and their allocations.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "_lifetime/submission.hpp"

namespace cuda_core {

struct CaptureState {
    CUresult read(const StreamBox& stream) {
        ContextScope scope;
        if (stream.is_default()) CUDA_CORE_TRY(scope.insist(stream.context));
        SharedCaptureLock capture_lock;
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

// The edges on one side of a node. Most nodes have only a few, which take one call to read.
class EdgeList {
public:
    CUresult read(CUgraphNode node, bool is_forward) {
        auto get = [&](CUgraphNode* to_nodes, CUgraphEdgeData* to_data) {
            return is_forward ? driver.cuGraphNodeGetDependentNodes(node, to_nodes, to_data, &count)
                              : driver.cuGraphNodeGetDependencies(node, to_nodes, to_data, &count);
        };
        count = few;
        CUDA_CORE_TRY(get(nodes = few_nodes_, data = few_data_));
        if (count < few) return CUDA_SUCCESS;
        CUDA_CORE_TRY(get(nullptr, nullptr));
        many_nodes_.resize(count);
        many_data_.resize(count);
        return get(nodes = many_nodes_.data(), data = many_data_.data());
    }

    // The index of the edge whose other end is `node`, or else `count`.
    size_t find(CUgraphNode node) const { return std::find(nodes, nodes + count, node) - nodes; }

    CUgraphNode* nodes = nullptr;
    CUgraphEdgeData* data = nullptr;
    size_t count = 0;

private:
    static constexpr size_t few = 8;
    CUgraphNode few_nodes_[few];
    CUgraphEdgeData few_data_[few];
    std::vector<CUgraphNode> many_nodes_;
    std::vector<CUgraphEdgeData> many_data_;
};

// A graph or an executable. The driver does not synchronise either, so threads take turns through `Locked`.
// Where there is a GIL, a turn that no other thread wants needs no locked instruction, unlike a mutex.
class Lockable : public Resource {
    friend class Locked;

    // A thread that fails counts as waiting. None overtakes those that wait, as they need the GIL to take their turn.
    bool take_turn(bool has_waited) {
        const std::thread::id caller = std::this_thread::get_id();
        std::lock_guard guard(turn_lock_);
        waiting_ -= has_waited;
        if (depth_ ? owner_ != caller : waiting_ && !has_waited) return ++waiting_, false;
        owner_ = caller;
        return ++depth_, true;
    }

    // Returns -1 if a signal's handler has raised an exception.
    int wait_for_turn() {
        while (!PyErr_CheckSignals()) {
            without_gil([this] {
                std::unique_lock guard(offer_lock_);
                const auto limit = std::chrono::system_clock::now() + std::chrono::milliseconds(20);
                return offer_.wait_until(guard, limit, [this] { return std::exchange(is_offered_, false); });
            });
            if (take_turn(true)) return 0;
        }
        std::lock_guard guard(turn_lock_);
        return --waiting_, -1;
    }

    void end_turn() {
        if (std::lock_guard guard(turn_lock_); --depth_ || !waiting_) return;
        std::lock_guard guard(offer_lock_);
        is_offered_ = true;
        offer_.notify_one();
    }

    PythonLock turn_lock_;  // Guards the next three.
    std::thread::id owner_;
    int depth_ = 0, waiting_ = 0;
    std::mutex offer_lock_;  // Guards the next two, which only wake a thread that waits.
    std::condition_variable offer_;
    bool is_offered_ = false;
};

// Holds a box's turn until the end of the scope. As with Python's RLock, a thread may take it again, and a wait frees
// the GIL and handles signals.
class Locked {
public:
    Locked() = default;
    Locked(const Locked&) = delete;
    ~Locked() { unlock(); }

    int lock(Lockable* box) {
        Ref<Lockable> kept = box;
        if (!box->take_turn(false) && box->wait_for_turn()) return -1;
        box_ = std::move(kept);
        return 0;
    }

    void unlock() {
        if (box_) box_->end_turn();
        box_ = nullptr;
    }

private:
    Ref<Lockable> box_;
};

class Capture;

// An outermost graph, which owns its children and the bodies of its conditionals.
struct GraphBox : Lockable {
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
    bool is_usable() { return (!any_capture() || are_captures_active()) && !health; }
    bool are_captures_active();

    CUresult end_capture(const StreamRef& stream, bool is_body) {
        if (health >= damaged) {
            stream->retain();  // Ending its capture could crash the driver, and destroying it would end that.
            has_lost_streams = true;
            return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        }
        ContextScope scope;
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
    PythonLock lock;
    std::vector<Capture*> captures;
    std::vector<StreamRef> stalled;  // Invalidated bodies, which end after every other capture.
};

// One stream capture, into a new graph or into the body of a conditional. Dropping it ends it.
class Capture : public Resource {
public:
    Capture(StreamRef stream, CUstreamCaptureMode mode) : stream(std::move(stream)), mode_(mode) {}
    ~Capture() override {
        end(!is_body_);
        ending_.unlock();
    }
    bool ready() override { return !is_open || (can_end_here() && !ending_.lock_to_end(false)); }

    // With a `body`, `root` is the graph that it is part of.
    CUresult begin(GraphBox* root, CUgraph body) {
        ContextScope scope;
        CaptureState state;
        CaptureStart start;
        CUDA_CORE_TRY(start.wait());
        CUDA_CORE_TRY(scope.enter(stream->context));
        if (!body) CUDA_CORE_TRY(stream->record_last_use());  // For whatever must follow the earlier work meanwhile.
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
        if (!is_open) return CUDA_SUCCESS;
        // The lock is declared last, so that it is given up before these release anything, which can run Python code.
        std::vector<Ref<Capture>> others;
        std::vector<StreamRef> stalled;
        CaptureLock lock;
        CUDA_CORE_TRY(lock.lock_to_end(true));
        if (!is_open.exchange(false)) return CUDA_SUCCESS;
        others = graph->open_captures();
        const bool is_invalidated = !is_actively_capturing(*stream);
        const bool is_unjoined = !is_invalidated && graph->health < GraphBox::damaged && join_forks();
        if (abandon || is_invalidated || is_unjoined || !graph->is_usable()) graph->worsen(GraphBox::abandoned);
        for (auto other = others.rbegin(); graph->health && !is_body_ && other != others.rend(); ++other) {
            if ((*other)->can_end_here()) (*other)->end(true);
        }
        // Ending an invalidated body frees it under its parent, and the driver crashes when the parent's capture ends.
        const bool must_stall = is_body_ && is_invalidated;
        CUresult status = must_stall ? CUDA_SUCCESS : graph->end_capture(stream, is_body_);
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
    CaptureLock ending_;  // Held from ready() until the destructor has ended the capture.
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

inline bool GraphBox::are_captures_active() {
    auto is_active = [](const Ref<Capture>& capture) { return is_actively_capturing(*capture->stream); };
    std::vector<Ref<Capture>> open = open_captures();
    return !health && std::all_of(open.begin(), open.end(), is_active);
}

// Whether two kernel nodes use the same things. Each box is a Bundle, or null.
inline bool have_same_items(Resource* one, Resource* other) {
    if (!one || !other) return false;
    const auto &ones = static_cast<Bundle*>(one)->items, &others = static_cast<Bundle*>(other)->items;
    auto is_same = [](const Ref<Resource>& a, const Ref<Resource>& b) { return a.get() == b.get(); };
    return std::equal(ones.begin(), ones.end(), others.begin(), others.end(), is_same);
}

// Keeps what a graph's nodes use, and marks the end of the graph's launches when it goes.
struct GraphUses : PythonBox {
    GraphUses(PyObject* uses, TrackedRef launches) : PythonBox(uses), launches(std::move(launches)) {}
    ~GraphUses() override { launches->expire(); }
    const TrackedRef launches;
};

struct ExecBox : Lockable {
    ExecBox(CUgraphExec handle, ContextRef context, PyObject* uses)
        : handle(handle), context(std::move(context)), uses_(new GraphUses(uses, launches)) {}
    ~ExecBox() override {
        report(relaxed_in(context, [this] { return driver.cuGraphExecDestroy(handle); }), "Destroying a graph");
        launches->keep_for_work(std::move(uses_));
    }

    int use_in(Submission& work) {
        // A use costs only one comparison on the free stream, so the first stream that launches the graph becomes that.
        if (!launches->is_quick(*work.stream) && work.stream->kind == StreamBox::owned && !launches->free_stream()) {
            launches->set_free_stream(work.stream);
        }
        if (!faults->items.empty()) watch_faults(*work.stream, faults);
        return work.use(launches);
    }

    const CUgraphExec handle;
    const ContextRef context;
    // The streams on which the graph is launched. A launch notes its stream here, and not in each thing that it uses.
    const TrackedRef launches = new Tracked(Tracked::after_work, nullptr);
    const Ref<Bundle> faults = new Bundle;  // Where its kernels record an index that is out of bounds.

private:
    Ref<Resource> uses_;
};

// A graph's allocation. It frees nothing, so its release has nothing to wait for.
struct GraphMemory : MemoryBox {
    GraphMemory(CUdeviceptr address, size_t size, StreamRef stream)
        : MemoryBox(address, size, in_stream, std::move(stream)) {}
    bool ready() override { return true; }
};

// Frees a graph's allocation when the program lets go of it. `memory` cannot: the graph itself keeps that.
struct GraphAllocation : Resource {
    explicit GraphAllocation(MemoryRef memory) : memory(std::move(memory)) {}
    ~GraphAllocation() override {
        StreamRef stream = memory->free_stream();
        auto free = [&] { return driver.cuMemFreeAsync(memory->address, stream->reachable_handle()); };
        if (SharedCaptureLock capture_lock; !stream->is_default() && stream->is_capturing()) {
            ContextScope scope;
            CUresult status = scope.insist(stream->context);
            if (!status) status = free();
            capture_lock.unlock();  // A warning runs Python code.
            if (status && is_actively_capturing(*stream)) report(status, "Capturing a buffer's free");
            return;
        }
        memory->order_before(*stream);
        // This fails if the graph has not run or has freed it, and then there is nothing to free.
        relaxed_in(stream->context, free);
    }

    const MemoryRef memory;
};

}  // namespace cuda_core
