// Every function of the header, used rightly and wrongly.
#include "checks.h"

#include <dlfcn.h>
#include <malloc.h>
#include <math.h>

static void devices(void) {
    size_t count;
    gpucore_device_info info;
    OK(gpucore_device_count(&count));
    for (size_t rank = 0; rank < count; rank++) {
        OK(gpucore_device_at(rank, &info));
        printf("%s %s %s %lu\n", info.id, info.kind, info.name, info.memory);
    }
    FAILS(gpucore_device_at(count, &info), DEVICE_NOT_FOUND, "rank");

    gpucore_device *device = the_device(), *other = device;
    FAILS(gpucore_pick("cdua", &other), DEVICE_NOT_FOUND, "[GPU-E111]");
    CHECK(!other);
    OK(gpucore_device_describe(device, &info));
    SAME(info.id, getenv("DEVICE"));
    int supported;
    OK(gpucore_device_supports(device, "kernels", &supported));
    CHECK(supported == 1);
    OK(gpucore_device_health(device));

    gpucore_buffer* buffer;
    gpucore_memory memory;
    OK(gpucore_device_set_budget(device, 4096));
    FAILS(gpucore_buffer_allocate(device, 4097, &buffer), BUDGET_EXCEEDED, "budget");
    OK(gpucore_buffer_allocate(device, 1024, &buffer));
    OK(gpucore_device_memory(device, &memory));
    CHECK(memory.used == 1024 && memory.budget == 4096 && memory.available == 3072 && memory.total == info.memory);
    OK(gpucore_device_set_budget(device, -1));
    gpucore_buffer_free(buffer);
    OK(gpucore_device_memory(device, &memory));
    CHECK(memory.used == 0 && memory.budget == -1);
    CHECK(gpucore_buffer_allocate(device, SIZE_MAX, &buffer) == GPUCORE_OUT_OF_MEMORY);
}

static void kernels(void) {
    gpucore_device* device = the_device();
    gpucore_buffer* x;
    gpucore_kernel* kernel;
    float values[] = {1, 2, 3, 4};
    size_t size;
    OK(gpucore_buffer_allocate(device, sizeof values, &x));
    OK(gpucore_buffer_size(x, &size));
    CHECK(size == sizeof values);
    OK(gpucore_buffer_write(x, 0, values, sizeof values));
    FAILS(gpucore_buffer_write(x, 4, values, sizeof values), COPY_FAILED, "holds 16");
    FAILS(gpucore_buffer_read(x, 0, NULL, 4), INVALID_ARGUMENT, "data is NULL");
    FAILS(gpucore_buffer_read(x, 0, values, -1), INVALID_ARGUMENT, "negative");
    OK(gpucore_buffer_read(x, 0, NULL, 0));

    FAILS(gpucore_kernel_compile(device, "__global__ void k(int* x) { y = 1; }", NULL, NULL, &kernel), COMPILE_FAILED,
          "y");
    FAILS(gpucore_kernel_compile(device, SCALE, NULL, "{\"cheked\": true}", &kernel), INVALID_ARGUMENT, "'checked'");
    OK(gpucore_kernel_compile(device, SCALE, NULL, NULL, &kernel));
    OK(scale(kernel, x, 0.5f, 3));
    OK(scale(kernel, x, 7, 0));
    OK(gpucore_buffer_read(x, 4, values, 12));
    CHECK(values[0] == 1 && values[1] == 1.5f && values[2] == 4);

    double wide = 2;
    int n = 4;
    gpucore_geometry line = {.threads = {4}};
    gpucore_argument wrong[] = {{.buffer = x}, VALUE(wide), VALUE(n)};
    FAILS(gpucore_kernel_launch(kernel, &line, wrong, 3), INVALID_ARGUMENT, "a value of 4 bytes");
    FAILS(gpucore_kernel_launch(kernel, &line, wrong, 2), INVALID_ARGUMENT, "takes 3 arguments");
    FAILS(gpucore_kernel_launch(kernel, NULL, wrong, 2), INVALID_ARGUMENT, "geometry is NULL");
    FAILS(scale(kernel, NULL, 1, 1), INVALID_ARGUMENT, "takes a buffer");
    FAILS(scale(kernel, (gpucore_buffer*)device, 1, 1), INVALID_ARGUMENT, "not a gpucore_device");
    gpucore_kernel_free(kernel);

    const char* source = "struct Step { long long base; char by; };"
                         "__global__ void other(int* x) {}"
                         "__global__ void fill(int* x, Step step, bool on, float2 pair) {"
                         "  if (on) x[blockIdx.y] = step.base + step.by * blockIdx.y + (int)pair.y * TIMES;"
                         "}";
    struct {
        long long base;
        char by;
    } step = {100, 3};
    _Bool on = 1;
    float pair[] = {0, 2};
    int filled[2];
    gpucore_argument arguments[] = {{.buffer = x, .offset = 8}, VALUE(step), VALUE(on), VALUE(pair)};
    OK(gpucore_kernel_compile(device, source, "fill", "{\"constants\": {\"TIMES\": 10}, \"checked\": true}", &kernel));
    OK(gpucore_kernel_launch(kernel, &(gpucore_geometry){.grid = {1, 2}, .block = {1}}, arguments, 4));
    OK(gpucore_device_synchronize(device));
    OK(gpucore_buffer_read(x, 8, filled, sizeof filled));
    CHECK(filled[0] == 120 && filled[1] == 123);
    FAILS(gpucore_kernel_launch(kernel, &(gpucore_geometry){.grid = {1, 3}, .block = {1}}, arguments, 4), LAUNCH_FAILED,
          "fill");
}

