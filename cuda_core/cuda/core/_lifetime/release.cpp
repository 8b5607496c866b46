#include "release.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_set>

#include "libraries.hpp"

namespace cuda_core {
namespace {

// How much memory may be kept for the queued work of one stream before the host waits for that work. One operation
// counts for at most a third of it, so the host can always be three operations ahead, however large their arrays are.
constexpr size_t backlog_limit = 256 << 20;
constexpr size_t most_for_one_event = backlog_limit / 3;

// A call that waits for an idle device counts for at least this much, which bounds their number too.
constexpr size_t least_for_one_call = 1 << 20;

// How much may be held up by later operations that share its event.
constexpr size_t most_shared_boxes = 96, most_shared_bytes = 1 << 20;

// What waits for one event.
struct Waiters {
    EventRef event;
    std::vector<Ref<Resource>> boxes;
    std::vector<Extent> extents;         // All that the boxes keep, if they are few enough to share the event.
    std::vector<CUdeviceptr> addresses;  // Of the memory that `bytes` counts.
    size_t bytes = 0;
    uint64_t version = 0;  // New with each box, as the event may have been recorded again for it.
};

// What waits for the events of one queue. They complete in order, so only the first needs a query.
struct Backlog {
    std::map<uint64_t, Waiters> by_serial;
    std::unordered_set<CUdeviceptr> addresses;
    size_t bytes = 0;
};

// It is never destroyed, because the driver's threads may outlive static destructors.
struct Pending {
    SpinLock lock;  // Guards all the other members. The counts may be read without it, as hints.
    std::deque<Resource*> deferred;
    std::map<EventBox::Queue, Backlog> backlogs;
    EventBox::Queue last_drained;
    uint64_t latest_version = 0;
    std::vector<std::function<void()>> idle_calls;
    std::atomic<size_t> deferred_count{0}, backlog_count{0}, backlog_bytes{0}, idle_bytes{0};
};
Pending& pending = *new Pending;
std::atomic<bool> drain_requested{false};

// The operating system reclaims everything at exit, and a forked child's handles belong to its parent.
bool must_leak() { return (gate & forked) || is_exiting(); }

bool may_release() { return !must_leak() && !in_callback(); }

Resource* next_deferred() {
    std::lock_guard guard(pending.lock);
    if (pending.deferred.empty()) return nullptr;
    Resource* box = pending.deferred.front();
    pending.deferred.pop_front();
    --pending.deferred_count;
    return box;
}

void drain_deferred(size_t patience) {
    for (size_t left = pending.deferred_count; left && patience; --left) {
        Resource* box = next_deferred();
        if (!box) return;
        if (box->ready()) {
            delete box;
        } else {
            box->put_off();
            --patience;
        }
    }
}

std::pair<EventRef, uint64_t> first_event_and_version(const EventBox::Queue& queue) {
    std::lock_guard guard(pending.lock);
    const auto found = pending.backlogs.find(queue);
    if (found == pending.backlogs.end()) return {};
    const Waiters& first = found->second.by_serial.begin()->second;
    return {first.event, first.version};
}

// Returns nothing if another thread has taken them first, or added to them.
Waiters take_waiters(const EventBox::Queue& queue, uint64_t version) {
    std::lock_guard guard(pending.lock);
    const auto found = pending.backlogs.find(queue);
    if (found == pending.backlogs.end()) return {};
    Backlog& backlog = found->second;
    const auto first = backlog.by_serial.begin();
    if (first->second.version != version) return {};
    Waiters waiters = std::move(first->second);
    backlog.by_serial.erase(first);
    for (CUdeviceptr address : waiters.addresses) backlog.addresses.erase(address);
    backlog.bytes -= waiters.bytes;
    pending.backlog_bytes -= waiters.bytes;
    if (backlog.by_serial.empty()) pending.backlog_count -= pending.backlogs.erase(queue);
    return waiters;
}

// The queues take turns, so that a drain which visits only a few does not always miss the same ones.
void drain_backlogs(size_t most, const EventBox* skipped) {
    for (size_t left = std::min<size_t>(most, pending.backlog_count); left; --left) {
        std::unique_lock guard(pending.lock);
        if (pending.backlogs.empty()) return;
        const auto next = pending.backlogs.upper_bound(pending.last_drained);
        const EventBox::Queue queue = (next == pending.backlogs.end() ? pending.backlogs.begin() : next)->first;
        pending.last_drained = queue;
        guard.unlock();
        for (;;) {
            const auto [event, version] = first_event_and_version(queue);
            if (!event || event.get() == skipped || !event->is_settled()) break;
            take_waiters(queue, version);
        }
    }
}

void drain_some(size_t most, const EventBox* skipped) {
    const auto relaxed = std::memory_order_relaxed;
    if ((pending.deferred_count.load(relaxed) || pending.backlog_count.load(relaxed)) && may_release()) {
        KeptContext kept;
        kept.begin();
        drain_deferred(most);
        drain_backlogs(most, skipped);
    }
}

// Asking the driver about a whole context would invalidate any capture in it, so this asks stream by stream.
bool are_known_streams_idle() {
    auto is_idle = [](const StreamRef& stream) {
        CaptureBlocker blocker;
        auto query = [&] { return driver.cuStreamQuery(stream->handle); };
        return blocker.begin() && !stream->is_capturing() && relaxed_in(stream->context, query) != CUDA_ERROR_NOT_READY;
    };
    auto are_idle = [&](const std::vector<StreamRef>& streams) {
        return std::all_of(streams.begin(), streams.end(), is_idle);
    };
    if (pending.backlog_count || !are_idle(own_streams())) return false;
    for (const ContextRef& context : started_primary_contexts()) {
        if (!is_idle(default_stream(CU_STREAM_LEGACY, context)) || !are_idle(library_streams(context))) return false;
    }
    return true;
}

bool has_address(const std::vector<Extent>& extents, CUdeviceptr address) {
    return std::any_of(extents.begin(), extents.end(), [&](Extent known) { return known.address == address; });
}

void make_idle_calls() {
    std::vector<std::function<void()>> calls;
    {
        std::lock_guard guard(pending.lock);
        calls.swap(pending.idle_calls);
        pending.idle_bytes = 0;
    }
    KeptContext kept;
    kept.begin();
    for (const auto& call : calls) call();
}

}  // namespace

void Resource::retire() {
    if (must_leak()) return;
    if (in_callback()) {
        retire_later(this);
    } else if (ready()) {
        delete this;
    } else {
        put_off();
    }
}

void Resource::put_off() {
    std::lock_guard guard(pending.lock);
    pending.deferred.push_back(this);
    ++pending.deferred_count;
}

void retire_later(Resource* box) {
    CallbackScope scope;  // Exit waits for it.
    if (must_leak()) return;
    box->Resource::put_off();
    // The main thread drains soon, so that memory returns even if the program makes no further CUDA call.
    auto run = [](void*) {
        drain_requested = false;
        drain_all();
        return 0;
    };
    if (!drain_requested.exchange(true) && Py_AddPendingCall(run, nullptr) < 0) drain_requested = false;
}

void release_after(const EventRef& event, Ref<Resource> box, Extent extent) {
    std::lock_guard guard(pending.lock);
    Backlog& backlog = pending.backlogs[event->queue];
    pending.backlog_count = pending.backlogs.size();
    Waiters& waiters = backlog.by_serial[event->serial];
    if (!waiters.event) waiters.event = event;
    waiters.boxes.push_back(std::move(box));
    waiters.version = ++pending.latest_version;
    if (waiters.boxes.size() < most_shared_boxes && !has_address(waiters.extents, extent.address)) {
        waiters.extents.push_back(extent);
    }
    if (!extent.size || !backlog.addresses.insert(extent.address).second) return;
    const size_t bytes = std::min(extent.size, most_for_one_event - waiters.bytes);
    waiters.addresses.push_back(extent.address);
    waiters.bytes += bytes;
    backlog.bytes += bytes;
    pending.backlog_bytes += bytes;
}

bool may_share(const EventBox& event, const Kept& kept) {
    std::lock_guard guard(pending.lock);
    const auto backlog = pending.backlogs.find(event.queue);
    if (backlog == pending.backlogs.end()) return false;
    const Waiters& last = backlog->second.by_serial.rbegin()->second;
    if (last.event.get() != &event || last.boxes.size() >= most_shared_boxes) return false;
    size_t held_up = 0;
    for (const Extent& extent : last.extents) {
        if (!extent.size) return false;  // A callable, for instance, can keep any amount.
        auto is_it = [&](const auto& entry) { return entry.second.address == extent.address; };
        if (std::none_of(kept.begin(), kept.end(), is_it)) held_up += extent.size;
    }
    return held_up <= most_shared_bytes;
}

EventRef excess_backlog() {
    if (pending.backlog_bytes.load(std::memory_order_relaxed) <= backlog_limit || !may_release()) return nullptr;
    std::lock_guard guard(pending.lock);
    for (const auto& [queue, backlog] : pending.backlogs) {
        if (backlog.bytes > backlog_limit) return backlog.by_serial.begin()->second.event;
    }
    return nullptr;
}

void release_when_idle(size_t size, std::function<void()> call) {
    std::lock_guard guard(pending.lock);
    pending.idle_calls.push_back(std::move(call));
    pending.idle_bytes += std::max(size, least_for_one_call);
}

void drain(const EventBox* pending_event) { drain_some(4, pending_event); }

void drain_all() { drain_some(SIZE_MAX, nullptr); }

void release_if_idle() {
    // One call can lead to another, as when a variable's memory is the last thing to hold its library.
    while (pending.idle_bytes.load(std::memory_order_relaxed) && may_release() && !any_capture() &&
           are_known_streams_idle()) {
        make_idle_calls();
    }
}

void release_before_waiting() {
    drain_all();
    if (pending.idle_bytes > backlog_limit && may_release() && !any_capture()) make_idle_calls();
    release_if_idle();
}

void reclaim() {
    drain_all();
    release_if_idle();
    flush_cached_blocks.load()(nullptr);
    flush_cached_graphs.load()();
    forget_streams();
}

}  // namespace cuda_core
