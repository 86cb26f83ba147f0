// Keeps the host's signals as the host set them.
//
// Drivers and compilers install handlers whenever they like: LLVM takes SIGINT, SIGSEGV and a dozen more at its first
// compilation. The host may change its own at any time too, so a handler is judged by where its code lies. If that
// library was loaded during one of our calls, the handler that it replaced is put back.

#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdbool.h>
#include <time.h>

enum { STANDARD_SIGNALS = 32, MOST_LIBRARIES = 4096 };

static struct sigaction hosts_actions[STANDARD_SIGNALS];
static struct {
    uintptr_t base;
    bool ours;
} libraries[MOST_LIBRARIES];
static int library_count;

static int find_library(uintptr_t base) {
    for (int i = 0; i < library_count; i++)
        if (libraries[i].base == base) return i;
    return -1;
}

static int note_library(struct dl_phdr_info* library, size_t size, void* ours) {
    if (find_library(library->dlpi_addr) < 0 && library_count < MOST_LIBRARIES) {
        libraries[library_count].base = library->dlpi_addr;
        libraries[library_count++].ours = *(bool*)ours;
    }
    return 0;
}

static int count_loads(struct dl_phdr_info* library, size_t size, void* loads) {
    *(unsigned long long*)loads = library->dlpi_adds;
    return 1;
}

// Notes whose the libraries are that were loaded since the last look, and returns whether there were any.
static bool note_new_libraries(bool ours) {
    static unsigned long long loads;
    unsigned long long before = loads;
    dl_iterate_phdr(count_loads, &loads);
    if (loads != before) dl_iterate_phdr(note_library, &ours);
    return loads != before;
}

static bool is_ours(void* code) {
    Dl_info place;
    int found = dladdr(code, &place) ? find_library((uintptr_t)place.dli_fbase) : -1;
    return found >= 0 && libraries[found].ours;
}

// A check costs as much as a kernel launch. So after a burst of calls, there is one a millisecond.
static bool check_is_due(void) {
    const double interval = 1e-3, burst = 200;
    static double due;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = clock.tv_sec + 1e-9 * clock.tv_nsec, earliest = now - burst * interval;
    if (now < due) return false;
    due = (due > earliest ? due : earliest) + interval;
    return true;
}

static void restore_handlers(void) {
    if (!check_is_due()) return;
    for (int number = 1; number < STANDARD_SIGNALS; number++) {
        struct sigaction action, *hosts = &hosts_actions[number];
        if (sigaction(number, NULL, &action)) continue;
        if (action.sa_handler != hosts->sa_handler && is_ours((void*)action.sa_handler))
            sigaction(number, hosts, NULL);
        else
            *hosts = action;
    }
}

// Python expects a closed socket or a file over `ulimit -f` to fail the write, where by default they end the process.
// So the calling thread holds those two signals back. Returns the ones that the host had not blocked itself.
static sigset_t hold_write_signals(void) {
    sigset_t held, before;
    sigemptyset(&held);
    sigaddset(&held, SIGPIPE);
    sigaddset(&held, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &held, &before);
    if (sigismember(&before, SIGPIPE)) sigdelset(&held, SIGPIPE);
    if (sigismember(&before, SIGXFSZ)) sigdelset(&held, SIGXFSZ);
    return held;
}

static void discard_write_signals(const sigset_t* held) {
    const struct timespec no_wait = {0};
    while (sigtimedwait(held, NULL, &no_wait) > 0) continue;
    pthread_sigmask(SIG_UNBLOCK, held, NULL);
}
