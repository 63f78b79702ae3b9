// Matrix products are logged with their FLOPs.
#include <stdlib.h>

#include "nullgpu.h"

typedef struct {
    Handle stream;
} Blas;

int cublasCreate_v2(Blas **blas) { return *blas = calloc(1, sizeof **blas), 0; }
int cublasSetStream_v2(Blas *blas, Handle stream) { return blas->stream = stream, 0; }

static int product(Handle stream, size_t m, size_t n, size_t k, size_t batch) {
    return note_work("gemm", stream, "", 2 * m * n * k * batch), 0;
}

#define SHAPE Blas *blas, int transpose_a, int transpose_b, int m, int n, int k

int cublasGemmEx(SHAPE) { return product(blas->stream, m, n, k, 1); }
int cublasSgemm_v2(SHAPE) { return product(blas->stream, m, n, k, 1); }

int cublasGemmStridedBatchedEx(
    SHAPE, void *alpha,
    void *a, int a_type, int a_leading, long long a_stride,
    void *b, int b_type, int b_leading, long long b_stride, void *beta,
    void *c, int c_type, int c_leading, long long c_stride, int batch
) {
    return product(blas->stream, m, n, k, batch);
}

int cublasSgemmStridedBatched(
    SHAPE, void *alpha,
    void *a, int a_leading, long long a_stride,
    void *b, int b_leading, long long b_stride, void *beta,
    void *c, int c_leading, long long c_stride, int batch
) {
    return product(blas->stream, m, n, k, batch);
}

// cuBLASLt describes each matrix apart. torch uses it for products with a bias.
typedef struct {
    size_t rows, columns, batch;
} Layout;

size_t cublasLtGetVersion(void) { return 130400; }
int cublasLtMatrixLayoutDestroy(Layout *layout) { return free(layout), 0; }

int cublasLtMatrixLayoutCreate(Layout **layout, int type, uint64_t rows, uint64_t columns) {
    *layout = malloc(sizeof **layout);
    **layout = (Layout){rows, columns, .batch = 1};
    return 0;
}

int cublasLtMatrixLayoutSetAttribute(Layout *layout, int attribute, const int *value) {
    enum { BATCH_COUNT = 5 };
    if (attribute == BATCH_COUNT) layout->batch = *value;
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(
    Handle blas, Handle operation, Layout *a, Layout *b, Layout *c, Layout *d,
    Handle preference, int wanted, void *results, int *found
) {
    return *found = 1, 0;
}

int cublasLtMatmul(
    Handle blas, Handle operation, void *alpha, void *a, Layout *a_layout, void *b, Layout *b_layout,
    void *beta, void *c, Layout *c_layout, void *d, Layout *d_layout,
    void *algorithm, void *workspace, size_t workspace_bytes, Handle stream
) {
    size_t k = a_layout->rows * a_layout->columns / d_layout->rows;  // transposed or not
    return product(stream, d_layout->rows, d_layout->columns, k, d_layout->batch);
}
