/* Blocks: allocations whose addresses are reserved apart from the memory behind them. */
#include "shim.h"

#include <pthread.h>
#include <stdlib.h>

/* The size of the GPU's pages, to which the driver rounds its own large allocations too. */
#define GRANULE ((size_t)2 << 20)

struct block {
    CUdeviceptr address;
    size_t size;
    CUhandle memory;
    CUdeviceptr token; /* a byte from the driver's own allocator: see blocks_free */
    int backed;
};

struct report gpusnap_report;

static const CUmemLocation GPU = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
/* Never held across a driver call by a thread of the notebook's: the driver's lock would stop it there. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;
static size_t count, room;
static CUcontext context;
static _Atomic int enabled;

static void disable(void) { enabled = 0; }

void blocks_enable(void) {
    /* A forked child has no service thread, and may have been left with the lock held. */
    pthread_atfork(NULL, NULL, disable);
    enabled = 1;
}

CUcontext primary_context(void) {
    CUcontext primary = NULL;
    unsigned flags;
    int gpus = 0, active = 0;
    if (!driver_found || driver.cuDeviceGetCount(&gpus)) return NULL;
    gpusnap_report.gpus = gpus;
    /* Between GPUs, blocks would differ: they need access granted one by one, and other copy calls. */
    if (gpus != 1 || driver.cuDevicePrimaryCtxGetState(0, &flags, &active) || !active) return NULL;
    if (driver.cuDevicePrimaryCtxRetain(&primary, 0)) return NULL;
    driver.cuDevicePrimaryCtxRelease_v2(0);
    return primary;
}

static int suitable(void) {
    int supported = 0, integrated = 1;
    driver.cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 0);
    driver.cuDeviceGetAttribute(&integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, 0);
    gpusnap_report.unsuitable = !supported || integrated;
    return !gpusnap_report.unsuitable;
}

static CUresult back(struct block *block) {
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = GPU};
    CUmemAccessDesc access = {GPU, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUresult result = driver.cuMemCreate(&block->memory, block->size, &kind, 0);
    if (result) return result;
    result = driver.cuMemMap(block->address, block->size, 0, block->memory, 0);
    if (!result && (result = driver.cuMemSetAccess(block->address, block->size, &access, 1)))
        driver.cuMemUnmap(block->address, block->size);
    if (result) driver.cuMemRelease(block->memory);
    block->backed = !result;
    return result;
}

static CUresult unback(struct block *block) {
    CUresult result = block->backed ? driver.cuMemUnmap(block->address, block->size) : CUDA_SUCCESS;
    if (result || !block->backed) return result;
    block->backed = 0;
    return driver.cuMemRelease(block->memory);
}

static CUresult destroy(struct block *block) {
    CUresult result = unback(block);
    return result ? result : driver.cuMemAddressFree(block->address, block->size);
}

static int remember(struct block block, CUcontext owner) {
    pthread_mutex_lock(&lock);
    if (count == room) {
        struct block *larger = realloc(blocks, (2 * room + 64) * sizeof block);
        if (larger) blocks = larger, room = 2 * room + 64;
    }
    int fits = count < room;
    if (fits) blocks[count++] = block, context = owner, gpusnap_report.bytes += block.size;
    pthread_mutex_unlock(&lock);
    return fits;
}

/* Take the block that starts at `address` out of the table or, with 0, any block. */
static int forget(CUdeviceptr address, struct block *block) {
    if (!enabled) return 0;
    pthread_mutex_lock(&lock);
    size_t at = count;
    while (at && address && blocks[at - 1].address != address) at--;
    if (at) *block = blocks[at - 1], blocks[at - 1] = blocks[--count], gpusnap_report.bytes -= block->size;
    pthread_mutex_unlock(&lock);
    return at != 0;
}

int blocks_allocate(CUdeviceptr *address, size_t size) {
    struct block block = {.size = (size + GRANULE - 1) / GRANULE * GRANULE};
    CUcontext current = NULL;
    if (!enabled || !address || size < GRANULE || block.size < size) return 0;
    /* Only in the primary context: the end of any other would have to free its blocks too. */
    if (driver.cuCtxGetCurrent(&current) || !current || current != primary_context() || !suitable()) return 0;
    if (driver.cuMemAlloc_v2(&block.token, 1)) return 0;
    if (!driver.cuMemAddressReserve(&block.address, block.size, GRANULE, 0, 0)) {
        if (!back(&block) && remember(block, current)) return *address = block.address, 1;
        destroy(&block);
    }
    driver.cuMemFree_v2(block.token);
    return 0;
}

int blocks_free(CUdeviceptr address, CUresult *result) {
    struct block block;
    CUcontext popped;
    if (!address || !forget(address, &block)) return 0;
    int pushed = !driver.cuCtxPushCurrent_v2(context);
    /* Freeing the token waits for all work that may still use the block, and is allowed just when freeing
       the block would have been. cuCtxSynchronize would spoil any graph that is being captured. */
    if ((*result = driver.cuMemFree_v2(block.token))) remember(block, context);
    else *result = destroy(&block);
    if (pushed) driver.cuCtxPopCurrent_v2(&popped);
    return 1;
}

int blocks_contain(CUdeviceptr address) {
    int found = 0;
    if (!enabled) return 0;
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < count; at++) found |= address - blocks[at].address < blocks[at].size;
    pthread_mutex_unlock(&lock);
    return found;
}

void blocks_drop_all(void) {
    struct block block;
    while (forget(0, &block)) destroy(&block);
}

CUresult blocks_get(size_t index, uint64_t *address, uint64_t *size) {
    if (pthread_mutex_trylock(&lock)) return CUDA_ERROR_NOT_READY; /* a held thread has it */
    if (index < count) *address = blocks[index].address, *size = blocks[index].size;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult blocks_release(void) {
    CUresult result = CUDA_SUCCESS;
    for (size_t at = 0; at < count && !result; at++) result = unback(&blocks[at]);
    return result;
}

CUresult blocks_recreate(CUstream stream) {
    CUresult result = CUDA_SUCCESS;
    for (size_t at = 0; at < count && !result; at++) {
        if (!blocks[at].backed) result = back(&blocks[at]);
        /* So that pieces of zeros need not be copied. */
        if (!result) result = driver.cuMemsetD8Async(blocks[at].address, 0, blocks[at].size, stream);
    }
    CUresult waited = driver.cuStreamSynchronize(stream);
    return result ? result : waited;
}
