#include "pending.hpp"

#include <algorithm>

#include "submission.hpp"

namespace cuda_core {
namespace {

auto& all_open = *new std::vector<Ref<PendingWork>>;
PythonLock open_lock;

// The default streams wait for every blocking stream, and those for them.
bool must_precede(const PendingWork& work, const ContextBox& context, const StreamBox* stream) {
    const StreamBox& own = *work.stream;
    if (!work.is_pending() || own.context->device != context.device) return false;
    return !stream || own.handle == stream->handle || own.is_default() || stream->is_default();
}

}  // namespace

std::atomic<int> open_pending_work{0};

bool PendingWork::open() {
    if (is_open_.exchange(true)) return false;
    std::lock_guard guard(open_lock);
    all_open.emplace_back(this);
    ++open_pending_work;
    return true;
}

// The caller holds a reference, so the last one is not dropped under the lock.
bool PendingWork::close() {
    if (!is_open_.exchange(false)) return false;
    std::lock_guard guard(open_lock);
    all_open.erase(std::find_if(all_open.begin(), all_open.end(), [&](auto& work) { return work.get() == this; }));
    --open_pending_work;
    return true;
}

CUresult PendingWork::end() {
    if (!may_call_driver() && is_pending()) return is_ending_ = true, CUDA_SUCCESS;
    CUresult status = send();
    close();
    if (!status) status = send();  // For what another thread added meanwhile.
    const CUresult earlier = failure_.exchange(CUDA_SUCCESS);
    return status ? status : earlier;
}

CUresult PendingWork::send() {
    if (!is_pending()) return CUDA_SUCCESS;
    if (!may_call_driver()) return driver.cuLaunchKernelEx.admit();
    Submission work;  // It is declared first, so that what it holds is released without the lock.
    std::unique_lock sending(send_lock_, std::try_to_lock);
    if (!sending) without_gil([&] { return sending.lock(), 0; });
    if (!count_) return CUDA_SUCCESS;
    PendingUses uses;
    {
        std::lock_guard guard(lock_);
        std::swap(uses, uses_);
        take();
        count_ = 0;
        ++sends_;
    }
    CUresult status = work.begin_sending(stream, std::move(uses));
    if (!status) status = queue(work);
    const CUresult finished = work.finish();
    --sends_;
    return status ? status : finished;
}

CUresult send_pending_slowly(const ContextBox& context, const StreamBox* stream, const PendingWork* skipped) {
    std::vector<Ref<PendingWork>> due;
    {
        std::lock_guard guard(open_lock);
        for (const Ref<PendingWork>& work : all_open) {
            if (work.get() != skipped && must_precede(*work, context, stream)) due.push_back(work);
        }
    }
    for (const Ref<PendingWork>& work : due) {
        const CUresult status = work->send();
        if (status && may_call_driver()) work->failure_ = status;
        if (!work->is_pending() && work->is_ending_.exchange(false)) work->close();
        CUDA_CORE_TRY(status);
    }
    return CUDA_SUCCESS;
}

bool has_pending_slowly(const StreamBox& stream) {
    std::lock_guard guard(open_lock);
    auto is_due = [&](const Ref<PendingWork>& work) { return must_precede(*work, *stream.context, &stream); };
    return std::any_of(all_open.begin(), all_open.end(), is_due);
}

}  // namespace cuda_core
