"""Field values: NVML's numbered counters and readings, fetched many at a time."""

from collections.abc import Iterable
from typing import Any

from cuda.bindings import nvml

from cuda.core.system._nvml import Field, Item, Records, items
from cuda.core.system.typing import FieldId

# The member of the union for each value type. cuda-bindings cuts `ul_val` to 32 bits, so `ull_val` is read for it.
UNION_MEMBERS = ("d_val", "ui_val", "ull_val", "ull_val", "sll_val", "si_val", "us_val")


def number_in(structure: Any) -> int | float:
    number: int | float = getattr(structure.value, UNION_MEMBERS[structure.value_type]).item()
    return number


def only_value(structures: Any) -> int | float:
    """The value of the one field in an array, without the cost of copying the rest of it."""
    field = structures[0]
    return FieldValue(field).value if field.nvml_return else number_in(field)


class FieldValue(Item):
    """One field's value, or its failure."""

    field_id = Field(FieldId, "field_id", "The field.")
    scope_id = Field(int, "scope_id", "The part of the device that was asked about, such as a link.")
    timestamp = Field(int, "timestamp", "When it was sampled, in microseconds since 1970.")
    latency_usec = Field(int, "latency_usec", "How long NVML took to fetch it, in microseconds.")

    def __init__(self, structure: Any) -> None:
        super().__init__(structure)
        self._status = int(structure.nvml_return)
        if not self._status:
            self._value = number_in(structure)

    @property
    def value(self) -> int | float:
        """The value. Raises this field's `NvmlError` if it could not be read."""
        try:
            nvml.check_status(self._status)
        except nvml.NvmlError as error:
            error.args = (f"{error} (in NVML's field {self._structure.field_id})",)
            raise
        return self._value


class FieldValues(Records[FieldValue]):
    """The result of `Device.get_field_values`, in the order asked. Each field succeeds or fails by itself."""

    def _unpack(self, structure: Any) -> Iterable[FieldValue]:
        return map(FieldValue, items(structure))

    def get_all_values(self) -> list[int | float]:
        """The bare values. Raises the first field's error, if any failed."""
        return [field.value for field in self]

    def validate(self) -> None:
        """Raise the first field's error, if any failed."""
        for field in self._unpacked():
            if field._status:
                self.get_all_values()
