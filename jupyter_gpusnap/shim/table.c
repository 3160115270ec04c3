/* The memory that the shim has in hand, and where it is mapped. */
#include "shim.h"

#include <stdlib.h>
#include <string.h>

struct report gpusnap_report = {.flags = HAS_PLAN};
struct table table = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* A fork has none of its parent's GPU memory and no service thread, and may have been left with the lock held. */
static void start_afresh(void) {
    table = (struct table){.lock = PTHREAD_MUTEX_INITIALIZER, .role = table.role ? CHILD : BYSTANDER};
    gpusnap_report = (struct report){.flags = HAS_PLAN};
}

__attribute__((constructor)) static void prepare(void) { pthread_atfork(NULL, NULL, start_afresh); }

struct mapping *table_from(CUdeviceptr address) {
    size_t low = 0, high = table.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table.mappings[middle].address + table.mappings[middle].size <= address) low = middle + 1;
        else high = middle;
    }
    return low < table.count ? table.mappings + low : NULL;
}

struct mapping *table_find(CUdeviceptr address) {
    struct mapping *found = table_from(address);
    return found && found->address <= address ? found : NULL;
}

int table_add(struct mapping mapping) {
    if (table.count == table.room) {
        struct mapping *larger = realloc(table.mappings, (2 * table.room + 64) * sizeof mapping);
        if (!larger) return 0;
        table.mappings = larger, table.room = 2 * table.room + 64;
    }
    struct mapping *end = table.mappings + table.count, *place = table_from(mapping.address) ?: end;
    memmove(place + 1, place, (end - place) * sizeof mapping);
    *place = mapping, table.count++;
    if (!mapping.memory->mappings++) gpusnap_report.bytes += mapping.memory->size;
    return 1;
}

void table_drop(struct mapping *mapping) {
    if (!--mapping->memory->mappings) gpusnap_report.bytes -= mapping->memory->size;
    memmove(mapping, mapping + 1, (table.mappings + --table.count - mapping) * sizeof *mapping);
}

struct memory *table_pin(CUdeviceptr address, struct mapping *found) {
    struct memory *memory = NULL;
    LOCKED(table.lock,
        struct mapping *mapping = table_find(address);
        if (mapping) *found = *mapping, memory = mapping->memory, memory->pins++)
    return memory;
}

CUresult table_unpin(struct memory *memory) {
    int needed;
    if (!memory) return CUDA_SUCCESS;
    LOCKED(table.lock,
        needed = --memory->pins || memory->references || memory->mappings;
        for (struct memory **link = &table.with_handles; !needed && memory->handle; link = &(*link)->next)
            if (*link == memory) { *link = memory->next; break; })
    if (needed) return CUDA_SUCCESS;
    CUresult result = memory->real ? driver.cuMemRelease(memory->real) : CUDA_SUCCESS;
    free(memory);
    return result;
}
