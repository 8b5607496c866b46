// Guards that keep one thread's calls from spoiling, or crashing in, another thread's capture.
#pragma once

#include "context.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// The captures that we have begun and not yet ended.
void note_capture(int device, int change);
extern std::atomic<int> all_captures;
inline bool any_capture() { return all_captures.load(std::memory_order_relaxed); }
bool any_capture(int device);

// A release may act on any thread's stream. While this is on, none of our captures begins, so a stream that is found
// not to be capturing stays so.
class CaptureBlocker {
public:
    CaptureBlocker() = default;
    CaptureBlocker(const CaptureBlocker&) = delete;
    ~CaptureBlocker() { end(); }

    // Fails, without waiting, while a capture is beginning.
    bool begin();
    void end();

private:
    bool is_on_ = false;
};

// Held while a capture begins. It allows no new blocker.
class CaptureStart {
public:
    CaptureStart();
    CaptureStart(const CaptureStart&) = delete;
    ~CaptureStart();

    // Waits for the blockers that are on. A blocker's thread may be running Python code that waits for this thread, so
    // after some seconds this refuses instead.
    CUresult wait();
};

// The driver crashes if a capture ends under another thread's call on its stream. Such calls therefore share a lock,
// which the end of a capture takes for itself. A thread that holds the lock in either way can take it again in either.
class CaptureLock {
public:
    CaptureLock() = default;
    CaptureLock(const CaptureLock&) = delete;
    ~CaptureLock() { unlock(); }

    void share() {
        if (any_capture() && mode_ == none) wait_to_share();
    }
    // Refuses if another thread keeps its share: at once unless `may_wait`, and otherwise after some seconds.
    CUresult lock_to_end(bool may_wait);
    void unlock() {
        if (mode_ != none) give_up();
    }

private:
    void wait_to_share();
    void give_up();

    enum { none, shared, exclusive } mode_ = none;
};

struct SharedCaptureLock : CaptureLock {
    SharedCaptureLock() { share(); }
};

}  // namespace cuda_core
#pragma GCC visibility pop
