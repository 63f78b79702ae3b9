// Kernels are named in the log and never run: torch's through the runtime, Triton's through the driver.
#include <string.h>

#include "driver_types.h"
#include "nullgpu.h"

enum { MOST_THREADS = 1024, REGISTERS = 32, MOST_BLOCKS_IN_Y_OR_Z = 65535 };

static __thread int last_error;

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

// nvcc's generated code registers each kernel, and passes <<<...>>> through a push and a pop.
Handle *__cudaRegisterFatBinary(void) {
    static Handle module[8];
    return module;
}

void __cudaRegisterFunction(Handle module, void *function, char *device_function, char *name) {
    remember(function, name);
}

int __cudaGetKernel(void **kernel, void *function) { return *kernel = function, 0; }

typedef struct {
    dim3 grid, block;
    size_t shared_bytes;
    Handle stream;
} Launch;

static __thread Launch pushed;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, Handle stream) {
    return pushed = (Launch){grid, block, shared_bytes, stream}, 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, Handle *stream) {
    *grid = pushed.grid, *block = pushed.block;
    *shared_bytes = pushed.shared_bytes, *stream = pushed.stream;
    return 0;
}

static bool is_valid(dim3 grid) {
    bool fits = grid.y <= MOST_BLOCKS_IN_Y_OR_Z && grid.z <= MOST_BLOCKS_IN_Y_OR_Z;
    return grid.x && grid.y && grid.z && fits;
}

int cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared, Handle stream) {
    if (!is_valid(grid)) return last_error = cudaErrorInvalidConfiguration;
    return note_work("kernel", stream, recall(function), 0), 0;
}

int __cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared, Handle stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

int cudaLaunchKernelExC(const Launch *launch, void *function) {
    return cudaLaunchKernel(function, launch->grid, launch->block, NULL, 0, launch->stream);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    // Later fields were added one release after another, so the caller's struct may lack them.
    memset(attributes, 0, offsetof(struct cudaFuncAttributes, cacheModeCA));
    attributes->maxThreadsPerBlock = MOST_THREADS;
    attributes->numRegs = REGISTERS;
    attributes->ptxVersion = attributes->binaryVersion = 86;
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 2, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }

int cuModuleLoad(Handle *module) { return new_handle(module); }
int cuModuleLoadData(Handle *module) { return new_handle(module); }

// The handle of a Triton kernel is its name.
int cuModuleGetFunction(char **function, Handle module, const char *name) {
    return *function = strdup(name), 0;
}

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
    *value = attribute == MAX_THREADS_PER_BLOCK ? MOST_THREADS : attribute == NUM_REGS ? REGISTERS : 0;
    return 0;
}

int cuLaunchKernel(
    char *name, unsigned grid_x, unsigned grid_y, unsigned grid_z,
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream
) {
    if (!is_valid((dim3){grid_x, grid_y, grid_z})) return cudaErrorInvalidValue;
    return note_work("triton", stream, name, 0), 0;
}

typedef struct {
    dim3 grid, block;
    unsigned shared_bytes;
    Handle stream;
} DriverLaunch;

int cuLaunchKernelEx(const DriverLaunch *launch, char *name) {
    dim3 grid = launch->grid;
    return cuLaunchKernel(name, grid.x, grid.y, grid.z, 1, 1, 1, 0, launch->stream);
}
