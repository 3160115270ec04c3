/* Which memory this process shares with others. A checkpoint would cut that tie without a word, or never
   be restored, and the driver does not tell of it. So it is noted here, as the calls go by. */
#include "shim.h"

#include <stdlib.h>

enum kind { ADDRESS, HANDLE, MAPPING };

struct record {
    enum kind kind;
    uint64_t key;    /* an address, or with HANDLE a handle */
    CUhandle handle; /* that a MAPPING is of */
    int references;  /* to a HANDLE. Its memory lives on without them, for as long as it is mapped */
    uint64_t *counter;
};

struct sharing gpusnap_sharing;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct record *records;
static size_t count, room;

/* Last to first, so that the current one may be dropped. */
#define EACH_RECORD for (struct record *record = records + count; record != records && (record--, 1);)

static void start_afresh(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    records = NULL, count = room = 0, gpusnap_sharing = (struct sharing){0};
}

/* A fork has none of its parent's GPU memory. */
__attribute__((constructor)) static void prepare(void) { pthread_atfork(NULL, NULL, start_afresh); }

static struct record *find(enum kind kind, uint64_t key) {
    EACH_RECORD if (record->kind == kind && record->key == key) return record;
    return NULL;
}

static void add(struct record record) {
    if (record.counter) ++*record.counter; /* even if it cannot be kept: then it counts for good */
    if (count == room) {
        struct record *larger = realloc(records, (2 * room + 64) * sizeof record);
        if (!larger) return;
        records = larger, room = 2 * room + 64;
    }
    records[count++] = record;
}

static void drop(struct record *record) {
    if (record->counter) --*record->counter;
    *record = records[--count];
}

static void drop_if_unused(CUhandle handle) {
    struct record *shared = find(HANDLE, handle);
    if (!shared || shared->references > 0) return;
    EACH_RECORD if (record->kind == MAPPING && record->handle == handle) return;
    drop(shared);
}

void sharing_export(CUdeviceptr address) {
    driver.cuPointerGetAttribute(&address, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address); /* as it will be freed */
    LOCKED(lock,
        if (!find(ADDRESS, address)) add((struct record){ADDRESS, address, .counter = &gpusnap_sharing.exported}))
}

/* Memory that is opened twice must be closed twice. */
void sharing_import(CUdeviceptr address)
    LOCKED(lock, add((struct record){ADDRESS, address, .counter = &gpusnap_sharing.imported}))

void sharing_end(CUdeviceptr address)
    LOCKED(lock, struct record *found = find(ADDRESS, address); if (found) drop(found))

void sharing_end_all(void) LOCKED(lock, EACH_RECORD if (record->kind == ADDRESS) drop(record))

void sharing_handle(CUhandle handle, uint64_t *counter)
    LOCKED(lock, if (!find(HANDLE, handle)) add((struct record){HANDLE, handle, .references = 1, .counter = counter}))

void sharing_reference(CUhandle handle, int change) LOCKED(lock,
    struct record *found = find(HANDLE, handle);
    if (found) found->references += change;
    drop_if_unused(handle))

void sharing_map(CUdeviceptr address, CUhandle handle)
    LOCKED(lock, add((struct record){MAPPING, address, .handle = handle}))

static struct record *find_mapping(CUdeviceptr address, size_t size) {
    EACH_RECORD if (record->kind == MAPPING && record->key - address < size) return record;
    return NULL;
}

void sharing_unmap(CUdeviceptr address, size_t size) LOCKED(lock,
    for (struct record *found; (found = find_mapping(address, size));) {
        CUhandle handle = found->handle;
        drop(found);
        drop_if_unused(handle);
    })
