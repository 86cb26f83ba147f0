/* gpucore's C API, for C99, C++ and any language that can call C. docs/c-api.md starts with a whole program.
 *
 * Errors.  A function that returns int gives 0, or a gpucore_code. gpucore_last_error() then says what happened.
 *          A parameter named `out` gets the result, and is zeroed by a failure.
 * Handles. Each is yours until you give it to its own _free function, in any order. One that is NULL, freed or of
 *          another kind gives GPUCORE_INVALID_ARGUMENT. Freeing such a one frees nothing.
 * Threads. Any thread may call any function, and threads may share handles. The first call starts the library.
 *          A signal's handler may call none, not even gpucore_cancel.
 * Strings. All are UTF-8. Yours are copied, as are your arrays, before the call returns. Never free or change the
 *          library's. Each of those is said to last for the process, or to be lent by a handle: it then lasts until
 *          the handle is freed, or until the same thread calls the same function on it again.
 * Structs. Start from zeros, which are the defaults. Later releases add fields in place of `reserved`, so no struct
 *          changes its size.
 * Extra.   An `extra` is NULL, or a JSON object with more keywords of the Python call that is named beside it.
 *
 * A pointer may be NULL only where this file says so, or where its count is 0.
 */
#ifndef GPUCORE_H
#define GPUCORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpucore_device gpucore_device;
typedef struct gpucore_buffer gpucore_buffer;
typedef struct gpucore_kernel gpucore_kernel;
typedef struct gpucore_index gpucore_index;
typedef struct gpucore_embedder gpucore_embedder;
typedef struct gpucore_llm gpucore_llm;
typedef struct gpucore_generation gpucore_generation;

/* ---- Errors ---- */

/* These never change. docs/errors.md says when each comes. */
typedef enum gpucore_code {
    GPUCORE_OK = 0,
    GPUCORE_UNKNOWN = 99,
    GPUCORE_INFERENCE_FAILED = 100,
    GPUCORE_FILE_FORMAT = 101,
    GPUCORE_DTYPE_MISMATCH = 102,
    GPUCORE_SHAPE_MISMATCH = 103,
    GPUCORE_OUT_OF_MEMORY = 104,
    GPUCORE_COPY_FAILED = 105,
    GPUCORE_BUDGET_EXCEEDED = 106,
    GPUCORE_VALIDATION_FAILED = 107,
    GPUCORE_TIMEOUT = 108,
    GPUCORE_NOT_RESIDENT = 109,
    GPUCORE_SYNTHETIC_OUTPUT = 110,
    GPUCORE_DEVICE_NOT_FOUND = 111,
    GPUCORE_FEATURE_NOT_SUPPORTED = 112,
    GPUCORE_INVALID_BUFFER = 113,
    GPUCORE_COMPILE_FAILED = 114,
    GPUCORE_MOCK_DEVICE = 115,
    GPUCORE_LAUNCH_FAILED = 116,
    GPUCORE_DEVICE_LOST = 117,
    GPUCORE_DRIVER_ERROR = 118,
    GPUCORE_PLUGIN_ERROR = 119,
    GPUCORE_UNSUPPORTED_MODEL = 121,
    GPUCORE_INVALID_ARGUMENT = 122,
    GPUCORE_NOT_INITIALIZED = 123 /* also: the library could not start, or the process has forked or is exiting */
} gpucore_code;

/* The text of this thread's last failure, or "". It lasts until the thread's next failure, or its end. */
const char* gpucore_last_error(void);

/* The oldest warning not yet read, such as that a GPU could not be used, or NULL. Nothing is ever printed in its
 * place. It lasts for the process. */
int gpucore_next_warning(const char** out);

/* Such as "0.1.0". It lasts for the process. */
int gpucore_version(const char** out);

/* ---- Devices ---- */

