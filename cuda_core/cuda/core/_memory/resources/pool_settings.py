"""Live views of a pool's attributes and of who may access memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSet
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from cuda.core._driver.attribute_rows import AttributeOwner
from cuda.core._driver.attributes import Attribute, WritableAttribute
from cuda.core._execution.device import Device

if TYPE_CHECKING:
    from cuda.core._memory.resources.pool import DeviceMemoryResource

T = TypeVar("T")


class HighWaterMark(WritableAttribute[int]):
    def __set__(self, instance: Any, value: int) -> None:
        if value != 0:
            raise AttributeError(f"{self.name} can only be reset, by setting it to 0, not to {value}.")
        super().__set__(instance, value)


class AttributeTable(AttributeOwner):
    _made_by = "a resource's attributes"

    def __repr__(self) -> str:
        names = [name for name, row in vars(type(self)).items() if isinstance(row, Attribute)]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


class MemPoolAttributes(AttributeTable):
    """A pool's usage in bytes, and its settings. Each read asks the driver."""

    release_threshold = WritableAttribute(int, 4, "Unused bytes that the pool keeps at a sync.")
    reserved_mem_current = Attribute(int, 5, "Bytes that the pool holds.")
    reserved_mem_high = HighWaterMark(int, 6, "The most bytes held since this was set to 0.")
    reuse_allow_internal_dependencies = WritableAttribute(bool, 3, "Whether streams may be made to wait, for reuse.")
    reuse_allow_opportunistic = WritableAttribute(bool, 2, "Whether any stream may reuse a free that has finished.")
    reuse_follow_event_dependencies = WritableAttribute(bool, 1, "Whether a stream may reuse a free it waits for.")
    used_mem_current = Attribute(int, 7, "Bytes in live allocations.")
    used_mem_high = HighWaterMark(int, 8, "The most bytes in use since this was set to 0.")

    def __repr__(self) -> str:
        return f"_{super().__repr__()}"


class GraphMemoryResourceAttributes(AttributeTable):
    """The memory of a device's graphs, in bytes."""

    reserved_mem_current = Attribute(int, 2, "What is set aside for graphs now.")
    reserved_mem_high = HighWaterMark(int, 3, "The most set aside since this was set to 0.")
    used_mem_current = Attribute(int, 0, "What is mapped to graphs now.")
    used_mem_high = HighWaterMark(int, 1, "The most mapped since this was set to 0.")


class LiveSet(MutableSet[T]):
    """A set whose members are kept by the driver. Its operators give ordinary sets."""

    @classmethod
    def _from_iterable(cls, values: Iterable[Any]) -> set[Any]:
        return set(values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}Proxy({set(self)})"


class PeerAccessibleBySet(LiveSet[Device]):
    """The other devices that may use a pool's memory. Members are given as `Device` objects or ordinals."""

    __slots__ = ("_pool",)
    _pool: DeviceMemoryResource  # The resource sets this, as an `__init__` would add half to the cost of its property.

    def __iter__(self) -> Iterator[Device]:
        return map(Device, self._pool._peers())

    def __len__(self) -> int:
        return len(self._pool._peers())

    def __contains__(self, value: object) -> bool:
        return (value.device_id if isinstance(value, Device) else value) in self._pool._peers()

    def add(self, value: Device | int) -> None:
        """Give a device access."""
        self._pool._set_access(dict.fromkeys(self._peers([value]), True))

    def discard(self, value: Device | int) -> None:
        """Take a device's access away, if it has any."""
        if value in self:
            self._pool._set_access({int(value): False})

    def replace(self, values: Iterable[Device | int]) -> None:
        """Give access to exactly these devices."""
        wanted, present = self._peers(values), set(self._pool._peers())
        self._pool._set_access({peer: peer in wanted for peer in wanted ^ present})

    def update(self, *others: Iterable[Device | int]) -> None:
        """Give these devices access too."""
        self.replace(chain(self, *others))

    def difference_update(self, *others: Iterable[Device | int]) -> None:
        """Take these devices' access away."""
        self.replace(set(map(int, self)).difference(map(int, chain(*others))))

    def intersection_update(self, *others: Iterable[Device | int]) -> None:
        """Take access away from all devices but those in each of `others`."""
        self.replace(set(map(int, self)).intersection(*(map(int, other) for other in others)))

    def symmetric_difference_update(self, other: Iterable[Device | int]) -> None:
        """Give access to those of these devices that lack it, and take it from the rest of them."""
        self.replace(set(map(int, self)) ^ self._peers(other))

    def _peers(self, values: Iterable[Device | int]) -> set[int]:
        owner = self._pool.device_id
        peers = {Device(value).device_id for value in values} - {owner}
        for peer in peers:
            if not Device(peer).can_access_peer(owner):
                raise ValueError(f"Device {peer} has no way to reach the memory of device {owner}: copy it instead.")
        return peers