static void search(void) {
    gpucore_device* device = the_device();
    gpucore_index *index, *loaded;
    float vectors[3][2] = {{0, 0}, {3, 4}, {1, 0}}, queries[2][2] = {{3, 3}, {0, 1}}, scores[2][3];
    int64_t ids[2][3];
    FAILS(gpucore_index_create(device, 2, "l3", &index), INVALID_ARGUMENT, "l3");
    OK(gpucore_index_create(device, 2, "l2", &index));
    OK(gpucore_index_search(index, *queries, 2, 3, *scores, *ids));
    CHECK(ids[0][0] == -1);
    OK(gpucore_index_add(index, *vectors, 1, NULL));
    OK(gpucore_index_add(index, vectors[1], 2, *ids));
    CHECK(ids[0][0] == 1 && ids[0][1] == 2);
    memset(vectors, 0, sizeof vectors); // they were copied
    OK(gpucore_index_remove(index, (int64_t[]){0}, 1));
    OK(gpucore_index_save(index, "nötes.index"));
    gpucore_index_free(index);
    CHECK(used(device) == 0);

    gpucore_index_info info;
    FAILS(gpucore_index_load(device, "missing", &loaded), FILE_FORMAT, "missing");
    OK(gpucore_index_load(device, "nötes.index", &loaded));
    OK(gpucore_index_describe(loaded, &info));
    CHECK(info.rows == 2 && info.width == 2 && strcmp(info.metric, "l2") == 0);
    OK(gpucore_index_search(loaded, *queries, 2, 3, *scores, *ids));
    CHECK(memcmp(ids, (int64_t[]){1, 2, -1, 2, 1, -1}, sizeof ids) == 0);
    CHECK(scores[0][0] == 1 && scores[0][1] == 13 && isnan(scores[0][2]) && scores[1][0] == 2);
}