/* Its strings last for the process. */
typedef struct gpucore_device_info {
    const char* id;      /* what gpucore_pick takes, such as "cuda:0" */
    const char* backend; /* "cuda", "opencl", "cpu", or a plugin's name */
    const char* name;
    const char* kind; /* "discrete", "integrated" or "cpu" */
    const char* driver_version;
    const char* runtime_version;
    uint64_t memory;  /* in bytes */
    int32_t level[2]; /* major and minor: compute capability, OpenCL version or x86-64 level */
    uint64_t units;   /* multiprocessors, compute units or cores */
    uint64_t reserved[8];
} gpucore_device_info;

/* In bytes. */
typedef struct gpucore_memory {
    uint64_t total;
    uint64_t free;      /* that the driver could still give */
    uint64_t used;      /* by live buffers and models */
    uint64_t peak;      /* the most that `used` has been */
    uint64_t cached;    /* kept for reuse, and given up on demand */
    uint64_t available; /* the most that could be allocated now */
    int64_t budget;     /* or -1 */
    uint64_t reserved[8];
} gpucore_memory;

/* The usable devices, of which rank 0 is the best. These two open nothing. */
int gpucore_device_count(size_t* out);
int gpucore_device_at(size_t rank, gpucore_device_info* out);

/* Opens a device. `request` reads "cuda", "cuda:1", "cuda,cpu" or "-opencl". NULL: the best. */
int gpucore_pick(const char* request, gpucore_device** out);

int gpucore_device_describe(gpucore_device* device, gpucore_device_info* out);

/* 1 or 0, for a feature such as "fp64" or "tensor_cores". */
int gpucore_device_supports(gpucore_device* device, const char* feature, int* out);

int gpucore_device_memory(gpucore_device* device, gpucore_memory* out);

/* Refuses any allocation that would take `used` past so many bytes. -1 lifts the budget. */
int gpucore_device_set_budget(gpucore_device* device, int64_t bytes);

/* Waits for all work, tests the device, and returns the code of whatever is wrong with it. */
int gpucore_device_health(gpucore_device* device);

/* Waits for all work. */
int gpucore_device_synchronize(gpucore_device* device);

/* The device stays open, with its budget and all that is on it. */
void gpucore_device_free(gpucore_device* device);

/* ---- Buffers ---- */

/* The memory is not initialised. */
int gpucore_buffer_allocate(gpucore_device* device, size_t bytes, gpucore_buffer** out);

int gpucore_buffer_size(gpucore_buffer* buffer, size_t* out);

/* Both come after any kernels queued before them. `offset` is in bytes, within the buffer. */
int gpucore_buffer_write(gpucore_buffer* buffer, size_t offset, const void* data, size_t bytes);
int gpucore_buffer_read(gpucore_buffer* buffer, size_t offset, void* data, size_t bytes);

/* Queued kernels that use it still finish. */
void gpucore_buffer_free(gpucore_buffer* buffer);

/* ---- Kernels ---- */

/* Give `threads` or `grid`. Trailing axes that are 0 are left out, and a launch of no threads does nothing. */
typedef struct gpucore_geometry {
    uint64_t threads[3]; /* at least so many */
    uint64_t grid[3];    /* or so many blocks */
    uint64_t block[3];   /* threads in a block; by default 256 in all */
    uint64_t shared;     /* bytes for `extern __shared__` */
    uint64_t reserved[4];
} gpucore_geometry;

/* For a pointer, give `buffer` and any `offset`. For any other parameter, give `value` and its `size`. */
typedef struct gpucore_argument {
    gpucore_buffer* buffer;
    size_t offset;     /* in bytes */
    const void* value; /* of the very type that the kernel declares */
    size_t size;
} gpucore_argument;

/* `name` picks a kernel in the source, and may be NULL if there is only one. `extra` is for Kernel(), such as
 * {"constants": {"TILE": 16}, "checked": true}. */
int gpucore_kernel_compile(gpucore_device* device, const char* source, const char* name, const char* extra,
                           gpucore_kernel** out);

/* Queues a run, and may return before it ends. */
int gpucore_kernel_launch(gpucore_kernel* kernel, const gpucore_geometry* geometry, const gpucore_argument* arguments,
                          size_t count);

