/* What the shim needs of cuda.h, which need not be installed. */
#ifndef GPUSNAP_DRIVER_H
#define GPUSNAP_DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef int CUresult;
typedef unsigned long long CUdeviceptr, CUhandle;
typedef void *CUcontext, *CUstream, *CUmodule, *CUfunction;
typedef struct { char reserved[64]; } CUipcMemHandle;
typedef struct { int type, id; } CUmemLocation;
typedef struct { CUmemLocation location; int flags; } CUmemAccessDesc;
typedef struct {
    int type, requestedHandleTypes;
    CUmemLocation location;
    void *win32HandleMetaData;
    unsigned char compressionType, gpuDirectRDMACapable;
    unsigned short usage;
    unsigned char reserved[4];
} CUmemAllocationProp;

enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_OPERATING_SYSTEM = 304,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CUDA_ERROR_UNKNOWN = 999,
    CU_CTX_MAP_HOST = 8, /* every context has it, and it is not among those that can be set */
    CU_CTX_SYNC_MEMOPS = 0x80,
    CU_DEVICE_ATTRIBUTE_INTEGRATED = 18,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
    CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK = 136,
    CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED = 3,
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
    CU_MEMHOSTREGISTER_PORTABLE = 1,
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
    CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    CU_MEM_CREATE_USAGE_TILE_POOL = 1,
    CU_MEM_CREATE_USAGE_HW_DECOMPRESS = 2,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
    CU_MEM_LOCATION_TYPE_DEVICE = 1,
    CU_POINTER_ATTRIBUTE_CONTEXT = 1,
    CU_POINTER_ATTRIBUTE_P2P_TOKENS = 5,
    CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
    CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE = 21,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_STREAM_NON_BLOCKING = 1,
};

/* The shim takes no memory in hand unless the driver has all of these. */
#define DRIVER_FUNCTIONS(F)                                                \
    F(cuCtxEnablePeerAccess, CUcontext, unsigned)                          \
    F(cuCtxGetCurrent, CUcontext *)                                        \
    F(cuCtxGetDevice, int *)                                               \
    F(cuCtxGetFlags, unsigned *)                                           \
    F(cuCtxPopCurrent_v2, CUcontext *)                                     \
    F(cuCtxPushCurrent_v2, CUcontext)                                      \
    F(cuCtxSetFlags, unsigned)                                             \
    F(cuDeviceGetAttribute, int *, int, int)                               \
    F(cuDeviceGetCount, int *)                                             \
    F(cuDeviceGetP2PAttribute, int *, int, int, int)                       \
    F(cuDeviceGetUuid_v2, void *, int)                                     \
    F(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                  \
    F(cuDevicePrimaryCtxRelease, int)                                      \
    F(cuDevicePrimaryCtxRelease_v2, int)                                   \
    F(cuDevicePrimaryCtxReset, int)                                        \
    F(cuDevicePrimaryCtxReset_v2, int)                                     \
    F(cuDevicePrimaryCtxRetain, CUcontext *, int)                          \
    F(cuGetProcAddress, const char *, void **, int, uint64_t)              \
    F(cuGetProcAddress_v2, const char *, void **, int, uint64_t, int *)    \
    F(cuIpcCloseMemHandle, CUdeviceptr)                                    \
    F(cuIpcGetMemHandle, CUipcMemHandle *, CUdeviceptr)                    \
    F(cuIpcOpenMemHandle, CUdeviceptr *, CUipcMemHandle, unsigned)         \
    F(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcMemHandle, unsigned)      \
    F(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, \
      void **, void **)                                                    \
    F(cuMemAddressFree, CUdeviceptr, size_t)                               \
    F(cuMemAddressReserve, CUdeviceptr *, size_t, size_t, CUdeviceptr, uint64_t) \
    F(cuMemAlloc_v2, CUdeviceptr *, size_t)                                \
    F(cuMemCreate, CUhandle *, size_t, const CUmemAllocationProp *, uint64_t) \
    F(cuMemExportToShareableHandle, void *, CUhandle, int, uint64_t)       \
    F(cuMemFreeAsync, CUdeviceptr, CUstream)                               \
    F(cuMemFreeAsync_ptsz, CUdeviceptr, CUstream)                          \
    F(cuMemFree_v2, CUdeviceptr)                                           \
    F(cuMemGetAccess, unsigned long long *, const CUmemLocation *, CUdeviceptr) \
    F(cuMemGetAddressRange_v2, CUdeviceptr *, size_t *, CUdeviceptr)       \
    F(cuMemGetAllocationPropertiesFromHandle, CUmemAllocationProp *, CUhandle) \
    F(cuMemGetInfo_v2, size_t *, size_t *)                                 \
    F(cuMemHostRegister_v2, void *, size_t, unsigned)                      \
    F(cuMemHostUnregister, void *)                                         \
    F(cuMemImportFromShareableHandle, CUhandle *, void *, int)             \
    F(cuMemMap, CUdeviceptr, size_t, size_t, CUhandle, uint64_t)           \
    F(cuMemPoolExportPointer, void *, CUdeviceptr)                         \
    F(cuMemPoolImportPointer, CUdeviceptr *, void *, void *)               \
    F(cuMemRelease, CUhandle)                                              \
    F(cuMemRetainAllocationHandle, CUhandle *, void *)                     \
    F(cuMemSetAccess, CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) \
    F(cuMemUnmap, CUdeviceptr, size_t)                                     \
    F(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)    \
    F(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)         \
    F(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)   \
    F(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream)       \
    F(cuModuleGetFunction, CUfunction *, CUmodule, const char *)           \
    F(cuModuleLoadData, CUmodule *, const void *)                          \
    F(cuMulticastBindMem, CUhandle, size_t, CUhandle, size_t, size_t, uint64_t) \
    F(cuMulticastCreate, CUhandle *, const void *)                         \
    F(cuPointerGetAttribute, void *, int, CUdeviceptr)                     \
    F(cuPointerGetAttributes, unsigned, int *, void **, CUdeviceptr)       \
    F(cuPointerSetAttribute, const void *, int, CUdeviceptr)               \
    F(cuStreamCreate, CUstream *, unsigned)                                \
    F(cuStreamDestroy_v2, CUstream)                                        \
    F(cuStreamSynchronize, CUstream)                                       \
    F(cuThreadExchangeStreamCaptureMode, int *)

/* From CUDA 13.1 on. */
#define LATER_FUNCTIONS(F) F(cuMulticastBindMem_v2, CUhandle, int, size_t, CUhandle, size_t, size_t, uint64_t)

#endif
