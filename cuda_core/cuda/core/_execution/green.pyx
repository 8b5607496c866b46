"""Green contexts, and the parts of a device that they are made from."""

cimport cython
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
from cuda.core._execution.device import Device
from cuda.core._execution.green_options import ContextOptions, SMResourceOptions, WorkqueueResourceOptions
from cuda.core._support.enums import WorkqueueSharingScopeType
from cuda.core._support.options import as_options
from cuda.core._support.values import as_integer, rechecked

cdef extern from "_driver/driver.hpp":
    int driver_version "cuda_core::driver_version"()  # Whatever has resources has loaded the driver.

cdef list SCOPES = list(WorkqueueSharingScopeType)  # In the order of CUdevWorkqueueConfigScope.
cdef cu.CUdevResource BLANK  # C sets a global to zeros.


@cython.final
cdef class Group:
    """One group of a split. Zero leaves a number to the driver."""

    cdef unsigned int size, coscheduled, preferred
    cdef bint backfill


cdef Group new_group(unsigned int size, unsigned int coscheduled, unsigned int preferred, bint backfill):
    cdef Group group = Group.__new__(Group)
    group.size, group.coscheduled, group.preferred, group.backfill = size, coscheduled, preferred, backfill
    return group


cdef list groups_of(object options):
    usual = options.coscheduled_sm_count is options.preferred_coscheduled_sm_count is None and options.backfill is False
    if usual and type(options.count) is int:
        return [new_group(as_integer("count", options.count, 0), 0, 0, False)]
    length = len(options.count) if isinstance(options.count, Sequence) else 1
    if not length:
        raise ValueError("count is empty, but a split makes at least one group.")
    numbers = [
        [0 if value is None else as_integer(name, value, 0) for value in column(options, name, length)]
        for name in ("count", "coscheduled_sm_count", "preferred_coscheduled_sm_count")
    ]
    return [new_group(row[0], row[1], row[2], row[3]) for row in zip(*numbers, column(options, "backfill", length))]


cdef object column(object options, str name, Py_ssize_t length):
    values = getattr(options, name)
    if not isinstance(values, Sequence):
        return [values] * length
    if len(values) != length or not isinstance(options.count, Sequence):
        raise ValueError(f"{name} is {values}, which does not match count={options.count} group for group.")
    return values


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
        cdef Group group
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
        cdef Group group
        step = self.coscheduled_alignment
        for group in groups:
            if group.coscheduled not in (0, 2, step) or group.preferred not in (0, group.coscheduled or step):
                require_driver(13010, f"Co-scheduling other than 2 or {step} SMs")
        least = self.min_partition_size
        if all([(<Group>each).coscheduled == 2 < step or (<Group>each).backfill for each in groups]):
            flags, step, least = cu.CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, 2, 2
        sizes = [(<Group>each).size or least for each in groups]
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
            f"Groups of {[(<Group>group).size or None for group in groups]} were asked of {self.sm_count} SMs. Without "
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
    cdef int major = 0
    if not (parts.sm.minSmPartitionSize and parts.sm.smCoscheduledAlignment):
        check(driver.cuDeviceGetAttribute(&major, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device_id),
              "Reading a device property")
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


# `DeviceResources` hands these two the bytes of the `CUdevResource` that the driver gave it.
def multiprocessors(bytes found not None, int device_id, /) -> SMResource:
    return sm_resource(<cu.CUdevResource*><char*>found, 1, device_id)


def workqueue(bytes found not None, int device_id, /) -> WorkqueueResource:
    cdef WorkqueueResource resource = WorkqueueResource.__new__(WorkqueueResource)
    resource.parts[0], resource.device_id = (<cu.CUdevResource*><char*>found)[0], device_id
    return resource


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
