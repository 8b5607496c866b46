"""A process in which libnvidia-ml.so.1 is a table of canned answers, for two GPUs and one MIG instance.

`python nvml_stand_in.py FOLDER` builds the library in FOLDER, then evaluates the source that it is sent. Test code
that changes a GPU's settings exists only as such source, so it cannot run in a process that holds the real library.
"""

import ast
import ctypes
import pickle
import struct
import subprocess
import sys
import warnings
from collections import namedtuple
from pathlib import Path

GPU0, GPU1, MIG = 0x100, 0x101, 0x200
EVENT_SET, SYSTEM_EVENT_SET = 0x300, 0x301
UUIDS = {
    GPU0: b"GPU-00000000-1111-2222-3333-444444444444",
    GPU1: b"GPU-aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee",
    MIG: b"MIG-99999999-8888-7777-6666-555555555555",
}
BUS_IDS = {GPU0: b"00000000:1B:00.0", GPU1: b"00000001:2C:03.0", MIG: b""}
# Field id -> value type, its format, the value. 91 is the number of NVLinks.
FIELDS = {1: (0, "d", 2.5), 2: (1, "I", 2**32 - 1), 3: (2, "L", 2**40), 4: (3, "Q", 2**64 - 1), 5: (4, "q", -(2**40))}
FIELDS |= {6: (5, "i", -7), 7: (6, "H", 65535), 91: (1, "I", 3)}

Status = namedtuple("Status", "code")
INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE, TIMEOUT = map(Status, (2, 3, 6, 7, 10))
calls = []
pending_system_events = []


def put(address, layout, *values):
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