void gpucore_kernel_free(gpucore_kernel* kernel);

/* ---- Exact nearest neighbours ---- */

typedef struct gpucore_index_info {
    const char* metric; /* lasts for the process */
    uint64_t width;
    uint64_t rows;
    uint64_t reserved[8];
} gpucore_index_info;

/* An empty index of vectors of `width` floats. `metric` is "cosine", "dot" or "l2". */
int gpucore_index_create(gpucore_device* device, size_t width, const char* metric, gpucore_index** out);

/* The files are those of Index.save, and load on any device. */
int gpucore_index_load(gpucore_device* device, const char* path, gpucore_index** out);
int gpucore_index_save(gpucore_index* index, const char* path);

int gpucore_index_describe(gpucore_index* index, gpucore_index_info* out);

/* Adds `vectors` [count][width], all or none. Their ids go to `ids` [count], which may be NULL. Ids count up from 0,
 * and none is given out twice. */
int gpucore_index_add(gpucore_index* index, const float* vectors, size_t count, int64_t* ids);

int gpucore_index_remove(gpucore_index* index, const int64_t* ids, size_t count);

/* For `queries` [count][width], fills `scores` and `ids`, both [count][k], nearest first. With fewer than k rows, the
 * places left over get a NaN and -1. */
int gpucore_index_search(gpucore_index* index, const float* queries, size_t count, size_t k, float* scores,
                         int64_t* ids);

void gpucore_index_free(gpucore_index* index);

/* ---- Embeddings ---- */

typedef struct gpucore_embedder_info {
    uint64_t dimensions;
    uint64_t max_tokens; /* where texts are cut */
    uint64_t weight_bytes;
    uint64_t reserved[8];
} gpucore_embedder_info;

/* `model` is a folder, a GGUF file or a hub name. `extra` is for Embedder.load, such as {"dtype": "float32"}. */
int gpucore_embedder_load(gpucore_device* device, const char* model, const char* extra, gpucore_embedder** out);

int gpucore_embedder_describe(gpucore_embedder* embedder, gpucore_embedder_info* out);

/* Fills `vectors` [count][dimensions]. With fewer dimensions than the model's, each vector is shortened. `extra` is
 * for Embedder.encode, such as {"prompt_name": "query"}. */
int gpucore_embed(gpucore_embedder* embedder, const char* const* texts, size_t count, const char* extra, float* vectors,
                  size_t dimensions);

int gpucore_embedder_check_residency(gpucore_embedder* embedder);

void gpucore_embedder_free(gpucore_embedder* embedder);

/* ---- Language models ---- */

/* The keywords of LLM.load, in docs/llm.md. */
typedef struct gpucore_load_options {
    int64_t context;         /* the most tokens in a sequence; by default the model's own, up to 8,192 */
    int64_t cache_tokens;    /* the size of the KV cache that all sequences share */
    int64_t max_sequences;   /* that run at once */
    const char* cache_dtype; /* "float16" by default, or "int8" */
    const char* draft;       /* a smaller model, for speculative decoding */
    const char* revision;    /* of a model on the hub */
    const char* extra;
    uint64_t reserved[8];
} gpucore_load_options;

/* Its strings last for the process, and its bytes are those on all of its devices. */
typedef struct gpucore_llm_info {
    const char* architecture;
    const char* devices; /* those in use, such as "cuda:0+cpu:0" */
    uint64_t context;
    uint64_t vocabulary;
    uint64_t weight_bytes;
    uint64_t cache_bytes;
    uint64_t scratch_bytes; /* an upper estimate; it is allocated as work needs it */
    uint64_t total_bytes;   /* those three, and any draft model */
    uint64_t reserved[8];
} gpucore_llm_info;

/* `model` is a GGUF file, a folder or a hub name. After a failure nothing stays allocated. */
int gpucore_llm_load(gpucore_device* device, const char* model, gpucore_llm** out);

/* `devices` is as for gpucore_pick, or reads "cuda:0+cpu" to split the model. It and `options` may be NULL. */
int gpucore_llm_load_with(const char* devices, const char* model, const gpucore_load_options* options,
                          gpucore_llm** out);

