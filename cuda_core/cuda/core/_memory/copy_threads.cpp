#include "copy_threads.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

#include "_driver/os.hpp"

namespace cuda_core {

int CopyThreads::wake(int count) {
    while (started_ < count && os::start_thread("cuda.core copy", [this, rank = started_] { work(rank); })) ++started_;
    count = std::min(count, started_);
    {
        std::lock_guard guard(lock_);
        awake_ = count;
    }
    signal_.notify_all();
    return count;
}

void CopyThreads::rest() { awake_ = 0; }

void CopyThreads::hand_out(const HostCopy& copy) {
    pieces_[handed_out_ % capacity].copy = copy;
    ++handed_out_;
}

bool CopyThreads::collect() {
    Piece& piece = pieces_[collected_ % capacity];
    if (!piece.is_done) return false;
    piece.is_done = false;
    ++collected_;
    return true;
}

bool CopyThreads::help() {
    uint64_t next = claimed_;
    if (next >= handed_out_ || !claimed_.compare_exchange_strong(next, next + 1)) return false;
    Piece& piece = pieces_[next % capacity];
    const HostCopy& copy = piece.copy;
    copy.spacing.for_each_run(copy.offset, copy.size, [&](size_t place, size_t before, size_t length) {
        char *in_array = copy.array + place, *in_slot = copy.slot + before;
        std::memcpy(copy.is_to_slot ? in_slot : in_array, copy.is_to_slot ? in_array : in_slot, length);
    });
    piece.is_done = true;
    return true;
}

// Waking a thread takes about as long as copying a piece, so during a copy the threads spin between pieces.
void CopyThreads::work(int rank) {
    for (;;) {
        {
            std::unique_lock guard(lock_);
            signal_.wait(guard, [&] { return rank < awake_; });
        }
        for (os::Backoff backoff; rank < awake_;) help() ? backoff.reset() : backoff.pause();
    }
}

}  // namespace cuda_core
