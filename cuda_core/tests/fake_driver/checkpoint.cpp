// Checkpoints: a state for each process id. No process is touched.
#include "fake.h"

namespace fake {
namespace {

auto& states = *new std::map<int, CUprocessState>;
auto& last_arguments = *new std::string;

void step(int pid, CUprocessState from, CUprocessState to) {
    require(states[pid] == from, CUDA_ERROR_ILLEGAL_STATE);
    states[pid] = to;
}

}  // namespace

FAKE_ENTRY(cuCheckpointProcessGetState, 12080, int pid, CUprocessState* state) { put(state, states[pid]); }
FAKE_ENTRY(cuCheckpointProcessGetRestoreThreadId, 12080, int pid, int* thread) { put(thread, pid + 1); }

FAKE_ENTRY(cuCheckpointProcessLock, 12080, int pid, CUcheckpointLockArgs* arguments) {
    step(pid, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED);
    last_arguments = std::to_string(arguments ? arguments->timeoutMs : 0);
}

FAKE_ENTRY(cuCheckpointProcessCheckpoint, 12080, int pid, CUcheckpointCheckpointArgs*) {
    step(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED);
}

FAKE_ENTRY(cuCheckpointProcessRestore, 12080, int pid, CUcheckpointRestoreArgs* arguments) {
    step(pid, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED);
    last_arguments.clear();
    for (size_t i = 0; arguments && i < arguments->gpuPairsCount * sizeof(CUcheckpointGpuPair); i++) {
        unsigned char byte = ((unsigned char*)arguments->gpuPairs)[i];
        last_arguments += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
}

FAKE_ENTRY(cuCheckpointProcessUnlock, 12080, int pid, CUcheckpointUnlockArgs*) {
    step(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING);
}

// The last lock's timeout, or the last restore's pairs of UUIDs in hexadecimal.
FAKE_EXPORT const char* fake_last_checkpoint_arguments() {
    Locked lock;
    return keep_for_caller(last_arguments);
}

}  // namespace fake
