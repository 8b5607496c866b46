"""The objects whose pickles are kept in `fixtures/`, and the script that writes a release's files.

To add a release, run this file with that release on the path, on a GPU or the fake driver: `samples.py FOLDER`.
"""

import dataclasses
import pickle
import sys
from pathlib import Path

from cuda import core
from cuda.core import graph, texture, typing, utils

CACHE_ENTRIES = {b"\x00\xff bytes": b"first", "text \u00e9": bytes(range(256)), "empty": b""}
CACHED_SOURCE = 'extern "C" __global__ void scale(float by, float* x) { *x *= by; }'

# The fields that are not plain switches. `with_every_field` turns the others on.
PROGRAM_FIELDS = {
    "name": "golden.cu",
    **dict.fromkeys(["check_bounds", "compiler"]),  # The first release does not have these.
    "arch": "sm_90",
    "ptxas_options": ["-v"],
    "max_register_count": 32,
    "define_macro": [("N", "4"), "FAST"],
    "undefine_macro": "SLOW",
    "include_path": ["include"],
    "pre_include": "first.h",
    "std": "c++20",
    "optimization_info": "inline",
    "diag_error": 177,
    "diag_suppress": [550],
    "diag_warn": (186,),
    "time": "time.csv",
    "split_compile": 2,
    "fdevice_time_trace": "trace.json",
    "frandom_seed": "7",
    "ofast_compile": "min",
    "create_pch": "new.pch",
    "use_pch": "old.pch",
    "pch_dir": "pch",
    "extra_sources": [("more", b"BC")],
    "headers": {"a.h": "#define A 1"},
    "extra_flags": ["-w"],
}
LINKER_FIELDS = {
    "name": "golden",
    "arch": "sm_90",
    "max_register_count": 32,
    "optimization_level": 3,
    "kernels_used": ["k"],
    "variables_used": "v",
    "ptxas_options": ["-v"],
    "split_compile": 2,
    "split_compile_extended": 4,
    "numba_debug": None,  # It is deprecated.
}


def with_every_field(cls, **values):
    return cls(**{field.name: values.get(field.name, True) for field in dataclasses.fields(cls)})


def samples():
    """One object of each public class that pickles by value, by the class's name."""
    array = {"shape": (8, 4), "format": typing.ArrayFormatType.FLOAT32, "num_channels": 2}
    objects = [
        core.Device(0),
        # `l2_window` is left out: it holds a buffer, which means nothing once its process has ended.
        core.LaunchConfig(
            (4, 3, 2), (2, 1, 1), (8, 4, 2), 1024, False, True, "SPREAD", -1,
            shared_memory_carveout=50, sync_domain="remote",
        ),
        with_every_field(core.ProgramOptions, **PROGRAM_FIELDS),
        with_every_field(core.LinkerOptions, **LINKER_FIELDS),
        core.StreamOptions(nonblocking=False, priority=-1),
        with_every_field(core.EventOptions),
        core.ContextOptions(resources=[]),
        core.SMResourceOptions([8, 16], 2, 4, True),
        core.WorkqueueResourceOptions(next(iter(typing.WorkqueueSharingScopeType)), 4),
        core.DeviceMemoryResourceOptions(True, 1 << 30),
        core.PinnedMemoryResourceOptions(True, 1 << 30, 0),
        core.ManagedMemoryResourceOptions(0, typing.ManagedMemoryLocationType.DEVICE),
        core.VirtualMemoryResourceOptions(gpu_direct_rdma=True, addr_align=1 << 21, peers=(1,)),
        core.TensorMapDescriptorOptions((8, 8), (1, 2), typing.TensorMapDataType.FLOAT32),
        utils.CopyOptions(utils.MemcpySrcAccessOrder.ANY, core.Host(), core.Device(0)),
        utils.Timing((0.5, 1.5)),
        with_every_field(graph.GraphCompleteOptions, upload_stream=None),
        with_every_field(graph.GraphDebugPrintOptions),
        texture.OpaqueArrayOptions(**array, is_surface_load_store=True),
        texture.MipmappedArrayOptions(**array, num_levels=2),
        texture.TextureObjectOptions(typing.AddressModeType.BORDER, srgb=True, border_color=(0.0, 0.5, 1.0, 1.0)),
    ]  # fmt: skip
    named = {type(each).__name__: each for each in objects}
    return named | {"LaunchConfig-cooperative": core.LaunchConfig(grid=2, block=32, is_cooperative=True)}


def write(folder):
    folder.mkdir(parents=True)
    for name, value in samples().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
    code = core.Program(CACHED_SOURCE, options={"arch": "sm_90"}).compile("cubin")
    utils.FileStreamProgramCache(folder / "program-cache").update(CACHE_ENTRIES | {"code": code})


if __name__ == "__main__":
    write(Path(sys.argv[1]))
