// What the stand-ins for the CUDA runtime, the driver, cuBLAS and NCCL share.
//
// A stand-in declares only the leading arguments that it reads. C's calling conventions allow that,
// and it is why NVIDIA's own prototypes are not included. Every call returns 0 for success.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef void *Handle;  // a stream, an event, a module or a library's state

// Write one line of the log: "KIND STREAM DETAIL".
void note(const char *kind, Handle stream, const char *format, ...);

// Note work that a real GPU would do. What was uploaded before it can no longer be read back.
void note_work(const char *kind, Handle stream, const char *name, size_t amount);

int setting(const char *variable, int otherwise);
int new_handle(Handle *handle);

// A table from addresses to whatever the stand-ins must remember about them.
void remember(const void *key, const void *value);
void *recall(const void *key);

size_t total_memory(void);
void forget_uploads(void);

// Set by a collective under NULLGPU_HANG. From then on no stream and no event ever finishes.
extern volatile bool is_hung;
