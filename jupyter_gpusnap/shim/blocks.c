/* Blocks stand in for cuMemAlloc's large allocations. Their addresses are reserved apart from their memory. */
#include "shim.h"

#include <stdatomic.h>
#include <stdlib.h>

static atomic_uint gpus_in_use; /* a bit for each */

void blocks_access(int gpu, unsigned char *access) {
    unsigned gpus = gpus_in_use | 1u << gpu;
    for (int each = 0; each < MAX_GPUS; each++) access[each] = (gpus >> each & 1) * CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

/* The first that ends beyond `address`, with its GPU in `gpu`. Its size is 0 after the last. */
static struct mapping next_block(CUdeviceptr address, int *gpu) {
    struct mapping found = {0};
    LOCKED(table.lock,
        for (struct mapping *each; !found.size && (each = table_from(address)); address = each->address + each->size)
            if (each->memory->token) found = *each, *gpu = each->memory->kind.location.id)
    return found;
}
#define EACH_BLOCK(block, gpu) \
    for (struct mapping block = {0}; (block = next_block(block.address + block.size, &gpu)).size;)

/* From now on it may copy to and from the others, with or without peer access. */
void blocks_note_gpu(int gpu) {
    int owner;
    if (gpu < 0 || gpu >= MAX_GPUS || atomic_fetch_or(&gpus_in_use, 1u << gpu) >> gpu & 1) return;
    EACH_BLOCK(block, owner) if (owner != gpu) gpus_grant(block.address, block.size, gpu);
    ipc_note_gpu(gpu);
}

static int back(struct mapping *block) {
    struct memory *memory = block->memory;
    int added;
    blocks_access(memory->kind.location.id, block->access);
    if (driver.cuMemCreate(&memory->real, block->size, &memory->kind, 0)) return memory->real = 0;
    if (gpus_map(block->address, block->size, 0, memory->real, block->access)) return 0;
    LOCKED(table.lock, added = table_add(*block))
    if (!added) driver.cuMemUnmap(block->address, block->size);
    for (int gpu = 0; added && gpu < MAX_GPUS; gpu++)
        if (gpus_in_use >> gpu & 1 && !block->access[gpu]) /* it came into use meanwhile */
            gpus_grant(block->address, block->size, gpu);
    return added;
}

int blocks_allocate(CUdeviceptr *address, size_t size) {
    struct memory new = {.size = (size + GRANULE - 1) / GRANULE * GRANULE, .asked = size, .pins = 1};
    struct mapping block = {.size = new.size};
    int gpu, backed = 0;
    if (!address || new.size < size || !driver_is_whole) return 0;
    if (driver.cuCtxGetCurrent(&new.context) || !new.context || driver.cuCtxGetDevice(&gpu)) return 0;
    /* Only in the primary context: the end of any other would have to free its blocks too. */
    if (!gpus_kind_of_block(gpu, &new.kind) || new.context != gpus_context(gpu)) return 0;
    if (driver.cuMemAlloc_v2(&new.token, 1)) return 0;
    if (!driver.cuMemAddressReserve(&block.address, block.size, GRANULE, 0, 0)) {
        if ((block.memory = malloc(sizeof new))) *block.memory = new, backed = back(&block);
        table_unpin(block.memory);
        if (backed) return *address = block.address, 1;
        driver.cuMemAddressFree(block.address, block.size);
    }
    driver.cuMemFree_v2(new.token);
    return 0;
}

/* Takes the block that starts there out of the table, and pins it. */
static int forget(CUdeviceptr address, struct mapping *block) {
    int found;
    LOCKED(table.lock,
        struct mapping *mapping = table_find(address);
        found = mapping && mapping->address == address && mapping->memory->token;
        if (found) *block = *mapping, block->memory->pins++, table_drop(mapping))
    return found;
}

static CUresult destroy(const struct mapping *block) {
    ipc_forget(block->memory);
    CUresult unmapped = driver.cuMemUnmap(block->address, block->size), released = table_unpin(block->memory);
    return unmapped ?: released ?: driver.cuMemAddressFree(block->address, block->size);
}

int blocks_free(CUdeviceptr address, CUresult *result) {
    struct mapping block;
    CUcontext popped;
    if (!forget(address, &block)) return 0;
    int pushed = !driver.cuCtxPushCurrent_v2(block.memory->context);
    /* Freeing the token waits for all work that may still use the block, and is allowed just when freeing
       the block would have been. cuCtxSynchronize would spoil any graph that is being captured. */
    if ((*result = driver.cuMemFree_v2(block.memory->token))) LOCKED(table.lock, block.memory->pins -= table_add(block))
    else *result = destroy(&block);
    if (pushed) driver.cuCtxPopCurrent_v2(&popped);
    return 1;
}

void blocks_drop_all(int gpu) {
    int owner;
    EACH_BLOCK(block, owner)
        if (owner == gpu && forget(block.address, &block)) sharing_end(block.address), destroy(&block);
}

int blocks_find(CUdeviceptr address, struct memory *copy) {
    int found;
    LOCKED(table.lock,
        struct mapping *mapping = table_find(address);
        if ((found = mapping && mapping->memory->token)) *copy = *mapping->memory)
    return found;
}

CUresult blocks_attribute(const struct memory *block, int attribute, void *value) {
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return *(size_t *)value = block->asked, CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_P2P_TOKENS: /* asking for them sets this, and the driver's answer stands */
        return blocks_set_attribute(block, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, &(unsigned){1}), CUDA_ERROR_NOT_SUPPORTED;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: return driver.cuPointerGetAttribute(value, attribute, block->token);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

/* The driver has SYNC_MEMOPS for such memory only as a flag of the whole context. */
CUresult blocks_set_attribute(const struct memory *block, int attribute, const void *value) {
    CUcontext popped;
    unsigned flags;
    CUresult result = driver.cuPointerSetAttribute(value, attribute, block->token);
    if (result || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || !*(const unsigned *)value) return result;
    if ((result = driver.cuCtxPushCurrent_v2(block->context))) return result;
    result = driver.cuCtxGetFlags(&flags) ?: driver.cuCtxSetFlags((flags & ~CU_CTX_MAP_HOST) | CU_CTX_SYNC_MEMOPS);
    driver.cuCtxPopCurrent_v2(&popped);
    return result;
}
