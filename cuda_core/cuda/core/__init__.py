"""The Pythonic CUDA runtime: compile kernels, launch them, manage memory and capture graphs.

This is an independent implementation of the `cuda.core` interface. It is not NVIDIA's, and NVIDIA does not endorse it.
"""

from cuda.core._support.lazy import lazy_exports as _lazy_exports

__version__ = "1.3.1"
implementation = "1.3.1+ind.2"

__getattr__, __dir__, __all__ = _lazy_exports(
    globals(),
    {
        "_driver.errors": "CUDAError CUDAOutOfMemoryError CUDAVersionError CUDAWarning NVRTCError",
        "_execution.batch": "Batch",
        "_execution.callbacks": "host_launch",
        "_execution.context": "Context DeviceResources",
        "_execution.device": "Device",
        "_execution.event": "Event",
        "_execution.green": "SMResource WorkqueueResource",
        "_execution.green_options": "ContextOptions SMResourceOptions WorkqueueResourceOptions",
        "_execution.host": "Host",
        "_execution.options": "EventOptions StreamOptions",
        "_execution.stream": "LEGACY_DEFAULT_STREAM PER_THREAD_DEFAULT_STREAM Stream",
        "_memory.buffer": "Buffer",
        "_memory.resources.host_pools": "ManagedMemoryResource PinnedMemoryResource",
        "_memory.managed": "ManagedBuffer",
        "_memory.resources.mapping": "VirtualMemoryBuffer",
        "_memory.options": "DeviceMemoryResourceOptions ManagedMemoryResourceOptions PinnedMemoryResourceOptions "
        "VirtualMemoryResourceOptions",
        "_memory.resources.pool": "DeviceMemoryResource",
        "_memory.resource": "MemoryResource",
        "_memory.resources.synchronous": "LegacyPinnedMemoryResource",
        "_memory.resources.virtual": "VirtualMemoryResource",
        "_compiler.linker": "Linker",
        "_compiler.linker_options": "LinkerOptions",
        "_code.kernel": "Kernel",
        "_code.object_code": "ObjectCode",
        "_compiler.program": "Program",
        "_compiler.program_options": "ProgramOptions",
        "_launch.config": "LaunchConfig",
        "_launch.launch": "launch",
        "_views.device_array": "DeviceArray",
        "_views.tensor_map": "TensorMapDescriptor",
        "_views.tensor_map_rules": "TensorMapDescriptorOptions",
        "texture._graphics": "GraphicsResource",
        "checkpoint": "checkpoint",
        "graph._host_copy": "HOST_COPY_FN pack_host_copy_args",
        "graph._memory": "GraphMemoryResource",
        "graph": "graph",
        "ops": "ops",
        "system": "system",
        "texture": "texture",
        "typing": "typing",
        "utils": "utils",
    },
)
# `import *` must not replace a program's own `typing` or `utils`.
__all__ = [
    name for name in __all__ if name not in ["checkpoint", "graph", "ops", "system", "texture", "typing", "utils"]
]


def load_ipython_extension(shell: object) -> None:
    """Add the `%%cuda` cell magic to an IPython shell. `%load_ext cuda.core` calls this."""
    from cuda.core.notebook._magic import CellCompiler

    CellCompiler(shell).register()
