cimport cython
cimport cuda_h as cu

from cuda.core._lifetime.handles cimport ContextRef, Ref, Resource, ResourceRef
from cuda.core.graph.boxes cimport GraphBox

cdef enum:
    MAX_BRANCHES = 65536  # Of a split or a switch. Each takes memory, so a wild count must not be attempted.


cdef class BoxHolder:
    cdef ResourceRef box


cdef class Tree:
    cdef Ref[GraphBox] box
    cdef object lock
    cdef dict uses
    cdef bint is_exposed
    cdef bint may_change_unseen  # The handle of the graph or of a node has been given out.


cdef class GraphCondition:
    cdef cu.CUgraphConditionalHandle value
    cdef ContextRef context
    cdef object tree_lock
    cdef object __weakref__


@cython.no_gc
cdef class KernelUses(BoxHolder):
    cdef object kernel, arguments, cluster, attributes


@cython.no_gc
cdef class NodeRecord:
    cdef cu.CUgraphNode node
    cdef ContextRef context
    cdef readonly object key
    cdef readonly int type
    cdef readonly str kind
    cdef readonly tuple bodies
    cdef readonly GraphCondition condition
    cdef object graph_key, wrapper


cdef class Operation:
    cdef cu.CUgraphNodeParams params
    cdef ContextRef context
    cdef object uses

    cdef int before_update(self, cu.CUgraphNode node) except -1
    cdef int configure(self, cu.CUgraphNode node) except -1


@cython.final
cdef class GraphState:
    cdef Tree tree
    cdef cu.CUgraph graph
    cdef ContextRef context
    cdef dict index
    cdef list unindexed
    cdef object key, inherited
    cdef object wrapper

    cdef cu.CUgraph pin(self) except NULL
    cdef cu.CUgraph pin_finished(self) except NULL
    cdef cu.CUgraphNode node_of(self, NodeRecord record) except NULL
    cdef ContextRef context_for(self, NodeRecord record) except *
    cdef object uses_of(self, NodeRecord record)
    cdef int hold(self, Resource* captured) except -1
    cdef dict snapshot(self)
    cdef NodeRecord insert(self, Operation operation, const cu.CUgraphNode* after, size_t count)
    cpdef object add(self, Operation operation, NodeRecord after, tuple others=*)
    cpdef object wrap(self, NodeRecord record)
    cdef dict records(self)
    cdef NodeRecord record_of(self, cu.CUgraphNode node)
    cdef int adopt_bodies(self, NodeRecord record, cu.CUgraphNodeParams* params) except -1
    cdef int forget_bodies(self, NodeRecord record) except -1


cdef class Place:
    cdef GraphState state
    cdef NodeRecord record
    cdef list known
    cdef object __weakref__

    cdef bint exists(self) noexcept


cdef object untracked(object container)
cdef BoxHolder hold_box(Resource* box)
cdef GraphState root_state(GraphBox* box, ContextRef context)
