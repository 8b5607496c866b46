"""Green contexts, and the parts of a device that they are made from."""

from libcpp.vector cimport vector

cimport cuda_h as cu
from cuda_h cimport driver

from cuda.core._driver.runtime cimport check, driver_error, require_driver
from cuda.core._execution.context cimport Context, wrap_context
from cuda.core._execution.stream cimport new_stream
from cuda.core._lifetime.handles cimport ContextBox, ContextRef, RelaxedCapture, primary_context

from collections.abc import Sequence
from math import gcd

from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version
from cuda.core._execution.device import Device
from cuda.core._execution.green_options import ContextOptions, SMResourceOptions, WorkqueueResourceOptions, groups_of
from cuda.core._support.enums import WorkqueueSharingScopeType
from cuda.core._support.options import as_options
from cuda.core._support.values import rechecked

cdef list SCOPES = list(WorkqueueSharingScopeType)  # In the order of CUdevWorkqueueConfigScope.
cdef cu.CUdevResource BLANK  # C sets a global to zeros.


cdef class DevicePart:
    """A part of a device that can be given to a green context."""

    cdef vector[cu.CUdevResource] parts
    cdef int device_id
    cdef object __weakref__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{type(self).__name__} objects are not constructed directly: use Device.resources.")

    @property
    def handle(self) -> int:
        """The address of the `CUdevResource`, valid for as long as this object."""
        return <size_t>self.parts.data()


