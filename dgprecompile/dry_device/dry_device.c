/* A GPU that runs nothing. Preloaded as libcuda.so.1, it lets the real torch and DeepGEMM make their
 * calls on a machine without a driver, and notes which cubin each launch would have run.
 *
 * Only public functions of the CUDA runtime, the driver and cuBLASLt are replaced. Those whose
 * arguments do not matter are declared without any, which every C calling convention allows. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <driver_types.h>

#define SUCCEED(name) int name(void) { return 0; }
#define ANSWER(name, type, value) int name(type *out) { *out = (type)(value); return 0; }
#define SOME_HANDLE 0x1000

static char launches[1 << 16], unknown_call[128];
static size_t launches_length;

/* ---- What discovery asks ---- */

/* The cubins launched since the last time, one path a line. */
const char *dry_take_launches(void) {
    launches[launches_length] = 0;
    launches_length = 0;
    return launches;
}

const char *dry_unknown_call(void) { return unknown_call; }

/* Every other CUDA function that torch or DeepGEMM refers to ends here. */
int dry_refuse(const char *name) {
    snprintf(unknown_call, sizeof unknown_call, "%s", name);
    return cudaErrorNotSupported;
}

/* ---- The device ---- */

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

static size_t total_memory(void) { return (size_t)setting("DGPRECOMPILE_DRY_GIB") << 30; }

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    *out = (struct cudaDeviceProp){
        .major = setting("DGPRECOMPILE_DRY_MAJOR"),
        .minor = setting("DGPRECOMPILE_DRY_MINOR"),
        .multiProcessorCount = setting("DGPRECOMPILE_DRY_SMS"),
        .totalGlobalMem = total_memory(),
        .l2CacheSize = setting("DGPRECOMPILE_DRY_L2_KIB") << 10,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = setting("DGPRECOMPILE_DRY_SHARED_KIB") << 10,
        .sharedMemPerMultiprocessor = (setting("DGPRECOMPILE_DRY_SHARED_KIB") + 1) << 10,
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = setting("DGPRECOMPILE_DRY_THREADS"),
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .unifiedAddressing = 1,
    };
    snprintf(out->name, sizeof out->name, "%s", getenv("DGPRECOMPILE_DRY_NAME") ?: "dry device");
    return 0;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *out, int device) { return cudaGetDeviceProperties(out, device); }

/* Inductor writes the index of the current device into the code that it generates. */
static __thread int current_device;
int cudaSetDevice(int device) { current_device = device; return 0; }

ANSWER(cudaGetDevice, int, current_device)
ANSWER(cudaGetDeviceCount, int, setting("DGPRECOMPILE_DRY_COUNT") ?: 1)
ANSWER(cudaDriverGetVersion, int, 13990)
SUCCEED(cudaDeviceSynchronize)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    Dl_info self;
    dladdr(dry_refuse, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
    if (status) *status = *function ? 0 : 1;
    return 0;
}

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}

/* ---- Errors ---- */

SUCCEED(cudaGetLastError) SUCCEED(cudaPeekAtLastError)

const char *cudaGetErrorString(int error) {
    static char text[192];
    if (error == cudaErrorInvalidValue) return "a GPU needs addresses and strides in multiples of 16 bytes";
    snprintf(text, sizeof text, "the dry device has no %s", unknown_call);
    return text;
}

const char *cudaGetErrorName(int error) {
    return error == cudaErrorInvalidValue ? "cudaErrorInvalidValue" : "cudaErrorNotSupported";
}

int cuGetErrorString(int error, const char **out) { *out = cudaGetErrorString(error); return 0; }
int cuGetErrorName(int error, const char **out) { *out = cudaGetErrorName(error); return 0; }

/* ---- Memory: addresses with nothing behind them, far from any that the host uses ---- */

/* An engine sizes its KV cache by the free memory, so each block's size is kept for cudaFree. */
#define PAGE (2 << 20)
#define MOST_BLOCKS (1 << 16)
static struct { void *address; size_t size; } blocks[MOST_BLOCKS];
static size_t block_count, used;

