#include "memory.hpp"

#include <algorithm>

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

// An event after all the work in `context`. A driver that cannot record one waits for that work instead.
EventRef fence(const ContextRef& context) {
    EventRef event;
    if (driver_version() >= 12050 && !create_event(context, CU_EVENT_DISABLE_TIMING, event) &&
        !driver.cuCtxRecordEvent(context->handle, event->handle)) {
        return event;
    }
    report(relaxed_in(context, [] { return driver.cuCtxSynchronize(); }), "Ordering a free after another library");
    return nullptr;
}

}  // namespace

bool is_idle(StreamBox& stream) {
    if (stream.needs_marker()) {
        EventRef marker = stream.marker();
        return marker && marker->is_settled();
    }
    Lull lull;
    auto query = [&] { return driver.cuStreamQuery(stream.handle); };
    return lull.begin() && !stream.is_capturing() && !relaxed_in(stream.context, query);
}

CUresult locate(CUdeviceptr address, Placement& placement) {
    unsigned type = 0, is_managed = 0;
    int device = -1;
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void* values[] = {&type, &is_managed, &device};
    CUDA_CORE_TRY(driver.cuPointerGetAttributes(3, names, values, address));
    bool is_host = !is_managed && (!type || type == CU_MEMORYTYPE_HOST);
    placement = {type || is_managed, is_host, is_managed != 0, type || is_managed ? std::max(device, -1) : -1};
    return CUDA_SUCCESS;
}

bool is_reachable(CUdeviceptr address, const Placement& placement, int device) {
    if (!placement.is_known) {
        int is_pageable = 0;
        driver.cuDeviceGetAttribute(&is_pageable, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, device);
        return is_pageable;
    }
    if (placement.is_managed || (!placement.is_host && placement.device == device)) return true;
    // Host memory of a pool or a mapping belongs to no context, and is open only to the devices given access.
    CUcontext owner = nullptr;
    if (placement.is_host && (driver.cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, address) || owner)) {
        return true;
    }
    unsigned long long access = 0;
    return !driver.cuPointerGetAttribute(&access, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address) && access;
}

StreamRef MemoryBox::home() {
    std::lock_guard guard(lock_);
    return home_;
}

void MemoryBox::move_home(StreamRef stream) {
    StreamRef former;
    {
        std::lock_guard guard(lock_);
        home_hint_ = stream.get();
        former = std::exchange(home_, stream);
    }
    if (!former || (stream && former->same_as(*stream))) return;
    // Work on the home stream sets no marker, and another thread may be about to queue some.
    if (former->kind == StreamBox::borrowed) {
        lend_to(former->context);  // The stream may be gone already, which can be the very reason for the move.
    } else if (former->kind == StreamBox::per_thread) {
        note_use(*default_stream(CU_STREAM_LEGACY, former->context));
    } else {
        note_use(*former);
    }
}

