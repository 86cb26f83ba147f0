// out[token] = norm(words[ids[token]] + places[positions[token]]), for rows WIDTH wide, by GROUP threads a token.
// `words` may be a piece of its table, with `count` rows from `first` on. Other tokens are then left as they are.
// variants: STORED=float,half,bf16 T=float,half WIDTH=384,768 GROUP=32

#define EACH ((WIDTH + GROUP - 1) / GROUP)

KERNEL void embedding_sum(GLOBAL const int* ids, GLOBAL const int* positions, GLOBAL const STORED* words, int first,
                          int count, int word_rows, GLOBAL const float* places, int place_rows,
                          GLOBAL const float* weight, OPTIONAL GLOBAL const float* bias, float epsilon, int centered,
                          GLOBAL T* out, int tokens) {
    SHARED float scratch[256];
    release_next_kernel();
    await_previous_kernel();
    int64_t row = thread_index() / GROUP;
    int token = row < tokens ? row : 0, lane = threadIdx.x % GROUP; // spare threads must still reach the reductions
    int64_t word = min(max(ids[token], 0), word_rows - 1) - first,
            place = min(max(positions[token], 0), place_rows - 1);
    bool mine = word >= 0 && word < count;

    float values[EACH], sum = 0, squares = 0;
    for (int j = 0; j < EACH; j++) {
        int i = j * GROUP + lane;
        values[j] = i < WIDTH && mine ? load(words, word * WIDTH + i) + places[place * WIDTH + i] : 0;
        sum += values[j];
    }
    float mean = group_sum(centered ? sum : 0.f, GROUP, scratch) / WIDTH;
    for (int j = 0; j < EACH; j++) {
        values[j] -= mean;
        if (j * GROUP + lane < WIDTH) squares += values[j] * values[j];
    }
    float scale = rsqrtf(group_sum(squares, GROUP, scratch) / WIDTH + epsilon);
    for (int j = 0; j < EACH; j++) {
        int i = j * GROUP + lane;
        if (i < WIDTH && mine && row < tokens)
            store(out, row * WIDTH + i, values[j] * scale * weight[i] + (bias ? bias[i] : 0));
    }
}
