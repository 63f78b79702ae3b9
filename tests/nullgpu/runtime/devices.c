// NULLGPU_COUNT cards that describe themselves as RTX 4090s.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "driver_types.h"
#include "nullgpu.h"

static __thread int current_device;

static bool has_old_driver(void) { return setting("NULLGPU_OLD_DRIVER", 0); }

size_t total_memory(void) { return (size_t)setting("NULLGPU_MIB", 24100) << 20; }

static const int ATTRIBUTES[] = {
    [cudaDevAttrComputeCapabilityMajor] = 8,
    [cudaDevAttrComputeCapabilityMinor] = 9,
    [cudaDevAttrMultiProcessorCount] = 128,
    [cudaDevAttrWarpSize] = 32,
    [cudaDevAttrMaxThreadsPerBlock] = 1024,
    [cudaDevAttrMaxThreadsPerMultiProcessor] = 1536,
    [cudaDevAttrMaxBlocksPerMultiprocessor] = 24,
    [cudaDevAttrMaxBlockDimX] = 1024,
    [cudaDevAttrMaxBlockDimY] = 1024,
    [cudaDevAttrMaxBlockDimZ] = 64,
    [cudaDevAttrMaxGridDimX] = INT32_MAX,
    [cudaDevAttrMaxGridDimY] = 65535,
    [cudaDevAttrMaxGridDimZ] = 65535,
    [cudaDevAttrMaxRegistersPerBlock] = 65536,
    [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
    [cudaDevAttrMaxSharedMemoryPerBlock] = 48 << 10,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 99 << 10,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 100 << 10,
    [cudaDevAttrL2CacheSize] = 72 << 20,
    [cudaDevAttrGlobalMemoryBusWidth] = 384,
    [cudaDevAttrClockRate] = 2520000,
    [cudaDevAttrMemoryClockRate] = 10501000,
};

int cudaDeviceGetAttribute(int *value, unsigned attribute) {
    *value = attribute < sizeof ATTRIBUTES / sizeof *ATTRIBUTES ? ATTRIBUTES[attribute] : 0;
    return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    const int *of = ATTRIBUTES;
    *properties = (struct cudaDeviceProp){
        .name = "NVIDIA GeForce RTX 4090",
        .totalGlobalMem = total_memory(),
        .major = of[cudaDevAttrComputeCapabilityMajor],
        .minor = of[cudaDevAttrComputeCapabilityMinor],
        .multiProcessorCount = of[cudaDevAttrMultiProcessorCount],
        .warpSize = of[cudaDevAttrWarpSize],
        .maxThreadsPerBlock = of[cudaDevAttrMaxThreadsPerBlock],
        .maxThreadsPerMultiProcessor = of[cudaDevAttrMaxThreadsPerMultiProcessor],
        .maxBlocksPerMultiProcessor = of[cudaDevAttrMaxBlocksPerMultiprocessor],
        .regsPerBlock = of[cudaDevAttrMaxRegistersPerBlock],
        .regsPerMultiprocessor = of[cudaDevAttrMaxRegistersPerMultiprocessor],
        .sharedMemPerBlock = of[cudaDevAttrMaxSharedMemoryPerBlock],
        .sharedMemPerBlockOptin = of[cudaDevAttrMaxSharedMemoryPerBlockOptin],
        .sharedMemPerMultiprocessor = of[cudaDevAttrMaxSharedMemoryPerMultiprocessor],
        .l2CacheSize = of[cudaDevAttrL2CacheSize],
        .memoryBusWidth = of[cudaDevAttrGlobalMemoryBusWidth],
    };
    memcpy(properties->maxThreadsDim, of + cudaDevAttrMaxBlockDimX, 3 * sizeof(int));
    memcpy(properties->maxGridSize, of + cudaDevAttrMaxGridDimX, 3 * sizeof(int));
    return 0;
}

int cudaGetDeviceCount(int *count) {
    *count = setting("NULLGPU_COUNT", 1);
    return has_old_driver() ? cudaErrorInsufficientDriver : 0;
}

int cudaGetDevice(int *device) { return *device = current_device, 0; }
int cudaSetDevice(int device) { return current_device = device, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13020, 0; }
int cudaDriverGetVersion(int *version) { return *version = has_old_driver() ? 12080 : 13020, 0; }
const char *cudaGetErrorName(void) { return "nullGpuError"; }
const char *cudaGetErrorString(void) { return "an error on the null GPU"; }

// This is how torch finds the driver's functions.
int cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags, int *status
) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return 0;
}

// The driver's interface, which Triton uses, gives the same answers. An old driver sees its cards.
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count), 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuCtxGetCurrent(Handle *context) { return *context = &current_device, 0; }
int cuDevicePrimaryCtxRetain(Handle *context) { return cuCtxGetCurrent(context); }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = true;
    return 0;
}
