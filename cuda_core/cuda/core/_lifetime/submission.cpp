#include "submission.hpp"

#include <algorithm>
#include <memory>

namespace cuda_core {
namespace {

auto& captures = *new std::unordered_map<cuuint64_t, CaptureUses*>;
PythonLock captures_lock;

}  // namespace

CaptureUses::~CaptureUses() {
    std::lock_guard guard(captures_lock);
    if (auto found = captures.find(id); found != captures.end() && found->second == this) captures.erase(found);
}

Ref<Resource> collect_capture(cuuint64_t id) {
    Ref<CaptureUses> keep = new CaptureUses(id);
    std::lock_guard guard(captures_lock);
    captures[id] = keep.get();
    return keep;
}

int join_graph(Resource* box, const TrackedRef& launches, Bundle& faults, PyObject* objects) {
    for (std::vector<Resource*> left{box}; !left.empty();) {
        Resource* next = left.back();
        left.pop_back();
        next->list_items(left);
        if (auto* thing = dynamic_cast<Tracked*>(next)) thing->add_graph(launches);
        if (auto* record = dynamic_cast<FaultRecord*>(next)) add_to_graph(*record, faults);
        if (auto* held = dynamic_cast<PythonBox*>(next); held && PyList_Append(objects, held->object)) return -1;
    }
    return 0;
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
    capture_lock_.share();
    CUDA_CORE_TRY(driver.cuStreamGetCaptureInfo(handle, &state, &id, &graph, nullptr, nullptr, nullptr));
    if (state == CU_STREAM_CAPTURE_STATUS_NONE) {
        capture_lock_.unlock();
        return CUDA_SUCCESS;
    }
    needs_finish_ = is_capturing = true;
    CUDA_CORE_TRY(enter());
    if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
    std::unique_lock guard(captures_lock);
    const auto found = captures.find(id);
    CaptureUses* known = found != captures.end() && found->second->try_retain() ? found->second : nullptr;
    guard.unlock();
    capture_ = Ref<CaptureUses>::adopt(known);
    if (known) return CUDA_SUCCESS;
    capture_ = new CaptureUses(id);
    CUDA_CORE_TRY(attach(graph, capture_.get(), nullptr));
    guard.lock();
    captures[id] = capture_.get();
    return CUDA_SUCCESS;
}

CUresult Submission::begin_pending(PendingWork& work) {
    stream = work.stream;
    if (open_pending_work > 1) CUDA_CORE_TRY(send_pending_slowly(*stream->context, stream.get(), &work));
    CUDA_CORE_TRY(look_at_stream());
    // Any thread may have to send the work, which only its own can do on a per-thread stream.
    if (is_capturing || stream->kind == StreamBox::per_thread) return work.send();
    pending = &work;
    return CUDA_SUCCESS;
}

// No reference is dropped here, as the caller holds a lock.
void Submission::hand_over(PendingUses& uses) {
    auto move_all = [](auto& from, auto& to) {
        std::move(from.begin(), from.end(), std::back_inserter(to));
        from.clear();
    };
    if (uses.pinned.empty()) uses.pinned.reserve(128);
    while (inline_count_) uses.pinned.push_back(Ref<Resource>::adopt(inline_[--inline_count_]));
    move_all(pinned_, uses.pinned);
    for (const auto& [box, extent] : kept_) {
        auto is_it = [&, address = extent.address](const auto& known) { return known.second.address == address; };
        if (std::none_of(uses.kept.begin(), uses.kept.end(), is_it)) uses.kept_bytes += extent.size;
    }
    move_all(kept_, uses.kept);
    move_all(written_later_, uses.written);
    for (const StreamRef& follower : followers_) {
        auto is_it = [&](const StreamRef& known) { return known->same_as(*follower); };
        if (std::none_of(uses.followers.begin(), uses.followers.end(), is_it)) uses.followers.push_back(follower);
    }
    if (!uses.is_counted) std::swap(uses.is_counted, is_counted_);
    uses.needs_last_use |= needs_last_use_;
}

CUresult Submission::stop_pending() {
    if (!pending) return CUDA_SUCCESS;
    CUDA_CORE_TRY(std::exchange(pending, nullptr)->send());
    return wait_for_followers();
}

CUresult Submission::begin_sending(StreamRef target, PendingUses uses) {
    stream = std::move(target);
    pinned_ = std::move(uses.pinned), kept_ = std::move(uses.kept);
    followers_ = std::move(uses.followers), written_later_ = std::move(uses.written);
    is_counted_ = uses.is_counted, needs_last_use_ = uses.needs_last_use, needs_finish_ = true;
    CUDA_CORE_TRY(look_at_stream());
    CUDA_CORE_TRY(enter());
    return wait_for_followers();
}

// Does what `order_with` and `note_written` left undone while the operation was pending.
CUresult Submission::wait_for_followers() {
    for (const auto& [array, notify] : std::exchange(written_later_, {})) note_written(array->object, notify);
    for (const StreamRef& follower : followers_) CUDA_CORE_TRY(stream->wait_again(*follower));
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

int Submission::use_slowly(Tracked& thing) {
    if (const auto [libraries, device] = thing.consumers(); libraries) {
        if (library_hooks.order_with(this, libraries, device)) return -1;
        if (!is_capturing) thing.forget_ended_exports();
    }
    if (is_capturing) return 0;
    if (!std::exchange(is_counted_, true)) ++tracked().submissions;
    needs_finish_ = true;
    if (thing.note_use(tracked())) needs_last_use_ = stream->may_vanish();
    return 0;
}

void Submission::keep(Resource* box, CUdeviceptr address, size_t size) {
    if (is_capturing) return hold(box);
    if (kept_.empty()) kept_.reserve(8);
    kept_.emplace_back(box, Extent{address, size});
    needs_finish_ = true;
}

void Submission::notify_of_writes() {
    PyObject* arrays = PyTuple_New(written_count_);
    for (int i = 0; arrays && i < written_count_; ++i) PyTuple_SET_ITEM(arrays, i, Py_NewRef(written_[i]));
    PyObject* result = arrays ? PyObject_CallOneArg(notify_, arrays) : nullptr;
    if (!result) PyErr_WriteUnraisable(notify_);
    Py_XDECREF(result);
    Py_XDECREF(arrays);
    while (written_count_) Py_DECREF(written_[--written_count_]);
}

CUresult Submission::fault_slot(uint64_t& address) {
    if (!is_capturing) return fault_slot_of(tracked(), address);
    // A capture's launches share one record, and so do a node's arguments.
    Slot<Resource> own;
    Slot<Resource>& shared = capture_ ? capture_->faults : own;
    if (!graph_faults_) {
        Ref<Resource> record = shared.pin();
        if (!record) CUDA_CORE_TRY(new_fault_record(*context, nullptr, record));
        shared.exchange(record);
        hold(graph_faults_ = static_cast<FaultRecord*>(record.get()));
    }
    address = graph_faults_->address();
    return CUDA_SUCCESS;
}

CUresult Submission::follow(Tracked& thing) {
    needs_finish_ = true;
    return thing.order_before(*stream, &followers_);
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
    // By the time that pending work is sent, any other stream may be gone or capturing, or have been used unseen.
    if (follower->kind != StreamBox::legacy || follower->context->device != context->device) {
        CUDA_CORE_TRY(stop_pending());
    }
    if (open_pending_work) CUDA_CORE_TRY(send_pending_slowly(*follower->context, follower.get(), pending));
    if (!pending) CUDA_CORE_TRY(stream->wait_again(*follower));
    needs_finish_ = true;
    followers_.push_back(std::move(follower));
    return other_captures ? find_capture() : CUDA_SUCCESS;
}

CUresult Submission::record_end(EventRef& done) {
    // A handle that nothing keeps alive may have passed to a new stream since the last operation.
    if (is_capturing || (stream->kind == StreamBox::borrowed && !stream->owner)) return stream->record(done);
    done = stream->latest_end.pin();
    if (done && may_share(*done, kept_)) return stream->record(*done);
    CUDA_CORE_TRY(stream->record(done));
    stream->latest_end.exchange(done);
    return CUDA_SUCCESS;
}

CUresult Submission::finish_before_wait() {
    Kept kept = std::exchange(kept_, {});
    const CUresult status = finish();
    kept_ = std::move(kept);
    needs_finish_ = !kept_.empty(), needs_last_use_ = false;
    return status;
}

void Submission::abandon() {
    needs_finish_ = false;
    if (std::exchange(is_counted_, false)) --tracked().submissions;
}

CUresult Submission::finish_slowly() {
    if (pending) return abandon(), CUDA_SUCCESS;  // It was handed over or refused.
    needs_finish_ = false;
    CUresult first_failure = enter_again();
    // Where the usual protection cannot be set up, waiting here gives the same safety.
    auto or_wait = [&](CUresult status) {
        if (!first_failure) first_failure = status;
        if (status && !is_capturing) driver.cuStreamSynchronize(handle);
    };

    if (needs_last_use_ && !is_capturing) or_wait(tracked().record_last_use());
    if (std::exchange(is_counted_, false)) --tracked().submissions;

    EventRef done;
    if (!followers_.empty() || (!kept_.empty() && !is_capturing)) or_wait(record_end(done));
    for (const StreamRef& follower : std::exchange(followers_, {})) {
        if (done) or_wait(follower->wait(*done));
    }

    if (capture_) {
        std::lock_guard guard(captures_lock);
        for (int i = 0; i < inline_count_; ++i) capture_->items.try_emplace(inline_[i], inline_[i]);
        for (const Ref<Resource>& box : pinned_) capture_->items.try_emplace(box.get(), box);
        for (const auto& [box, extent] : kept_) capture_->items.try_emplace(box.get(), box);
    } else if (done && !is_capturing && !first_failure && !kept_.empty()) {
        drain(done.get());
        for (auto& [box, extent] : kept_) release_after(done, std::move(box), extent);
    }
    return first_failure;
}

}  // namespace cuda_core
