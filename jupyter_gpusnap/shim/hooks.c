/* The functions that stand in for the driver's. Each is also exported under the driver's name, for libraries that are
   linked to it, as UCX, MPI and cuFile are. */
#include "shim.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <string.h>

/* Whose memory the shim takes in hand. Other libraries (NCCL, cuBLAS) may do more with theirs than it knows of. */
static const char *const KNOWN_ALLOCATORS[] = {
    "/libcudart", "/libc10_cuda", "/cupy_backends/", "/xla_cuda_plugin", "/cuda/bindings/", "/libffi", "/_ctypes.",
};

static const char *library_of(void *code) {
    Dl_info library;
    return dladdr(code, &library) && library.dli_fname ? library.dli_fname : "";
}

/* Children that see several GPUs are mostly ranks of a distributed job, whose libraries share memory in many ways. */
static int is_known_allocator(void *code) {
    const char *library = table.role == KERNEL || (table.role == CHILD && gpus_count() == 1) ? library_of(code) : "";
    for (size_t at = 0; at < sizeof KNOWN_ALLOCATORS / sizeof *KNOWN_ALLOCATORS; at++)
        if (strstr(library, KNOWN_ALLOCATORS[at])) return 1;
    return 0;
}
#define FROM_KNOWN_ALLOCATOR is_known_allocator(__builtin_return_address(0))

/* A plain copy between GPUs waits for the work of both contexts, but a block belongs to none. PyTorch orders such
   copies by events of its own, as its expandable segments need. Nothing is known of others.
   Nor can a program without the shim open a block by IPC, so a child has them only for a framework's pool. */
static int may_have_block(void) {
    void *frames[16];
    int has_one = gpus_count() <= 1;
    if (has_one && table.role == KERNEL) return 1;
    for (int at = 0, count = backtrace(frames, sizeof frames / sizeof *frames); at < count; at++) {
        const char *library = library_of(frames[at]);
        if (strstr(library, "/libc10_cuda") || (has_one && strstr(library, "/xla_cuda_plugin"))) return 1;
    }
    if (!has_one) gpusnap_report.flags |= SEVERAL_GPUS;
    return 0;
}

