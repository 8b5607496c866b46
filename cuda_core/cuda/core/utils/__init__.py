"""Array views, batched copies and program caches."""

from cuda.core._support.lazy import lazy_exports as _lazy_exports

__getattr__, __dir__, __all__ = _lazy_exports(
    globals(),
    {
        "_support.enums": "MemcpyOverlapMode MemcpySrcAccessOrder",
        "_arrays.layout": "StridedLayout",
        "_memory.batches": "copy_batch",
        "_memory.managed": "discard_batch discard_prefetch_batch prefetch_batch",
        "_memory.options": "CopyOptions",
        "_compiler.user_cache": "make_program_cache_key",
        "_cache.stores": "FileStreamProgramCache InMemoryProgramCache ProgramCacheResource",
        "_views.decorator": "args_viewable_as_strided_memory",
        "_views.device_array": "DeviceArray",
        "_views.view": "StridedMemoryView",
        "utils._benchmark": "Timing benchmark",
    },
)
