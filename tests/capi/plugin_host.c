// Loads the library as a plugin host or another language's FFI does: privately, and more than once.
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char** argv) {
    for (int round = 0; round < 2; round++) {
        void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL), *device;
        if (!library) return puts(dlerror());
        int (*pick)(const char*, void**) = dlsym(library, "gpucore_pick");
        const char* (*last_error)(void) = dlsym(library, "gpucore_last_error");
        if (pick("cpu", &device)) return puts(last_error());
        dlclose(library);
    }
    return 0;
}
