// Streams and events. The log shows what waits for what, and so what could run side by side.
#include <unistd.h>

#include "driver_types.h"
#include "nullgpu.h"

volatile bool is_hung;

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -5;
    return 0;
}

int cudaStreamCreateWithFlags(Handle *stream) { return new_handle(stream); }
int cudaStreamCreateWithPriority(Handle *stream) { return new_handle(stream); }
int cudaEventCreate(Handle *event) { return new_handle(event); }
int cudaEventCreateWithFlags(Handle *event) { return new_handle(event); }

int cudaEventRecord(Handle event, Handle stream) {
    return note("record", stream, "%zu", (size_t)event), 0;
}

int cudaEventRecordWithFlags(Handle event, Handle stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(Handle stream, Handle event) {
    return note("await", stream, "%zu", (size_t)event), 0;
}

static int host_waits(const char *what, Handle stream) {
    note("sync", stream, "0 %s", what);
    while (is_hung) sleep(1);
    return 0;
}

int cudaDeviceSynchronize(void) { return host_waits("device", NULL); }
int cudaStreamSynchronize(Handle stream) { return host_waits("stream", stream); }
int cudaEventSynchronize(void) { return host_waits("event", NULL); }
int cudaEventQuery(void) { return is_hung ? cudaErrorNotReady : 0; }

// Inductor times kernels in order to choose among them. A long time makes it repeat them less.
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 10, 0; }

int cudaStreamIsCapturing(Handle stream, int *status) { return *status = cudaStreamCaptureStatusNone, 0; }
int cudaStreamGetCaptureInfo(Handle stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cuStreamIsCapturing(Handle stream, int *status) { return cudaStreamIsCapturing(stream, status); }
