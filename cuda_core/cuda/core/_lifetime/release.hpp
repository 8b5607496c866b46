// Releases that have to wait: for queued work, for the end of a capture, or for an idle device.
#pragma once

#include "stream.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// The memory that a box keeps from being reused. Two boxes with one address keep the same memory.
struct Extent {
    CUdeviceptr address = 0;
    size_t size = 0;
};

using Kept = std::vector<std::pair<Ref<Resource>, Extent>>;

// Keeps `box` until an event that we recorded has completed. This is the one way in which anything outlives its work.
void release_after(const EventRef& event, Ref<Resource> box, Extent extent);

// Whether an operation that keeps `kept` may record `event` again instead of a new one. It may if that holds up little
// else, as in a loop over the same arrays. Making, querying and destroying an event costs about as much as a launch.
bool may_share(const EventBox& event, const Kept& kept);

// The event to wait for if too much memory is kept for one stream's work, or else null.
EventRef excess_backlog();

// For the few driver calls that wait until the whole device is idle, and meanwhile block every thread's launches.
void release_when_idle(size_t size, std::function<void()> call);

// Lets go of the boxes that are ready. `drain` gives up after a few that are not, so it is cheap to call often.
// Neither ever waits. `pending_event` is one that has just been recorded, and so is not worth a query.
void drain(const EventBox* pending_event = nullptr);
void drain_all();

// Makes the calls given to `release_when_idle`, if every stream that we know of is idle.
void release_if_idle();

// For an operation that may itself wait for the device. It also makes those calls if too many have piled up.
void release_before_waiting();

// Releases what is put off, cached or remembered, as far as queued work allows.
void reclaim();

}  // namespace cuda_core
#pragma GCC visibility pop
