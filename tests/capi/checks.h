// What the test programs share. Each is run with the name of a scenario, and with these in its environment:
// DEVICE, and the paths LLM and EMBEDDER.
#define _GNU_SOURCE
#include <gpucore.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                                               \
    do {                                                                                                               \
        if (condition) break;                                                                                          \
        fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, gpucore_last_error());          \
        _exit(1);                                                                                                      \
    } while (0)
#define OK(call) CHECK((call) == GPUCORE_OK)
#define FAILS(call, code, words) CHECK((call) == GPUCORE_##code && strstr(gpucore_last_error(), words))
#define SAME(a, b) CHECK(strcmp(a, b) == 0)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define VALUE(variable) {.value = &(variable), .size = sizeof(variable)}
#define SCENARIO(name)                                                                                                 \
    if (strcmp(argv[1], #name) == 0) return name(), 0

static const char SCALE[] = "__global__ void scale(float* x, float by, int n) {"
                            "  int i = blockIdx.x * blockDim.x + threadIdx.x;"
                            "  if (i < n) x[i] *= by;"
                            "}";

static inline gpucore_device* the_device(void) {
    gpucore_device* device;
    OK(gpucore_pick(getenv("DEVICE"), &device));
    return device;
}

static inline gpucore_llm* the_llm(void) {
    gpucore_llm* llm;
    OK(gpucore_llm_load(the_device(), getenv("LLM"), &llm));
    return llm;
}

static inline uint64_t used(gpucore_device* device) {
    gpucore_memory memory;
    OK(gpucore_device_memory(device, &memory));
    return memory.used;
}

static inline int scale(gpucore_kernel* kernel, gpucore_buffer* x, float by, int n) {
    gpucore_argument arguments[] = {{.buffer = x}, VALUE(by), VALUE(n)};
    return gpucore_kernel_launch(kernel, &(gpucore_geometry){.threads = {n}}, arguments, 3);
}

static inline pthread_t spawn(void* (*work)(void*), void* argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0);
    return thread;
}
