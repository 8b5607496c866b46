// Stream order. Work runs inside the call that submits it, unless it waits for a hold or for a host function.
#include <chrono>
#include <thread>

#include "fake.h"

namespace fake {

bool (*stream_hook)(Operation&) = nullptr;

namespace {

struct Queued {
    Operation operation;
    Ref<Ticket> ticket;
    bool started = false;
};

struct Callback {
    std::function<void()> call, finished;
};

auto& queues = *new std::map<Ref<Stream>, std::deque<Queued>>;  // Only streams with unfinished work.
auto& holds = *new std::multimap<uintptr_t, Ref<Ticket>>;       // By stream.
auto& callbacks = *new std::deque<Callback>;
thread_local bool is_callback_thread = false;

void advance();

void finish(Ticket& ticket) {
    auto now = std::chrono::steady_clock::now().time_since_epoch();
    ticket = {true, std::chrono::duration<double, std::milli>(now).count()};
}

// Returns whether the operation is finished.
bool try_run(Queued& item) {
    if (item.started) return item.ticket->done;
    for (const auto& ticket : item.operation.after) {
        if (!ticket->done) return false;
    }
    item.started = true;
    if (item.operation.kind == Operation::host_function) {
        run_callback([host = item.operation.host_params] { host.fn(host.userData); },
                     [ticket = item.ticket] {
                         finish(*ticket);
                         advance();
                     });
        return false;
    }
    if (item.operation.run) item.operation.run();
    finish(*item.ticket);
    return true;
}

void advance() {
    // An operation may queue more work, which the loop that is already running then finds.
    static bool advancing = false;
    if (std::exchange(advancing, true)) return;
    for (bool moved = true; std::exchange(moved, false);) {
        for (auto queue = queues.begin(); queue != queues.end();) {
            auto& items = queue->second;
            for (; !items.empty() && try_run(items.front()); moved = true) items.pop_front();
            queue = items.empty() ? queues.erase(queue) : std::next(queue);
        }
    }
    advancing = false;
    wake_waiters();
}

// A context's legacy stream and its blocking streams wait for each other.
bool implicitly_ordered(const Stream& a, const Stream& b) {
    bool blocking = !((a.flags | b.flags) & CU_STREAM_NON_BLOCKING);
    return a.context == b.context && blocking && (a.alias == 1 || b.alias == 1);
}

void serve_callbacks() {
    is_callback_thread = true;
    Locked lock;
    for (;;) {
        wait_until([] { return !callbacks.empty(); });
        Callback callback = callbacks.front();
        {
            Unlocked unlocked;
            callback.call();
        }
        callbacks.pop_front();
        if (callback.finished) callback.finished();
        wake_waiters();
    }
}

}  // namespace

bool in_callback() { return is_callback_thread; }

void run_callback(std::function<void()> callback, std::function<void()> finished) {
    static bool started = false;
    if (!std::exchange(started, true)) std::thread(serve_callbacks).detach();
    callbacks.push_back({callback, finished});
    wake_waiters();
}

bool intercepted(Operation& operation) { return stream_hook && stream_hook(operation); }

Ref<Ticket> enqueue(const Operation& operation) {
    auto ticket = std::make_shared<Ticket>();
    Queued item{operation, ticket};
    for (const auto& [other, items] : queues) {
        if (implicitly_ordered(*operation.stream, *other)) item.operation.after.push_back(other->last);
    }
    queues[operation.stream].push_back(std::move(item));
    operation.stream->last = ticket;
    advance();
    return ticket;
}

Ref<Ticket> submit(Operation operation) { return intercepted(operation) ? nullptr : enqueue(operation); }

void wait_for(const Ref<Ticket>& ticket) {
    if (ticket) wait_until([ticket] { return ticket->done; });
}

std::vector<Ref<Ticket>> pending_work(const Ref<Context>& context) {
    std::vector<Ref<Ticket>> tickets;
    for (const auto& [stream, items] : queues) {
        if (!context || stream->context == context) tickets.push_back(stream->last);
    }
    return tickets;
}

// Returns the key for fake_release, or 0 if there is no such stream.
FAKE_EXPORT uintptr_t fake_hold(CUstream handle) try {
    Locked lock;
    Operation gate{Operation::other, find_stream(handle)};
    gate.after = {holds.emplace(gate.stream->handle, std::make_shared<Ticket>())->second};
    enqueue(gate);
    return gate.stream->handle;
} catch (const Error&) {
    return 0;
}

// 0 releases every stream.
FAKE_EXPORT void fake_release(uintptr_t key) {
    Locked lock;
    auto [first, last] = key ? holds.equal_range(key) : std::pair(holds.begin(), holds.end());
    for (auto hold = first; hold != last; ++hold) finish(*hold->second);
    holds.erase(first, last);
    advance();
}

FAKE_EXPORT void fake_wait_until_idle() {
    Locked lock;
    wait_until([] { return queues.empty() && callbacks.empty(); });
}

}  // namespace fake
