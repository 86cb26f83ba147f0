// What the library must not do to the program that it runs in.
#include "checks.h"

#include <fenv.h>
#include <locale.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

static volatile sig_atomic_t caught;

static void catch_signal(int number) { caught = number; }

typedef struct {
    void (*handlers[32])(int);
    int blocked[32];
} Signals;

static Signals signals_now(void) {
    Signals now = {0};
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        now.handlers[number] = action.sa_handler, now.blocked[number] = sigismember(&mask, number);
    }
    return now;
}

static void check_signals(Signals before) {
    Signals now = signals_now();
    CHECK(memcmp(&now, &before, sizeof now) == 0);
}

// Run with empty caches, so that compilers start.
static void undisturbed(void) {
    signal(SIGINT, SIG_DFL), signal(SIGPIPE, SIG_DFL), signal(SIGXFSZ, SIG_DFL), signal(SIGSEGV, catch_signal);
    Signals before = signals_now();
    printf("still in C's buffer, ");
    gpucore_device* device = the_device();
    check_signals(before);

    signal(SIGTERM, catch_signal); // the host may change its mind
    before = signals_now();
    gpucore_kernel* kernel;
    gpucore_buffer* x;
    OK(gpucore_kernel_compile(device, SCALE, NULL, NULL, &kernel));
    check_signals(before);
    OK(gpucore_buffer_allocate(device, 4, &x));
    OK(scale(kernel, x, 1, 1));
    OK(gpucore_device_health(device));
    check_signals(before);
    raise(SIGTERM);
    CHECK(caught == SIGTERM);

    SAME(setlocale(LC_ALL, NULL), "C");
    const char* warning;
    OK(gpucore_next_warning(&warning));
    CHECK(warning && strstr(warning, "GPUCORE_COLOUR"));
    CHECK(write(1, "written first, ", 15) == 15);
    char line[16];
    printf("%s", fgets(line, sizeof line, stdin));
}

static void file_limit(void) {
    static float vectors[1000][8];
    gpucore_index* index;
    OK(gpucore_index_create(the_device(), 8, "dot", &index));
    OK(gpucore_index_add(index, *vectors, 1000, NULL));
    signal(SIGXFSZ, SIG_DFL);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, 4096});
    FAILS(gpucore_index_save(index, "index"), FILE_FORMAT, "too large");
}

static void forking(void) {
    gpucore_device* device = the_device();
    int status;
    if (fork() == 0) {
        FAILS(gpucore_device_health(device), NOT_INITIALIZED, "forked");
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    OK(gpucore_device_synchronize(device));
}

// Rounding upwards once made a model write nonsense.
static void arithmetic(void) {
    gpucore_device* device = the_device();
    gpucore_kernel* kernel;
    gpucore_buffer* x;
    float third = 1.f / 3;
    fesetround(FE_UPWARD);
    OK(gpucore_kernel_compile(device, SCALE, NULL, NULL, &kernel));
    OK(gpucore_buffer_allocate(device, 4, &x));
    OK(gpucore_buffer_write(x, 0, &third, 4));
    OK(scale(kernel, x, 3, 1));
    OK(gpucore_buffer_read(x, 0, &third, 4));
    CHECK(third == 1 && fegetround() == FE_UPWARD);
}

static void call_and_exit(int number) {
    size_t count;
    FAILS(gpucore_device_count(&count), NOT_INITIALIZED, "handler");
    exit(0);
}

// The handler's call stands for those of the host's destructors, which would wait for the call that they interrupted.
static void interrupted(void) {
    signal(SIGALRM, call_and_exit);
    ualarm(20000, 0); // the first call takes longer
    the_device();
    CHECK(!"interrupted");
}

static _Atomic int rounds_done;
static gpucore_buffer* freed_at_exit;

static void* compile_for_ever(void* device) {
    for (int code = 0; !code; rounds_done++) {
        char source[99];
        gpucore_kernel* kernel;
        sprintf(source, "__global__ void k(long long* x) { *x = %d%04dLL; }", getpid(), rounds_done);
        code = gpucore_kernel_compile(device, source, NULL, NULL, &kernel);
        CHECK(!code || strstr(gpucore_last_error(), "exiting"));
    }
    return NULL;
}

static void clean_up(void) {
    size_t size;
    OK(gpucore_buffer_size(freed_at_exit, &size));
    gpucore_buffer_free(freed_at_exit);
    puts("cleaned up");
}

// `main` returns while a kernel is queued, and another thread compiles.
static void exiting(void) {
    atexit(clean_up);
    gpucore_device* device = the_device();
    gpucore_kernel* kernel;
    OK(gpucore_kernel_compile(device, SCALE, NULL, NULL, &kernel));
    OK(gpucore_buffer_allocate(device, 1 << 22, &freed_at_exit));
    spawn(compile_for_ever, device);
    while (!rounds_done) usleep(100);
    OK(scale(kernel, freed_at_exit, 2, 1 << 20));
}

// Prints the code of each of two calls, and the last error.
static void starting(void) {
    size_t count = 9;
    gpucore_device* device;
    int code = gpucore_device_count(&count);
    CHECK(code ? count == 0 : count > 0);
    printf("%d %d %zu %s", code, gpucore_pick(NULL, &device), count, gpucore_last_error());
    gpucore_device_free(device);
}

int main(int argc, char** argv) {
    SCENARIO(undisturbed);
    SCENARIO(file_limit);
    SCENARIO(forking);
    SCENARIO(arithmetic);
    SCENARIO(interrupted);
    SCENARIO(exiting);
    SCENARIO(starting);
    return 2;
}
