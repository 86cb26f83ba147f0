// From an inverted index, whose postings are `terms` (ascending) and `owners`, to a bit for each row that a filter
// keeps.

// For each posting of a term in wanted [clauses, choices], sets its row's bit in marks [clauses, pitch].
// `parts` blocks share a term.
KERNEL void mark_rows(GLOBAL const int64_t* terms, GLOBAL const int* owners, int64_t postings,
                      GLOBAL const int64_t* wanted, int choices, int parts, int64_t rows, int64_t pitch,
                      GLOBAL uint* marks) {
    int which = blockIdx.x / parts;
    int64_t term = wanted[which], low = 0, high = postings;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (terms[middle] < term)
            low = middle + 1;
        else
            high = middle;
    }
    int64_t first = low + blockIdx.x % parts * blockDim.x + threadIdx.x;
    for (int64_t i = first; i < postings && terms[i] == term; i += parts * blockDim.x) {
        int row = owners[i];
        if (row >= 0 && row < rows) atomicOr(marks + which / choices * pitch + row / 32, 1u << row % 32);
    }
}

// A thread makes one byte of `out`, from the rows that are allowed and are marked in every clause.
KERNEL void join_marks(GLOBAL const uint* marks, int clauses, int64_t pitch, OPTIONAL GLOBAL const uint8_t* allowed,
                       int64_t bytes, GLOBAL uint8_t* out) {
    int64_t i = thread_index();
    if (i >= bytes) return;
    uint kept = allowed ? allowed[i] : 255;
    for (int clause = 0; clause < clauses; clause++) kept &= marks[clause * pitch + i / 4] >> i % 4 * 8;
    out[i] = kept;
}
