// The table of entry points, what happens around every call, and the controls over that.
#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "fake.h"

namespace fake {
namespace {

struct Entry {
    void* function = nullptr;
    void* body = nullptr;
    bool replaced = false;
};

struct Failure {
    std::string name;  // Empty for any entry point.
    int skip, times;
    CUresult code;
    bool is_late;  // The call takes effect, and then fails.
};

struct State {
    std::mutex mutex;
    std::condition_variable_any changed;
    std::map<std::string, std::map<int, Entry>> entries;
    std::vector<void (*)(const char*)> hooks;
    std::vector<Failure> failures;
    std::map<std::string, int> delays;  // In milliseconds, for each entry point's next call.
    std::deque<const char*> calls;
    std::string violations;
    bool initialized = false, forked = false;
};

// Other files register during static initialization, in any order.
State& state() {
    static State& instance = *new State;
    return instance;
}

constexpr size_t call_log_limit = 20000;
thread_local const char* current_call = "the fake driver";

CUresult missing(const char* name) {
    return dispatch(
        name, [](void*) { violation(CUDA_ERROR_NOT_SUPPORTED, "the fake driver lacks this form"); }, nullptr);
}

struct Declared {
    const char* name;
    int version;
    CUresult (*placeholder)();  // Loaders expect every symbol of the driver's version to resolve.
};

// The build writes these two tables from the headers.
const std::pair<int, const char*> error_names[] = {
#include "error_names.inc"
};
const Declared declared_versions[] = {
#define DECLARED(name, version) {name, version, [] { return missing(name); }},
#include "declared_versions.inc"
};

bool works_before_init(const std::string& name) {
    return name == "cuInit" || name == "cuDriverGetVersion" || name.rfind("cuGetError", 0) == 0;
}

// Throws the failure that is due, or returns one that is to come after the call's effect.
CUresult inject_failure(const char* name) {
    for (Failure& failure : state().failures) {
        // An error's own text must stay readable while every other call fails.
        bool matches = failure.name.empty() ? !works_before_init(name) : failure.name == name;
        if (!matches || failure.times == 0 || failure.skip-- > 0) continue;
        failure.times--;
        require(failure.is_late, failure.code);
        return failure.code;
    }
    return CUDA_SUCCESS;
}

CUresult admit(const char* name) {
    State& s = state();
    if (s.calls.size() == call_log_limit) s.calls.pop_front();
    s.calls.push_back(name);
    if (!works_before_init(name)) {
        if (in_callback()) violation(CUDA_ERROR_NOT_PERMITTED, "called from a host callback");
        if (s.forked) violation(CUDA_ERROR_NOT_INITIALIZED, "called in a forked child");
        require(s.initialized, CUDA_ERROR_NOT_INITIALIZED);
    }
    if (auto delay = s.delays.empty() ? decltype(s.delays)::node_type() : s.delays.extract(name)) {
        Unlocked unlocked;
        std::this_thread::sleep_for(std::chrono::milliseconds(delay.mapped()));
    }
    CUresult late_failure = inject_failure(name);
    for (auto hook : s.hooks) hook(name);
    return late_failure;
}

const char* error_name(CUresult code) {
    for (auto [known, name] : error_names) {
        if (known == code) return name;
    }
    return nullptr;
}

// The newest form that the headers declare up to `version`. An older one would have the wrong signature.
const Declared* declared_form(const char* symbol, int version) {
    const Declared* newest = nullptr;
    for (const Declared& form : declared_versions) {
        if (!strcmp(form.name, symbol) && form.version <= version && (!newest || form.version > newest->version)) {
            newest = &form;
        }
    }
    return newest;
}

}  // namespace

Locked::Locked() { state().mutex.lock(); }
Locked::~Locked() { state().mutex.unlock(); }
Unlocked::Unlocked() { state().mutex.unlock(); }
Unlocked::~Unlocked() { state().mutex.lock(); }

void wait_until(const std::function<bool()>& ready) { state().changed.wait(state().mutex, ready); }

void wake_waiters() {
    if (!state().forked) state().changed.notify_all();
}

void report(const std::string& mistake) { state().violations += current_call + (": " + mistake) + "\n"; }

void violation(CUresult code, const std::string& mistake) {
    report(mistake);
    throw Error{code};
}

const char* keep_for_caller(std::string text) {
    thread_local std::string kept;
    return (kept = std::move(text)).c_str();
}

long long setting(const char* name, long long fallback) {
    const char* text = getenv((std::string("FAKE_CUDA_") + name).c_str());
    return text ? atoll(text) : fallback;
}

int driver_version() {
    static int version = setting("DRIVER_VERSION", CUDA_VERSION);
    return version;
}

void register_entry(const char* name, int version, void* function, void* body, bool replaces) {
    Entry& entry = state().entries[name][version];
    if (replaces ? entry.replaced : entry.body != nullptr) report(name + std::string(" is defined twice"));
    if (replaces || !entry.replaced) entry.function = function;
    if (replaces) {
        entry.replaced = true;
    } else {
        entry.body = body;
    }
}

void* body_of(const char* name, int version) { return state().entries.at(name).at(version).body; }

bool on_call(void (*hook)(const char*)) {
    state().hooks.push_back(hook);
    return true;
}

CUresult dispatch(const char* name, void (*run)(void*), void* closure) {
    Locked lock;
    const char* outer = std::exchange(current_call, name);
    CUresult result = CUDA_SUCCESS;
    try {
        result = admit(name);
        run(closure);
    } catch (const Error& error) {
        result = error.code;
    }
    current_call = outer;
    return result;
}

FAKE_ENTRY(cuInit, 2000, unsigned flags) {
    require(flags == 0);
    require(!state().forked, CUDA_ERROR_NOT_INITIALIZED);
    auto result = (CUresult)setting("INIT_RESULT", device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE);
    require(result == CUDA_SUCCESS, result);
    if (std::exchange(state().initialized, true)) return;
    pthread_atfork([] { state().mutex.lock(); }, [] { state().mutex.unlock(); },
                   [] {
                       state().forked = true;
                       state().mutex.unlock();
                   });
}

FAKE_ENTRY(cuDriverGetVersion, 2020, int* version) { put(version, driver_version()); }

FAKE_ENTRY(cuGetErrorName, 6000, CUresult code, const char** name) {
    put(name, error_name(code));
    require(*name);
}

FAKE_ENTRY(cuGetErrorString, 6000, CUresult code, const char** text) {
    put(text, error_name(code) ? "reported by the fake driver" : nullptr);
    require(*text);
}

// The CUDA runtime needs these private tables, so it cannot run over the fake.
FAKE_ENTRY(cuGetExportTable, 3000, const void**, const CUuuid*) { throw Error{CUDA_ERROR_NOT_SUPPORTED}; }

// The driver's log is always empty.
FAKE_ENTRY(cuLogsCurrent, 12090, CUlogIterator* position, unsigned) { put(position, 0); }
FAKE_ENTRY(cuLogsDumpToMemory, 12090, CUlogIterator*, char*, size_t* size, unsigned) { put(size, 0); }

}  // namespace fake