def get(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def find(table, text):
    return next((handle for handle, name in table.items() if name == ctypes.string_at(text)), NOT_FOUND)


def array(count, address, layout, items):
    """NVML's way to return a list: the caller asks for its length, then for its items."""
    (room,) = get(count, "I")
    put(count, "I", len(items))
    if room and address:
        put(address, layout * len(items), *(value for item in items for value in item))
    return INSUFFICIENT_SIZE if room < len(items) and layout != "P" else ()


def field_values(_, count, address):
    for entry in range(address, address + 40 * count, 40):
        field, scope = get(entry, "II")
        kind, layout, value = FIELDS.get(field, (1, "I", 0))
        put(entry + 8, "qqii" + layout, 1000 + scope, 12, kind, 0 if field in FIELDS else NOT_SUPPORTED.code, value)
    return ()


def clear_fields(_, count, address):
    calls.append(("cleared", [get(address + 40 * i, "II") for i in range(count)]))
    return ()


def clock_offsets(_, address):
    clock, pstate = get(address + 4, "II")
    put(address + 12, "iii", 10 * clock + pstate, -200, 300)
    return ()


def fan_rpm(_, address):
    put(address + 8, "I", 3000 + get(address + 4, "I")[0])
    return ()


def register_system_events(address):
    calls.append(("registered", *get(address + 8, "QP")))
    pending_system_events[:] = [(2, 0x12C03), (1, 0x1B00)]
    return ()


def system_events(address):
    _, _, _, data, room = get(address, "IIPPI")
    events = pending_system_events[:room]
    del pending_system_events[:room]
    for i, event in enumerate(events):
        put(data + 16 * i, "QI", *event)
    put(address + 28, "I", len(events))
    return () if events else TIMEOUT


def mask(_, words, address):
    put(address, f"{words}Q", 0b1010, *[1] * (words - 1))
    return ()


# Name -> parameters, answer. `p` and `i` are 64- and 32-bit inputs, and `*FORMAT` is an output, with
# `+N` if it starts N bytes in. The answer is the outputs' values, a Status, or a function from the inputs to either.
FUNCTIONS = {
    "Init_v2": ("", ()),
    "SystemGetDriverVersion": ("*10s", b"580.65.06"),
    "SystemGetNVMLVersion": ("*13s", b"13.580.65.06"),
    "SystemGetCudaDriverVersion": ("*i", 13020),
    "SystemGetDriverBranch": ("*8s+4", b"r580_00"),
    "SystemGetProcessName": ("i *8s", lambda pid: b"python" if pid == 41 else NOT_FOUND),
    "SystemGetTopologyGpuSet": ("i p p", lambda cpu, *out: array(*out, "P", [(GPU0,), (GPU1,)][cpu:])),
    "SystemEventSetCreate": ("*P+8", SYSTEM_EVENT_SET),
    "SystemRegisterEvents": ("p", register_system_events),
    "SystemEventSetWait": ("p", system_events),
    "SystemEventSetFree": ("", ()),
    "EventSetCreate": ("*P", EVENT_SET),
    "EventSetWait_v2": ("p *PQQII i", (GPU1, 8, 79, 5, 6)),
    "EventSetFree": ("p", ()),
    "DeviceRegisterEvents": ("p p p", ()),
    "DeviceGetSupportedEventTypes": ("p *Q", 4 | 8 | 32768),
    "DeviceGetCount_v2": ("*I", 2),
    "DeviceGetHandleByIndex_v2": ("i *P", lambda index: GPU0 + index if index < 2 else INVALID_ARGUMENT),
    "DeviceGetHandleByUUID": ("p *P", lambda text: find(UUIDS, text)),
    "DeviceGetHandleByPciBusId_v2": ("p *P", lambda text: find(BUS_IDS, text)),
    "DeviceGetIndex": ("p *I", lambda device: device - GPU0),
    "DeviceGetUUID": ("p *41s", UUIDS.get),
    "DeviceGetName": ("p *16s", b"Stand-in GPU"),
    "DeviceGetSerial": ("p *8s", b"1234567"),
    "DeviceGetBrand": ("p *i", 14),
    "DeviceGetArchitecture": ("p *I", 7),
    "DeviceGetCudaComputeCapability": ("p *i *i", (8, 6)),
    "DeviceGetAddressingMode": ("p *I+4", 2),
    "DeviceGetModuleId": ("p *I", 3),
    "DeviceGetMinorNumber": ("p *I", 4),
    "DeviceGetNumaNodeId": ("p *I", 5),
    "DeviceGetAttributes_v2": ("p *8IQ", tuple(range(11, 20))),
    "DeviceGetC2cModeInfoV": ("p *I", 1),
    "DeviceGetDisplayMode": ("p *I", 1),
    "DeviceGetDisplayActive": ("p *I", 0),
    "DeviceGetPersistenceMode": ("p *I", 1),
    "DeviceSetPersistenceMode": ("p i", ()),
    "DeviceGetRepairStatus": ("p *II+4", (1, 0)),
    "DeviceGetUtilizationRates": ("p *II", (70, 30)),
    "DeviceGetMemoryInfo_v2": ("p *4Q+8", (80 << 30, 1 << 30, 70 << 30, 9 << 30)),
    "DeviceGetBAR1MemoryInfo": ("p *3Q", (256, 200, 56)),
    "DeviceGetComputeRunningProcesses_v3": ("p p p", lambda _, *out: array(*out, "IQII", [(41, 2**33, 1, 2)])),
    "DeviceGetMemoryAffinity": ("p i p i", lambda *inputs: mask(*inputs[:3])),
    "DeviceGetCpuAffinityWithinScope": ("p i p i", lambda *inputs: mask(*inputs[:3])),
    "DeviceSetCpuAffinity": ("p", ()),
    "DeviceClearCpuAffinity": ("p", ()),
    "DeviceGetClock": ("p i i *I", lambda _, clock, which: 1000 + 10 * clock + which),
    "DeviceGetMaxClockInfo": ("p i *I", lambda _, clock: 2000 + clock),
    "DeviceGetMaxCustomerBoostClock": ("p i *I", lambda _, clock: 1900 + clock),
    "DeviceGetMinMaxClockOfPState": ("p i i *I *I", lambda _, clock, pstate: (200 + clock, 1800 + pstate)),
    "DeviceGetClockOffsets": ("p p", clock_offsets),
    "DeviceGetAutoBoostedClocksEnabled": ("p *I *I", (1, 0)),
    "DeviceGetCurrentClocksEventReasons": ("p *Q", 1 | 4),
    "DeviceGetSupportedClocksEventReasons": ("p *Q", 511),
    "DeviceGetPerformanceState": ("p *I", 2),
    "DeviceGetSupportedPerformanceStates": ("p *16I", (0, 2, 8, *[32] * 13)),
    "DeviceGetDynamicPstatesInfo": ("p *32I+4", (1, 50, 80, 20, *range(28))),
    "DeviceGetNumFans": ("p *I", 2),
    "DeviceGetFanSpeed_v2": ("p i *I", lambda _, fan: 40 + fan),
    "DeviceGetTargetFanSpeed": ("p i *I", lambda _, fan: 50 + fan),
    "DeviceGetFanSpeedRPM": ("p p", fan_rpm),
    "DeviceGetMinMaxFanSpeed": ("p *I *I", (30, 100)),
    "DeviceGetFanControlPolicy_v2": ("p i *I", lambda _, fan: fan),
    "DeviceSetFanSpeed_v2": ("p i i", ()),
    "DeviceSetDefaultFanSpeed_v2": ("p i", ()),
    "DeviceGetCoolerInfo": ("p *II+8", (2, 2 | 8)),
    "DeviceGetTemperatureV": ("p *i+8", 45),
    "DeviceGetMarginTemperature": ("p *i+4", 38),
    "DeviceGetTemperatureThreshold": ("p i *I", lambda _, threshold: 90 + threshold),
    "DeviceGetThermalSettings": ("p i *11i", (2, 1, -5, 110, 45, 1, -1, 0, 95, 50, 2)),
    "DeviceGetFieldValues": ("p i p", field_values),
    "DeviceClearFieldValues": ("p i p", clear_fields),
    "DeviceGetInforomVersion": ("p i *4s", lambda _, part: b"2.%d" % part),
    "DeviceGetInforomImageVersion": ("p *8s", b"G520.02"),
    "DeviceGetInforomConfigurationChecksum": ("p *I", 77),
    "DeviceGetBoardPartNumber": ("p *8s", b"692-2G5"),
    "DeviceGetLastBBXFlushTime": ("p *Q *L", (1700, 25)),
    "DeviceValidateInforom": ("p", ()),
    "DeviceGetMigMode": ("p *I *I", (1, 0)),
    "DeviceSetMigMode": ("p i *i", 0),
    "DeviceIsMigDeviceHandle": ("p *I", lambda device: device == MIG),
    "DeviceGetMaxMigDeviceCount": ("p *I", 1),
    "DeviceGetMigDeviceHandleByIndex": ("p i *P", lambda _, index: NOT_FOUND if index else MIG),
    "DeviceGetDeviceHandleFromMigDeviceHandle": ("p *P", GPU1),
    "DeviceGetPciInfoExt": ("p *7I17s+4", lambda device: (1, 0x2C, 3, 0x233010DE, 0x16C1, 4, 2, BUS_IDS[device])),
    "DeviceGetMaxPcieLinkGeneration": ("p *I", 4),
    "DeviceGetGpuMaxPcieLinkGeneration": ("p *I", 5),
    "DeviceGetCurrPcieLinkGeneration": ("p *I", 3),
    "DeviceGetMaxPcieLinkWidth": ("p *I", 16),
    "DeviceGetCurrPcieLinkWidth": ("p *I", 8),
    "DeviceGetPcieReplayCounter": ("p *I", 9),
    "DeviceGetPcieThroughput": ("p i *I", lambda _, direction: 600 + direction),
    "DeviceGetNvLinkState": ("p i *I", lambda _, link: link != 1),
    "DeviceGetNvLinkVersion": ("p i *I", lambda _, link: 3 + link),
    "DeviceGetTopologyNearestGpus": ("p i p p", lambda _, level, *out: array(*out, "P", [(GPU1,)] * (level >= 30))),
    "DeviceGetTopologyCommonAncestor": ("p p *I", 30),
    "DeviceGetP2PStatus": ("p p i *I", lambda first, second, capability: capability),
}
answers = {}  # Overrides, for one request.


def answer(name, arguments):
    parameters, reply = FUNCTIONS[name]
    pairs = list(zip(parameters.split(), arguments, strict=False))
    inputs = [value & (2**32 - 1) if kind == "i" else value for kind, value in pairs if kind in "pi"]
    calls.append((name, *inputs))
    reply = answers.get(name, reply)
    reply = reply(*inputs) if callable(reply) else reply
    if isinstance(reply, Status):
        return reply.code
    values = list(reply) if isinstance(reply, tuple) else [reply]
    for kind, address in pairs:
        if kind.startswith("*"):
            layout, _, offset = kind[1:].partition("+")
            count = len(struct.unpack(layout, bytes(struct.calcsize(layout))))
            put(address + int(offset or 0), layout, *values[:count])
            del values[:count]
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def hook(name, arguments):
    return answer(name.decode(), arguments[:5])


def load(folder):
    source = 'int (*hook)(const char*, long*);\nconst char* nvmlErrorString(int code) { return "stand-in error"; }\n'
    for name in FUNCTIONS:
        source += f"int nvml{name}(long a, long b, long c, long d, long e)"
        source += f' {{ return hook("{name}", (long[]){{a, b, c, d, e}}); }}\n'
    path = folder.resolve() / "libnvidia-ml.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    # Loaded first and globally, it answers both lookups by symbol and any later dlopen of that name.
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(hook, ctypes.c_void_p).value
    return path


def require_only(path):
    """Exit unless `path` is the only NVML in this process, once cuda-bindings has looked up all its functions."""
    from cuda.bindings import nvml

    nvml.error_string(0)
    maps = Path("/proc/self/maps").read_text().splitlines()
    loaded = {line.split(maxsplit=5)[5] for line in maps if "libnvidia-ml" in line}
    if loaded != {str(path)}:
        sys.exit(f"refusing to run beside another NVML: {sorted(loaded)}")


def evaluate(source):
    """Run `source` with `system`, `typing` and `device` (GPU 1) defined. Its value is that of a final expression."""
    from cuda.core import system
    from cuda.core.system import typing

    answers.clear()
    names = globals() | {"system": system, "typing": typing, "device": system.Device(index=1)}
    calls.clear()
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.parse("None", mode="eval").body
    value = error = message = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(compile(tree, "<test>", "exec"), names)
            value = eval(compile(ast.Expression(last), "<test>", "eval"), names)
        except Exception as raised:
            error, message = type(raised), str(raised)
        names.clear()
    return value, error, message, list(calls), [(w.category, w.filename) for w in caught]


def serve(folder):
    path = load(folder)
    while sys.stdin.buffer.peek():
        source = pickle.load(sys.stdin.buffer)
        require_only(path)
        pickle.dump(evaluate(source), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
