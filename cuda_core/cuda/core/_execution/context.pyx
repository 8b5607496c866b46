"""Contexts."""

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport binding, check, require_driver
from cuda.core._lifetime.handles cimport (
    ContextScope, current_context, device_context, drain, may_call_driver, primary_context,
)

from cuda.core._support import upward

cdef cu.CUdevResource BLANK  # C sets a global to zeros.


cdef class Context(Handle):
    """A CUDA context: a device's primary context, a green context, or one that another library made."""

    _made_by = "Device.context or Device.create_context()"

    cdef ContextRef pin(self) except *:
        cdef ContextRef box = self.slot.pin()
        if box.get() == NULL:
            raise self.closed_error()
        return box

    @property
    def handle(self) -> CUcontext | None:
        """The driver's handle, or None once closed."""
        return None if self.closed else binding("CUcontext", self.address)

    @property
    def is_green(self) -> bool:
        """Whether this context runs on only a part of its device."""
        cdef ContextRef box = self.slot.pin()
        return box.get() != NULL and box.get().green != NULL

    @property
    def resources(self) -> DeviceResources:
        """The multiprocessors and work queues that this context may use."""
        cdef DeviceResources resources = DeviceResources.__new__(DeviceResources)
        resources.device_id, resources.context = self.device_id, self.pin()
        return resources

    def create_stream(self, options: StreamOptions | dict[str, Any] | None = None) -> Stream:
        """Create a stream whose work runs in this green context."""
        return upward.green.create_stream(self, options)

    def close(self) -> None:
        """Let go of the context. A green context is destroyed once its streams and events are gone too."""
        cdef ContextRef current
        if not self.closed and may_call_driver():
            check(current_context(current), "Context.close")
            if current.get() != NULL and <size_t>current.get().handle == self.address:
                raise RuntimeError("This context is current: make another one current before closing it.")
        self.closed = True
        self.slot.reset()
        drain()

    def __repr__(self) -> str:
        return f"<Context handle={0 if self.closed else self.address:#x} device={self.device_id}>"


cdef class DeviceResources:
    """What a device has, or what a context was given. Each read of an attribute gives a new object."""

    cdef ContextRef context
    cdef int device_id
    cdef object __weakref__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("DeviceResources objects are not constructed directly: use Device.resources.")

    cdef bytes query(self, cu.CUdevResourceType kind):
        cdef cu.CUdevResource resource = BLANK
        cdef ContextBox* context = self.context.get()
        if context == NULL:
            check(driver.cuDeviceGetDevResource(self.device_id, &resource, kind), "Device.resources")
        elif context.green != NULL:
            check(driver.cuGreenCtxGetDevResource(context.green, &resource, kind), "Context.resources")
        else:
            check(driver.cuCtxGetDevResource(context.handle, &resource, kind), "Context.resources")
        return (<char*>&resource)[:sizeof(resource)]

    @property
    def sm(self) -> SMResource:
        """The multiprocessors."""
        return upward.green.multiprocessors(self.query(cu.CU_DEV_RESOURCE_TYPE_SM), self.device_id)

    @property
    def workqueue(self) -> WorkqueueResource:
        """The work queues' settings. They need a driver for CUDA 13.1."""
        require_driver(13010, "A work queue resource")
        return upward.green.workqueue(self.query(cu.CU_DEV_RESOURCE_TYPE_WORKQUEUE_CONFIG), self.device_id)


def device_resources(device_id: int) -> DeviceResources:
    cdef DeviceResources resources = DeviceResources.__new__(DeviceResources)
    resources.device_id = device_id
    return resources


cdef Context wrap_context(ContextRef box):
    cdef Context context = Context.__new__(Context)
    context.slot.reset(box.get())
    context.address = <size_t>box.get().handle
    context.device_id = box.get().device
    return context


cdef ContextRef context_on(int device, const char* operation) except *:
    """The context that `set_current` last chose for `device` on this thread, or else its primary context."""
    cdef ContextRef context
    check(device_context(device, context), operation)
    return context


cdef ContextRef any_context(const char* operation) except *:
    """The current context, or the primary context of device 0 where there is none."""
    cdef ContextRef context
    check(current_context(context), operation)
    if context.get() == NULL:
        check(primary_context(0, context), operation)
    return context


cdef int current_device() except -1:
    """The device of the current context, or 0 where there is none."""
    cdef ContextRef context
    check(current_context(context), "Device()")
    return 0 if context.get() == NULL else context.get().device


cdef int checked_priority(ContextRef context, object priority) except? 1:
    cdef ContextScope scope
    cdef int lowest, highest
    check(scope.enter(context), "Reading the priority range")
    check(driver.cuCtxGetStreamPriorityRange(&lowest, &highest), "Reading the priority range")
    if not hasattr(priority, "__int__"):
        raise TypeError(f"priority must be an int, not {type(priority).__name__}")
    if not highest <= priority <= lowest:
        raise ValueError(f"priority must be from {highest} (highest) to {lowest}, not {priority}")
    return priority
