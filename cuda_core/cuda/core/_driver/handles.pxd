# The C++ boxes as Cython sees them. Each header documents its own.

from cpython.object cimport PyObject
from libcpp cimport bool
from libcpp.atomic cimport atomic

cimport cuda_h as cu


cdef extern from "_driver/resource.hpp" namespace "cuda_core" nogil:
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

    void drain()
    void drain_all()
    void report(cu.CUresult, const char*)
    bool is_exiting()
    bool may_call_driver()

ctypedef Ref[Resource] ResourceRef


cdef extern from "_driver/context.hpp" namespace "cuda_core" nogil:
    cdef cppclass ContextBox(Resource):
        ContextBox(cu.CUcontext, int device, cu.CUgreenCtx)
        cu.CUcontext handle
        int device
        cu.CUgreenCtx green

    ctypedef Ref[ContextBox] ContextRef

    cdef cppclass ContextScope:
        cu.CUresult enter(ContextRef&)

    cdef cppclass RelaxedCapture:
        void enter()

    cdef cppclass RelaxedScope:
        cu.CUresult enter(ContextRef&)

    cu.CUresult primary_context(int device, ContextRef&)
    cu.CUresult current_context(ContextRef&)
    cu.CUresult device_context(int device, ContextRef&)
    void choose_context(ContextRef&)
    bool any_capture()
    bool any_capture(int device)


cdef extern from "_driver/stream.hpp" namespace "cuda_core" nogil:
    cdef cppclass EventBox(Resource):
        EventBox(cu.CUevent, ContextRef, unsigned flags)
        cu.CUevent handle
        ContextRef context
        unsigned flags

    ctypedef Ref[EventBox] EventRef

    cdef cppclass StreamBox(Resource):
        cu.CUstream handle
        ContextRef context
        int default_device
        bool is_default()
        bool is_capturing()
        void note_launch()
        cu.CUresult record(EventRef&)
        cu.CUresult record(EventBox&)
        cu.CUresult wait(EventBox&)
        cu.CUresult wait(StreamBox&)

    ctypedef Ref[StreamBox] StreamRef

    cu.CUresult create_event(const ContextRef&, unsigned flags, EventRef&)
    cu.CUresult create_stream(ContextRef&, unsigned flags, int priority, StreamRef&)
    cu.CUresult borrow_stream(cu.CUstream, PyObject* owner, StreamRef&)
    StreamRef unbound_stream(cu.CUstream, int default_device)
    StreamRef default_stream(cu.CUstream, ContextRef&)
    cu.CUresult bind "cuda_core::bind"(StreamRef&)


cdef extern from "_driver/memory.hpp" namespace "cuda_core" nogil:
    cdef cppclass Placement:
        bool is_known
        bool is_host
        bool is_managed
        int device

    cu.CUresult locate(cu.CUdeviceptr, Placement&)
    bool is_reachable(cu.CUdeviceptr, Placement&, int device)

    cdef enum Order "cuda_core::MemoryBox::Order":
        ON_STREAM "cuda_core::MemoryBox::on_stream"
        ON_HOST "cuda_core::MemoryBox::on_host"

    cdef cppclass MemoryBox(Resource):
        MemoryBox(cu.CUdeviceptr, size_t, Order, StreamRef home)
        cu.CUdeviceptr address
        size_t size
        atomic[int] reachable_from
        ResourceRef owner
        cu.CUresult lend(StreamBox& consumer)
        void lend_to(ContextRef)
        StreamRef home()
        void move_home(StreamRef)

    ctypedef Ref[MemoryBox] MemoryRef


cdef extern from "_driver/memory.hpp" namespace "cuda_core":
    cdef cppclass PythonMemory(MemoryBox):
        PythonMemory(cu.CUdeviceptr, size_t, StreamRef home, object resource, void (*)(object, MemoryBox*) noexcept)


cdef extern from "_driver/pool.hpp" namespace "cuda_core" nogil:
    cdef cppclass PoolBox(Resource):
        PoolBox(cu.CUmemoryPool, int device, bool is_owned)
        cu.CUresult free(StreamBox&, cu.CUdeviceptr)
        cu.CUmemoryPool handle
        int device
        bool is_owned
        bool caches_blocks

    ctypedef Ref[PoolBox] PoolRef

    cdef cppclass BlockLease(Resource):
        BlockLease(StreamRef)

    cu.CUresult allocate(PoolRef&, size_t, StreamRef&, MemoryRef&)
    void reclaim()


cdef extern from "_driver/submission.hpp" namespace "cuda_core" nogil:
    cdef cppclass Submission:
        StreamRef stream
        ContextBox* context
        cu.CUstream handle
        bool is_capturing
        cu.CUresult begin(StreamRef)
        cu.CUresult begin_bare(StreamRef)
        cu.CUresult enter()
        cu.CUresult begin_node(ContextRef&)
        Ref[Bundle] take()
        void use(MemoryRef)
        void hold(Resource*)
        void keep(Resource*)
        cu.CUresult order_with(cu.CUstream, int device)
        cu.CUresult finish()

    cu.CUresult attach(cu.CUgraph, Resource*, cu.CUuserObject*)


cdef extern from "_driver/callback.hpp" namespace "cuda_core" nogil:
    cdef cppclass CallbackBox(PythonBox):
        CallbackBox(object, cu.CUhostFn, void* data)
        cu.CUhostFn function
        void* data

    void run_callback "cuda_core::CallbackBox::run"(void*) noexcept


cdef extern from "_driver/library.hpp" namespace "cuda_core" nogil:
    cdef cppclass LibraryBox(Resource):
        LibraryBox(bool wants_log)
        cu.CUresult load(const void* image)
        const char* log()
        cu.CUlibrary handle
        atomic[bool] is_exposed
