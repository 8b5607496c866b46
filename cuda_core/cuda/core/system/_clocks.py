"""Clocks and performance states."""

from collections.abc import Iterable
from typing import Any

from cuda.core.system._nvml import Field, Item, Record, Records, embedded_items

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


class GpuDynamicPstatesUtilization(Item):
    """The load on one domain, which steers the performance state."""

    is_present = Field(bool, "b_is_present", "Whether the GPU has this domain.")
    percentage = Field(int, "percentage", "How much of the last second it was busy.")
    inc_threshold = Field(int, "inc_threshold", "The percentage above which the GPU may speed up.")
    dec_threshold = Field(int, "dec_threshold", "The percentage below which the GPU may slow down.")


class GpuDynamicPstatesInfo(Records[GpuDynamicPstatesUtilization]):
    """The load on each domain: graphics, frame buffer, video, bus, then spare ones."""

    def _unpack(self, structure: Any) -> Iterable[GpuDynamicPstatesUtilization]:
        return map(GpuDynamicPstatesUtilization, embedded_items(structure, "utilization", count=8, itemsize=16))
