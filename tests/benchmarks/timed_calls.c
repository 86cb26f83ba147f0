// Times the C API on the device in argv[1]. Each line of input is a command, and each line of output is the seconds
// that it took, then its results.
#include "../capi/checks.h"

#include <time.h>

enum { MOST = 1 << 22 };

static gpucore_device* device;
static gpucore_kernel* kernel;
static gpucore_index* an_index;
static gpucore_embedder* embedder;
static gpucore_llm* llm;
static float floats[MOST], scores[MOST];
static int64_t ids[MOST];

static double now(void) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return clock.tv_sec + 1e-9 * clock.tv_nsec;
}

static size_t read_file(const char* path, void* data, size_t room) {
    FILE* file = fopen(path, "rb");
    size_t size = fread(data, 1, room, file);
    fclose(file);
    return size;
}

// Gives the seconds from the first token to the last, and their ids. The text is a prompt, or else a JSON schema.
static void generate(char* count_and_text, int constrained) {
    char* text;
    gpucore_options options = {.max_tokens = strtol(count_and_text, &text, 10), .ignore_eos = !constrained};
    options.extra = "{\"speculate\": false}";
    if (constrained) options.json_schema = text + 1;
    gpucore_generation* reply;
    gpucore_token token;
    double start = now(), first = 0;
    OK(gpucore_generate(llm, constrained ? "a" : text + 1, &options, &reply));
    for (int i = 0; i < options.max_tokens; i++) {
        OK(gpucore_next_token_info(reply, &token));
        ids[i] = token.id;
        if (i == 0) first = now();
    }
    printf("%.9f %.9f", now() - start, now() - first);
    for (int i = 0; i < options.max_tokens; i++) printf(" %ld", ids[i]);
    gpucore_generation_free(reply);
}

// Gives the nearest id for each query in a file of floats.
static void search(char* path) {
    gpucore_index_info info;
    OK(gpucore_index_describe(an_index, &info));
    size_t count = read_file(path, floats, sizeof floats) / sizeof(float) / info.width;
    double start = now();
    OK(gpucore_index_search(an_index, floats, count, 7, scores, ids));
    printf("%.9f", now() - start);
    for (size_t i = 0; i < count; i++) printf(" %ld", ids[7 * i]);
}

// Gives the vector of a file's last line.
static void embed(char* path) {
    static char content[MOST];
    static const char* texts[10000];
    size_t count = 0;
    content[read_file(path, content, MOST - 1)] = 0;
    for (char* line = strtok(content, "\n"); line; line = strtok(NULL, "\n")) texts[count++] = line;
    gpucore_embedder_info info;
    OK(gpucore_embedder_describe(embedder, &info));
    double start = now();
    OK(gpucore_embed(embedder, texts, count, NULL, floats, info.dimensions));
    printf("%.9f", now() - start);
    for (size_t i = 0; i < info.dimensions; i++) printf(" %g", floats[(count - 1) * info.dimensions + i]);
}

// Launches the kernel 100 times on so many zeros. Gives the last float.
static void launch(int count) {
    size_t bytes = count * sizeof(float);
    float* values = calloc(count, sizeof(float));
    gpucore_buffer* x;
    OK(gpucore_buffer_allocate(device, bytes, &x));
    OK(gpucore_buffer_write(x, 0, values, bytes));
    double start = now();
    for (int i = 0; i < 100; i++) OK(scale(kernel, x, 1, count));
    OK(gpucore_device_synchronize(device));
    printf("%.9f", now() - start);
    OK(gpucore_buffer_read(x, bytes - sizeof(float), values, sizeof(float)));
    printf(" %.9g", *values);
    gpucore_buffer_free(x);
    free(values);
}

static void load(const char* what, const char* source) {
    double start = now();
    if (!strcmp(what, "kernel")) OK(gpucore_kernel_compile(device, source, NULL, NULL, &kernel));
    if (!strcmp(what, "index")) OK(gpucore_index_load(device, source, &an_index));
    if (!strcmp(what, "embedder")) OK(gpucore_embedder_load(device, source, NULL, &embedder));
    if (!strcmp(what, "llm")) OK(gpucore_llm_load(device, source, &llm));
    printf("%.9f", now() - start);
}

int main(int argc, char** argv) {
    static char line[MOST];
    OK(gpucore_pick(argv[1], &device));
    while (fgets(line, sizeof line, stdin)) {
        char *command = strtok(line, " "), *rest = strtok(NULL, "\n");
        if (!strcmp(command, "generate") || !strcmp(command, "constrain"))
            generate(rest, *command == 'c');
        else if (!strcmp(command, "search"))
            search(rest);
        else if (!strcmp(command, "embed"))
            embed(rest);
        else if (!strcmp(command, "launch"))
            launch(atoi(rest));
        else
            load(command, rest);
        puts("");
        fflush(stdout);
    }
}
