#include "faults.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <string>

#include "_driver/os.hpp"

namespace cuda_core {

using Queue = EventBox::Queue;

// A kernel sees this as `detail::Fault` of <cuda_core/array>, and compiled code is stored, so it can only grow.
struct FaultReport {
    enum : unsigned { empty, being_written, full };
    volatile unsigned state;
    int line, axis;  // The axis is -1 where the index was itself the number of an axis.
    unsigned block[3], thread[3];
    long long index, extent;
    unsigned long long label;
    CUdeviceptr alarm;
    char file[120];
};

struct alignas(256) FaultSlot {
    FaultReport report;
    CUdeviceptr on_device;
    Queue home;
    uint64_t thread;  // That first launched with it.
    int device;
    bool is_for_graph;
};
static_assert(sizeof(FaultSlot) == 256);

namespace {

constexpr size_t slots_in_a_block = 256;
// A dropped stream or graph may still have work queued, so its slot is reused only after this many later ones.
constexpr size_t resting_slots = 1024;
// Bounds on what is remembered for streams that are never waited for. Forgetting only widens who may raise a fault.
constexpr size_t most_watched = 256, most_watchers = 1024;

struct Watch {
    std::vector<Ref<Bundle>> graphs;
    std::vector<Queue> leaders;
};

// It is never destroyed, and its memory is never unpinned, because any queued kernel may write there.
struct Faults {
    SpinLock lock;  // Guards the other members, the hosts' fields of each slot, and the graphs' lists of records.
    std::vector<FaultSlot*> used, fresh;
    std::deque<FaultSlot*> retired;
    std::map<Queue, Watch> watches;
    std::map<std::string, unsigned long long> label_numbers;
    std::vector<const char*> labels;
    std::set<int> devices;
    CUdeviceptr alarm_on_device = 0;
};
Faults& faults = *new Faults;

// The memory is our own, not the driver's, so it stays readable whatever becomes of a context.
CUresult add_block(int device) {
    constexpr size_t size = slots_in_a_block * sizeof(FaultSlot);
    ContextRef context;
    RelaxedScope scope;
    CUDA_CORE_TRY(primary_context(device, context));
    CUDA_CORE_TRY(scope.enter(context));
    char* memory = os::map_memory(size, size);
    if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
    CUdeviceptr on_device = 0;
    const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    CUresult status = driver.cuMemHostRegister(memory, size, flags);
    if (!status && (status = driver.cuMemHostGetDevicePointer(&on_device, memory, 0)))
        driver.cuMemHostUnregister(memory);
    if (status) return os::unmap_memory(memory, size), status;
    std::lock_guard guard(faults.lock);
    FaultSlot* slots = reinterpret_cast<FaultSlot*>(memory);
    // The first place of a block is no slot, and that of the first block is the alarm.
    if (!fault_alarm) faults.alarm_on_device = on_device, fault_alarm = &slots->report.state;
    for (size_t i = slots_in_a_block; --i;) {
        faults.fresh.push_back(new (slots + i) FaultSlot{});
        slots[i].on_device = on_device + i * sizeof(FaultSlot);
    }
    return CUDA_SUCCESS;
}

bool is_full(const FaultSlot* slot) { return slot->report.state == FaultReport::full; }

FaultSlot* take_slot() {
    FaultSlot* slot = nullptr;
    if (faults.retired.size() > resting_slots) {
        slot = faults.retired.front();
        faults.retired.pop_front();
        if (slot->report.state == FaultReport::empty) return slot;
        faults.retired.push_back(slot);
    }
    if (faults.fresh.empty()) return nullptr;
    faults.used.push_back(slot = faults.fresh.back());
    faults.fresh.pop_back();
    return slot;
}

bool has_graph_with(const Watch& watch, const FaultSlot* slot) {
    auto is_it = [&](const Ref<Resource>& record) { return static_cast<FaultRecord&>(*record).slot == slot; };
    auto has_it = [&](const Ref<Bundle>& graph) {
        return std::any_of(graph->items.begin(), graph->items.end(), is_it);
    };
    return std::any_of(watch.graphs.begin(), watch.graphs.end(), has_it);
}

bool is_unwatched(const FaultSlot* slot) {
    auto runs_it = [&](const auto& entry) { return has_graph_with(entry.second, slot); };
    return slot->is_for_graph && std::none_of(faults.watches.begin(), faults.watches.end(), runs_it);
}

// A graph that we have not seen launched, such as one of torch's, belongs to whoever comes first on its device.
// A stream that is gone leaves its fault to the thread that used it.
bool answers_for(const Queue& queue, int device, bool is_waiting, const FaultSlot* slot) {
    if (is_unwatched(slot)) return slot->device == device;
    if (!slot->is_for_graph && slot->home == Queue()) return slot->thread == thread_serial();
    std::set<Queue> seen;
    for (std::vector<Queue> left{queue}; !left.empty();) {
        const Queue next = left.back();
        left.pop_back();
        if (!slot->is_for_graph && slot->home == next) return true;
        const auto found = faults.watches.find(next);
        if (found == faults.watches.end() || !seen.insert(next).second) continue;
        if (has_graph_with(found->second, slot)) return true;
        if (is_waiting) left.insert(left.end(), found->second.leaders.begin(), found->second.leaders.end());
    }
    return false;
}

template <class Wanted>
FaultSlot* find_full(Wanted is_wanted) {
    auto is_it = [&](const FaultSlot* slot) { return is_full(slot) && is_wanted(slot); };
    const auto found = std::find_if(faults.used.begin(), faults.used.end(), is_it);
    return found == faults.used.end() ? nullptr : *found;
}

template <class Wanted>
std::string take_first(Wanted is_wanted) {
    volatile unsigned* alarm = fault_alarm;
    if (!alarm || (gate & forked) || !*alarm) return {};
    std::unique_lock guard(faults.lock);
    FaultSlot* slot = find_full(is_wanted);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    FaultReport seen = {};
    if (slot) {
        std::memcpy(&seen, &slot->report, sizeof(seen));
        std::atomic_thread_fence(std::memory_order_seq_cst);
        slot->report.state = FaultReport::empty;
    }
    // A kernel fills its slot before it sets the alarm, so clearing first and looking second misses nothing.
    *alarm = 0;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (find_full([](const FaultSlot*) { return true; })) *alarm = 1;
    if (!slot) return {};
    const char* label = seen.label < faults.labels.size() ? faults.labels[seen.label] : "A kernel's array";
    guard.unlock();

    seen.file[sizeof(seen.file) - 1] = 0;
    const std::string index = std::to_string(seen.index), extent = std::to_string(seen.extent);
    const std::string what = seen.axis < 0 ? "has " + extent + " axes, but was asked about axis " + index
                                           : "has extent " + extent + " along axis " + std::to_string(seen.axis) +
                                                 ", but was given index " + index;
    auto listed = [](const unsigned* place) {
        return "(" + std::to_string(place[0]) + ", " + std::to_string(place[1]) + ", " + std::to_string(place[2]) + ")";
    };
    const std::string where = seen.line ? " at line " + std::to_string(seen.line) + " of " + seen.file
                                        : " at a line that this NVRTC tells only in C++20";
    return label + (" " + what) + where + ", in block " + listed(seen.block) + ", thread " + listed(seen.thread) + ".";
}

template <class Wanted>
int raise_first(Wanted is_wanted) {
    const std::string message = take_first(is_wanted);
    if (message.empty()) return 0;
    PyErr_Format(PyExc_IndexError, "%s", message.c_str());
    return -1;
}

// Boxes must not be dropped under the lock, so what `change` takes out goes into its second argument.
template <class Change>
void change_watch(const Queue& queue, Change change) {
    decltype(faults.watches) all_dropped;
    Watch dropped;
    std::lock_guard guard(faults.lock);
    if (faults.watches.size() >= most_watchers) all_dropped.swap(faults.watches);
    change(faults.watches[queue], dropped);
}

void end_watch(const Queue& queue) {
    decltype(faults.watches)::node_type dropped;
    std::lock_guard guard(faults.lock);
    dropped = faults.watches.extract(queue);
}

}  // namespace

std::atomic<volatile unsigned*> fault_alarm{nullptr};

FaultRecord::~FaultRecord() {
    std::lock_guard guard(faults.lock);
    faults.retired.push_back(slot);
}

uint64_t FaultRecord::address() const { return slot->on_device; }

CUresult new_fault_record(const ContextBox& context, const StreamBox* home, Ref<Resource>& record) {
    std::unique_lock guard(faults.lock);
    FaultSlot* slot;
    while (!(slot = take_slot())) {
        guard.unlock();
        CUDA_CORE_TRY(add_block(context.device));
        guard.lock();
    }
    slot->report.alarm = faults.alarm_on_device;
    slot->home = home ? home->queue() : Queue();
    slot->device = context.device, slot->is_for_graph = !home, slot->thread = thread_serial();
    faults.devices.insert(context.device);
    guard.unlock();
    record = new FaultRecord(slot);
    return CUDA_SUCCESS;
}

CUresult fault_slot_of(StreamBox& stream, uint64_t& address) {
    Ref<Resource> record = stream.faults.pin();
    if (!record) {
        CUDA_CORE_TRY(new_fault_record(*stream.context, &stream, record));
        stream.faults.exchange(record);
    }
    address = static_cast<FaultRecord&>(*record).address();
    return CUDA_SUCCESS;
}

// Each update of a node brings a new record, so those that only this list still holds are dropped now and then.
void add_to_graph(FaultRecord& record, Bundle& graph) {
    std::vector<Ref<Resource>> dropped;
    std::lock_guard guard(faults.lock);
    auto& items = graph.items;
    auto is_it = [&](const Ref<Resource>& known) { return known.get() == &record; };
    if (std::exchange(record.latest_graph, &graph) == &graph && std::any_of(items.begin(), items.end(), is_it)) return;
    if (items.size() >= most_watched && items.size() == items.capacity()) {
        auto is_in_use = [](const Ref<Resource>& known) {
            return !known->has_one_reference() || is_full(static_cast<FaultRecord&>(*known).slot);
        };
        const auto unused = std::stable_partition(items.begin(), items.end(), is_in_use);
        std::move(unused, items.end(), std::back_inserter(dropped));
        items.erase(unused, items.end());
        items.reserve(2 * items.size());
    }
    graph.add(&record);
}

unsigned long long fault_label(const char* text) {
    std::lock_guard guard(faults.lock);
    const auto [entry, is_new] = faults.label_numbers.try_emplace(text, faults.labels.size());
    if (is_new) faults.labels.push_back(entry->first.c_str());
    return entry->second;
}

void watch_faults(const StreamBox& stream, const Ref<Bundle>& graph) {
    change_watch(stream.queue(), [&](Watch& watch, Watch& dropped) {
        auto is_it = [&](const Ref<Bundle>& known) { return known.get() == graph.get(); };
        if (std::any_of(watch.graphs.begin(), watch.graphs.end(), is_it)) return;
        if (watch.graphs.size() >= most_watched) dropped.graphs.swap(watch.graphs);
        watch.graphs.push_back(graph);
    });
}

void follow_faults(const StreamBox& follower, const Queue& leader) {
    if (!fault_alarm) return;
    change_watch(follower.queue(), [&](Watch& watch, Watch&) {
        if (std::find(watch.leaders.begin(), watch.leaders.end(), leader) != watch.leaders.end()) return;
        if (watch.leaders.size() >= most_watched) watch.leaders.erase(watch.leaders.begin());
        watch.leaders.push_back(leader);
    });
}

void forget_faults_of(StreamBox& stream) {
    if (!fault_alarm) return;
    end_watch(stream.queue());
    if (const Ref<Resource> record = stream.faults.pin()) {
        std::lock_guard guard(faults.lock);
        static_cast<FaultRecord&>(*record).slot->home = {};
    }
}

bool has_fault_slowly(const StreamBox& stream) {
    std::lock_guard guard(faults.lock);
    return find_full(
        [&](const FaultSlot* slot) { return answers_for(stream.queue(), stream.context->device, false, slot); });
}

int raise_fault(const StreamBox& stream) {
    if (!fault_alarm) return 0;
    auto is_wanted = [&](const FaultSlot* slot) {
        return answers_for(stream.queue(), stream.context->device, true, slot);
    };
    if (raise_first(is_wanted)) return -1;
    end_watch(stream.queue());
    return 0;
}

int raise_fault(const EventBox& event) {
    return raise_first(
        [&](const FaultSlot* slot) { return answers_for(event.queue, event.context->device, true, slot); });
}

int raise_fault(const ContextBox& context) {
    if (!fault_alarm) return 0;
    if (raise_first([&](const FaultSlot* slot) { return slot->device == context.device; })) return -1;
    decltype(faults.watches) ended;
    std::lock_guard guard(faults.lock);
    for (auto next = faults.watches.begin(); next != faults.watches.end();) {
        const auto entry = next++;
        if (std::get<CUcontext>(entry->first) == context.handle) ended.insert(faults.watches.extract(entry));
    }
    return 0;
}

int raise_any_fault() {
    return raise_first([](const FaultSlot*) { return true; });
}

std::string take_unwatched_fault() { return take_first(is_unwatched); }

std::vector<int> devices_with_faults() {
    std::lock_guard guard(faults.lock);
    return {faults.devices.begin(), faults.devices.end()};
}

}  // namespace cuda_core
