"""CUDA graphs: work that is described once, by capture or node by node, and then launched as a whole."""

from cuda.core._support.lazy import lazy_exports as _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(
    globals(),
    {
        "graph._builder": "GraphBuilder",
        "graph._definition": "GraphDefinition",
        "graph._executable": "ExecutableGraphNode Graph",
        "graph._executable_nodes": """
            ExecutableChildGraphNode ExecutableEventRecordNode ExecutableEventWaitNode
            ExecutableHostCallbackNode ExecutableKernelNode ExecutableMemcpyNode ExecutableMemsetNode
        """,
        "graph._node_base": "GraphNode",
        "graph._nodes": """
            AllocNode ChildGraphNode ConditionalNode EmptyNode EventRecordNode EventWaitNode FreeNode HostCallbackNode
            IfElseNode IfNode KernelNode MemcpyNode MemsetNode SwitchNode WhileNode
        """,
        "graph._options": "GraphCompleteOptions GraphDebugPrintOptions",
        "graph._state": "GraphCondition",
    },
)
