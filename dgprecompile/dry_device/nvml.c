/* The dry device as NVML shows it. Preloaded as libnvidia-ml.so.1; every other function is "not supported". */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define SETTING(name) atol(getenv("DGPRECOMPILE_DRY_" #name))

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(void) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(void) { return "the dry device does not have this"; }

int nvmlDeviceGetCount_v2(unsigned *count) { *count = SETTING(COUNT); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) { *device = index + 1; return 0; }

int nvmlDeviceGetName(uintptr_t device, char *name, unsigned room) {
    snprintf(name, room, "%s", getenv("DGPRECOMPILE_DRY_NAME"));
    return 0;
}

int nvmlDeviceGetUUID(uintptr_t device, char *uuid, unsigned room) {
    snprintf(uuid, room, "GPU-%08lx-0000-0000-0000-000000000000", device);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int *major, int *minor) {
    *major = SETTING(MAJOR);
    *minor = SETTING(MINOR);
    return 0;
}

int nvmlDeviceGetNumGpuCores(uintptr_t device, unsigned *cores) {
    *cores = (10 * SETTING(MAJOR) + SETTING(MINOR) <= 80 ? 64 : 128) * SETTING(SMS);
    return 0;
}

int nvmlDeviceGetMemoryBusWidth(uintptr_t device, unsigned *bits) { *bits = SETTING(BUS_BITS); return 0; }

int nvmlDeviceGetMaxClockInfo(uintptr_t device, int clock, unsigned *mhz) {
    *mhz = clock == 2 /* the memory's */ ? SETTING(MEMORY_MHZ) : SETTING(SM_MHZ);
    return 0;
}

int nvmlDeviceGetMemoryInfo(uintptr_t device, struct { uint64_t total, free, used; } *memory) {
    memory->total = memory->free = (uint64_t)SETTING(GIB) << 30;
    memory->used = 0;
    return 0;
}
