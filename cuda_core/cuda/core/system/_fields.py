"""Field values: NVML's numbered counters and readings, fetched many at a time."""

import functools
from collections.abc import Iterable
from typing import Any

from cuda.bindings import nvml

from cuda.core.system._nvml import Field, Record, Records, items
from cuda.core.system.typing import FieldId

# The member of the union for each value type. cuda-bindings cuts `ul_val` to 32 bits, so `ull_val` is read for it.
UNION_MEMBERS = ("d_val", "ui_val", "ull_val", "ull_val", "sll_val", "si_val", "us_val")


def as_requests(field_ids: Iterable[int | tuple[int, int]]) -> list[tuple[int, int]]:
    """Make each request a pair, because cuda-bindings 13.3 leaves the scope of a bare id uninitialised."""
    requests = []
    for entry in field_ids:
        field, scope = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, 0)
        if not (isinstance(field, int) and isinstance(scope, int) and 0 <= field < 2**32 and 0 <= scope < 2**32):
            raise ValueError(f"{entry!r} is neither a FieldId nor a (FieldId, scope) pair.")
        requests.append((field, scope))
    return requests


class FieldValue(Record):
    """One field's value, or its failure."""

    field_id = Field(FieldId, "field_id", "The field.")
    scope_id = Field(int, "scope_id", "The part of the device that was asked about, such as a link.")
    timestamp = Field(int, "timestamp", "When it was sampled, in microseconds since 1970.")
    latency_usec = Field(int, "latency_usec", "How long NVML took to fetch it, in microseconds.")

    def __init__(self, structure: Any) -> None:
        super().__init__(structure)
        self._status = int(structure.nvml_return)
        if not self._status:
            self._value: int | float = getattr(structure.value, UNION_MEMBERS[structure.value_type]).item()

    @property
    def value(self) -> int | float:
        """The value. Raises this field's `NvmlError` if it could not be read."""
        try:
            nvml.check_status(self._status)
        except nvml.NvmlError as error:
            error.args = (f"{error} (in NVML's field {self._members['field_id']})",)
            raise
        return self._value


class FieldValues(Records[FieldValue]):
    """The result of `Device.get_field_values`, in the order asked. Each field succeeds or fails by itself."""

    def __init__(self, structures: Any) -> None:
        self._structures = structures

    @functools.cached_property
    def _records(self) -> tuple[FieldValue, ...]:  # type: ignore[override]
        """Unpacking a field takes ten times as long as NVML takes to read it, so that waits for the first use."""
        return tuple(map(FieldValue, items(self._structures)))

    def get_all_values(self) -> list[int | float]:
        """The bare values. Raises the first field's error, if any failed."""
        return [field.value for field in self]

    def validate(self) -> None:
        """Raise the first field's error, if any failed."""
        if any(field._status for field in self._records):
            self.get_all_values()
