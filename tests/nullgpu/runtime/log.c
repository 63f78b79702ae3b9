// The log of calls, and the small helpers in nullgpu.h.
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "nullgpu.h"

static FILE *log_file;

// Python calls this through ctypes. A null path ends the log.
void nullgpu_log_to(const char *path) {
    FILE *previous = log_file;
    log_file = path ? fopen(path, "w") : NULL;
    if (previous) fclose(previous);
}

void note(const char *kind, Handle stream, const char *format, ...) {
    FILE *file = log_file;
    if (!file) return;
    va_list arguments;
    va_start(arguments, format);
    flockfile(file);  // the backward pass has a thread of its own
    fprintf(file, "%s %zu ", kind, (size_t)stream);
    vfprintf(file, format, arguments);
    fputc('\n', file);
    funlockfile(file);
    va_end(arguments);
}

void note_work(const char *kind, Handle stream, const char *name, size_t amount) {
    forget_uploads();
    note(kind, stream, "%zu %s", amount, name);
}

int setting(const char *variable, int otherwise) {
    const char *value = getenv(variable);
    return value ? atoi(value) : otherwise;
}

int new_handle(Handle *handle) {
    static size_t last = 4096;  // small values name CUDA's default streams
    *handle = (Handle)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
    return 0;
}

typedef struct {
    const void *key, *value;
} Entry;

static void *entries;
static pthread_mutex_t entries_lock = PTHREAD_MUTEX_INITIALIZER;

static int by_key(const void *left, const void *right) {
    const void *a = ((const Entry *)left)->key, *b = ((const Entry *)right)->key;
    return (a > b) - (a < b);
}

void remember(const void *key, const void *value) {
    Entry *entry = malloc(sizeof *entry);
    entry->key = key;
    pthread_mutex_lock(&entries_lock);
    Entry *stored = *(Entry **)tsearch(entry, &entries, by_key);
    stored->value = value;
    pthread_mutex_unlock(&entries_lock);
    if (stored != entry) free(entry);
}

void *recall(const void *key) {
    pthread_mutex_lock(&entries_lock);
    Entry **found = tfind(&(Entry){.key = key}, &entries, by_key);
    void *value = found ? (void *)(*found)->value : NULL;
    pthread_mutex_unlock(&entries_lock);
    return value;
}
