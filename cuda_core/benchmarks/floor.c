// The floor: each operation as a C loop over the bare driver. Every function returns the first failing status.
#include <Python.h>
#include <cuda.h>

#define TRY(call) do { CUresult status = (call); if (status) return status; } while (0)
#define LOOP(name, body) int name(int count) { while (count--) { body; } return 0; }

static const size_t SMALL = 4096, LARGE = 256 << 20;
static CUstream stream;
static CUevent event;
static CUmemoryPool pool;
static CUfunction empty, add, idle;
static CUgraph captured;
static CUgraphExec one_node;
static CUdeviceptr a, b, c, large;
static float scale = 2;
static int n = 256;
static void* arguments[] = {&a, &b, &c, &scale, &n};
static CUlaunchConfig config = {1, 1, 1, 256, 1, 1};

// Runs between batches, off the clock.
int drain(void) {
    if (captured) TRY(cuGraphDestroy(captured));
    captured = 0;
    return cuCtxSynchronize();
}

static int capture(int launches, CUfunction kernel, void** parameters) {
    TRY(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    while (launches--) TRY(cuLaunchKernelEx(&config, kernel, parameters, 0));
    return cuStreamEndCapture(stream, &captured);
}

static int chain(int nodes) {
    CUDA_KERNEL_NODE_PARAMS parameters = {add, 1, 1, 1, 256, 1, 1, 0, arguments};
    CUgraph graph;
    CUgraphNode node, previous;
    TRY(cuGraphCreate(&graph, 0));
    TRY(cuGraphAddEmptyNode(&previous, graph, 0, 0));
    for (; nodes--; previous = node) TRY(cuGraphAddKernelNode(&node, graph, &previous, 1, &parameters));
    return cuGraphDestroy(graph);
}

static int allocate_all(int count) {
    static CUdeviceptr blocks[100000];
    for (int i = 0; i < count; i++) TRY(cuMemAllocFromPoolAsync(&blocks[i], 512, pool, stream));
    while (count--) TRY(cuMemFreeAsync(blocks[count], stream));
    return 0;
}

static int launch_changing(CUfunction kernel, void** parameters) {
    for (scale = 0; scale < 200; scale++) TRY(cuLaunchKernelEx(&config, kernel, parameters, 0));
    return cuStreamSynchronize(stream);
}

int set_up(const void* cubin) {
    CUcontext context;
    CUlibrary library;
    CUmodule module;
    TRY(cuInit(0));
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxSetCurrent(context));
    TRY(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    config.hStream = stream;
    TRY(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    TRY(cuLibraryLoadData(&library, cubin, 0, 0, 0, 0, 0, 0));
    TRY(cuLibraryGetModule(&module, library));
    TRY(cuModuleGetFunction(&empty, module, "empty"));
    TRY(cuModuleGetFunction(&idle, module, "idle"));
    TRY(cuModuleGetFunction(&add, module, "add"));

    // A pool of its own: raising the default pool's threshold would speed up the contender too.
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
    cuuint64_t keep_all = -1;
    TRY(cuMemPoolCreate(&pool, &properties));
    TRY(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
    TRY(cuMemAllocFromPoolAsync(&a, SMALL, pool, stream));
    TRY(cuMemAllocFromPoolAsync(&b, SMALL, pool, stream));
    TRY(cuMemAllocFromPoolAsync(&c, SMALL, pool, stream));
    return drain();
}

LOOP(launch_empty, TRY(cuLaunchKernelEx(&config, empty, 0, 0)))
LOOP(launch_add, TRY(cuLaunchKernelEx(&config, add, arguments, 0)))
LOOP(launch_and_wait, TRY(cuLaunchKernelEx(&config, empty, 0, 0)); TRY(cuStreamSynchronize(stream)))
LOOP(many_idle, TRY(launch_changing(idle, (void*[]){&c, &scale})))
LOOP(many_adds, TRY(launch_changing(add, arguments)))
LOOP(launch_graph,
     if (!one_node) {
         TRY(capture(1, empty, 0));
         TRY(cuGraphInstantiateWithFlags(&one_node, captured, 0));
     }
     TRY(cuGraphLaunch(one_node, stream)))
LOOP(copy_small, TRY(cuMemcpyAsync(b, a, SMALL, stream)))
LOOP(copy_large,
     if (!large) TRY(cuMemAlloc(&large, 2 * LARGE));
     TRY(cuMemcpyAsync(large + LARGE, large, LARGE, stream)))
LOOP(allocate,
     CUdeviceptr block;
     TRY(cuMemAllocFromPoolAsync(&block, SMALL, pool, stream));
     TRY(cuMemFreeAsync(block, stream)))
LOOP(record_event, TRY(cuEventRecord(event, stream)))
LOOP(create_event,
     CUevent fresh;
     TRY(cuEventCreate(&fresh, CU_EVENT_DISABLE_TIMING));
     TRY(cuEventDestroy(fresh)))
LOOP(sync_stream, TRY(cuStreamSynchronize(stream)))
LOOP(capture_empty, TRY(capture(1000, empty, 0)))
LOOP(capture_add, TRY(capture(1000, add, arguments)))
LOOP(chain_short, TRY(chain(10000)))
LOOP(chain_long, TRY(chain(100000)))
LOOP(allocate_few, TRY(allocate_all(10000)))
LOOP(allocate_many, TRY(allocate_all(100000)))

static PyObject* run_once(PyObject* address, PyObject* const* values, Py_ssize_t count) {
    int (*loop)(int) = PyLong_AsVoidPtr(address);
    PyThreadState* state = PyEval_SaveThread();
    int status = loop(1);
    PyEval_RestoreThread(state);
    return status ? PyErr_Format(PyExc_RuntimeError, "driver status %d", status) : Py_NewRef(Py_None);
}

// The emptiest binding: a Python function that takes nothing, releases the GIL, and runs one turn of a loop above.
PyObject* empty_binding(PyObject* address) {
    static PyMethodDef definition = {"run_once", (PyCFunction)run_once, METH_FASTCALL};
    return PyCFunction_New(&definition, address);
}
