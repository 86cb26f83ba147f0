// Stands in for NVIDIA's driver, NVML, NVRTC and an OpenCL driver, as far as listing devices goes.
//   FAKE_CUDA    the newest CUDA that the driver runs, such as 13000
//   FAKE_CARDS   cards as "level:name;level:name", such as "89:RTX 4090"
//   FAKE_INIT    what starting the driver does: "crash", "hang", or a status to return
//   FAKE_LOG     a file that gains the process id whenever the library is loaded
// NVRTC's version is the macro NVRTC, such as 128.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

__attribute__((constructor)) static void note_loading(void) {
    if (NVRTC) return; // a compiler is no driver
    FILE* log = fopen(setting("FAKE_LOG"), "a");
    if (!log) return;
    fprintf(log, "%d\n", getpid());
    fclose(log);
}

static int start(void) {
    puts("drivers print to standard output");
    fflush(stdout);
    if (!strcmp(setting("FAKE_INIT"), "crash")) raise(SIGSEGV);
    while (!strcmp(setting("FAKE_INIT"), "hang")) pause();
    return atoi(setting("FAKE_INIT"));
}

static const char* card(int index) {
    const char* text = setting("FAKE_CARDS");
    while (index-- && text) text = strchr(text, ';') ? strchr(text, ';') + 1 : NULL;
    return text && *text ? text : NULL;
}

int cuInit(int flags) {
    int status = start();
    return status ? status : card(0) ? 0 : 100;
}

int cuDriverGetVersion(int* version) { return *version = atoi(setting("FAKE_CUDA")), 0; }
int cuGetErrorName(int status, const char** name) { return *name = "CUDA_ERROR_UNKNOWN", 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = (size_t)16 << 30, 0; }
int cuDeviceGetPCIBusId(char* text, int size, int device) { return snprintf(text, size, "%d", device), 0; }
int cuDeviceGetName(char* text, int size, int device) { return sscanf(card(device), "%*d:%99[^;]", text), 0; }

int cuDeviceGetCount(int* count) {
    for (*count = 0; card(*count);) ++*count;
    return 0;
}

int cuDeviceGetAttribute(int* value, int key, int device) {
    int level = atoi(card(device));
    *value = key == 75 ? level / 10 : key == 76 ? level % 10 : key == 16 ? 48 : key == 83;
    return 0;
}

int nvmlInitWithFlags(int flags) { return 0; }
int nvmlSystemGetDriverVersion(char* text, int size) { return snprintf(text, size, "555.55"), 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, const char** device) { return *device = card(atoi(bus)), 0; }
int nvmlDeviceGetMigMode(const char* device, int* mode, int* pending) { return strstr(device, "H100") ? 0 : 3; }

int nvrtcVersion(int* major, int* minor) { return *major = NVRTC / 10, *minor = NVRTC % 10, 0; }

int clGetPlatformInfo(void) { return -30; }
int clIcdGetPlatformIDsKHR(void) { return start(), -1001; }

void* clGetExtensionFunctionAddress(const char* name) {
    if (!strcmp(name, "clGetPlatformInfo")) return clGetPlatformInfo;
    return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : clIcdGetPlatformIDsKHR;
}
