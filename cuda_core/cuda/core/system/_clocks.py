"""Clocks and performance states."""

from typing import Any

from cuda.core.system._calls import NvmlObject, pair
from cuda.core.system._nvml import Field, Record, Records, embedded_items
from cuda.core.system.typing import ClockId

PSTATES = range(16)


def known_pstate(code: int) -> int | None:
    return code if code in PSTATES else None


def known_pstates(codes: list[int]) -> list[int]:
    return [code for code in codes if code in PSTATES]


def checked_pstate(pstate: int) -> int:
    if pstate not in PSTATES:
        raise ValueError(f"There is no performance state {pstate!r}: they run from 0 (fastest) to 15.")
    return pstate


class ClockOffsets(Record):
    """How far a clock is, and may be, shifted in one performance state."""

    clock_offset_mhz = Field(int, "clock_offset_m_hz", "The offset in force.")
    min_offset_mhz = Field(int, "min_clock_offset_m_hz", "The lowest offset allowed.")
    max_offset_mhz = Field(int, "max_clock_offset_m_hz", "The highest offset allowed.")


class ClockInfo(NvmlObject):
    """One clock domain of a device, from `Device.get_clock`."""

    def get_current_mhz(self, clock_id: ClockId | str = ClockId.CURRENT) -> int:
        """The clock's speed now, or the other value that `clock_id` names."""
        return int(self._call("get_clock", ClockId._encode(clock_id)))

    def get_max_mhz(self) -> int:
        """The clock's top speed."""
        return int(self._call("get_max_clock_info"))

    def get_max_customer_boost_mhz(self) -> int:
        """The top boost speed that the board's maker set."""
        return int(self._call("get_max_customer_boost_clock"))

    def get_min_max_clock_of_pstate_mhz(self, pstate: int) -> tuple[int, int]:
        """The clock's range in a performance state (0 to 15)."""
        return pair(self._call("get_min_max_clock_of_p_state", checked_pstate(pstate)))

    def get_offsets(self, pstate: int) -> ClockOffsets:
        """The clock's offset and its limits in a performance state (0 to 15)."""
        return ClockOffsets(self._call("get_clock_offsets", checked_pstate(pstate)))


class GpuDynamicPstatesUtilization(Record):
    """The load on one domain, which steers the performance state."""

    is_present = Field(bool, "b_is_present", "Whether the GPU has this domain.")
    percentage = Field(int, "percentage", "How much of the last second it was busy.")
    inc_threshold = Field(int, "inc_threshold", "The percentage above which the GPU may speed up.")
    dec_threshold = Field(int, "dec_threshold", "The percentage below which the GPU may slow down.")


class GpuDynamicPstatesInfo(Records[GpuDynamicPstatesUtilization]):
    """The load on each domain: graphics, frame buffer, video, bus, then spare ones."""

    def __init__(self, structure: Any) -> None:
        domains = embedded_items(structure, "utilization", count=8, itemsize=16)
        super().__init__(map(GpuDynamicPstatesUtilization, domains))
