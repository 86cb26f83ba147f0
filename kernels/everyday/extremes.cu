// One pass of min, max or their positions: from x [outer, length, inner] to n results [outer, parts, inner].
// GROUP threads find the first extreme of `span` elements. `earlier` has the positions that the last pass gave with x.
// Without STRIDED, inner is 1.
// variants: BITS=32 FRACTION=23 SIGNED=0 GROUP=1,8,32,256 STRIDED=0,1
// variants: BITS=16 FRACTION=7,10 SIGNED=0 GROUP=32,256 STRIDED=0
// variants: BITS=32,64 FRACTION=0 SIGNED=1 GROUP=32,256 STRIDED=0
#include "ordering.cuh"
#include "ranking.cuh"

#define BATCH (GROUP == 8 ? 4 : 8)

// Making a key of every float would take longer than reading it, so a thread compares them as they are.
#if FRACTION && BITS <= 32
typedef float Score;
#define WORST (-INFINITY)
DEVICE Score score_of(Key bits, int lowest) {
    bits ^= lowest ? SIGN : 0;
    return FRACTION == 10 ? half_to_float(bits) : __uint_as_float(bits << (32 - BITS));
}
DEVICE bool beats(Score score, Score best) { return !(score <= best) & (best == best); }
DEVICE Key key_from(Score score) { return score == score ? rank_bits(score, 0) : ~0u; }
#else
typedef Key Score;
#define WORST 0
DEVICE Score score_of(Key bits, int lowest) { return key_of(bits, lowest ? HIGHEST : 0); }
DEVICE bool beats(Score score, Score best) { return score > best; }
DEVICE Key key_from(Score score) { return score; }
#endif

// Whether no thread of the group that is still `running` has a higher word.
DEVICE bool leads(uint word, bool running, LOCAL int* scratch) {
    int own = (running ? word : 0) ^ 0x80000000u;
    return group_max(own, GROUP, scratch) == own && running;
}

KERNEL MAX_THREADS(256) void first_extreme(GLOBAL const void* RESTRICT x, OPTIONAL GLOBAL const int64_t* earlier,
                                           OPTIONAL GLOBAL void* values, OPTIONAL GLOBAL int64_t* positions, int64_t n,
                                           int64_t length, int64_t parts, int64_t inner, int span, int lowest) {
    SHARED int scratch[256];
    int64_t result = thread_index() / GROUP, line = min(result, n - 1); // spare threads must reach the reductions
    int64_t column = 0, start = 0;
    if (!STRIDED) inner = 1;
    if (STRIDED) column = line % inner, line /= inner;
    if (parts > 1) start = line % parts * span, line /= parts;
    int64_t first = (line * length + start) * inner + column;
    GLOBAL const Element* elements = (GLOBAL const Element*)x + first;

    int lane = threadIdx.x % GROUP, last = min((int64_t)span, length - start) - 1, at = lane;
    Score best = WORST;
    for (int i = lane; i <= last; i += BATCH * GROUP) {
        Key batch[BATCH];
        if (i + (BATCH - 1) * GROUP <= last) {
#pragma unroll
            for (int k = 0; k < BATCH; k++) batch[k] = (elements + i * inner)[k * GROUP * inner];
        } else {
#pragma unroll
            for (int k = 0; k < BATCH; k++) batch[k] = elements[min(i + k * GROUP, last) * inner];
        }
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            Score score = score_of(batch[k], lowest);
            if (beats(score, best)) best = score, at = i + k * GROUP;
        }
    }
    at = min(at, last);
#if GROUP > 1
    bool running = true;
#if BITS == 64
    running = leads(key_from(best) >> 32, running, scratch);
#endif
    running = leads(key_from(best), running, scratch);
    at = group_min(running ? at : last, GROUP, scratch);
#endif
    if (lane || result >= n) return;
    if (values) ((GLOBAL Element*)values)[result] = elements[at * inner];
    if (positions) positions[result] = earlier ? earlier[first + at * inner] : start + at;
}
