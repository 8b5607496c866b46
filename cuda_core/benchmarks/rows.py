"""What is measured: a row per operation, and in it a statement per contender.

The names in a statement are attributes of that contender's class in contenders.py.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    name: str
    statements: dict[str, str]
    floor: str | None = None  # A function of floor.c.
    # Ours is at most so many times the floor, another contender, or itself in another row. None stands for 1.
    targets: tuple[tuple[float, str | None], ...] = ()
    method: str = "host_time"  # A method of worker.Worker.
    batches: int = 100
    calls: int = 200
    threads: int = 1
    # Slow rows that keep to one core: each lane has its own process, and lanes run side by side.
    lane: str | None = None
    is_warmed: bool = True  # Whether the statement runs once before it is timed.


def both(statement: str, **others: str) -> dict[str, str]:
    return {"ours": statement, "nvidia": statement, **others}


def capture(name: str, arguments: str, floor: str) -> Row:
    statement = f"""
builder = stream.create_graph_builder().begin_building()
for _ in range(1000):
    launch(builder, config, {arguments})
kept.append(builder.end_building())"""
    return Row(name, both(statement), floor, ((0.7, "nvidia"),), batches=25, calls=1)


def growth(
    name: str, statement: str, usual: int, floors: tuple[str | None, ...] = (None, None), only: str = "", **how: Any
) -> list[Row]:
    """An operation at its usual size and at ten times that. `name` and `statement` have a field for the size."""
    targets = (), ((12, name.format(usual)),)
    contenders = [only] if only else ["ours", "nvidia"]
    return [
        Row(name.format(size), dict.fromkeys(contenders, statement.format(size)), floor, target, **how)
        for size, floor, target in zip((usual, 10 * usual), floors, targets, strict=True)
    ]


def threaded(name: str, threads: int) -> Row:
    statements = both("launch(stream, config, empty)", cupy="empty((1,), (256,), (), stream=stream)")
    return Row(name, statements, None, AHEAD, "threaded_time", batches=15, calls=500, threads=threads)


def job(name: str, statement: str) -> Row:
    return Row(name, both(statement, cupy=statement), None, AHEAD, batches=25, calls=1)


def compiling(name: str, method: str, *targets: tuple[float, str], **how: Any) -> Row:
    statement = "compile(source)"
    return Row(name, both(statement, cupy=statement), None, targets, method, **how)


def batched(name: str, arguments: str, floor: str) -> Row:
    statement = f"""
with stream.batch() as batch:
    for value in values[::next(turns)]:
        launch(batch, config, {arguments})
stream.sync()"""
    return Row(name, {"ours": statement}, floor, ((0.25, "floor"),), calls=1)


def transfers(size: str, array: str, up: float, down: float, **how: Any) -> list[Row]:
    """Both directions, with the most that ours may take of a peer's time. The result is dropped off the clock."""
    uploads = {
        "ours": f"kept.append(device.to_device(host_{array}, stream=stream))",
        "cupy": f"kept.append(cupy.asarray(host_{array}))",
        "torch": f"kept.append(torch.from_numpy(host_{array}).to(device))",
    }
    downloads = {"ours": "to_numpy()", "cupy": "get()", "torch": "cpu().numpy()"}
    downloads = {name: f"kept.append({array}.{call})" for name, call in downloads.items()}
    return [
        Row(f"to_device, {size}", uploads, None, ((up, "cupy"), (up, "torch")), "device_time", **how),
        Row(f"to_numpy, {size}", downloads, None, ((down, "cupy"),), "device_time", **how),
    ]


def allocation(name: str, size: int) -> Row:
    statements = both(
        f"device.allocate({size}, stream=stream).close()",
        cupy=f"cupy.cuda.alloc({size})",
        torch=f"torch.empty({size}, dtype=torch.uint8, device=device)",
    )
    return Row(f"allocate and free {name}", statements, "allocate" if size == 4096 else None, ((1, "cupy"),))


def indexing(kernel: str, name: str) -> list[Row]:
    """A kernel of indexing.cu with each kind of parameter. Unchecked, an Array is to be as fast as a pointer."""
    ways = {"pointers": f"{name}, with pointers", "unchecked": "unchecked Arrays", "checked": "checked Arrays"}
    return [
        Row(
            label if way == "pointers" else f"{kernel}, with {label}",
            {"ours": f"launch(stream, *indexing[{kernel!r}, {way!r}])"},
            None,
            ((1.02, ways["pointers"]),) if way == "unchecked" else (),
            "device_time",
            batches=9,
            calls=10,
        )
        for way, label in ways.items()
    ]


