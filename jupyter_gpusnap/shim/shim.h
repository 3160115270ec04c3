/* The shim is preloaded into kernels. It keeps track of GPU memory that can be given up and put back at the same
   address, so that the supervisor can move those bytes in place of the driver. It also notes which memory is shared
   with other processes, and does only that where fast_memory is off.
   docs/fast-memory.md has the design, and docs/agent-protocol.md what the supervisor asks of it.

   Between operations, all such memory is the process's own, never an import. So the driver can always save it too. */
#ifndef GPUSNAP_SHIM_H
#define GPUSNAP_SHIM_H

#define _GNU_SOURCE
#include <pthread.h>

#include "driver.h"

#define EXPORT __attribute__((visibility("default")))
#define MAX_GPUS 16
/* The size of the GPU's pages, to which the driver rounds its own large allocations too. */
#define GRANULE ((size_t)2 << 20)
#define ON_GPU(gpu) ((CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, gpu})

/* The supervisor reads this out of the kernel's memory. */
extern EXPORT struct report {
    uint64_t bytes; /* that are mapped, of the memory in the table */
    uint64_t gpus;  /* that the kernel saw when it last allocated */
    _Atomic uint64_t flags;
    uint64_t owner; /* by which the supervisor knows a child that listens */
} gpusnap_report;
enum {
    UNSUITABLE = 1,   /* a GPU cannot back memory this way */
    HAS_PLAN = 2,     /* always: it tells this shim from the first */
    SEVERAL_GPUS = 4, /* a block was not made, because copies between the GPUs would differ */
    MULTICAST = 8,    /* memory may be bound to a multicast object, which giving it up would undo */
};

/* So is this, in every process that has the shim. They count allocations. */
extern EXPORT struct sharing { uint64_t exported, imported; } gpusnap_sharing;

/* lookup.c: the real driver's functions. */
#define DECLARE(name, ...) CUresult (*name)(__VA_ARGS__);
extern struct driver { DRIVER_FUNCTIONS(DECLARE) LATER_FUNCTIONS(DECLARE) } driver;
extern _Atomic int driver_is_whole;
int driver_load(void); /* 0 where there is none */
void substitute(void **function); /* our hook for the driver's function, if there is one */

/* hooks.c: the function that stands in for each of these. */
#define HOOKED_FUNCTIONS(F) \
    F(cuCtxEnablePeerAccess) F(cuDevicePrimaryCtxRelease) F(cuDevicePrimaryCtxRelease_v2) \
    F(cuDevicePrimaryCtxReset) F(cuDevicePrimaryCtxReset_v2) F(cuDevicePrimaryCtxRetain) F(cuGetProcAddress) \
    F(cuGetProcAddress_v2) F(cuIpcCloseMemHandle) F(cuIpcGetMemHandle) F(cuIpcOpenMemHandle) \
    F(cuIpcOpenMemHandle_v2) F(cuMemAlloc_v2) F(cuMemCreate) F(cuMemExportToShareableHandle) F(cuMemFreeAsync) \
    F(cuMemFreeAsync_ptsz) F(cuMemFree_v2) F(cuMemGetAccess) F(cuMemGetAddressRange_v2) \
    F(cuMemGetAllocationPropertiesFromHandle) \
    F(cuMemImportFromShareableHandle) F(cuMemMap) F(cuMemPoolExportPointer) F(cuMemPoolImportPointer) \
    F(cuMemRelease) F(cuMemRetainAllocationHandle) F(cuMemUnmap) F(cuMulticastBindMem) F(cuMulticastBindMem_v2) \
    F(cuMulticastCreate) F(cuPointerGetAttribute) F(cuPointerGetAttributes) F(cuPointerSetAttribute)
#define DECLARE_HOOK(symbol) __typeof__(*driver.symbol) hook_##symbol;
HOOKED_FUNCTIONS(DECLARE_HOOK)

/* table.c: the memory that the shim has in hand, and where it is mapped. */
struct memory {
    CUhandle real; /* 0 while it is given up */
    size_t size;
    CUmemAllocationProp kind;
    int references, mappings; /* the program's */
    int pins;                 /* threads that are calling the driver about it, so that it must not be given up */
    /* From cuMemCreate: */
    CUhandle handle; /* as the program knows it */
    struct memory *next;
    /* From cuMemAlloc, which makes it a block: */
    CUdeviceptr token; /* a byte from the driver's own allocator, which answers for it */
    CUcontext context;
    size_t asked;
    uint64_t secret[2]; /* once it has been exported */
    /* For moving.c: */
    CUdeviceptr home; /* where its bytes are read; 0 leaves it to the driver */
    int unfit, filled;
};
struct mapping {
    CUdeviceptr address;
    size_t size, offset;
    struct memory *memory;
    int given_up;
    unsigned char access[MAX_GPUS]; /* as of the last plan */
};
extern struct table {
    /* Never held across a driver call by a thread of the program's: the driver's lock would stop it there. */
    pthread_mutex_t lock;
    _Atomic enum { BYSTANDER, CHILD, KERNEL } role; /* the first takes no memory in hand */
    struct mapping *mappings; /* by address */
    size_t count, room;
    struct memory *with_handles;
} table;
#define LOCKED(lock, ...) { pthread_mutex_lock(&(lock)); __VA_ARGS__; pthread_mutex_unlock(&(lock)); }
/* With the lock: */
struct mapping *table_from(CUdeviceptr address); /* the first that ends beyond it, or NULL */
struct mapping *table_find(CUdeviceptr address);
int table_add(struct mapping mapping);
void table_drop(struct mapping *mapping);
/* Without: */
struct memory *table_pin(CUdeviceptr address, struct mapping *found); /* NULL where nothing of ours is mapped */
CUresult table_unpin(struct memory *memory); /* which releases it if nothing else needs it */

