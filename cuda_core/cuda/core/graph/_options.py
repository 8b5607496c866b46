"""Options for instantiating and printing graphs."""

from dataclasses import dataclass

from cuda.core._support.lazy import publish
from cuda.core._support.protocols import IsStreamType


@dataclass
class GraphCompleteOptions:
    """How a graph is made executable.

    Attributes:
        auto_free_on_launch: Each launch first frees what the previous one allocated and did not free.
        upload_stream: Upload the graph on this stream at once, so that its first launch is quick.
        device_launch: Let kernels launch the graph. It excludes `auto_free_on_launch`.
        use_node_priority: Kernels run at their own priorities instead of the launch stream's.
    """

    auto_free_on_launch: bool = False
    upload_stream: IsStreamType | None = None
    device_launch: bool = False
    use_node_priority: bool = False


@dataclass
class GraphDebugPrintOptions:
    """What a dot file shows besides nodes and edges.

    `verbose` is everything, `runtime_types` names things as the CUDA runtime does, `handles` adds addresses, and
    `extra_topo_info` numbers the edges. Each of the others adds the details of one kind of node.
    """

    verbose: bool = False
    runtime_types: bool = False
    kernel_node_params: bool = False
    memcpy_node_params: bool = False
    memset_node_params: bool = False
    host_node_params: bool = False
    event_node_params: bool = False
    ext_semas_signal_node_params: bool = False
    ext_semas_wait_node_params: bool = False
    kernel_node_attributes: bool = False
    handles: bool = False
    mem_alloc_node_params: bool = False
    mem_free_node_params: bool = False
    batch_mem_op_node_params: bool = False
    extra_topo_info: bool = False
    conditional_node_params: bool = False


def dot_flags(options: GraphDebugPrintOptions) -> int:
    """The fields are in the order of the bits of `CUgraphDebugDot_flags`."""
    return sum([1 << bit for bit, name in enumerate(GraphDebugPrintOptions.__match_args__) if getattr(options, name)])


publish(GraphCompleteOptions, GraphDebugPrintOptions, package="cuda.core.graph")
