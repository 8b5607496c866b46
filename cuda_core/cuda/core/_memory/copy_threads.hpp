// Native threads that copy pieces of host memory. They never call the driver or Python.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "spacing.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// Part of a copy between an array and a slot of the ring, which holds it without gaps.
struct HostCopy {
    char *array, *slot;
    Spacing spacing;
    size_t offset, size;
    bool is_to_slot;
};

// One thread at a time, the leader, hands out pieces and collects them in the same order.
class CopyThreads {
public:
    static constexpr size_t capacity = 16;  // Pieces that may be handed out and not yet collected.

    // Lets `count` threads work, starting any that are missing. Returns how many there are.
    int wake(int count);
    // Lets the threads sleep. Every piece must have been collected.
    void rest();

    void hand_out(const HostCopy& copy);
    // Whether the oldest piece that has not been collected is done. If so, it now counts as collected.
    bool collect();
    // Copies one piece on the calling thread, if any is waiting.
    bool help();

private:
    struct alignas(64) Piece {
        HostCopy copy;
        std::atomic<bool> is_done{false};
    };
    void work(int rank);

    Piece pieces_[capacity];
    alignas(64) std::atomic<uint64_t> handed_out_{0};
    alignas(64) std::atomic<uint64_t> claimed_{0};
    uint64_t collected_ = 0;  // This and the next are the leader's own.
    int started_ = 0;

    std::mutex lock_;  // Held to raise `awake_`, so that no thread misses the signal.
    std::condition_variable signal_;
    std::atomic<int> awake_{0};  // The threads of a lower rank look for pieces, and the others sleep.
};

}  // namespace cuda_core
#pragma GCC visibility pop
