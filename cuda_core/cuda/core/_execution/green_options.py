"""Options for green contexts and their resources."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cuda.core._support.construction import quickly_constructed
from cuda.core._support.enums import WorkqueueSharingScopeType
from cuda.core._support.lazy import publish
from cuda.core._support.values import as_integer, as_member

if TYPE_CHECKING:
    from cuda.core.typing import DeviceResourcesType


@quickly_constructed
@dataclass(slots=True, weakref_slot=True)
class ContextOptions:
    """How to create a green context.

    Args:
        resources: Its multiprocessors, from one call of `SMResource.split`, and optionally a `WorkqueueResource`.
    """

    resources: "DeviceResourcesType"


@quickly_constructed
@dataclass(slots=True, weakref_slot=True)
class SMResourceOptions:
    """How to split multiprocessors (SMs). `count` has an entry for each group, and the others one for each or for all.

    Args:
        count: SMs in the group: a multiple of `coscheduled_sm_count`. None takes as many as are left.
            Drivers before CUDA 13.1 round a count up, and give the smallest group for None.
        coscheduled_sm_count: SMs that must be close enough to run one cluster. The default is the device's.
        preferred_coscheduled_sm_count: A larger such number, which is met where possible.
        backfill: Reach any even `count`, by adding SMs that are not co-scheduled.
    """

    count: int | Sequence[int] | None = None
    coscheduled_sm_count: int | Sequence[int] | None = None
    preferred_coscheduled_sm_count: int | Sequence[int] | None = None
    backfill: bool | Sequence[bool] = False


@dataclass
class WorkqueueResourceOptions:
    """What to change in a `WorkqueueResource`. None leaves a setting as it is.

    Args:
        sharing_scope: Share the device's queues, or where possible avoid those of other balanced green contexts.
        concurrency_limit: How many streams are expected to have work at once.
    """

    sharing_scope: WorkqueueSharingScopeType | str | None = None
    concurrency_limit: int | None = None

    def __post_init__(self) -> None:
        if self.sharing_scope is not None:
            self.sharing_scope = as_member("sharing_scope", WorkqueueSharingScopeType, self.sharing_scope)
        if self.concurrency_limit is not None:
            self.concurrency_limit = as_integer("concurrency_limit", self.concurrency_limit, 1)


publish(ContextOptions, SMResourceOptions, WorkqueueResourceOptions)
