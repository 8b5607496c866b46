"""CUDA graphs: work that is described once, by capture or node by node, and then launched as a whole."""

from cuda.core._support.lazy import lazy_exports as _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(
    globals(),
    {
        "graph._builder": "GraphBuilder",
        "graph._definition": "GraphDefinition",
        "graph._executable": """
            ExecutableChildGraphNode ExecutableEventRecordNode ExecutableEventWaitNode ExecutableGraphNode
            ExecutableHostCallbackNode ExecutableKernelNode ExecutableMemcpyNode ExecutableMemsetNode Graph
        """,
        "graph._nodes": """
            AllocNode ChildGraphNode ConditionalNode EmptyNode EventRecordNode EventWaitNode FreeNode GraphNode
            HostCallbackNode IfElseNode IfNode KernelNode MemcpyNode MemsetNode SwitchNode WhileNode
        """,
        "graph._options": "GraphCompleteOptions GraphDebugPrintOptions",
        "graph._state": "GraphCondition",
    },
)
