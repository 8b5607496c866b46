// A stand-in for libcuda.so.1. Every .cpp in this folder is compiled in and registers its own entry points.
//
// One lock covers every entry point and control, so the code behind this header needs no other. State that has a
// destructor is leaked (`auto& x = *new X`), because daemon threads keep calling while the process exits.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace fake {

template <class T>
using Ref = std::shared_ptr<T>;

// ---- Errors (entry.cpp)

struct Error {
    CUresult code;
};

// Leaves the entry point with `code`.
inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) throw Error{code};
}

// Records a mistake of the caller's, which fails the running test even where the caller hides the error.
void report(const std::string& mistake);
[[noreturn]] void violation(CUresult code, const std::string& mistake);

// Writes a result that the caller must ask for, or one that it may leave out.
template <class T, class V>
void put(T* out, V value) {
    require(out);
    *out = (T)value;
}

template <class T, class V>
void put_optional(T* out, V value) {
    if (out) *out = (T)value;
}

// ---- Entry points (entry.cpp)

// FAKE_ENTRY(cuStreamQuery, 2000, CUstream stream) { ... } serves PFN_cuStreamQuery_v2000. Returning means success.
// FAKE_REPLACE wins over another file's FAKE_ENTRY, whose body stays callable: FAKE_BODY(cuStreamQuery, 2000)(stream).
#define FAKE_ENTRY(name, version, ...) \
    FAKE_DEFINE(#name, version, PFN_##name##_v##version, entry_##name##_##version, false, __VA_ARGS__)
#define FAKE_REPLACE(name, version, ...) \
    FAKE_DEFINE(#name, version, PFN_##name##_v##version, replacement_##name##_##version, true, __VA_ARGS__)
#define FAKE_BODY(name, version) ((fake::Signature<PFN_##name##_v##version>::Body)fake::body_of(#name, version))
#define FAKE_DEFINE(text, version, Pfn, body, replaces, ...)                                      \
    static void body(__VA_ARGS__);                                                                \
    static const bool body##_served = fake::Signature<Pfn>::serve<body>(text, version, replaces); \
    static void body(__VA_ARGS__)

// A function for the tests, called through ctypes. Start it with `Locked lock;`.
#define FAKE_EXPORT extern "C" __attribute__((visibility("default")))
// Text for a control to return, valid until this thread's next one.
const char* keep_for_caller(std::string text);

void register_entry(const char* name, int version, void* function, void* body, bool replaces);
void* body_of(const char* name, int version);
CUresult dispatch(const char* name, void (*run)(void*), void* closure);

template <class Pfn>
struct Signature;

template <class... Args>
struct Signature<CUresult (*)(Args...)> {
    using Body = void (*)(Args...);

    template <Body body>
    static bool serve(const char* name, int version, bool replaces) {
        static const char* own_name = name;
        CUresult (*function)(Args...) = [](Args... args) {
            auto run = [&] { body(args...); };
            return dispatch(own_name, [](void* closure) { (*(decltype(run)*)closure)(); }, &run);
        };
        register_entry(name, version, (void*)function, (void*)body, replaces);
        return true;
    }
};

// Adds a check that runs before every entry point and may throw. Use as `static bool hooked = on_call(...);`.
bool on_call(void (*hook)(const char* name));

struct Locked {
    Locked();
    ~Locked();
};

// Drops the lock for a scope: needed around any call into the caller's code, which may wait for the GIL.
struct Unlocked {
    Unlocked();
    ~Unlocked();
};

// Blocks, without the lock, until `ready()` holds. It is tried again after each wake_waiters().
void wait_until(const std::function<bool()>& ready);
void wake_waiters();

// The integer in the environment variable FAKE_CUDA_<name>, or `fallback`.
long long setting(const char* name, long long fallback);
int driver_version();

// ---- Handles and the ledger (ledger.cpp)

// Subclasses name themselves for the ledger: `static constexpr const char* kind = "stream";`.
struct Object {
    virtual ~Object() = default;
    uintptr_t handle = 0;
};

// `counted` is false for what the caller need not destroy: default pools, a library's kernels, a graph's nodes.
void add_object(const Ref<Object>& object, const char* kind, bool counted);
Ref<Object> object_at(uintptr_t handle);
[[noreturn]] void bad_handle(uintptr_t handle, const char* kind);
// The handle becomes stale; the object lives on for whoever holds a Ref.
void destroy(const Object& object);

template <class T>
Ref<T> create(bool counted = true) {
    auto object = std::make_shared<T>();
    add_object(object, T::kind, counted);
    return object;
}

// Null, unless `handle` is a live T.
template <class T, class Handle>
Ref<T> try_find(Handle handle) {
    return std::dynamic_pointer_cast<T>(object_at((uintptr_t)handle));
}

// A stale or mistyped handle is a violation.
template <class T, class Handle>
Ref<T> find(Handle handle) {
    auto object = try_find<T>(handle);
    if (!object) bad_handle((uintptr_t)handle, T::kind);
    return object;
}

// ---- Devices (device.cpp) and contexts (context.cpp)

int device_count();
void check_device(CUdevice device);
int attribute(CUdevice_attribute which, CUdevice device);
// Adds to or changes the table of every device. Use as `static bool set = default_attribute(...);`.
bool default_attribute(CUdevice_attribute which, int value);

struct Stream;

struct Context : Object {
    static constexpr const char* kind = "context";
    CUdevice device = 0;
    unsigned flags = 0;
    CUgreenCtx green = nullptr;
    Ref<Stream> legacy_stream;
    std::map<uintptr_t, bool> peers;
    std::map<CUlimit, size_t> limits;
};

// Having none is a violation.
Ref<Context> current_context();
Ref<Context> current_context_or_null();

// ---- Memory (memory.cpp, pool.cpp, copy.cpp)

struct Pool : Object {
    static constexpr const char* kind = "pool";
    CUmemPoolProps props{};
    bool is_default = false;
    std::map<int, uint64_t> attributes;
    std::map<int, CUmemAccess_flags> access;  // By device.
};

// Addresses that copies, memsets and pointer queries know. They are real, writable host addresses.
struct Range {
    CUdeviceptr base = 0;
    size_t size = 0;
    CUmemorytype type = CU_MEMORYTYPE_DEVICE;  // HOST for pinned memory.
    CUdevice device = 0;
    bool managed = false;
    Ref<Context> context;
    Ref<Pool> pool;
    CUdeviceptr shift = 0;     // From an address of registered memory to the device's address for it.
    uintptr_t allocation = 0;  // Its handle in the ledger, where allocate() made it.
};

// For memory that the caller maps itself.
void add_range(const Range& range);
void remove_range(CUdeviceptr base);
Range* range_at(CUdeviceptr address);
// Gives `range` zeroed pages at a fresh address, within the device's capacity, and adds it. release() undoes that.
CUdeviceptr allocate(Range range, bool counted = true);
void release(CUdeviceptr base);
// Takes an allocation out of the ledger, which makes a second free a violation. Its pages stay until release().
Range retire(CUdeviceptr base);
bool was_released(CUdeviceptr address);
// Counts bytes against a device's capacity, or gives them back when negative. Throws when they do not fit.
void charge(CUdevice device, long long bytes);

// Copies ask this for the storage behind a CUarray.
struct Pitched {
    CUdeviceptr base;
    size_t pitch, height;
};
extern Pitched (*array_storage)(CUarray array);

// ---- Kernels (image.cpp, library.cpp, launch.cpp)

struct Parameter {
    size_t offset, size;
};

struct KernelImage {
    std::vector<Parameter> parameters;
    std::map<int, int> attributes;  // By CUfunction_attribute.
};

struct Image {
    std::map<std::string, KernelImage> kernels;
    std::map<std::string, std::string> globals;  // Initial bytes.
};

// Reads a cubin, PTX, or a fatbin that holds either uncompressed.
Image parse_image(const void* data);

struct Kernel : Object {
    static constexpr const char* kind = "kernel";
    std::string name;
    KernelImage image;
    uintptr_t library = 0;
    std::map<CUdevice, std::map<int, int>> changed_attributes;

    int attribute(CUfunction_attribute which, CUdevice device);
};

// Takes a CUkernel or a CUfunction. A function from another context than `context`, if given, is a violation.
Ref<Kernel> find_kernel(CUfunction handle, const Ref<Context>& context = nullptr);
int blocks_per_multiprocessor(Kernel& kernel, CUdevice device, int threads, size_t dynamic_shared);

struct Launch {
    CUfunction function = nullptr;
    Ref<Kernel> kernel;
    CUlaunchConfig config{};  // Its attrs are null: see `attributes`.
    std::vector<CUlaunchAttribute> attributes;
    std::vector<std::string> arguments;  // Each parameter's bytes.
};

// Checks a launch as the driver does, and copies its arguments.
Launch prepare_launch(const CUlaunchConfig& config, CUfunction function, void** parameters, void** extra,
                      const Ref<Context>& context);
// Makes it the last launch that the tests see.
void record_launch(const Launch& launch, const Stream& stream);

// ---- Streams (queue.cpp, stream.cpp, event.cpp)

// The completion of one operation.
struct Ticket {
    bool done = false;
    double milliseconds = 0;
};

struct Event : Object {
    static constexpr const char* kind = "event";
    Ref<Context> context;
    unsigned flags = 0;
    Ref<Ticket> recorded;
};

struct Operation {
    enum Kind {
        kernel,
        copy,
        memset,
        record_event,
        wait_event,
        host_function,
        allocate,
        free,
        other,
        // These are only shown to the hook, never queued. The last three have no stream.
        synchronize_stream,
        query_stream,
        destroy_stream,
        synchronize_context,
        synchronize_event,
        query_event,
    };

    Kind kind = other;
    Ref<Stream> stream;
    std::function<void()> run;       // Its effect, under the lock. May be empty, and may be run many times.
    std::vector<Ref<Ticket>> after;  // What it waits for, apart from its stream.

    // What was asked for, by kind.
    Launch launch;
    CUDA_MEMCPY3D copy_params{};
    CUDA_MEMSET_NODE_PARAMS memset_params{};
    CUDA_HOST_NODE_PARAMS host_params{};
    Ref<Event> event;
    unsigned event_flags = 0;
    Ref<Context> context;     // synchronize_context
    Ref<Pool> pool;           // allocate
    size_t size = 0;          // allocate
    CUdeviceptr address = 0;  // free; for allocate, a hook that takes the operation sets it
};

struct Stream : Object {
    static constexpr const char* kind = "stream";
    Ref<Context> context;
    unsigned flags = 0;
    int priority = 0;
    uintptr_t alias = 0;  // 1 for a legacy stream, 2 for a per-thread stream.
    Ref<Ticket> last;     // Of the newest operation.
};

Ref<Stream> create_stream(const Ref<Context>& context, unsigned flags, int priority, bool counted = true);
// Also resolves the default streams, in the current context.
Ref<Stream> find_stream(CUstream handle);
CUstreamCaptureMode& thread_capture_mode();

// Every stream operation is first shown to this hook, which may throw, or return true to take it (as a capture does).
extern bool (*stream_hook)(Operation& operation);
bool intercepted(Operation& operation);
// Queues past the hook. The operation runs at once, unless it is a host function or has to wait.
Ref<Ticket> enqueue(const Operation& operation);
// enqueue(), unless intercepted(): then null.
Ref<Ticket> submit(Operation operation);
void wait_for(const Ref<Ticket>& ticket);
// The newest unfinished ticket of each stream in `context`, or in every context if that is null.
std::vector<Ref<Ticket>> pending_work(const Ref<Context>& context);

// Checked operations that are not yet submitted. The stream may be null.
Operation copy_operation(const CUDA_MEMCPY3D& params, const Ref<Stream>& stream);
Operation copy_operation(CUdeviceptr to, CUdeviceptr from, size_t size, const Ref<Stream>& stream);
Operation memset_operation(const CUDA_MEMSET_NODE_PARAMS& params, const Ref<Stream>& stream);

// Runs `callback` on the driver's own thread, where any CUDA call is a violation; then `finished`, under the lock.
void run_callback(std::function<void()> callback, std::function<void()> finished = nullptr);
bool in_callback();

}  // namespace fake