// Prints two vectors, for Python to compare.
static void embeddings(void) {
    gpucore_device* device = the_device();
    gpucore_embedder* embedder;
    gpucore_embedder_info info;
    const char* texts[] = {"the first text", "größer"};
    float vectors[2][64];
    OK(gpucore_embedder_load(device, getenv("EMBEDDER"), "{\"max_tokens\": 20}", &embedder));
    OK(gpucore_embedder_describe(embedder, &info));
    CHECK(info.dimensions == 64 && info.max_tokens == 20 && info.weight_bytes > 0);
    OK(gpucore_embedder_check_residency(embedder));
    FAILS(gpucore_embed(embedder, texts, 1, NULL, *vectors, 65), INVALID_ARGUMENT, "from 1 to 64");
    FAILS(gpucore_embed(embedder, (const char*[]){"a", NULL}, 2, NULL, *vectors, 64), INVALID_ARGUMENT, "text 1");
    FAILS(gpucore_embed(embedder, (const char*[]){"a\xff"}, 1, NULL, *vectors, 64), INVALID_ARGUMENT, "UTF-8");
    OK(gpucore_embed(embedder, NULL, 0, NULL, NULL, 64));
    OK(gpucore_embed(embedder, texts, 2, "{\"prompt\": \"query: \"}", *vectors, 64));
    for (int i = 0; i < 128; i++) printf("%.9g ", vectors[i / 64][i % 64]);
    gpucore_embedder_free(embedder);
    CHECK(used(device) == 0);
}

static void print_ids(gpucore_generation* generation) {
    gpucore_token token;
    for (;;) {
        OK(gpucore_next_token_info(generation, &token));
        if (!token.text) break;
        CHECK(token.logprob < 0 && token.text_bytes >= strlen(token.text) && !*token.reasoning);
        printf("%ld ", token.id);
    }
    puts("");
    gpucore_generation_free(generation);
}

static void finishes_by(gpucore_generation* generation, const char* reason) {
    gpucore_generation_info info;
    OK(gpucore_generation_describe(generation, &info));
    SAME(info.finish_reason, reason);
}

// Prints the model's bytes and some replies, for Python to compare.
static void generating(void) {
    gpucore_device* device = the_device();
    gpucore_llm* llm;
    gpucore_llm_info info;
    gpucore_generation *reply, *other;
    const char *model = getenv("LLM"), *text, *kept;
    FAILS(gpucore_llm_load(device, "./missing.gguf", &llm), FILE_FORMAT, "missing.gguf");
    FAILS(gpucore_llm_load_with(NULL, model, &(gpucore_load_options){.extra = "{\"contex\": 1}"}, &llm),
          INVALID_ARGUMENT, "'context'");
    gpucore_load_options load = {.context = 128, .cache_tokens = 256, .max_sequences = 2, .cache_dtype = "int8"};
    OK(gpucore_llm_load_with(getenv("DEVICE"), model, &load, &llm));
    OK(gpucore_llm_describe(llm, &info));
    SAME(info.devices, getenv("DEVICE"));
    CHECK(info.context == 128 && info.weight_bytes + info.cache_bytes <= used(device));
    printf("%lu %lu %lu\n", info.weight_bytes, info.cache_bytes, info.total_bytes);
    OK(gpucore_llm_check_residency(llm));

    gpucore_options greedy = {.max_tokens = 12, .ignore_eos = 1}, sampled = greedy;
    sampled.temperature = 0.7, sampled.top_k = 40, sampled.top_p = 0.9, sampled.min_p = 0.01, sampled.seed = 5;
    sampled.repetition_penalty = 1.1, sampled.presence_penalty = 0.5, sampled.frequency_penalty = 0.25;
    sampled.extra = "{\"logit_bias\": {\"300\": 4}}";
    gpucore_message messages[] = {{"system", "Be brief."}, {.extra = "{\"role\": \"user\", \"content\": \"Hé\"}"}};
    OK(gpucore_generate(llm, "Once upon", &greedy, &reply));
    print_ids(reply);
    OK(gpucore_chat(llm, messages, 2, &sampled, &reply));
    print_ids(reply);

    // A text outlasts calls on other generations, and a stop string ends the reply.
    gpucore_options letters = {.regex = "é{3}"}, stopped = {.stop = (const char*[]){"zz", "a", NULL}, .ignore_eos = 1};
    OK(gpucore_generate(llm, "x", &letters, &reply));
    do OK(gpucore_next_token(reply, &kept));
    while (!*kept);
    OK(gpucore_generate(llm, "x", &stopped, &other));
    do OK(gpucore_next_token(other, &text));
    while (text);
    finishes_by(other, "stop");
    SAME(kept, "é");
    OK(gpucore_generation_message(reply, &text));
    SAME(text, "{\"role\": \"assistant\", \"content\": \"ééé\"}");
    OK(gpucore_generate(llm, "x", &(gpucore_options){.json_schema = "{\"const\": 42}"}, &reply));
    OK(gpucore_generation_message(reply, &text));
    CHECK(strstr(text, "42"));
    gpucore_message turns[] = {{"user", "x"}, {.role = "assistant", .extra = text}, {"user", "y"}};
    OK(gpucore_chat(llm, turns, COUNT(turns), NULL, &reply));

    FAILS(gpucore_generate(llm, NULL, NULL, &reply), INVALID_ARGUMENT, "prompt is NULL");
    FAILS(gpucore_generate(llm, "x", NULL, NULL), INVALID_ARGUMENT, "result is NULL");
    FAILS(gpucore_generate(llm, "x", &(gpucore_options){.top_p = 2}, &reply), INVALID_ARGUMENT, "top_p");
    FAILS(gpucore_generate(llm, "x", &(gpucore_options){.extra = "[1"}, &reply), INVALID_ARGUMENT, "not JSON");
    FAILS(gpucore_generate(llm, "x", &(gpucore_options){.reserved = {0, 1}}, &reply), INVALID_ARGUMENT, "zeros");
    FAILS(gpucore_generate(llm, "x", &(gpucore_options){.seed = 1, .extra = "{\"seed\": 2}"}, &reply), INVALID_ARGUMENT,
          "both");
    FAILS(gpucore_generate(llm, "x", &(gpucore_options){.extra = "{\"prompt\": \"y\"}"}, &reply), INVALID_ARGUMENT,
          "extra");
    FAILS(gpucore_chat(llm, &(gpucore_message){0}, 1, NULL, &reply), INVALID_ARGUMENT, "role");
    FAILS(gpucore_chat(llm, &(gpucore_message){0}, -1, NULL, &reply), INVALID_ARGUMENT, "negative");

    OK(gpucore_generate(llm, "x", NULL, &reply));
    OK(gpucore_generate(llm, "x", &(gpucore_options){0}, &other));
    OK(gpucore_cancel(reply));
    OK(gpucore_next_token(reply, &text));
    CHECK(!text);
    finishes_by(reply, "cancelled");
    gpucore_llm_free(llm);
    CHECK(used(device) == 0);
    FAILS(gpucore_next_token(other, &text), NOT_INITIALIZED, "closed");
}