cdef class SMResource(DevicePart):
    """A set of streaming multiprocessors (SMs)."""

    cdef readonly unsigned int sm_count
    """How many SMs there are."""
    cdef readonly unsigned int min_partition_size
    """The fewest SMs that a group can have."""
    cdef readonly unsigned int coscheduled_alignment
    """How many SMs at a time are close enough to run one cluster."""
    cdef readonly unsigned int flags
    """The driver's `CUdevSmResourceGroup_flags`."""

    def split(
        self, options: SMResourceOptions | dict[str, Any], *, dry_run: bool = False
    ) -> tuple[list[SMResource], SMResource]:
        """Divide the SMs into groups that do not overlap, and a remainder.

        With `dry_run` the results tell their sizes, but cannot make a context.

        Returns:
            A list with a resource for each group, and a resource with the SMs that are left.

        Raises:
            CUDAError: The groups do not fit, or break the device's rules for their sizes.
        """
        groups = groups_of(as_options(SMResourceOptions, options))
        if self.parts.size() != 1:
            raise ValueError("These SMs cannot be split: split those of a device, or of a context made from them.")
        results = self.split_freely(groups, dry_run) if driver_version() >= 13010 else self.split_evenly(groups)
        if dry_run:
            for result in results:
                (<SMResource>result).parts.clear()
        return results[:-1], results[-1]

    cdef list split_freely(self, list groups, bint dry_run):
        cdef vector[cu.CU_DEV_SM_RESOURCE_GROUP_PARAMS] wanted
        cdef vector[cu.CUdevResource] made
        cdef size_t index, count = len(groups)
        wanted.resize(count)
        made.resize(count + 1)
        for index, group in enumerate(groups):
            wanted[index].smCount, wanted[index].coscheduledSmCount = group.size, group.coscheduled
            wanted[index].preferredCoscheduledSmCount = group.preferred
            wanted[index].flags = cu.CU_DEV_SM_RESOURCE_GROUP_BACKFILL if group.backfill else 0
        # The driver allows an empty group only if it is given nowhere to write the results, as in a dry run.
        cdef cu.CUdevResource* results = <cu.CUdevResource*>NULL if dry_run else made.data()
        cdef cu.CUresult status = driver.cuDevSmResourceSplit(
            results, count, self.parts.data(), &made[count], 0, wanted.data())
        if status != cu.CUDA_SUCCESS:
            error = driver_error(status, "SMResource.split")
            error.add_note(self.rules(groups))
            raise error
        if dry_run:
            made[count].sm.smCount = self.sm_count
            for index in range(count):
                made[index].sm = self.parts[0].sm
                made[index].sm.smCount, made[index].sm.flags = wanted[index].smCount, wanted[index].flags
                made[index].sm.smCoscheduledAlignment = wanted[index].coscheduledSmCount or self.coscheduled_alignment
                made[count].sm.smCount -= wanted[index].smCount
        return [sm_resource(&made[index], 1, self.device_id) for index in range(count + 1)]

    cdef list split_evenly(self, list groups):
        """Drivers before 13.1 only cut equal pieces, rounded up, so each group takes as many of those as it needs."""
        cdef vector[cu.CUdevResource] made
        cdef cu.CUdevResource remainder = BLANK
        cdef unsigned int flags = 0, piece, count
        step = self.coscheduled_alignment
        for group in groups:
            if group.coscheduled not in (0, 2, step) or group.preferred not in (0, group.coscheduled or step):
                require_driver(13010, f"Co-scheduling other than 2 or {step} SMs")
        least = self.min_partition_size
        if all([group.coscheduled == 2 < step or group.backfill for group in groups]):
            flags, step, least = cu.CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, 2, 2
        sizes = [group.size or least for group in groups]
        if len(set(sizes)) > 1:
            sizes = [max(least, (size + step - 1) // step * step) for size in sizes]
        if sum(sizes) > self.sm_count:
            raise self.refusal(groups)
        piece = gcd(*sizes)
        shares = [size // piece for size in sizes]
        count = sum(shares)
        made.resize(count)
        check(driver.cuDevSmResourceSplitByCount(made.data(), &count, self.parts.data(), &remainder, flags, piece),
              "SMResource.split")
        if count != made.size():
            raise self.refusal(groups)
        results, count = [], 0
        for share in shares:
            results.append(sm_resource(&made[count], share, self.device_id))
            (<SMResource>results[-1]).coscheduled_alignment = step
            count += share
        return [*results, sm_resource(&remainder, 1, self.device_id)]

    cdef object refusal(self, list groups):
        return CUDAError(
            f"SMResource.split failed with CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION. {self.rules(groups)}",
            <int>cu.CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION,
        )

    cdef str rules(self, list groups):
        return (
            f"Groups of {[group.size or None for group in groups]} were asked of {self.sm_count} SMs. Without "
            f"backfill, each needs at least {self.min_partition_size} in multiples of {self.coscheduled_alignment}, "
            "and some SMs can only go to the remainder. A group or a remainder must become a context to be split again."
        )

    def __repr__(self) -> str:
        return f"<SMResource sm_count={self.sm_count} device={self.device_id}>"


cdef SMResource sm_resource(cu.CUdevResource* parts, size_t count, int device_id):
    cdef SMResource resource = SMResource.__new__(SMResource)
    resource.parts.assign(parts, parts + count)
    resource.device_id, resource.sm_count = device_id, parts.sm.smCount * count
    # Drivers before 13.0 report 0 for these two, as does an even split, so we fall back on the documented values.
    cdef int major = Device(device_id).compute_capability[0]
    resource.min_partition_size = parts.sm.minSmPartitionSize or (8 if major >= 9 else 4 if major == 8 else 2)
    resource.coscheduled_alignment = parts.sm.smCoscheduledAlignment or (8 if major >= 9 else 2)
    resource.flags = parts.sm.flags if driver_version() >= 13010 else 0
    return resource


cdef class WorkqueueResource(DevicePart):
    """How a green context's streams are spread over the device's hardware queues."""

    def __cinit__(self):
        self.parts.push_back(BLANK)

    def configure(self, options: WorkqueueResourceOptions | dict[str, Any]) -> None:
        """Change the settings, for contexts that are created from this object afterwards."""
        options = rechecked(as_options(WorkqueueResourceOptions, options))
        if options.sharing_scope is not None:
            self.parts[0].wqConfig.sharingScope = <cu.CUdevWorkqueueConfigScope>SCOPES.index(options.sharing_scope)
        if options.concurrency_limit is not None:
            self.parts[0].wqConfig.wqConcurrencyLimit = options.concurrency_limit

    @property
    def sharing_scope(self) -> WorkqueueSharingScopeType:
        """With whom the queues are shared."""
        return SCOPES[<int>self.parts[0].wqConfig.sharingScope]

    @property
    def concurrency_limit(self) -> int:
        """How many streams are expected to have work at once."""
        return self.parts[0].wqConfig.wqConcurrencyLimit

    @property
    def device(self) -> Device:
        """The device that has the queues."""
        return Device(self.device_id)


cdef class DeviceResources:
    """What a device has, or what a context was given. Each read of an attribute gives a new object."""

    cdef ContextRef context
    cdef int device_id
    cdef object __weakref__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("DeviceResources objects are not constructed directly: use Device.resources.")

    cdef cu.CUdevResource query(self, cu.CUdevResourceType kind) except *:
        cdef cu.CUdevResource resource = BLANK
        cdef ContextBox* context = self.context.get()
        if context == NULL:
            check(driver.cuDeviceGetDevResource(self.device_id, &resource, kind), "Device.resources")
        elif context.green != NULL:
            check(driver.cuGreenCtxGetDevResource(context.green, &resource, kind), "Context.resources")
        else:
            check(driver.cuCtxGetDevResource(context.handle, &resource, kind), "Context.resources")
        return resource

    @property
    def sm(self) -> SMResource:
        """The multiprocessors."""
        cdef cu.CUdevResource resource = self.query(cu.CU_DEV_RESOURCE_TYPE_SM)
        return sm_resource(&resource, 1, self.device_id)

    @property
    def workqueue(self) -> WorkqueueResource:
        """The work queues' settings. They need a driver for CUDA 13.1."""
        require_driver(13010, "A work queue resource")
        cdef WorkqueueResource resource = WorkqueueResource.__new__(WorkqueueResource)
        resource.parts[0] = self.query(cu.CU_DEV_RESOURCE_TYPE_WORKQUEUE_CONFIG)
        resource.device_id = self.device_id
        return resource


def device_resources(device_id: int) -> DeviceResources:
    cdef DeviceResources resources = DeviceResources.__new__(DeviceResources)
    resources.device_id = device_id
    return resources


def context_resources(Context context not None) -> DeviceResources:
    cdef DeviceResources resources = device_resources(context.device_id)
    resources.context = context.pin()
    return resources


def create_stream(Context context not None, options: object) -> Stream:
    if context.pin().get().green == NULL:
        raise RuntimeError("Context.create_stream is for green contexts: use Device.create_stream().")
    return new_stream(context.pin(), options)


def create_context(int device_id, options: object) -> Context:
    cdef vector[cu.CUdevResource] parts
    cdef DevicePart share
    resources = None if options is None else as_options(ContextOptions, options).resources
    if not resources:
        raise ValueError("A green context needs resources: pass ContextOptions([...]) with some of Device.resources.")
    resources = resources if isinstance(resources, Sequence) else [resources]
    if len(set(map(id, resources))) != len(resources):  # The driver would count its SMs twice.
        raise ValueError("The same resource is given more than once.")
    for resource in resources:
        if not isinstance(resource, DevicePart):
            raise TypeError(f"resources must be SMResource or WorkqueueResource objects, not {type(resource).__name__}")
        share = resource
        if share.parts.empty():
            raise ValueError("The results of a dry run cannot make a context: split again without dry_run.")
        if isinstance(share, SMResource) and not share.sm_count:
            raise ValueError("This SMResource is empty, so it cannot make a context.")
        if share.device_id != device_id:
            raise ValueError(f"A resource of device {share.device_id} cannot make a context on device {device_id}.")
        parts.insert(parts.end(), share.parts.begin(), share.parts.end())

    cdef const char* operation = "Device.create_context"
    cdef ContextRef context
    cdef RelaxedCapture relaxed
    cdef cu.CUdevResourceDesc description
    cdef cu.CUgreenCtx green
    cdef cu.CUcontext handle
    # Otherwise each green context would start the primary context, and stop it again.
    check(primary_context(device_id, context), operation)
    relaxed.enter()
    check(driver.cuDevResourceGenerateDesc(&description, parts.data(), parts.size()), operation)
    check(driver.cuGreenCtxCreate(&green, description, device_id, cu.CU_GREEN_CTX_DEFAULT_STREAM), operation)
    cdef cu.CUresult status = driver.cuCtxFromGreenCtx(&handle, green)
    if status != cu.CUDA_SUCCESS:
        driver.cuGreenCtxDestroy(green)
    check(status, operation)
    context.reset(new ContextBox(handle, device_id, green))
    return wrap_context(context)
