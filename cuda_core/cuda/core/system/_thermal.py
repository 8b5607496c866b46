"""Temperatures, fans and coolers."""

import warnings
from collections.abc import Iterable
from typing import Any

from cuda.core.system._calls import NvmlObject, call, code_of, pair
from cuda.core.system._nvml import Field, Item, Reading, Record, Records, Setting, embedded_items
from cuda.core.system.typing import (
    CoolerControl,
    CoolerTarget,
    DeviceArch,
    FanControlPolicy,
    TemperatureThresholds,
    ThermalController,
    ThermalTarget,
)

GPU_DIE_SENSOR = 0
MAX_SENSORS = 3
LAST_DEPRECATED, DEPRECATED_FROM = TemperatureThresholds.GPU_MAX._code, DeviceArch.ADA.value


class FanInfo(NvmlObject):
    """One fan of a device, from `Device.get_fan`. Speeds are those asked of the fan: a blocked one reads the same."""

    speed = Setting(int, "fan_speed_v2", "Percent of full speed. Setting it needs root and ends automatic control.")
    speed_rpm = Reading(int, "fan_speed_rpm", "Revolutions a minute.")
    target_speed = Reading(int, "target_fan_speed", "The percentage that the fan is heading for.")
    control_policy = Reading(FanControlPolicy._decode, "fan_control_policy_v2", "What sets the speed.")

    @property
    def min_max_speed(self) -> tuple[int, int]:
        """The percentages between which `speed` can be set."""
        return pair(call("device_get_min_max_fan_speed", self._handle))

    def set_default_speed(self) -> None:
        """Hand the fan back to automatic control. Needs root."""
        self._call("device_set_default_fan_speed_v2")


class CoolerInfo(Record):
    """A device's cooler."""

    signal_type = Field(CoolerControl._find, "signal_type", "How it is controlled, or None if it is not.")
    target = Field(CoolerTarget._unpack, "target", "What it cools.")


class ThermalSensor(Item):
    """One thermal sensor. Temperatures are in degrees Celsius."""

    controller = Field(ThermalController._decode, "controller", "The chip that reads it.")
    target = Field(lambda code: ThermalTarget._find(code) or ThermalTarget.NONE, "target", "What it measures.")
    current_temp = Field(int, "current_temp", "Its reading.")
    default_min_temp = Field(int, "default_min_temp", "The bottom of its default range.")
    default_max_temp = Field(int, "default_max_temp", "The top of its default range.")


class ThermalSettings(Records[ThermalSensor]):
    """The sensors that `Temperature.get_thermal_settings` found."""

    def _unpack(self, structure: Any) -> Iterable[ThermalSensor]:
        count = min(structure.count, MAX_SENSORS)
        return map(ThermalSensor, embedded_items(structure, "sensor", count, itemsize=20))


class Temperature(NvmlObject):
    """A device's temperatures, in degrees Celsius."""

    margin = Reading(int, "margin_temperature", "How far the GPU is below the nearest slowdown threshold.")

    def get_sensor(self) -> int:
        """The temperature of the GPU die."""
        degrees: int = self._call("device_get_temperature_v", GPU_DIE_SENSOR)
        return degrees

    def get_threshold(self, threshold_type: TemperatureThresholds | str) -> int:
        """A threshold. From Ada on, NVML deprecates the shutdown, slowdown and maximum ones, and this warns."""
        code = code_of(TemperatureThresholds, threshold_type)
        if code <= LAST_DEPRECATED and self._call("device_get_architecture") >= DEPRECATED_FROM:
            warnings.warn(
                f"NVML deprecates the {threshold_type} threshold from Ada on. "
                "Pass a FieldId.DEV_TEMPERATURE_* to Device.get_field_values instead.",
                DeprecationWarning,
                stacklevel=2,
            )
        return int(self._call("device_get_temperature_threshold", code))

    def get_thermal_settings(self, sensor_index: ThermalTarget | str) -> ThermalSettings:
        """Read thermal sensors; "all" reads every one."""
        return ThermalSettings(self._call("device_get_thermal_settings", code_of(ThermalTarget, sensor_index)))