/* gpus.c */
int gpus_count(void);                /* 0 where the shim must leave all to the driver */
CUcontext gpus_context(int gpu);     /* its primary one, or NULL if that is not active */
int gpus_kind_of_block(int gpu, CUmemAllocationProp *kind); /* 0 where a block would differ from the driver's memory */
CUresult gpus_map(CUdeviceptr address, size_t size, size_t offset, CUhandle real, const unsigned char *access);
void gpus_grant(CUdeviceptr address, size_t size, int gpu);
CUresult gpus_map_descriptor(CUdeviceptr *address, size_t size, int descriptor, int gpu);
CUresult gpus_unmap_descriptor(CUdeviceptr address, size_t size);

/* blocks.c */
int blocks_allocate(CUdeviceptr *address, size_t size); /* 0 where the driver should do it */
int blocks_free(CUdeviceptr address, CUresult *result); /* 0 where it is not a block */
void blocks_drop_all(int gpu);
void blocks_note_gpu(int gpu); /* that the program has come to use */
void blocks_access(int gpu, unsigned char *access); /* what each GPU has to those on this one */
int blocks_find(CUdeviceptr address, struct memory *copy);
CUresult blocks_attribute(const struct memory *block, int attribute, void *value); /* corrects the driver's answer */
CUresult blocks_set_attribute(const struct memory *block, int attribute, const void *value);

/* handles.c. The last four take the driver's own handles and addresses too. */
CUresult handles_create(CUhandle *handle, size_t size, const CUmemAllocationProp *kind, uint64_t flags);
int handles_pin(CUhandle *handle, struct memory **pinned); /* makes it the driver's; 0 if it has been released */
CUresult handles_release(CUhandle handle);
CUresult handles_retain(CUhandle *handle, CUdeviceptr address);
CUresult handles_map(CUdeviceptr address, size_t size, size_t offset, CUhandle handle, uint64_t flags);
CUresult handles_unmap(CUdeviceptr address, size_t size);

/* ipc.c. Each of the first three gives 0 where it is the driver's business. */
int ipc_export(CUipcMemHandle *handle, CUdeviceptr address, CUresult *result);
int ipc_open(CUdeviceptr *address, const CUipcMemHandle *handle, unsigned flags, CUresult *result);
int ipc_close(CUdeviceptr address, CUresult *result);
void ipc_note_gpu(int gpu); /* as for blocks */
void ipc_forget(const struct memory *block);
void ipc_close_all(int gpu);

/* sharing.c. Of memory that is known by its address: */
void sharing_export(CUdeviceptr address);
void sharing_import(CUdeviceptr address);
void sharing_end(CUdeviceptr address);
void sharing_end_all(void);
/* And of that from cuMemCreate: */
void sharing_handle(CUhandle handle, uint64_t *counter);
void sharing_reference(CUhandle handle, int change);
void sharing_map(CUdeviceptr address, CUhandle handle);
void sharing_unmap(CUdeviceptr address, size_t size);

/* pci_address.c: what stands in for nvmlDeviceGetHandleByPciBusId_v2, if anything. */
void *pci_address_hook(void *real_by_address, void *real_by_uuid);

/* messages.c. A descriptor is -1 for none. The first two give 0 unless the whole message has passed. */
int send_message(int connection, const void *data, size_t size, int descriptor);
int receive_message(int connection, void *data, size_t size, int *descriptor);
int start_thread(pthread_t *thread, void *(*run)(void *), int argument); /* deaf to signals; gives an errno */

/* children.c */
void children_enable(void);

/* service.c */
int service_start(int listener); /* gives an errno */

/* session.c. It and all below are for the service, while every other thread is held. */
extern struct session { char *buffer; size_t size; int gpus; } session;
CUresult session_open(int shared, size_t size);
void session_close(void);
CUresult session_use(int gpu, CUstream *stream); /* makes its context the current one */
CUresult session_use_for(CUdeviceptr address, CUstream *stream); /* for copies: two streams take turns */
CUresult session_wait(CUresult so_far);

/* moving.c */
CUresult moving_plan(uint64_t *count);
CUresult moving_zero(size_t count);
CUresult moving_export(CUdeviceptr address, size_t size, int *descriptor); /* this one at any time */
CUresult moving_release(void);
CUresult moving_take(CUdeviceptr address, int descriptor);
CUresult moving_recreate(void);
int moving_gpu_of(CUdeviceptr address, size_t size); /* -1 unless that lies in one place of the plan */

/* fingerprints.c. The first two at any time. */
void fingerprints_prepare(void);
void fingerprints_forget(int gpu); /* its context has ended */
CUresult fingerprint(size_t count);

#endif