int gpucore_llm_describe(gpucore_llm* llm, gpucore_llm_info* out);

/* GPUCORE_NOT_RESIDENT unless the drivers say that the weights and the cache are in their devices' own memory. */
int gpucore_llm_check_residency(gpucore_llm* llm);

/* Returns all of its memory. Its unfinished generations fail with GPUCORE_NOT_INITIALIZED, and are yours to free. */
void gpucore_llm_free(gpucore_llm* llm);

/* ---- Generating ---- */

/* The keywords of LLM.generate and LLM.chat, in docs/llm.md. A field that is 0 is not given. */
typedef struct gpucore_options {
    int64_t max_tokens; /* by default, until the reply or the context ends */
    double temperature; /* by default, the likeliest token is taken */
    int64_t top_k;
    double top_p;
    double min_p;
    double repetition_penalty;
    double presence_penalty;
    double frequency_penalty;
    int64_t seed;            /* random by default */
    int64_t ignore_eos;      /* 1 goes on past the end of a turn */
    const char* const* stop; /* strings that end the reply, and then a NULL */
    const char* json_schema; /* that the answer must fit */
    const char* regex;       /* that all of the answer must match */
    const char* extra;       /* such as {"seed": 0, "logit_bias": {"15": -100}, "tools": [...]} */
    uint64_t reserved[8];
} gpucore_options;

/* `role` and `content` may be NULL if `extra` has them. A message with tool calls needs no content. */
typedef struct gpucore_message {
    const char* role; /* "system", "user", "assistant" or "tool" */
    const char* content;
    const char* extra; /* NULL, or its other keys, such as "tool_calls" or "tool_call_id" */
} gpucore_message;

/* Its strings are lent by the generation. */
typedef struct gpucore_token {
    const char* text;      /* as from gpucore_next_token */
    uint64_t text_bytes;   /* for a text that holds a NUL */
    const char* reasoning; /* what it adds to a chat model's reasoning, which is no part of the text */
    int64_t id;
    double logprob;
    uint64_t reserved[8];
} gpucore_token;

typedef struct gpucore_generation_info {
    /* NULL, then "stop", "tool_calls", "length", "cancelled" or "error". It lasts for the process. */
    const char* finish_reason;
    uint64_t prompt_tokens;
    uint64_t cached_tokens; /* of the prompt, which did not have to run */
    uint64_t completion_tokens;
    uint64_t reserved[8];
} gpucore_generation_info;

/* Continues a text, or replies to a conversation. NULL options are the defaults. Nothing runs until a token is asked
 * for. A model's generations run as one batch, whichever threads read them. */
int gpucore_generate(gpucore_llm* llm, const char* prompt, const gpucore_options* options, gpucore_generation** out);
int gpucore_chat(gpucore_llm* llm, const gpucore_message* messages, size_t count, const gpucore_options* options,
                 gpucore_generation** out);

/* Waits for the next token. *text is NULL at the end, and after a failure. It is whole characters, and so may be "".
 * It is lent by the generation. */
int gpucore_next_token(gpucore_generation* generation, const char** text);

/* The same, with more about the token. Its `text` is NULL at the end. */
int gpucore_next_token_info(gpucore_generation* generation, gpucore_token* out);

/* Runs to the end, and gives the whole reply as a JSON object: its "role" and "content", and any "reasoning" and
 * "tool_calls". To put the reply into a conversation, give that as a gpucore_message's `extra`. It is lent by the
 * generation. */
int gpucore_generation_message(gpucore_generation* generation, const char** out);

int gpucore_generation_describe(gpucore_generation* generation, gpucore_generation_info* out);

/* Ends it, even while another thread waits for its next token. That thread gets NULL. */
int gpucore_cancel(gpucore_generation* generation);

/* Cancels it, if it is unfinished. */
void gpucore_generation_free(gpucore_generation* generation);

#ifdef __cplusplus
}
#endif
#endif
