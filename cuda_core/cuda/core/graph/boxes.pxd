# The boxes of boxes.hpp, which documents them.

from cpython.object cimport PyObject
from libcpp cimport bool
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

cimport cuda_h as cu

from cuda.core._lifetime.handles cimport (
    Bundle, ContextRef, MemoryBox, MemoryRef, Ref, Resource, StreamBox, StreamRef, Submission, TrackedRef,
)


cdef extern from "graph/boxes.hpp" namespace "cuda_core" nogil:
    cdef cppclass CaptureState:
        cu.CUresult read(StreamBox&)
        cu.CUstreamCaptureStatus status
        const cu.CUgraphNode* tips
        size_t count

    cdef cppclass EdgeList:
        cu.CUresult read(cu.CUgraphNode, bool is_forward)
        size_t find(cu.CUgraphNode)
        cu.CUgraphNode* nodes
        cu.CUgraphEdgeData* data
        size_t count

    cdef cppclass Lockable(Resource):
        pass

    cdef cppclass Locked:
        int lock(Lockable*) except -1
        void unlock()

    cdef cppclass Capture

    cdef cppclass GraphBox(Lockable):
        GraphBox(cu.CUgraph)
        vector[Ref[Capture]] open_captures()
        bool is_usable()
        cu.CUgraph handle
        atomic[bool] has_lost_streams

    cdef cppclass Capture(Resource):
        Capture(StreamRef, cu.CUstreamCaptureMode)
        cu.CUresult begin(GraphBox* root, cu.CUgraph body)
        cu.CUresult end(bool abandon)
        bool can_end_here()
        void add_fork(StreamRef)
        void remove_fork(StreamRef&)
        Ref[Resource] uses
        Ref[GraphBox] graph
        atomic[bool] is_open

    bool have_same_items(Resource*, Resource*)

    cdef cppclass ExecBox(Lockable):
        ExecBox(cu.CUgraphExec, ContextRef, PyObject* uses)
        int use_in(Submission&) except -1
        cu.CUgraphExec handle
        ContextRef context
        TrackedRef launches
        Ref[Bundle] faults

    cdef cppclass GraphMemory(MemoryBox):
        GraphMemory(cu.CUdeviceptr, size_t, StreamRef)

    cdef cppclass GraphAllocation(Resource):
        GraphAllocation(MemoryRef)