/* The statements leave the answer in `result`. */
#define HOOK(name, parameters, ...)                                            \
    CUresult hook_##name parameters {                                          \
        CUresult result = CUDA_SUCCESS;                                        \
        if (!driver_load() || !driver.name) return CUDA_ERROR_NOT_INITIALIZED; \
        __VA_ARGS__;                                                           \
        return result;                                                         \
    }                                                                          \
    EXPORT CUresult name parameters __attribute__((alias("hook_" #name)));
#define SUCCEEDS(call) !(result = (call))

HOOK(cuGetProcAddress, (const char *name, void **function, int version, uint64_t flags),
     if (SUCCEEDS(driver.cuGetProcAddress(name, function, version, flags))) substitute(function))
HOOK(cuGetProcAddress_v2, (const char *name, void **function, int version, uint64_t flags, int *found),
     if (SUCCEEDS(driver.cuGetProcAddress_v2(name, function, version, flags, found))) substitute(function))

/* Contexts */

static void note_current_gpu(void) {
    int gpu;
    if (driver_is_whole && !driver.cuCtxGetDevice(&gpu)) blocks_note_gpu(gpu);
}

HOOK(cuDevicePrimaryCtxRetain, (CUcontext *context, int gpu),
     if (SUCCEEDS(driver.cuDevicePrimaryCtxRetain(context, gpu))) blocks_note_gpu(gpu))
HOOK(cuCtxEnablePeerAccess, (CUcontext peer, unsigned flags),
     if (SUCCEEDS(driver.cuCtxEnablePeerAccess(peer, flags))) note_current_gpu())

/* The end of a context frees what cuMemAlloc gave, but not blocks: those belong to the GPU. */
static void after_end(int gpu) {
    blocks_drop_all(gpu), ipc_close_all(gpu), fingerprints_forget(gpu);
    if (gpus_count() <= 1) sharing_end_all(); /* it does not know which GPU's are which */
}

static int has_ended(int gpu) {
    unsigned flags;
    int active = 1;
    return !driver.cuDevicePrimaryCtxGetState(gpu, &flags, &active) && !active;
}

#define ENDS(name, condition) HOOK(name, (int gpu), if (SUCCEEDS(driver.name(gpu)) && condition) after_end(gpu))
ENDS(cuDevicePrimaryCtxReset, 1)
ENDS(cuDevicePrimaryCtxReset_v2, 1)
ENDS(cuDevicePrimaryCtxRelease, has_ended(gpu))
ENDS(cuDevicePrimaryCtxRelease_v2, has_ended(gpu))

/* Memory that is known by its address */

/* The driver also gets its turn when a block could not be had, so that the error is its own. */
HOOK(cuMemAlloc_v2, (CUdeviceptr *address, size_t size),
     note_current_gpu();
     if (size < GRANULE || !FROM_KNOWN_ALLOCATOR || !may_have_block() || !blocks_allocate(address, size))
         result = driver.cuMemAlloc_v2(address, size))

#define FREES(name, parameters, arguments) HOOK(name, parameters, \
    if (!blocks_free(address, &result)) result = driver.name arguments; \
    if (!result) sharing_end(address))
FREES(cuMemFree_v2, (CUdeviceptr address), (address))
FREES(cuMemFreeAsync, (CUdeviceptr address, CUstream stream), (address, stream))
FREES(cuMemFreeAsync_ptsz, (CUdeviceptr address, CUstream stream), (address, stream))

HOOK(cuPointerGetAttribute, (void *value, int attribute, CUdeviceptr address),
     struct memory block;
     result = driver.cuPointerGetAttribute(value, attribute, address);
     if (value && blocks_find(address, &block) && !blocks_attribute(&block, attribute, value)) result = CUDA_SUCCESS)
HOOK(cuPointerGetAttributes, (unsigned count, int *attributes, void **values, CUdeviceptr address),
     struct memory block;
     if (SUCCEEDS(driver.cuPointerGetAttributes(count, attributes, values, address)) && blocks_find(address, &block))
         while (count--) if (values[count]) blocks_attribute(&block, attributes[count], values[count]))
HOOK(cuPointerSetAttribute, (const void *value, int attribute, CUdeviceptr address),
     struct memory block;
     result = blocks_find(address, &block) ? blocks_set_attribute(&block, attribute, value)
                                           : driver.cuPointerSetAttribute(value, attribute, address))
HOOK(cuMemGetAddressRange_v2, (CUdeviceptr *base, size_t *size, CUdeviceptr address),
     struct memory block;
     if (SUCCEEDS(driver.cuMemGetAddressRange_v2(base, size, address)) && size && blocks_find(address, &block))
         *size = block.asked)
HOOK(cuMemGetAccess, (unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address),
     struct memory block;
     result = driver.cuMemGetAccess(flags, location, blocks_find(address, &block) ? block.token : address))

HOOK(cuIpcGetMemHandle, (CUipcMemHandle *handle, CUdeviceptr address),
     if (!ipc_export(handle, address, &result)) result = driver.cuIpcGetMemHandle(handle, address);
     if (!result) sharing_export(address))
#define OPENS(name) HOOK(name, (CUdeviceptr *address, CUipcMemHandle handle, unsigned flags), \
    if (!ipc_open(address, &handle, flags, &result)) result = driver.name(address, handle, flags); \
    if (!result) sharing_import(*address))
OPENS(cuIpcOpenMemHandle)
OPENS(cuIpcOpenMemHandle_v2)
HOOK(cuIpcCloseMemHandle, (CUdeviceptr address),
     if (!ipc_close(address, &result)) result = driver.cuIpcCloseMemHandle(address);
     if (!result) sharing_end(address))

HOOK(cuMemPoolExportPointer, (void *to, CUdeviceptr address),
     if (SUCCEEDS(driver.cuMemPoolExportPointer(to, address))) sharing_export(address))
HOOK(cuMemPoolImportPointer, (CUdeviceptr *address, void *pool, void *from),
     if (SUCCEEDS(driver.cuMemPoolImportPointer(address, pool, from))) sharing_import(*address))

/* Memory that is known by a handle */

HOOK(cuMemCreate, (CUhandle *handle, size_t size, const CUmemAllocationProp *kind, uint64_t flags),
     result = (FROM_KNOWN_ALLOCATOR ? handles_create : driver.cuMemCreate)(handle, size, kind, flags))
HOOK(cuMemRelease, (CUhandle handle), if (SUCCEEDS(handles_release(handle))) sharing_reference(handle, -1))
HOOK(cuMemRetainAllocationHandle, (CUhandle *handle, void *address),
     if (SUCCEEDS(handles_retain(handle, (CUdeviceptr)address))) sharing_reference(*handle, 1))
HOOK(cuMemMap, (CUdeviceptr address, size_t size, size_t offset, CUhandle handle, uint64_t flags),
     if (SUCCEEDS(handles_map(address, size, offset, handle, flags))) sharing_map(address, handle))
HOOK(cuMemUnmap, (CUdeviceptr address, size_t size),
     if (SUCCEEDS(handles_unmap(address, size))) sharing_unmap(address, size))
HOOK(cuMemImportFromShareableHandle, (CUhandle *handle, void *from, int type),
     if (SUCCEEDS(driver.cuMemImportFromShareableHandle(handle, from, type)))
         sharing_handle(*handle, &gpusnap_sharing.imported))

/* Makes the call with `real`, the driver's own for `handle`. */
#define WITH_REAL(call)                                                     \
    struct memory *pinned;                                                  \
    CUhandle real = handle;                                                 \
    result = handles_pin(&real, &pinned) ? driver.call : CUDA_ERROR_INVALID_VALUE; \
    table_unpin(pinned)

HOOK(cuMemExportToShareableHandle, (void *to, CUhandle handle, int type, uint64_t flags),
     WITH_REAL(cuMemExportToShareableHandle(to, real, type, flags));
     if (!result) sharing_handle(handle, &gpusnap_sharing.exported))
HOOK(cuMemGetAllocationPropertiesFromHandle, (CUmemAllocationProp *kind, CUhandle handle),
     WITH_REAL(cuMemGetAllocationPropertiesFromHandle(kind, real)))
HOOK(cuMulticastBindMem, (CUhandle group, size_t at, CUhandle handle, size_t offset, size_t size, uint64_t flags),
     WITH_REAL(cuMulticastBindMem(group, at, real, offset, size, flags)))
HOOK(cuMulticastBindMem_v2,
     (CUhandle group, int gpu, size_t at, CUhandle handle, size_t offset, size_t size, uint64_t flags),
     WITH_REAL(cuMulticastBindMem_v2(group, gpu, at, real, offset, size, flags)))
HOOK(cuMulticastCreate, (CUhandle *group, const void *kind),
     if (SUCCEEDS(driver.cuMulticastCreate(group, kind))) gpusnap_report.flags |= MULTICAST)
