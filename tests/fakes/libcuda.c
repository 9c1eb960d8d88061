// A CUDA driver with one MIG instance of a Volta card, under NVIDIA's real Python bindings.
// Every capture gives one graph: a chain of kernels, and a copy from pageable memory at its end.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EDGES = 6, NODES = EDGES + 1, INVALID_VALUE = 1, UNIFIED = 4 };
typedef struct { uint8_t from_port, to_port, type, reserved[5]; } EdgeData;
typedef struct {
    size_t x, y, z, lod, type, host, device, array, reserved, pitch, height;
} End;
typedef struct { End source, destination; size_t width, height, depth; } Copy;

// Edge i goes from node i + 1 to node i + 2. The test reads these.
EdgeData edges[EDGES] = {{1, 0, 1}, {2, 0, 1}, {0}, {1, 0, 1}, {0}, {0}};
int is_removed[EDGES];
char on_host[8] = "shape A";
static char on_device[8];
Copy copy;

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuInit(void) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuCtxGetDevice(void) { return 201; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "V100"); return 0; }
int cuDeviceGetPCIBusId(char *bus) { strcpy(bus, "0000:00:00.0"); return 0; }
int cuDeviceTotalMem(size_t *size) { *size = 1 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = which == 75 ? 7 : 0; return 0; }
int cuDeviceGetUuid(char *card) { memset(card, 0xCC, 16); return 0; }
int cuDeviceGetUuid_v2(char *instance) { memset(instance, 0x11, 16); return 0; }

int cuStreamBeginCapture(void) { return 0; }
int cuStreamSynchronize(void) { return 0; }
int cuGraphDestroy(void) { return 0; }
int cuGraphInstantiateWithFlags(void) { return 0; }
int cuStreamEndCapture(void *stream, size_t *graph) {
    End source = {.type = UNIFIED, .device = (size_t)on_host};
    copy = (Copy){source, {.type = UNIFIED, .device = (size_t)on_device}, 8, 1, 1};
    *graph = (size_t)edges;
    return 0;
}
int cuGraphGetNodes(void *graph, size_t *nodes, size_t *count) {
    for (int i = 0; nodes && i < NODES; i++) nodes[i] = i + 1;
    *count = NODES;
    return 0;
}
int cuGraphNodeGetType(size_t node, int *type) { *type = node == NODES; return 0; }
int cuGraphMemcpyNodeGetParams(size_t node, Copy *given) { *given = copy; return 0; }
int cuGraphMemcpyNodeSetParams(size_t node, Copy *given) { copy = *given; return 0; }
int cuPointerGetAttribute(unsigned *type, int which, char *address) {
    *type = 2;
    return address == on_host ? INVALID_VALUE : 0;
}
int cuMemAlloc(void **address, size_t size) { *address = malloc(size); return 0; }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }

int cuGraphGetEdges_v2(void *graph, size_t *from, size_t *to, EdgeData *data, size_t *count) {
    if (graph != edges) return INVALID_VALUE;
    for (int i = 0; from && i < EDGES; i++) from[i] = i + 1, to[i] = i + 2, data[i] = edges[i];
    *count = EDGES;
    return 0;
}
int cuGraphRemoveDependencies_v2(void *graph, size_t *from, size_t *to, EdgeData *data, size_t n) {
    for (size_t i = 0; i < n; i++) {
        // As CUDA does, it finds an edge only by its own data.
        if (to[i] != from[i] + 1 || memcmp(&data[i], &edges[from[i] - 1], 8)) return INVALID_VALUE;
        is_removed[from[i] - 1] = 1;
    }
    return 0;
}
int cuGraphAddDependencies_v2(void *graph, size_t *from, size_t *to, EdgeData *data, size_t n) {
    for (size_t i = 0; i < n; i++) {
        if (!is_removed[from[i] - 1]) return INVALID_VALUE;
        is_removed[from[i] - 1] = 0;
        edges[from[i] - 1] = data ? data[i] : (EdgeData){0};
    }
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version) {
    char revised[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    snprintf(revised, sizeof revised, "%s_v2", name);
    *function = version >= 11040 ? dlsym(self, revised) : NULL;
    *function = *function ? *function : dlsym(self, name);
    return 0;
}