using namespace fake;

// The per-thread flag gets the same functions, so stream 0 always means the legacy stream.
FAKE_EXPORT CUresult cuGetProcAddress_v2(const char* symbol, void** function, int version, cuuint64_t,
                                         CUdriverProcAddressQueryResult* status) {
    if (!symbol || !function) return CUDA_ERROR_INVALID_VALUE;
    *function = nullptr;
    put_optional(status, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    if (version > driver_version()) return CUDA_ERROR_INVALID_VALUE;
    if (!strcmp(symbol, "cuGetProcAddress") && version >= 12000) {
        *function = (void*)cuGetProcAddress_v2;
    } else if (const Declared* form = declared_form(symbol, version)) {
        auto forms = state().entries.find(symbol);
        bool defined = forms != state().entries.end() && forms->second.count(form->version);
        *function = defined ? forms->second.at(form->version).function : (void*)form->placeholder;
    } else if (declared_form(symbol, CUDA_VERSION)) {
        put_optional(status, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    }
    if (*function) put_optional(status, CU_GET_PROC_ADDRESS_SUCCESS);
    return CUDA_SUCCESS;
}

// Loaders take these two straight from the library.
FAKE_EXPORT CUresult cuInit(unsigned flags) {
    return ((PFN_cuInit_v2000)state().entries.at("cuInit").at(2000).function)(flags);
}

FAKE_EXPORT CUresult cuDriverGetVersion(int* version) {
    return ((PFN_cuDriverGetVersion_v2020)state().entries.at("cuDriverGetVersion").at(2020).function)(version);
}

// NVRTC calls this, without checking that it exists, to reach the driver's compilation cache.
FAKE_EXPORT CUresult cuGetExportTable(const void** table, const CUuuid*) {
    *table = nullptr;
    return CUDA_ERROR_NOT_SUPPORTED;
}

FAKE_EXPORT void fake_fail(const char* name, int skip, int times, CUresult code, bool is_late) {
    Locked lock;
    state().failures.push_back({name, skip, times, code, is_late});
}

FAKE_EXPORT void fake_delay(const char* name, int milliseconds) {
    Locked lock;
    state().delays[name] = milliseconds;
}

// Returns how many of them had yet to happen.
FAKE_EXPORT int fake_clear_failures() {
    Locked lock;
    int unused = 0;
    state().delays.clear();
    for (const Failure& failure : std::exchange(state().failures, {})) unused += failure.times > 0;
    return unused;
}

FAKE_EXPORT const char* fake_calls() {
    Locked lock;
    std::string text;
    for (const char* name : state().calls) text.append(name).append("\n");
    return keep_for_caller(text);
}

FAKE_EXPORT void fake_clear_calls() {
    Locked lock;
    state().calls.clear();
}

FAKE_EXPORT const char* fake_take_violations() {
    Locked lock;
    return keep_for_caller(std::exchange(state().violations, ""));
}