NORMED = ((256, 1024), (8192, 4096), (16384, 8192))
SHAPED = (
    ("DeviceArrays", "stream", "d", "Array"),
    ("torch tensors", "torch_stream", "t", "Array"),
    ("torch tensors", "torch_stream", "t", "mdspan"),
    ("CuPy arrays", "cupy_stream", "c", "Array"),
)
BY_NAME = """
code = ObjectCode.from_cubin(libraries[{0}])
kept.append([code.get_kernel(f"k{{i}}") for i in range({0})])"""
AHEAD = ((1, "nvidia"), (1, "cupy"))
CHAIN = """
node = GraphDefinition().empty()
for _ in range({}):
    node = node.launch(config, add, a, b, c, scale, n)
del node
stream.sync()"""
FILL_CACHE = """
with TemporaryDirectory(dir="/dev/shm") as folder, Cache(folder, max_size_bytes=1 << 30) as cache:
    for key in range({}):
        cache[str(key)] = bytes(1024)"""
LAUNCH_BUFFERS = "launch(stream, config, add, a, b, c, scale, n)"

# fmt: off
ROWS = {row.name: row for row in (
    Row("launch, no arguments",
        both("launch(stream, config, empty)", cupy="empty((1,), (256,), ())"),
        "launch_empty", ((1.06, "floor"),)),
    Row("launch, 3 Buffers and 2 scalars",
        both(LAUNCH_BUFFERS),
        "launch_add", ((1.10, "floor"),)),
    Row("launch, the same with a new LaunchConfig",
        both("launch(stream, LaunchConfig(grid=1, block=256), add, a, b, c, scale, n)"),
        "launch_add", ((1.17, "floor"),)),
    Row("launch, 3 torch tensors",
        {"ours": "launch(torch_stream, config, add, ta, tb, tc, scale, n)",
         "nvidia": "launch(torch_stream, config, add, ta.data_ptr(), tb.data_ptr(), tc.data_ptr(), scale, n)",
         "triton": "add[(1,)](ta, tb, tc, scale, n)"},
        "launch_add", ((1.30, "floor"),)),
    Row("launch, the same off torch's stream",
        {"ours": "launch(stream, config, add, ta, tb, tc, scale, n)"},
        "launch_add", ((2, "floor"),)),
    Row("launch, 3 DeviceArrays",
        {"ours": "launch(stream, config, add, da, db, dc, scale, n)"},
        "launch_add", ((1.15, "floor"),)),
    Row("launch, 3 CuPy arrays",
        {"ours": "launch(cupy_stream, config, add, ca, cb, cc, scale, n)",
         "nvidia": "launch(cupy_stream, config, add, ca.data.ptr, cb.data.ptr, cc.data.ptr, scale, n)",
         "cupy": "add((1,), (256,), (ca, cb, cc, scale, n))",
         "numba": "add[1, 256, stream](a, b, c, scale, n)"},
        "launch_add", ((1.30, "floor"),)),
    *(Row(f"launch, 3 {arrays} for {kind} parameters",
          {"ours": f"launch({stream}, config, shaped[{kind!r}], {x}a, {x}b, {x}c, scale)"},
          "launch_add", ((1.35, "floor"),))
      for arrays, stream, x, kind in SHAPED),
    Row("program.kernel, compiled before",
        {"ours": "templates.kernel('scale', float32, 256)"},
        None, ((250, None),)),
    Row("8 heavy variants, on 8 threads",
        {"ours": "variants_on_threads()"},
        None, (), batches=1, calls=1, is_warmed=False),
    Row("the same through program.kernels",
        {"ours": "variants_in_workers()"},
        None, ((0.35, "8 heavy variants, on 8 threads"),), batches=1, calls=1, is_warmed=False),
    *indexing("copy", "copy 256 MiB"),
    *indexing("stencil", "five-point stencil of 256 MiB"),
    *indexing("product", "tiled product of 2,048² matrices"),
    Row("a torch operator written by hand, with custom_op",
        {"ours": "by_hand(ta, tb, scale)"}),
    Row("the same with ops.operator",
        {"ours": "operator(ta, tb, scale)", "triton": "add[(1,)](ta, tb, tc, scale, n)"},
        None, ((0.5, "a torch operator written by hand, with custom_op"), (1, "triton"))),
    Row("100 launches inside jax.jit, through buffer_callback",
        {"ours": "jax_chains[0](ja).block_until_ready()"},
        None, batches=15, calls=1),
    Row("the same through ops.operator",
        {"ours": "jax_chains[1](ja).block_until_ready()"},
        None, ((0.3, "100 launches inside jax.jit, through buffer_callback"),), batches=15, calls=1),
    Row("the same, of a kernel that checks bounds",
        {"ours": "jax_chains[2](ja).block_until_ready()"},
        None, ((0.3, "100 launches inside jax.jit, through buffer_callback"),), batches=15, calls=1),
    *(Row(f"tuned RMSNorm of {rows:,} x {columns:,} bfloat16, until done",
          dict.fromkeys(("ours", "torch", "triton"), f"rms_norm(*normed[{rows}, {columns}], 1e-6)"),
          None, (), "device_time", batches=9, calls=50)
      for rows, columns in NORMED),
    Row("launch and wait",
        both("launch(stream, config, empty); stream.sync()"),
        "launch_and_wait", ((1.06, "floor"),)),
    batched("200 launches in a batch, until done", "idle, c, value", "many_idle"),
    batched("the same, of a kernel that adds 256 numbers", "add, a, b, c, value, n", "many_adds"),
    Row("graph launch, one node",
        both("graph.launch(stream)"),
        "launch_graph", ((1.15, "floor"),)),
    Row("4 KiB device copy",
        both("b.copy_from(a, stream=stream)"),
        "copy_small", ((1.08, "floor"),)),
    allocation("4 KiB", 4096),
    allocation("1 MiB", 1 << 20),
    allocation("64 MiB", 64 << 20),
    Row("an empty array",
        {"ours": "device.empty((32, 32), 'f4', stream=stream)", "cupy": "cupy.empty((32, 32), 'f4')",
         "torch": "torch.empty((32, 32), device=device)"},
        None, ((1, "cupy"), (1, "torch"))),
    *transfers("4 KiB", "small", 1, 1, batches=25, calls=50),
    *transfers("16 MiB", "medium", 1, 1, batches=25, calls=1),
    *transfers("256 MiB", "large", 0.333, 0.167, batches=11, calls=1),
    Row("record an event",
        both("stream.record(event)", cupy="event.record()"),
        "record_event", ((1.7, "floor"),)),
    Row("create and close an event",
        both("device.create_event().close()"),
        "create_event", ((2, "floor"),)),
    Row("sync an idle stream",
        both("stream.sync()"),
        "sync_stream", ((1.15, "floor"),)),
    capture("capture 1,000 kernels, no arguments", "empty", "capture_empty"),
    capture("capture 1,000 kernels, 5 arguments", "add, a, b, c, scale, n", "capture_add"),
    Row("view of a torch tensor",
        both("StridedMemoryView.from_dlpack(ta, -1)"),
        None, ((0.5, "nvidia"),)),
    Row("view of a CuPy array",
        both("StridedMemoryView.from_dlpack(ca, -1)"),
        None, ((0.5, "nvidia"),)),
    Row("transpose 256 MiB (floor: a plain copy)",
        {"ours": "matrix.copy_from(transposed, stream, blocking=False)",
         "cupy": "cupy.copyto(matrix, transposed)",
         "torch": "matrix.copy_(transposed)"},
        "copy_large", ((1.25, "floor"), (1, "cupy"), (1, "torch")), "device_time", batches=9, calls=10),
    Row("import",
        both("from cuda.core import Device, LaunchConfig, Program, launch"),
        None, ((0.05, "nvidia"),), "import_time", batches=3),
    compiling("compile the same source again", "compile_again", (0.01, "nvidia")),
    compiling("compile it in a new process", "compile_in_new_process", (0.15, "nvidia"), (1, "cupy"), batches=3),
    compiling("compile it after an edit", "compile_edited", (0.35, "nvidia"), (1, "cupy"), batches=3, lane="compile"),
    job("solver, 1,000 small kernels", "solver.solve()"),
    job("solver, the same captured in a graph", "solver.solve_with_graph()"),
    threaded("launch from 1 thread", 1),
    threaded("launch from 8 threads", 8),
    *growth("launch with {} arguments", "launch(stream, config, *wide[{}])", 20, batches=25),
    *growth("build and destroy {:,} graph nodes", CHAIN, 10_000, ("chain_short", "chain_long"),
            batches=3, calls=1, lane="graphs"),
    *growth("allocate {:,} buffers, then free them", "[device.allocate(512, stream=stream) for _ in range({})]", 10_000,
            ("allocate_few", "allocate_many"), batches=3, calls=1, lane="buffers"),
    *growth("get_kernel by C++ name for each of {:,}", BY_NAME, 100, only="ours", batches=3, calls=1, lane="names"),
    Row("a process's first cache miss, beside 100,000 entries",
        {"ours": "compile(source)"},
        None, (), "first_miss", batches=3, lane="full cache"),
    *growth("store {:,} cache entries", FILL_CACHE, 200, batches=3, calls=1, lane="cache"),
    Row("resident KiB gained over a million kernels",
        both(LAUNCH_BUFFERS),
        None, ((1024, None),), "memory_gain", batches=100, calls=10_000, lane="memory"),
)}
# fmt: on
