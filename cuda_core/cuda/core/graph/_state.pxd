cimport cython
cimport cuda_h as cu

from cuda.core._lifetime.handles cimport ContextRef, Ref, Resource, ResourceRef
from cuda.core.graph.boxes cimport GraphBox, Locked

cdef enum:
    MAX_BRANCHES = 65536  # Of a split or a switch. Each takes memory, so a wild count must not be attempted.


cdef class BoxHolder:
    cdef ResourceRef box


@cython.final
cdef class Tree:
    cdef Ref[GraphBox] box
    cdef object key
    cdef dict uses
    cdef bint is_exposed
    cdef bint may_change_unseen  # The handle of the graph or of a node has been given out.


cdef class GraphCondition:
    cdef cu.CUgraphConditionalHandle value
    cdef ContextRef context
    cdef object tree_key
    cdef object __weakref__


@cython.no_gc
cdef class KernelUses(BoxHolder):
    cdef object kernel, arguments, cluster, attributes


@cython.no_gc
cdef class NodeRecord:
    cdef cu.CUgraphNode node
    cdef ContextRef context
    cdef cu.CUgraphNodeType type
    cdef str kind
    cdef tuple bodies
    cdef GraphCondition condition
    cdef object key, graph_key, wrapper


@cython.no_gc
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
    cdef dict index  # None until it is needed, as is the next.
    cdef list unindexed
    cdef object key, inherited
    cdef object wrapper

    cdef bint is_valid(self) noexcept
    cdef cu.CUgraph pin(self) except NULL
    cdef cu.CUgraph pin_finished(self) except NULL
    cdef cu.CUgraphNode node_of(self, NodeRecord record) except NULL
    cdef ContextRef context_for(self, NodeRecord record) except *
    cdef object uses_of(self, NodeRecord record)
    cdef int hold(self, Resource* captured) except -1
    cdef dict snapshot(self)
    cdef NodeRecord insert(self, Operation operation, const cu.CUgraphNode* after, size_t count)
    cdef object add(self, Operation operation, NodeRecord after, tuple others=*)
    cdef int update(self, NodeRecord record, Operation operation) except -1
    cdef int destroy(self, NodeRecord record) except -1
    cdef object wrap(self, NodeRecord record)
    cdef object definition(self)
    cdef list neighbours(self, NodeRecord record, bint is_forward)
    cdef Py_ssize_t count_edges(self, NodeRecord record, bint is_forward) except -1
    cdef bint has_edge(self, NodeRecord record, NodeRecord other, bint is_forward) except -1
    cdef int set_edge(self, NodeRecord record, NodeRecord other, bint is_forward, bint is_wanted) except -1
    cdef GraphCondition create_condition(self, object default_value)
    cdef dict records(self)
    cdef NodeRecord record_of(self, cu.CUgraphNode node)
    cdef int adopt_bodies(self, NodeRecord record, cu.CUgraphNodeParams* params) except -1
    cdef int forget_bodies(self, NodeRecord record) except -1

    cdef inline int lock(self, Locked& locked) except -1:
        return locked.lock(self.tree.box.get())


cdef class Place:
    cdef GraphState state
    cdef NodeRecord _record  # `record` is a public method.
    # What a node has read. They are None again once it changes.
    cdef tuple known_parameters
    cdef object known_target
    cdef object __weakref__

    cdef GraphState held_state(self)
    cdef bint exists(self) noexcept


cdef inline bint is_watched(Place node) noexcept:
    """Whether a node exists and can change only through us, so that what it has read is still true."""
    return (
        node._record is not None
        and node._record.node != NULL
        and not node.state.tree.may_change_unseen
        and node.state.tree.box.get().is_usable()
    )


cdef object untracked(object container)
cdef BoxHolder hold_box(Resource* box)
cdef GraphState root_state(GraphBox* box, ContextRef context)
cdef GraphState finished_state(object source, str role)
cdef int register_class(type cls) except -1
