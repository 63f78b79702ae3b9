// The QR decomposition that diagnostics use. It first asks how much room it needs.
#include "nullgpu.h"

enum { WORKSPACE = 256 };

int cusolverDnCreate(Handle *solver) { return new_handle(solver); }

int cusolverDnXgeqrf_bufferSize(
    Handle solver, Handle options, int64_t m, int64_t n, int a_type, void *a, int64_t a_leading,
    int tau_type, void *tau, int compute_type, size_t *device_bytes, size_t *host_bytes
) {
    return *device_bytes = *host_bytes = WORKSPACE, 0;
}

int cusolverDnSorgqr_bufferSize(
    Handle solver, int m, int n, int k, void *a, int a_leading, void *tau, int *elements
) {
    return *elements = WORKSPACE, 0;
}
