# The C++ boxes as Cython sees them. Each header documents its own.

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libcpp cimport bool
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

cimport cuda_h as cu


cdef extern from "_lifetime/resource.hpp" namespace "cuda_core" nogil:
    cdef cppclass Resource:
        void make_immortal()

    cdef cppclass Ref[Box]:
        Ref()
        Ref(Box*)
        Box* get()
        void reset()
        void reset(Box*)

    cdef cppclass Slot[Box]:
        Ref[Box] pin()
        Ref[Box] exchange(Ref[Box])
        void reset()
        void reset(Box*)
        bool empty()

    cdef cppclass PythonBox(Resource):
        PythonBox(object)
        PyObject* object

    cdef cppclass Bundle(Resource):
        void add(Resource*)

    void report(cu.CUresult, const char*)
    bool is_exiting()
    bool may_call_driver()

ctypedef Ref[Resource] ResourceRef


cdef extern from "_lifetime/context.hpp" namespace "cuda_core" nogil:
    cdef cppclass ContextBox(Resource):
        ContextBox(cu.CUcontext, int device, cu.CUgreenCtx)
        cu.CUcontext handle
        int device
        cu.CUgreenCtx green

    ctypedef Ref[ContextBox] ContextRef

    cdef cppclass ContextScope:
        cu.CUresult enter(ContextRef&)

    cdef cppclass KeptContext:
        void begin()

    cdef cppclass RelaxedCapture:
        void enter()

    cdef cppclass RelaxedScope:
        cu.CUresult enter(ContextRef&)

    cu.CUresult primary_context(int device, ContextRef&)
    vector[ContextRef] started_primary_contexts()
    cu.CUresult current_context(ContextRef&)
    cu.CUresult device_context(int device, ContextRef&)
    void choose_context(ContextRef&)


cdef extern from "_lifetime/capture.hpp" namespace "cuda_core" nogil:
    bool any_capture()
    bool any_capture(int device)


cdef extern from "_lifetime/stream.hpp" namespace "cuda_core" nogil:
    cdef cppclass Queue "cuda_core::EventBox::Queue":
        pass

    cdef cppclass EventBox(Resource):
        EventBox(cu.CUevent, ContextRef, unsigned flags)
        cu.CUevent handle
        ContextRef context
        unsigned flags
        Queue queue
        atomic[bool] needs_sync, is_shared

    ctypedef Ref[EventBox] EventRef

    cdef cppclass StreamBox(Resource):
        cu.CUstream handle
        ContextRef context
        int default_device
        Queue queue()
        bool is_default()
        bool is_capturing()
        atomic[bool] needs_sync, is_shared
        void note_printing()
        void share()
        cu.CUresult record(EventRef&)
        cu.CUresult record(EventBox&)
        cu.CUresult wait(EventBox&)
        cu.CUresult wait(StreamBox&)
        cu.CUresult wait_again(StreamBox&)

    ctypedef Ref[StreamBox] StreamRef

    cdef cppclass OpenStream(Resource):
        OpenStream(StreamRef)

    cu.CUresult create_event(const ContextRef&, unsigned flags, EventRef&)
    cu.CUresult create_stream(ContextRef&, unsigned flags, int priority, StreamRef&)
    cu.CUresult borrow_stream(cu.CUstream, PyObject* owner, StreamRef&)
    bool is_own_stream(cu.CUstream)
    StreamRef unbound_stream(cu.CUstream, int default_device)
    StreamRef default_stream(cu.CUstream, ContextRef&)
    cu.CUresult bind "cuda_core::bind"(StreamRef&)
    atomic[bool]* device_has_work
    atomic[bool] any_shared_stream


cdef extern from "_lifetime/faults.hpp" namespace "cuda_core":
    unsigned long long fault_label(const char* text)
    void follow_faults(StreamBox& follower, const Queue& leader)
    bool has_fault(StreamBox&)
    int raise_fault(StreamBox&) except -1
    int raise_fault(EventBox&) except -1
    int raise_fault(ContextBox&) except -1
    int raise_any_fault() except -1
    vector[int] devices_with_faults()


cdef extern from "_lifetime/pending.hpp" namespace "cuda_core" nogil:
    cdef cppclass PendingWork(Resource):
        StreamRef stream
        bool open()
        bool is_open()
        cu.CUresult end()

    atomic[int] open_pending_work
    cu.CUresult send_pending(StreamBox&)
    cu.CUresult send_pending(ContextBox&)


