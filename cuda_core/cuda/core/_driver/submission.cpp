#include "submission.hpp"

#include <algorithm>
#include <unordered_map>

namespace cuda_core {
namespace {

// Keeps its items until an event has completed.
struct UntilDone : Bundle {
    bool ready() override { return !event || event->is_settled(); }
    EventRef event;
};

// All that one capture uses. A user object for each launch would double the cost of capturing.
struct CaptureKeep : Resource {
    explicit CaptureKeep(cuuint64_t id) : id(id) {}
    ~CaptureKeep() override;
    const cuuint64_t id;
    std::unordered_map<Resource*, Ref<Resource>> items;
};

auto& captures = *new std::unordered_map<cuuint64_t, CaptureKeep*>;
SpinLock captures_lock;

CaptureKeep::~CaptureKeep() {
    std::lock_guard guard(captures_lock);
    if (auto found = captures.find(id); found != captures.end() && found->second == this) captures.erase(found);
}

// The keep of the capture that `stream` is in, or empty if that capture has been invalidated.
CUresult find_capture(CUstream stream, Ref<CaptureKeep>& keep) {
    CUstreamCaptureStatus state;
    cuuint64_t id;
    CUgraph graph;
    CUDA_CORE_TRY(driver.cuStreamGetCaptureInfo(stream, &state, &id, &graph, nullptr, nullptr, nullptr));
    if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
    {
        std::lock_guard guard(captures_lock);
        if (auto found = captures.find(id); found != captures.end() && found->second->try_retain()) {
            keep = Ref<CaptureKeep>::adopt(found->second);
            return CUDA_SUCCESS;
        }
    }
    keep = new CaptureKeep(id);
    CUDA_CORE_TRY(attach(graph, keep.get(), nullptr));
    std::lock_guard guard(captures_lock);
    captures[id] = keep.get();
    return CUDA_SUCCESS;
}

}  // namespace

Ref<Resource> collect_capture(cuuint64_t id) {
    Ref<CaptureKeep> keep = new CaptureKeep(id);
    std::lock_guard guard(captures_lock);
    captures[id] = keep.get();
    return keep;
}

CUresult attach(CUgraph graph, Resource* box, CUuserObject* handle) {
    auto destroy = [](void* kept) {
        CallbackScope scope;
        static_cast<Resource*>(kept)->release();
    };
    CUuserObject object;
    CUDA_CORE_TRY(driver.cuUserObjectCreate(&object, box, destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    box->retain();
    CUresult status = driver.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (status) driver.cuUserObjectRelease(object, 1);
    if (handle) *handle = status ? nullptr : object;
    return status;
}

CUresult Submission::begin_node(const ContextRef& target) {
    node_context_ = target;
    context = target.get();
    is_capturing = true;
    return enter();
}

Ref<Bundle> Submission::take() {
    Ref<Bundle> bundle = new Bundle;
    bundle->items.swap(pinned_);
    bundle->items.reserve(bundle->items.size() + inline_count_);
    while (inline_count_) bundle->items.push_back(Ref<Resource>::adopt(inline_[--inline_count_]));
    return bundle;
}

void Submission::note_use(MemoryBox& memory) {
    if (!std::exchange(is_counted_, true)) ++tracked().submissions;
    needs_finish_ = true;
    if (memory.note_use(tracked())) needs_marker_ = stream->needs_marker();
}

void Submission::keep(Resource* box) {
    if (is_capturing) return hold(box);
    kept_.emplace_back(box);
    needs_finish_ = true;
}

CUresult Submission::order_with_other(CUstream other, int device) {
    StreamRef follower;
    CUDA_CORE_TRY(borrow_stream(other, nullptr, follower));
    if (!follower->context) {
        ContextRef owner;
        CUDA_CORE_TRY(primary_context(device, owner));
        follower = default_stream(other, owner);
    }
    auto is_it = [&](const StreamRef& known) { return known->same_as(*follower); };
    if (is_it(stream) || std::any_of(followers_.begin(), followers_.end(), is_it)) return CUDA_SUCCESS;
    bool other_captures = follower->kind != StreamBox::legacy && follower->is_capturing();
    // A capture cannot depend on work outside it. In the other direction, waiting makes our stream join the capture.
    if (is_capturing && !other_captures) return CUDA_SUCCESS;
    CUDA_CORE_TRY(stream->wait(*follower));
    is_capturing = other_captures;
    needs_finish_ = true;
    followers_.push_back(std::move(follower));
    return CUDA_SUCCESS;
}

CUresult Submission::finish_slowly() {
    needs_finish_ = false;
    CUresult first_failure = CUDA_SUCCESS;
    auto failed = [&](CUresult status) {
        if (!first_failure) first_failure = status;
        return status;
    };
    // Where the usual protection cannot be set up, waiting here gives the same safety.
    auto or_wait = [&](CUresult status) {
        if (failed(status) && !is_capturing) driver.cuStreamSynchronize(handle);
    };

    if (needs_marker_ && !is_capturing) or_wait(tracked().mark());
    if (std::exchange(is_counted_, false)) --tracked().submissions;

    EventRef done;
    if (!followers_.empty() || (!kept_.empty() && !is_capturing)) or_wait(stream->record(done));
    for (const StreamRef& follower : std::exchange(followers_, {})) {
        if (done) or_wait(follower->wait(*done));
    }

    if (is_capturing && (inline_count_ || !kept_.empty())) {
        Ref<CaptureKeep> keep;
        if (failed(find_capture(handle, keep))) {
            take().detach();  // The graph has the node but cannot own what it uses: leak rather than dangle.
        } else if (keep) {
            std::lock_guard guard(captures_lock);
            for (int i = 0; i < inline_count_; ++i) keep->items.try_emplace(inline_[i], inline_[i]);
            for (const auto* boxes : {&pinned_, &kept_}) {
                for (const Ref<Resource>& box : *boxes) keep->items.try_emplace(box.get(), box);
            }
        }
    } else if (!kept_.empty()) {
        drain();
        Ref<UntilDone> pending = new UntilDone;
        pending->event = std::move(done);
        pending->items.swap(kept_);
    }
    return first_failure;
}

}  // namespace cuda_core
