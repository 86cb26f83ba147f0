// Starts Python before cffi would, since cffi's way heeds the host's variables and locale, and exits if it fails.
// The build defines PYTHON_EXECUTABLE, PYTHON_LIBRARY, USER_SITE and STARTUP_CODE.

#include <semaphore.h>
#include <unistd.h>

static char start_failure[2048]; // empty unless it failed
static sem_t start_ended;

static bool fail_to_start(const char* cause) {
    snprintf(start_failure, sizeof start_failure,
             "[GPU-E123] NOT_INITIALIZED: gpucore cannot start in the environment of %s, which built this library: %s. "
             "If that has moved or changed, run `gpucore c-api` again",
             PYTHON_EXECUTABLE, cause);
    return false;
}

static bool initialize_python(void) {
    if (Py_IsInitialized()) return fail_to_start("this process runs Python already, so import gpucore there");
    if (access(PYTHON_EXECUTABLE, X_OK)) return fail_to_start(strerror(errno));
    // Extension modules look for Python's symbols globally, and the host may have loaded us with RTLD_LOCAL.
    if (!dlopen(PYTHON_LIBRARY, RTLD_NOW | RTLD_GLOBAL)) return fail_to_start(dlerror());

    PyPreConfig encoding;
    PyPreConfig_InitIsolatedConfig(&encoding);
    encoding.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&encoding);

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config); // which leaves alone the locale, signals, C's streams and PYTHON* variables
    config.isolated = 0;                  // or it would overrule the next line
    config.user_site_directory = USER_SITE;
    if (!PyStatus_Exception(status)) status = PyConfig_SetBytesString(&config, &config.executable, PYTHON_EXECUTABLE);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    return !PyStatus_Exception(status) || fail_to_start(status.err_msg ? status.err_msg : "Python exited");
}

static void run_python(const char* code) {
    PyObject* globals = PyModule_GetDict(PyImport_AddModule("__main__"));
    if (PyRun_String(code, Py_file_input, globals, globals)) return;
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    PyObject* text = PyObject_ASCII(error);
    fail_to_start(text ? PyUnicode_AsUTF8(text) : "an unknown error");
}

// Python's main thread is the only one that may set or run its signal handlers, so no thread of the host's is that.
static void* be_main_thread(void* unused) {
    if (initialize_python()) {
        struct sigaction interrupt; // which the first import of `signal` takes, whatever the configuration says
        sigaction(SIGINT, NULL, &interrupt);
        run_python("import _signal");
        sigaction(SIGINT, &interrupt, NULL);

        run_python(STARTUP_CODE);
        if (!*start_failure && cffi_start_python()) fail_to_start("cffi cannot load it");
        if (!*start_failure) run_python("from gpucore.capi.binding import bind; import _gpucore; bind(_gpucore)");
        PyEval_SaveThread();
    }
    sem_post(&start_ended);
    for (;;) pause(); // or a later thread could get its id
    return NULL;
}

static void start_python(void) {
    sigset_t all, before;
    sigfillset(&all);
    sem_init(&start_ended, 0, 0);
    pthread_t thread;
    pthread_sigmask(SIG_SETMASK, &all, &before); // for the thread to inherit
    int error = pthread_create(&thread, NULL, be_main_thread, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        fail_to_start(strerror(error));
    else
        while (sem_wait(&start_ended)) continue;
}
