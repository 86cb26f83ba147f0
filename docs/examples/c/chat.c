// Asks a language model one question, and prints its answer as it comes.
#include <gpucore.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int code) {
    if (code == GPUCORE_OK) return;
    fprintf(stderr, "%s\n", gpucore_last_error());
    exit(code);
}

int main(int argc, char** argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL QUESTION\n", argv[0]);
        return 2;
    }
    gpucore_device* device;
    gpucore_llm* llm;
    gpucore_llm_info info;
    check(gpucore_pick(NULL, &device));
    check(gpucore_llm_load(device, argv[1], &llm));
    check(gpucore_llm_describe(llm, &info));
    fprintf(stderr, "%s takes %.0f MB on %s\n", info.architecture, info.total_bytes / 1e6, info.devices);

    gpucore_message question = {.role = "user", .content = argv[2]};
    gpucore_options options = {.max_tokens = 64};
    gpucore_generation* reply;
    check(gpucore_chat(llm, &question, 1, &options, &reply));
    for (;;) {
        const char* text;
        check(gpucore_next_token(reply, &text));
        if (!text) break;
        fputs(text, stdout);
        fflush(stdout);
    }
    putchar('\n');

    gpucore_generation_free(reply);
    gpucore_llm_free(llm);
    gpucore_device_free(device);
    return 0;
}
