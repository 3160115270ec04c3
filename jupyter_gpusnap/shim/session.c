/* What the service needs to call CUDA: a buffer that it shares with the supervisor, and a stream on each GPU in use. */
#include "shim.h"

#include <string.h>
#include <sys/mman.h>

struct session session;

static struct own {
    CUcontext contexts[MAX_GPUS], current;
    CUstream streams[2][MAX_GPUS];
    int turn, first, pinned; /* `first` is the GPU under which the buffer is */
} own;
#define EACH_STREAM \
    for (int turn = 0; turn < 2; turn++) for (int gpu = 0; gpu < MAX_GPUS; gpu++) if (own.streams[turn][gpu])

static CUresult make_current(CUcontext context) {
    CUcontext popped;
    if (context == own.current) return CUDA_SUCCESS;
    if (own.current) driver.cuCtxPopCurrent_v2(&popped);
    CUresult result = context ? driver.cuCtxPushCurrent_v2(context) : CUDA_SUCCESS;
    own.current = result ? NULL : context;
    return result;
}

void session_close(void) {
    if (own.pinned && !make_current(own.contexts[own.first])) driver.cuMemHostUnregister(session.buffer);
    if (session.buffer) munmap(session.buffer, session.size);
    EACH_STREAM if (!make_current(own.contexts[gpu])) driver.cuStreamDestroy_v2(own.streams[turn][gpu]);
    make_current(NULL);
    memset(&own, 0, sizeof own), memset(&session, 0, sizeof session);
}

CUresult session_open(int shared, size_t size) {
    CUstream stream;
    session_close();
    if (!(session.gpus = gpus_count())) return CUDA_ERROR_NOT_INITIALIZED;
    for (int gpu = session.gpus; gpu--;)
        if ((own.contexts[gpu] = gpus_context(gpu))) own.first = gpu;
    CUresult result = session_use(own.first, &stream);
    if (result) return result;
    void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0);
    if (buffer == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
    session.buffer = buffer, session.size = size;
    /* Without, copies are only slower. */
    own.pinned = !driver.cuMemHostRegister_v2(buffer, size, CU_MEMHOSTREGISTER_PORTABLE);
    return CUDA_SUCCESS;
}

CUresult session_use(int gpu, CUstream *stream) {
    if (gpu < 0 || gpu >= session.gpus || !own.contexts[gpu]) return CUDA_ERROR_NOT_INITIALIZED;
    CUresult result = make_current(own.contexts[gpu]);
    CUstream *kept = &own.streams[own.turn][gpu];
    if (!result && !*kept) result = driver.cuStreamCreate(kept, CU_STREAM_NON_BLOCKING);
    *stream = *kept;
    return result;
}

CUresult session_use_for(CUdeviceptr address, CUstream *stream) {
    int gpu = session.gpus == 1 ? 0 : moving_gpu_of(address, 1);
    CUresult result = gpu < 0 ? driver.cuPointerGetAttribute(&gpu, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address) : 0;
    own.turn ^= 1;
    return result ?: session_use(gpu, stream);
}

/* For all the streams, also after a failure: their work must not outlast its memory. */
CUresult session_wait(CUresult so_far) {
    EACH_STREAM {
        CUresult result = make_current(own.contexts[gpu]) ?: driver.cuStreamSynchronize(own.streams[turn][gpu]);
        so_far = so_far ?: result;
    }
    return so_far;
}