bool MemoryBox::note_use(StreamBox& stream) {
    bool is_crowded;
    {
        std::lock_guard guard(lock_);
        if (home_ && home_->same_as(stream)) return false;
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

// Synchronising with what is already over returns at once.
bool MemoryBox::is_over(const EventBox& event) const {
    if (!event.is_settled()) return false;
    auto sync = [&] { return driver.cuEventSynchronize(event.handle); };
    if (order_ == on_sync) report(relaxed_in(event.context, sync), "Waiting for a pool's frees");
    return true;
}

bool MemoryBox::is_over(StreamBox& stream) const {
    if (order_ != on_sync) return is_idle(stream);
    if (stream.needs_marker()) {
        EventRef marker = stream.marker();
        return marker && is_over(*marker);
    }
    Lull lull;
    auto sync = [&] { return driver.cuStreamSynchronize(stream.handle); };
    if (!lull.begin() || !is_idle(stream)) return false;
    report(relaxed_in(stream.context, sync), "Waiting for a pool's frees");
    return true;
}

// Long-lived memory must not collect every short-lived stream. A stream that is in a submission is kept, as another
// thread may be between noting a use and queuing it.
void MemoryBox::forget_idle_streams() {
    std::vector<StreamRef> streams;
    {
        std::lock_guard guard(lock_);
        streams.swap(others_);
    }
    auto is_done = [&](const StreamRef& stream) { return !stream->submissions && is_over(*stream); };
    streams.erase(std::remove_if(streams.begin(), streams.end(), is_done), streams.end());
    std::lock_guard guard(lock_);
    others_.insert(others_.end(), streams.begin(), streams.end());
    forget_at_ = std::max<size_t>(16, 2 * others_.size());
}

CUresult MemoryBox::lend(StreamBox& consumer) {
    std::vector<StreamRef> streams;
    StreamRef own;
    {
        std::lock_guard guard(lock_);
        streams = others_;
        own = home_;
    }
    if (own) streams.push_back(own);
    // Nothing can be ordered across the edge of a capture.
    if (consumer.is_capturing()) streams.clear();
    for (const StreamRef& stream : streams) {
        if (stream->same_as(consumer)) continue;
        if (stream.get() != own.get() && stream->needs_marker()) {
            if (EventRef marker = stream->marker()) CUDA_CORE_TRY(consumer.wait(*marker));
        } else if (!stream->is_capturing()) {
            CUDA_CORE_TRY(consumer.wait(*stream));
        }
    }
    if (!consumer.needs_marker()) {
        note_use(consumer);
    } else if (!own || !own->same_as(consumer)) {
        // We neither see the consumer's work nor know how long its stream lives, so only its context can be fenced.
        lend_to(consumer.context);
    }
    return CUDA_SUCCESS;
}

bool MemoryBox::ready() {
    is_fenced_ = is_fenced_ || (lull_.begin() && set_fences());
    if (!is_fenced_ || order_ != on_stream || !home_) lull_.end();
    while (!fences_.empty() && (!fences_.back() || is_over(*fences_.back()))) fences_.pop_back();
    return is_fenced_ && fences_.empty();
}

// Orders the free after all the work on the memory. Returns false if that cannot be done yet.
bool MemoryBox::set_fences() {
    if (lent_in_) {
        if (any_capture(lent_in_->device)) return false;
        returned_ = fence(std::exchange(lent_in_, nullptr));
    }
    if (returned_ && !returned_->is_settled()) return false;
    // Work from before a capture may still be running, and nothing can be ordered after it until the capture ends.
    auto is_busy = [](const StreamRef& stream) { return !stream->needs_marker() && stream->is_capturing(); };
    if ((home_ && home_->is_capturing()) || std::any_of(others_.begin(), others_.end(), is_busy)) return false;
    // A new event takes a moment to complete even on an idle stream, which would put off a release that is due.
    auto is_done = [&](StreamBox& stream) { return order_ != on_stream && !stream.needs_marker() && is_over(stream); };
    const bool is_queued = home_ && order_ == on_stream;
    for (const StreamRef& stream : others_) {
        if (is_done(*stream)) continue;
        fences_.push_back(stream->needs_marker() ? stream->marker(!is_queued) : fence(*stream));
    }
    if (is_queued) {
        for (const EventRef& event : std::exchange(fences_, {})) {
            if (event && home_->wait(*event)) driver.cuEventSynchronize(event->handle);
        }
    } else if (home_ && !is_done(*home_)) {
        fences_.push_back(fence(*home_));
    }
    return true;
}

PythonMemory::PythonMemory(CUdeviceptr address, size_t size, StreamRef home, PyObject* resource, Deallocate deallocate)
    : MemoryBox(address, size, on_stream, std::move(home)), deallocate(deallocate) {
    owner = new PythonBox(resource);
}

PythonMemory::~PythonMemory() {
    auto call = [this] {
        with_python([this] { deallocate(static_cast<PythonBox&>(*owner).object, this); });
        return CUDA_SUCCESS;
    };
    StreamRef stream = home();
    if (!stream || relaxed_in(stream->context, call)) call();
}

}  // namespace cuda_core
