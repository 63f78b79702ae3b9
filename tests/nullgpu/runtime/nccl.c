// Collectives move nothing. Each is logged with the bytes that this rank would send in a ring.
#include <stdlib.h>

#include "nullgpu.h"

typedef struct {
    int ranks, rank;
} Communicator;

typedef struct {
    char opaque[128];
} UniqueId;

static int join(Communicator **group, int ranks, int rank) {
    *group = malloc(sizeof **group);
    **group = (Communicator){ranks, rank};
    return 0;
}

int ncclCommInitRank(Communicator **group, int ranks, UniqueId id, int rank) { return join(group, ranks, rank); }
int ncclCommInitRankConfig(Communicator **group, int ranks, UniqueId id, int rank) { return join(group, ranks, rank); }
int ncclCommInitRankScalable(Communicator **group, int ranks, int rank) { return join(group, ranks, rank); }

int ncclCommSplit(Communicator *whole, int color, int key, Communicator **part) {
    return join(part, whole->ranks, whole->rank);
}

int ncclCommCount(Communicator *group, int *ranks) { return *ranks = group->ranks, 0; }
int ncclCommUserRank(Communicator *group, int *rank) { return *rank = group->rank, 0; }
int ncclCommGetAsyncError(Communicator *group, int *error) { return *error = 0, 0; }
int ncclGetVersion(int *version) { return *version = 23203, 0; }
const char *ncclGetErrorString(void) { return "an error on the null GPU"; }
const char *ncclGetLastError(void) { return ncclGetErrorString(); }

static int sends(const char *name, size_t elements, int type, Handle stream) {
    // In the order of ncclDataType_t: int8 to uint64, float16 to float64, bfloat16, two float8s.
    static const size_t ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    is_hung = setting("NULLGPU_HANG", 0);
    note("nccl", stream, "%zu %s", elements * ELEMENT_BYTES[type], name);
    return 0;
}

// Newer releases of torch call a twin of each collective that takes one more argument.
#define COLLECTIVE(name, elements_sent, ...)                                          \
    int nccl##name(__VA_ARGS__, Communicator *group, Handle stream) {                 \
        return sends(#name, elements_sent, type, stream);                             \
    }                                                                                 \
    int nccl##name##Config(__VA_ARGS__, Communicator *group, Handle stream) {         \
        return sends(#name, elements_sent, type, stream);                             \
    }

#define BUFFERS void *from, void *to, size_t count, int type
#define OTHERS (group->ranks - 1)
#define IS_LAST_IN_RING ((group->rank + 1) % group->ranks == root)

COLLECTIVE(AllReduce, 2 * count * OTHERS / group->ranks, BUFFERS, int operation)
COLLECTIVE(AllGather, count * OTHERS, BUFFERS)
COLLECTIVE(ReduceScatter, count * OTHERS, BUFFERS, int operation)
COLLECTIVE(Reduce, group->rank == root ? 0 : count, BUFFERS, int operation, int root)
COLLECTIVE(Broadcast, IS_LAST_IN_RING ? 0 : count, BUFFERS, int root)
COLLECTIVE(Bcast, IS_LAST_IN_RING ? 0 : count, void *buffer, size_t count, int type, int root)
COLLECTIVE(Send, count, void *from, size_t count, int type, int peer)
COLLECTIVE(Recv, 0, void *to, size_t count, int type, int peer)