// Run with a budget for the first device, and a model of several layers.
static void splitting(void) {
    gpucore_llm* llm;
    gpucore_llm_info info;
    gpucore_generation* reply;
    char devices[64];
    sprintf(devices, "%s+cpu", getenv("DEVICE"));
    OK(gpucore_device_set_budget(the_device(), atol(getenv("BUDGET"))));
    OK(gpucore_llm_load_with(devices, getenv("LLM"), &(gpucore_load_options){.context = 64, .max_sequences = 1}, &llm));
    OK(gpucore_llm_describe(llm, &info));
    puts(info.devices);
    OK(gpucore_generate(llm, "Once upon", &(gpucore_options){.max_tokens = 4, .ignore_eos = 1}, &reply));
    print_ids(reply);
}

static gpucore_llm* shared_llm;

static void* fail_and_generate(void* number) {
    gpucore_device* device;
    gpucore_generation* reply;
    gpucore_generation_info info;
    char name[32];
    const char* text;
    SAME(gpucore_last_error(), "");
    sprintf(name, "absent%ld", (long)number);
    CHECK(gpucore_pick(name, &device) == GPUCORE_DEVICE_NOT_FOUND);
    if (shared_llm) {
        OK(gpucore_generate(shared_llm, name, &(gpucore_options){.max_tokens = 20, .ignore_eos = 1}, &reply));
        do OK(gpucore_next_token(reply, &text));
        while (text);
        OK(gpucore_generation_describe(reply, &info));
        CHECK(info.completion_tokens == 20);
        gpucore_generation_free(reply);
    }
    CHECK(strstr(gpucore_last_error(), name));
    return NULL;
}

static _Atomic int tokens_read;