cdef extern from "_lifetime/release.hpp" namespace "cuda_core" nogil:
    EventRef excess_backlog()
    void drain()
    void drain_all()
    void release_if_idle()
    void release_before_waiting()
    void reclaim()


cdef extern from "_lifetime/tracked.hpp" namespace "cuda_core" nogil:
    cdef enum Order "cuda_core::Tracked::Order":
        IN_STREAM "cuda_core::Tracked::in_stream"
        AFTER_WORK "cuda_core::Tracked::after_work"

    cdef cppclass Consumers "cuda_core::Tracked::Consumers":
        unsigned libraries
        int device

    cdef cppclass Tracked(Resource):
        ResourceRef owner
        StreamRef free_stream()
        void set_free_stream(StreamRef)
        void keep_for(StreamBox&)
        void keep_for(ContextRef)
        void keep_for_work(Resource*)
        cu.CUresult order_before(StreamBox& follower)
        void begin_export(ContextRef&, unsigned consumers)
        void end_export()
        Consumers consumers()

    ctypedef Ref[Tracked] TrackedRef


cdef extern from "_lifetime/memory.hpp" namespace "cuda_core" nogil:
    cdef cppclass Placement:
        bool is_known
        bool is_host
        bool is_managed
        int device
        cu.CUdeviceptr on_device

    cu.CUresult locate(cu.CUdeviceptr, Placement&)
    bool is_reachable(cu.CUdeviceptr, Placement&, int device)

    cdef cppclass MemoryBox(Tracked):
        MemoryBox(cu.CUdeviceptr, size_t, Order)
        MemoryBox(cu.CUdeviceptr, size_t, Order, StreamRef free_stream)
        cu.CUdeviceptr address
        size_t size
        atomic[int] reachable_from

    ctypedef Ref[MemoryBox] MemoryRef


cdef extern from "_lifetime/memory.hpp" namespace "cuda_core":
    cdef cppclass PythonMemory(MemoryBox):
        PythonMemory(cu.CUdeviceptr, size_t, StreamRef, object resource, void (*)(object, MemoryBox*) noexcept)


cdef extern from "_lifetime/submission.hpp" namespace "cuda_core" nogil:
    cdef cppclass Submission:
        StreamRef stream
        ContextBox* context
        cu.CUstream handle
        bool is_capturing, is_in_libraries_graph
        unsigned ordered_libraries, libraries_on_stream
        cu.CUresult begin(StreamRef)
        cu.CUresult begin_bare(StreamRef)
        cu.CUresult enter()
        cu.CUresult enter_again()
        PendingWork* pending
        cu.CUresult begin_pending(PendingWork&)
        cu.CUresult stop_pending()
        cu.CUresult begin_node(ContextRef&)
        Ref[Bundle] take()
        int use(MemoryRef) except -1
        int use_tracked "use"(TrackedRef) except -1
        void hold(Resource*)
        void keep(Resource*)
        void keep(Resource*, cu.CUdeviceptr, size_t)
        void note_written(PyObject* array, PyObject* notify)
        cu.CUresult fault_slot(uint64_t& address)
        cu.CUresult follow(Tracked&)
        bool is_on(cu.CUstream, int device)
        cu.CUresult order_with(cu.CUstream, int device)
        cu.CUresult finish()
        cu.CUresult finish_before_wait()
        void abandon()

    int raise_fault(Submission&) except -1
    cu.CUresult attach(cu.CUgraph, Resource*, cu.CUuserObject*)
    int join_graph(Resource*, const TrackedRef& launches, Bundle& faults, PyObject* objects) except -1


cdef extern from "_lifetime/libraries.hpp" namespace "cuda_core":
    cdef struct LibraryHooks:
        int (*order_with)(Submission*, unsigned libraries, int device) except -1
        void (*list_streams)(int device, vector[cu.CUstream]*) noexcept

    LibraryHooks library_hooks


cdef extern from "_lifetime/callback.hpp" namespace "cuda_core" nogil:
    cdef cppclass CallbackBox(PythonBox):
        CallbackBox(object, cu.CUhostFn, void* data)
        cu.CUhostFn function
        void* data
        cu.CUresult queue(cu.CUstream)

    void run_callback "cuda_core::CallbackBox::run"(void*) noexcept
