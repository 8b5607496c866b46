// Reference-counted boxes, and the slots that Python objects keep them in.
//
// Boxes are retained, released and changed only with the GIL, so where there is one they need no locked instruction.
#pragma once

#include <atomic>
#include <cassert>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "_driver/driver.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// Guards a few plain reads and writes. Never call the driver or Python, or drop a Ref, while holding one.
class SpinLock {
public:
    void lock() {
        while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }
    void unlock() { held_.store(false, std::memory_order_release); }

private:
    std::atomic<bool> held_{false};
};

// Guards what only Python threads touch, which the GIL already does where there is one.
#ifdef Py_GIL_DISABLED
using PythonLock = SpinLock;
using PythonCount = std::atomic<int>;
#else
struct PythonLock {
    void lock() { assert(holds_gil()); }
    void unlock() {}
};
using PythonCount = int;
#endif

// A box owns one native resource and holds its parents. Its destructor runs only where calling CUDA is safe.
class Resource {
public:
    Resource() = default;
    Resource(const Resource&) = delete;
    virtual ~Resource() = default;

    // Asked when the last reference has gone.
    virtual bool ready() { return true; }

    // Arranges for a box that is not ready to be asked again. By default that happens at every later drain().
    virtual void put_off();

    // Appends the boxes that this one only gathers.
    virtual void list_items(std::vector<Resource*>&) const {}

    void retain() {
        assert(holds_gil());
        if (!immortal_) ++count_;
    }
    void release() {
        assert(holds_gil());
        if (!immortal_ && !--count_) retire();
    }
    // For registries that do not own their entries: fails if the box is already on its way out.
    bool try_retain();

    bool has_one_reference() const { return count_ == 1; }

    void make_immortal() { immortal_ = true; }
    bool is_immortal() const { return immortal_; }

    // Destroys a box to which nothing refers, or puts that off.
    void retire();

private:
    PythonCount count_{0};
    bool immortal_ = false;
};

template <class Box>
class Ref {
public:
    Ref() = default;
    Ref(Box* box) : box_(box) {
        if (box_) box_->retain();
    }
    Ref(const Ref& other) : Ref(other.box_) {}
    Ref(Ref&& other) noexcept : box_(other.detach()) {}
    template <class Derived>
    Ref(Ref<Derived> other) : box_(other.detach()) {}
    ~Ref() {
        if (box_) box_->release();
    }
    Ref& operator=(Ref other) noexcept {
        std::swap(box_, other.box_);
        return *this;
    }

    // Takes over, or gives up, a reference that is already counted.
    static Ref adopt(Box* box) {
        Ref ref;
        ref.box_ = box;
        return ref;
    }
    Box* detach() { return std::exchange(box_, nullptr); }

    void reset(Box* box = nullptr) { *this = Ref(box); }
    Box* get() const { return box_; }
    Box* operator->() const { return box_; }
    Box& operator*() const { return *box_; }
    explicit operator bool() const { return box_; }

private:
    Box* box_ = nullptr;
};

// Where a Python object keeps its box. A call pins a copy, so close() on another thread cannot pull it away.
template <class Box>
class Slot {
public:
    Ref<Box> pin() {
        std::lock_guard guard(lock_);
        return ref_;
    }
    Ref<Box> exchange(Ref<Box> other) {
        std::lock_guard guard(lock_);
        std::swap(ref_, other);
        return other;
    }
    void reset(Box* box = nullptr) { exchange(box); }
    bool empty() {
        std::lock_guard guard(lock_);
        return !ref_;
    }

private:
    PythonLock lock_;
    Ref<Box> ref_;
};

// Keeps a Python object alive for native code.
struct PythonBox : Resource {
    explicit PythonBox(PyObject* object) : object(Py_NewRef(object)) {}
    ~PythonBox() override;
    PyObject* const object;
};

// Keeps several boxes alive as one.
struct Bundle : Resource {
    void add(Resource* item) { items.emplace_back(item); }
    void list_items(std::vector<Resource*>& list) const override {
        for (const Ref<Resource>& item : items) list.push_back(item.get());
    }
    std::vector<Ref<Resource>> items;
};

// For a thread without the GIL: has another destroy a box to which nothing refers.
void retire_later(Resource* box);

// The calling thread's own box of this type.
template <class Box>
Box& of_this_thread() {
    thread_local struct Holder {
        ~Holder() { retire_later(box); }
        Box* box = new Box;
    } holder;
    return *holder.box;
}

// For destructors: turns a failure into a CUDAWarning.
void report(CUresult status, const char* what);

}  // namespace cuda_core
#pragma GCC visibility pop
