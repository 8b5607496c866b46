#include "submission.hpp"

#include <algorithm>
#include <memory>

namespace cuda_core {
namespace {

// Keeps its items until an event has completed.
struct UntilDone : Bundle {
    bool ready() override { return !event || event->is_settled(); }
    EventRef event;
};

auto& captures = *new std::unordered_map<cuuint64_t, CaptureKeep*>;
PythonLock captures_lock;

}  // namespace

CaptureKeep::~CaptureKeep() {
    std::lock_guard guard(captures_lock);
    if (auto found = captures.find(id); found != captures.end() && found->second == this) captures.erase(found);
}

Ref<Resource> collect_capture(cuuint64_t id) {
    Ref<CaptureKeep> keep = new CaptureKeep(id);
    std::lock_guard guard(captures_lock);
    captures[id] = keep.get();
    return keep;
}

CUresult attach(CUgraph graph, Resource* box, CUuserObject* handle) {
    auto destroy = [](void* holder) { retire_later(static_cast<Bundle*>(holder)); };
    auto holder = std::make_unique<Bundle>();
    holder->add(box);
    CUuserObject object;
    CUDA_CORE_TRY(driver.cuUserObjectCreate(&object, holder.get(), destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    holder.release();
    CUresult status = driver.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (status) driver.cuUserObjectRelease(object, 1);
    if (handle) *handle = status ? nullptr : object;
    return status;
}

// This comes before the operation, so that a graph never has a node whose inputs it cannot keep.
CUresult Submission::find_capture() {
    CUstreamCaptureStatus state;
    cuuint64_t id;
    CUgraph graph;
    turn_.take();
    CUDA_CORE_TRY(driver.cuStreamGetCaptureInfo(handle, &state, &id, &graph, nullptr, nullptr, nullptr));
    if (state == CU_STREAM_CAPTURE_STATUS_NONE) {
        turn_.leave();
        return CUDA_SUCCESS;
    }
    needs_finish_ = is_capturing = true;
    CUDA_CORE_TRY(enter());
    if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
    std::unique_lock guard(captures_lock);
    const auto found = captures.find(id);
    CaptureKeep* known = found != captures.end() && found->second->try_retain() ? found->second : nullptr;
    guard.unlock();
    capture_ = Ref<CaptureKeep>::adopt(known);
    if (known) return CUDA_SUCCESS;
    capture_ = new CaptureKeep(id);
    CUDA_CORE_TRY(attach(graph, capture_.get(), nullptr));
    guard.lock();
    captures[id] = capture_.get();
    return CUDA_SUCCESS;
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
    needs_finish_ = true;
    followers_.push_back(std::move(follower));
    return other_captures ? find_capture() : CUDA_SUCCESS;
}

CUresult Submission::finish_slowly() {
    needs_finish_ = false;
    CUresult first_failure = CUDA_SUCCESS;
    // Where the usual protection cannot be set up, waiting here gives the same safety.
    auto or_wait = [&](CUresult status) {
        if (!first_failure) first_failure = status;
        if (status && !is_capturing) driver.cuStreamSynchronize(handle);
    };

    if (needs_marker_ && !is_capturing) or_wait(tracked().mark());
    if (std::exchange(is_counted_, false)) --tracked().submissions;

    EventRef done;
    if (!followers_.empty() || (!kept_.empty() && !is_capturing)) or_wait(stream->record(done));
    for (const StreamRef& follower : std::exchange(followers_, {})) {
        if (done) or_wait(follower->wait(*done));
    }

    if (capture_) {
        std::lock_guard guard(captures_lock);
        for (int i = 0; i < inline_count_; ++i) capture_->items.try_emplace(inline_[i], inline_[i]);
        for (const auto* boxes : {&pinned_, &kept_}) {
            for (const Ref<Resource>& box : *boxes) capture_->items.try_emplace(box.get(), box);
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
