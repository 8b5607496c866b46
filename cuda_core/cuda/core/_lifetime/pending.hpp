// Operations that have been checked but are not yet on their stream, as in a batch.
#pragma once

#include "release.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

class Submission;

// What such operations keep alive, and what they must be ordered with once they are queued. See `Submission`.
struct PendingUses {
    std::vector<Ref<Resource>> pinned;
    Kept kept;
    size_t kept_bytes = 0;
    std::vector<StreamRef> followers;
    std::vector<std::pair<Ref<PythonBox>, PyObject*>> written;  // An array, and the function to tell.
    bool is_counted = false, needs_last_use = false;
};

class PendingWork : public Resource {
public:
    explicit PendingWork(StreamRef stream) : stream(std::move(stream)) {}

    // Between these two, any other use of the stream finds this work and sends it first. Each fails if repeated.
    bool open();
    bool close();
    bool is_open() const { return is_open_ && !is_ending_; }

    // Sends the rest and closes. It also fails if a send on someone else's behalf has, as that lost operations too.
    // Where the driver may not be called, the next use of the stream does both.
    CUresult end();

    // Queues what is pending. If another thread is doing so, this returns when that has finished.
    CUresult send();
    bool is_pending() const { return count_ || sends_; }

    const StreamRef stream;  // Bound.

protected:
    // Sets aside the operations so far for `queue`. It is called with `lock_` held.
    virtual void take() = 0;
    virtual CUresult queue(Submission& work) = 0;

    PythonLock lock_;  // Guards `uses_` and the subclass's operations.
    PendingUses uses_;
    PythonCount count_{0};

private:
    std::recursive_mutex send_lock_;  // Nobody waits for it with the GIL.
    PythonCount sends_{0};
    std::atomic<bool> is_open_{false}, is_ending_{false};
    std::atomic<CUresult> failure_{CUDA_SUCCESS};

    friend CUresult send_pending_slowly(const ContextBox&, const StreamBox*, const PendingWork*);
};

extern std::atomic<int> open_pending_work;
CUresult send_pending_slowly(const ContextBox& context, const StreamBox* stream, const PendingWork* skipped);
bool has_pending_slowly(const StreamBox& stream);

// Sends all the work that a use of a bound stream must come after.
inline CUresult send_pending(const StreamBox& stream) {
    if (!open_pending_work.load(std::memory_order_relaxed)) return CUDA_SUCCESS;
    return send_pending_slowly(*stream.context, &stream, nullptr);
}

// Sends all the work on the context's device.
inline CUresult send_pending(const ContextBox& context) {
    if (!open_pending_work.load(std::memory_order_relaxed)) return CUDA_SUCCESS;
    return send_pending_slowly(context, nullptr, nullptr);
}

// For a release, which cannot send anything and is put off instead.
inline bool has_pending(const StreamBox& stream) {
    return open_pending_work.load(std::memory_order_relaxed) && has_pending_slowly(stream);
}

}  // namespace cuda_core
#pragma GCC visibility pop
