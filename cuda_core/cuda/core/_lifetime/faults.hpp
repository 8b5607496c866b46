// Bounds errors: how the record that a kernel leaves becomes an IndexError for whoever waits for that kernel.
//
// Each `cuda_core::Array` argument points to a slot in pinned host memory. A stream has one for its own launches, and
// a capture or a graph node has another. A kernel that fills a slot also sets one shared alarm, so until then a launch
// or a wait has only that to read.
#pragma once

#include "stream.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

struct FaultSlot;

// Keeps a slot from being given to another stream or graph.
struct FaultRecord : Resource {
    explicit FaultRecord(FaultSlot* slot) : slot(slot) {}
    ~FaultRecord() override;
    uint64_t address() const;  // Of the slot, for a kernel.
    FaultSlot* const slot;
    const Bundle* latest_graph = nullptr;  // Only compared, so that a graph's list has the record once.
};

// `home` is the stream whose launches use the record, or null for a graph's.
CUresult new_fault_record(const ContextBox& context, const StreamBox* home, Ref<Resource>& record);
CUresult fault_slot_of(StreamBox& stream, uint64_t& address);
void add_to_graph(FaultRecord& record, Bundle& graph);

// A number that stands for the words that name a kernel's argument, for as long as the process lives.
unsigned long long fault_label(const char* text);

// Until the next wait for a stream, it also answers for a graph launched on it, and for a stream that it waits for.
void watch_faults(const StreamBox& stream, const Ref<Bundle>& graph);
void follow_faults(const StreamBox& follower, const EventBox::Queue& leader);
// For a stream whose handle is about to be free for another.
void forget_faults_of(StreamBox& stream);

extern std::atomic<volatile unsigned*> fault_alarm;  // Null until the first slot is made.
bool has_fault_slowly(const StreamBox& stream);

// Whether a launch on a bound stream has to be refused.
inline bool has_fault(const StreamBox& stream) {
    const volatile unsigned* alarm = fault_alarm.load(std::memory_order_acquire);
    return alarm && *alarm && has_fault_slowly(stream);
}

// For the end of a wait. Each returns -1 with an IndexError set if it has found a fault, which it reports only once.
int raise_fault(const StreamBox& stream);
int raise_fault(const EventBox& event);
int raise_fault(const ContextBox& context);
int raise_any_fault();

// The words for a fault of a graph or an operator that no stream of ours has launched, or nothing. It needs no GIL.
std::string take_unwatched_fault();

// The devices whose kernels have been given a slot.
std::vector<int> devices_with_faults();

}  // namespace cuda_core
#pragma GCC visibility pop
