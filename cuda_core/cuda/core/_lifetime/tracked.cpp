#include "tracked.hpp"

#include <algorithm>

#include "faults.hpp"

#include "submission.hpp"

namespace cuda_core {
namespace {

// An event after the work on `stream`. If none can be recorded, this waits for that work instead.
EventRef fence(StreamBox& stream) {
    EventRef event;
    if (!stream.record(event)) return event;
    report(relaxed_in(stream.context, [&] { return driver.cuStreamSynchronize(stream.reachable_handle()); }),
           "Ordering a free after a stream");
    return nullptr;
}

template <class Item, class Condition>
void erase_if(std::vector<Item>& items, Condition condition) {
    items.erase(std::remove_if(items.begin(), items.end(), condition), items.end());
}

}  // namespace

StreamRef Tracked::free_stream() {
    std::lock_guard guard(lock_);
    return free_stream_;
}

void Tracked::set_free_stream(StreamRef stream) {
    StreamRef former;
    {
        std::lock_guard guard(lock_);
        quick_stream_ = consumers_.libraries ? nullptr : stream.get();
        former = std::exchange(free_stream_, stream);
    }
    if (!former || (stream && former->same_as(*stream))) return;
    // No event follows the work on the free stream, and another thread may be about to queue some.
    keep_for(former->kind == StreamBox::per_thread ? *default_stream(CU_STREAM_LEGACY, former->context) : *former);
}

bool Tracked::note_use(StreamBox& stream) {
    bool is_crowded;
    {
        std::lock_guard guard(lock_);
        are_streams_fenced_ = false;  // A registry may have found this again while it waited for its release.
        if (free_stream_ && free_stream_->same_as(stream)) return false;
        auto is_it = [&](const StreamRef& other) { return other.get() == &stream; };
        auto is_closed = [](const StreamRef& other) { return other->closed.load(); };
        if (std::any_of(others_.begin(), others_.end(), is_it)) return true;
        // A closed stream holds device memory for as long as it is kept.
        is_crowded = others_.size() + 1 >= forget_at_ || std::any_of(others_.begin(), others_.end(), is_closed);
        others_.emplace_back(&stream);
    }
    if (is_crowded) forget_idle_streams();
    return true;
}

// Long-lived memory must not collect every short-lived stream. A stream that is in a submission is kept, as another
// thread may be between noting a use and queuing it.
void Tracked::forget_idle_streams() {
    std::vector<StreamRef> streams;
    {
        std::lock_guard guard(lock_);
        streams.swap(others_);
    }
    erase_if(streams, [&](const StreamRef& stream) { return !stream->submissions && is_over(*stream); });
    std::lock_guard guard(lock_);
    others_.insert(others_.end(), streams.begin(), streams.end());
    forget_at_ = std::max<size_t>(16, 2 * others_.size());
}

void Tracked::keep_for(StreamBox& stream) {
    if (!stream.may_vanish()) {
        note_use(stream);
    } else if (StreamRef own = free_stream(); !own || !own->same_as(stream)) {
        keep_for(stream.context);
    }
}

void Tracked::keep_for(ContextRef context) {
    std::lock_guard guard(lock_);
    auto is_it = [&](const ContextRef& known) { return known->handle == context->handle; };
    if (std::none_of(unseen_work_in_.begin(), unseen_work_in_.end(), is_it)) unseen_work_in_.push_back(context);
}

CUresult Tracked::order_before(StreamBox& follower, std::vector<StreamRef>* waited_for) {
    if (follower.is_capturing()) return CUDA_SUCCESS;  // A capture cannot depend on work outside it.
    std::unique_lock guard(lock_);
    std::vector<StreamRef> streams = others_;
    const std::vector<TrackedRef> graphs = graphs_;
    const StreamRef own = free_stream_;
    guard.unlock();
    if (own) streams.push_back(own);
    for (const StreamRef& stream : streams) {
        CUDA_CORE_TRY(send_pending(*stream));
        if (stream->same_as(follower)) continue;
        follow_faults(follower, stream->queue());
        // Asking costs a small part of what an event and a wait for it do.
        const bool is_idle = !stream->may_vanish() && stream->is_idle();
        // On a capturing stream only the work from before the capture runs, and our builders record its end.
        if (!is_idle && ((stream.get() != own.get() && stream->may_vanish()) || stream->is_capturing())) {
            if (EventRef event = stream->last_use()) CUDA_CORE_TRY(follower.wait(*event));
        } else {
            if (!is_idle) CUDA_CORE_TRY(follower.wait(*stream));
            if (waited_for) waited_for->push_back(stream);
        }
    }
    for (const TrackedRef& launches : graphs) CUDA_CORE_TRY(launches->order_before(follower, waited_for));
    return CUDA_SUCCESS;
}

void Tracked::begin_export(const ContextRef& context, Libraries consumers) {
    keep_for(context);
    share_with({consumers, context->device});
}

// A graph is never told that an export has ended, so it stays ordered with those libraries.
void Tracked::share_with(Consumers consumers) {
    std::unique_lock guard(lock_);
    ++exports_;
    if (!consumers.libraries) return;
    consumers_ = {consumers_.libraries | consumers.libraries, consumers.device};
    quick_stream_ = nullptr;
    const std::vector<TrackedRef> graphs = graphs_;
    guard.unlock();
    for (const TrackedRef& launches : graphs) launches->share_with(consumers);
}

void Tracked::end_export() {
    std::lock_guard guard(lock_);
    --exports_;
}

Tracked::Consumers Tracked::consumers() {
    std::lock_guard guard(lock_);
    return consumers_;
}

void Tracked::forget_ended_exports() {
    std::lock_guard guard(lock_);
    if (exports_) return;
    consumers_ = {};
    quick_stream_ = free_stream_.get();
}

void Tracked::add_graph(const TrackedRef& launches) {
    std::vector<TrackedRef> expired;
    std::unique_lock guard(lock_);
    auto is_it = [&](const TrackedRef& known) { return known.get() == launches.get(); };
    if (std::any_of(graphs_.rbegin(), graphs_.rend(), is_it)) return;
    for (TrackedRef& known : graphs_) {
        if (known->is_expired_) expired.push_back(std::move(known));
    }
    erase_if(graphs_, [](const TrackedRef& known) { return !known; });
    graphs_.push_back(launches);
    const Consumers consumers = consumers_;
    guard.unlock();
    if (consumers.libraries) launches->share_with(consumers);
}

void Tracked::keep_for_work(Ref<Resource> box) {
    const TrackedRef twin = new Tracked(after_work, free_stream());
    twin->owner = std::move(box);
    std::lock_guard guard(lock_);
    twin->others_ = others_;
    twin->unseen_work_in_ = unseen_work_in_;
}

void Tracked::expire() {
    std::vector<StreamRef> streams;
    StreamRef own;
    std::vector<ContextRef> contexts;
    std::lock_guard guard(lock_);
    is_expired_ = true;
    quick_stream_ = nullptr;
    streams.swap(others_);
    std::swap(own, free_stream_);
    contexts.swap(unseen_work_in_);
}

// Synchronising with what is already over returns at once.
bool Tracked::is_over(const EventBox& event) const {
    if (!event.is_settled()) return false;
    auto sync = [&] { return driver.cuEventSynchronize(event.handle); };
    if (order_ == after_sync) report(relaxed_in(event.context, sync), "Waiting for a pool's frees");
    return true;
}

bool Tracked::is_over(StreamBox& stream) const {
    if (order_ != after_sync) return stream.is_idle();
    if (stream.may_vanish()) {
        EventRef event = stream.last_use();
        return event && is_over(*event);
    }
    CaptureBlocker blocker;
    auto sync = [&] { return driver.cuStreamSynchronize(stream.handle); };
    if (!blocker.begin() || !stream.is_idle()) return false;
    report(relaxed_in(stream.context, sync), "Waiting for a pool's frees");
    return true;
}

bool Tracked::are_fences_over() {
    while (!fences_.empty() && (!fences_.back() || is_over(*fences_.back()))) fences_.pop_back();
    awaits_fence_ = !fences_.empty();
    return !awaits_fence_;
}

// The host waits out the work that we cannot see. Making the free stream wait would stall it behind the whole context.
bool Tracked::ready() {
    while (!unseen_work_in_.empty()) {
        if (!fence_context()) return false;
    }
    if (!are_fences_over()) return false;
    are_streams_fenced_ = are_streams_fenced_ || (blocker_.begin() && fence_streams());
    if (!are_streams_fenced_ || order_ != in_stream || !free_stream_) blocker_.end();
    return are_streams_fenced_ && are_fences_over();
}

// Records an event after all the work in the context. That would invalidate any capture there, whoever began it.
bool Tracked::fence_context() {
    const ContextRef context = unseen_work_in_.back();
    for (const StreamRef& stream : library_streams(context)) {
        if (stream->kind == StreamBox::legacy || !stream->is_capturing()) continue;
        capturing_consumer_ = stream;
        return false;
    }
    CaptureBlocker blocker;
    EventRef event;
    if (!blocker.begin() || any_capture(context->device)) return false;
    awaits_idle_context_ = driver_version() < 12050 || create_event(context, CU_EVENT_DISABLE_TIMING, event) ||
                           relaxed_call([&] { return driver.cuCtxRecordEvent(context->handle, event->handle); });
    if (awaits_idle_context_) return false;
    event->note_record({context->handle, nullptr, 0});
    fences_.push_back(std::move(event));
    unseen_work_in_.pop_back();
    return true;
}

// Orders the free after the work on every stream. Returns false if that cannot be done yet.
bool Tracked::fence_streams() {
    // Work from before a capture may still be running, and nothing can be ordered after it until the capture ends.
    auto is_capturing = [](const StreamRef& stream) { return !stream->may_vanish() && stream->is_capturing(); };
    if (free_stream_ && free_stream_->is_capturing()) return false;
    if (std::any_of(others_.begin(), others_.end(), is_capturing)) return false;
    // A launch that waits in a batch may reach this through a bare address.
    auto is_waiting = [](const StreamRef& stream) { return stream && has_pending(*stream); };
    if (is_waiting(free_stream_) || std::any_of(others_.begin(), others_.end(), is_waiting)) return false;
    quick_stream_.store(nullptr, std::memory_order_relaxed);
    // A new event takes a moment to complete even on an idle stream, which would put off a release that is due.
    auto is_done = [&](StreamBox& stream) { return order_ != in_stream && !stream.may_vanish() && is_over(stream); };
    const bool is_queued = free_stream_ && order_ == in_stream;
    for (const StreamRef& stream : others_) {
        if (!is_done(*stream)) fences_.push_back(stream->may_vanish() ? stream->last_use(!is_queued) : fence(*stream));
    }
    if (is_queued) {
        for (const EventRef& event : std::exchange(fences_, {})) {
            if (event && free_stream_->wait(*event)) driver.cuEventSynchronize(event->handle);
        }
    } else if (free_stream_ && !is_done(*free_stream_)) {
        fences_.push_back(fence(*free_stream_));
    }
    return true;
}

// Whoever gets a new reference here asks ready() again by dropping it.
void Tracked::put_off() {
    if (const StreamRef stream = std::exchange(capturing_consumer_, nullptr)) {
        // The consumer may have captured work on this memory, so its graph has to keep it.
        Submission work;
        if (!work.begin(stream) && work.has_graph()) return work.hold(this);
    } else if (std::exchange(awaits_idle_context_, false)) {
        return release_when_idle(extent().size, [self = TrackedRef(this)] {
            const ContextRef context = self->unseen_work_in_.back();
            self->unseen_work_in_.pop_back();
            report(relaxed_in(context, [] { return driver.cuCtxSynchronize(); }), "Waiting for another library");
        });
    } else if (std::exchange(awaits_fence_, false)) {
        return release_after(EventRef(fences_.back()), this, extent());
    }
    Resource::put_off();
}

}  // namespace cuda_core
