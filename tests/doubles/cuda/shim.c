/* Stands in for libcuda.so.1. cuda-bindings finds every function through this one export. */
#include <stdint.h>
#include <string.h>

static void *(*lookup)(const char *name, int version);

void set_lookup(void *(*function)(const char *, int)) { lookup = function; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? lookup(name, version) : (void *)cuGetProcAddress_v2;
    if (status) *status = *function ? 0 : 1;
    return 0;
}
