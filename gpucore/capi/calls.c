// What surrounds every call: the start, each thread's last error, and the host's forks and exit.
// The build adds a wrapper for each function of the header, which calls its Python between `enter` and `leave`.

#include <fenv.h>
#include <pthread.h>
#include <sys/syscall.h>

#include "gpucore.h"
#include "signals.c"
#include "interpreter.c"

enum { EXIT_PATIENCE_MS = 10000 };

// In binding.py.
static void cancel_generations(void);
static void finish_work(void);

static pthread_key_t last_error;
static pthread_mutex_t state = PTHREAD_MUTEX_INITIALIZER; // guards the next two, and all of signals.c
static _Atomic int calls_under_way;
static bool exiting;
static _Atomic bool started, running, forked;
static __thread bool in_call, runs_exit;
static __thread sigset_t held_signals;
static __thread fenv_t hosts_arithmetic;

static void set_last_error(const char* text) {
    free(pthread_getspecific(last_error));
    pthread_setspecific(last_error, strdup(text));
}

const char* gpucore_last_error(void) {
    const char* text = pthread_getspecific(last_error);
    return text ? text : "";
}

// Exit destroys the static objects of drivers and compilers, so none of their work may still be running.
// Other threads get errors from now on. This one may go on calling, as from the host's own destructors.
static void settle(void) {
    if (forked || runs_exit || in_call) return; // the last if a signal's handler exits
    runs_exit = true;
    pthread_mutex_lock(&state);
    exiting = true;
    pthread_mutex_unlock(&state);
    if (calls_under_way && running) cancel_generations();
    for (int waited = 0; calls_under_way && waited < EXIT_PATIENCE_MS; waited++) usleep(1000);
    if (!calls_under_way && running) finish_work();
}

static void note_fork(void) { forked = started; }

static void start(void) {
    started = true;
    start_python();
    running = !*start_failure;
}

// Counts a call in or out. Libraries that were loaded while any call was under way are ours.
static bool count_call(int change) {
    pthread_mutex_lock(&state);
    bool allowed = change < 0 || !exiting || runs_exit;
    if (allowed) {
        if (note_new_libraries(calls_under_way > 0)) atexit(settle); // so that it comes before their destructors
        restore_handlers();
        calls_under_way += change;
    }
    pthread_mutex_unlock(&state);
    return allowed;
}

static int refuse(const char* text) {
    set_last_error(text);
    return GPUCORE_NOT_INITIALIZED;
}

static int leave(int code) {
    fesetenv(&hosts_arithmetic);
    discard_write_signals(&held_signals);
    count_call(-1);
    in_call = false;
    return code;
}

// Returns 0 if the call may go on to Python, and must then `leave`.
static int enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (forked) return refuse("[GPU-E123] NOT_INITIALIZED: this process forked after gpucore started; fork before it");
    if (in_call) return refuse("[GPU-E123] NOT_INITIALIZED: a signal's handler cannot call gpucore; set a flag there");
    in_call = true; // before the lock is taken, in case a signal's handler exits
    if (!(in_call = count_call(1))) return refuse("[GPU-E123] NOT_INITIALIZED: this process is exiting");
    held_signals = hold_write_signals();
    fegetenv(&hosts_arithmetic);
    fesetenv(FE_DFL_ENV); // our code counts on rounding to nearest, and on the subnormals that -ffast-math flushes
    pthread_once(&once, start);
    return running ? 0 : leave(refuse(start_failure));
}

static void settle_main_thread(void* unused) { settle(); }

__attribute__((constructor)) static void on_load(void) {
    extern int __cxa_thread_atexit_impl(void (*)(void*), void*, void*);
    extern void* __dso_handle;
    pthread_key_create(&last_error, free);
    pthread_atfork(NULL, NULL, note_fork);
    // When `main` returns, this comes before every static destructor, even one that a call under way has just added.
    if (syscall(SYS_gettid) == getpid()) __cxa_thread_atexit_impl(settle_main_thread, NULL, &__dso_handle);
}
