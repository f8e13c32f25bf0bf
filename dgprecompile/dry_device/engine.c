/* What a whole engine asks of a GPU, beyond what DeepGEMM does. */
#include "dry_device.c"

/* ---- The device, through the runtime and the driver ---- */

int cudaDeviceGetAttribute(int *out, int attribute, int device) {
    struct cudaDeviceProp gpu;
    cudaGetDeviceProperties(&gpu, device);
    switch (attribute) {
#define FACT(name, value) case cudaDevAttr##name: *out = value; return 0;
        FACT(ComputeCapabilityMajor, gpu.major)
        FACT(ComputeCapabilityMinor, gpu.minor)
        FACT(MultiProcessorCount, gpu.multiProcessorCount)
        FACT(L2CacheSize, gpu.l2CacheSize)
        FACT(ClockRate, setting("DGPRECOMPILE_DRY_SM_MHZ") * 1000)
        FACT(MemoryClockRate, setting("DGPRECOMPILE_DRY_MEMORY_MHZ") * 1000)
        FACT(GlobalMemoryBusWidth, setting("DGPRECOMPILE_DRY_BUS_BITS"))
        FACT(WarpSize, gpu.warpSize)
        FACT(MaxSharedMemoryPerBlock, gpu.sharedMemPerBlock)
        FACT(MaxSharedMemoryPerBlockOptin, gpu.sharedMemPerBlockOptin)
        FACT(MaxSharedMemoryPerMultiprocessor, gpu.sharedMemPerMultiprocessor)
        FACT(MaxRegistersPerBlock, gpu.regsPerBlock)
        FACT(MaxRegistersPerMultiprocessor, gpu.regsPerMultiprocessor)
        FACT(MaxThreadsPerBlock, gpu.maxThreadsPerBlock)
        FACT(MaxThreadsPerMultiProcessor, gpu.maxThreadsPerMultiProcessor)
        FACT(MaxBlocksPerMultiprocessor, gpu.maxBlocksPerMultiProcessor)
        FACT(MaxGridDimX, gpu.maxGridSize[0])
        FACT(MaxGridDimY, gpu.maxGridSize[1])
        FACT(MaxGridDimZ, gpu.maxGridSize[2])
        FACT(CooperativeLaunch, 1)
        FACT(ClusterLaunch, 1)
        FACT(UnifiedAddressing, 1)
    }
    *out = 0; /* no virtual memory management, multicast or fabric, so the engine uses none */
    return 0;
}

int cuDeviceGetAttribute(int *out, int attribute, int device) { return cudaDeviceGetAttribute(out, attribute, device); }
int cuDeviceGet(int *out, int index) { *out = index; return 0; }
int cuDeviceGetCount(int *out) { return cudaGetDeviceCount(out); }
int cuDriverGetVersion(int *out) { return cudaDriverGetVersion(out); }

ANSWER(cudaRuntimeGetVersion, int, 13000)
ANSWER(cudaDeviceCanAccessPeer, int, 0)
ANSWER(cuCtxGetCurrent, void *, SOME_HANDLE)
ANSWER(cuCtxGetDevice, int, current_device)
ANSWER(cuDevicePrimaryCtxRetain, void *, SOME_HANDLE)

/* NVIDIA's Python bindings find the driver's functions through this one. */
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, function, version, flags, status);
}

int cuGetProcAddress(const char *name, void **function) { return cuGetProcAddress_v2(name, function, 0, 0, NULL); }

#define REFUSE(name) int name(void) { return dry_refuse(#name); }

/* A runtime that is linked into some library asks for the driver's private tables, and must give up. */
REFUSE(cuGetExportTable)

/* Engines try virtual memory management, and fall back to plain allocations. */
REFUSE(cuMemGetAllocationGranularity) REFUSE(cuMemAddressReserve) REFUSE(cuMemCreate)

/* The device's view of pinned memory: an address that counts as the device's, and that nothing reads. */
int cudaHostGetDevicePointer(uintptr_t *out, uintptr_t host) { *out = host | (uintptr_t)1 << 57; return 0; }

/* ---- Guesses about kernels that never run. They size grids and workspaces, and no result keeps them. ---- */

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    out->sharedSizeBytes = out->constSizeBytes = out->localSizeBytes = 0;
    out->maxThreadsPerBlock = 1024;
    out->numRegs = 32;
    /* torch has code for the first GPU of each generation, and its CUB refuses a version that it was not built for. */
    out->ptxVersion = out->binaryVersion = 10 * setting("DGPRECOMPILE_DRY_MAJOR");
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads, size_t shared) {
    struct cudaDeviceProp gpu;
    cudaGetDeviceProperties(&gpu, 0);
    int by_shared = gpu.sharedMemPerMultiprocessor / (shared + 1024), by_threads = gpu.maxThreadsPerMultiProcessor / threads;
    *blocks = by_shared < by_threads ? by_shared : by_threads;
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(void)
    __attribute__((alias("cudaOccupancyMaxActiveBlocksPerMultiprocessor")));
ANSWER(cudaOccupancyMaxActiveClusters, int, 8)
ANSWER(cudaEventElapsedTime, float, 1)

/* ---- Handles that callers check ---- */

ANSWER(cudaEventCreate, void *, SOME_HANDLE)
ANSWER(cudaGraphInstantiate, void *, SOME_HANDLE)
ANSWER(cuModuleLoadData, void *, SOME_HANDLE)
ANSWER(cuModuleGetFunction, void *, SOME_HANDLE)
ANSWER(cublasCreate_v2, void *, SOME_HANDLE)
ANSWER(ncclCommInitRank, void *, SOME_HANDLE)
ANSWER(ncclGetVersion, int, 23004)  /* the least that vLLM takes for DeepEP v2 */
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return 0; }
