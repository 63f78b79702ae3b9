// Device memory is address space without pages, so host code that touches it crashes.
//
// A download gives zeros. The exception is the latest upload, until any kernel runs:
// DistributedDataParallel passes its bucket order through the device and needs it back.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"
#include "nullgpu.h"

enum { ALIGNMENT = 2 << 20, CONTEXT_BYTES = 500 << 20, MOST_KEPT_BYTES = 1 << 16 };

static size_t used_bytes = CONTEXT_BYTES;

int cudaGetDevice(int *device);

int cudaMalloc(void **address, size_t bytes) {
    int device;
    cudaGetDevice(&device);
    if (device == setting("NULLGPU_FULL_CARD", -1)) return cudaErrorMemoryAllocation;
    if (used_bytes + bytes > total_memory()) return cudaErrorMemoryAllocation;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, bytes + ALIGNMENT, PROT_NONE, flags, -1, 0);
    *address = start + -(uintptr_t)start % ALIGNMENT;
    remember(*address, (void *)bytes);
    __atomic_add_fetch(&used_bytes, bytes, __ATOMIC_RELAXED);
    return 0;
}

int cudaFree(void *address) {
    __atomic_sub_fetch(&used_bytes, (size_t)recall(address), __ATOMIC_RELAXED);
    return 0;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = total_memory();
    *free_bytes = *total_bytes - used_bytes;
    return 0;
}

static const char PINNED;  // its address marks the blocks of cudaHostAlloc

int cudaHostAlloc(void **address, size_t bytes) {
    if (posix_memalign(address, 4096, bytes)) return cudaErrorMemoryAllocation;
    remember(*address, &PINNED);
    return 0;
}

int cudaMallocHost(void **address, size_t bytes) { return cudaHostAlloc(address, bytes); }
int cudaFreeHost(void *address) { return remember(address, NULL), free(address), 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    bool is_pinned = recall(address) == &PINNED;
    *attributes = (struct cudaPointerAttributes){.type = is_pinned ? cudaMemoryTypeHost : 0};
    return 0;
}

// Triton asks for the device's address of each argument.
int cuPointerGetAttribute(void **answer, int attribute, void *address) {
    enum { DEVICE_POINTER = 3 };
    if (attribute == DEVICE_POINTER) *answer = address;
    return 0;
}

static struct {
    const void *volatile address;
    char content[MOST_KEPT_BYTES];
} upload;

void forget_uploads(void) { upload.address = NULL; }

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, Handle stream) {
    if (kind == cudaMemcpyHostToDevice) {
        upload.address = bytes <= MOST_KEPT_BYTES ? to : NULL;
        if (upload.address) memcpy(upload.content, from, bytes);
        note("upload", stream, "%zu %s", bytes, recall(from) == &PINNED ? "pinned" : "pageable");
    } else if (kind == cudaMemcpyDeviceToHost) {
        if (from == upload.address && bytes <= MOST_KEPT_BYTES) memcpy(to, upload.content, bytes);
        else memset(to, 0, bytes);
        note("download", stream, "%zu", bytes);
    } else {
        note_work("kernel", stream, "memcpy", 0);
    }
    return 0;
}

int cudaStreamSynchronize(Handle stream);

int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, bytes, kind, NULL);
    return cudaStreamSynchronize(NULL);
}