static void* read_to_the_end(void* generation) {
    const char* text;
    do {
        OK(gpucore_next_token(generation, &text));
        tokens_read++;
    } while (text);
    return NULL;
}

// The first threads race to start the library, and have ended before the rest use it.
static void threads(void) {
    for (int round = 0; round < 2; round++) {
        pthread_t all[8];
        for (long i = 0; i < 8; i++) all[i] = spawn(fail_and_generate, (void*)i);
        for (int i = 0; i < 8; i++) pthread_join(all[i], NULL);
        if (!shared_llm) shared_llm = the_llm();
    }
    gpucore_generation* reply;
    OK(gpucore_generate(shared_llm, "x", &(gpucore_options){.ignore_eos = 1}, &reply));
    pthread_t reader = spawn(read_to_the_end, reply);
    while (!tokens_read) usleep(100);
    OK(gpucore_cancel(reply));
    pthread_join(reader, NULL);
    finishes_by(reply, "cancelled");
}

// Prints Python's count of its small blocks, which malloc does not see, and then malloc's bytes.
static void print_heaps(void) {
    int (*lock)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure"), state = lock();
    int (*run)(const char*) = dlsym(RTLD_DEFAULT, "PyRun_SimpleString");
    void (*unlock)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    run("import gc, sys; gc.collect(); print(sys.getallocatedblocks(), flush=True)");
    unlock(state);
    struct mallinfo2 heap = mallinfo2();
    printf("%zu\n", heap.uordblks + heap.hblkhd);
    fflush(stdout);
}

static void* fail(void* unused) {
    FAILS(gpucore_cancel(NULL), INVALID_ARGUMENT, "NULL");
    return NULL;
}

static void rounds(void) {
    enum { WARM = 500, ROUNDS = 10000 };
    gpucore_llm* llm = the_llm();
    gpucore_embedder* embedder;
    gpucore_kernel* kernel;
    OK(gpucore_embedder_load(the_device(), getenv("EMBEDDER"), NULL, &embedder));
    OK(gpucore_kernel_compile(the_device(), SCALE, NULL, NULL, &kernel));
    uint64_t used_when_warm = 0;
    for (int round = -WARM; round < ROUNDS; round++) {
        gpucore_device* device = the_device();
        gpucore_device_info info;
        OK(gpucore_device_describe(device, &info));
        if (round == 0) print_heaps(), used_when_warm = used(device);

        gpucore_buffer* x;
        float vector[64] = {round}, score;
        OK(gpucore_buffer_allocate(device, sizeof vector, &x));
        OK(gpucore_buffer_write(x, 0, vector, sizeof vector));
        OK(scale(kernel, x, 2, 64));
        OK(gpucore_buffer_read(x, 0, vector, sizeof vector));
        CHECK(vector[0] == 2 * round);
        gpucore_buffer_free(x);
        FAILS(gpucore_buffer_read(x, 0, vector, 4), INVALID_ARGUMENT, "freed");

        gpucore_generation* reply;
        const char* text;
        OK(gpucore_generate(llm, "Once", &(gpucore_options){.max_tokens = 2}, &reply));
        OK(gpucore_next_token(reply, &text));
        CHECK(text);
        gpucore_generation_free(reply);

        if (round % 10 == 0) { // the slower ones
            gpucore_index* index;
            int64_t id;
            OK(gpucore_embed(embedder, (const char*[]){"a text"}, 1, NULL, vector, 64));
            OK(gpucore_index_create(device, 64, "cosine", &index));
            OK(gpucore_index_add(index, vector, 1, NULL));
            OK(gpucore_index_search(index, vector, 1, 1, &score, &id));
            CHECK(id == 0);
            gpucore_index_free(index);
            pthread_join(spawn(fail, NULL), NULL);
        }
        gpucore_device_free(device);
    }
    print_heaps();
    CHECK(used(the_device()) == used_when_warm);
}

int main(int argc, char** argv) {
    SCENARIO(devices);
    SCENARIO(kernels);
    SCENARIO(search);
    SCENARIO(embeddings);
    SCENARIO(generating);
    SCENARIO(splitting);
    SCENARIO(threads);
    SCENARIO(rounds);
    return 2;
}