int cudaMalloc(void **out, size_t size) {
    static uintptr_t next = (uintptr_t)1 << 56;
    *out = (void *)__atomic_fetch_add(&next, (size + PAGE - 1) / PAGE * PAGE, __ATOMIC_RELAXED);
    size_t slot = __atomic_fetch_add(&block_count, 1, __ATOMIC_RELAXED) % MOST_BLOCKS;
    blocks[slot].address = *out;
    __atomic_fetch_add(&used, blocks[slot].size = size, __ATOMIC_RELAXED);
    return 0;
}

int cudaFree(void *address) {
    for (size_t slot = 0; address && slot < block_count && slot < MOST_BLOCKS; slot++)
        if (blocks[slot].address == address) __atomic_fetch_sub(&used, blocks[slot].size, __ATOMIC_RELAXED);
    return 0;
}

/* One process may hold the layers of several pipeline stages, and is then charged a stage's share. */
int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    size_t charged = used / (setting("DGPRECOMPILE_DRY_STAGES") ?: 1);
    *total_bytes = total_memory();
    *free_bytes = charged < *total_bytes ? *total_bytes - charged : 0;
    return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *pointer) {
    int on_device = (uintptr_t)pointer >> 56 != 0;
    out->type = on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    out->device = current_device;
    out->devicePointer = on_device ? (void *)pointer : NULL;
    out->hostPointer = NULL;
    return 0;
}

/* Triton and the engines' own kernels ask for attribute 3, the address as the device sees it. */
int cuPointerGetAttribute(void **out, int attribute, void *pointer) {
    if (attribute == 3) *out = pointer;
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
    if (direction == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }
int cudaHostAlloc(void **out, size_t size) { return posix_memalign(out, 4096, size) ? cudaErrorMemoryAllocation : 0; }
int cudaFreeHost(void *pointer) { free(pointer); return 0; }

SUCCEED(cudaMemset) SUCCEED(cudaMemsetAsync) SUCCEED(cudaMemset2DAsync)

/* ---- Streams and events ---- */

/* A capture runs the caller's code as usual, and leaves an empty graph. */
static _Thread_local int capturing;
static unsigned long long captures;

int cudaStreamBeginCapture(void) { capturing = 1; captures++; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { capturing = 0; *graph = (void *)SOME_HANDLE; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing; return 0; }

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph) {
    if (id) *id = captures;
    if (graph) *graph = (void *)SOME_HANDLE;
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(void) __attribute__((alias("cudaStreamGetCaptureInfo")));
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = !nodes; return 0; }
ANSWER(cudaGraphInstantiateWithFlags, void *, SOME_HANDLE)

/* Engines tell streams apart by their handles. */
static uintptr_t streams = SOME_HANDLE;
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }

ANSWER(cudaStreamCreateWithPriority, void *, streams += 16)
ANSWER(cudaStreamCreateWithFlags, void *, streams += 16)
ANSWER(cudaEventCreateWithFlags, void *, SOME_HANDLE)
SUCCEED(cudaStreamSynchronize) SUCCEED(cudaStreamWaitEvent) SUCCEED(cudaEventRecord) SUCCEED(cudaEventRecordWithFlags)
SUCCEED(cudaEventQuery) SUCCEED(cudaEventSynchronize) SUCCEED(cudaEventDestroy)
SUCCEED(cudaThreadExchangeStreamCaptureMode)

/* ---- torch's own kernels: never registered, never run ---- */

void **__cudaRegisterFatBinary(void) { static void *handle; return &handle; }

SUCCEED(__cudaRegisterFatBinaryEnd) SUCCEED(__cudaUnregisterFatBinary) SUCCEED(__cudaRegisterFunction)
SUCCEED(__cudaRegisterVar) SUCCEED(__cudaPushCallConfiguration) SUCCEED(__cudaPopCallConfiguration)
SUCCEED(__cudaGetKernel) SUCCEED(__cudaLaunchKernel) SUCCEED(cudaLaunchKernel) SUCCEED(cudaLaunchKernelExC)
SUCCEED(cudaFuncSetAttribute)

