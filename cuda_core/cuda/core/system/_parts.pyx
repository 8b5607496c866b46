# cython: binding=True
"""The parts of a device whose methods NVML answers so quickly that a step of Python would be much of their time."""

from cuda.core.system._calls cimport NvmlObject, code_of, make

from cuda.core.system._calls import as_requests, find_by_uuid, find_device, pair
from cuda.core.system._clocks import ClockOffsets, checked_pstate
from cuda.core.system._fields import FieldValues
from cuda.core.system._nvml import Reading
from cuda.core.system.typing import ClockId, ClockType, InforomObject


class ClockInfo(NvmlObject):
    """One clock domain of a device, from `Device.get_clock`."""

    def get_current_mhz(self, clock_id: ClockId | str = ClockId.CURRENT) -> int:
        """The clock's speed now, or the other value that `clock_id` names."""
        return (<NvmlObject?>self).ask("device_get_clock", code_of(ClockId, clock_id))

    def get_max_mhz(self) -> int:
        """The clock's top speed."""
        return (<NvmlObject?>self).ask("device_get_max_clock_info")

    def get_max_customer_boost_mhz(self) -> int:
        """The top boost speed that the board's maker set."""
        return (<NvmlObject?>self).ask("device_get_max_customer_boost_clock")

    def get_min_max_clock_of_pstate_mhz(self, pstate: int) -> tuple[int, int]:
        """The clock's range in a performance state (0 to 15)."""
        return pair((<NvmlObject?>self).ask("device_get_min_max_clock_of_p_state", checked_pstate(pstate)))

    def get_offsets(self, pstate: int) -> ClockOffsets:
        """The clock's offset and its limits in a performance state (0 to 15)."""
        return ClockOffsets((<NvmlObject?>self).ask("device_get_clock_offsets", checked_pstate(pstate)))


cdef object as_text(str name, object value):
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    raise TypeError(f"{name} must be a str or bytes, not {value!r}.")


class BaseGpu(NvmlObject):
    """The methods of `Device` that are as quick."""

    def __init__(
        self, *, index: int | None = None, uuid: bytes | str | None = None, pci_bus_id: bytes | str | None = None
    ) -> None:
        if (index is None) + (uuid is None) + (pci_bus_id is None) != 2:
            raise ValueError(f"Give exactly one of index, uuid and pci_bus_id, not {index=}, {uuid=}, {pci_bus_id=}.")
        if uuid is not None:
            handle = find_by_uuid(as_text("uuid", uuid))
        elif pci_bus_id is not None:
            handle = find_device("device_get_handle_by_pci_bus_id_v2", as_text("pci_bus_id", pci_bus_id))
        else:
            handle = find_device("device_get_handle_by_index_v2", index)
        (<NvmlObject?>self).stand_for(handle)

    @classmethod
    def _from_handle(cls, handle: int) -> Self:
        return make(cls, int(handle))

    def get_clock(self, clock_type: ClockType | str) -> ClockInfo:
        """One of its clocks."""
        return make(ClockInfo, (<NvmlObject?>self)._handle, code_of(ClockType, clock_type))

    def get_field_values(self, field_ids: Iterable[int | tuple[int, int]]) -> FieldValues:
        """Read several fields in one call. Each is a `FieldId`, or a (`FieldId`, scope) pair."""
        requests = as_requests(field_ids)
        return FieldValues((<NvmlObject?>self).ask("device_get_field_values", requests) if requests else ())


class InforomInfo(NvmlObject):
    """A board's non-volatile store of configuration and error counts."""

    image_version: Reading[str] = Reading(str, "inforom_image_version", "The version of the whole image.")
    configuration_checksum: Reading[int] = Reading(
        int, "inforom_configuration_checksum", "Equal on boards that are set up alike."
    )
    board_part_number: Reading[str] = Reading(str, "board_part_number", "The board's part number.")
    bbx_flush_time: Reading[tuple[int, int]] = Reading(
        pair, "last_bbx_flush_time", "When the black box was last flushed, and microseconds taken."
    )

    def get_version(self, inforom: InforomObject | str) -> str:
        """The version of one section."""
        return (<NvmlObject?>self).ask("device_get_inforom_version", code_of(InforomObject, inforom))

    def validate(self) -> None:
        """Verify the checksums, raising `CorruptedInforomError` if one is wrong."""
        (<NvmlObject?>self).ask("device_validate_inforom")
