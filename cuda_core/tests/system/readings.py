"""Every read-only member, with the value that it has over the stand-in. On a real GPU it has that value's type."""

from cuda.core.system import typing as t

READINGS = {
    "system.get_num_devices()": 2,
    "system.get_user_mode_driver_version()": (13, 2),
    "system.get_kernel_mode_driver_version()": (580, 65, 6),
    "system.get_nvml_version()": (13, 580, 65, 6),
    "system.get_driver_branch()": "r580_00",
    "system.Device.get_device_count()": 2,
    "[each.index for each in system.Device.get_all_devices()]": [0, 1],
    "[each.index for each in system.Device.get_all_devices_with_cpu_affinity(1)]": [1],
    "[each.index for each in device.get_topology_nearest_gpus('hostbridge')]": [1],
    "[each.index for each in device.get_topology_nearest_gpus('single')]": [],
    "system.get_p2p_status(device, device, 'nvlink')": t.GpuP2PStatus.GPU_NOT_SUPPORTED,
    "device.name": "Stand-in GPU",
    "device.brand": "NVIDIA",
    "device.arch.name": "AMPERE",
    "device.cuda_compute_capability": (8, 6),
    "device.index": 1,
    "device.uuid": "GPU-aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee",
    "device.uuid_without_prefix": "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee",
    "device.pci_bus_id": "00000001:2C:03.0",
    "device.serial": "1234567",
    "device.module_id": 3,
    "device.minor_number": 4,
    "device.numa_node_id": 5,
    "device.addressing_mode": t.AddressingMode.ATS,
    "device.is_c2c_enabled": True,
    "device.is_display_connected": True,
    "device.is_display_active": False,
    "device.is_persistence_mode_enabled": True,
    "device.is_auto_boosted_clocks_enabled": (True, False),
    "device.num_fans": 2,
    "device.performance_state": 2,
    "device.supported_pstates": [0, 2, 8],
    "len(device.dynamic_pstates_info)": 8,
    "device.current_clock_event_reasons": [t.ClocksEventReasons.GPU_IDLE, t.ClocksEventReasons.SW_POWER_CAP],
    "device.supported_clock_event_reasons": list(t.ClocksEventReasons)[1:10],
    "device.get_supported_event_types()": [
        t.EventType.PSTATE,
        t.EventType.XID_CRITICAL_ERROR,
        t.EventType.GPU_RECOVERY_ACTION,
    ],
    "device.get_cpu_affinity()[:2]": [1, 3],
    "device.get_memory_affinity('socket')[:2]": [1, 3],
    "device.get_nvlink_count()": 3,
    "[link.state for link in device.get_nvlinks()]": [True, False, True],
    "[(each.pid, each.used_gpu_memory) for each in device.compute_running_processes]": [(41, 2**33)],
}

# fmt: off
PARTS = {
    "attributes": {
        "multiprocessor_count": 11, "shared_copy_engine_count": 12, "shared_decoder_count": 13,
        "shared_encoder_count": 14, "shared_jpeg_count": 15, "shared_ofa_count": 16, "gpu_instance_slice_count": 17,
        "compute_instance_slice_count": 18, "memory_size_mb": 19,
    },
    "memory_info": {"total": 80 << 30, "reserved": 1 << 30, "free": 70 << 30, "used": 9 << 30},
    "bar1_memory_info": {"total": 256, "free": 200, "used": 56},
    "utilization": {"gpu": 70, "memory": 30},
    "repair_status": {"channel_repair_pending": True, "tpc_repair_pending": False},
    "cooler": {"signal_type": t.CoolerControl.VARIABLE, "target": [t.CoolerTarget.GPU, t.CoolerTarget.POWER_SUPPLY]},
    "dynamic_pstates_info[0]": {"is_present": True, "percentage": 50, "inc_threshold": 80, "dec_threshold": 20},
    "get_clock('memory')": {
        "get_current_mhz()": 1020, "get_current_mhz('customer_boost_max')": 1023, "get_max_mhz()": 2002,
        "get_max_customer_boost_mhz()": 1902, "get_min_max_clock_of_pstate_mhz(0)": (202, 1800),
    },
    "get_clock('graphics').get_offsets(0)": {"clock_offset_mhz": 0, "min_offset_mhz": -200, "max_offset_mhz": 300},
    "get_fan(1)": {
        "speed": 41, "speed_rpm": 3001, "target_speed": 51, "min_max_speed": (30, 100),
        "control_policy": t.FanControlPolicy.MANUAL,
    },
    "temperature": {"get_sensor()": 45, "margin": 38, "get_threshold('acoustic_max')": 96},
    "temperature.get_thermal_settings('all')[0]": {
        "controller": t.ThermalController.GPU_INTERNAL, "target": t.ThermalTarget.GPU, "current_temp": 45,
        "default_min_temp": -5, "default_max_temp": 110,
    },
    "inforom": {
        "image_version": "G520.02", "configuration_checksum": 77, "board_part_number": "692-2G5",
        "bbx_flush_time": (1700, 25), "get_version('ecc')": "2.1", "validate()": None,
    },
    "mig": {"mode": True, "pending_mode": False, "is_mig_device": False, "device_count": 1},
    "pci_info": {
        "bus_id": "00000001:2C:03.0", "domain": 1, "bus": 0x2C, "device": 3, "vendor_id": 0x10DE, "device_id": 0x2330,
        "subsystem_id": 0x16C1, "base_class": 4, "sub_class": 2, "current_link_generation": 3, "link_generation": 4,
        "max_link_generation": 5, "current_link_width": 8, "max_link_width": 16, "replay_counter": 9,
        "tx_throughput": 600, "rx_throughput": 601,
    },
    "get_nvlink(2)": {"state": True, "version": (3, 1)},
    "get_field_values([(2, 0)])[0]": {"value": 2**32 - 1, "scope_id": 0, "timestamp": 1000, "latency_usec": 12},
}
# fmt: on
READINGS |= {f"device.{part}.{name}": value for part, members in PARTS.items() for name, value in members.items()}


def has_type_of(value, example):
    if type(value) is not type(example):
        return False
    return not isinstance(example, list | tuple) or not example or all(has_type_of(each, example[0]) for each in value)