/* ---- DeepGEMM's kernels: the handle of each is its cubin's path ---- */

int cuLibraryLoadFromFile(char **library, const char *path) { *library = strdup(path); return 0; }

/* From 2.9 on, DeepGEMM reads the file itself, with a C++ stream, and gives the driver only its bytes. */
static char *last_cubin;

static FILE *open_stream(const char *function, const char *path, const char *mode) {
    const char *name = path ? strrchr(path, '/') : NULL;
    if (name && strcmp(name, "/kernel.cubin") == 0) last_cubin = strdup(path);
    return ((FILE *(*)(const char *, const char *))dlsym(RTLD_NEXT, function))(path, mode);
}

FILE *fopen(const char *path, const char *mode) { return open_stream("fopen", path, mode); }
FILE *fopen64(const char *path, const char *mode) { return open_stream("fopen64", path, mode); }

/* The size of `code` is not given, so it is read no further than its first difference. */
static int holds(const char *path, const unsigned char *code) {
    FILE *file = path ? ((FILE *(*)(const char *, const char *))dlsym(RTLD_NEXT, "fopen"))(path, "rb") : NULL;
    if (!file) return 0;
    size_t length = 0;
    int byte;
    while ((byte = getc_unlocked(file)) == code[length]) length++;
    fclose(file);
    return byte == EOF && length;
}

int cuLibraryLoadData(char **library, const char *code) {
    char *path = last_cubin;
    int known = holds(path, (const unsigned char *)code);
    *library = known ? path : (char *)SOME_HANDLE;
    /* A placeholder from an unknown file would be launched unseen, and be missing from the bake. */
    return !known && strncmp(code, "placeholder", 11) == 0 ? dry_refuse("cuLibraryLoadData without fopen") : 0;
}

int cuLibraryEnumerateKernels(char **kernels, unsigned count, char *library) { *kernels = library; return 0; }
int cuKernelGetFunction(char **function, char *kernel) { *function = kernel; return 0; }

int cuLaunchKernelEx(const void *config, const char *path) {
    if ((uintptr_t)path <= SOME_HANDLE) return 0; /* somebody else's kernel */
    size_t length = strlen(path);
    if (launches_length + length + 2 > sizeof launches) launches_length = 0; /* nobody is reading */
    memcpy(launches + launches_length, path, length);
    launches_length += length;
    launches[launches_length++] = '\n';
    return 0;
}

ANSWER(cuLibraryGetKernelCount, unsigned, 1)
ANSWER(cuKernelGetName, const char *, "dry_device")
SUCCEED(cuLibraryUnload) SUCCEED(cuFuncSetAttribute)

/* DeepGEMM leaves this check to the driver, and a call that passed here would fail at launch. */
int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, void *address, const uint64_t *sizes,
                           const uint64_t *strides) {
    uint64_t offsets = (uintptr_t)address;
    for (uint32_t axis = 1; axis < rank; axis++) offsets |= strides[axis - 1];
    return offsets % 16 ? cudaErrorInvalidValue : 0;
}

/* ---- cuBLASLt, to which DeepGEMM hands some BF16 GEMMs; they need no kernel of ours ---- */

ANSWER(cublasLtCreate, void *, SOME_HANDLE)
ANSWER(cublasLtMatmulDescCreate, void *, SOME_HANDLE)
ANSWER(cublasLtMatmulPreferenceCreate, void *, SOME_HANDLE)
ANSWER(cublasLtMatrixLayoutCreate, void *, SOME_HANDLE)
SUCCEED(cublasLtDestroy) SUCCEED(cublasLtMatmul) SUCCEED(cublasLtMatmulDescDestroy)
SUCCEED(cublasLtMatmulDescSetAttribute) SUCCEED(cublasLtMatmulPreferenceDestroy)
SUCCEED(cublasLtMatmulPreferenceSetAttribute) SUCCEED(cublasLtMatrixLayoutDestroy)
SUCCEED(cublasLtMatrixLayoutSetAttribute)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

/* DeepGEMM syncs every placeholder to disk, and none is worth keeping. */
SUCCEED(fsync)
